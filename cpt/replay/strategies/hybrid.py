"""A choice by both confidence speed and sensitivity. The paper gives no formula, so this one is our own."""

from dataclasses import dataclass

import numpy as np

from cpt.replay.candidates import Candidates
from cpt.replay.strategies.base import Numbers, Strategy, between, check_dropped


@dataclass
class Hybrid(Strategy):
    """Drops the `quick` and the `slow`, and then the `least` and the `most` sensitive of those left."""

    needs = ("confidence", "sensitivity")
    looks = 2
    quick: float = 0.1
    slow: float = 0.1
    least: float = 0.1
    most: float = 0.1

    def __post_init__(self) -> None:
        check_dropped(quick=self.quick, slow=self.slow)
        check_dropped(least=self.least, most=self.most)

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        left = between(candidates.scores["confidence"], self.slow, self.quick, rng)
        return left[between(candidates.scores["sensitivity"][left], self.least, self.most, rng)]
