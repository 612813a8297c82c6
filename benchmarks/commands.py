"""Every command and option, on a small and a large job. The model is tiny, so cpt's own work shows."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from tabulate import tabulate

from benchmarks import random_model
from benchmarks.processes import measure
from cpt.replay.strategies import Name

TINY = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


class Size(NamedTuple):
    domains: int
    documents: int  # in each domain, of 5 to 75 words
    groups: int
    steps: int  # in each domain, of 32 rows of 64 tokens


SIZES = {"small": Size(2, 2000, 5, 10), "large": Size(6, 20_000, 200, 50)}
STRATEGIES = [name for name in get_args(Name) if name != "auto"]
OPTIONS = {
    **{strategy: [f"--replay.strategy={strategy}"] for strategy in STRATEGIES},
    **{combiner: [f"--model.combiner={combiner}"] for combiner in ("pcgrad", "agem")},
    "budget": ["--replay.budget=0.05"],
    "lora": ["--model.lora_rank=4"],
    "activation_checkpointing": ["--model.activation_checkpointing=true"],
    "canaries": ["--exposure.canaries=8"],
}
CONFIG = "--config=run.json"
FIT = ["fit", CONFIG, "--trainer.default_root_dir=run"]
COMMANDS = {
    "read": ["read", "d0.jsonl"],
    "plan": ["plan", CONFIG],
    "plan, cached": ["plan", CONFIG],
    "fit": FIT,
    "fit, finished": FIT,
    "validate": ["validate", CONFIG, "--trainer.default_root_dir=scores"],
    "report": ["report", "run"],
    "buffer": ["buffer", "run"],
    "compare": ["compare", CONFIG, "--vary=model.lr=1e-3,2e-3", "--replay.strategy=none", "--out=grid"],
    "influence": [
        "influence",
        CONFIG,
        "--trials=10",
        "--sample=2000",
        "--replay.strategy=none",
        "--out=trials",
    ],
    **{name: ["fit", CONFIG, *flags] for name, flags in OPTIONS.items()},
}


def write_job(folder: Path, size: Size) -> None:
    words, rng = random_model.save_model(folder / "model", TINY, "cpu"), np.random.default_rng(0)
    for number in range(size.domains):
        own, lengths = rng.permutation(words), rng.integers(5, 76, size.documents).tolist()
        records = (
            {"text": random_model.text_of(own, length, rng), "group": f"g{rng.integers(size.groups)}"}
            for length in lengths
        )
        (folder / f"d{number}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    domains = [{"path": f"d{number}.jsonl", "steps": size.steps} for number in range(size.domains)]
    data = {"domains": domains, "seq_len": 64, "batch_size": 32, "cache_dir": "cache"}
    config = {"model": {"name": "model"}, "data": data, "trainer": {"devices": 1}}
    (folder / "run.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    seconds: dict[str, list[float]] = {name: [] for name in parser.parse_args().only}
    for size in SIZES.values():
        with tempfile.TemporaryDirectory() as temporary:
            write_job(Path(temporary), size)
            for name, times in seconds.items():
                cost = measure([sys.executable, "-m", "cpt", *COMMANDS[name]], Path(temporary))
                times.append(cost.seconds)
                print(f"{name}: {cost.seconds:.1f} s", file=sys.stderr, flush=True)
    rows = [[name, *times] for name, times in seconds.items()]
    print(tabulate(rows, ["", *(f"{size}, seconds" for size in SIZES)], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
