"""Turns a source's files into documents."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from cpt.data.files import File, file_digest, list_files
from cpt.data.records import Record, bounded_lines, read_records
from cpt.data.sources import Source
from cpt.errors import UserError, require

READ_CHARS = 2**16
RECORDS_TO_CHOOSE_FIELDS = 100
SURROGATE = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    chunks: Iterable[str]  # a huge file arrives bit by bit; use them up before taking the next document
    group: str


class Documents:
    """A source's documents in file order, with a count of what was skipped."""

    streamed = False  # whether training reads only as many as it needs

    def __init__(self, source: Source) -> None:
        self.source, listing = source, list_files(source)
        self.files, self.skipped_files, self.empty_records = listing.files, listing.skipped, 0

    def __iter__(self) -> Iterator[Document]:
        self.empty_records, found = 0, False
        for document in itertools.islice(self._documents(), self.source.max_documents):
            found = True
            yield document
        require(found, f"{self.source.path}: no documents in it; it is empty, or all its records are.")

    def content_key(self) -> Iterator[object]:
        """With the source's settings, all that the documents depend on."""
        yield self.skipped_files
        yield from ((file.format, file.subfolder, file_digest(file.path)) for file in self.files)

    def _documents(self) -> Iterator[Document]:
        for file in self.files:
            if file.format == "text":
                yield from self._from_text(file)
            else:
                yield from self._from_records(
                    str(file.path), read_records(file, self.source.encoding), file.subfolder
                )

    def _from_text(self, file: File) -> Iterator[Document]:
        if self.source.unit == "file":
            chunks, opening = self._chunks(file), []
            for chunk in chunks:
                opening.append(chunk)
                if not chunk.isspace():
                    yield Document(itertools.chain(opening, chunks), file.subfolder)
                    return
            self.empty_records += 1
            return
        with file.open_text(self.source.encoding) as stream:
            for text in self._split(file, stream):
                yield Document([text.removesuffix("\n")], file.subfolder)

    def _chunks(self, file: File) -> Iterator[str]:
        with file.open_text(self.source.encoding) as stream:
            yield from iter(lambda: stream.read(READ_CHARS), "")

    def _split(self, file: File, stream: IO[str]) -> Iterator[str]:
        for blank, lines in itertools.groupby(bounded_lines(file, stream), str.isspace):
            if not blank:
                yield from lines if self.source.unit == "line" else ["".join(lines)]  # noqa: B031

    def _from_records(self, origin: str, values: Iterator[Record], subfolder: str) -> Iterator[Document]:
        records = self._objects(origin, values)
        opening = list(itertools.islice(records, RECORDS_TO_CHOOSE_FIELDS))
        if not opening:
            return
        text_field, group_field = self._fields(origin, opening)
        for place, record in itertools.chain(opening, records):
            if text_field not in record:
                raise UserError(f"{origin}, {place}: no field {text_field!r}, which other records have.")
            text, group = record[text_field], record.get(group_field)
            if not isinstance(text, str | None):
                raise UserError(
                    f"{origin}, {place}: {text_field!r} holds a value of type {type(text).__name__}, not "
                    "text. Set `text_field` to the field with the text."
                )
            if not text or text.isspace():
                self.empty_records += 1
            elif not text.isascii() and SURROGATE.search(text):
                raise UserError(f"{origin}, {place}: half of a \\u surrogate pair, which isn't text.")
            else:
                yield Document([text], subfolder if group in (None, "") else str(group).strip())

    def _objects(self, origin: str, values: Iterator[Record]) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, value in values:
            record = {self.source.text_field or "text": value} if isinstance(value, str) else value
            if isinstance(record, dict) and any(cell not in (None, "") for cell in record.values()):
                yield place, record
            elif isinstance(record, dict | None):
                self.empty_records += 1
            else:
                raise UserError(f"{origin}, {place}: a record must be an object with a text field.")

    def _fields(self, origin: str, records: list[tuple[str, dict[str, Any]]]) -> tuple[str, str]:
        """The fields that hold the text and the group, as this file spells them."""
        names = list(dict.fromkeys(name for _, record in records for name in record))
        where = f"{origin}, {records[0][0]}"
        listed = ", ".join(map(repr, names[:12]))

        def find(setting: str, default: str) -> str | None:
            given = getattr(self.source, setting)
            wanted = given or default
            matches = [wanted] if wanted in names else [n for n in names if n.lower() == wanted.lower()]
            require(bool(matches) or not given, f"{where}: `{setting}` {given!r} isn't among {listed}.")
            return matches[0] if matches else None

        group_field = find("group_field", "group") or "group"
        text_field = find("text_field", "text")
        if text_field is None:
            candidates = [
                name
                for name in names
                if name != group_field and any(_has_letters(record.get(name)) for _, record in records)
            ]
            require(
                len(candidates) == 1,
                f"{where}: can't tell which of the fields {listed} is the text. Set `text_field`, or set "
                "`format` to text if the file isn't a data set.",
            )
            text_field = candidates[0]
        return text_field, group_field


def skipped_note(path: str, empty_records: int, skipped_files: int) -> str | None:
    counts = {"empty record": empty_records, "hidden or binary file": skipped_files}
    parts = [f"{count:,} {what}{'s' * (count > 1)}" for what, count in counts.items() if count]
    return f"{path}: skipped {' and '.join(parts)}." if parts else None


def _has_letters(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))
