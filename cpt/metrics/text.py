"""Scores of a text, kept as sums so that parts add up exactly."""

import math
from dataclasses import dataclass

import numpy as np

MEASURES = ("loss", "perplexity", "bits_per_byte", "accuracy")


@dataclass(frozen=True)
class Totals:
    nats: float = 0.0
    correct: float = 0.0
    targets: float = 0.0
    utf8_bytes: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.nats + other.nats,
            self.correct + other.correct,
            self.targets + other.targets,
            self.utf8_bytes + other.utf8_bytes,
        )

    def measures(self) -> dict[str, float]:
        """A measure with nothing to divide by is NaN or infinite."""
        with np.errstate(all="ignore"):
            loss = np.divide(self.nats, self.targets)
            bits_per_byte = np.divide(self.nats / math.log(2), self.utf8_bytes)
            values = loss, np.exp(loss), bits_per_byte, np.divide(self.correct, self.targets)
        return dict(zip(MEASURES, map(float, values), strict=True))
