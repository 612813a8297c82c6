"""How well a model knows a secret (Carlini et al., 2019)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def exposure(losses: ArrayLike, reference_losses: ArrayLike) -> NDArray[np.float64]:
    """In bits, from each secret's rank among itself and random others. An unknown one has about 1.4."""
    references = np.sort(reference_losses)
    ranks = 1 + np.searchsorted(references, losses, "right")
    return np.log2((len(references) + 1) / ranks)
