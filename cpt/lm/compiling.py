"""Runs a model's repeated blocks through `torch.compile`, which then has only one of them to compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from cpt.bars import say
from cpt.errors import first_line
from cpt.lm.attention import Documents
from cpt.lm.body import blocks_of

# Operations of a domain that repay half a minute of compiling several times over.
WORTHWHILE_ON_A_THREAD, WORTHWHILE_ON_A_GPU = 5e13, 3e16


class CompiledBlocks:
    def __init__(self, model: Any) -> None:
        self.blocks, self.device, self.failed = blocks_of(model), model.device.type, False
        self.weights = sum(parameter.numel() for block in self.blocks for parameter in block.parameters())

    def repays(self, tokens: int) -> bool:
        """Whether to compile for this many tokens on a device. Sizes decide, so that a resumed run agrees."""
        operations = 6 * tokens * self.weights
        if self.device == "cuda":
            # The compiler picks GPU kernels by timing them, so their rounding differs between runs.
            return operations >= WORTHWHILE_ON_A_GPU and not torch.are_deterministic_algorithms_enabled()
        return self.device == "cpu" and operations >= WORTHWHILE_ON_A_THREAD * torch.get_num_threads()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for block in self.blocks:
            block.forward = partial(self._run, block)
        try:
            # DDP would cut the graph at its buckets, and backward would be compiled too late to fall back.
            # Under checkpointing, transformers' layers set a variable that they reset before they return.
            with (
                torch._dynamo.config.patch(
                    optimize_ddp=False, skip_fwd_side_effects_in_bwd_under_checkpoint=True
                ),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                yield
        finally:
            for block in self.blocks:
                del block.forward

    def _run(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self.failed:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, Documents):
                    torch._dynamo.maybe_mark_dynamic(argument.bounds, 0)
            try:
                return _compiled()(block, *args, **kwargs)
            except (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
            ) as error:
                self.failed = True
                say(f"The model's blocks run uncompiled: {first_line(error)[:200]}")
        return _forward(block, *args, **kwargs)


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@cache
def _compiled() -> Any:
    return torch.compile(_forward, fullgraph=True, dynamic=False)
