"""Trains the last domain again and again from the same start, in one `fit`, and scores each result."""

import copy
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from cpt.bars import progress_bar, say
from cpt.callbacks.base import Callback
from cpt.callbacks.replay import Replay
from cpt.data.plan import Batch, Plan, Position
from cpt.disk import replacing
from cpt.lm.scoring import score_windows
from cpt.module import ContinualLM
from cpt.replay.looks import FORWARD_COST
from cpt.studies.subjects import Subjects

STEPS_TO_TIME = 3


def trial_path(folder: Path, trial: int) -> Path:
    return folder / "trials" / f"{trial:06d}.npz"


class TrialPlan(Plan):
    def __init__(self, subjects: Subjects, trials: list[int]) -> None:
        super().__init__([], Position())
        self.subjects, self.trials = subjects, trials
        self.steps = sum(subjects.stage(trial).steps for trial in trials)

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        for stage in map(self.subjects.stage, self.trials):
            yield from map(stage.batch, range(stage.steps))


class Trials(Callback):
    """It must stand before `replay` among the callbacks, to put that back before it fills a batch."""

    plan: TrialPlan

    def __init__(self, folder: Path, replay: Replay, sample: int | None, speaks: bool) -> None:
        self.folder, self.replay, self.sample, self.speaks = folder, replay, sample, speaks
        self._done = self._steps = 0

    def result_settings(self) -> dict[str, Any]:
        return {"--sample": self.sample}

    def _holders(self, module: ContinualLM) -> list[Any]:
        return [module, module.trainer.optimizers[0], module.trainer.precision_plugin, self.replay]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(ContinualLM, pl_module)
        self.replay.prepare_for(self.plan.subjects.stage(None))  # once, for all the trials
        states = [holder.state_dict() for holder in self._holders(module)]
        self._start = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), states)
        self._tally = copy.deepcopy(module.tally)
        self._bar = progress_bar("trials", len(self.plan.trials), "trial", self.speaks)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if batch.step == 0 and self._done:
            module = cast(ContinualLM, pl_module)
            for holder, state in zip(self._holders(module), self._start, strict=True):
                holder.load_state_dict(state if holder is module else copy.deepcopy(state))
            module.run.tally = copy.deepcopy(self._tally)
        self._began = time.perf_counter()

    def on_step_settled(self, trainer: Trainer, module: ContinualLM, batch: Batch) -> None:
        self._steps += 1
        if self.speaks and self._steps == min(STEPS_TO_TIME, len(self.plan)):
            self._foretell(time.perf_counter() - self._began, batch)
        if batch.ends_stage:
            self._score(module, self.plan.trials[self._done])
            self._done += 1
            self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def _foretell(self, step_seconds: float, batch: Batch) -> None:
        subjects = self.plan.subjects
        scored = (subjects.training.target_count + subjects.evaluation.target_count) * len(self.plan.trials)
        seconds = step_seconds * (len(self.plan) + FORWARD_COST * scored / batch.target_count)
        say(
            f"This will take about {tqdm.format_interval(math.ceil(seconds))}. The same command continues it."
        )

    def _score(self, module: ContinualLM, trial: int) -> None:
        subjects, by_document = self.plan.subjects, {}
        for side, text in {"train": subjects.training, "eval": subjects.evaluation}.items():
            scores = score_windows(module.lm, text, len(text.lengths), module.scoring_tokens)
            owners = np.unique(text.documents, return_inverse=True)[1]
            targets = np.bincount(owners, text.lengths)
            by_document[f"{side}_accuracy"] = np.bincount(owners, scores.correct) / targets
            by_document[f"{side}_log_likelihood"] = -np.bincount(owners, scores.nats) / targets
        with replacing(trial_path(self.folder, trial)) as unfinished, unfinished.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **by_document)
