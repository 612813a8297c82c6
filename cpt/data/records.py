"""Reads files of records: JSON Lines, JSON, CSV, TSV and Parquet."""

import csv
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

from cpt.data.files import File
from cpt.errors import UserError, require

MAX_RECORD_CHARS = 256 * 2**20

Record = tuple[str, Any]  # its place in the file, and its value


def read_records(file: File, encoding: str) -> Iterator[Record]:
    if file.format == "parquet":
        yield from _parquet_rows(file)
        return
    with file.open_text(encoding) as stream:
        lines = bounded_lines(file, stream)
        yield from _json_values(file, lines) if file.format == "json" else _table_rows(file, lines)


def bounded_lines(file: File, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(file, number)
        yield line


def _too_long(file: File, line_number: int) -> UserError:
    return UserError(
        f"{file.path}, line {line_number}: one value is over the limit of {MAX_RECORD_CHARS:,} characters. "
        "Save the file as JSON Lines, with a document on each line."
    )


def _json_values(file: File, lines: Iterator[str]) -> Iterator[Record]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    for index, (number, line) in enumerate(filled):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _whole_json(file, itertools.chain([line], lines), number)
            return
        yield f"line {number}", _parse_json(file, line.rstrip(), number)


def _whole_json(file: File, lines: Iterator[str], first_line_number: int) -> Iterator[Record]:
    parts, length = [], 0
    for line in lines:
        parts.append(line)
        length += len(line)
        if length > MAX_RECORD_CHARS:
            raise _too_long(file, first_line_number)
    value = _parse_json(file, "".join(parts), first_line_number)
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"record {number}", record


def _parse_json(file: File, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        cause = str(getattr(error, "msg", error)).removesuffix(" starting at").removesuffix(" at")
        raise UserError(
            f"{file.path}, line {line_number}: not valid JSON, or cut short ({cause}). "
            "To read it as plain text, set `format` to text."
        ) from error


def _table_rows(file: File, lines: Iterator[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    opening = []
    for line in lines:
        opening.append(line)
        if not line.isspace():
            break
    # Spreadsheets in much of Europe write semicolons. The header shows which one this file uses.
    delimiter = "\t" if file.format == "tsv" else max(",;\t", key="".join(opening).count)
    reader = csv.reader(itertools.chain(opening, lines), delimiter=delimiter, strict=True)
    try:
        header = [name.strip() for name in next(filter(any, reader), [])]
        names = [name for name in header if name]
        require(len(set(names)) == len(names), f"{file.path}, line {reader.line_num}: repeated column names.")
        for cells in filter(None, reader):
            if any(cells[len(header) :]):
                raise UserError(
                    f"{file.path}, line {reader.line_num}: {len(cells)} cells under a header of "
                    f"{len(header)}. The first row must name the columns, and text with {delimiter!r} in it "
                    "needs quotes."
                )
            yield f"line {reader.line_num}", dict(itertools.zip_longest(header, cells[: len(header)]))
    except csv.Error as error:
        raise UserError(f"{file.path}, line {reader.line_num}: not a valid table ({error}).") from error


def _parquet_rows(file: File) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import, and rarely needed

    with file.open_bytes() as stream:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
