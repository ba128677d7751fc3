"""Cuts a table's tensors into chunks, and divides the chunks among threads."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from trainprobe.core.arrays import repeated_indices
from trainprobe.kernels.cpu.table import ITEM_SIZE, KIND, LAYOUT, NUMEL, SPARSE, HostTable

# Chunk boundaries depend on the tensor alone, so the sums do not depend on the number of threads.
_CHUNK_ELEMENTS = 1 << 20
BYTES_PER_THREAD = 8 << 20  # reading less than this is faster than waking a thread


def usable_cores() -> int:
    """Return a thread count for a framework that has no such setting: at most 8, as memory is the bottleneck."""
    configured = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min((int(configured) if configured.isdecimal() else 0) or cores, cores, 8)


class Threads:
    """A pool of plain threads, which are safe across a fork. They start on first use. `allowed` returns how many may
    run.
    """

    def __init__(self, allowed: Callable[[], int]) -> None:
        self.allowed = allowed
        self._pool: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def run(self, scan: Callable[[int, int], None], cuts: list[int]) -> None:
        """Call `scan(start, stop)` for adjacent `cuts` in parallel, and wait. This thread takes the first range."""
        if self._pool is None and len(cuts) > 2:
            self._pool = ThreadPoolExecutor(os.cpu_count(), "trainprobe-kernel")
        running = []
        try:
            for first, last in itertools.pairwise(cuts[1:]):
                try:
                    running.append(self._pool.submit(scan, first, last))  # type: ignore[union-attr]
                except RuntimeError:  # the interpreter is shutting down, or cannot start another thread
                    self.close()
                    scan(0, cuts[-1])
                    return
            scan(cuts[0], cuts[1])
            for future in running:
                future.result()
        finally:
            wait(running)  # after an interrupt, the program may free tensors that the threads are still reading


class Work:
    """The chunks that one table's tensors are cut into. Each is a column of `chunks`: tensor index, start and stop."""

    partials: Any = None  # a buffer that the Numba kernel allocates for each chunk's partial results

    def __init__(self, table: HostTable, threads: Threads | None) -> None:
        numel, layout = table.columns[NUMEL], table.columns[LAYOUT]
        # A sparse tensor may stand for more elements than any memory holds, so it stays in one chunk.
        length = np.where((layout >= 0) & (table.layouts[layout] == SPARSE), np.maximum(numel, 1), _CHUNK_ELEMENTS)
        owners, chunk_numbers = repeated_indices(np.maximum(-(-numel // length), 1))
        start = chunk_numbers * length[owners]
        stop = np.minimum(start + length[owners], numel[owners])
        self.chunks, self.count, self.tensors = np.array([owners, start, stop], np.int64), len(owners), len(numel)
        self._ends = ((stop - start) * ITEM_SIZE[table.columns[KIND, owners]]).cumsum()  # in bytes
        self._threads = threads
        self.is_large = threads is not None and bool(self._ends[-1:].sum() >= 2 * BYTES_PER_THREAD)

    def share(self, scan: Callable[[int, int], None]) -> None:
        """Divide the chunks into ranges of about equal bytes, and run `scan(first, stop)` on each in parallel."""
        assert self._threads is not None
        total = int(self._ends[-1])
        threads = min(self._threads.allowed(), total // BYTES_PER_THREAD)
        cuts = np.searchsorted(self._ends, np.arange(1, threads) * (total // threads), "right")
        self._threads.run(scan, [0, *cuts.tolist(), self.count])
