"""The order in which a domain's rows are trained on, as a function of a place in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpt.keyed import shuffled

Numbers = NDArray[np.int64]


class _Part(NamedTuple):
    first: int
    size: int
    probe: int
    share: float  # of the places that the parts before it leave


class RowOrder:
    """The sources of a mix take turns by their weights. Each goes through its own rows, pass after pass."""

    def __init__(
        self, part_ends: Sequence[int], weights: Sequence[float], probe_rows: int, key: int, probe_key: int
    ) -> None:
        self.key, self.probe_key, self.parts = key, probe_key, []
        for number, (first, end) in enumerate(zip([0, *part_ends], part_ends, strict=False)):
            probe = min(round(probe_rows * weights[number] / sum(weights)), (end - first) // 10)
            self.parts.append(_Part(first, end - first, probe, weights[number] / sum(weights[number:])))

    def probe(self) -> Numbers:
        """The rows that are never trained on."""
        return np.concatenate([self._probe_first(part, np.arange(part.probe)) for part in self.parts])

    def at(self, places: Numbers) -> Numbers:
        numbers, left = np.empty_like(places), np.arange(len(places))
        for number, part in enumerate(self.parts):
            turns = np.floor(places * part.share).astype(np.int64)  # that this part has had
            own = np.floor((places + 1) * part.share) > turns
            rows = shuffled(self.key ^ number, turns[own], part.size - part.probe)
            numbers[left[own]] = (
                self._probe_first(part, rows + part.probe) if part.probe else part.first + rows
            )
            places, left = (places - turns)[~own], left[~own]
        return numbers

    def _probe_first(self, part: _Part, places: Numbers) -> Numbers:
        return part.first + shuffled(self.probe_key, places, part.size)
