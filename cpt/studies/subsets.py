"""Feldman and Zhang's estimator: a document's effect is a score's mean with it, less its mean without it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from cpt.keyed import make_key

BLOCK, KEPT = 10, 7  # each document is in exactly so many of each block's trials
FALSE_DISCOVERIES = 0.05

Matrix = NDArray[np.float64]
Masks = NDArray[np.bool_]


class Effects(NamedTuple):
    values: Matrix
    errors: Matrix


def mask_of(seed: int, trial: int, documents: int) -> Masks:
    """It doesn't depend on how many trials there will be, so more can be added."""
    block, turn = divmod(trial, BLOCK)
    turns = np.tile(np.arange(BLOCK), (documents, 1))
    return np.random.default_rng(make_key(seed, "subsets", block)).permuted(turns, axis=1)[:, turn] < KEPT


def effects(masks: Masks, scores: Matrix, own: bool = False) -> Effects:
    """From trials by documents and trials by scores: each document's on each score, or only on its `own`."""
    scores = scores - scores.mean(0)
    means, variances = [], []
    for side in (masks, ~masks):
        count = side.sum(0) if own else side.sum(0)[:, None]
        mean, square = (
            ((side * part).sum(0) if own else side.T @ part) / count for part in (scores, scores**2)
        )
        means.append(mean)
        variances.append(np.maximum(square - mean**2, 0) / (count - 1))
    return Effects(means[0] - means[1], np.sqrt(variances[0] + variances[1]))


def significant(masks: Masks, scores: Matrix, values: Matrix) -> Masks:
    """Benjamini and Hochberg's rule over all the pairs.

    An effect is set against its spread if the masks were shuffled. Its own standard error would be 0, and
    so prove anything, whenever a coarse score happened to line up with a mask.
    """
    count = masks.sum(0)[:, None]
    spread = np.sqrt(scores.var(0, ddof=1) * (1 / count + 1 / (len(masks) - count)))
    p = 2 * stats.norm.sf(np.abs(values) / np.maximum(spread, 1e-12))
    return stats.false_discovery_control(p, axis=None).reshape(p.shape) <= FALSE_DISCOVERIES
