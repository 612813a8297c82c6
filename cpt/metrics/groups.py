"""The worst-served group: what an average hides."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def mica[Name](accuracies: Mapping[Name, float]) -> tuple[Name, float]:
    """Minimum incremental class accuracy: the worst group of the domains trained so far, and its accuracy."""
    return min(accuracies.items(), key=lambda group: group[1])


def wamica(series: ArrayLike) -> float:
    """The mean of MICA over the stages, lowered by its spread."""
    values = np.asarray(series, dtype=np.float64)
    return float((1 - np.ptp(values)) * values.mean())


def pool_groups[Name](tokens: Mapping[Name, float], least_tokens: int) -> list[list[Name]]:
    """One domain's groups, with those too small to judge in one pool at the end.

    A pool that is itself too small takes in the smallest other group, so that chance never sets the minimum.
    """
    by_size = sorted(tokens, key=lambda name: -tokens[name])
    judged = [name for name in by_size if tokens[name] >= least_tokens]
    pool = by_size[len(judged) :]
    if pool and judged and sum(tokens[name] for name in pool) < least_tokens:
        pool.insert(0, judged.pop())
    return [[name] for name in judged] + [pool] * bool(pool)
