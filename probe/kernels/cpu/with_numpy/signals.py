"""The signals, in float64. A complex element counts as its two parts, and results are NaN where nothing is usable."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.source import Signal
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numpy import elements
from trainprobe.kernels.cpu.with_numpy.elements import CHUNK


def _batches(tables: tuple[Any, ...], pairs: Int64s) -> Iterator[tuple[list[int], Int64s, tuple[int, ...], list[Any]]]:
    """Yield chunks that are joined: each one's pair and size, and for each list their kind and their bits."""
    owners, chunks, size, kinds = list[int](), list[list[Any]](), 0, tuple[int, ...]()

    def batch() -> tuple[list[int], Int64s, tuple[int, ...], list[Any]]:
        joined = list(map(np.concatenate, zip(*chunks, strict=True)))
        return owners, np.array([len(chunk[0]) for chunk in chunks]), kinds, joined

    for index, tensors in enumerate(zip(*map(elements.tensors_of, tables, pairs), strict=True)):
        own_kinds = tuple([tensor.kind for tensor in tensors])
        for start in range(0, tensors[0].numel, CHUNK):
            if owners and (own_kinds != kinds or size >= CHUNK):
                yield batch()
                owners, chunks, size = [], [], 0
            owners.append(index)
            chunks.append([tensor.between(start, start + CHUNK) for tensor in tensors])
            size, kinds = size + len(chunks[-1][0]), own_kinds
    if owners:
        yield batch()


def _norms(values: Floats, sizes: Int64s) -> list[Any]:
    """Return the norm and the count of each chunk's finite values."""
    starts, usable = sizes.cumsum() - sizes, np.isfinite(values)
    values = np.abs(np.where(usable, values, 0))
    scale = np.maximum(np.maximum.reduceat(values, starts), 1e-300)
    squares = np.add.reduceat(np.square(values / scale.repeat(sizes)), starts)
    return [np.sqrt(squares) * scale, np.add.reduceat(usable, starts, dtype=np.int64)]


def compare(signal: Signal, tables: tuple[Any, ...], pairs: Int64s, divisor: float, adam: Any) -> Floats:
    norms, counts = np.zeros((2, 2, pairs.shape[1]))
    with np.errstate(all="ignore"):
        for owners, sizes, kinds, bits in _batches(tables, pairs):
            values, starts = list(map(elements.values, bits, kinds)), sizes.cumsum() - sizes
            parts = sizes * (1 + t.is_complex(kinds[0]))
            if signal is Signal.UPDATE:
                before, after = (array.view(f"u{min(array.itemsize, 8)}").reshape(len(array), -1) for array in bits)
                unmoved = np.add.reduceat((before == after).all(axis=1), starts, dtype=np.int64)
                series = [_norms(values[1] - values[0], parts), [0, unmoved]]
            elif signal is Signal.AGREEMENT:
                product = np.sign(values[0]) * np.sign(values[1]) * (np.isfinite(values[0]) & np.isfinite(values[1]))
                flags = np.abs(product) > 0, product > 0
                series = [[0, np.add.reduceat(some, parts.cumsum() - parts, dtype=np.int64)] for some in flags]
            else:
                series = _of_adam(values, parts, divisor if kinds[0] in (t.F32, t.F64) else 1.0, adam, owners)
            for row, (norm, count) in enumerate(series):
                np.hypot.at(norms[row], owners, norm)
                np.add.at(counts[row], owners, count)
        return concluded(signal, norms, counts, tables[0][0][t.NUMEL, pairs[0]])


def _of_adam(values: list[Floats], sizes: Int64s, divisor: float, adam: Any, owners: list[int]) -> list[list[Any]]:
    (gradient, first, second), (beta1, beta2, eps, counter) = values, adam[0][:, owners]
    updates, eps = adam[1][counter.astype(np.int64)], eps.repeat(sizes)
    root = np.sqrt(second / (1 - beta2**updates).repeat(sizes))
    root[np.isinf(root)] = np.nan
    update = first / (1 - beta1**updates).repeat(sizes) / (root + eps)
    return [_norms(update, sizes), _norms(gradient / divisor / np.where(root < eps, eps, root), sizes)]


def concluded(signal: Signal, norms: Any, counts: Any, numel: Int64s) -> Floats:
    """Make a signal's rows from the norms and counts of its two series, which are on the first axis."""
    if signal is Signal.UPDATE:
        return np.array([np.where(counts[0], norms[0], np.nan), counts[1] / numel])
    return np.asarray(counts[1:] / counts[0] if signal is Signal.AGREEMENT else norms / np.sqrt(counts), np.float64)
