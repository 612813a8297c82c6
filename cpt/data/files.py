"""Finds a source's files, tells their kind, and opens them."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow
import xxhash

from cpt.data.sources import Format, Source
from cpt.errors import UserError, first_line, require

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd")),
}
FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}
HEAD_BYTES = 8192
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class MissingFiles(UserError):
    """A path matches nothing. A run can go on without the files of a domain that it has finished."""


@dataclass(frozen=True)
class File:
    path: Path
    format: Format
    subfolder: str

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The decompressed content. Damage found while reading it is blamed on this file."""
        decompress = DECOMPRESSORS.get(self.path.suffix.lower())
        try:
            with decompress(self.path) if decompress else self.path.open("rb") as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({first_line(error)})"
            raise UserError(f"{self.path}: can't be read: {cause}.") from error

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The content as text, with every kind of line end made `\\n`."""
        try:
            with self.open_bytes() as stream:
                yield io.TextIOWrapper(stream, encoding=encoding)
        except UnicodeError as error:
            raise UserError(
                f"{self.path}, line {self._first_undecodable_line(encoding)}: not {encoding} text. "
                "Set `encoding` to the file's own, such as cp1252 or utf-16."
            ) from error

    def _first_undecodable_line(self, encoding: str) -> int:
        # A text stream decodes ahead in blocks, so its own error doesn't know the line.
        decoder, line_number = codecs.getincrementaldecoder(encoding)(), 1
        with self.open_bytes() as stream:
            while line := stream.readline(HEAD_BYTES):
                try:
                    line_number += decoder.decode(line).count("\n")
                except UnicodeError:
                    break
        return line_number


@dataclass(frozen=True)
class Listing:
    files: list[File]
    skipped: int  # hidden and binary files


def list_files(source: Source) -> Listing:
    """The files to read, in the order of their paths."""
    try:
        wide_encoding = b"\0" in "a".encode(source.encoding)
    except LookupError as error:
        raise UserError(f"{source.path}: there is no `encoding` called {source.encoding!r}.") from error
    root, paths, skipped = visible_files(source.path)
    files = []
    for path in paths:
        ending = (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
        folders = path.relative_to(root).parts[:-1]
        file = File(path, source.format or FORMATS.get(ending, "text"), folders[0] if folders else "")
        with file.open_bytes() as stream:
            head = stream.read(HEAD_BYTES)
        require(
            not head.startswith(LFS_POINTER),
            f"{path}, line 1: a Git LFS pointer, not the data. Fetch it with `git lfs pull`.",
        )
        binary = (b"\0" in head and not wide_encoding) or head.startswith(b"%PDF-")
        if not binary or file.format == "parquet":
            files.append(file)
        elif path == root or ending in FORMATS:
            raise UserError(f"{path}: binary, not text. If it is UTF-16 text, set `encoding` to utf-16.")
        else:
            skipped += 1
    return Listing(files, skipped)


def file_digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).digest()


def visible_files(pattern: str) -> tuple[Path, list[Path], int]:
    """The folder that subfolders are counted from, the visible files, and the number of hidden entries."""
    root = Path(pattern).expanduser()
    if os.path.exists(root):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        matches = [root]
    else:
        matches = [Path(match) for match in glob.glob(str(root), recursive=True)]  # noqa: PTH207
        if not matches:
            raise MissingFiles(f"{pattern}: no such file or folder.")
        while glob.has_magic(str(root)):
            root = root.parent

    paths, hidden, entered = set(), 0, set()
    while matches:
        path = matches.pop()
        if not path.is_dir():
            require(path.is_file(), f"{path}: not a regular file (a broken link, or a pipe).")
            paths.add(path)
        elif path.resolve() not in entered:  # links can form a loop
            entered.add(path.resolve())
            try:
                entries = sorted(path.iterdir(), reverse=True)
            except OSError as error:
                raise UserError(f"{path}: can't be read: {error.strerror}.") from error
            visible = [entry for entry in entries if not entry.name.startswith(".")]
            hidden += len(entries) - len(visible)
            matches += visible
    return root, sorted(paths), hidden
