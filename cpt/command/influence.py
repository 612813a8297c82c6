"""`cpt influence`."""

import argparse
import json
import math
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from cpt.command import children
from cpt.disk import write_atomically
from cpt.errors import require

if TYPE_CHECKING:
    from cpt.studies.subjects import Subjects


def main() -> None:
    parser = argparse.ArgumentParser(
        "cpt influence",
        description="Trains on random subsets of the last domain's documents, to find what each one does. "
        "Other arguments are those of `cpt fit`.",
        allow_abbrev=False,
    )
    parser.add_argument("--trials", type=int, default=100, help="rounded up to tens; default: %(default)s")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the trials and the results")
    parser.add_argument("--sample", type=int, help="train on and study only so many of the documents")
    parser.add_argument("--worker", type=int, default=0, help=argparse.SUPPRESS)
    options, common = parser.parse_known_args(sys.argv[2:])
    require(0 < options.trials <= 10**5, f"`--trials` must be from 1 to 100,000, not {options.trials}.")
    require(options.sample is None or options.sample >= 10, "`--sample` must be at least 10.")
    with ExitStack() as cleanup:
        subjects, trials = _run_trials(options, common, cleanup)
        if not options.worker:
            _write(subjects, options.out, trials)


def _run_trials(options: argparse.Namespace, common: list[str], cleanup: ExitStack) -> tuple["Subjects", int]:
    import torch
    from lightning import Trainer

    from cpt.bars import say
    from cpt.command.training import TRAINER_DEFAULTS
    from cpt.studies.subjects import Subjects
    from cpt.studies.subsets import BLOCK, KEPT
    from cpt.studies.trials import TrialPlan, Trials, trial_path

    out, worker = options.out, options.worker
    command = children.quietly("plan", *common)
    module, data, given = command.model, command.datamodule, command.trainer
    require(not command.exposure.canaries, "`exposure.canaries` is for `cpt fit`.")
    subjects = Subjects(data, module.pretrained.tokenizer, options.sample)
    stored = [int(path.stem) + 1 for path in out.glob("trials/[0-9]*.npz")]
    count = math.ceil(max([options.trials, *stored]) / BLOCK) * BLOCK
    if not worker:
        bound = 0.5 * math.sqrt(1 / (count * KEPT / BLOCK - 1) + 1 / (count * (1 - KEPT / BLOCK) - 1))
        say(
            f"{count} trials on {len(subjects.documents):,} documents. "
            f"No standard error of an accuracy can pass {bound:.3f}."
        )

    start = out / "earlier" if len(data.domains) > 1 else None
    if start is not None and not worker:
        earlier = json.dumps(command.config["plan.data.domains"][:-1])
        list(children.fit([([*common, f"--data.domains={earlier}"], start)]))

    devices = given.device_ids
    on_cpu = given.strategy.root_device.type == "cpu"
    callback = Trials(out, command.replay, options.sample, speaks=not worker)
    root = cleanup.enter_context(tempfile.TemporaryDirectory()) if worker else out / "study"
    settings = TRAINER_DEFAULTS | {
        "precision": given.precision,
        "accelerator": given.strategy.root_device.type,
    }
    settings |= {"devices": 1 if on_cpu else [devices[worker]], "callbacks": [callback, command.replay]}
    trainer = Trainer(**settings, logger=False, enable_checkpointing=False, enable_progress_bar=False)  # type: ignore[arg-type]
    module.given_root = Path(root)
    # The study's folder refuses other settings, other text and a second writer, as any run's does.
    run = module.open_run(trainer, data, start)
    run.copies_models = False
    data.corpus.notes.clear()  # the plan has said them
    cleanup.callback(run.folder.unlock)

    pending = [trial for trial in range(count) if not trial_path(out, trial).exists()]
    threads = max(1, torch.get_num_threads() // (1 if worker else len(devices)))
    others = [
        children.start([*sys.argv[1:], f"--worker={number}"], OMP_NUM_THREADS=str(threads))
        for number in sorted({trial % len(devices) for trial in pending} - {0} if not worker else ())
    ]
    for process in others:
        cleanup.callback(process.kill)
    torch.set_num_threads(threads)
    if own := [trial for trial in pending if trial % len(devices) == worker]:
        data.plan = callback.plan = TrialPlan(subjects, own)
        trainer.fit(module, datamodule=data)
    for process in others:
        children.wait(process)
    return subjects, count


def _write(subjects: "Subjects", out: Path, trials: int) -> None:
    from cpt.report.influence_page import influence_page
    from cpt.studies.influence import estimate

    found = estimate(subjects, out, trials)
    write_atomically(out / "influence.json", json.dumps(found, allow_nan=False) + "\n")
    page = influence_page(
        found,
        lambda place: subjects.describe(subjects.training, subjects.all_documents[place]),
        lambda place: subjects.describe(subjects.evaluation, int(subjects.eval_documents[place])),
    )
    write_atomically(out / "report.html", page)
    sure = found["significant_pairs"], found["log_likelihood"]["significant_pairs"]
    print(
        f"Significant pairs: {sure[0]} by accuracy, {sure[1]} by log-likelihood.\nWrote {out / 'report.html'}"
    )
