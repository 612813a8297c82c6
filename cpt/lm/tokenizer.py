"""A Hugging Face tokenizer, set to treat everything in a document as plain text."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers
import xxhash
from jinja2 import TemplateError

from cpt.errors import require

SAMPLE = "A sample, with  spaces,\n1234 and é."


class TextTokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        name = pretrained.name_or_path
        self._backend = None
        if pretrained.is_fast:
            # A copy, so that the exported tokenizer keeps its own settings.
            self._backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = True

        (sample,) = self.encode([SAMPLE])
        # For a folder without a tokenizer's files, transformers makes an empty one.
        require(
            len(pretrained) > len(pretrained.added_tokens_decoder) + 1 and bool(sample),
            f"`model.name`: {name} has no tokenizer. Save one there with `tokenizer.save_pretrained`.",
        )
        require(pretrained.eos_token_id is not None, f"`model.name`: {name}'s tokenizer has no EOS token.")
        self.eos: int = pretrained.eos_token_id
        self.start: int = self.eos if pretrained.bos_token_id is None else pretrained.bos_token_id
        vocabulary = pretrained.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        rules = self._backend.to_str() if self._backend else json.dumps(vocabulary, sort_keys=True)
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr((rules, sample, self.start, self.eos)).encode())

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        if self._backend is None:
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return self.pretrained(texts, **options)["input_ids"]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def matches(self, other: "TextTokenizer") -> bool:
        """Whether the other has the same tokens, apart from any that it has added."""
        return self.pretrained.get_vocab().items() <= other.pretrained.get_vocab().items()

    def chat_opening(self) -> list[int]:
        """What a chat template puts before the words of a user's first turn. Nothing, for a plain model."""
        if not self.pretrained.chat_template:
            return []
        try:
            text = self.pretrained.apply_chat_template([{"role": "user", "content": SAMPLE}], tokenize=False)
        except (TemplateError, TypeError, ValueError):  # a template for another kind of message
            return []
        opening, found, _ = text.partition(SAMPLE)
        return self.pretrained.encode(opening, add_special_tokens=False) if found else []

    def decode(self, tokens: Sequence[int]) -> str:
        return self.pretrained.decode(tokens, clean_up_tokenization_spaces=False)
