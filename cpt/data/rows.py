"""Rows of tokens, as the model gets them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PADDING = -1  # a target that isn't one; no token id stands for padding, so a real EOS is never masked


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory joins a GPU's queue, where any other would wait for it to empty."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass
class Rows:
    """Tensors of rows by positions. Targets are already shifted; `positions` restarts at a document."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor
    weights: Tensor | None = None  # of each target's loss; None is 1
    # A stored prediction, which is trained toward in place of the target. It is all 0 where there is none.
    likeliest: Tensor | None = None
    probabilities: Tensor | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Any) -> "Rows":
        return self.map(lambda tensor: tensor[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(**{name: function(tensor) for name, tensor in vars(self).items() if tensor is not None})

    def to(self, device: torch.device) -> "Rows":
        sent = self.map(lambda part: send(part, device))
        return sent.map(lambda part: part.float() if part.is_floating_point() else part.long())

    def split(self, size: int) -> list["Rows"]:
        return [self[first : first + size] for first in range(0, len(self), size)]

    def plain(self) -> "Rows":
        return Rows(self.inputs, self.targets, self.positions)

    def weighted(self, weight: float) -> "Rows":
        return self if weight == 1 else replace(self, weights=torch.full(self.inputs.shape, weight))

    def leaning_to_targets(self, share: float) -> "Rows":
        """Moves this share of each stored prediction to the real token, which may oust the last one."""
        assert self.likeliest is not None and self.probabilities is not None
        targets, likeliest = self.targets.clamp(min=0), self.likeliest.clone()
        listed = (likeliest == targets[..., None]).any(-1)
        likeliest[..., -1] = likeliest[..., -1].where(listed, targets)
        probabilities = self.probabilities.float() * (1 - share)
        probabilities[..., -1] *= listed
        probabilities += share * (likeliest == targets[..., None])
        return replace(self, likeliest=likeliest, probabilities=probabilities.to(self.probabilities.dtype))

    @staticmethod
    def blank() -> "Rows":
        """A row with no targets, for a rank that has no work but must keep in step with the others."""
        return Rows.from_arrays(np.array([[0, 0]]), np.array([[PADDING, PADDING]]), np.array([[0, 1]]))

    @property
    def target_counts(self) -> Tensor:
        return (self.targets != PADDING).sum(-1)

    @property
    def target_count(self) -> int:
        return int(self.target_counts.sum())

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        joined = {}
        for field in fields(Rows):
            tensors = [getattr(part, field.name) for part in parts]
            if (given := next((tensor for tensor in tensors if tensor is not None), None)) is not None:
                filler = given.new_full(given.shape[1:], int(field.name == "weights"))
                filled = [
                    filler.expand(len(part), *filler.shape) if tensor is None else tensor
                    for part, tensor in zip(parts, tensors, strict=True)
                ]
                joined[field.name] = torch.cat(filled)
        return Rows(**joined)

    @staticmethod
    def from_arrays(*arrays: NDArray[np.integer]) -> "Rows":
        return Rows(*(torch.from_numpy(array.astype(np.int32)) for array in arrays))

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Rows":
        """A copy, since a checkpoint is memory-mapped and will be deleted."""
        return Rows(**state).map(torch.clone)
