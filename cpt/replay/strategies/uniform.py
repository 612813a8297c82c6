"""Reservoir sampling: the baseline that the others have to beat."""

from dataclasses import dataclass

import numpy as np

from cpt.replay.candidates import Candidates
from cpt.replay.strategies.base import Numbers, Strategy


@dataclass
class Uniform(Strategy):
    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        return np.arange(len(candidates))  # the pool is a uniform sample already, in random order
