"""Mixes rows of earlier domains into each batch."""

from typing import Any, Literal

from lightning import Callback, LightningModule, Trainer

from cpt.data.module import domains_of
from cpt.data.plan import Batch
from cpt.errors import require
from cpt.keyed import make_key
from cpt.replay.buffer import Buffer
from cpt.replay.reservoir import Reservoir


class Replay(Callback):
    def __init__(
        self, strategy: Literal["none", "uniform"] = "uniform", fraction: float = 0.25, capacity: int = 4096
    ) -> None:
        """Replay of earlier domains.

        Args:
            strategy: Which rows to keep: `uniform` is a random sample of those trained on.
            fraction: The share of each batch that is replayed, from the second domain on.
            capacity: The most rows kept, over all finished domains.
        """
        require(strategy in ("none", "uniform"), f"`replay.strategy` is none or uniform, not {strategy!r}.")
        require(0 <= fraction < 1, f"`replay.fraction` must be at least 0 and below 1, not {fraction}.")
        self.fraction = 0.0 if strategy == "none" else fraction
        require(capacity > 0 or not self.fraction, f"`replay.capacity` must be above 0, not {capacity}.")
        self.buffer = Buffer(capacity)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = domains_of(trainer)
        data.reserve_for_replay(self.fraction)
        self._seed = data.seed

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if len(batch.replay_draws):
            key = make_key(self._seed, "replay", batch.stage.index)
            batch.tasks |= self.buffer.draw(key, batch.replay_draws)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if not self.fraction:
            return
        stage = batch.stage
        if batch.step == 0:
            self._reservoir = Reservoir(self.buffer.room(), make_key(self._seed, "keep", stage.index))
        self._reservoir.offer(batch.row_numbers, batch.tasks[stage.name])
        if batch.ends_stage and (rows := self._reservoir.rows()) is not None:
            self.buffer.add(stage.name, rows)
