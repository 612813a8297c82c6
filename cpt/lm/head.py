"""The output head and the loss in one pass, a chunk of tokens at a time, so logits are never kept whole.

A target is the top k of a distribution plus its tail, and a real token is the case k = 1. So the softmax
over the vocabulary is needed only as k + 1 classes. The k are computed in float32, which keeps the loss and
its largest gradients precise even when the tail's matrix products run in bfloat16.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# A low-precision sum drifts as it grows, so the head's gradient moves to float32 after this many chunks.
CHUNKS_IN_A_SUM = 16


class Targets(NamedTuple):
    """For each position, k distinct tokens and their probabilities. What is left over is the tail's."""

    tokens: Tensor
    probabilities: Tensor

    @staticmethod
    def real(tokens: Tensor) -> "Targets":
        return Targets(tokens[:, None], torch.ones(len(tokens), 1, device=tokens.device))

    def part(self, span: slice) -> "Targets":
        return Targets(self.tokens[span], self.probabilities[span])

    def places(self) -> tuple[Tensor, Tensor]:
        """An index into logits. It stands in for `scatter_`, which copies all of a bfloat16 tensor."""
        return torch.arange(len(self.tokens), device=self.tokens.device)[:, None], self.tokens

    def with_tail(self) -> Tensor:
        tail = (1 - self.probabilities.sum(-1, keepdim=True)).clamp(min=0)
        return torch.cat([self.probabilities, tail], -1)


class Judged(NamedTuple):
    """For each position: the loss, and whether and how surely the first target token was predicted."""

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


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: a scale (Granite, Cohere), then a soft cap (Gemma 2)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        return raw * self.scale if self.cap is None else (raw * (self.scale / self.cap)).tanh() * self.cap


def judge_logits(logits: Tensor, targets: Targets) -> tuple[Tensor, Judged]:
    """The summed loss and its details from whole logits, for models whose head can't be fused."""
    logits = logits.float()
    others = logits.scatter(-1, targets.tokens, -math.inf)
    judged, _ = _judge(logits.gather(-1, targets.tokens), others.logsumexp(-1), others.amax(-1), targets)
    return judged.nats.sum(), Judged(*(values.detach() for values in judged))


def _judge(chosen: Tensor, tail: Tensor, best_other: Tensor, targets: Targets) -> tuple[Judged, Tensor]:
    """From the k targets' logits and the others' log-sum-exp. Also gives the k + 1 probabilities."""
    log_probabilities = torch.cat([chosen, tail[:, None]], -1).log_softmax(-1)
    nats = -(targets.with_tail() * log_probabilities).sum(-1)
    correct = (chosen[:, 0] > best_other) & (chosen[:, 0] == chosen.amax(-1))
    probabilities = log_probabilities.exp()
    return Judged(nats, correct, probabilities[:, 0]), probabilities


