"""A CPU's flash attention, run on each document of a packed row in turn.

A mask over the whole row would spare none of the work. It is an operator so that compiled blocks have one
shape, wherever the documents begin. Tensors are by row, head, position and unit.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

LONGEST_GROUP = 256  # tokens; short documents share a call, under a mask

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@torch.library.custom_op("cpt::attend", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, firsts: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`firsts` has the column where each position's document begins. Also gives the scores' log-sum-exp."""
    mixed, totals = _room_for_results(query)
    parts = _for_each_head(query, key, value)
    for place, mask in _calls(firsts, query.dtype):
        mixed[place], totals[place] = _forward(
            *(part[place] for part in parts), 0.0, True, attn_mask=mask, scale=scale
        )
    return mixed, totals


@torch.library.custom_op("cpt::attend_backward", mutates_args=())
def _gradients(
    back: Tensor, parts: list[Tensor], mixed: Tensor, totals: Tensor, firsts: Tensor, scale: float
) -> list[Tensor]:
    gradients, given = _room_for_gradients(back, parts), (back, *_for_each_head(*parts), mixed, totals)
    for place, mask in _calls(firsts, back.dtype):
        found = _backward(*(part[place] for part in given), 0.0, True, attn_mask=mask, scale=scale)
        for gradient, part in zip(gradients, found, strict=True):
            gradient[place] = part.unflatten(1, (gradient.shape[1], -1)).sum(2)
    return gradients


def _calls(firsts: Tensor, dtype: torch.dtype) -> Iterator[tuple[tuple[slice, ...], Tensor | None]]:
    if firsts.shape[1] <= LONGEST_GROUP or not firsts.any():
        yield (slice(None),), _mask(firsts, dtype)
        return
    for number, row in enumerate(firsts):
        start, stops = 0, [*row.unique_consecutive()[1:].tolist(), len(row)]
        for stop, next_stop in zip(stops, [*stops[1:], math.inf], strict=True):
            if next_stop - start > LONGEST_GROUP:
                place = slice(number, number + 1), slice(None), slice(start, stop)
                yield place, _mask(row[None, start:stop] - start, dtype)
                start = stop


def _mask(firsts: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Hides earlier documents. The kernel itself hides what lies ahead."""
    if not firsts.any():
        return None
    earlier = torch.arange(firsts.shape[1]) < firsts[:, None, :, None]
    return torch.where(earlier, -math.inf, 0.0).to(dtype)


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """Backward gives a thread whole keys, so heads that shared one would leave threads idle."""
    repeats = query.shape[1] // shared[0].shape[1]
    return [query.contiguous(), *(part.repeat_interleave(repeats, 1) for part in shared)]


def _room_for_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    mixed = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)  # as the next layer wants it
    return mixed, query.new_empty(query.shape[:3], dtype=torch.float32)


def _room_for_gradients(_back: Tensor, parts: list[Tensor], *_: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in parts]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, back: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *parts, firsts, mixed, totals = ctx.saved_tensors
    return *_gradients(back, parts, mixed, totals, firsts, ctx.scale), None, None


attend.register_autograd(_differentiate, setup_context=_keep)
attend.register_fake(_room_for_results)
_gradients.register_fake(_room_for_gradients)
