"""Causal attention within each document of a packed row, which transformers' models call in place of SDPA.

transformers would wait for the device to learn whether a row is packed, and then give SDPA a dense mask,
which rules out its fast kernels.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from cpt.data.rows import Rows, send
from cpt.lm import cpu_flash
from cpt.lm.body import run_model

NAME = "cpt_documents"
BLOCK = 256  # queries
LONGEST_IN_BLOCKS = 2048  # the blocks' weights are kept for backward, and grow with the length squared
WIDEST_FLASH_HEAD = 192  # wider ones have no backward kernel on some GPUs


class Documents(NamedTuple):
    """What the layers get as their mask."""

    firsts: Tensor  # for each position, the column where its document begins
    bounds: Tensor  # where the documents begin in the flattened rows, and where the last ends
    packed: bool  # whether any row has more than one

    def bias(self, queries: slice, keys: slice, dtype: torch.dtype) -> Tensor:
        """0 where a query sees a key."""
        columns = torch.arange(self.firsts.shape[1], device=self.firsts.device)
        hidden = (columns[keys] < self.firsts[:, queries, None]) | (columns[keys] > columns[queries, None])
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)[:, None]


class _Pass(NamedTuple):
    documents: Documents
    windows: list[float]  # the length up to which each mask that the model asked for is plainly causal


_running: ContextVar[_Pass | None] = ContextVar("running", default=None)


@contextmanager
def within_documents(rows: Rows, device: torch.device) -> Iterator[dict[str, Any]]:
    """Gives the model's options for a pass over rows that are still on the host."""
    columns = torch.arange(rows.positions.shape[1], device=rows.positions.device)
    firsts = (columns - rows.positions).clamp(min=0)
    bounds = F.pad((firsts == columns).flatten().nonzero()[:, 0], (0, 1), value=firsts.numel())
    documents = Documents(send(firsts, device), send(bounds.int(), device), len(bounds) > len(rows) + 1)
    token = _running.set(_Pass(documents, []))
    try:
        # With a mask, transformers doesn't look at the positions.
        yield {"attention_mask": torch.ones_like(documents.firsts)}
    finally:
        _running.reset(token)


@torch.no_grad()
def install(model: Any, rows: Rows) -> float:
    """Gives the longest row for which this attention equals the model's own: 0, its window, or infinity."""
    config = model.config.get_text_config()
    if config._attn_implementation not in ("sdpa", NAME):
        return 0
    expected = run_model(model, rows).logits.log_softmax(-1)
    config._attn_implementation = NAME
    try:
        with within_documents(rows, model.device) as options:
            found, running = run_model(model, rows, **options).logits.log_softmax(-1), _running.get()
        if running and running.windows and torch.allclose(found, expected, rtol=0, atol=1e-2):
            return min(running.windows)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):  # it reads its mask
        pass
    config._attn_implementation = "sdpa"
    return 0


def _mask(**options: Any) -> Documents | Tensor | None:
    if (running := _running.get()) is None:
        return sdpa_mask(**options)
    running.windows.append(0 if options.get("use_vmap") else options.get("local_size") or math.inf)
    return running.documents


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The three are by row, head, position and unit. The result is by row, position, head and unit."""
    if (
        attention_mask is None
        and query.shape[2] == 1
        and query.is_cpu
        and options.get("position_bias") is None
    ):
        # The heads that share a key go as one head's queries, which is several times as fast in sampling.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
        mixed = F.scaled_dot_product_attention(grouped, key, value, scale=options.get("scaling"))
        return mixed.reshape(len(query), 1, query.shape[1], -1), None
    if not isinstance(documents := attention_mask, Documents):
        key = _centred(key) if torch.is_grad_enabled() else key
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(device)) for part in (query, key, value))
    key, scale, length = _centred(key), options.get("scaling") or query.shape[-1] ** -0.5, query.shape[2]
    if not options.get("dropout"):
        if query.is_cpu and query.dtype != torch.float32 and length <= LONGEST_IN_BLOCKS:
            return _in_blocks(query * scale, key, value, documents), None
        if query.is_cpu and query.shape[3] == value.shape[3]:
            return cpu_flash.attend(query, key, value, documents.firsts, scale)[0].transpose(1, 2), None
        if _has_flash_kernel(query, value):
            return _flash(query, key, value, documents, scale), None
    bias = documents.bias(slice(None), slice(None), query.dtype) if documents.packed else None
    return sdpa_attention_forward(module, query, key, value, bias, **options)


def _centred(key: Tensor) -> Tensor:
    """Softmax ignores what all keys share, but it magnifies the rounding in a flash kernel's backward.

    In some models it is so large that half of the gradient would be error.
    """
    return key - key[:, :, :1].detach() if key.dtype == torch.float32 else key


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
    """Plain products, which skip the blocks of keys that no query sees. In bf16 they beat a CPU's flash."""
    grouped, parts = query.unflatten(1, (key.shape[1], -1)), []
    for start in range(0, query.shape[2], BLOCK):
        # Compiled code has one shape, wherever the documents begin.
        first = 0 if torch.compiler.is_compiling() else int(documents.firsts[:, start].min()) // BLOCK * BLOCK
        queries, keys = slice(start, start + BLOCK), slice(first, start + BLOCK)
        block = grouped[:, :, :, queries]
        scores = (block.flatten(2, 3) @ key[:, :, keys].mT).unflatten(2, block.shape[2:4])
        weights = (scores + documents.bias(queries, keys, scores.dtype)[:, None]).softmax(-1)
        mixed = (weights.flatten(2, 3) @ value[:, :, keys]).unflatten(2, block.shape[2:4])
        parts.append(mixed.flatten(1, 2).transpose(1, 2))
    return torch.cat(parts, 1)


def _has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and width == value.shape[-1] <= WIDEST_FLASH_HEAD
        and width % 8 == 0
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float) -> Tensor:
    (rows, heads, length, _), bounds = query.shape, documents.bounds
    parts = [part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)]
    query, key, value = (
        part if part.shape[1] == heads else part.repeat_interleave(heads // part.shape[1], 1)
        for part in parts
    )
    mixed: Any = varlen_attn(
        query, key, value, bounds, bounds, length, length, scale=scale, window_size=(-1, 0)
    )
    return mixed.unflatten(0, (rows, length))


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
