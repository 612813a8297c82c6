"""Keeps each task's gradient apart until all are known, with every rank holding only a slice of each."""

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from cpt import ranks

GRAM_COLUMNS = 2**20  # summed in float32; the blocks' sums are added in float64
# Their names changed after torch 2.11.
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class TaskGradients:
    """Projection isn't linear, so a task's gradient is averaged over the ranks before anything else.

    Under DDP that is a reduce-scatter for each task and one all-gather. Under FSDP2 the gradients arrive
    averaged and sliced, and nothing but the Gram matrix is sent.
    """

    def __init__(self, parameters: list[Tensor], tasks: int) -> None:
        self.parameters = parameters
        self.slices = 1 if isinstance(parameters[0], DTensor) else ranks.count()
        self.sizes = [ranks.local(parameter).numel() for parameter in parameters]
        self.rows = ranks.local(parameters[0]).new_empty(tasks, -(-sum(self.sizes) // self.slices))
        self.used = torch.zeros(len(parameters))
        self.taken = 0

    def take(self) -> None:
        """Moves the parameters' gradients out, as the next task's."""
        row = self.rows[self.taken]
        flat = row if self.slices == 1 else row.new_zeros(len(row) * self.slices)
        for number, (parameter, part) in enumerate(zip(self.parameters, self._parts(flat), strict=True)):
            if parameter.grad is None:
                part.zero_()
            else:
                part.copy_(ranks.local(parameter.grad).flatten())
                parameter.grad, self.used[number] = None, 1
        if self.slices > 1:
            reduce_scatter(row, flat)
            row /= self.slices
        self.taken += 1

    def gram(self) -> NDArray[np.float64]:
        blocks = torch.stack([block @ block.T for block in self.rows.split(GRAM_COLUMNS, dim=1)])
        return ranks.total(blocks.cpu().double().sum(0)).numpy()

    def give_back(self, weights: NDArray[np.float64]) -> None:
        """Makes the weighted sum of the tasks the parameters' gradient."""
        flat = own = self.rows[0] * weights[0]
        for row, weight in zip(self.rows[1:], weights[1:], strict=True):
            own.add_(row, alpha=weight)
        if self.slices > 1:
            flat = own.new_empty(len(own) * self.slices)
            all_gather(flat, own)
        for parameter, part, used in zip(
            self.parameters, self._parts(flat), ranks.total(self.used), strict=True
        ):
            if not used:
                continue
            if isinstance(parameter, DTensor):
                parameter.grad = torch.empty_like(parameter)
                ranks.local(parameter.grad).view(-1).copy_(part)
            else:
                parameter.grad = part.view_as(parameter)

    def _parts(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat[: sum(self.sizes)].split(self.sizes)
