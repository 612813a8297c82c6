"""Rows of tokens, as the model gets them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PADDING = -1  # a target that isn't one; no token id stands for padding, so a real EOS is never masked


@dataclass
class Rows:
    """Three tensors of rows by positions. Targets are already shifted; `positions` restarts at a document."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Any) -> "Rows":
        return self.map(lambda tensor: tensor[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(*(function(getattr(self, field.name)) for field in fields(self)))

    def to(self, device: torch.device) -> "Rows":
        return self.map(lambda tensor: tensor.to(device, torch.int64))

    def split(self, size: int) -> list["Rows"]:
        return [self[first : first + size] for first in range(0, len(self), size)]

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
        return Rows(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Rows)))

    @staticmethod
    def from_arrays(*arrays: NDArray[np.integer]) -> "Rows":
        return Rows(*(torch.from_numpy(array.astype(np.int32)) for array in arrays))
