"""Metrics of a square R, where `R[i][j]` is the score on domain j after training on domain i.

A, BWT, REM, BWT+ and FWT follow Díaz-Rodríguez et al. (2018). The final accuracy and final BWT follow
Lopez-Paz and Ranzato (2017).
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def square(R: ArrayLike) -> NDArray[np.float64]:
    matrix = np.asarray(R, dtype=np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(
            f"R needs a row and a column for each domain, and no base row; its shape is {matrix.shape}."
        )
    return matrix


def mean_or_none(values: NDArray[np.float64]) -> float | None:
    return float(values.mean()) if values.size else None


def average_accuracy(R: ArrayLike) -> float:
    """A: the mean score on the domains trained so far, over all stages. It suits a loss as well."""
    matrix = square(R)
    return float(matrix[np.tril_indices_from(matrix)].mean())


def final_accuracy(R: ArrayLike) -> float:
    return float(square(R)[-1].mean())


def bwt(R: ArrayLike, higher_is_better: bool = True) -> float | None:
    """Backward transfer: the mean change of a domain's score since its training. Negative is forgetting."""
    changes = _changes_since_trained(R, higher_is_better)
    return mean_or_none(changes[np.tril_indices_from(changes, -1)])


def final_bwt(R: ArrayLike, higher_is_better: bool = True) -> float | None:
    """Backward transfer of the last model alone."""
    return mean_or_none(_changes_since_trained(R, higher_is_better)[-1, :-1])


def rem(R: ArrayLike) -> float | None:
    """Remembering: 1 less the negative part of an accuracy's backward transfer."""
    transfer = bwt(R)
    return None if transfer is None else 1 + min(transfer, 0.0)


def bwt_plus(R: ArrayLike) -> float | None:
    """The positive part of an accuracy's backward transfer."""
    transfer = bwt(R)
    return None if transfer is None else max(transfer, 0.0)


def fwt(R: ArrayLike) -> float | None:
    """Forward transfer: the mean score on domains not yet trained."""
    matrix = square(R)
    return mean_or_none(matrix[np.triu_indices_from(matrix, 1)])


def accuracy_forgetting(R: ArrayLike) -> float | None:
    """Chaudhry et al. (2018): how far the last score is below the best earlier one since its training."""
    return mean_or_none(falls_from_best(square(R)))


def falls_from_best(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.array([matrix[j:-1, j].max() - matrix[-1, j] for j in range(len(matrix) - 1)])


def _changes_since_trained(R: ArrayLike, higher_is_better: bool) -> NDArray[np.float64]:
    matrix = square(R)
    return matrix - matrix.diagonal() if higher_is_better else matrix.diagonal() - matrix
