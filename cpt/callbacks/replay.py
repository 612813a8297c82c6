"""Mixes rows of earlier domains into each batch, and chooses which rows to keep."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from lightning import LightningModule, Trainer

from cpt.callbacks.base import Callback
from cpt.data.plan import Batch, Needs, Stage
from cpt.data.rows import Rows
from cpt.errors import require
from cpt.keyed import make_key
from cpt.replay.buffer import Buffer
from cpt.replay.looks import Looker
from cpt.replay.pool import Pool, Scoring
from cpt.replay.strategies import Name, make_strategy
from cpt.replay.strategies.base import Strategy

if TYPE_CHECKING:
    from cpt.module import ContinualLM


class Replay(Callback):
    def __init__(
        self,
        strategy: Name | Strategy = "uniform",
        fraction: float = 0.25,
        capacity: int = 4096,
        options: dict[str, Any] | None = None,
        candidates: int | None = None,
        looks: int | None = None,
        look_decay: float = 1.0,
        sensitivity: Literal["adam", "sgd"] = "adam",
    ) -> None:
        """Replay of earlier domains.

        Args:
            strategy: The rule for which rows to keep: a name, or your own by `class_path`.
            fraction: The share of each batch that is replayed, from the second domain on.
            capacity: The most rows kept, over all finished domains.
            options: The named strategy's own settings, such as `{quick: 0.44, slow: 0.12}`.
            candidates: Rows of each domain that are scored and chosen from. By default it is twice the
                domain's quota, or as many as cost a tenth of its training if that is fewer.
            looks: How often the candidates are scored within their domain. Default: the strategy's own.
            look_decay: The weight of each look against the next. Below 1, later looks weigh more.
            sensitivity: Whose sensitivity to compute: that of Adam, or that of plain SGD.
        """
        self.name: str = strategy if isinstance(strategy, str) else type(strategy).__qualname__
        if isinstance(strategy, str):
            self.strategy = make_strategy(strategy, options or {})
        else:
            require(not options, "`replay.options` is for a named strategy. Give yours `init_args`.")
            self.strategy = strategy
        require(0 <= fraction < 1, f"`replay.fraction` must be at least 0 and below 1, not {fraction}.")
        require(0 < look_decay <= 1, f"`replay.look_decay` must be above 0 and up to 1, not {look_decay}.")
        self.fraction = 0.0 if strategy == "none" else fraction
        counts = {"capacity": capacity if self.fraction else None, "candidates": candidates, "looks": looks}
        for key, count in counts.items():
            require(count is None or count > 0, f"`replay.{key}` must be above 0, not {count}.")
        self.candidates, self.sensitivity = candidates, sensitivity
        self.scoring = Scoring(tuple(self.strategy.needs), looks or self.strategy.looks, look_decay)
        self.buffer = Buffer(capacity)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.buffer = Buffer(self.buffer.capacity)
        self._pool: Pool | None = None
        self._saved_pool: dict[str, Any] | None = None
        self._probes: dict[str, Rows] = {}  # rows that were kept out of training
        self._accuracies: dict[str, list[float]] = {}  # on the probes, after each stage
        self._history: list[dict[str, Any]] = []

    @property
    def needs(self) -> Needs:
        return Needs(self.fraction, probe=bool(self.fraction) and self.strategy.steers)

    def result_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"strategy": self.name}
        if self.name != "none":
            settings |= {
                "fraction": self.fraction,
                "capacity": self.buffer.capacity,
                "looks": self.scoring.looks,
            }
            settings |= {"candidates": self.candidates, "look_decay": self.scoring.decay}
            settings |= {"sensitivity": self.sensitivity}
            plain = str | int | float | None
            settings |= {f"options.{k}": v for k, v in vars(self.strategy).items() if isinstance(v, plain)}
        return {f"replay.{key}": value for key, value in settings.items()}

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        adam = trainer.optimizers[0] if self.sensitivity == "adam" else None
        self._looker = Looker(module.lm, module.micro_batch_rows, adam)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if len(batch.replay_draws):
            require(
                len(self.buffer) > 0,
                "No rows of the earlier domains were kept, so there is nothing to replay. "
                "Raise `replay.capacity`, or set `replay.strategy` to none.",
            )
            key = make_key(batch.stage.seed, "replay", batch.stage.index)
            batch.tasks |= self.buffer.draw(key, batch.replay_draws)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if not self.fraction:
            return
        if self._pool is None:
            self._pool = self._open_pool(batch.stage)
        self._pool.follow(batch, self._looker)
        if batch.ends_stage:
            self._keep(self._pool, batch.stage)
            self._pool = None

    def _open_pool(self, stage: Stage) -> Pool:
        # Shares can give the new domain more than an equal part.
        room = self.buffer.capacity if self.strategy.steers else self.buffer.room()
        pool = Pool(stage, self.candidates or self.scoring.default_size(stage, room), self.scoring)
        saved, self._saved_pool = self._saved_pool, None
        if saved is not None and saved["needs"] == list(self.scoring.needs):  # a fork may need other scores
            pool.load_state_dict(saved)
        return pool

    def _keep(self, pool: Pool, stage: Stage) -> None:
        if pool.candidates is not None:
            rng = np.random.default_rng(make_key(stage.seed, "choose", stage.index))
            order = np.asarray(self.strategy.order(pool.candidates, rng), np.int64)
            require(
                len(set(order.tolist()) & set(range(len(pool.candidates)))) == order.size,
                f"`replay.strategy`: {self.name}'s `order` must give distinct numbers of candidates.",
            )
            kept = pool.candidates.take(order)
            kept = replace(kept, scores={k: v for k, v in kept.scores.items() if k != "features"})
            self.buffer.add(stage.name, kept, self._shares(stage) if self.strategy.steers else None)
        candidates = 0 if pool.candidates is None else len(pool.candidates)
        entry = {"candidates": candidates, "rows": self.buffer.sizes(), "shares": self.buffer.shares}
        self._history.append({"after": stage.name, **entry})

    def _shares(self, stage: Stage) -> dict[str, float]:
        self._probes[stage.name] = stage.probe()
        names = [*self.buffer.domains, stage.name]
        for age, name in enumerate(reversed(names)):
            # A domain with no probe, too small or from before a fork, counts as not forgotten.
            probe, accuracy = self._probes.get(name), 0.0
            if probe is not None and len(probe):
                by_row = self._looker.look(probe, ["accuracy"])["accuracy"]
                accuracy = float(np.average(by_row, weights=probe.target_counts))
            series = self._accuracies.setdefault(name, [accuracy] * age)
            series.append(accuracy)
        shares = self.strategy.shares([self._accuracies[name] for name in names])
        return dict(zip(names, map(float, shares), strict=True))

    def results(self) -> dict[str, Any]:
        return {"buffer": self._history}

    def state_dict(self) -> dict[str, Any]:
        pool = self._saved_pool
        if self._pool is not None:
            pool = {**self._pool.state_dict(), "needs": list(self.scoring.needs)}
        return {
            "buffer": self.buffer.state_dict(),
            "pool": pool,
            "probes": {name: vars(rows) for name, rows in self._probes.items()},
            "accuracies": self._accuracies,
            "history": self._history,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state_dict["buffer"])
        self._probes = {name: Rows(**rows).map(torch.clone) for name, rows in state_dict["probes"].items()}
        self._saved_pool, self._accuracies = state_dict["pool"], state_dict["accuracies"]
        self._history = state_dict["history"]
