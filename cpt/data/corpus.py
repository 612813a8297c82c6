"""All the text of a run: each domain's training rows, and every column of R."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cpt.data.datasets import open_documents
from cpt.data.documents import Documents, skipped_note
from cpt.data.files import MissingFiles
from cpt.data.holdout import HeldOut, divide
from cpt.data.kept import KeptText
from cpt.data.packing import PackedText
from cpt.data.plan import PROBE_RANGE
from cpt.data.sources import Domain, Source
from cpt.data.spans import SPAN
from cpt.data.store import Reading, TokenStore
from cpt.data.tokenizing import Tokenizer
from cpt.data.windows import EvalSet
from cpt.errors import require


@dataclass
class Corpus:
    training: dict[str, PackedText] = field(default_factory=dict)  # without domains whose files are gone
    held_out: dict[str, HeldOut] = field(default_factory=dict)
    eval_sets: dict[str, EvalSet] = field(default_factory=dict)  # the domains in order, then the watch sets
    base: PackedText | None = None  # `replay.base_data`
    notes: list[str] = field(default_factory=list)  # what the user should know about their files

    def keep(self, kept: KeptText) -> None:
        for name, text in self.eval_sets.items():
            if not kept.has(EvalSet, name):
                kept.save(name, text)
        for name, held_out in self.held_out.items():
            if not kept.has(HeldOut, name):
                kept.save(name, held_out)


class CorpusFiles:
    """A run's sources with their files found, so that a wrong path shows before any slow work.

    None stands for files that are gone, where the run has kept what it needs of them.
    """

    def __init__(
        self, domains: Sequence[Domain], watch: Sequence[Source], base: Source | None, kept: KeptText | None
    ) -> None:
        def find(name: str, sources: list[Source], spared: bool) -> list[Documents] | None:
            try:
                return list(map(open_documents, sources))
            except MissingFiles:
                if spared and kept is not None and kept.has(EvalSet, name):
                    return None
                raise

        self.kept = kept
        finished = () if kept is None else kept.finished
        self.settings = {domain.name: domain for domain in domains}
        self.domains = {each.name: find(each.name, each.parts, each.name in finished) for each in domains}
        given = filter(None, (domain.evaluation for domain in domains))
        self.given = {source.name: find(source.name, [source], True) for source in [*given, *watch]}
        try:
            self.base = None if base is None else [open_documents(base)]
        except MissingFiles:
            if not finished:  # else the checkpoint has all the rows that the run will use
                raise
            self.base = None


def build_corpus(
    files: CorpusFiles,
    open_store: Callable[[list[Reading]], TokenStore],
    tokenizer: Tokenizer,
    seq_len: int,
    batch_size: int,
    eval_share: float,
    eval_tokens: int,
    base_rows: int,
) -> Corpus:
    corpus = Corpus()

    def stored(parts: list[Documents], needs: Sequence[int | None] = (None,)) -> TokenStore:
        store = open_store(
            [Reading(part, need if part.streamed else None) for part, need in zip(parts, needs, strict=True)]
        )
        if note := skipped_note(
            " and ".join(part.source.path for part in parts), store.empty_records, store.skipped_files
        ):
            corpus.notes.append(note)
        return store

    for name, documents in files.domains.items():
        if documents is None:
            assert files.kept is not None
            corpus.held_out[name] = files.kept.load(HeldOut, name)
            continue
        domain = files.settings[name]
        path, store = domain.path, stored(documents, _tokens_needed(domain, seq_len, batch_size, eval_share))
        most_tokens = 0 if name in files.given else eval_tokens
        division = divide(store, eval_share, most_tokens, list(corpus.held_out.values()))
        corpus.held_out[name] = division.held_out
        corpus.training[name] = PackedText(store, division.gaps, seq_len)
        for part, rows in zip(documents, np.diff([0, *corpus.training[name].part_ends]), strict=True):
            require(
                rows > 0,
                f"Domain {name!r}: {part.source.path} has too little distinct text to both train on and hold "
                "out. Add text, or give `eval_path`.",
            )
        if name not in files.given:
            require(
                len(division.evaluation) > 0,
                f"Domain {name!r}: earlier domains train on all of {path}, so none of it can be held out. "
                "Give `eval_path`.",
            )
            corpus.eval_sets[name] = EvalSet.of_spans(store, division.evaluation, seq_len, tokenizer)

    if files.base is not None:
        corpus.base = PackedText(stored(files.base, [base_rows * seq_len]), np.empty(0, SPAN), seq_len)

    def note_shared_with_base(name: str, hashes: NDArray[np.uint64]) -> None:
        if corpus.base is not None and (shared := int(np.isin(hashes, corpus.base.store.hashes).sum())):
            corpus.notes.append(
                f"`replay.base_data` has {shared:,} of the documents that {name!r} is scored on, so its "
                "scores aren't those of unseen text."
            )

    for name, held_out in corpus.held_out.items():
        note_shared_with_base(name, np.unique(held_out.hashes))
    for name, documents in files.given.items():
        if documents is None:
            continue
        store = stored(documents)
        note_shared_with_base(name, store.hashes)
        corpus.eval_sets[name] = EvalSet.whole(store, seq_len, tokenizer)
        for other, held_out in corpus.held_out.items():
            if shared := int(held_out.in_domain(store.hashes).sum()):
                corpus.notes.append(
                    f"{documents[0].source.path}: {shared:,} of its {len(store):,} documents are also in "
                    f"domain {other!r}, so the scores of {name!r} aren't those of unseen text."
                )

    names = list(files.domains | files.given)
    for name in names:
        if name not in corpus.eval_sets and files.kept is not None:
            corpus.eval_sets[name] = files.kept.load(EvalSet, name)
    corpus.eval_sets = {name: corpus.eval_sets[name] for name in names}
    return corpus


def _tokens_needed(domain: Domain, seq_len: int, batch_size: int, eval_share: float) -> list[int | None]:
    """Of each source, with enough over to hold text out. None is all of them."""
    tokens = domain.tokens or (domain.steps or 0) * batch_size * seq_len
    with_spare = (tokens + PROBE_RANGE[1] * seq_len) / (1 - eval_share)
    return [
        math.ceil(with_spare * weight / sum(domain.weights)) if tokens else None for weight in domain.weights
    ]
