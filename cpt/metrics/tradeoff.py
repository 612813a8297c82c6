"""What a run gained and what it cost, in nats a token. Neither means anything without the other."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpt.metrics.matrix import falls_from_best, mean_or_none, square


def gain(base_losses: ArrayLike, final_losses: ArrayLike) -> float | None:
    """The mean fall in loss over the domains."""
    return mean_or_none(_rises(final_losses, base_losses))


def forgetting(R: ArrayLike) -> float | None:
    """The mean rise of each earlier domain's loss above its lowest since it was trained. R holds losses."""
    return mean_or_none(np.maximum(falls_from_best(-square(R)), 0))


def drift(base_losses: ArrayLike, final_losses: ArrayLike) -> float | None:
    """The mean rise in loss over the watch sets. One that got better counts as 0."""
    return mean_or_none(np.maximum(_rises(base_losses, final_losses), 0))


def damage(forgetting: float | None, drift: float | None) -> float | None:
    return None if forgetting is None or drift is None else (forgetting + drift) / 2


def _rises(before: ArrayLike, after: ArrayLike) -> NDArray[np.float64]:
    first, last = np.array([before, after], dtype=np.float64)  # refuses unequal lengths
    return last - first
