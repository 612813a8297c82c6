"""The metrics as torchmetrics classes: thin state on top of the functions."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torchmetrics import Metric

from cpt.metrics import matrix, tradeoff
from cpt.metrics.groups import wamica
from cpt.metrics.speed import lca
from cpt.metrics.text import Totals

Rows = list[NDArray[np.float64]]


class TextScores(Metric):
    """Loss, perplexity, bits per byte and accuracy. Sums are added over batches and ranks, then divided."""

    full_state_update = False
    sums: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, nats: Tensor, correct: Tensor, utf8_bytes: int = 0) -> None:
        """Takes each target's loss, whether it was the top prediction, and the size of their text."""
        counts = [nats.numel(), utf8_bytes]
        self.sums += torch.stack([nats.double().sum(), correct.double().sum(), *self.sums.new_tensor(counts)])

    def compute(self) -> dict[str, Tensor]:
        measures = Totals(*self.sums.tolist()).measures()
        return {name: self.sums.new_tensor(value) for name, value in measures.items()}


class _OverStages(Metric):
    """Takes one row of scores for each stage. The rows are totals, the same on every rank."""

    full_state_update = True
    rows: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"sync_on_compute": False, **kwargs})
        self.add_state("rows", [], dist_reduce_fx=None)

    def update(self, scores: ArrayLike) -> None:
        self.rows.append(torch.as_tensor(scores, dtype=torch.float64).detach().clone())

    def compute(self) -> Tensor:
        value = self._value([row.cpu().numpy() for row in self.rows]) if self.rows else None
        return torch.tensor(math.nan if value is None else value, dtype=torch.float64)

    def _value(self, rows: Rows) -> float | None:
        raise NotImplementedError


def _trained(rows: Rows) -> Rows:
    """The square of R that is known so far: rows may also score domains that are yet to come."""
    return [row[: len(rows)] for row in rows]


class AverageAccuracy(_OverStages):
    """A. Update it with each domain's row of R."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.average_accuracy(_trained(rows))


class FinalAccuracy(_OverStages):
    """The mean of the last row. Update it with each domain's row of R."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.final_accuracy(_trained(rows))


class BackwardTransfer(_OverStages):
    """BWT. Update it with each domain's row of R, and say `losses=True` where lower scores are better."""

    def __init__(self, losses: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.losses = losses

    def _value(self, rows: Rows) -> float | None:
        return matrix.bwt(_trained(rows), higher_is_better=not self.losses)


class FinalBackwardTransfer(BackwardTransfer):
    """BWT of the last model alone."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.final_bwt(_trained(rows), higher_is_better=not self.losses)


class Remembering(_OverStages):
    """REM. Update it with each domain's row of accuracies."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.rem(_trained(rows))


class PositiveBackwardTransfer(_OverStages):
    """BWT+. Update it with each domain's row of accuracies."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.bwt_plus(_trained(rows))


class ForwardTransfer(_OverStages):
    """FWT. Update it with each domain's row of R."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.fwt(_trained(rows))


class AccuracyForgetting(_OverStages):
    """Chaudhry's forgetting. Update it with each domain's row of accuracies."""

    def _value(self, rows: Rows) -> float | None:
        return matrix.accuracy_forgetting(_trained(rows))


class Forgetting(_OverStages):
    """Forgetting in nats. Update it with each domain's row of losses."""

    def _value(self, rows: Rows) -> float | None:
        return tradeoff.forgetting(_trained(rows))


class Gain(_OverStages):
    """Update it with the domains' losses: the base model's first, then each stage's."""

    def _value(self, rows: Rows) -> float | None:
        return tradeoff.gain(rows[0], rows[-1])


class Drift(_OverStages):
    """Update it with the watch sets' losses: the base model's first, then each stage's."""

    def _value(self, rows: Rows) -> float | None:
        return tradeoff.drift(rows[0], rows[-1])


class MICA(_OverStages):
    """The last stage's MICA. Update it after each domain with the accuracies of all groups trained so far."""

    def _value(self, rows: Rows) -> float | None:
        return float(rows[-1].min())


class WAMICA(_OverStages):
    """Update it after each domain with the accuracies of all groups trained so far."""

    def _value(self, rows: Rows) -> float | None:
        return wamica([row.min() for row in rows])


class LCA(_OverStages):
    """Update it once for each domain, with its accuracy after 0, 1, ... `beta` of its steps."""

    def __init__(self, beta: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.beta = beta

    def _value(self, rows: Rows) -> float | None:
        return lca([row.tolist() for row in rows], self.beta)
