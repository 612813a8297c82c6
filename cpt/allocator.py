"""Tunes the memory allocator, on Linux, for large tensors that come and go."""

import ctypes
import os
import platform
import threading
import time
from functools import cache
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
LARGEST_KEPT = 2**25  # bytes, and the most that glibc allows
GROWTH_BETWEEN_TRIMS = 2**27
# torch reads it when it makes its first tensor. Memory that isn't kept is then cheap to get again.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if Path("/sys/kernel/mm/transparent_hugepage").is_dir() else {}


@cache
def keep_freed_memory() -> None:
    """Without this, most of a small model's step on a CPU is page faults.

    It changes the whole process, so the command calls it and importing the library doesn't.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.update({**HUGE_PAGES, **os.environ})
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        threading.Thread(target=_give_back_holes, args=[libc], daemon=True).start()


def _give_back_holes(libc: ctypes.CDLL) -> None:
    """An aligned tensor needs a little more than the hole that its like left, so a heap can grow for ever.

    Once a heap has settled, this does nothing.
    """
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    trimmed_at = libc.sbrk(0)
    while True:
        time.sleep(1)
        if (end := libc.sbrk(0)) > trimmed_at + GROWTH_BETWEEN_TRIMS:
            libc.malloc_trim(0)
            trimmed_at = end
