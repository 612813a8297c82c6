"""The processes of a run. With one process, each function here does the plain thing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from cpt.errors import UserError


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks, on the CPU. It is for small tensors."""
    if count() == 1:
        return tensor.cpu()
    summed = tensor.to("cuda" if "nccl" in dist.get_backend() else "cpu", copy=True)
    dist.all_reduce(summed)
    return summed.cpu()


def common[Item](items: list[Item]) -> list[Item]:
    """The items that every rank has, in the first rank's order."""
    everyones: list[Any] = [items] * count()
    if count() > 1:
        dist.all_gather_object(everyones, items, _patient_group(dist.group.WORLD))
    return [item for item in everyones[0] if all(item in theirs for theirs in everyones)]


def in_turn[Item](items: Sequence[Item], idle: Item) -> list[Item]:
    """This rank's share. All get as many, made up with `idle`, since a sharded model runs in lockstep."""
    own = list(items[rank() :: count()])
    return own + [idle] * (-(-len(items) // count()) - len(own))


@contextmanager
def together() -> Iterator[None]:
    """Slow work that ranks do on their own. They wait with no time limit, and a mistake on any stops all."""
    if count() == 1:
        yield
        return
    group, mistake = _patient_group(dist.group.WORLD), None
    try:
        yield
    except UserError as error:
        mistake = str(error)
    mistakes: list[Any] = [None] * count()
    dist.all_gather_object(mistakes, mistake, group)
    for message in filter(None, mistakes):
        raise UserError(message)


def on_first[Item](work: Callable[[], Item]) -> Item:
    """What `work` gives on the first rank, which alone runs it."""
    results: list[Any] = [None]
    with together():
        if rank() == 0:
            results[0] = work()
    if count() > 1:
        dist.broadcast_object_list(results, 0, _patient_group(dist.group.WORLD))
    return results[0]


def all_are_here() -> bool:
    """Whether every rank calls this within a short while."""
    try:
        if count() > 1:
            dist.monitored_barrier(_patient_group(dist.group.WORLD), timedelta(seconds=20))
    except RuntimeError:
        return False
    return True


@cache
def _patient_group(_world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def first_row(tensor: Tensor) -> int:
    """Where this rank's part begins."""
    return rank() * -(-len(tensor) // count()) if isinstance(tensor, DTensor) else 0


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
