"""Gradient surgery. Each update is a weighted sum of the tasks' gradients, found from their Gram matrix."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Combiner = Literal["sum", "pcgrad", "agem"]
Matrix = NDArray[np.float64]


def pcgrad(gram: Matrix, rng: np.random.Generator) -> Matrix:
    """Yu et al. (2020), Algorithm 1: each gradient loses its part along the others that it opposes."""
    projected = np.eye(len(gram))  # row i is task i's projected gradient, in terms of the original ones
    for task, weights in enumerate(projected):
        for other in rng.permutation(len(gram)):
            overlap = weights @ gram[:, other]
            if other != task and overlap < 0:
                weights[other] -= overlap / gram[other, other]
    return projected.sum(0)


def agem(gram: Matrix) -> Matrix:
    """Chaudhry et al. (2019): the current gradient alone, less its part against the replayed one."""
    return np.array([1.0, -gram[0, 1] / gram[1, 1] if gram[0, 1] < 0 else 0.0])


def group_tasks(names: list[str], combiner: Combiner, most: int, step: int) -> list[list[str]]:
    """The batch's domains as tasks: the current one, which is first, and then the replayed ones.

    Where there are more than `most`, replayed domains share tasks, with other partners from step to step.
    """
    count = min(len(names), {"sum": 1, "agem": 2, "pcgrad": most}[combiner])
    if count == 1:
        return [names]
    turn = step % (len(names) - 1) + 1
    replayed = names[turn:] + names[1:turn] if count < len(names) else names[1:]
    return [names[:1], *(part.tolist() for part in np.array_split(np.array(replayed), count - 1))]


def conflict(gram: Matrix) -> dict[str, float]:
    """How the current gradient, which is first, stands to the replayed ones. A zero one opposes nothing."""
    lengths = np.sqrt(gram.diagonal())
    with np.errstate(all="ignore"):
        cosines = np.nan_to_num(gram[0, 1:] / (lengths[0] * lengths[1:]))
        norm_ratio = np.sqrt(gram[1:, 1:].sum()) / lengths[0]
    return {
        "cosine": float(cosines.mean()),
        "share": float((gram < 0).any()),
        "norm_ratio": float(norm_ratio),
    }
