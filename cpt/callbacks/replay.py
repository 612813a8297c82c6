"""Mixes protected rows into each batch, and chooses which rows to keep."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from lightning import LightningModule, Trainer

from cpt.callbacks.base import Callback
from cpt.data.module import Domains, domains_of
from cpt.data.plan import PROBE_RANGE, Batch, Needs, Stage
from cpt.data.sources import BASE
from cpt.errors import require
from cpt.keyed import make_key
from cpt.protect import regulator
from cpt.protect.guard import Guard, Workbench
from cpt.protect.ingredients import Ingredients
from cpt.protect.tuning import OF_FORMAT_1, Tuning
from cpt.replay import accuracies
from cpt.replay.buffer import Buffer
from cpt.replay.looks import Looker
from cpt.replay.pool import Pool, Scoring
from cpt.replay.strategies import Name, make_strategy
from cpt.replay.strategies.base import Strategy

if TYPE_CHECKING:
    from cpt.lifecycle import RunModule
    from cpt.module import ContinualLM


class Replay(Callback):
    def __init__(
        self,
        strategy: Name | Strategy = "auto",
        fraction: float = 0.25,
        capacity: int = 4096,
        budget: float | None = None,
        base_data: Any = None,
        protect_base: bool | None = None,
        predictions: bool | None = None,
        weight: float | None = None,
        coupled_head: bool | None = None,
        shield: bool | None = None,
        regulate: bool | None = None,
        options: dict[str, Any] | None = None,
        candidates: int | None = None,
        looks: int | None = None,
        look_decay: float = 1.0,
        sensitivity: Literal["adam", "sgd"] = "adam",
    ) -> None:
        """Replay of what the model knows. The five switches are on under `auto`, and off otherwise.

        Args:
            strategy: The rule for which rows to keep: a name, or your own by `class_path`.
            fraction: The share of each batch that is replayed, once there is something to replay.
            capacity: The most rows kept, over the base rows and all finished domains.
            budget: The most that the loss of the base rows or of a finished domain may rise, in nats a token.
            base_data: Text like the base model's training data, to use in place of rows that it writes.
            protect_base: Replay base rows from the first step.
            predictions: Train toward what the model predicted on a row, in place of the row's tokens.
            weight: Of a replayed token's loss. Default: 8 with `predictions`, else 1.
            coupled_head: Give all of the output head's tokens one second moment in Adam.
            shield: Damp each layer's updates along the directions that the replayed rows use most.
            regulate: Move replay's shares and weight toward what is being forgotten.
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
        switches = {"protect_base": protect_base, "predictions": predictions, "regulate": regulate}
        switches |= {"coupled_head": coupled_head, "shield": shield}
        self.ingredients = Ingredients.choose(
            strategy == "auto", self.fraction > 0, weight, budget, base_data, **switches
        )
        self._base_by_default = protect_base is None and base_data is None
        self.buffer = Buffer(capacity)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._module = cast("ContinualLM", pl_module)
        self.buffer = Buffer(self.buffer.capacity)
        self._regulator = regulator.Regulator(self.ingredients.budget)
        self._guard = Guard(self.ingredients, self.buffer, self._regulator)
        self._accuracies, self._tuning = accuracies.Accuracies(), Tuning()
        self._pool: Pool | None = None
        self._saved_pool: dict[str, Any] | None = None
        self._history: list[dict[str, Any]] = []

    def on_settings(self, module: "RunModule", data: Domains) -> None:
        if module.pretrained.from_scratch and self._base_by_default:  # random weights know nothing
            self.ingredients = replace(self.ingredients, protect_base=False)
        uses = self.ingredients
        probe = max(accuracies.PROBE_SHARE * self.strategy.steers, regulator.PROBE_SHARE * uses.regulate)
        base_rows = self.buffer.base_room() + PROBE_RANGE[1]
        data.needs = Needs(
            self.fraction, probe if self.fraction else 0, uses.protect_base, uses.base_data, base_rows
        )

    def result_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"strategy": self.name, **self.ingredients.result_settings()}
        if self.name != "none":
            settings |= {"fraction": self.fraction, "capacity": self.buffer.capacity}
            settings |= {"candidates": self.candidates, "sensitivity": self.sensitivity}
            settings |= {"looks": self.scoring.looks, "look_decay": self.scoring.decay}
            plain = str | int | float | None
            settings |= {f"options.{k}": v for k, v in vars(self.strategy).items() if isinstance(v, plain)}
        return {f"replay.{key}": value for key, value in settings.items()}

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        adam = trainer.optimizers[0] if self.sensitivity == "adam" else None
        self._looker = Looker(module.lm, module.micro_batch_rows, adam)
        self._bench = Workbench(
            module.lm,
            partial(module.load_lm, None),
            module.pretrained.tokenizer,
            domains_of(trainer).corpus.base,
            module.micro_batch_rows,
            module.shield,
            module.shows_progress,
        )

    def prepare_for(self, stage: Stage) -> None:
        if self._guard.ready_for != stage.index:
            self._guard.prepare(stage, self._module.tally.steps == 0, self._bench)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        self.prepare_for(batch.stage)
        steering = self._steering()
        batch.pace = steering.pace
        if len(batch.replay_draws):
            require(
                len(self.buffer) > 0,
                "No rows of the earlier domains were kept, so there is nothing to replay. "
                "Raise `replay.capacity`, or set `replay.strategy` to none.",
            )
            key = make_key(batch.stage.seed, "replay", batch.stage.index)
            for name, rows in self.buffer.draw(key, batch.replay_draws, steering.shares).items():
                rows = self._guard.for_replay(name, rows, batch.stage, self._tuning.text_share)
                batch.tasks[name] = rows.weighted(self.ingredients.weight * steering.weight)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if not self.fraction:
            return
        stage, lm, size = batch.stage, self._bench.lm, self._bench.batch_rows
        if self._regulator.is_due(stage, batch.step, self._module.tally.steps):
            self._regulator.check(lm, size, self._module.tally.steps, batch.ends_stage)
            self._regulator.record(self._module.tally.steps, self._steering())
            rises = {f"protected/{name}/rise": rise for name, rise in self._regulator.rises.items()}
            pl_module.log_dict(rises, batch_size=1)
        if self._pool is None:
            self._pool = self._open_pool(stage)
        self._pool.follow(batch, self._looker)
        if batch.ends_stage:
            self._keep(self._pool, stage)
            self._pool = None
            if self.ingredients.regulate:
                self._regulator.protect(stage.name, stage.probe(), lm, size)

    def _steering(self) -> regulator.Steering:
        if not self.ingredients.regulate:
            return regulator.Steering(None)
        rises, budget = self._regulator.rises, self.ingredients.budget
        return regulator.steer(self.buffer.mix(), rises, budget, self._tuning.fastest_pace)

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
            shares = None
            if self.strategy.steers:
                names = [name for name in (*self.buffer.domains, stage.name) if name != BASE]
                series = self._accuracies.after(stage, names, self._looker)
                shares = dict(zip(names, map(float, self.strategy.shares(series)), strict=True))
            self.buffer.add(stage.name, kept, shares)
        candidates = 0 if pool.candidates is None else len(pool.candidates)
        entry = {"candidates": candidates, "rows": self.buffer.sizes(), "shares": self.buffer.mix()}
        self._history.append({"after": stage.name, **entry})

    def results(self) -> dict[str, Any]:
        protected = [BASE] * self.ingredients.protect_base + self._module.run.finished[:-1]
        return {"buffer": self._history, **self._regulator.results(protected)}

    def state_dict(self) -> dict[str, Any]:
        pool, shield = self._saved_pool, self._module.shield
        if self._pool is not None:
            pool = {**self._pool.state_dict(), "needs": list(self.scoring.needs)}
        return {
            "buffer": self.buffer.state_dict(),
            "pool": pool,
            "accuracies": self._accuracies.state_dict(),
            "history": self._history,
            "ingredients": self.ingredients.result_settings(),
            "tuning": self._tuning._asdict(),
            "guard": self._guard.state_dict(),
            "regulator": self._regulator.state_dict(),
            "shield": None if shield is None else shield.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state_dict["buffer"])
        self._accuracies.load_state_dict(state_dict["accuracies"])
        self._saved_pool, self._history = state_dict["pool"], state_dict["history"]
        self._guard.load_state_dict(state_dict["guard"])
        if self.ingredients.regulate:
            self._regulator.load_state_dict(state_dict["regulator"])
        self._tuning = Tuning(**state_dict["tuning"]) if "tuning" in state_dict else OF_FORMAT_1
        if (shield := self._module.shield) is not None:
            shield.tuning = self._tuning
            if state_dict["shield"] is not None:
                shield.load_state_dict(state_dict["shield"])
        self._guard.follow_fork(state_dict["ingredients"])
