"""The `Meter` for tensors in host memory: it cuts work into pieces and shares them among threads."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trainprobe.kernels import signals, stats
from trainprobe.kernels.table import ADDRESS, ITEM_SIZE, KIND, LAYOUT, NUMEL, SAMPLED, SPARSE, HostTable, Int64s

Floats = NDArray[np.float64]

# Cuts depend on the tensor alone, so the sums do not depend on the number of threads.
_PIECE_ELEMENTS = 1 << 20
_BYTES_PER_THREAD = 8 << 20  # less than this is read sooner than a thread wakes


def usable_cores() -> int:
    """For a framework that does not say how many threads it may use. Memory, not arithmetic, sets the pace."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(given) if given.isdecimal() else cores, cores, 8)


class HostMeter:
    def __init__(self, exact: bool = False, threads: Callable[[], int] = lambda: 1) -> None:
        self._exact = exact
        self._threads = threads
        self._pool: ThreadPoolExecutor | None = None

    def prepare(self) -> None:
        """Compile the kernels or load them from the cache now, so that no training step has to."""
        nothing = HostTable.of([])
        self.stats(nothing)
        self.update(self.keep(nothing), nothing)
        self.agreement(nothing, nothing)
        self.adam(nothing, nothing, nothing, np.empty((3, 0)))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def select(self, table: HostTable, positions: Int64s) -> HostTable:
        return replace(table, columns=table.columns.take(positions, axis=1))

    def stats(self, table: HostTable) -> Int64s:
        pieces = _pieces(table)
        count = pieces.shape[1]
        partials = np.empty((count, stats.PARTIAL_WORDS + 1), np.int64)

        def scan(first: int, last: int) -> None:  # holds `table`, and so the tensors, if the caller is interrupted
            stats.scan(table.columns, table.layouts, table.divisor, pieces, first, last, partials)

        sizes = (pieces[stats.STOP] - pieces[stats.START]) * ITEM_SIZE[table.columns[KIND, pieces[stats.TENSOR]]]
        total = int(sizes.sum())
        threads = min(self._threads(), total // _BYTES_PER_THREAD)
        if threads > 1:
            cuts = np.searchsorted(sizes.cumsum(), np.arange(1, threads) * (total // threads), "right")
            self._share(scan, [0, *cuts.tolist(), count])
        else:
            scan(0, count)
        out = np.empty((9, len(table)), np.int64)
        stats.finish(table.columns, pieces, partials, out)
        return out

    def _share(self, work: Callable[[int, int], None], cuts: list[int]) -> None:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(os.cpu_count(), "trainprobe-kernel")
        running = []
        for first, last in itertools.pairwise(cuts[1:]):
            try:
                running.append(self._pool.submit(work, first, last))
            except RuntimeError:  # the interpreter is shutting down, or has no thread left to give
                self.close()
                work(0, cuts[-1])
                return
        work(cuts[0], cuts[1])
        for future in running:
            future.result()

    def sampled(self, numel: Int64s) -> Int64s:
        return numel if self._exact else np.minimum(numel, signals.SAMPLE)

    def keep(self, table: HostTable) -> HostTable:
        sizes = self.sampled(table.columns[NUMEL]) * ITEM_SIZE[table.columns[KIND]]
        sizes += -sizes % 16
        store = np.empty(sizes.sum(), np.uint8)
        columns = table.columns.copy()
        columns[ADDRESS], columns[LAYOUT] = store.ctypes.data + sizes.cumsum() - sizes, 0
        signals.keep(table.columns, table.layouts, self._exact, columns[ADDRESS])
        return HostTable(columns, np.array([SAMPLED], np.int64), store, table.divisor)

    def update(self, kept: HostTable, table: HostTable) -> Floats:
        out = np.empty((2, len(table)))
        signals.update(table.columns, table.layouts, self._exact, kept.columns, out)
        return out

    def agreement(self, gradients: HostTable, momenta: HostTable) -> Floats:
        out = np.empty(len(gradients))
        signals.agreement(gradients.columns, gradients.layouts, momenta.columns, momenta.layouts, self._exact, out)
        return out

    def adam(self, gradients: HostTable, firsts: HostTable, seconds: HostTable, constants: Floats) -> Floats:
        out = np.empty((2, len(gradients)))
        tables = tuple((table.columns, table.layouts) for table in (gradients, firsts, seconds))
        signals.adam(tables, gradients.divisor, np.ascontiguousarray(constants), self._exact, out)
        return out


def _pieces(table: HostTable) -> Int64s:
    numel = table.columns[NUMEL]
    if numel.max(initial=0) <= _PIECE_ELEMENTS:
        return np.array([np.arange(len(numel)), np.zeros_like(numel), numel], np.int64)
    # A sparse tensor may stand for more elements than any memory holds, so it stays in one piece.
    layout = table.columns[LAYOUT]
    length = np.where((layout >= 0) & (table.layouts[layout] == SPARSE), np.maximum(numel, 1), _PIECE_ELEMENTS)
    counts = np.maximum(-(-numel // length), 1)
    tensor = np.repeat(np.arange(len(numel)), counts)
    start = (np.arange(len(tensor)) - (counts.cumsum() - counts)[tensor]) * length[tensor]
    return np.array([tensor, start, np.minimum(start + length[tensor], numel[tensor])], np.int64)
