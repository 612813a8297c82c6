"""Runs a command, and measures it from outside."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import IO, NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float  # of its largest process
    output: str


def measure(command: list[str], folder: Path) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = _start(command, folder, log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{output}")
    return Cost(seconds, usage.ru_maxrss / 1024, output)


def turns(command: list[str], folder: Path, variables: dict[str, str]) -> Generator[None]:
    """Each turn runs the command until it stops itself."""
    with tempfile.TemporaryFile("w+") as log, _start(command, folder, log, **variables) as process:
        try:
            while os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
                yield
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
        log.seek(0)
        raise SystemExit(f"{' '.join(command)} ended early:\n{log.read()}")


def _start(command: list[str], folder: Path, log: IO[str], **variables: str) -> subprocess.Popen[bytes]:
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=environment)
