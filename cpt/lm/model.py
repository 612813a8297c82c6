"""Any Hugging Face causal LM as a function from rows to losses, by the fastest path that is right for it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpt.data.rows import PADDING, Rows
from cpt.errors import require
from cpt.lm.body import balancing_weight, find_logit_map, run_body, run_model
from cpt.lm.head import FusedHead, Judged, Targets, judge_logits
from cpt.lm.isolation import is_causal, isolates_documents, one_document_to_a_row, probe_rows
from cpt.lm.precision import FLOAT32, Precision, candidates, first_true, keep_attention_in_float32


class Scored(NamedTuple):
    objective: Tensor  # summed over the targets, with any balancing loss; the one thing with a gradient
    judged: Judged  # by row and position, and 0 at padding


class LanguageModel(nn.Module):
    """Probes `model`, which must be on its device, for the fused head and for packing."""

    def __init__(self, model: Any, fused_head: bool = True) -> None:
        super().__init__()
        self.model = model.eval()
        require(
            is_causal(model),
            f"`model.name`: {model.name_or_path} sees the tokens that it should predict: it isn't causal.",
        )
        self.packs = isolates_documents(model)
        self.logit_map = find_logit_map(model, probe_rows(model)) if fused_head else None
        self.balancing_weight = balancing_weight(model)
        self.precision = FLOAT32
        self.train()  # transformers hands over eval mode, in which activation checkpointing does nothing

    def use_precision(self, precision: Precision) -> None:
        self.precision = precision
        keep_attention_in_float32(self.model, precision.float32_attention)

    def choose_precision(self, setting: str, rows: Rows) -> None:
        """Takes the fastest precision within Lightning's `setting` that agrees with float32 on `rows`."""

        def loss_in(precision: Precision) -> Tensor:
            self.use_precision(precision)
            return self.scorer()(rows).objective / rows.target_count

        options = candidates(setting, self.model.device)
        if self.logit_map is None:
            options = [option for option in options if option.body != torch.float32]
        self.eval()  # dropout would look like error
        self.use_precision(first_true(options, self, loss_in))
        self.train()

    def describe(self) -> str:
        head = "the model's own head" if self.logit_map is None else "fused head"
        return f"{self.precision.name}, {head}, {'packed rows' if self.packs else 'one document to a row'}"

    def scorer(self) -> Callable[[Rows], Scored]:
        """A function that scores rows with the present weights. Ask for another when they change."""
        if self.logit_map is None:
            return partial(self._score, None)
        head = FusedHead(self.model.get_output_embeddings(), self.logit_map, self.precision.head)
        return partial(self._score, head)

    def _score(self, head: FusedHead | None, rows: Rows) -> Scored:
        rows = rows.to(self.model.device)
        places = torch.arange(rows.inputs.numel(), device=rows.inputs.device).view_as(rows.inputs)
        states, target_places, balancing = [], [], []
        for part_places, part in [(places, rows)] if self.packs else one_document_to_a_row(rows):
            real = part.targets != PADDING
            part_states, balancing_loss = self._run(part, whole=head is None)
            states.append(part_states[real])
            target_places.append(part_places[real])
            balancing.append(balancing_loss * len(states[-1]))

        order = torch.cat(target_places)
        targets = Targets.real(rows.targets.flatten()[order])
        nats, judged = (head or judge_logits)(torch.cat(states), targets)
        spread = (values.new_zeros(places.shape).put_(order, values) for values in judged)
        return Scored(nats + sum(balancing), Judged(*spread))

    def _run(self, rows: Rows, whole: bool) -> tuple[Tensor, Tensor | float]:
        """The logits or else the head's input, and the weighted balancing loss."""
        balances = bool(self.balancing_weight) and torch.is_grad_enabled()
        options = {"output_router_logits": True} if balances else {}
        dtype = self.precision.body
        with torch.autocast(self.model.device.type, dtype, enabled=dtype != torch.float32):
            if whole:
                output = run_model(self.model, rows, **options)
                states = output.logits
            else:
                states, output = run_body(self.model, rows, **options)
        loss = getattr(output, "aux_loss", None) if balances else None
        return states, 0.0 if loss is None else self.balancing_weight * loss
