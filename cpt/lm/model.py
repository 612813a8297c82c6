"""Any Hugging Face causal LM as a function from rows to losses, by the fastest path that is right for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from cpt.data.rows import PADDING, Rows, send
from cpt.errors import require
from cpt.lm import attention
from cpt.lm.body import balancing_weight, find_logit_map, run_body, run_model
from cpt.lm.compiling import CompiledBlocks
from cpt.lm.gradients import map_gradient
from cpt.lm.head import FusedHead, Judged, OwnHead, Targets
from cpt.lm.isolation import is_causal, isolates_documents, one_document_to_a_row, probe_rows
from cpt.lm.lighter import fuse_activations, sparse_lookups
from cpt.lm.precision import FLOAT32, Precision, candidates, first_true, keep_attention_in_float32


class States(NamedTuple):
    """What the head gets for each target, with the target's place in the flattened rows."""

    values: Tensor
    places: Tensor  # on the rows' device
    balancing_loss: Tensor | float


class Scored(NamedTuple):
    objective: Tensor  # summed over the targets, with any balancing loss; the one thing with a gradient
    judged: Judged  # by row and position, and 0 at padding


class Scorer(Protocol):
    def __call__(self, rows: Rows, more: bool = False) -> Scored:
        """`more` promises a further call whose loss is scaled alike. Only that completes the gradient."""


