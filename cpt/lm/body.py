"""Runs a Hugging Face model with or without its head, and finds out whether the head can be taken off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cpt.data.rows import Rows
from cpt.lm.head import LogitMap

RAMP = (1e-3, 1e9, -40.0, -3.0, 0.5, 7.0, 60.0)  # the first shows a scale, the second a cap


def run_model(model: Any, rows: Rows, **options: Any) -> Any:
    # A cache or an attention mask would stop transformers from seeing documents in the positions.
    return model(input_ids=rows.inputs, **{"position_ids": rows.positions, "use_cache": False, **options})


def run_body(model: Any, rows: Rows, **options: Any) -> tuple[Tensor, Any]:
    """What the head would have been given, and the model's output, whose logits are void.

    This runs the whole model, not its decoder, to keep whatever it does before the head.
    """
    given = []

    def keep(hidden: Tensor) -> Tensor:
        given.append(hidden)
        return hidden.new_zeros(*hidden.shape[:-1], 1)

    with _head_replaced(model, keep):
        output = run_model(model, rows, **options)
    (hidden,) = given
    return hidden, output


@torch.no_grad()
def find_logit_map(model: Any, rows: Rows) -> LogitMap | None:
    """How the model's logits follow from its head's input, or None if the fused head can't reproduce it."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    ramp = torch.tensor(RAMP, device=rows.inputs.device)
    try:
        with _head_replaced(model, lambda hidden: ramp.expand(*hidden.shape[:-1], -1).clone()):
            mapped = run_model(model, rows).logits[0, 0]
        scale, top = float(f"{mapped[0] / ramp[0]:.7g}"), float(mapped[1])
        logit_map = LogitMap(scale, None if top > scale * RAMP[1] / 2 else top)
        torch.testing.assert_close(logit_map(ramp), mapped, rtol=1e-5, atol=0)
        rebuilt = logit_map(head(run_body(model, rows)[0]))
        torch.testing.assert_close(rebuilt, run_model(model, rows).logits, rtol=1e-4, atol=1e-4)
    except (AssertionError, IndexError, RuntimeError, ValueError):  # it does something else to its logits
        return None
    return logit_map


def blocks_of(model: Any) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if type(module).__name__.removeprefix("FSDP") in (model._no_split_modules or ())
    ]


def balancing_weight(model: Any) -> float:
    """The weight of a mixture of experts' balancing loss; 0 for any other model."""
    config = model.config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None) or 0.0


@contextmanager
def _head_replaced(model: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    head = model.get_output_embeddings()
    head.forward = forward
    try:
        yield
    finally:
        del head.forward
