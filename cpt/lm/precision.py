"""The ways to mix precisions, and the probe that finds the fastest true one for a model.

Plain bfloat16 autocast gives some models a wrong loss and a useless gradient, without any error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cpt import ranks
from cpt.lm.gradients import map_gradient

LOSS_TOLERANCE = 0.01  # nats
GRADIENT_TOLERANCE = 0.2  # of a matrix's gradient, on average, which makes a cosine of 0.98
SKETCH_COLUMNS = 16


@dataclass(frozen=True)
class Precision:
    name: str
    body: torch.dtype = torch.float32
    head: torch.dtype = torch.float32
    float32_attention: bool = False


FLOAT32 = Precision("float32")
# Fastest first. The order is fixed, since a choice by timing would differ between runs.
MIXED: dict[str, list[Precision]] = {
    "bf16-mixed": [
        Precision("bf16", torch.bfloat16, torch.bfloat16),
        Precision("bf16 with float32 attention", torch.bfloat16, torch.bfloat16, float32_attention=True),
        Precision("float32 with a bf16 head", head=torch.bfloat16),
    ],
    # The head stays in float32: in fp16, most of a large vocabulary's probabilities would round to 0.
    "16-mixed": [
        Precision("fp16 with a float32 head", torch.float16),
        Precision("fp16 with float32 attention and head", torch.float16, float32_attention=True),
    ],
    "32-true": [],
}


def candidates(setting: str, device: torch.device) -> list[Precision]:
    """What Lightning's `precision` setting allows on every rank's device, besides float32."""
    slow = setting == "bf16-mixed" and ranks.total(torch.tensor(int(not has_fast_bf16(device)))) > 0
    return [] if slow else MIXED[setting]


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def first_true(
    options: Sequence[Precision], model: nn.Module, loss_in: Callable[[Precision], Tensor]
) -> Precision:
    """The first option whose loss and gradient agree with float32's.

    Adam scales each weight's gradient on its own, so every matrix counts alike. The gradient's whole length
    would be mostly that of the few layers that make an attention sink.
    """
    if not options:
        return FLOAT32
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    true_loss, true_gradients = _measure(trained, loss_in(FLOAT32))
    for option in options:
        try:
            loss, gradients = _measure(trained, loss_in(option))
        except RuntimeError:  # a layer that has no kernel for these types
            continue
        pairs = [(gradients.get(number, 0) - true, true) for number, true in true_gradients.items()]
        squares = torch.stack([part.square().sum() for pair in pairs for part in pair])
        errors, lengths = ranks.total(squares).view(-1, 2).T  # over the ranks, so that all choose alike
        error = (errors / lengths)[lengths != 0].sqrt().clamp(max=1).mean()
        if (
            ranks.total(loss - true_loss).abs() / ranks.count() <= LOSS_TOLERANCE
            and error <= GRADIENT_TOLERANCE
        ):
            return option
    return FLOAT32


def _measure(trained: list[nn.Parameter], loss: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """The loss, and a random projection of each matrix's gradient, which keeps distances in little memory."""
    sketches = {}

    def sketch(number: int, gradient: Tensor) -> Tensor:
        if gradient.ndim > 1:
            mix = torch.randn(
                gradient.shape[-1], SKETCH_COLUMNS, generator=torch.Generator().manual_seed(number)
            )
            sketches[number] = gradient @ mix.to(gradient.device)
        return gradient.new_zeros(())

    map_gradient(loss, trained, sketch)
    return loss.detach(), dict(sorted(sketches.items()))


def keep_attention_in_float32(model: nn.Module, keep: bool) -> None:
    """It stays so until changed, because activation checkpointing runs the layers again during backward."""
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            vars(module).pop("forward", None)
            if keep:
                module.forward = partial(_without_autocast, module)


def _without_autocast(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(next(module.parameters()).device.type, enabled=False):
        return type(module).forward(module, *args, **kwargs)