class LanguageModel(nn.Module):
    """Probes `model`, which must be on its device, for the fused head and for packing."""

    def __init__(self, model: Any, fused_head: bool = True) -> None:
        super().__init__()
        self.model = model.eval()
        self.sharded = isinstance(model, FSDPModule)
        require(
            is_causal(model),
            f"`model.name`: {model.name_or_path} sees the tokens that it should predict: it isn't causal.",
        )
        fuse_activations(model)
        self.packs = isolates_documents(model)
        self.longest_own_attention = attention.install(model, probe_rows(model)) if self.packs else 0
        self.logit_map = find_logit_map(model, probe_rows(model)) if fused_head else None
        self.balancing_weight = balancing_weight(model)
        self.precision, self.compiled = FLOAT32, CompiledBlocks(model)
        self.rest()
        self.train()  # transformers hands over eval mode, in which activation checkpointing does nothing

    def rest(self) -> None:
        """A sharded model keeps its embeddings and head whole after a pass without backward, until this."""
        if self.sharded:
            self.model.reshard()

    def checkpoint_activations(self) -> None:
        require(
            self.model.supports_gradient_checkpointing,
            f"`model.activation_checkpointing`: {self.model.config.model_type} models don't support it.",
        )
        self.model.activation_checkpointing_enable({"use_reentrant": False})

    def has_unused_weights(self) -> bool:
        """Such as a vision tower's, which text never reaches."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        reached = map_gradient(
            self.scorer()(Rows.blank()).objective, trained, lambda _, part: part.new_zeros(())
        )
        return len(reached) < len(trained)

    def use_precision(self, precision: Precision) -> None:
        self.precision = precision
        torch.clear_autocast_cache()
        keep_attention_in_float32(self.model, precision.float32_attention)

    def choose_precision(self, setting: str, rows: Rows, earlier: str | None = None) -> None:
        """Takes the fastest precision within Lightning's `setting` that agrees with float32 on `rows`.

        A resumed run keeps its `earlier` choice, if this device has it.
        """

        def loss_in(precision: Precision) -> Tensor:
            self.use_precision(precision)
            return self.scorer()(rows).objective / rows.target_count

        options = candidates(setting, self.model.device)
        if self.logit_map is None:
            options = [option for option in options if option.body != torch.float32]
        kept = [option for option in [*options, FLOAT32] if option.name == earlier]
        self.eval()  # dropout would look like error
        self.use_precision(kept[0] if kept else first_true(options, self, loss_in))
        self.train()

    def describe(self) -> str:
        head = "the model's own head" if self.logit_map is None else "fused head"
        return f"{self.precision.name}, {head}, {'packed rows' if self.packs else 'one document to a row'}"

    def scorer(self, compiled_shape: tuple[int, int] | None = None, may_sample: bool = False) -> Scorer:
        """A function that scores rows with the present weights. Ask for another when they change.

        Rows of `compiled_shape` run through compiled blocks. Each further shape would be compiled anew.
        `may_sample` is the fused head's.
        """
        head = self._for_present_weights(may_sample)
        return partial(self._score, head, compiled_shape if self.packs else None)

    def predictor(self, count: int) -> Callable[[Rows], tuple[Tensor, Tensor]]:
        """Like `scorer`, for each position's likeliest tokens and their probabilities, both as floats."""
        head, count = (
            self._for_present_weights(),
            min(count, len(self.model.get_input_embeddings().weight) - 1),
        )

        def predict(rows: Rows) -> tuple[Tensor, Tensor]:
            states, places, _ = self.states(rows)
            places = send(places, states.device)
            found = torch.zeros(2, rows.inputs.numel(), count, device=states.device)
            found[0, places], found[1, places] = (part.float() for part in head().predict(states, count))
            tokens, probabilities = found.unflatten(1, rows.inputs.shape)
            return tokens, probabilities

        return predict

    def next_logits(self) -> Callable[[Tensor, Any], tuple[Tensor, Any]]:
        """Like `scorer`, for the logits in bits that follow some tokens and a cache, and the next cache."""
        head = self._for_present_weights()

        def step(tokens: Tensor, earlier: Any) -> tuple[Tensor, Any]:
            rows, options = Rows(tokens, tokens, tokens), {} if earlier is None else {"cache": earlier}
            states, output = self._through(rows, position_ids=None, use_cache=True, **options)
            return head().logits(states[:, -1]), output.get("cache")

        return step

    def _for_present_weights(self, may_sample: bool = False) -> Callable[[], FusedHead | OwnHead]:
        """The head is made after the first pass, because only then does a sharded model have its weights."""
        torch.clear_autocast_cache()
        return cache(partial(self.head, may_sample))

    def head(self, may_sample: bool = False) -> FusedHead | OwnHead:
        if self.logit_map is None:
            return OwnHead()
        return FusedHead(self.model.get_output_embeddings(), self.logit_map, self.precision.head, may_sample)

    def states(self, rows: Rows, balancing: bool = False, hidden: bool = False) -> States:
        """Runs all that comes before `head`. With `hidden`, it stops short even of a model's own head.

        Given rows on the host, it sorts them out there, and never waits for the device.
        """
        places = torch.arange(rows.inputs.numel(), device=rows.inputs.device).view_as(rows.inputs)
        parts = [(places, rows)] if self.packs else one_document_to_a_row(rows, one_batch=self.sharded)
        states, target_places, losses = [], [], []
        for part_places, part in parts:
            (real,) = torch.where(part.targets.flatten() != PADDING)
            part_states, balancing_loss = self._run(part, balancing, hidden)
            states.append(_take(part_states.flatten(0, 1), real))
            target_places.append(part_places.flatten()[real])
            losses.append(balancing_loss * len(states[-1]))
        return States(torch.cat(states), torch.cat(target_places), sum(losses))

    def _score(
        self, head: Callable[[], Any], compiled_shape: tuple[int, int] | None, rows: Rows, more: bool = False
    ) -> Scored:
        with (
            self.compiled.in_use() if rows.inputs.shape == compiled_shape else nullcontext(),
            sparse_lookups(self.model) if more and not self.sharded else nullcontext(),
        ):
            states, places, balancing = self.states(rows, balancing=self.training)
        order, kinds = _targets_at(rows, places, states.device)
        nats, judged = head()(_take(states, order), *kinds, more=more)
        return Scored(nats + balancing, judged.spread(send(places[order], states.device), rows.inputs.shape))

    def autocast(self) -> torch.autocast:
        """Within an outer autocast, as a step has, a weight is cast once for all the passes."""
        dtype = self.precision.body
        return torch.autocast(self.model.device.type, dtype, dtype != torch.float32, not self.sharded)

    def _run(self, rows: Rows, balancing: bool, hidden: bool) -> tuple[Tensor, Tensor | float]:
        balancing = balancing and bool(self.balancing_weight)
        options: dict[str, Any] = {"output_router_logits": True} if balancing else {}
        if not self.packs:
            options["position_ids"] = None  # some models don't count from 0
        device, own = self.model.device, rows.inputs.shape[1] <= self.longest_own_attention
        masks: AbstractContextManager[dict[str, Any]] = (
            attention.within_documents(rows, device) if own else nullcontext({})
        )
        with masks as masking:
            states, output = self._through(rows.plain().to(device), hidden, **options, **masking)
        loss = getattr(output, "aux_loss", None) if balancing else None
        return states, 0.0 if loss is None else self.balancing_weight * loss

    def _through(self, rows: Rows, hidden: bool = False, **options: Any) -> tuple[Tensor, Any]:
        with self.autocast():
            if self.logit_map is not None:
                return run_body(self.model, rows, **options)
            output = run_model(self.model, rows, output_hidden_states=hidden, **options)
        return output.hidden_states[-1] if hidden else output.logits, output


def _take(states: Tensor, numbers: Tensor) -> Tensor:
    if torch.equal(numbers, torch.arange(len(states), device=numbers.device)):
        return states
    return states.index_select(0, send(numbers, states.device))


def _targets_at(rows: Rows, places: Tensor, device: torch.device) -> tuple[Tensor, list[Targets]]:
    """The real tokens and then the stored predictions, with the order of the places that gives them so."""
    flat = rows.map(lambda tensor: tensor.flatten(0, 1))
    has_stored = torch.zeros_like(places, dtype=torch.bool)
    if flat.probabilities is not None:
        has_stored = flat.probabilities[places, 0] > 0
    (real,), (stored,) = torch.where(~has_stored), torch.where(has_stored)
    kinds = []
    if len(real) or not len(stored):
        part = replace(flat, likeliest=None, probabilities=None)[places[real]].to(device)
        kinds.append(Targets.real(part.targets, part.weights))
    if len(stored):
        part = flat[places[stored]].to(device)
        assert part.likeliest is not None and part.probabilities is not None
        weights = Targets.real(part.targets, part.weights).weights
        kinds.append(Targets(part.likeliest, part.probabilities, weights))
    return torch.cat([real, stored]), kinds
