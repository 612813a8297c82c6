"""Tokens a second and peak memory in mid-training: cpt, the stock Trainer, tuned peers and the limit."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache
from itertools import batched, chain, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate

from benchmarks import limit, random_model
from benchmarks.contenders.job import DEVICE, WARM_STEPS, Job, tune_process
from benchmarks.processes import turns
from cpt.allocator import HUGE_PAGES
from cpt.data.documents import Documents
from cpt.data.rows import PADDING, Rows
from cpt.data.sources import Source
from cpt.lm.precision import FLOAT32, LOSS_TOLERANCE, MIXED

CONTENDERS = {
    "cpt": ["ours", "auto", "compiled"],
    "cpt-uncompiled": ["ours", "auto"],
    "cpt-none": ["ours", "none", "compiled"],
    "stock": ["trainer"],
    "tuned": ["trainer", "tuned"],
    "compiled": ["trainer", "tuned", "compiled"],
    "liger": ["trainer", "tuned", "liger"],
    "compiled-liger": ["trainer", "tuned", "compiled", "liger"],
    "litgpt": ["lit"],
}
USUAL = ["cpt", "cpt-none", "stock", "compiled", "compiled-liger" if DEVICE == "cuda" else "tuned"]
PRECISIONS = {precision.name: precision for precision in (FLOAT32, *MIXED["bf16-mixed"])}


def blocks_for(job: Job) -> torch.Tensor:
    """The peers' rows: the documents joined and cut, as in transformers' example."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model)
    tokens, count = [], job.steps * job.batch_size * job.seq_len  # type: ignore[var-annotated]
    for document in Documents(Source(job.text)):
        tokens += chain(tokenizer.encode("".join(document.chunks)), [tokenizer.eos_token_id])
        if len(tokens) >= count:
            break
    return torch.tensor(tokens[:count]).view(-1, job.seq_len)


@torch.no_grad()
def true_loss(model: Any, rows: Rows) -> float:
    """From plain transformers in float32."""
    nats = 0.0
    for row in rows.to(model.device).split(1):
        logits = model(row.inputs, position_ids=row.positions, use_cache=False).logits[0]
        nats += float(F.cross_entropy(logits, row.targets[0], ignore_index=PADDING, reduction="sum"))
    return nats / rows.target_count


def take_turns(job: Job, names: list[str], folder: Path) -> dict[str, list[dict[str, Any]]]:
    """A step of each in turn, so that a machine whose speed wanders treats them alike."""
    laps: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with ExitStack() as stack:
        running = {}
        for step, name in product(range(job.steps), names):
            if step == 0:
                program, *features = CONTENDERS[name]
                command = [sys.executable, "-m", f"benchmarks.contenders.{program}", json.dumps(asdict(job))]
                process = turns([*command, *features], folder, {} if name == "stock" else HUGE_PAGES)
                running[name] = stack.enter_context(closing(process))
            next(running[name])
            lap = json.loads((folder / "answer.json").read_text())
            job.precision = lap.get("precision", job.precision)
            print(name, lap, file=sys.stderr, flush=True)
            laps[name].append(lap | {"limit": limit.seconds_for_an_operation(PRECISIONS[job.precision])})
    return laps


def race(job: Job, names: list[str], folder: Path, at_once: int) -> None:
    torch.save(blocks := blocks_for(job), folder / "blocks.pt")
    laps: dict[str, list[dict[str, Any]]] = {}
    for group in batched(names, at_once):
        laps |= take_turns(job, list(group), folder)
    timed = {name: each[WARM_STEPS:] for name, each in laps.items()}

    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, device_map=DEVICE
    )
    first, operations = blocks[: job.batch_size], limit.operations(model, job.seq_len)
    positions = torch.arange(job.seq_len).expand_as(first)

    @cache
    def expected_loss(strategy: str | None) -> float:
        """Of the first step: on cpt's rows for that strategy, or else on the peers'."""
        if strategy is not None:
            return true_loss(model, Rows(**torch.load(folder / f"{strategy}.pt")))
        return true_loss(model, Rows(first, F.pad(first[:, 1:], (0, 1), value=PADDING), positions))

    stock, rows = timed.get("stock", next(iter(timed.values()))), []
    for name, own in timed.items():
        program, *features = CONTENDERS[name]
        error = laps[name][0]["loss"] - expected_loss(features[0] if program == "ours" else None)
        speed = job.batch_size * job.seq_len / np.median([lap["seconds"] for lap in own])
        most = 1 / np.median([np.dot(lap["limit"], operations) for lap in own])  # the machine's speed wanders
        ratio = np.median([other["seconds"] / lap["seconds"] for lap, other in zip(own, stock, strict=True)])
        memory = [own[-1]["megabytes"], own[-1]["megabytes"] / stock[-1]["megabytes"]]
        verdict = f"{error:+.4f}" + ", WRONG" * (not abs(error) <= LOSS_TOLERANCE)
        rows.append([name, speed, ratio, speed / most, speed * sum(operations) / 1e12, *memory, verdict])
    print(f"\n{Path(job.model).name}, {job.batch_size} x {job.seq_len}, {job.precision}")
    headers = ["", "tokens/s", "speed", "of the limit", "TFLOP/s", "peak MB", "memory", "loss less float32's"]
    formats = ["", ",.0f", ".2f", ".0%", ".3g", ",.0f", ".2f"]
    print(tabulate(rows, headers, "github", floatfmt=formats, disable_numparse=[7]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=[random_model.NAME])
    parser.add_argument("--text", type=Path, help=f"for any model but {random_model.NAME}")
    parser.add_argument("--shape", nargs="+", default=["8x256", "4x1024"], help="rows by tokens in a step")
    parser.add_argument("--peer_micro_batch_size", type=int, help="default: the whole step")
    parser.add_argument("--steps", type=int, default=3, help="timed, after two that aren't")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=USUAL)
    at_once = 1 if DEVICE == "cuda" else len(CONTENDERS)
    parser.add_argument("--at_once", type=int, default=at_once, help="how many fit in memory, and take turns")
    options = parser.parse_args()
    if CONTENDERS[options.contenders[0]][0] != "ours":
        parser.error("--contenders must begin with one of cpt's, which finds the precision for all")
    tune_process()
    for name in options.model:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            random = name == random_model.NAME
            model, text = random_model.make(folder, DEVICE) if random else (name, str(options.text.resolve()))
            for shape in options.shape:
                rows, length = map(int, shape.split("x"))
                job = Job(model, text, length, rows, options.peer_micro_batch_size or rows, options.steps)
                race(job, options.contenders, folder, options.at_once)


if __name__ == "__main__":
    main()
