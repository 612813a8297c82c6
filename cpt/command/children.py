"""Other `cpt` commands, run by a study."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpt.disk import read_json
from cpt.errors import require

if TYPE_CHECKING:
    from cpt.command.training import Command


def quietly(*arguments: str) -> "Command":
    """In this process, for a command that starts no ranks."""
    from cpt.command.training import run_command

    with contextlib.redirect_stdout(io.StringIO()):
        return run_command(list(arguments))


def start(arguments: list[str], **environment: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "cpt", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)


def wait(process: "subprocess.Popen[bytes]") -> None:
    """Ends this process as that one ends, unless that is well. On a signal, a run saves before it stops."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    try:
        code = process.wait()
    except KeyboardInterrupt:  # a terminal sends it to both
        code = process.wait()
    signal.signal(signal.SIGTERM, earlier)
    if code:
        sys.exit(code if code > 0 else 128 - code)


def fit(arguments: list[str], folder: Path) -> dict[str, Any]:
    """Starts or continues a run, and gives its results. It is a process of its own, so it can have ranks."""
    arguments = ["fit", *arguments, f"--trainer.default_root_dir={folder}"]
    if _finished(folder):
        quietly(*arguments)  # it only checks that these are that run's settings
    else:
        wait(start(arguments))
    require(_finished(folder), f"The run in {folder} paused before its end. The same command continues.")
    return read_json(folder / "results.json")


def _finished(folder: Path) -> bool:
    results = read_json(path) if (path := folder / "results.json").exists() else None
    return results is not None and results["stages"][1:] == results["domains"]
