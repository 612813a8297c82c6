"""What a strategy is, and the choices that several of them make."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cpt.errors import require
from cpt.replay.candidates import Candidates, Score

Numbers = NDArray[np.int64]


class Strategy:
    """Chooses a finished domain's rows for the buffer. Its attributes count as settings of the run."""

    needs: ClassVar[tuple[Score, ...]] = ()  # only these are computed
    looks: ClassVar[int] = 3  # how often the candidates are scored, unless `replay.looks` says otherwise
    steers: ClassVar[bool] = False  # whether it has `shares`, for which rows are kept out of training

    def order(self, candidates: Candidates, rng: np.random.Generator) -> Numbers:
        """The numbers of the rows worth keeping, best first. The buffer keeps a leading part of them."""
        raise NotImplementedError

    def shares(self, accuracies: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        """Each finished domain's share of the buffer and of the replay.

        `accuracies` has a list for each, in order: its accuracy on unseen rows after its own stage and
        after each later one.
        """
        raise NotImplementedError


def between(values: NDArray[Any], lowest: float, highest: float, rng: np.random.Generator) -> Numbers:
    """The rows left when these shares are dropped from the two ends, shuffled. Chance breaks ties."""
    ranked = np.lexsort((rng.random(len(values)), values))
    first, last = (int(share * len(values) + 1e-9) for share in (lowest, highest))
    return rng.permutation(ranked[first : len(values) - last])


def check_dropped(**shares: float) -> None:
    require(
        min(shares.values()) >= 0 and sum(shares.values()) < 1,
        f"`replay.options`: {' and '.join(shares)} must be at least 0, and add up to less than 1.",
    )


def check_kept(keep: float) -> None:
    require(0 < keep <= 1, f"`replay.options.keep` must be above 0 and at most 1, not {keep}.")
