"""AdamW with a coupled head and a shield. Its state is AdamW's, so a fork can turn either on or off."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from cpt import ranks
from cpt.lm.products import tensor_cores
from cpt.optim.shield import Shield


class ShapedAdamW(torch.optim.Optimizer):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        head: Tensor | None,
        shield: Shield | None,
    ) -> None:
        """`head` has a row for each token, and they share one second moment (Stollenwerk and Stollenwerk).

        Plain Adam scales up the tiny gradient of every token that a domain lacks, and so unlearns it.
        """
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": 1e-8})
        self.head, self.shield = head, shield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad(), tensor_cores():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        with self.shield.sparing_common_tokens(parameter) if self.shield else nullcontext():
                            self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            state |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        state["step"] = state.get("step", torch.zeros(())).cpu() + 1
        weight, work, mean, square = map(ranks.local, (parameter, gradient, *_moments(state)))
        steps = float(state["step"])
        rate, dampers = (1.0, []) if self.shield is None else self.shield.treatment(parameter)

        def fused_step(moved: Tensor, lr: float, weight_decay: float) -> None:
            settings = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "weight_decay": weight_decay}
            settings |= {"lr": lr, "fused": True, "amsgrad": False, "maximize": False}
            adamw([moved], [work], [mean], [square], [], [weight.new_full((), steps - 1)], **settings)

        if not dampers and parameter is not self.head:
            fused_step(weight, group["lr"] * rate, group["weight_decay"])
            return

        for damper in dampers:
            damper.apply_(work)
        if parameter is self.head:
            mean.lerp_(work, 1 - beta1)
            square.lerp_(work.square_(), 1 - beta2)
            root = (_mean_row(square, parameter) / (1 - beta2**steps)).sqrt_().add_(group["eps"])
            step = torch.div(mean, root * (beta1**steps - 1), out=work)
            step.add_(weight, alpha=-group["weight_decay"])
        else:
            step = weight * -group["weight_decay"]
            fused_step(step, 1.0, 0.0)
        for damper in dampers:
            damper.apply_(step)
        weight.add_(step, alpha=group["lr"] * rate)


def _moments(state: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    return state["exp_avg"], state["exp_avg_sq"]


def _mean_row(part: Tensor, parameter: Tensor) -> Tensor:
    total = part.sum(0)
    if isinstance(parameter, DTensor):
        dist.all_reduce(total)
    return total / len(parameter)
