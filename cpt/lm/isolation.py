"""Keeps the documents of a packed row from seeing each other."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cpt.data.rows import PADDING, Rows
from cpt.lm.body import run_model

DOCUMENT = 6  # tokens in each of the probe's documents


def probe_rows(model: Any) -> Rows:
    """One row that packs two short documents of ordinary tokens."""
    places = torch.arange(2 * DOCUMENT, device=model.device)[None]
    tokens = (places * 7 + 11) % model.get_input_embeddings().weight.shape[0]
    return Rows(tokens, tokens.roll(-1), places % DOCUMENT)


def is_causal(model: Any) -> bool:
    _, reach = _reach(model, probe_rows(model)[:, :DOCUMENT], position=1)
    return not reach[2:].any()


def isolates_documents(model: Any) -> bool:
    """Whether restarting the positions is enough. Recurrent layers and ALiBi, among others, ignore it."""
    rows = probe_rows(model)
    packed, reach = _reach(model, rows, position=-1)
    with torch.no_grad():
        alone = run_model(model, rows[:, DOCUMENT:], position_ids=None).logits[0, -1].log_softmax(-1)
    return not reach[:DOCUMENT].any() and torch.allclose(packed, alone, rtol=0, atol=1e-2)


def _reach(model: Any, rows: Rows, position: int) -> tuple[Tensor, Tensor]:
    """A position's prediction, and which inputs it depends on.

    Changing the inputs would hide a faint leak in rounding. The gradient of an unseen input is exactly 0.
    """
    nudges = []

    def add_nudge(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(add_nudge):
        prediction = run_model(model, rows).logits[0, position].log_softmax(-1)
        (gradient,) = torch.autograd.grad(prediction[rows.targets[0, position]], nudges[0])
    return prediction.detach(), gradient.reshape(rows.inputs.numel(), -1).any(-1)


def one_document_to_a_row(rows: Rows, one_batch: bool = False) -> Iterator[tuple[Tensor, Rows]]:
    """The documents in batches of like length, each with its tokens' places in the flattened rows."""
    flat = rows.plain().map(torch.flatten)
    (starts,) = torch.where(flat.positions == 0)
    lengths = starts.diff(append=starts.new_tensor([len(flat)]))
    sizes = torch.zeros_like(lengths) if one_batch else lengths.log2().ceil()
    for size in sizes.unique():
        alike = sizes == size
        columns = torch.arange(int(lengths[alike].max()), device=starts.device)
        last = lengths[alike, None] - 1
        places = starts[alike, None] + columns.minimum(last)
        targets = flat.targets[places].masked_fill(columns > last, PADDING)
        yield places, Rows(flat.inputs[places], targets, columns.expand_as(places))
