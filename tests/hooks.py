"""Callbacks that bring about what can happen to a run."""

import json
import os
import resource
import signal
from pathlib import Path

import cpt


def given(name, /, **settings):
    """The value of `--trainer.callbacks`."""
    return json.dumps([{"class_path": f"hooks.{name}", "init_args": settings}])


class Signal(cpt.Callback):
    """Sends one rank a signal during a step."""

    def __init__(self, name: str, step: int, rank: int = 0):
        self.number, self.step, self.rank = signal.Signals[name], step, rank

    def on_before_backward(self, trainer, module, loss):
        if module.tally.steps + 1 == self.step and trainer.global_rank == self.rank:
            self.step = -1
            os.kill(os.getpid(), self.number)


class FullDisk(cpt.Callback):
    """From a step on, no file can grow large."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.tally.steps == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


class Hold(cpt.Callback):
    """Says that training has begun, and waits."""

    def on_train_start(self, trainer, module):
        Path("holding").touch()
        signal.pause()
