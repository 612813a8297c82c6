"""Cheaper ways to compute the same in a Hugging Face model's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation


def fuse_activations(model: nn.Module) -> None:
    """transformers spells out GPT-2's GELU in eight operations, and backward keeps most of their results."""
    for module in model.modules():
        if type(module) is NewGELUActivation:
            module.forward = partial(F.gelu, approximate="tanh")  # type: ignore[method-assign]


@contextmanager
def sparse_lookups(model: Any) -> Iterator[None]:
    """Spares a pass the zeroing and adding of a whole table. A later pass must make the gradient dense."""
    embedding = model.get_input_embeddings()
    embedding.sparse = embedding.weight.is_cpu  # on a GPU, sparse sums wait for the device
    try:
        yield
    finally:
        embedding.sparse = False


@contextmanager
def weights_first(model: Any) -> Iterator[None]:
    """For a few tokens in float32, a CPU takes `W x'` in about 0.6 of the time of `x W'`."""
    head = model.get_output_embeddings()
    layers = [module for module in model.modules() if type(module) is nn.Linear and module is not head]
    for layer in layers:
        layer.forward = partial(_weights_first, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _weights_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = (layer.weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
