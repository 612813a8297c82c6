"""The output head and the loss in one pass, a chunk of tokens at a time, so logits are never kept whole.

A target is the top k of a distribution plus its tail, and a real token is the case k = 1. So the softmax
over the vocabulary is needed only as k + 1 classes. The k are computed in float32, which keeps the loss and
its largest gradients precise even when the tail's matrix products run in bfloat16.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpt.lm.vocabulary import BITS_IN_A_NAT, exponentiate, repays_sampling, sample_tail, top_tokens

# A low-precision sum drifts as it grows, so the head's gradient moves to float32 after this many chunks.
CHUNKS_IN_A_SUM = 16


class Targets(NamedTuple):
    """For each position, k distinct tokens and their probabilities. What is left over is the tail's."""

    tokens: Tensor
    probabilities: Tensor
    weights: Tensor  # of each position's loss

    @staticmethod
    def real(tokens: Tensor, weights: Tensor | None = None) -> "Targets":
        ones = torch.ones(len(tokens), device=tokens.device)
        return Targets(tokens[:, None], ones[:, None], ones if weights is None else weights)

    def part(self, span: slice | Tensor) -> "Targets":
        return Targets(*(values[span] for values in self))

    def with_tail(self) -> Tensor:
        tail = (1 - self.probabilities.sum(-1, keepdim=True)).clamp(min=0)
        return torch.cat([self.probabilities, tail], -1)


class Judged(NamedTuple):
    """For each position: the loss, and whether and how surely the first target token was predicted.

    The loss is the divergence from the target, without its weight. For a real token that is the usual one.
    """

    nats: Tensor
    correct: Tensor
    confidence: Tensor

    @staticmethod
    def join(parts: Iterable["Judged"]) -> "Judged":
        return Judged(*map(torch.cat, zip(*parts, strict=True)))

    def spread(self, places: Tensor, shape: torch.Size) -> "Judged":
        """The values at their places in rows of this shape, with 0 elsewhere."""
        return Judged(
            *(part.new_zeros(shape.numel()).index_put_((places,), part).view(shape) for part in self)
        )


class Errors(NamedTuple):
    """The loss's gradient for the head's output: `chosen` at the k tokens, `tail * shares` elsewhere."""

    chosen: Tensor
    tail: Tensor
    shares: Tensor  # valid only until the next chunk
    hidden: Tensor  # the gradient for the head's input
    sample: Tensor | None  # the tokens that `shares` is for, if not all


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: a scale (Granite, Cohere), then a soft cap (Gemma 2)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        return raw * self.scale if self.cap is None else (raw * (self.scale / self.cap)).tanh() * self.cap


