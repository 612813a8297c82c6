"""The rows kept from finished domains. They are copies, so the buffer outlives the corpus."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpt.data.rows import PADDING, Rows
from cpt.data.sources import BASE
from cpt.keyed import scramble, shuffled
from cpt.replay.candidates import Candidates

BASE_SHARE = 0.5  # of the capacity and of the replay, since most damage is to what the base model knew
GOLDEN_STEP = (5**0.5 - 1) / 2  # its multiples cover the unit interval more evenly than random numbers


def quotas(capacity: int, available: Sequence[int], shares: Sequence[float] | None = None) -> list[int]:
    """Shares of the capacity, equal by default. What a small domain can't use goes to the others."""
    weights = np.ones(len(available)) if shares is None else np.maximum(shares, 1e-9)
    order = np.argsort(np.divide(available, weights), kind="stable")
    given, left = [0] * len(available), capacity
    for served, index in enumerate(order):
        fair = int(left * weights[index] / weights[order[served:]].sum() + 1e-6)
        given[index] = min(available[index], fair)
        left -= given[index]
    return given


class Buffer:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.domains: dict[str, Candidates] = {}  # each in its strategy's order: the last rows go first
        self.shares: dict[str, float] | None = None  # of the domains' replay, where a strategy sets them

    def __len__(self) -> int:
        return sum(self.sizes().values())

    def sizes(self) -> dict[str, int]:
        return {name: len(kept) for name, kept in self.domains.items()}

    def room(self) -> int:
        """The rows that the next domain can keep, with equal shares."""
        sizes = self.sizes()
        left = self.capacity - min(sizes.pop(BASE, 0), self.base_room())
        return quotas(left, [*sizes.values(), left])[-1]

    def base_room(self) -> int:
        return math.ceil(BASE_SHARE * self.capacity)

    def mix(self) -> dict[str, float]:
        """Each set's share of the replay."""
        sizes = {name: size for name, size in self.sizes().items() if size}
        weights = self._weights(None if BASE in sizes else sizes)
        return {name: weights[name] / sum(weights[name] for name in sizes) for name in sizes}

    def _weights(self, plain: dict[str, int] | None = None) -> dict[str, float]:
        """The strategy's shares, or else the `plain` ones, or else equal ones. Base rows have their own."""
        names = [name for name in self.domains if name != BASE]
        weights = {name: max((self.shares or plain or {}).get(name, 1), 1e-9) for name in names}
        return {BASE: BASE_SHARE / (1 - BASE_SHARE) * (sum(weights.values()) or 1), **weights}

    def add(self, name: str, ordered: Candidates, shares: dict[str, float] | None = None) -> None:
        self.domains[name], self.shares = ordered, shares
        self.shrink()

    def shrink(self) -> None:
        weights = self._weights()
        limits = quotas(self.capacity, list(self.sizes().values()), [weights[name] for name in self.domains])
        for (name, kept), limit in zip(self.domains.items(), limits, strict=True):
            self.domains[name] = kept if limit == len(kept) else kept.take(np.arange(limit))

    def draw(
        self, key: int, places: NDArray[np.int64], shares: dict[str, float] | None = None
    ) -> dict[str, Rows]:
        """The rows at `places` of an endless stream. Without shares, each comes once before any twice."""
        names = [name for name, kept in self.domains.items() if len(kept)]
        sizes = np.array([len(self.domains[name]) for name in names])
        if shares is None and (self.shares or BASE in names):
            shares = self.mix()
        if shares is None:
            numbers = shuffled(key, places, len(self))
            owners = np.searchsorted(sizes.cumsum(), numbers, "right")
            numbers -= (sizes.cumsum() - sizes)[owners]
        else:
            bounds = np.cumsum([shares[name] for name in names])
            owners = np.searchsorted(bounds, places * GOLDEN_STEP % 1 * bounds[-1])
            numbers = (scramble(key, places) % sizes[owners].astype(np.uint64)).astype(np.int64)
        return {
            names[owner]: self.domains[names[owner]].rows[torch.from_numpy(numbers[owners == owner])]
            for owner in np.unique(owners)
        }

    def records(self, decode: Callable[[list[int]], str]) -> Iterator[dict[str, Any]]:
        """Each row's domain, group, scores and text."""
        for name, kept in self.domains.items():
            for number, targets in enumerate(kept.rows.targets):
                scores = {score: float(values[number]) for score, values in kept.scores.items()}
                text = decode(targets[targets != PADDING].tolist())
                yield {"domain": name, "group": kept.groups[number], "scores": scores, "text": text}

    def state_dict(self) -> dict[str, Any]:
        domains = {name: kept.state_dict() for name, kept in self.domains.items()}
        return {"domains": domains, "shares": self.shares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.domains = {name: Candidates.from_state(kept) for name, kept in state["domains"].items()}
        self.shares = state["shares"]
        if len(self) > self.capacity:  # a fork with a smaller buffer
            self.shrink()
