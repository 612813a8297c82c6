"""Goldilocks (Hacohen and Tuytelaars, 2024): keep rows learned neither too quickly nor too slowly."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cpt.replay.candidates import Candidates, Score
from cpt.replay.strategies.base import Numbers, Strategy, between, check_dropped


@dataclass
class Goldilocks(Strategy):
    """Speed is a row's mean accuracy over the looks. The defaults suit a buffer of 4% of the data."""

    needs: ClassVar[tuple[Score, ...]] = ("accuracy",)
    quick: float = 0.12
    slow: float = 0.36

    def __post_init__(self) -> None:
        check_dropped(quick=self.quick, slow=self.slow)

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        return between(candidates.scores[self.needs[0]], self.slow, self.quick, rng)


@dataclass
class Confidence(Goldilocks):
    """Speed is a row's mean probability of the right token over the looks."""

    needs = ("confidence",)
