"""The least time that a step's matrix products can take on this machine."""

import time
from typing import Any

import torch

from benchmarks.contenders.job import DEVICE
from cpt.lm.body import blocks_of
from cpt.lm.precision import Precision


def operations(model: Any, seq_len: int) -> tuple[float, float]:
    """Of the blocks and of the head, to train on one token. Attention counts only the keys behind it."""
    blocks, head = blocks_of(model), model.get_output_embeddings().weight
    weights = sum(part.numel() for block in blocks for part in block.parameters() if part.ndim > 1)
    return 6 * (weights + len(blocks) * head.shape[1] * seq_len), 6 * head.numel()


def seconds_for_an_operation(precision: Precision) -> tuple[float, float]:
    """Of the blocks and of the head, as the machine runs now."""
    seconds = {dtype: 1 / peak(dtype) for dtype in {precision.body, precision.head}}
    return seconds[precision.body], seconds[precision.head]


def peak(dtype: torch.dtype) -> float:
    """Operations a second, in the best of three products of large square matrices."""
    size, best = 8192 if DEVICE == "cuda" else 2048, float("inf")
    left, right = torch.randn(2, size, size, device=DEVICE).to(dtype)
    for _ in range(3):
        started = time.perf_counter()
        float((left @ right.T)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
