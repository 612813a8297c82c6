"""Writes that a crash leaves either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from cpt.errors import UserError, first_line

UNFINISHED = ".unfinished"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or a folder, which becomes `path` once it is whole and on the disk."""
    unfinished = path.with_name(f".{path.name}{UNFINISHED}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(unfinished)
        yield unfinished
        # Without the flush, a power cut can keep the new name and lose the data.
        for file in unfinished.rglob("*") if unfinished.is_dir() else [unfinished]:
            if file.is_file():
                _flush(file)
        if path.is_dir():
            outdated = path.with_name(f".{path.name}.outdated{UNFINISHED}")
            _remove(outdated)
            path.rename(outdated)
            unfinished.rename(path)
            _remove(outdated)
        else:
            unfinished.replace(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Can't write {path}: {cause}. What was saved before is intact.") from error
    finally:
        _remove(unfinished)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read ({first_line(error)}).") from error


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def _flush(path: Path) -> None:
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())
