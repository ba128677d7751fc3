"""The entry points of the Numba kernels. `with_numpy.kernels` has the same functions."""

from typing import Any

import numpy as np

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.source import Signal
from trainprobe.kernels.cpu import bins
from trainprobe.kernels.cpu.table import F32, Form, HostTable
from trainprobe.kernels.cpu.with_numba import histogram, labels, samples, signals, spectral, stats
from trainprobe.kernels.cpu.work import Work

measure_one = stats.measure_one
# tells `stats.scan` not to merge the chunks yet
_NO_OUTPUT = np.empty((9, 0), np.int64)
_spare_class_counts: list[Int64s] = []  # zeroed count buffers that no thread is using


def measure(table: HostTable, divisor: float, targets: Int64s, exact: bool, work: Work) -> Int64s:
    """Return a column of statistics for each tensor, and copy the samples to `targets`. A large table uses threads."""
    chunks, arrays = work.chunks, (*table,)
    if work.partials is None:
        work.partials = np.empty((work.count, stats.PARTIAL_WORDS + 1), np.int64)
    out, partials = np.empty((9, work.tensors), np.int64), work.partials
    first = 0
    if work.is_large:
        work.share(
            lambda low, high: stats.scan(arrays, divisor, targets, exact, chunks, low, high, partials, _NO_OUTPUT)
        )
        first = work.count
    stats.scan(arrays, divisor, targets, exact, chunks, first, work.count, partials, out)
    return out


def copy_samples(table: HostTable, targets: Int64s, exact: bool) -> None:
    """Copy each tensor's sample, or with `exact` the whole tensor, to its address in `targets`, unless that is 0."""
    samples.copy(table.columns, table.layouts, targets, exact)


def compare(signal: Signal, tables: tuple[Any, ...], pairs: Int64s, divisor: float, adam: Any) -> Floats:
    """Compute a signal for each column of `pairs`, which holds the index of one tensor in each of `tables`."""
    out = np.empty((1 if signal is Signal.AGREEMENT else 2, pairs.shape[1]))
    if signal is Signal.ADAM:
        signals.adam(tables, pairs, divisor, adam[0], adam[1], out)
    else:
        (signals.update if signal is Signal.UPDATE else signals.agreement)(tables, pairs, out)
    return out


def count_labels(values: Int64s, ignored: int, classes: int) -> tuple[float, ...]:
    """Summarise a batch's class labels as `labels.count` does, reusing a buffer for the counts of the classes."""
    counts = _spare_class_counts.pop() if _spare_class_counts else None
    counts = np.zeros(classes, np.int64) if counts is None or counts.size != classes else counts
    summary: tuple[float, ...] = labels.count(values, ignored, counts)
    _spare_class_counts.append(counts)
    return summary


def histograms(table: HostTable, divisor: float) -> Int64s:
    """Return a row of histogram counts for each tensor, laid out as in `bins`, with the loss scale divided out."""
    out = np.empty((table.columns.shape[1], bins.WORDS), np.int64)
    histogram.count(table.columns, table.layouts, divisor, out)
    return out


def adam_histograms(firsts: HostTable, seconds: HostTable, constants: Floats) -> Int64s:
    """Return a row of histogram counts for each parameter's Adam update, given its first and second moments."""
    out = np.empty((firsts.columns.shape[1], bins.WORDS), np.int64)
    histogram.count_adam(*firsts[:2], *seconds[:2], np.ascontiguousarray(constants), out)
    return out


def gram_product(table: HostTable, index: int, scale: float, vector: Floats) -> Floats:
    """Return scale² WᵀW `vector`, where W is the table's tensor `index`, viewed as rows of the vector's length."""
    out = np.zeros(len(vector))
    spectral.gram_product(table.columns, table.layouts, index, scale, vector, np.empty(len(vector)), out)
    return out


def call_each() -> None:
    """Call every kernel with empty input, which loads it from the cache or else compiles it."""
    table, no_places, no_constants = HostTable.of([]), np.empty(0, np.int64), np.empty((4, 0))
    measure(table, 1.0, no_places, False, Work(table, None))
    measure_one(0, 0, F32, np.empty(9, np.int64))
    copy_samples(table, no_places, False)
    for signal, lists in ((Signal.UPDATE, 2), (Signal.AGREEMENT, 2), (Signal.ADAM, 3)):
        compare(signal, (table[:2],) * lists, np.empty((lists, 0), np.int64), 1.0, (no_constants, np.zeros(1)))
    count_labels(no_places, 0, 1)
    histograms(table, 1.0)
    adam_histograms(table, table, no_constants)
    gram_product(HostTable.of([Form(None, F32, 0)]), 0, 1.0, np.zeros(1))
