"""Other `cpt` commands, run by a study."""

import contextlib
import io
import itertools
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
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


def fit(runs: Iterable[tuple[list[str], Path]], at_once: int = 1) -> Iterator[dict[str, Any]]:
    """Starts or continues each run in its folder, and gives their results in order.

    A run is a process of its own, so it can have ranks.
    """
    import torch

    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // at_once))} if at_once > 1 else {}
    begun: deque[tuple[Path, subprocess.Popen[bytes] | None]] = deque()
    with contextlib.ExitStack() as stopping:  # when one fails, the others save and stop
        for arguments, folder in runs:
            arguments, process = ["fit", *arguments, f"--trainer.default_root_dir={folder}"], None
            if _finished(folder):
                quietly(*arguments)  # it only checks that these are that run's settings
            else:
                process = stopping.enter_context(start(arguments, **threads))
                stopping.callback(process.terminate)
            begun.append((folder, process))
            if len(begun) == at_once:
                yield _results(*begun.popleft())
        yield from itertools.starmap(_results, begun)


def _results(folder: Path, process: "subprocess.Popen[bytes] | None") -> dict[str, Any]:
    if process is not None:
        wait(process)
    require(_finished(folder), f"The run in {folder} paused before its end. The same command continues.")
    return read_json(folder / "results.json")


def _finished(folder: Path) -> bool:
    results = read_json(path) if (path := folder / "results.json").exists() else None
    return results is not None and results["stages"][1:] == results["domains"]
