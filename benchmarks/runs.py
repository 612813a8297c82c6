"""Whole runs through the Python API, with the time of each of their parts."""

import logging
import tempfile
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning import Trainer, seed_everything
from lightning.pytorch.profilers import SimpleProfiler

import cpt
from cpt.module import ContinualLM


class Timed(NamedTuple):
    module: ContinualLM
    seconds: float
    parts: Mapping[str, list[float]]  # each call of each of Lightning's hooks

    def calls(self, word: str) -> list[float]:
        return [seconds for name, calls in self.parts.items() if word in name for seconds in calls]


class QuietProfiler(SimpleProfiler):
    def describe(self) -> None:
        pass


def fit(model: dict[str, Any], data: dict[str, Any], callbacks: list[Any], seed: int = 0) -> Timed:
    cpt.keep_freed_memory()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    seed_everything(seed, verbose=False)
    profiler, module, started = QuietProfiler(), ContinualLM(**model), time.perf_counter()
    with tempfile.TemporaryDirectory() as root:
        Trainer(
            default_root_dir=root,
            devices=1,
            max_epochs=1,
            precision="bf16-mixed",
            callbacks=callbacks,
            profiler=profiler,
            logger=False,
            enable_checkpointing=any(isinstance(each, cpt.Checkpoint) for each in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, cpt.Domains(**data))
    return Timed(module, time.perf_counter() - started, profiler.recorded_durations)
