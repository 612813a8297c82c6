"""The model card of an export."""

import html
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate


def model_card(results: dict[str, Any], from_scratch: bool) -> str:
    """For the last stage. It names no folder and no file, since it travels with the model."""
    local, trained = Path(results["model"]).exists(), results["stages"][1:]
    base = Path(results["model"]).name if local else results["model"]
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {} if local or from_scratch else {"base_model": base}
    R = results["R"]
    rows = [
        [
            _text(name) + " (watch)" * (name in results["watch"]),
            losses[0],
            losses[-1],
            R["accuracy"][name][-1],
        ]
        for name, losses in R["loss"].items()
        if name in trained or name in results["watch"]
    ]
    headers = ["held-out text", "loss before", "loss", "accuracy"]
    tables = [tabulate(rows, headers, "github", floatfmt=".3f", disable_numparse=[0])]
    if tasks := [[_text(name), values[0], values[-1]] for name, values in R.get("tasks", {}).items()]:
        tables.append(tabulate(tasks, ["task", "before", "now"], "github", floatfmt=".3f"))
    start = f"Random weights in the shape of {_text(base)}" if from_scratch else _text(base)
    train = results["train"]
    length = f", for {train['steps']:,} steps and {train['tokens']:,} tokens"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {_text(base)} after {_text(trained[-1])}\n\n"
        f"{start}, trained with cpt on {', then '.join(map(_text, trained))}{length}. "
        "Losses are in nats a token.\n\n" + "\n\n".join(tables) + "\n"
    )


def _text(name: str) -> str:
    return html.escape(name).translate({ord(mark): f"\\{mark}" for mark in "[]_`"})
