"""CORE (Zhang et al., 2024): quotas by what was forgotten (AQA), and rows by their features (QFDS)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpt.errors import require
from cpt.replay.candidates import Candidates
from cpt.replay.strategies.base import Numbers, Strategy, check_kept

HERD = 2048  # rows of a group herded together; more would make the work grow with the square of the pool


@dataclass
class Core(Strategy):
    """`attention` turns a forgetting rate f into a logit: `paper` is `-log(1 - f)`, and `code` is `5 f`.

    A language model's f is a few points at most, so a `temperature` well below 1 is needed to move shares.
    """

    needs = ("features",)
    steers = True
    attention: str = "paper"
    temperature: float = 1.0
    floor: float = 0.2  # of an equal share
    keep: float = 0.5

    def __post_init__(self) -> None:
        check_kept(self.keep)
        require(self.attention in ("paper", "code"), "`replay.options.attention` is paper or code.")
        require(self.temperature > 0, "`replay.options.temperature` must be above 0.")
        require(0 <= self.floor <= 1, "`replay.options.floor` must be from 0 to 1.")

    def shares(self, accuracies: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        earlier = accuracies[:-1]
        if not earlier:
            return np.ones(1)
        rates = np.array([max(series) - series[-1] for series in earlier])
        interference = _softmax(np.array([series[-2] - series[-1] for series in earlier]))
        rates = np.append(rates, interference @ rates)
        logits = 5 * rates if self.attention == "code" else -np.log1p(-np.minimum(rates, 1 - 1e-9))
        shares, floor = _softmax(logits / self.temperature), self.floor / len(rates)
        floored = np.zeros(len(shares), bool)
        # Raising some to the floor lowers the rest, which can push more of them under it.
        while (shares < floor - 1e-12).any():
            floored |= shares < floor
            rest = (1 - floor * floored.sum()) / shares[~floored].sum()
            shares = np.where(floored, floor, shares * rest)
        return shares

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        """The groups take turns, so that any leading part has as many rows of each as it can."""
        groups, features = np.array(candidates.groups), candidates.scores["features"]
        turns = np.empty(len(groups))
        for group in np.unique(groups):
            members = np.flatnonzero(groups == group)
            herds = np.array_split(members, math.ceil(len(members) / HERD))
            for herd in herds:
                turns[herd[herding_order(features[herd])]] = np.arange(len(herd)) * len(herds)
        return np.argsort(turns, kind="stable")[: math.ceil(self.keep * len(groups))]


def herding_order(features: NDArray[Any]) -> Numbers:
    """Each next row is the one that brings the mean of those picked closest to the mean of all."""
    centred = features.astype(np.float64) - features.mean(0, dtype=np.float64)
    gram = centred @ centred.T
    distances = gram.diagonal().copy()  # how much each row would add to the squared length of the sum
    order = np.empty(len(features), np.int64)
    for place in range(len(order)):
        order[place] = distances.argmin()
        distances += 2 * gram[order[place]]
        distances[order[place]] = np.inf
    return order


def _softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