class FusedHead:
    """A head made ready for its present weights. Make another when they change."""

    def __init__(self, linear: nn.Linear, logit_map: LogitMap, dtype: torch.dtype) -> None:
        self.linear, self.logit_map = linear, logit_map
        weight = linear.weight.detach()
        # Some models' logits share an offset near 1,000, where bfloat16 steps by 8. Softmax ignores an
        # offset, so take out the mean row. A soft cap does see it, but capped models have none.
        self.centre = weight.mean(0) if logit_map.cap is None else weight.new_zeros(weight.shape[1])
        self.weight = (weight - self.centre).to(dtype)
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        # On a CPU, a chunk should stay in the cache, yet be long enough to repay reading the weights.
        self.chunk = min(max(256, weight.shape[1]), 1024) if weight.is_cpu else 4096

    def __call__(self, hidden: Tensor, targets: Targets) -> tuple[Tensor, Judged]:
        """The summed loss, which carries the gradient, and its details, which don't."""
        if not torch.is_grad_enabled():
            judged = Judged.join(part for _, part, _ in self.chunks(hidden.float(), targets, errors=False))
            return judged.nats.sum(), judged
        weight, bias = self.linear.weight, self.linear.bias
        total, *details = _LossWithGradients.apply(hidden.float(), weight, bias, self, targets)
        return total, Judged(*details)

    def chunks(
        self, hidden: Tensor, targets: Targets, errors: bool, lengths: list[int] | None = None
    ) -> Iterator[tuple[slice, Judged, Errors | None]]:
        """Judges consecutive chunks of the positions. It must run without autograd and autocast."""
        lengths = lengths or [len(part) for part in hidden.split(self.chunk)]
        logits, shares = self.weight.new_empty(2, max(lengths), len(self.weight))
        span = slice(0, 0)
        for length in lengths:
            span = slice(span.stop, span.stop + length)
            states, aims = hidden[span], targets.part(span)
            rows = self.linear.weight[aims.tokens] - self.centre
            chosen = (rows * states[:, None]).sum(-1)
            chosen = self.logit_map(chosen if self.bias is None else chosen + self.bias[aims.tokens])

            others = self._logits(states, out=logits[:length])
            others[aims.places()] = -math.inf
            best_other = others.amax(-1).float()
            tail_shares = torch.softmax(others, -1, out=shares[:length])
            # The largest share is exp(best - logsumexp), which gives the latter without another pass of exp.
            tail = best_other - tail_shares.amax(-1).float().log()
            judged, probabilities = _judge(chosen, tail, best_other, aims)
            if not errors:
                yield span, judged, None
                continue

            class_errors = (probabilities - aims.with_tail()) * self.logit_map.scale
            chosen_errors, tail_errors = class_errors[:, :-1], class_errors[:, -1:]
            if (cap := self.logit_map.cap) is not None:
                chosen_errors = chosen_errors * (1 - (chosen / cap).square())
                tail_shares *= others.div_(cap).square_().clamp_(max=1).neg_().add_(1)
            # The tail's error scales the narrow side of each product, which saves a pass over the logits.
            back = (chosen_errors[..., None] * rows).sum(1) + tail_errors * (tail_shares @ self.weight)
            yield span, judged, Errors(chosen_errors, tail_errors, tail_shares, back)

    def _logits(self, states: Tensor, out: Tensor) -> Tensor:
        scale = self.logit_map.scale / (self.logit_map.cap or 1)
        torch.mm((states * scale).to(out.dtype), self.weight.T, out=out)
        if self.bias is not None:
            out += (self.bias * scale).to(out.dtype)
        return out if self.logit_map.cap is None else out.tanh_().mul_(self.logit_map.cap)


class _LossWithGradients(torch.autograd.Function):
    """Finds the gradients while each chunk's logits are at hand, so backward has only to scale them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: FusedHead, targets: Targets
    ) -> tuple[Tensor, ...]:
        for_hidden, for_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        for_bias = None if bias is None else torch.zeros_like(bias)
        partial = for_weight if head.weight.dtype == weight.dtype else torch.zeros_like(head.weight)
        parts = []
        for span, part, errors in head.chunks(hidden, targets, errors=True):
            assert errors is not None
            parts.append(part)
            states, tokens, shares = hidden[span], targets.tokens[span].flatten(), errors.shares
            for_hidden[span] = errors.hidden
            for_weight.index_add_(0, tokens, (errors.chosen[..., None] * states[:, None]).flatten(0, 1))
            partial.addmm_(shares.T, (errors.tail * states).to(shares.dtype))
            if partial is not for_weight and (len(parts) % CHUNKS_IN_A_SUM == 0 or span.stop == len(hidden)):
                for_weight += partial
                partial.zero_()
            if for_bias is not None:
                for_bias.index_add_(0, tokens, errors.chosen.flatten())
                for_bias += errors.tail[:, 0].to(shares.dtype) @ shares
        judged = Judged.join(parts)
        ctx.gradients = for_hidden, for_weight, for_bias
        ctx.mark_non_differentiable(*judged)
        return judged.nats.sum(), *judged

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # so that autograd can keep them without a copy
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None
