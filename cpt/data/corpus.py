"""All the text of a run: each domain's training rows, and every column of R."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cpt.data.documents import Documents, skipped_note
from cpt.data.holdout import HeldOut, divide
from cpt.data.packing import PackedText
from cpt.data.sources import Domain, Source
from cpt.data.store import TokenStore
from cpt.data.tokenizing import Tokenizer
from cpt.data.windows import EvalSet
from cpt.errors import require


@dataclass
class Corpus:
    training: dict[str, PackedText]
    eval_sets: dict[str, EvalSet]  # the domains in order, then the watch sets
    notes: list[str]  # what the user should know about how their files were read

    @property
    def watch(self) -> list[str]:
        return [name for name in self.eval_sets if name not in self.training]


@dataclass
class CorpusFiles:
    """A run's sources with their files found, so that a wrong path shows before any slow work."""

    domains: list[Documents]
    given: dict[str, Documents]  # evaluation text that the user chose, by the set's name

    @staticmethod
    def find(domains: Sequence[Domain], watch: Sequence[Source]) -> "CorpusFiles":
        given = [replace(domain, path=domain.eval_path) for domain in domains if domain.eval_path is not None]
        return CorpusFiles(
            [Documents(domain) for domain in domains],
            {source.name: Documents(source) for source in [*given, *watch]},
        )


def build_corpus(
    files: CorpusFiles,
    open_store: Callable[[Documents], TokenStore],
    tokenizer: Tokenizer,
    seq_len: int,
    eval_share: float,
    eval_tokens: int,
) -> Corpus:
    corpus = Corpus({}, {}, [])

    def stored(documents: Documents) -> TokenStore:
        store = open_store(documents)
        if note := skipped_note(documents.source.path, store.empty_records, store.skipped_files):
            corpus.notes.append(note)
        return store

    held_out: list[HeldOut] = []
    for documents in files.domains:
        name, path, store = documents.source.name, documents.source.path, stored(documents)
        held_out_tokens = 0 if name in files.given else eval_tokens
        division = divide(store, eval_share, held_out_tokens, held_out)
        held_out.append(division.held_out)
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
            corpus.eval_sets[name] = EvalSet.of_spans(name, store, division.evaluation, seq_len, tokenizer)

    for name, documents in files.given.items():
        store = stored(documents)
        corpus.eval_sets[name] = EvalSet.whole(name, store, seq_len, tokenizer)
        for domain, text in corpus.training.items():
            if shared := int(text.store.contains(store.hashes).sum()):
                corpus.notes.append(
                    f"{documents.source.path}: {shared:,} of its {len(store):,} documents are also in domain "
                    f"{domain!r}, so the scores of {name!r} aren't those of unseen text."
                )
    corpus.eval_sets = {name: corpus.eval_sets[name] for name in [*corpus.training, *files.given]}
    return corpus
