"""The optimizer, and its default rate."""

import torch
from torch import nn


def default_lr(model: nn.Module) -> float:
    """Larger models take lower rates: 8e-5 at 14M parameters, 5e-5 at 100M and 1.7e-5 at 7B."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return float(f"{5e-5 * (parameters / 1e8) ** -0.25:.2g}")


def make_adamw(
    model: nn.Module, lr: float, betas: tuple[float, float], weight_decay: float
) -> torch.optim.AdamW:
    """Fused AdamW. Biases and norms' scales aren't decayed."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=betas, fused=True)
