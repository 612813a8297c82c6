"""How closely two scores of the same rows agree."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

KINDS = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}


def correlations(first: ArrayLike, second: ArrayLike) -> dict[str, float | None]:
    """None where either score is constant or not finite."""
    pair = np.array([first, second], float)
    defined = pair.shape[1] > 1 and np.isfinite(pair).all() and np.ptp(pair, axis=1).all()
    return {name: float(kind(*pair).statistic) if defined else None for name, kind in KINDS.items()}
