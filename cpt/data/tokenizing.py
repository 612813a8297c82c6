"""Turns documents into tokens, on all cores and in bounded memory."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import xxhash

from cpt.data.documents import Document

# A tokenizer needs about a hundred times a text's size, and gives one text to one core.
PIECE_CHARS = 2**16
BATCH_CHARS = 2**19 * min(os.cpu_count() or 1, 32)
BATCH_PIECES = 2**14
# Tokenizers start a new token at a space between words, so a cut there changes no token.
LAST_CUTS = [re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S\n(?=\S)")]


class Tokenizer(Protocol):
    """What the data needs of a model's tokenizer."""

    start: int
    eos: int
    size: int
    fingerprint: str

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Ending(NamedTuple):
    """What is known of a document once its last piece is read."""

    content_hash: int
    utf8_bytes: int
    group: str


class Piece(NamedTuple):
    text: str
    ending: Ending | None


def tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[tuple[list[Piece], Sequence[Sequence[int]]]]:
    """Batches of pieces with their tokens. Files are read and tokens stored while the next batch runs."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        running: list[tuple[list[Piece], Future[Sequence[Sequence[int]]]]] = []
        for batch in _batches(piece for document in documents for piece in _pieces(document)):
            running.append((batch, pool.submit(tokenizer.encode, [piece.text for piece in batch])))
            if len(running) > 1:
                pieces, tokens = running.pop(0)
                yield pieces, tokens.result()
        for pieces, tokens in running:
            yield pieces, tokens.result()


def _pieces(document: Document) -> Iterator[Piece]:
    digest, utf8_bytes, previous = xxhash.xxh3_64(), 0, None
    for text in _cut(document.chunks):
        if previous is not None:
            yield Piece(previous, None)
        # Copies that differ only in white space count as duplicates.
        digest.update("".join(text.split()).encode())
        utf8_bytes += len(text.encode())
        previous = text
    yield Piece(previous or "", Ending(digest.intdigest(), utf8_bytes, document.group))


def _cut(chunks: Iterable[str]) -> Iterator[str]:
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_CHARS:
            cuts = (pattern.match(text, start, start + PIECE_CHARS) for pattern in LAST_CUTS)
            end = next((cut.end() for cut in cuts if cut), start + PIECE_CHARS)
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, length = [], 0
    for piece in pieces:
        batch.append(piece)
        length += len(piece.text)
        if length >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch
