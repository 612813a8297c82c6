"""How far a change in loss could be due to which documents happened to be held out."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

DRAWS = 500
FEWEST_UNITS = 5


def resampled_losses(nats: ArrayLike, targets: ArrayLike, seed: int) -> NDArray[np.float64]:
    """From nats by stage and unit of text, the loss by draw and stage.

    Every stage gets the same draws, so what is hard about a document cancels in a difference.
    """
    sizes = np.asarray(targets, float)
    if len(sizes) < FEWEST_UNITS:
        return np.full((DRAWS, len(np.asarray(nats))), np.nan)
    counts = np.random.default_rng(seed).multinomial(len(sizes), np.full(len(sizes), 1 / len(sizes)), DRAWS)
    return counts @ np.asarray(nats, float).T / (counts @ sizes)[:, None]


def interval(draws: ArrayLike) -> list[float]:
    """The middle 95%."""
    return np.quantile(np.asarray(draws, float), [0.025, 0.975]).tolist()
