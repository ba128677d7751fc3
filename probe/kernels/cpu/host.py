"""Measures and samples tensors in host memory, which the CPU kernels read in place."""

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

# Samples on the host: their table's columns and layouts, the loss scale still in them, and an object that keeps their
# memory alive.
HostSamples = tuple[tuple[Int64s, Int64s], float, Any]


class _SampleTable:
    """A host table of the tensors' samples, with a buffer for those that are `copied`. The rest are read in place."""

    def __init__(self, table: HostTable, copied: Any, exact: bool) -> None:
        columns, self._copied = table.columns.copy(), copied
        columns[NUMEL] = columns[NUMEL] if exact else np.minimum(columns[NUMEL], schema.SAMPLE)
        columns[LAYOUT, copied] = DENSE
        sizes = (columns[NUMEL] * ITEM_SIZE[columns[KIND]] + 15 & -16) * copied
        self.store = np.empty(sizes.sum(), np.uint8)
        self.targets = (self.store.ctypes.data + sizes.cumsum() - sizes) * copied
        self.arrays, self.copies_any = (columns, table.layouts), bool(copied.any())
        self.update_addresses(table)

    def update_addresses(self, table: HostTable) -> None:
        """Point each sample that is not copied at its tensor's current address in `table`."""
        self.arrays[0][ADDRESS] = np.where(self._copied, self.targets, table.columns[ADDRESS])


class HostPart(Part):
    """A plan for reading tensors in host memory with the CPU kernels."""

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
        self._sample_tables: dict[Sampling, _SampleTable] = {}

    def set_addresses(self, addresses: list[int]) -> HostTable:
        """Store the tensors' current addresses in this part's tables, and return its table of tensors."""
        self.table.columns[ADDRESS] = self._addresses = addresses
        if Sampling.FOR_NOW in self._sample_tables:
            self._sample_tables[Sampling.FOR_NOW].update_addresses(self.table)
        return self.table

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Int64s | None, HostSamples | None]:
        """Measure and sample the tensors at `addresses`, and return `(statistics, samples)`, each None unless asked
        for.
        """
        if addresses != self._addresses:
            self.set_addresses(addresses)
        if COMPILER.is_pending:
            COMPILER.poll()
        samples, targets, divisor = None, self._no_targets, float(divisor)
        if sampling:
            sample_table = (
                self._sample_tables[sampling] if sampling in self._sample_tables else self._make_sample_table(sampling)
            )
            samples, targets = (
                (sample_table.arrays, divisor, sample_table if sampling is Sampling.KEPT else tensors),
                sample_table.targets,
            )
            if not wants_stats and sample_table.copies_any:
                COMPILER.kernels.copy_samples(self.table, targets, self._exact)
        if not wants_stats:
            return None, samples
        return COMPILER.kernels.measure(self.table, divisor, targets, self._exact, self._work), samples

    def _make_sample_table(self, sampling: Sampling) -> _SampleTable:
        """Allocate the table and buffer that the samples are copied into, and cache them for later steps.

        The buffer is reused because touching new pages takes five times as long as the copy.
        """
        is_kept, is_large = sampling is Sampling.KEPT, self.table.columns[NUMEL] > schema.SAMPLE
        sample_table = _SampleTable(self.table, is_large & (not self._exact) | is_kept, self._exact)
        if not (is_kept and self._exact):  # an exact copy is as large as the tensors, so it must not be cached
            self._sample_tables[sampling] = sample_table
        return sample_table

    def on_host(self, samples: HostSamples) -> HostSamples:
        """Return a copy of the samples in new memory, which later reads do not overwrite."""
        table = HostTable(*samples[0])
        copy = _SampleTable(table, np.ones(len(self._no_targets), bool), exact=True)
        COMPILER.kernels.copy_samples(table, copy.targets, True)
        return copy.arrays, samples[1], copy

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        """Return a function that computes a signal with the CPU kernels, for the tensors that `pairs` matches up."""
        return partial(compare, np.ascontiguousarray(pairs))


def compare(pairs: Int64s, signal: Signal, samples: Sequence[HostSamples], adam: Any) -> Floats:
    """Compute a signal from samples on the host. `pairs` has a row for each list, with the indices to compare."""
    tables, divisors, _ = zip(*samples, strict=True)
    values: Floats = COMPILER.kernels.compare(signal, tables, pairs, divisors[0], adam)
    return values


def stats_of_one(address: int, numel: int, kind: int, threads: Threads) -> Int64s:
    """Measure one contiguous tensor in host memory, and return its statistics in the order of `schema.STAT_VALUES`."""
    if numel > BYTES_PER_THREAD // 2:
        stats: Any = HostPart([Form(None, kind, numel)], threads=threads).read((), [address], 1.0, True, Sampling.NONE)[
            0
        ]
        return np.ravel(stats)
    out = np.empty(9, np.int64)
    COMPILER.kernels.measure_one(address, numel, kind, out)
    return out


def count_labels(labels: Any, ignored: int | None, classes: int) -> tuple[float, ...]:
    """Summarise a flat array of class labels with the CPU kernels, as `core.source.Kernels.count_labels` describes."""
    # any other array would need another compiled kernel
    is_plain_int64 = labels.dtype == np.int64 and labels.flags.carray
    labels = labels if is_plain_int64 else np.array(labels, np.int64)
    summary: tuple[float, ...] = COMPILER.kernels.count_labels(
        labels, -(2**63) if ignored is None else ignored, classes
    )
    return summary


def histograms(table: HostTable, divisor: float) -> Iterator[tuple[Any, ...]]:
    """Yield the histogram of each tensor in the table, by sign and binary exponent, with the loss scale divided out."""
    return bins.trimmed(COMPILER.kernels.histograms(table, divisor))


def adam_histograms(firsts: HostTable, seconds: HostTable, constants: Floats) -> Iterator[tuple[Any, ...]]:
    """Yield the histogram of each parameter's Adam update, m/(sqrt(v)+epsilon), given its first and second moments."""
    return bins.trimmed(COMPILER.kernels.adam_histograms(firsts, seconds, constants))


def spectra(table: HostTable, widths: Sequence[int]) -> Iterator[tuple[float | None, float | None]]:
    """Yield each matrix's top singular value and stable rank, with None where they cannot be computed."""
    kernels = COMPILER.kernels
    stats = kernels.measure(table, 1.0, np.zeros(len(widths), np.int64), False, Work(table, None))
    has_spectrum = ~is_complex(table.columns[KIND]) & (stats[schema.NANS] + stats[schema.INFS] == 0)
    for index, norm in enumerate(np.where(has_spectrum, stats[schema.NORM].view(float), np.nan).tolist()):
        if 1e-140 < norm < 1e140:
            top_fraction = top_eigenvalue(partial(kernels.gram_product, table, index, 1 / norm), widths[index])
            yield math.sqrt(top_fraction) * norm, max(1 / top_fraction, 1.0)
        else:
            yield 0.0 if norm == 0 else None, None
