"""Evaluation text, as windows of at most `seq_len` targets that are each scored without earlier context."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from cpt.data.holdout import content_keys
from cpt.data.rows import PADDING, Rows
from cpt.data.spans import Spans, cut_spans, make_spans, span_lengths
from cpt.data.store import TokenStore
from cpt.data.tokenizing import Tokenizer

FEWEST_DOCUMENTS = 10
MOST_UNITS = 256


@dataclass
class EvalSet:
    """One column of R. It holds its own tokens, so a run can keep it after the files are gone.

    The windows stand in the order of their hashes, so any leading part is a fair sample.
    """

    tokens: NDArray[Any]  # for each window, its first input and then its targets
    lengths: NDArray[np.int64]  # in targets; this and the next two are by window
    documents: NDArray[np.int64]
    groups: NDArray[np.uint16]
    group_names: NDArray[np.str_]
    group_bytes: NDArray[np.float64]  # of UTF-8

    @staticmethod
    def of_spans(store: TokenStore, spans: Spans, seq_len: int, tokenizer: Tokenizer) -> "EvalSet":
        windows = cut_spans(spans, seq_len)
        windows = windows[np.argsort(content_keys(store, windows), kind="stable")]
        documents, lengths = windows["document"], span_lengths(windows)
        firsts = store.starts(documents) + windows["start"]
        inputs = np.where(windows["start"] == 0, store.start_token, store.tokens[firsts - 1])
        targets = [
            store.tokens[first : first + length] for first, length in zip(firsts, lengths, strict=True)
        ]
        tokens = np.insert(np.concatenate(targets), np.cumsum(lengths) - lengths, inputs)
        utf8_bytes = _utf8_bytes(store, spans, tokenizer)
        group_bytes = np.bincount(store.groups[spans["document"]], utf8_bytes, len(store.group_names))
        names = np.array(store.group_names)
        return EvalSet(tokens, lengths, documents, store.groups[documents], names, group_bytes.astype(float))

    @staticmethod
    def whole(store: TokenStore, seq_len: int, tokenizer: Tokenizer) -> "EvalSet":
        spans = np.concatenate([make_spans(block.documents, 0, block.lengths) for block in store.blocks()])
        return EvalSet.of_spans(store, spans, seq_len, tokenizer)

    @property
    def target_count(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join([self.tokens.data, self.lengths.data, self.groups.data]))

    def windows_holding(self, targets: int) -> int:
        """How many leading windows it takes to have this many targets, or all of them."""
        return min(len(self.lengths), int(np.searchsorted(self._ends, targets)) + 1)

    def units(self) -> NDArray[np.int64]:
        """What each window is resampled with: its document, if there are enough of those."""
        documents = np.unique(self.documents, return_inverse=True)[1]
        return (
            documents if documents.max() + 1 >= FEWEST_DOCUMENTS else np.arange(len(documents))
        ) % MOST_UNITS

    def batches(self, tokens: int, windows: int) -> list[NDArray[np.int64]]:
        """The leading windows' numbers in batches. Like lengths go together, so little is padding."""
        order, batches = np.argsort(-self.lengths[:windows], kind="stable"), []
        while len(order):
            count = max(1, tokens // int(self.lengths[order[0]]))
            batches.append(order[:count])
            order = order[count:]
        return batches

    def rows(self, numbers: NDArray[np.int64]) -> Rows:
        """A window to a row."""
        lengths = self.lengths[numbers, None]
        columns = np.arange(lengths.max())
        places = (self._ends[numbers] + numbers)[:, None] - lengths + np.minimum(columns, lengths - 1)
        targets = np.where(columns < lengths, self.tokens[places + 1].astype(np.int64), PADDING)
        return Rows.from_arrays(self.tokens[places], targets, np.broadcast_to(columns, places.shape))

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths)


def _utf8_bytes(store: TokenStore, spans: Spans, tokenizer: Tokenizer) -> NDArray[np.int64]:
    documents = spans["document"]
    starts, ends, sizes = store.starts(documents), store.ends[documents], store.bytes[documents]
    for index in np.flatnonzero(span_lengths(spans) < ends - starts):
        first, last = starts[index] + spans["start"][index], starts[index] + spans["stop"][index]
        passage = store.tokens[first : min(last, ends[index] - 1)]  # EOS has no bytes
        sizes[index] = len(tokenizer.decode(passage.tolist()).encode())
    return sizes
