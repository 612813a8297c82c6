"""A domain's training text, packed into rows."""

import numpy as np
from numpy.typing import NDArray

from cpt.data.rows import PADDING, Rows
from cpt.data.spans import Spans, span_lengths
from cpt.data.store import TokenStore


class PackedText:
    """The store without its held-out gaps, cut every `seq_len` targets. Only the last row has padding."""

    def __init__(self, store: TokenStore, gaps: Spans, seq_len: int) -> None:
        self.store, self.gaps, self.seq_len = store, gaps, seq_len
        # Text offsets count training targets only; adding the gaps before one gives its place in the store.
        self._skipped = np.concatenate([[0], np.cumsum(span_lengths(gaps))])
        self._gap_offsets = store.starts(gaps["document"]) + gaps["start"] - self._skipped[:-1]
        self.tokens = len(store.tokens) - int(self._skipped[-1])
        gaps_before = np.searchsorted(self._gap_offsets + self._skipped[:-1], store.part_ends)
        self.part_ends: list[int] = (
            -((self._skipped[gaps_before] - store.part_ends) // seq_len)
        ).tolist()  # in rows
        documents, owners = np.unique(gaps["document"], return_inverse=True)
        held_out = np.bincount(owners, span_lengths(gaps), len(documents))
        self.documents = len(store) - int((held_out == store.ends[documents] - store.starts(documents)).sum())

    def __len__(self) -> int:
        return -(-self.tokens // self.seq_len)

    def rows(self, numbers: NDArray[np.int64]) -> Rows:
        columns = np.arange(self.seq_len)
        places, padding = self._places(numbers)
        opens_document = places == self.store.starts(np.searchsorted(self.store.ends, places, "right"))
        after_gap = np.diff(places, prepend=-1) > 1
        restarts = (opens_document | after_gap) & ~padding
        positions = columns - np.maximum.accumulate(np.where(restarts, columns, 0), axis=1)
        inputs = np.where(opens_document, self.store.start_token, self.store.tokens[places - 1])
        targets = np.where(padding, PADDING, self.store.tokens[places].astype(np.int64))
        return Rows.from_arrays(inputs, targets, positions)

    def groups(self, numbers: NDArray[np.int64]) -> list[str]:
        """The group that most of each row's tokens have."""
        documents = np.searchsorted(self.store.ends, self._places(numbers)[0], "right")
        return [self.store.group_names[np.bincount(row).argmax()] for row in self.store.groups[documents]]

    def _places(self, numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Where the rows' targets stand in the store, and which of them are padding."""
        wanted = numbers[:, None] * self.seq_len + np.arange(self.seq_len)
        offsets = np.minimum(wanted, self.tokens - 1)
        return offsets + self._skipped[np.searchsorted(self._gap_offsets, offsets, "right")], wanted > offsets
