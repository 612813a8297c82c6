"""Keep rows between two percentiles of MPE sensitivity."""

from dataclasses import dataclass

import numpy as np

from cpt.replay.candidates import Candidates
from cpt.replay.strategies.base import Numbers, Strategy, between, check_dropped


@dataclass
class Sensitivity(Strategy):
    """Drops the `least` and the `most` sensitive shares of the candidates."""

    needs = ("sensitivity",)
    looks = 1  # a look costs more than training on the row, so each further one shrinks the pool
    least: float = 0.1
    most: float = 0.1

    def __post_init__(self) -> None:
        check_dropped(least=self.least, most=self.most)

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        return between(candidates.scores["sensitivity"], self.least, self.most, rng)
