"""Chooses the kernels for float32 matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

EXACT = 1e-5  # of a product's length; bfloat16 inputs are off by 2e-3


def prefer_onednn() -> None:
    """MKL, the default, takes several times as long on AMD's CPUs. This changes the whole process."""
    if _onednn_is_exact():
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]


@cache
def _onednn_is_exact() -> bool:
    """Only leave to use bfloat16 sends a product there, and only CPUs with matrix units take it up."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with _allowing(torch.backends.mkldnn, "bf16"), torch.autocast("cpu", enabled=False):
        true = left.double() @ right.double()
        return bool((left @ right - true).norm() < EXACT * true.norm())


def tensor_cores() -> Any:
    """TF32 on a GPU, for work that can spare the digits."""
    return _allowing(torch.backends.cuda, "tf32")


@contextmanager
def _allowing(backend: Any, precision: str) -> Iterator[None]:
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, precision
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before
