"""Progress bars and notes, in one style, from the first rank alone."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm

from cpt import ranks

LOG_FILE_SECONDS = 30


def say(note: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(note, file=sys.stderr)


def progress_bar(label: str, total: int | None, unit: str, show: bool, **options: Any) -> "tqdm[NoReturn]":
    """A bar that clears itself from a terminal, and writes seldom to a log file."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "tok",
        disable=not show or ranks.rank() > 0,
        leave=not terminal,
        position=None if terminal else 0,
        dynamic_ncols=True,
        mininterval=0.1 if terminal else LOG_FILE_SECONDS,
        maxinterval=LOG_FILE_SECONDS,
        **options,
    )
