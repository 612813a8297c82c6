"""Chooses a domain's evaluation text by the hash of its content."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cpt.data.spans import SPAN, Spans, cut_spans, expand, first_reaching, make_spans, span_lengths
from cpt.data.store import TokenStore
from cpt.keyed import scramble

LONG_DOCUMENT = 2048  # targets
PASSAGE_RANGE = (16, 1024)  # targets
WHOLE = np.iinfo(np.int64).max  # the stop of a span that is all of a document, in any of its copies


@dataclass
class HeldOut:
    """Text kept out of training, known by its documents' content so that every copy of it is found."""

    domain_hashes: NDArray[np.uint64]  # of all the domain's documents, sorted
    hashes: NDArray[np.uint64]
    spans: Spans

    def in_domain(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        places = np.searchsorted(self.domain_hashes, hashes)
        return self.domain_hashes[np.minimum(places, len(self.domain_hashes) - 1)] == hashes

    def copies_in(self, store: TokenStore) -> Spans:
        """Every place in `store` that has this text, in file order."""
        order = np.lexsort((self.spans["start"], self.hashes))
        hashes, spans, found = self.hashes[order], self.spans[order], []
        for block in store.blocks():
            first, last = (np.searchsorted(hashes, block.hashes, side) for side in ("left", "right"))
            owners, places = expand(last - first)
            matched = spans[first[owners] + places]
            stops = np.minimum(matched["stop"], block.lengths[owners])
            found.append(make_spans(block.documents[owners], matched["start"], stops))
        copies = np.concatenate(found)
        return copies[span_lengths(copies) > 0]


@dataclass
class Division:
    held_out: HeldOut  # what this domain is the first to hold out
    evaluation: Spans  # one copy of all its held-out text
    gaps: Spans  # every copy of it, which training skips


def divide(store: TokenStore, share: float, most_tokens: int, earlier: Sequence[HeldOut]) -> Division:
    """Holds out the text with the lowest hashes, about `share` of the store and `most_tokens` at most.

    Text that an earlier domain also has stays on the side where that domain put it. Later domains play no
    part, and neither does the seed or the order of the documents.
    """
    budget = min(most_tokens, math.ceil(share * len(store.tokens)))
    inherited = np.concatenate([np.empty(0, SPAN), *(held.copies_in(store) for held in earlier)])
    lacking = budget - int(span_lengths(_one_copy(store, inherited)).sum())
    fresh = _lowest_hashes(store, budget, lacking, earlier)
    held_out = HeldOut(store.sorted_hashes, store.hashes[fresh["document"]], _open_ended(store, fresh))
    gaps = np.sort(np.concatenate([inherited, held_out.copies_in(store)]))
    return Division(held_out, _one_copy(store, gaps), gaps)


def _lowest_hashes(store: TokenStore, budget: int, tokens: int, earlier: Sequence[HeldOut]) -> Spans:
    # A document that would swamp the evaluation text or the domain, such as a book, gives passages instead.
    longest = min(max(budget // 4, LONG_DOCUMENT), len(store.tokens) // 2)
    passage = int(np.clip(budget // 8, *PASSAGE_RANGE))
    lowest = np.empty(0, SPAN)
    for block in store.blocks():
        free = np.ones(len(block.documents), bool)
        for other in earlier:
            free &= ~other.in_domain(block.hashes)
        lengths = block.lengths[free]
        documents = make_spans(block.documents[free], 0, lengths)
        candidates = cut_spans(documents, np.where(lengths > longest, passage, lengths))
        lowest = first_reaching(_one_copy(store, np.concatenate([lowest, candidates])), tokens)
    return lowest


def _one_copy(store: TokenStore, spans: Spans) -> Spans:
    """The distinct spans, in the order of their content hashes."""
    _, firsts = np.unique(content_keys(store, spans), return_index=True)
    return spans[firsts]


def content_keys(store: TokenStore, spans: Spans) -> NDArray[np.uint64]:
    return scramble(store.hashes[spans["document"]], spans["start"])


def _open_ended(store: TokenStore, spans: Spans) -> Spans:
    """A copy with other white space can have more tokens, and its end is held out too."""
    documents = spans["document"]
    at_end = spans["stop"] == store.ends[documents] - store.starts(documents)
    return make_spans(documents, spans["start"], np.where(at_end, WHOLE, spans["stop"]))
