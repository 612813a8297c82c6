"""A uniform sample of a stream of rows, in bounded memory."""

import heapq

import numpy as np
from numpy.typing import NDArray

from cpt.data.rows import Rows
from cpt.keyed import scramble


class Reservoir:
    """Gives each row a random priority by its number, and keeps the lowest.

    So the sample depends neither on the order of arrival nor on how often a row comes by.
    """

    def __init__(self, size: int, key: int) -> None:
        self.size, self.key = size, key
        self._rows: dict[int, Rows] = {}
        self._highest: list[int] = []  # a heap of the kept priorities, negated

    def offer(self, numbers: NDArray[np.int64], rows: Rows) -> None:
        for index, priority in enumerate(scramble(self.key, numbers).tolist()):
            if priority in self._rows:
                continue
            if len(self._rows) < self.size:
                heapq.heappush(self._highest, -priority)
            elif self._highest and priority < -self._highest[0]:
                del self._rows[-heapq.heapreplace(self._highest, -priority)]
            else:
                continue
            self._rows[priority] = rows[[index]]  # a copy: a slice would keep the whole batch alive

    def rows(self) -> Rows | None:
        """The sample, in an order whose every leading part is a uniform sample too."""
        return Rows.join([self._rows[priority] for priority in sorted(self._rows)]) if self._rows else None
