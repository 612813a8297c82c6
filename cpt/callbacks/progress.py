"""The progress bar of training."""

import time
from typing import TYPE_CHECKING, Any, cast

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from cpt.bars import progress_bar
from cpt.data.module import domains_of
from cpt.data.plan import Batch

if TYPE_CHECKING:
    from cpt.module import ContinualLM

SMOOTHING = 0.9
LAYOUT = "{desc} {percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"


class Progress(ProgressBar):
    """Shows the domain, its loss, the tokens a second and the time left. Tokenizing and scoring follow it."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None
        self._tokens = self._seconds = 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        data, stage = domains_of(trainer), batch.stage
        label = f"{stage.name} ({stage.index + 1} of {len(data.domains)})"
        if self._bar is None:
            done = cast("ContinualLM", pl_module).tally.steps
            options = {"initial": done, "bar_format": LAYOUT, "smoothing": 0}
            self._bar = progress_bar(label, done + len(data.plan), "step", self._enabled, **options)
        self._bar.set_description_str(label, refresh=False)
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._tokens = SMOOTHING * self._tokens + batch.target_count
        self._seconds = SMOOTHING * self._seconds + outputs["finished_at"] - self._started
        speed = self._tokens / self._seconds
        self._bar.set_postfix_str(f"loss {outputs['loss']:.3f}, {speed:,.0f} tok/s", refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
