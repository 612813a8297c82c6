"""Stretches of stored documents."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Targets `start` to `stop` of one document, counted from its first.
SPAN = np.dtype([("document", np.int64), ("start", np.int64), ("stop", np.int64)])
Spans = NDArray[np.void]


def make_spans(documents: Any, starts: Any, stops: Any) -> Spans:
    spans = np.empty(len(documents), SPAN)
    spans["document"], spans["start"], spans["stop"] = documents, starts, stops
    return spans


def span_lengths(spans: Spans) -> NDArray[np.int64]:
    return spans["stop"] - spans["start"]


def expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For counts (2, 0, 1): the owners (0, 0, 2), and each one's place within its owner, (0, 1, 0)."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def cut_spans(spans: Spans, size: int | NDArray[np.int64]) -> Spans:
    """Each span as consecutive spans of at most `size` targets."""
    sizes = np.broadcast_to(size, len(spans))
    owners, places = expand(-(-span_lengths(spans) // sizes))
    starts = spans["start"][owners] + places * sizes[owners]
    stops = np.minimum(starts + sizes[owners], spans["stop"][owners])
    return make_spans(spans["document"][owners], starts, stops)


def first_reaching(spans: Spans, tokens: int) -> Spans:
    """The fewest leading spans that hold `tokens` targets, or all of them."""
    lengths = span_lengths(spans)
    return spans[np.cumsum(lengths) - lengths < tokens]
