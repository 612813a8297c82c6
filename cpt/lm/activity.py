"""The directions in which each linear layer's inputs, and the gradients of its outputs, are largest.

These are the two factors of K-FAC's Fisher matrix. Each would take its width squared, so it is only
sketched: one pass multiplies it by a fixed random matrix, and the Nystrom approximation gives its leading
eigenvectors from that.
"""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cpt import ranks
from cpt.data.rows import Rows
from cpt.lm.gradients import map_gradient
from cpt.lm.memory import even_size
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import frozen

SMALLEST_SHARE = 1e-6  # of the largest eigenvalue; float32 sums tell nothing below it
TINY = 1e-30  # for a side that is all 0, as an adapter's is at first

Side = Literal["inputs", "outputs"]


class Spectrum(NamedTuple):
    side: Side
    layers: list[str]  # all that have this input, such as a block's query, key and value
    vectors: Tensor  # width by count
    values: Tensor  # falling


def trained_layers(model: nn.Module) -> dict[str, Any]:
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D))
    return {name: layer for name, layer in layers if layer.weight.requires_grad}


def spectra(lm: LanguageModel, rows: Rows, batch_rows: int, columns: int) -> list[Spectrum]:
    """For every layer that all the ranks' rows reach, but not the head's outputs. All ranks get the same."""
    sketches = _Sketches(lm, columns)
    trained = [parameter for parameter in lm.parameters() if parameter.requires_grad]
    # This pass keeps every layer's activations, which a micro-batch under checkpointing has no room for.
    size = 1 if lm.model.is_activation_checkpointing else even_size(len(rows), batch_rows)
    with frozen(lm), ExitStack() as hooks:
        for name, layer in trained_layers(lm.model).items():
            hooks.enter_context(layer.register_forward_hook(partial(sketches.watch, name)))
        score = lm.scorer()
        for batch in ranks.in_turn(rows.split(size), None):
            sketches.idle = batch is None
            loss = score(Rows.blank() if batch is None else batch).objective / rows.target_count
            map_gradient(loss, trained, lambda _, part: part.new_zeros(()))
    found = []
    for side, name in ranks.common(list(sketches.products)):
        product = sketches.products.pop((side, name))
        if ranks.count() > 1:
            dist.all_reduce(product)
        layers = sketches.sharers[name] if side == "inputs" else [name]
        found.append(Spectrum(side, layers, *_eigenpairs(product, sketches.mixer(len(product)))))
    return found


class _Sketches:
    def __init__(self, lm: LanguageModel, columns: int) -> None:
        self.head, self.idle = lm.model.get_output_embeddings(), False
        self.mixer = cache(partial(_mixer, columns=columns, device=lm.model.device))
        self.products: dict[tuple[Side, str], Tensor] = {}
        self.sharers: dict[str, list[str]] = {}  # by the first layer to get an input
        self._last_input: Tensor | None = None
        self._last_sharers: list[str] = []

    def watch(self, name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments[0] is not self._last_input:
            self._last_input, self._last_sharers = arguments[0], self.sharers.setdefault(name, [])
            self._add("inputs", name, arguments[0])
        if name not in self._last_sharers:
            self._last_sharers.append(name)
        if layer is not self.head:
            output.register_hook(partial(self._add, "outputs", name))

    def _add(self, side: Side, name: str, values: Tensor) -> None:
        values = values.detach().flatten(0, -2).float()
        with torch.autocast(values.device.type, enabled=False):
            mix = self.mixer(values.shape[1])
            product = values.T @ (values if mix is None else values @ mix) * (not self.idle)
        self.products[side, name] = product.add_(self.products.get((side, name), 0))


def _mixer(width: int, columns: int, device: torch.device) -> Tensor | None:
    """None for a layer so narrow that its whole covariance is no larger than the sketch."""
    if width <= columns:
        return None
    return torch.randn(width, columns, generator=torch.Generator().manual_seed(width)).to(device)


def _eigenpairs(product: Tensor, mix: Tensor | None) -> tuple[Tensor, Tensor]:
    device = product.device
    product = product.to("cpu" if device.type == "mps" else device).double().nan_to_num(0, 0, 0)
    if mix is None:
        values, vectors = torch.linalg.eigh(product)
    else:
        inner_values, inner = torch.linalg.eigh(mix.to(product).T @ product)
        floor = SMALLEST_SHARE * inner_values[-1] + TINY
        root = product @ (inner * (inner_values.clamp(min=0) + floor).rsqrt())
        values, turn = torch.linalg.eigh(root.T @ root)
        vectors = root @ (turn * values.clamp(min=TINY).rsqrt())
    values = values.clamp(min=float(SMALLEST_SHARE * values[-1] + TINY))
    return vectors.flip(1).to(device, torch.float32), values.flip(0).to(device, torch.float32)
