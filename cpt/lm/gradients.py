"""Looks at a gradient one parameter at a time, so that it is never in memory whole."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from cpt import ranks

LOSS_SCALE = 256.0  # keeps small fp16 gradients from rounding to 0; a power of 2 changes no others


def map_gradient(
    loss: Tensor, parameters: Sequence[Tensor], reduce: Callable[[int, Tensor], Tensor]
) -> list[Tensor]:
    """`reduce` of each parameter's number and this rank's part of its gradient, which is then dropped."""
    results = {}

    def take(number: int, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = ranks.local(parameter.grad), None
        results[number] = reduce(number, gradient.div_(LOSS_SCALE))

    with ExitStack() as hooks:
        for number, parameter in enumerate(parameters):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, number)))
        (loss * LOSS_SCALE).backward()
    return [results[number] for number in sorted(results)]