class OwnHead:
    """For models whose head can't be fused. What it is given is whole logits already."""

    def __call__(self, logits: Tensor, *kinds: Targets, more: bool = False) -> tuple[Tensor, Judged]:
        parts = []
        for part, targets in _paired(logits.float(), kinds):
            others = part.scatter(-1, targets.tokens, -math.inf)
            parts.append(
                _judge(part.gather(-1, targets.tokens), others.logsumexp(-1), others.amax(-1), targets)[0]
            )
        judged = Judged.join(parts)
        return _total(judged, kinds), Judged(*(values.detach() for values in judged))

    def logits(self, logits: Tensor) -> Tensor:
        return logits.float() * BITS_IN_A_NAT

    def predict(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        tokens = top_tokens(logits, count)
        return tokens, logits.float().softmax(-1).gather(-1, tokens)


def _paired(states: Tensor, kinds: Sequence[Targets]) -> Iterator[tuple[Tensor, Targets]]:
    return zip(states.split([len(targets.tokens) for targets in kinds]), kinds, strict=True)


def _total(judged: Judged, kinds: Sequence[Targets]) -> Tensor:
    return (judged.nats * torch.cat([targets.weights for targets in kinds])).sum()


def _judge(chosen: Tensor, tail: Tensor, best_other: Tensor, targets: Targets) -> tuple[Judged, Tensor]:
    """From the k targets' logits and the others' log-sum-exp. Also gives the k + 1 probabilities."""
    log_probabilities = torch.cat([chosen, tail[:, None]], -1).log_softmax(-1)
    aims = targets.with_tail()
    nats = (aims.xlogy(aims) - aims * log_probabilities).sum(-1)
    correct = (chosen[:, 0] > best_other) & (chosen[:, 0] == chosen.amax(-1))
    probabilities = log_probabilities.exp()
    return Judged(nats, correct, probabilities[:, 0]), probabilities


class FusedHead:
    """A head made ready for its present weights. Make another when they change."""

    def __init__(
        self, linear: nn.Linear, logit_map: LogitMap, dtype: torch.dtype, may_sample: bool = False
    ) -> None:
        """With `may_sample`, the tail's gradient may be an unbiased estimate. The loss is always exact."""
        self.linear, self.logit_map = linear, logit_map
        weight = linear.weight.detach()
        # On a CPU, float32 logits take up to a third less time if each token's lie side by side.
        self.by_token = weight.is_cpu and dtype == torch.float32
        self.samples = may_sample and self.by_token and repays_sampling(len(weight))
        # Some models' logits share an offset near 1,000, where bfloat16 steps by 8. Softmax ignores an
        # offset, so take out the mean row. A soft cap does see it, but capped models have none.
        self.centre = weight.mean(0) if logit_map.cap is None else weight.new_zeros(weight.shape[1])
        self.weight = torch.sub(weight, self.centre, out=torch.empty_like(weight, dtype=dtype))
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        # On a CPU, a chunk should stay in the cache, yet be long enough to repay reading the weights.
        vocabulary, width = weight.shape
        self.chunk = min(max(256, width, 2**21 // vocabulary), 1024) if weight.is_cpu else 4096
        self.held: _HeadGradients | None = None
        self._room = self.weight.new_empty(0)

    def __call__(self, hidden: Tensor, *kinds: Targets, more: bool = False) -> tuple[Tensor, Judged]:
        """The summed loss, which carries the gradient, and its details, which don't.

        The kinds of target follow one another along the positions, and each has its own k.
        With `more`, the head's own gradient comes with a later call's, whose loss must be scaled alike.
        """
        if not torch.is_grad_enabled():
            pairs = _paired(hidden.float(), kinds)
            judged = Judged.join(part for pair in pairs for _, part, _ in self.chunks(*pair, errors=False))
            return _total(judged, kinds), judged
        weight, bias = self.linear.weight, self.linear.bias
        total, *details = _LossWithGradients.apply(hidden.float(), weight, bias, self, kinds, more)
        return total, Judged(*details)

    def logits(self, hidden: Tensor) -> Tensor:
        """In bits, up to an offset in each row. They are valid only until the head's next use."""
        return self._logits(hidden.float(), self._laid_out(self._room_for(len(hidden)), len(hidden)))

    def predict(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens and their probabilities, computed as the loss will compute them."""
        parts = []
        for states in hidden.float().split(self.chunk):
            logits = self.logits(states)
            tokens = top_tokens(logits, count)
            chosen, _ = self._chosen(states, tokens)
            tail, _, _ = _tail(logits, tokens, logits)
            parts.append((tokens, torch.cat([chosen, tail[:, None]], -1).softmax(-1)[:, :-1]))
        tokens, probabilities = map(torch.cat, zip(*parts, strict=True))
        return tokens, probabilities

    def chunks(
        self, hidden: Tensor, targets: Targets, errors: bool, lengths: list[int] | None = None
    ) -> Iterator[tuple[slice, Judged, Errors | None]]:
        """Judges consecutive chunks of the positions. It must run without autograd and autocast."""
        lengths = lengths or [len(part) for part in hidden.split(self.chunk)]
        logits = self._room_for(max(lengths))
        shares = logits if self.logit_map.cap is None else torch.empty_like(logits)  # a cap needs both
        span = slice(0, 0)
        for length in lengths:
            span = slice(span.stop, span.stop + length)
            states, aims = hidden[span], targets.part(span)
            chosen, rows = self._chosen(states, aims.tokens)
            others, tail_shares = self._laid_out(logits, length), self._laid_out(shares, length)
            self._logits(states, out=others)
            tail, best_other, divisor = _tail(others, aims.tokens, tail_shares)
            judged, probabilities = _judge(chosen, tail, best_other, aims)
            if not errors:
                yield span, judged, None
                continue

            class_errors = (probabilities - aims.with_tail()) * (aims.weights[:, None] * self.logit_map.scale)
            chosen_errors, tail_errors = class_errors[:, :-1], class_errors[:, -1:] / divisor[:, None]
            if (cap := self.logit_map.cap) is not None:
                chosen_errors = chosen_errors * (1 - (chosen / cap).square())
                tail_shares *= others.div_(cap * BITS_IN_A_NAT).square_().clamp_(max=1).neg_().add_(1)
            sample, tail_rows = None, self.weight
            if self.samples:
                sample, tail_shares = sample_tail(tail_shares, tail_errors[:, 0], int(aims.tokens.sum()))
                tail_rows = F.embedding(sample, self.weight)
            # The tail's error scales the narrow side of each product, which saves a pass over the logits.
            back = (chosen_errors[..., None] * rows).sum(1) + tail_errors * (tail_shares @ tail_rows)
            yield span, judged, Errors(chosen_errors, tail_errors, tail_shares, back, sample)

    def _room_for(self, positions: int) -> Tensor:
        """It is kept, since a block this large would come fresh from the system each time."""
        if len(self._room) < (size := positions * len(self.weight)):
            del self._room
            self._room = self.weight.new_empty(size)
        return self._room

    def _laid_out(self, room: Tensor, positions: int) -> Tensor:
        tokens = len(self.weight)
        room = room[: positions * tokens]
        return room.view(tokens, positions).T if self.by_token else room.view(positions, tokens)

    def _chosen(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' logits in float32, and their rows of the head."""
        rows = F.embedding(tokens, self.linear.weight).sub_(self.centre)
        chosen = (rows * states[:, None]).sum(-1)
        return self.logit_map(chosen if self.bias is None else chosen + self.bias[tokens]), rows

    def _logits(self, states: Tensor, out: Tensor) -> Tensor:
        cap = self.logit_map.cap
        scale = self.logit_map.scale * (BITS_IN_A_NAT if cap is None else 1 / cap)
        torch.mm((states * scale).to(out.dtype), self.weight.T, out=out)
        if self.bias is not None:
            out += (self.bias * scale).to(out.dtype)
        return out if cap is None else out.tanh_().mul_(cap * BITS_IN_A_NAT)


def _tail(logits: Tensor, tokens: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Strikes out the tokens, and fills in the rest's softmax, up to a divisor for each row.

    Gives their log-sum-exp and their maximum in nats, and that divisor. `shares` may be the logits.
    """
    logits[places_of(tokens)] = logits.new_full((), -math.inf)  # a bare number would wait for a GPU
    best, shift = exponentiate(logits, shares)
    divisor = shares.sum(-1).float()
    return divisor.log() + shift / BITS_IN_A_NAT, best / BITS_IN_A_NAT, divisor


def places_of(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """An index into logits. It stands in for `scatter_`, which copies all of a bfloat16 tensor."""
    return torch.arange(len(tokens), device=tokens.device)[:, None], tokens


class _HeadGradients:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias = torch.zeros_like(weight), None if bias is None else torch.zeros_like(bias)
        self.partial = self.weight if dtype == weight.dtype else torch.zeros_like(weight, dtype=dtype)
        self.chunks = 0

    def add(self, states: Tensor, tokens: Tensor, errors: Errors) -> None:
        if self.partial is not self.weight and self.chunks == CHUNKS_IN_A_SUM:
            self.totals()
            self.partial.zero_()
            self.chunks = 0
        self.chunks += 1
        self.weight.index_add_(0, tokens, (errors.chosen[..., None] * states[:, None]).flatten(0, 1))
        if errors.sample is None:
            self.partial.addmm_(errors.shares.T, (errors.tail * states).to(self.partial.dtype))
        else:
            self.weight.index_add_(0, errors.sample, errors.shares.T @ (errors.tail * states))
        if self.bias is not None:
            self.bias.index_add_(0, tokens, errors.chosen.flatten())
            among = slice(None) if errors.sample is None else errors.sample
            self.bias[among] += errors.tail[:, 0].to(self.partial.dtype) @ errors.shares

    def totals(self) -> tuple[Tensor, Tensor | None]:
        return self.weight if self.partial is self.weight else self.weight.add_(self.partial), self.bias


class _LossWithGradients(torch.autograd.Function):
    """Finds the gradients while each chunk's logits are at hand, so backward has only to scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: FusedHead,
        kinds: Sequence[Targets],
        more: bool,
    ) -> tuple[Tensor, ...]:
        sums = head.held
        if sums is None and any(ctx.needs_input_grad[1:3]):
            sums = _HeadGradients(weight, bias, head.weight.dtype)
        head.held = sums if more else None
        parts, for_hidden = [], []
        for states, targets in _paired(hidden, kinds):
            for span, part, errors in head.chunks(states, targets, errors=True):
                assert errors is not None
                parts.append(part)
                for_hidden.append(errors.hidden)
                if sums is not None:
                    sums.add(states[span], targets.tokens[span].flatten(), errors)
        judged = Judged.join(parts)
        ctx.gradients = torch.cat(for_hidden), *((None, None) if sums is None or more else sums.totals())
        ctx.mark_non_differentiable(*judged)
        return _total(judged, kinds), *judged

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # so that autograd can keep them without a copy
        return *(None if part is None else part.mul_(scale) for part in gradients), None, None, None
