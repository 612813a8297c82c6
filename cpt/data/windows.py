"""Evaluation text, as windows of at most `seq_len` targets that are each scored without earlier context."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cpt.data.holdout import content_keys
from cpt.data.rows import PADDING, Rows
from cpt.data.spans import Spans, cut_spans, first_reaching, make_spans, span_lengths
from cpt.data.store import TokenStore
from cpt.data.tokenizing import Tokenizer


class Windows:
    def __init__(self, store: TokenStore, spans: Spans) -> None:
        self.store, self.spans = store, spans
        self.lengths = span_lengths(spans)
        self.tokens = int(self.lengths.sum())

    def __len__(self) -> int:
        return len(self.spans)

    def sample(self, tokens: int) -> "Windows":
        """The leading windows. They stand in the order of their hashes, so this is a fair sample."""
        return Windows(self.store, first_reaching(self.spans, tokens))

    def batches(self, tokens: int) -> Iterator[tuple[NDArray[np.int64], Rows]]:
        """Windows' numbers and rows, a window to a row. Like lengths go together, so little is padding."""
        order = np.argsort(-self.lengths, kind="stable")
        while len(order):
            count = max(1, tokens // int(self.lengths[order[0]]))
            numbers, order = order[:count], order[count:]
            yield numbers, self.rows(numbers)

    def rows(self, numbers: NDArray[np.int64]) -> Rows:
        spans, lengths = self.spans[numbers], self.lengths[numbers, None]
        columns = np.arange(lengths.max())
        within_document = spans["start"][:, None] + np.minimum(columns, lengths - 1)
        places = self.store.starts(spans["document"])[:, None] + within_document
        inputs = np.where(within_document == 0, self.store.start_token, self.store.tokens[places - 1])
        targets = np.where(columns < lengths, self.store.tokens[places].astype(np.int64), PADDING)
        return Rows.from_arrays(inputs, targets, np.broadcast_to(columns, inputs.shape))


@dataclass
class EvalSet:
    """One column of R: a domain's evaluation text, or a watch set."""

    name: str
    windows: Windows
    documents: NDArray[np.int64]
    group_bytes: NDArray[np.float64]  # UTF-8 bytes, by the store's group numbers

    @staticmethod
    def of_spans(name: str, store: TokenStore, spans: Spans, seq_len: int, tokenizer: Tokenizer) -> "EvalSet":
        documents = spans["document"]
        starts, ends = store.starts(documents), store.ends[documents]
        utf8_bytes = store.bytes[documents]
        for index in np.flatnonzero(span_lengths(spans) < ends - starts):
            first, last = starts[index] + spans["start"][index], starts[index] + spans["stop"][index]
            passage = store.tokens[first : min(last, ends[index] - 1)]  # EOS has no bytes
            utf8_bytes[index] = len(tokenizer.decode(passage.tolist()).encode())
        windows = cut_spans(spans, seq_len)
        windows = windows[np.argsort(content_keys(store, windows), kind="stable")]
        group_bytes = np.bincount(store.groups[documents], utf8_bytes, len(store.group_names))
        return EvalSet(name, Windows(store, windows), np.unique(documents), group_bytes.astype(np.float64))

    @staticmethod
    def whole(name: str, store: TokenStore, seq_len: int, tokenizer: Tokenizer) -> "EvalSet":
        spans = np.concatenate([make_spans(block.documents, 0, block.lengths) for block in store.blocks()])
        return EvalSet.of_spans(name, store, spans, seq_len, tokenizer)

    @property
    def window_groups(self) -> NDArray[np.uint16]:
        return self.windows.store.groups[self.windows.spans["document"]]
