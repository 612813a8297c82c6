"""Whether `cpt influence` finds what was planted and nothing else, and what its trials cost."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import cpt.cli
from benchmarks import corpora
from cpt.data.documents import Documents
from cpt.data.sources import Source
from cpt.module import ContinualLM
from cpt.studies import trials

UNIQUE, REPEATED, COPIES, EVALUATED, CHARS = 24, 2, 4, 8, 200


def study(model: str, train: list[str], evaluation: list[str], count: int) -> dict[str, Any]:
    seconds: dict[str, float] = defaultdict(float)
    moments: dict[str, float] = {}

    def clocked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            started, result = time.perf_counter(), function(*args, **kwargs)
            moments[name] = time.perf_counter()
            seconds[name] += moments[name] - started
            return result

        return run

    with tempfile.TemporaryDirectory() as temporary, ExitStack() as patches:
        folder = Path(temporary)
        for name, texts in {"train": train, "eval": evaluation}.items():
            (folder / f"{name}.jsonl").write_text(
                "".join(json.dumps({"text": text}) + "\n" for text in texts)
            )
        domain = {"path": f"{folder}/train.jsonl", "eval_path": f"{folder}/eval.jsonl", "epochs": 2}
        arguments = [f"--model.name={model}", f"--data.domains={json.dumps([domain])}", "--data.seq_len=64"]
        arguments += [
            "--data.batch_size=8",
            "--trainer.devices=1",
            f"--trials={count}",
            f"--out={folder}/out",
        ]
        patches.enter_context(patch.object(sys, "argv", ["cpt", "influence", *arguments]))
        for owner, name in [
            (ContinualLM, "training_step"),
            (trials, "score_windows"),
            (trials.Trials, "on_train_start"),
            (trials.Trials, "on_train_end"),
        ]:
            patches.enter_context(patch.object(owner, name, clocked(name, getattr(owner, name))))
        cpt.cli.main()
        work = seconds["training_step"] + seconds["score_windows"]
        ratio = (moments["on_train_end"] - moments["on_train_start"]) / work
        print(f"A trial takes {ratio:.2f} times its {work / count:.2f} s of training and scoring.")
        return json.loads((folder / "out/influence.json").read_text())


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    documents = Documents(Source(str(options.corpora / "general.jsonl.gz")))
    openings = list(dict.fromkeys("".join(document.chunks)[:CHARS] for document in documents))
    texts = [openings[n] for n in np.random.default_rng(0).permutation(len(openings))]
    unique, repeated, evaluation = texts[:UNIQUE], texts[UNIQUE : UNIQUE + REPEATED], texts[-EVALUATED:]

    print("With nothing planted:")
    study(options.model, unique, evaluation, options.trials)
    print("With repeated documents, and training document 0 as evaluation document 0:")
    found = study(options.model, unique + repeated * COPIES, unique[:1] + evaluation, options.trials)
    for measure, part in {"accuracy": found, "log-likelihood": found["log_likelihood"]}.items():
        once, often = (np.mean(values) for values in np.split(part["memorization"], [UNIQUE]))
        print(f"By {measure}: memorization {once:.3f} if unique, {often:.3f} if repeated.")
        print("The strongest pair:", part["influence"][0])


if __name__ == "__main__":
    main()
