"""The learning rate within one domain: warmed up and decayed again in each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Shape = Literal["linear", "cosine", "wsd"]

WARMUP_SHARE = 0.1
LONGEST_WARMUP = 1000  # steps
WSD_DECAY_SHARE = 0.2

# The part of the decay that is left, by the progress from the peak to the domain's end.
DECAYS: dict[Shape, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "wsd": lambda progress: min(1.0, (1 - progress) / WSD_DECAY_SHARE),
}


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    warmup_steps: int | None
    final_share: float

    def share_of_peak(self, step: int, steps: int) -> float:
        """Never 0, which would waste a step: the ramps start and end just outside the domain."""
        warmup = self.warmup_steps
        if warmup is None:
            warmup = min(LONGEST_WARMUP, math.ceil(WARMUP_SHARE * steps))
        peak_step = max(0, min(warmup, steps) - 1)
        if step < peak_step:
            return (step + 1) / (peak_step + 1)
        left = DECAYS[self.shape]((step - peak_step) / (steps - peak_step))
        return self.final_share + (1 - self.final_share) * left
