"""All the text of a run: each domain's training rows, and every column of R."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cpt.data.documents import Documents, skipped_note
from cpt.data.files import MissingFiles
from cpt.data.holdout import HeldOut, divide
from cpt.data.kept import KeptText
from cpt.data.packing import PackedText
from cpt.data.sources import Domain, Source
from cpt.data.store import TokenStore
from cpt.data.tokenizing import Tokenizer
from cpt.data.windows import EvalSet
from cpt.errors import require


@dataclass
class Corpus:
    training: dict[str, PackedText] = field(default_factory=dict)  # without domains whose files are gone
    held_out: dict[str, HeldOut] = field(default_factory=dict)
    eval_sets: dict[str, EvalSet] = field(default_factory=dict)  # the domains in order, then the watch sets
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

    def __init__(self, domains: Sequence[Domain], watch: Sequence[Source], kept: KeptText | None) -> None:
        def find(source: Source, spared: bool) -> Documents | None:
            try:
                return Documents(source)
            except MissingFiles:
                if spared and kept is not None and kept.has(EvalSet, source.name):
                    return None
                raise

        self.kept = kept
        finished = () if kept is None else kept.finished
        self.domains = {domain.name: find(domain, domain.name in finished) for domain in domains}
        given = [replace(domain, path=domain.eval_path) for domain in domains if domain.eval_path is not None]
        self.given = {source.name: find(source, True) for source in [*given, *watch]}


def build_corpus(
    files: CorpusFiles,
    open_store: Callable[[Documents], TokenStore],
    tokenizer: Tokenizer,
    seq_len: int,
    eval_share: float,
    eval_tokens: int,
) -> Corpus:
    corpus = Corpus()

    def stored(documents: Documents) -> TokenStore:
        store = open_store(documents)
        if note := skipped_note(documents.source.path, store.empty_records, store.skipped_files):
            corpus.notes.append(note)
        return store

    for name, documents in files.domains.items():
        if documents is None:
            assert files.kept is not None
            corpus.held_out[name] = files.kept.load(HeldOut, name)
            continue
        path, store = documents.source.path, stored(documents)
        most_tokens = 0 if name in files.given else eval_tokens
        division = divide(store, eval_share, most_tokens, list(corpus.held_out.values()))
        corpus.held_out[name] = division.held_out
        corpus.training[name] = PackedText(store, division.gaps, seq_len)
        require(
            corpus.training[name].tokens > 0,
            f"Domain {name!r}: {path} has too little distinct text to both train on and hold out. "
            "Add text, or give `eval_path`.",
        )
        if name not in files.given:
            require(
                len(division.evaluation) > 0,
                f"Domain {name!r}: earlier domains train on all of {path}, so none of it can be held out. "
                "Give `eval_path`.",
            )
            corpus.eval_sets[name] = EvalSet.of_spans(store, division.evaluation, seq_len, tokenizer)

    for name, documents in files.given.items():
        if documents is None:
            continue
        store = stored(documents)
        corpus.eval_sets[name] = EvalSet.whole(store, seq_len, tokenizer)
        for domain, held_out in corpus.held_out.items():
            if shared := int(held_out.in_domain(store.hashes).sum()):
                corpus.notes.append(
                    f"{documents.source.path}: {shared:,} of its {len(store):,} documents are also in domain "
                    f"{domain!r}, so the scores of {name!r} aren't those of unseen text."
                )

    names = list(files.domains | files.given)
    for name in names:
        if name not in corpus.eval_sets and files.kept is not None:
            corpus.eval_sets[name] = files.kept.load(EvalSet, name)
    corpus.eval_sets = {name: corpus.eval_sets[name] for name in names}
    return corpus
