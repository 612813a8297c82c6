"""A sample that leans toward slowly learned rows, with no hard thresholds."""

import math
from dataclasses import dataclass

import numpy as np

from cpt.replay.candidates import Candidates
from cpt.replay.strategies.base import Numbers, Strategy, check_kept


@dataclass
class Weighted(Strategy):
    """Draws `keep` of the candidates with weights `1 / (confidence speed + 1e-6) ** alpha`.

    It draws without replacement, so a noise row with a weight of a million still takes only one place.
    """

    needs = ("confidence",)
    alpha: float = 1.0
    keep: float = 0.5

    def __post_init__(self) -> None:
        check_kept(self.keep)

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        log_weights = -self.alpha * np.log(candidates.scores["confidence"] + 1e-6)
        # Sorting by log weight plus Gumbel noise is the same as drawing one row after another.
        drawn = np.argsort(-(log_weights + rng.gumbel(size=len(candidates))))
        return drawn[: math.ceil(self.keep * len(drawn))]
