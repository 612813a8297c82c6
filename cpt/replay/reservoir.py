"""A uniform sample of a stream of row numbers, in bounded memory."""

import heapq
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from cpt.keyed import scramble


class Reservoir:
    """Gives each row a random priority by its number, and keeps the lowest.

    So the sample depends neither on the order of arrival nor on how often a row comes by.
    """

    def __init__(self, size: int, key: int) -> None:
        self.size, self.key = size, key
        self._kept: set[int] = set()
        self._heap: list[tuple[int, int]] = []  # negated priorities with their rows, so the worst is on top

    def offer(self, numbers: Iterable[int]) -> None:
        offered = np.fromiter(numbers, np.int64)
        for number, priority in zip(offered.tolist(), scramble(self.key, offered).tolist(), strict=True):
            if number not in self._kept:
                self._kept.add(number)
                heapq.heappush(self._heap, (-priority, number))
                if len(self._heap) > self.size:
                    self._kept.remove(heapq.heappop(self._heap)[1])

    def numbers(self) -> NDArray[np.int64]:
        """The sample, in an order whose every leading part is a uniform sample too."""
        return np.array([number for _, number in sorted(self._heap, reverse=True)], np.int64)
