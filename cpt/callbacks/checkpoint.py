"""Saves a run so that it can go on bit for bit, and stops it cleanly on a signal."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, cast

import lightning
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as LightningCheckpoint

from cpt import ranks
from cpt.bars import say
from cpt.callbacks.base import Callback
from cpt.data.plan import Batch
from cpt.errors import require
from cpt.run import checkpoints

if TYPE_CHECKING:
    from cpt.module import ContinualLM

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Checkpoint(Callback, LightningCheckpoint):  # the second base keeps Lightning from adding its own
    def __init__(
        self,
        every_steps: int | None = None,
        every_minutes: float = 15.0,
        keep: int = 2,
        start_from: str | None = None,
    ) -> None:
        """Checkpoints. One is always saved at a domain's end, and when the run is stopped.

        Args:
            every_steps: Save this often, instead of by the clock.
            every_minutes: Save this often.
            keep: How many of the newest to keep, besides the one at the last domain's end.
            start_from: A checkpoint to go on from, or to fork. Default: the folder's newest whole one.
        """
        for key, value in {"every_steps": every_steps, "every_minutes": every_minutes, "keep": keep}.items():
            require(value is None or value > 0, f"`checkpoint.{key}` must be above 0, not {value}.")
        self.every_steps, self.every_minutes, self.keep = every_steps, every_minutes, keep
        self.start_from = None if start_from is None else Path(start_from).expanduser()
        self._received = self._stopped_by = 0

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        self._saved_step, self._saved_at = module.tally.steps, time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # These replace Lightning's handlers, which can hang DDP. It puts back the originals at the end.
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _frame: FrameType | None) -> None:
        self._received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C doesn't wait

    def on_step_settled(self, trainer: Trainer, module: "ContinualLM", batch: Batch) -> None:
        # Signals and clocks differ between ranks, so they vote.
        late = time.monotonic() - self._saved_at >= 60 * self.every_minutes
        *signals, overdue = ranks.total(
            torch.tensor([*(n == self._received for n in STOP_SIGNALS), late]).int()
        )
        self._stopped_by = next((n for n, votes in zip(STOP_SIGNALS, signals, strict=True) if votes), 0)
        trainer.should_stop |= bool(self._stopped_by)
        due = overdue if self.every_steps is None else module.tally.steps % self.every_steps == 0
        if due or batch.ends_stage or self._stopped_by:
            self._save(trainer, module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`max_steps`, `max_time` or another callback can stop a run at any step."""
        module = cast("ContinualLM", pl_module)
        if module.tally.steps > self._saved_step:
            self._save(trainer, module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._stopped_by:
            name = signal.Signals(self._stopped_by).name
            say(f"Stopped by {name} after step {self._saved_step}, and saved. The same command continues.")
            # Lightning kills the first rank if another exits with an error, so only the first reports one.
            raise SystemExit(128 + self._stopped_by if trainer.is_global_zero else 0)

    def _save(self, trainer: Trainer, module: "ContinualLM") -> None:
        folder, tally = module.run.folder.checkpoints, module.tally
        state = {"pytorch-lightning_version": lightning.__version__, "global_step": tally.steps}
        state["callbacks"] = {callback.state_key: callback.state_dict() for callback in module.callbacks}
        module.on_save_checkpoint(state)
        checkpoints.save(checkpoints.path_of(folder, tally.steps), state, module, trainer.optimizers[0])
        domain_end = tally.domain_ends[-1] if tally.domain_ends else None
        ranks.on_first(lambda: checkpoints.prune(folder, tally.steps, self.keep, domain_end))
        for logger in trainer.loggers:
            logger.save()
        self._saved_step, self._saved_at = tally.steps, time.monotonic()
