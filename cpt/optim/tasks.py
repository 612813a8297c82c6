"""Keeps each task's gradient apart until all are known, with every rank holding only a slice of each."""

import itertools

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from cpt import ranks

DOT_LENGTH = 2**22  # summed in float32; those sums are added in float64
# Their names changed after torch 2.11.
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class TaskGradients:
    """Projection isn't linear, so a task's gradient is averaged over the ranks before anything else.

    Under DDP that is a reduce-scatter for each task and one all-gather. Under FSDP2 the gradients arrive
    averaged and sliced, and nothing but the Gram matrix is sent.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.slices = 1 if isinstance(parameters[0], DTensor) else ranks.count()
        self.sizes = [ranks.local(parameter).numel() for parameter in parameters]
        self.tasks: list[list[Tensor]] = []  # each parameter's gradient, or else one slice of them all
        self.used = torch.zeros(len(parameters))

    def take(self) -> None:
        """Moves the parameters' gradients out, as the next task's."""
        pieces = []
        for number, parameter in enumerate(self.parameters):
            self.used[number] += parameter.grad is not None
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pieces.append(ranks.local(gradient).flatten())
            parameter.grad = None
        if self.slices > 1:
            flat = torch.cat([*pieces, pieces[0].new_zeros(-sum(self.sizes) % self.slices)])
            pieces = [flat.new_empty(len(flat) // self.slices)]
            reduce_scatter(pieces[0], flat)
            pieces[0] /= self.slices
        self.tasks.append(pieces)

    def gram(self) -> NDArray[np.float64]:
        count = len(self.tasks)
        pairs = list(itertools.product(range(count), repeat=2))
        sums = []
        for pieces in zip(*self.tasks, strict=True):
            # Block by block, so that each is read from memory once.
            for blocks in zip(*(piece.split(DOT_LENGTH) for piece in pieces), strict=True):
                dots = {(i, j): blocks[i] @ blocks[j] for i, j in pairs if i <= j}
                sums += [dots[min(pair), max(pair)] for pair in pairs]
        return ranks.total(torch.stack(sums).cpu().double().view(-1, count, count).sum(0)).numpy()

    def give_back(self, weights: NDArray[np.float64]) -> None:
        """Makes the weighted sum of the tasks the parameters' gradient."""
        combined, self.tasks = self.tasks[0], self.tasks[1:]
        for own, *others in zip(combined, *self.tasks, strict=True):
            own.mul_(weights[0])
            for other, weight in zip(others, weights[1:], strict=True):
                own.add_(other, alpha=weight)
        self.tasks = []
        if self.slices > 1:
            flat = combined[0].new_empty(len(combined[0]) * self.slices)
            all_gather(flat, combined[0])
            combined = list(flat[: sum(self.sizes)].split(self.sizes))
        for parameter, part, used in zip(self.parameters, combined, ranks.total(self.used), strict=True):
            if used and isinstance(parameter, DTensor):
                parameter.grad = torch.empty_like(parameter)
                ranks.local(parameter.grad).view(-1).copy_(part)
            elif used:
                parameter.grad = part.view_as(parameter)
