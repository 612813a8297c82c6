"""Damps a linear layer's updates along the directions that matter most to protected text.

It is a soft form of Adam-NSCL (Wang et al., 2021), which forbids the inputs' leading directions outright.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.pytorch_utils import Conv1D

from cpt import ranks
from cpt.lm.activity import Spectrum, trained_layers

MOST_SHARE = 0.75  # of a side's width
DIRECTIONS = (256, 192, 128, 96, 64, 48, 32)  # the first that is cheap enough, or else the last
WORK_SHARE = 0.1  # of a step's operations
# Times `model.lr`. What is left to a shielded layer is safe to move faster, and what has no shield isn't.
SHIELDED_RATE, HEAD_RATE, EMBEDDING_RATE, OTHER_RATE = 2.0, 1.2, 1.5, 0.3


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
        self.dampers: dict[Tensor, list[Damper]] = {}  # by weight
        self._sides: list[dict[str, Any]] = []

    def treatment(self, parameter: Tensor) -> tuple[float, list[Damper]]:
        """The parameter's multiple of the learning rate, and its dampers."""
        if dampers := self.dampers.get(parameter):
            rate = HEAD_RATE if parameter is self.head else SHIELDED_RATE
            return rate / math.prod(damper.kept for damper in dampers), dampers
        if not self.dampers:  # nothing is protected yet
            return 1.0, []
        return EMBEDDING_RATE if parameter is self.embedding else OTHER_RATE, []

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

    def raise_against(self, spectra: list[Spectrum], directions: int) -> None:
        """Scales each leading direction so that it carries no more than the first one left out.

        So the result is continuous in the inputs, and nearly equal eigenvalues can't make ranks disagree.
        """
        sides = []
        for side, layers, vectors, values in spectra:
            count = min(directions, int(MOST_SHARE * len(vectors)))
            scales = (values[count] / values[:count]).sqrt()
            kept = math.sqrt(1 - float((1 - scales.square()).sum()) / len(vectors))
            basis = vectors[:, :count] * (1 - scales).sqrt()
            sides.append({"side": side, "layers": layers, "basis": basis, "kept": kept})
        self.load_state_dict({"sides": sides})

    def state_dict(self) -> dict[str, Any]:
        """Every rank must ask."""
        return {"sides": [side | {"basis": ranks.whole(side["basis"]).cpu()} for side in self._sides]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dampers, self._sides = {}, []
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
