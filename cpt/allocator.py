"""Tunes the memory allocator, on Linux, for large tensors that come and go."""

import ctypes
import os
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
# torch reads it when it makes its first tensor. Tensors then begin on whole pages, and leave fewer holes.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if Path("/sys/kernel/mm/transparent_hugepage").is_dir() else {}


def keep_freed_memory() -> None:
    """Without this, most of a small model's step on a CPU is page faults.

    It changes the whole process, so the command calls it and importing the library doesn't.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.update({**HUGE_PAGES, **os.environ})
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
