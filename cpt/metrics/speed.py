"""How quickly a model picks up a new domain."""

from collections.abc import Sequence

import numpy as np


def lca(curves: Sequence[Sequence[float]], beta: int = 10) -> float:
    """Learning curve area (Chaudhry et al., 2019): the mean of `Z_0` to `Z_beta`.

    Args:
        curves: For each domain, its accuracy after 0, 1, 2, ... of its own steps.
        beta: The last step that counts.
    """
    if not len(curves) or min(map(len, curves)) <= beta or beta < 0:
        raise ValueError(f"LCA needs each domain's accuracy after 0 to {beta} steps.")
    return float(np.mean([curve[: beta + 1] for curve in curves]))
