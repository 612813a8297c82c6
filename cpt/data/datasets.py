"""Data sets on the Hugging Face hub or in a folder, streamed through `datasets`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cpt.data.documents import Document, Documents
from cpt.data.files import DECOMPRESSORS, FORMATS, MissingFiles, file_digest, visible_files
from cpt.data.records import Record
from cpt.data.sources import Source
from cpt.errors import UserError, first_line, require

SAVED_MARKS = ("state.json", "dataset_info.json"), ("dataset_dict.json",)  # of `save_to_disk`


def open_documents(source: Source) -> Documents:
    path = Path(source.path).expanduser()
    asked = any(value is not None for value in (source.subset, source.split, source.revision))
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        require(
            path.is_dir() or not asked,
            f"{source.path}: `subset`, `split` and `revision` are for data sets, and this is a file. To cut "
            "a text file into documents, set `unit`.",
        )
        return DataSet(source) if asked or _was_saved(path) else Documents(source)
    # A mistyped file's name must not be sent to the hub, let alone match a stranger's data set there.
    named = re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", source.path) is not None
    like_a_file = path.suffix.lower() in {*FORMATS, *DECOMPRESSORS} or (named and path.parent.exists())
    return DataSet(source) if named and (asked or not like_a_file) else Documents(source)


def _was_saved(folder: Path) -> bool:
    return any(all((folder / name).is_file() for name in names) for names in SAVED_MARKS)


class DataSet(Documents):
    streamed = True

    def __init__(self, source: Source) -> None:
        self.source, self.folder = source, Path(source.path).expanduser()
        self.empty_records = self.skipped_files = 0
        self.commit = None if self.folder.is_dir() else _commit(source)

    def content_key(self) -> Iterator[object]:
        yield self.source.subset, self.source.split
        if self.commit is not None:
            yield self.source.path, self.commit
            return
        for path in visible_files(str(self.folder))[1]:
            yield str(path.relative_to(self.folder)), file_digest(path)

    def _documents(self) -> Iterator[Document]:
        return self._from_records(self.source.path, self._rows(), "")

    def _rows(self) -> Iterator[Record]:
        try:
            rows = (row for batch in self._open_split().iter(256) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        except UserError:
            raise
        except Exception as error:  # its formats and file systems each have errors of their own
            cause = first_line(error.__cause__ or error)[:300]
            raise UserError(f"{self.source.path}: can't be read as a data set ({cause}).") from error

    def _open_split(self) -> Any:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets  # slow to import, and rarely needed

        datasets.disable_progress_bars()
        source = self.source
        if _was_saved(self.folder):
            require(source.subset is None, f"{source.path}: a `save_to_disk` folder has no `subset`.")
            found = datasets.load_from_disk(str(self.folder))
        else:
            path = source.path if self.commit else str(self.folder)
            found = datasets.load_dataset(path, source.subset, revision=self.commit, streaming=True)
        splits = found if isinstance(found, dict) else {source.split or "train": found}
        name = source.split or (next(iter(splits)) if len(splits) == 1 else "train")
        require(
            name in splits, f"{source.path} has no split {name!r}. Set `split` to one of {', '.join(splits)}."
        )
        return splits[name].with_format("arrow")  # which leaves images and sound undecoded


def _commit(source: Source) -> str:
    """So that the token cache knows when the hub's copy has changed."""
    if re.fullmatch(r"[0-9a-f]{40}", source.revision or ""):
        return str(source.revision)
    from huggingface_hub import HfApi

    try:
        return str(HfApi().dataset_info(source.path, revision=source.revision, timeout=30).sha)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise MissingFiles(
            f"{source.path}: no such file or folder, nor a data set that can be reached on the hub "
            f"({first_line(error)[:200]})."
        ) from error
