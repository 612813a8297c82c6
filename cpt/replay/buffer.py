"""The rows kept from finished domains. They are copies, so the buffer outlives the corpus."""

import numpy as np
import torch
from numpy.typing import NDArray

from cpt.data.rows import Rows
from cpt.keyed import shuffled


def equal_quotas(capacity: int, available: list[int]) -> list[int]:
    """Equal shares of the capacity, with what a small domain can't use going to the others."""
    quotas, left = [0] * len(available), capacity
    for served, index in enumerate(np.argsort(available, kind="stable")):
        quotas[index] = min(available[index], left // (len(available) - served))
        left -= quotas[index]
    return quotas


class Buffer:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.domains: dict[str, Rows] = {}  # each in the order of keeping: the last rows go first

    def __len__(self) -> int:
        return sum(map(len, self.domains.values()))

    def room(self) -> int:
        """The most rows that the next domain can keep."""
        return equal_quotas(self.capacity, [*map(len, self.domains.values()), self.capacity])[-1]

    def add(self, name: str, rows: Rows) -> None:
        offered = {**self.domains, name: rows}
        quotas = equal_quotas(self.capacity, [*map(len, offered.values())])
        self.domains = {
            domain: kept[:quota].map(torch.clone)
            for (domain, kept), quota in zip(offered.items(), quotas, strict=True)
        }

    def draw(self, key: int, places: NDArray[np.int64]) -> dict[str, Rows]:
        """The rows at `places` of an endless shuffle, so that each is replayed once before any is twice."""
        drawn, first = {}, 0
        numbers = shuffled(key, places, len(self))
        for name, rows in self.domains.items():
            own = numbers[(first <= numbers) & (numbers < first + len(rows))] - first
            if len(own):
                drawn[name] = rows[torch.from_numpy(own)]
            first += len(rows)
        return drawn
