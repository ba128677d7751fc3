"""Checks that raise an error for a result too large for memory, before the system kills the process."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil
import pyarrow as pa

from trainprobe.core.errors import RunError

_COPIES = 3  # the chunks, the columns made of them, and the frame
_ALWAYS_FITS_BYTES = 16 << 20


def free_bytes() -> int:
    """Return the memory that this process can still use, within any limit of its container or of `ulimit -v`."""
    process, free = psutil.Process(), int(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()) - process.memory_info().rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, limit - process.memory_info().vms)
    return free


def require_free_memory(size: int, description: str, advice: str, free: int | None = None) -> None:
    """Raise RunError, with `description` and `advice`, if free memory cannot hold a DataFrame of `size` bytes."""
    free = free_bytes() if free is None else free
    if size > _ALWAYS_FITS_BYTES and _COPIES * size > free:
        raise RunError(
            f"{description} needs over {_COPIES * size / 1e9:.2g} GB, and {free / 1e9:.2g} GB is free. {advice}"
        )


def collected(chunks: Iterable[pa.Table], description: str, advice: str) -> pa.Table:
    """Concatenate chunks into one table. Raise RunError as soon as they are too large for the free memory."""
    parts, size, free = list[pa.Table](), 0, free_bytes()
    for chunk in chunks:
        if chunk.num_rows or not parts:
            parts.append(chunk)
            size += chunk.nbytes
            require_free_memory(size, description, advice, free)
    return pa.concat_tables(parts)
