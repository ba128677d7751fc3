"""Tensors in host memory, which the kernels read in place."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.source import Sampling, Signal
from trainprobe.kernels.cpu import bins
from trainprobe.kernels.cpu.compiling import COMPILER
from trainprobe.kernels.cpu.lanczos import top_eigenvalue
from trainprobe.kernels.cpu.table import ADDRESS, DENSE, ITEM_SIZE, KIND, LAYOUT, NUMEL, Form, HostTable, is_complex
from trainprobe.kernels.cpu.work import BYTES_PER_THREAD, Threads, Work
from trainprobe.kernels.part import Compare, Part

# The columns and layouts of a table of samples, the loss scale that is still in them, and what keeps their memory.
HostSamples = tuple[tuple[Int64s, Int64s], float, Any]


class _SampleTable:
    """Where the samples of a table's tensors lie. Those that are not `copied` are the tensors themselves."""

    def __init__(self, table: HostTable, copied: Any, exact: bool) -> None:
        columns, self._copied = table.columns.copy(), copied
        columns[NUMEL] = columns[NUMEL] if exact else np.minimum(columns[NUMEL], schema.SAMPLE)
        columns[LAYOUT, copied] = DENSE
        sizes = (columns[NUMEL] * ITEM_SIZE[columns[KIND]] + 15 & -16) * copied
        self.store = np.empty(sizes.sum(), np.uint8)
        self.targets = (self.store.ctypes.data + sizes.cumsum() - sizes) * copied
        self.arrays, self.copies_any = (columns, table.layouts), bool(copied.any())
        self.follow(table)

    def follow(self, table: HostTable) -> None:
        self.arrays[0][ADDRESS] = np.where(self._copied, self.targets, table.columns[ADDRESS])


class HostPart(Part):
    engine = "host"

    def __init__(
        self,
        forms: Sequence[Form],
        positions: Int64s | None = None,
        exact: bool = False,
        threads: Threads | None = None,
    ) -> None:
        self.table, self._exact = HostTable.of(forms, positions), exact
        self._work, self._addresses = Work(self.table, threads), list[int]()
        self._no_targets = np.zeros(len(forms), np.int64)
        self._samples: dict[Sampling, _SampleTable] = {}

    def point(self, addresses: list[int]) -> HostTable:
        self.table.columns[ADDRESS] = self._addresses = addresses
        if Sampling.FOR_NOW in self._samples:
            self._samples[Sampling.FOR_NOW].follow(self.table)
        return self.table

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Int64s | None, HostSamples | None]:
        if addresses != self._addresses:
            self.point(addresses)
        if COMPILER.is_pending:
            COMPILER.poll()
        samples, targets, divisor = None, self._no_targets, float(divisor)
        if sampling:
            own = self._samples[sampling] if sampling in self._samples else self._sample_table(sampling)
            samples, targets = (own.arrays, divisor, own if sampling is Sampling.KEPT else tensors), own.targets
            if not wants_stats and own.copies_any:
                COMPILER.kernels.copy_samples(self.table, targets, self._exact)
        if not wants_stats:
            return None, samples
        return COMPILER.kernels.measure(self.table, divisor, targets, self._exact, self._work), samples

    def _sample_table(self, sampling: Sampling) -> _SampleTable:
        """Its memory is used again on each step, since new pages take five times as long as the copy."""
        is_kept, is_large = sampling is Sampling.KEPT, self.table.columns[NUMEL] > schema.SAMPLE
        made = _SampleTable(self.table, is_large & (not self._exact) | is_kept, self._exact)
        if not (is_kept and self._exact):  # that is as large as the tensors, and must not last
            self._samples[sampling] = made
        return made

    def on_host(self, samples: HostSamples) -> HostSamples:
        table = HostTable(*samples[0])
        copy = _SampleTable(table, np.ones(len(self._no_targets), bool), exact=True)
        COMPILER.kernels.copy_samples(table, copy.targets, True)
        return copy.arrays, samples[1], copy

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        return partial(compare, np.ascontiguousarray(pairs))


def compare(pairs: Int64s, signal: Signal, samples: Sequence[HostSamples], adam: Any) -> Floats:
    tables, divisors, _ = zip(*samples, strict=True)
    values: Floats = COMPILER.kernels.compare(signal, tables, pairs, divisors[0], adam)
    return values


def stats_of_one(address: int, numel: int, kind: int, threads: Threads) -> Int64s:
    """Return the column of statistics of one contiguous tensor."""
    if numel > BYTES_PER_THREAD // 2:
        stats: Any = HostPart([Form(None, kind, numel)], threads=threads).read((), [address], 1.0, True, Sampling.NONE)[
            0
        ]
        return np.ravel(stats)
    out = np.empty(9, np.int64)
    COMPILER.kernels.measure_one(address, numel, kind, out)
    return out


def count_labels(labels: Any, ignored: int | None, classes: int) -> tuple[float, ...]:
    is_ready = labels.dtype == np.int64 and labels.flags.carray  # any other would need a kernel of its own
    labels = labels if is_ready else np.array(labels, np.int64)
    found: tuple[float, ...] = COMPILER.kernels.count_labels(labels, -(2**63) if ignored is None else ignored, classes)
    return found


def histograms(table: HostTable, divisor: float) -> Iterator[tuple[Any, ...]]:
    return bins.trimmed(COMPILER.kernels.histograms(table, divisor))


def adam_histograms(firsts: HostTable, seconds: HostTable, constants: Floats) -> Iterator[tuple[Any, ...]]:
    return bins.trimmed(COMPILER.kernels.adam_histograms(firsts, seconds, constants))


def spectra(table: HostTable, widths: Sequence[int]) -> Iterator[tuple[float | None, float | None]]:
    """Yield each matrix's top singular value and stable rank."""
    kernels = COMPILER.kernels
    known = kernels.measure(table, 1.0, np.zeros(len(widths), np.int64), False, Work(table, None))
    has_spectrum = ~is_complex(table.columns[KIND]) & (known[schema.NANS] + known[schema.INFS] == 0)
    for index, norm in enumerate(np.where(has_spectrum, known[schema.NORM].view(float), np.nan).tolist()):
        if 1e-140 < norm < 1e140:
            share = top_eigenvalue(partial(kernels.gram_product, table, index, 1 / norm), widths[index])
            yield math.sqrt(share) * norm, max(1 / share, 1.0)
        else:
            yield 0.0 if norm == 0 else None, None
