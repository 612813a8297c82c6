"""What a contender is asked to do, and the stopwatch by which it answers."""

import ctypes
import json
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_STEPS = 2  # for compiling, the optimizer's state and the heap's growth
M_MMAP_MAX = -4  # from malloc.h


@dataclass
class Job:
    model: str
    text: str
    seq_len: int
    batch_size: int
    peer_micro_batch_size: int
    timed_steps: int
    precision: str = "float32"  # the fastest that is true for this model

    @staticmethod
    def given() -> tuple["Job", list[str]]:
        return Job(**json.loads(sys.argv[1])), sys.argv[2:]

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"

    @property
    def steps(self) -> int:
        return WARM_STEPS + self.timed_steps


class Stopwatch:
    def __init__(self) -> None:
        self.started = time.perf_counter()

    def lap(self, **facts: Any) -> None:
        """Answers for the step that has just ended, and stops the process until its next turn."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.started
        peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else _host_peak()
        Path("answer.json").write_text(json.dumps({"seconds": seconds, "megabytes": peak / 2**20} | facts))
        signal.raise_signal(signal.SIGSTOP)
        self.started = time.perf_counter()


def _host_peak() -> int:
    """In bytes. `getrusage` would give at least the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def tune_process() -> None:
    """What cpt does for its own process on a CPU, an expert can do for a peer's."""
    from cpt.allocator import M_TRIM_THRESHOLD
    from cpt.lm.products import prefer_onednn

    # A peer's whole logits are too large for cpt's setting to keep, so it keeps blocks of any size.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    if DEVICE == "cpu":
        prefer_onednn()
