"""Follows a sample of the first domain's rows: how fast each is learned, and then how fast it is lost."""

from typing import TYPE_CHECKING, Any

import numpy as np
from lightning import LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from cpt.callbacks.base import Callback
from cpt.data.plan import Batch
from cpt.errors import require
from cpt.metrics.correlation import correlations
from cpt.replay.candidates import Candidates
from cpt.replay.looks import SPEEDS, Looker
from cpt.replay.pool import Pool, Scoring

if TYPE_CHECKING:
    from cpt.module import ContinualLM

MOST_ROWS, MOST_LOOKS = 10_000, 100


class RowScores(Callback):
    def __init__(self, rows: int = 256, looks: int = 6) -> None:
        """Records the scores by which replay's strategies choose rows. It changes nothing in training.

        Args:
            rows: How many to follow, of those trained on before the first look.
            looks: How often they are scored in each domain.
        """
        require(4 <= rows <= MOST_ROWS, f"RowScores' `rows` must be from 4 to {MOST_ROWS:,}, not {rows}.")
        require(0 < looks <= MOST_LOOKS, f"RowScores' `looks` must be from 1 to {MOST_LOOKS}, not {looks}.")
        self.rows, self.scoring = rows, Scoring((*SPEEDS, "sensitivity"), looks, 1.0)

    def result_settings(self) -> dict[str, Any]:
        return {"row_scores.rows": self.rows, "row_scores.looks": self.scoring.looks}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._pool: Pool | None = None
        self._saved_pool: dict[str, Any] | None = None
        self._learned: Candidates | None = None  # once their domain has ended
        self._known: Tensor | None = None  # the targets that were right by then
        self._learning: list[dict[str, Any]] = []
        self._forgetting: list[dict[str, Any]] = []

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        self._module = module
        self._looker = Looker(module.lm, module.micro_batch_rows, trainer.optimizers[0])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        step, due = self._module.tally.steps, batch.step in self.scoring.look_steps(batch.stage)
        if self._learned is None:
            if self._pool is None:
                self._pool = Pool(batch.stage, self.rows, self.scoring)
                if self._saved_pool is not None:
                    self._pool.load_state_dict(self._saved_pool)
            self._pool.follow(batch, self._looker)
            if due and self._pool.candidates is not None:
                means = self._pool.candidates.scores
                found = {
                    name: correlations(means["accuracy"], means[name]) for name in self.scoring.needs[1:]
                }
                self._learning.append({"step": step, **found})
            if batch.ends_stage:
                self._learned, self._pool, self._saved_pool = self._pool.candidates, None, None
        if due and self._learned is not None:
            correct, speeds = self._looker.correct(self._learned.rows), self._learned.scores["accuracy"]
            if self._known is None:
                self._known = correct
            else:
                known, kept = (each.sum(1).numpy() for each in (self._known, self._known & correct))
                self._forgetting.append({"step": step, **_what_is_kept(speeds, known, kept)})

    def results(self) -> dict[str, Any]:
        if self._learned is None:
            return {}
        rows = {name: values.tolist() for name, values in self._learned.scores.items()}
        return {"row_scores": {"learning": self._learning, "forgetting": self._forgetting, "rows": rows}}

    def state_dict(self) -> dict[str, Any]:
        return {
            "pool": self._saved_pool if self._pool is None else self._pool.state_dict(),
            "learned": None if self._learned is None else self._learned.state_dict(),
            "known": self._known,
            "looks": [self._learning, self._forgetting],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved_pool, self._known, learned = (state_dict[key] for key in ("pool", "known", "learned"))
        self._learned = None if learned is None else Candidates.from_state(learned)
        self._learning, self._forgetting = state_dict["looks"]


def _what_is_kept(speeds: NDArray[Any], known: NDArray[Any], kept: NDArray[Any]) -> dict[str, Any]:
    """From each row's count of targets that were once right, and of those that still are.

    A ratio of accuracies would favour slow rows, since rows chosen for a low score tend to rise anyway.
    """
    quarters = np.array_split(np.argsort(speeds, kind="stable"), 4)
    shares = [float(kept[part].sum() / total) if (total := known[part].sum()) else None for part in quarters]
    some = known > 0
    return {"kept": shares, "speed": correlations(speeds[some], kept[some] / known[some])}
