"""Damps a linear layer's updates along the directions that matter most to protected text.

It is a soft form of Adam-NSCL (Wang et al., 2021), which forbids the inputs' leading directions outright.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.pytorch_utils import Conv1D

from cpt import ranks
from cpt.lm.activity import Spectrum, trained_layers
from cpt.protect.tuning import Tuning

MOST_SHARE = 0.75  # of a side's width
DIRECTIONS = (256, 192, 128, 96, 64, 48, 32)  # the first that is cheap enough, or else the last
WORK_SHARE = 0.1  # of a step's operations


class Damper(NamedTuple):
    """Stands for the matrix `I - basis @ basis.T`."""

    basis: Tensor  # sharded by its rows where the weights are
    across_rows: bool  # of the weight
    kept: float  # the length that it leaves a random vector

    def apply_(self, part: Tensor) -> None:
        """To this rank's part of a gradient or a step."""
        if self.across_rows:
            basis = ranks.local(self.basis)
            along = basis.T @ part
            if isinstance(self.basis, DTensor):
                dist.all_reduce(along)
            part.addmm_(basis, along, alpha=-1)
        else:
            basis = ranks.whole(self.basis)
            part.addmm_(part @ basis, basis.T, alpha=-1)


class Shield:
    def __init__(self, model: Any) -> None:
        self.model, self.embedding = model, model.get_input_embeddings().weight
        self.head = getattr(model.get_output_embeddings(), "weight", None)
        self.tuning = Tuning()
        self.dampers: dict[Tensor, list[Damper]] = {}  # by weight
        self._sides: list[dict[str, Any]] = []
        self._counts: Tensor | None = None  # of each token in the protected text
        self._common: dict[Tensor, tuple[Tensor, Tensor]] = {}  # by table: this rank's rows, and their scales

    @contextmanager
    def sparing_common_tokens(self, parameter: Tensor) -> Iterator[None]:
        """Shortens the step that is taken within it, in the embedding's or the head's rows for them."""
        if parameter not in self._common:
            yield
            return
        weight, (rows, scales) = ranks.local(parameter), self._common[parameter]
        before = weight[rows]
        yield
        weight[rows] = before.lerp_(weight[rows], scales)

    def treatment(self, parameter: Tensor) -> tuple[float, list[Damper]]:
        """The parameter's multiple of the learning rate, and its dampers."""
        if dampers := self.dampers.get(parameter):
            rate = self.tuning.head_rate if parameter is self.head else self.tuning.shielded_rate
            return rate / math.prod(damper.kept for damper in dampers), dampers
        if not self.dampers:  # nothing is protected yet
            return 1.0, []
        return self.tuning.embedding_rate if parameter is self.embedding else self.tuning.other_rate, []

    def affordable_directions(self, step_tokens: int) -> int:
        """The dampers' work in a step doesn't grow with the batch, so a larger batch can have more."""
        weights = [layer.weight for layer in trained_layers(self.model).values()]

        def work(directions: int) -> float:
            sides = ((weight, weight.shape[weight is self.head :]) for weight in weights)
            return sum(
                8 * weight.numel() * min(directions, MOST_SHARE * n) for weight, shape in sides for n in shape
            )

        allowed = WORK_SHARE * 6 * step_tokens * sum(weight.numel() for weight in weights)
        return next((count for count in DIRECTIONS if work(count) <= allowed), DIRECTIONS[-1])

    def raise_against(self, spectra: list[Spectrum], directions: int, tokens: Tensor) -> None:
        """Scales each leading direction so that it carries no more than the first one left out.

        So the result is continuous in the inputs, and nearly equal eigenvalues can't make ranks disagree.
        To the embedding and the head, each of the protected `tokens` is a direction of its own.
        """
        sides = []
        for side, layers, vectors, values in spectra:
            count = min(directions, int(MOST_SHARE * len(vectors)))
            scales = (values[count] / values[:count]).sqrt()
            kept = math.sqrt(1 - float((1 - scales.square()).sum()) / len(vectors))
            basis = vectors[:, :count] * (1 - scales).sqrt()
            sides.append({"side": side, "layers": layers, "basis": basis, "kept": kept})
        counts = torch.bincount(tokens, minlength=len(self.embedding))
        self.load_state_dict({"sides": sides, "counts": counts})

    def state_dict(self) -> dict[str, Any]:
        """Every rank must ask."""
        sides = [side | {"basis": ranks.whole(side["basis"]).cpu()} for side in self._sides]
        return {"sides": sides, "counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dampers, self._sides, self._common, self._counts = {}, [], {}, None
        if (counts := state.get("counts")) is not None:
            self._counts = counts.clone()
            common = max(1.0, self.tuning.common_token * float(counts.float().mean()))
            for table in (self.embedding,) if self.head is None else (self.embedding, self.head):
                own = counts[ranks.first_row(table) :][: len(ranks.local(table))].to(table.device)
                (rows,) = torch.where(own > common)
                self._common[table] = rows, (common / own[rows, None]).sqrt()
        for saved in state["sides"]:
            layers: list[Any] = [self.model.get_submodule(name) for name in saved["layers"]]
            weight = layers[0].weight
            basis = saved["basis"].to(weight.device, copy=True, memory_format=torch.contiguous_format)
            if isinstance(weight, DTensor):
                basis = distribute_tensor(basis, weight.device_mesh, [Shard(0)], src_data_rank=None)
            self._sides.append(saved | {"basis": basis})
            for layer in layers:
                # GPT-2's Conv1D keeps its weight transposed.
                across_rows = isinstance(layer, Conv1D) == (saved["side"] == "inputs")
                self.dampers.setdefault(layer.weight, []).append(Damper(basis, across_rows, saved["kept"]))
