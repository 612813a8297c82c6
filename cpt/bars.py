"""Progress bars, in one style."""

import sys
from typing import NoReturn

from tqdm import tqdm

LOG_FILE_SECONDS = 30


def progress_bar(label: str, total: int | None, unit: str, show: bool) -> "tqdm[NoReturn]":
    """A bar that clears itself from a terminal, and writes seldom to a log file."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "tok",
        disable=not show,
        leave=not terminal,
        dynamic_ncols=True,
        mininterval=0.1 if terminal else LOG_FILE_SECONDS,
        maxinterval=LOG_FILE_SECONDS,
    )
