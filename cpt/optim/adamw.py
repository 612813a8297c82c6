"""The optimizer, and its default rate."""

import statistics
from typing import Any

import torch
from torch import nn

from cpt import ranks
from cpt.optim.shaped import ShapedAdamW
from cpt.optim.shield import Shield

RELATIVE_RATE = 0.01
USUAL_STEP_TOKENS = 2048
LORA_FACTOR, SCRATCH_FACTOR = 10, 30


def default_lr(model: nn.Module, step_tokens: int, from_scratch: bool = False) -> float:
    """Adam moves every weight by about the rate, whatever its size, and wider layers add up more moves.

    So the rate follows a typical matrix's entries, over the root of its width. Larger steps are less noisy,
    and take a little more.
    """
    named = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.ndim > 1}
    matrices = [matrix for name, matrix in named.items() if ".lora_" not in name]
    factor = (LORA_FACTOR if len(matrices) < len(named) else 1) * (SCRATCH_FACTOR if from_scratch else 1)
    scale = statistics.median(
        float(ranks.whole(matrix.norm()).nan_to_num()) / (matrix.numel() * min(matrix.shape[-2:])) ** 0.5
        for matrix in matrices
    )
    return float(f"{RELATIVE_RATE * factor * scale * (step_tokens / USUAL_STEP_TOKENS) ** 0.25:.2g}")


def make_adamw(
    model: Any,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float,
    coupled_head: bool = False,
    shield: Shield | None = None,
) -> torch.optim.Optimizer:
    """Biases and norms' scales aren't decayed. Plain AdamW is fused."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if not coupled_head and shield is None:
        return torch.optim.AdamW(groups, lr=lr, betas=betas, fused=True)
    head = getattr(model.get_output_embeddings(), "weight", None) if coupled_head else None
    return ShapedAdamW(groups, lr, betas, head, shield)
