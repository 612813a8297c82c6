"""A grid of settings, and what its runs say together."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import xxhash
import yaml
from scipy import stats

from cpt.errors import UserError, require

FORMAT = 1
MOST_RUNS = 10_000
METRICS = ("gain", "forgetting", "drift", "damage", "final_accuracy", "average_accuracy", "bwt", "lca")
TESTED = ("gain", "damage", "final_accuracy")

Settings = dict[str, str]  # as they are typed on the command line


def parse_vary(arguments: Sequence[str]) -> dict[str, list[str]]:
    """`KEY=A,B`, where a value may be a list or a mapping with commas of its own."""
    vary: dict[str, list[str]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        require(bool(key and text), f"`--vary {argument}` needs the form KEY=A,B.")
        require(key not in vary, f"`--vary` has {key} twice.")
        require(key != "seed_everything", "Vary the seed with `--seeds`.")
        require(key != "trainer.default_root_dir", "The runs' folders are set by `--out`.")
        listed = f"[{text}]"
        try:
            nodes = cast(yaml.Node, yaml.compose(listed)).value
        except yaml.YAMLError as error:
            raise UserError(f"`--vary {argument}`: the values aren't a list in YAML.") from error
        vary[key] = list(dict.fromkeys(listed[node.start_mark.index : node.end_mark.index] for node in nodes))
    return vary


def cells_of(vary: dict[str, list[str]], seeds: int) -> list[Settings]:
    require(seeds > 0, f"`--seeds` must be above 0, not {seeds}.")
    runs = math.prod(map(len, vary.values())) * seeds
    require(runs <= MOST_RUNS, f"That is {runs:,} runs, and the limit is {MOST_RUNS:,}.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def folder_name(settings: Settings) -> str:
    """The same settings find the same folder in a wider grid, whatever the order of the keys."""
    pairs = sorted(settings.items())
    label = re.sub(r"[^\w.=,-]+", "_", ",".join(f"{key.split('.')[-1]}={value}" for key, value in pairs))
    return f"{label[:80] or 'run'}-{xxhash.xxh32_hexdigest(repr(pairs).encode())}"


def summarize(vary: dict[str, list[str]], runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Each run has its `settings`, `seed` and `metrics`."""
    by_cell: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        by_cell.setdefault(folder_name(run["settings"]), []).append(run)
    cells = [
        {
            "settings": same[0]["settings"],
            "seeds": [run["seed"] for run in same],
            "metrics": {name: _mean([run["metrics"][name] for run in same]) for name in METRICS},
        }
        for same in by_cell.values()
    ]
    return {"format": FORMAT, "vary": vary, "runs": runs, "cells": cells, "tests": [*_tests(vary, runs)]}


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of pairs of gain and damage, those that no other beats on both, by rising gain."""
    kept: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (-point[0], point[1])):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept[::-1]


def _mean(values: list[Any]) -> dict[str, Any]:
    """With Student's 95% interval. One run without a value, as when it diverged, leaves no mean."""
    if None in values:
        return {"mean": None, "interval": None}
    mean = float(np.mean(values))
    if len(values) < 2:
        return {"mean": mean, "interval": None}
    reach = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))
    return {"mean": mean, "interval": [mean - reach, mean + reach]}


def _tests(vary: dict[str, list[str]], runs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Wilcoxon's signed ranks for each two values of a key, over runs that are alike in all else."""
    for key, values in vary.items():
        by_value: dict[str, dict[Any, dict[str, Any]]] = {value: {} for value in values}
        for run in runs:
            rest = run["seed"], *(run["settings"][other] for other in vary if other != key)
            by_value[run["settings"][key]][rest] = run["metrics"]
        for (a, b), metric in itertools.product(itertools.combinations(values, 2), TESTED):
            pairs = [
                (one[metric], by_value[b].get(rest, {}).get(metric)) for rest, one in by_value[a].items()
            ]
            if differences := [second - first for first, second in pairs if None not in (first, second)]:
                p = float(stats.wilcoxon(differences).pvalue) if any(differences) else 1.0
                found = {"pairs": len(differences), "difference": float(np.mean(differences)), "p": p}
                yield {"key": key, "a": a, "b": b, "metric": metric, **found}
