"""The token cache: each source is tokenized once, into memory-mapped files keyed by content."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from cpt.bars import progress_bar
from cpt.data.documents import Documents
from cpt.data.files import file_digest
from cpt.data.sources import READING
from cpt.data.tokenizing import Tokenizer, tokenize
from cpt.disk import replacing
from cpt.errors import UserError

LAYOUT = 1  # part of the key: raise it when the same files would be stored differently
MAX_GROUPS = 4096  # later groups count as unlabelled, so that a field of unique ids can't fill memory
BLOCK_DOCUMENTS = 2**18
COLUMNS = {"ends": np.int64, "hashes": np.uint64, "bytes": np.int64, "groups": np.uint16}


class Block(NamedTuple):
    """Consecutive documents: their numbers, content hashes and lengths in targets."""

    documents: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int64]


class TokenStore:
    """Every document's targets (its tokens, then EOS), end to end in file order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_text())
        self.digest: str = about["digest"]
        self.start_token: int = about["start_token"]
        self.group_names: list[str] = about["group_names"]
        self.part_ends: list[int] = about["part_ends"]  # of each source of a mix, in tokens
        self.empty_records: int = about["empty_records"]
        self.skipped_files: int = about["skipped_files"]
        self.tokens = self._map("tokens", about["token_type"])
        self.ends, self.hashes, self.bytes, self.groups = (self._map(*column) for column in COLUMNS.items())
        self.sorted_hashes = self._map("sorted_hashes", np.uint64)

    def __len__(self) -> int:
        return len(self.ends)

    def _map(self, name: str, dtype: Any) -> NDArray[Any]:
        return np.asarray(np.memmap(self.folder / name, dtype=dtype, mode="r"))

    def starts(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(documents > 0, self.ends[documents - 1], 0)

    def blocks(self) -> Iterator[Block]:
        for first in range(0, len(self), BLOCK_DOCUMENTS):
            documents = np.arange(first, min(first + BLOCK_DOCUMENTS, len(self)))
            yield Block(documents, self.hashes[documents], self.ends[documents] - self.starts(documents))


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpt"


class Reading(NamedTuple):
    documents: Documents
    most_tokens: int | None = None  # it stops after the document that reaches them


def open_store(parts: Sequence[Reading], tokenizer: Tokenizer, cache: Path, show: bool) -> TokenStore:
    """The store of these sources' documents, one source after another. It is built if the cache lacks it."""
    folder = cache / _cache_key(parts, tokenizer)
    if not folder.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True, mode=0o700)  # tokens are the user's text
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    with replacing(folder) as unfinished:
                        unfinished.mkdir()
                        _write(unfinished, parts, tokenizer, show)
        except OSError as error:
            raise UserError(f"Can't write to `data.cache_dir`, {cache}: {error.strerror}.") from error
    return TokenStore(folder)


def _cache_key(parts: Sequence[Reading], tokenizer: Tokenizer) -> str:
    key = xxhash.xxh3_128(repr((LAYOUT, tokenizer.fingerprint)).encode())
    for documents, most_tokens in parts:
        settings = [getattr(documents.source, name) for name in (*READING, "max_documents")]
        for item in (
            settings,
            most_tokens,
            len(parts) > 1 and documents.source.name,
            *documents.content_key(),
        ):
            key.update(repr(item).encode())
    return key.hexdigest()


def _write(folder: Path, parts: Sequence[Reading], tokenizer: Tokenizer, show: bool) -> None:
    token_type = "uint16" if tokenizer.size <= 2**16 else "uint32"
    group_numbers, written, part_ends = {"": 0}, 0, []

    def append(name: str, values: list[int], dtype: Any) -> None:
        with (folder / name).open("ab") as stream:
            stream.write(np.array(values, dtype=dtype).data)

    for documents, most_tokens in parts:
        name, stop = documents.source.name, written + (most_tokens or math.inf)
        with progress_bar(f"tokenizing {name}", most_tokens, "tok", show) as bar:
            for pieces, encoded in tokenize(documents, tokenizer):
                tokens: list[int] = []
                columns: dict[str, list[int]] = {column: [] for column in COLUMNS}
                for (_, ending), piece_tokens in zip(pieces, encoded, strict=True):
                    tokens += piece_tokens
                    if ending is None:
                        continue
                    tokens.append(tokenizer.eos)
                    group = ending.group if len(parts) == 1 else f"{name}/{ending.group}".removesuffix("/")
                    if len(group_numbers) < MAX_GROUPS:
                        group_numbers.setdefault(group, len(group_numbers))
                    columns["ends"].append(written + len(tokens))
                    columns["hashes"].append(ending.content_hash)
                    columns["bytes"].append(ending.utf8_bytes)
                    columns["groups"].append(group_numbers.get(group, 0))
                    if columns["ends"][-1] >= stop:
                        break
                append("tokens", tokens, token_type)
                for column, dtype in COLUMNS.items():
                    append(column, columns[column], dtype)
                written += len(tokens)
                bar.update(len(tokens))
                if max(columns["ends"], default=0) >= stop:
                    break
        part_ends.append(written)

    sorted_hashes = np.memmap(shutil.copy(folder / "hashes", folder / "sorted_hashes"), dtype=np.uint64)
    sorted_hashes.sort()
    about = {
        "digest": b"".join(file_digest(folder / name)[:8] for name in ("tokens", "ends", "groups")).hex(),
        "token_type": token_type,
        "start_token": tokenizer.start,
        "group_names": list(group_numbers),
        "part_ends": part_ends,
        # How many were skipped before a stop depends on how far the reading had run ahead.
        "empty_records": sum(part.documents.empty_records for part in parts if part.most_tokens is None),
        "skipped_files": sum(part.documents.skipped_files for part in parts),
    }
    (folder / "about.json").write_text(json.dumps(about))
