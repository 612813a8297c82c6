"""The documents that a study of influence is about: the last domain's, and those that it is scored on."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cpt.data.module import Domains
from cpt.data.packing import PackedText
from cpt.data.plan import Stage
from cpt.data.spans import Spans, make_spans
from cpt.data.windows import EvalSet
from cpt.errors import require
from cpt.keyed import make_key, shuffled
from cpt.lm.tokenizer import TextTokenizer
from cpt.studies.subsets import mask_of

FEWEST_DOCUMENTS = 10
MOST_DOCUMENTS, MOST_TOKENS, MOST_PAIRS = 20_000, 50_000_000, 20_000_000
EXCERPT_TOKENS = 120


class Subjects:
    def __init__(self, data: Domains, tokenizer: TextTokenizer, sample: int | None) -> None:
        self.data, self.tokenizer, self.domain = data, tokenizer, data.domains[-1]
        name = self.domain.name
        text, self.evaluation = data.corpus.training[name], data.corpus.eval_sets[name]
        self.store, self.eval_documents = text.store, np.unique(self.evaluation.documents)
        self.all_documents = np.setdiff1d(np.arange(len(self.store)), text.gaps["document"])
        count = len(self.all_documents)
        require(
            count >= FEWEST_DOCUMENTS,
            f"Influence needs {FEWEST_DOCUMENTS} whole training documents, and {name!r} has {count}. "
            "To cut a text file into documents, set its `unit`.",
        )
        # Places among the training documents.
        self.places = np.sort(
            shuffled(make_key(data.seed, "sample"), np.arange(min(sample or count, count)), count)
        )
        self.documents = self.all_documents[self.places]
        spans = self._spans(self.documents)
        sizes = len(spans), int(spans["stop"].sum()), len(spans) * len(self.eval_documents)
        require(
            sizes[0] <= MOST_DOCUMENTS and sizes[1] <= MOST_TOKENS and sizes[2] <= MOST_PAIRS,
            f"Every trial trains on and scores the documents of {name!r}: {sizes[0]:,}, with "
            f"{sizes[1]:,} tokens and {sizes[2]:,} pairs with evaluation documents. The limits are "
            f"{MOST_DOCUMENTS:,}, {MOST_TOKENS:,} and {MOST_PAIRS:,}.\n"
            "Study a part of them, with `--sample`.",
        )
        self.training = EvalSet.of_spans(self.store, spans, data.row_length, tokenizer)

    def mask(self, trial: int) -> NDArray[np.bool_]:
        return mask_of(self.data.seed, trial, len(self.documents))

    def stage(self, trial: int | None) -> Stage:
        """The last domain with only the trial's documents, each of which is trained on at least once."""
        data, kept = self.data, self.documents if trial is None else self.documents[self.mask(trial)]
        left_out = np.setdiff1d(np.arange(len(self.store)), kept)
        text = PackedText(self.store, self._spans(left_out), data.row_length)
        text.part_ends = [len(text)]
        domain, needs = replace(self.domain, mix=None), replace(data.needs, probe=0)
        seed = data.seed if trial is None else make_key(data.seed, "trial", trial)
        options = len(data.domains) - 1, text, data.batch_size, needs, seed
        stage = Stage(domain, *options)
        if stage.own_rows < len(text):
            return Stage(replace(domain, steps=None, tokens=None, epochs=1), *options)
        return stage

    def describe(self, text: EvalSet, document: int) -> dict[str, str]:
        """A document's group, and the opening of what is scored of it."""
        (windows,) = np.nonzero(text.documents == document)
        rows = text.rows(windows[:64])
        first = int((rows.inputs[:, 0] == self.tokenizer.start).byte().argmax())
        tokens = [token for token in rows.targets[first, :EXCERPT_TOKENS].tolist() if token >= 0]
        whole = len(windows) == 1 and tokens[-1] == self.tokenizer.eos
        excerpt = self.tokenizer.decode([token for token in tokens if token != self.tokenizer.eos])
        return {"group": str(text.group_names[text.groups[windows[0]]]), "text": excerpt + " …" * (not whole)}

    def _spans(self, documents: NDArray[np.int64]) -> Spans:
        return make_spans(documents, 0, self.store.ends[documents] - self.store.starts(documents))
