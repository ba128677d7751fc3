"""Computes the signals (weight update, sign agreement and Adam's RMS values) from samples, in float64.

A complex element counts as its two parts. A result is NaN where no element is usable.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.source import Signal
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numpy import elements
from trainprobe.kernels.cpu.with_numpy.elements import CHUNK


def _batches(tables: tuple[Any, ...], pairs: Int64s) -> Iterator[tuple[list[int], Int64s, tuple[int, ...], list[Any]]]:
    """Cut the paired tensors into chunks, and yield them concatenated into batches of one dtype for each list.

    A batch is each chunk's pair index, each chunk's size, each list's kind, and each list's concatenated bits.
    """
    owners, chunks, size, kinds = list[int](), list[list[Any]](), 0, tuple[int, ...]()

    def batch() -> tuple[list[int], Int64s, tuple[int, ...], list[Any]]:
        """Concatenate the chunks collected so far into one batch."""
        joined = list(map(np.concatenate, zip(*chunks, strict=True)))
        return owners, np.array([len(chunk[0]) for chunk in chunks]), kinds, joined

    for index, tensors in enumerate(zip(*map(elements.tensors_of, tables, pairs), strict=True)):
        pair_kinds = tuple([tensor.kind for tensor in tensors])
        for start in range(0, tensors[0].numel, CHUNK):
            if owners and (pair_kinds != kinds or size >= CHUNK):
                yield batch()
                owners, chunks, size = [], [], 0
            owners.append(index)
            chunks.append([tensor.between(start, start + CHUNK) for tensor in tensors])
            size, kinds = size + len(chunks[-1][0]), pair_kinds
    if owners:
        yield batch()


def _norms_and_counts(values: Floats, sizes: Int64s) -> list[Any]:
    """Return the L2 norm and the count of the finite values in each chunk. `sizes` has the chunks' lengths."""
    starts, usable = sizes.cumsum() - sizes, np.isfinite(values)
    values = np.abs(np.where(usable, values, 0))
    scale = np.maximum(np.maximum.reduceat(values, starts), 1e-300)
    squares = np.add.reduceat(np.square(values / scale.repeat(sizes)), starts)
    return [np.sqrt(squares) * scale, np.add.reduceat(usable, starts, dtype=np.int64)]


def compare(signal: Signal, tables: tuple[Any, ...], pairs: Int64s, divisor: float, adam: Any) -> Floats:
    """Compute a signal for each column of `pairs`, which holds the index of one tensor in each of `tables`.

    The result has the rows that `Signal` describes, and a column for each pair.
    """
    norms, counts = np.zeros((2, 2, pairs.shape[1]))
    with np.errstate(all="ignore"):
        for owners, sizes, kinds, bits in _batches(tables, pairs):
            values, starts = list(map(elements.values, bits, kinds)), sizes.cumsum() - sizes
            value_counts = sizes * (1 + t.is_complex(kinds[0]))
            if signal is Signal.UPDATE:
                before, after = (array.view(f"u{min(array.itemsize, 8)}").reshape(len(array), -1) for array in bits)
                unmoved = np.add.reduceat((before == after).all(axis=1), starts, dtype=np.int64)
                series = [_norms_and_counts(values[1] - values[0], value_counts), [0, unmoved]]
            elif signal is Signal.AGREEMENT:
                product = np.sign(values[0]) * np.sign(values[1]) * (np.isfinite(values[0]) & np.isfinite(values[1]))
                flags = np.abs(product) > 0, product > 0
                series = [
                    [0, np.add.reduceat(mask, value_counts.cumsum() - value_counts, dtype=np.int64)] for mask in flags
                ]
            else:
                series = _adam_series(
                    values, value_counts, divisor if kinds[0] in (t.F32, t.F64) else 1.0, adam, owners
                )
            for row, (norm, count) in enumerate(series):
                np.hypot.at(norms[row], owners, norm)
                np.add.at(counts[row], owners, count)
        return signal_values(signal, norms, counts, tables[0][0][t.NUMEL, pairs[0]])


def _adam_series(values: list[Floats], sizes: Int64s, divisor: float, adam: Any, owners: list[int]) -> list[list[Any]]:
    """Return each chunk's norm and count for Adam's update, and for the gradient over the root of its second moment."""
    (gradient, first_moment, second_moment), (beta1, beta2, eps, counter) = values, adam[0][:, owners]
    step_counts, eps = adam[1][counter.astype(np.int64)], eps.repeat(sizes)
    root = np.sqrt(second_moment / (1 - beta2**step_counts).repeat(sizes))
    root[np.isinf(root)] = np.nan
    update = first_moment / (1 - beta1**step_counts).repeat(sizes) / (root + eps)
    return [
        _norms_and_counts(update, sizes),
        _norms_and_counts(gradient / divisor / np.where(root < eps, eps, root), sizes),
    ]


def signal_values(signal: Signal, norms: Any, counts: Any, numel: Int64s) -> Floats:
    """Turn each pair's accumulated norms and counts into the final values of a signal: norms, fractions or RMS values.

    A signal accumulates two series of values, which are on the first axis of `norms` and `counts`.
    """
    if signal is Signal.UPDATE:
        return np.array([np.where(counts[0], norms[0], np.nan), counts[1] / numel])
    return np.asarray(counts[1:] / counts[0] if signal is Signal.AGREEMENT else norms / np.sqrt(counts), np.float64)
