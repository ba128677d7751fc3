"""Measures the resident memory of this process."""

import functools
import os
import weakref
from collections.abc import Callable

import psutil


@functools.lru_cache(1)
def _resident_memory_reader(pid: int) -> Callable[[], int]:
    """Return a function that reads a process's resident memory in bytes.

    On Linux it keeps the `/proc` file open: psutil opens that each time, which takes a tenth of a small model's step.
    """
    try:
        file, page = open(f"/proc/{pid}/statm", "rb", buffering=0), os.sysconf("SC_PAGE_SIZE")  # noqa: SIM115
    except OSError:
        process = psutil.Process(pid)
        return lambda: int(process.memory_info().rss)
    read = functools.partial(os.pread, file.fileno(), 256, 0)
    weakref.finalize(read, file.close).atexit = False
    return lambda: int(read().split()[1]) * page


def host_memory() -> int | None:
    """Return this process's resident memory in bytes, or None if it cannot be read."""
    try:
        return _resident_memory_reader(os.getpid())()
    except (OSError, psutil.Error):
        return None
