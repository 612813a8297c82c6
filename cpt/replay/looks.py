"""One look at a pool of rows: the scores that a strategy needs, from as few passes as can give them."""

from collections.abc import Collection
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cpt.data.rows import Rows
from cpt.lm.head import Judged
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import frozen, measure_rows
from cpt.replay.sensitivity import Root, adam_root, in_one_pass, one_pass_suits, row_by_row, sgd_root

SPEEDS = ("accuracy", "confidence")
# What a look at one row costs, where training on it costs 1.
FORWARD_COST = 0.45
SENSITIVITY_COST = 1.4


def look_cost(needs: Collection[str]) -> float:
    if "sensitivity" in needs:
        return SENSITIVITY_COST  # its forward pass gives the speeds too
    return FORWARD_COST * any(speed in needs for speed in SPEEDS)


class Looker:
    def __init__(self, lm: LanguageModel, batch_rows: int, adam: torch.optim.Optimizer | None) -> None:
        self.lm, self.batch_rows, self.adam = lm, batch_rows, adam

    def look(self, rows: Rows, needs: Collection[str]) -> dict[str, NDArray[Any]]:
        """Each row's accuracy, confidence and sensitivity now, as far as they are needed."""
        if not look_cost(needs):
            return {}
        values = self._with_sensitivity(rows) if "sensitivity" in needs else self._speeds(rows)
        columns = zip((*SPEEDS, "sensitivity"), values.double().T, strict=False)
        return {name: column.numpy().copy() for name, column in columns if name in needs}

    @torch.no_grad()
    def features(self, rows: Rows) -> NDArray[Any]:
        """Each row's mean last hidden state."""

        def mean_state(batch: Rows) -> Tensor:
            batch = batch.to(self.lm.model.device)
            states, places, _ = self.lm.states(batch, hidden=True)
            spread = states.new_zeros(batch.inputs.numel(), states.shape[-1]).index_copy_(0, places, states)
            sums = spread.unflatten(0, batch.inputs.shape).sum(1, dtype=torch.float32)
            return sums / batch.target_counts.clamp(min=1)[:, None]

        return measure_rows(self.lm, rows, self.batch_rows, mean_state).numpy()

    @torch.no_grad()
    def correct(self, rows: Rows) -> Tensor:
        """Whether each target is the top prediction."""
        score, width = self.lm.scorer(), rows.inputs.shape[1]

        def measure(batch: Rows) -> Tensor:
            return F.pad(score(batch).judged.correct.int(), (0, width - batch.inputs.shape[1]))

        return measure_rows(self.lm, rows, self.batch_rows, measure).bool()

    @torch.no_grad()
    def _speeds(self, rows: Rows) -> Tensor:
        score = self.lm.scorer()
        return measure_rows(self.lm, rows, self.batch_rows, lambda batch: _means(score(batch).judged, batch))

    def _with_sensitivity(self, rows: Rows) -> Tensor:
        root: Root = sgd_root if self.adam is None else partial(adam_root, self.adam)
        method = in_one_pass if self._one_pass else row_by_row
        if self.lm.model.device.type == "cpu":
            root = cache(root)  # on a GPU, memory is dearer than this pass over the weights

        def measure(batch: Rows) -> Tensor:
            sensitivity, judged = method(self.lm, batch, root)
            return torch.cat([_means(judged, batch), sensitivity.cpu()[:, None]], 1)

        if self.lm.sharded and not self._one_pass:
            with frozen(self.lm):
                return measure(rows)
        # This pass keeps every layer's activations, which a micro-batch under checkpointing has no room for.
        batch_rows = 1 if self.lm.model.is_activation_checkpointing else self.batch_rows
        return measure_rows(self.lm, rows, batch_rows, measure)

    @cached_property
    def _one_pass(self) -> bool:
        with frozen(self.lm):
            return one_pass_suits(self.lm)


def _means(judged: Judged, rows: Rows) -> Tensor:
    sums = torch.stack([judged.correct.sum(-1), judged.confidence.sum(-1)], 1).cpu()
    return sums / rows.target_counts.clamp(min=1)[:, None]
