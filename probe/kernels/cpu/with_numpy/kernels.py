"""The kernels in NumPy, behind the functions that `with_numba.kernels` has too."""

from typing import Any

import numpy as np

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.schema import SAMPLE
from trainprobe.kernels.cpu import bins
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.sampling import sampled_elements
from trainprobe.kernels.cpu.table import HostTable
from trainprobe.kernels.cpu.with_numpy import elements, signals, stats
from trainprobe.kernels.cpu.with_numpy.elements import CHUNK

compare = signals.compare


def measure(table: HostTable, divisor: float, targets: Int64s, exact: bool, work: Any) -> Int64s:
    """Return the statistics, and copy samples as `copy_samples` does."""
    copy_samples(table, targets, exact)
    return stats.measure(table, divisor)


def measure_one(address: int, numel: int, kind: int, out: Int64s) -> None:
    out[:] = stats.measure(HostTable(np.array([[address], [numel], [kind], [t.DENSE]])), 1.0)[:, 0]


def copy_samples(table: HostTable, targets: Int64s, exact: bool) -> None:
    """Copy each tensor's sample, or with `exact` all of it, to its address in `targets`, unless that is 0."""
    wanted = np.flatnonzero(targets)
    for tensor, target in zip(elements.tensors_of(table, wanted), targets[wanted].tolist(), strict=True):
        is_whole = exact or tensor.numel <= SAMPLE
        bits = tensor.between(0, tensor.numel) if is_whole else tensor.take(sampled_elements(tensor.numel))
        elements.memory(target, len(bits), tensor.kind)[:] = bits


def count_labels(values: Int64s, ignored: int, classes: int) -> tuple[float, ...]:
    """Return what `Kernels.count_labels` does."""
    counts, is_class = values != ignored, (values >= 0) & (values < classes)
    counted, wrong = values[counts], np.flatnonzero(counts & ~is_class)
    labels, times = np.unique(values[counts & is_class], return_counts=True)
    top, most = (labels[times.argmax()], times.max()) if len(times) else (0, 0)
    entropy = (times * np.log(len(counted) / times)).sum() / max(len(counted), 1)
    low, high = (counted.min(), counted.max()) if len(counted) else (0, 0)
    return tuple(map(float, (len(counted), len(labels), top, most, entropy, low, high, next(iter(wrong), -1))))


def _tally(values: Floats, out: Int64s) -> None:
    sizes = np.abs(values)
    counted = (sizes > 0) & (sizes < np.inf)
    places = (np.frexp(values[counted])[1] - 1 - bins.LOWEST).clip(0, bins.BINS - 1) + bins.BINS * (values[counted] < 0)
    out[: bins.ZEROS] += np.bincount(places, minlength=bins.ZEROS)
    limits = [
        (counted & (sizes <= under), counted & (sizes >= over))
        for under, over in zip(bins.UNDER, bins.OVER, strict=True)
    ]
    flags = [sizes == 0, np.isnan(sizes), sizes == np.inf, *(some for pair in limits for some in pair)]
    out[bins.ZEROS :] += list(map(np.count_nonzero, flags))


def histograms(table: HostTable, divisor: float) -> Int64s:
    out = np.zeros((table.columns.shape[1], bins.WORDS), np.int64)
    with np.errstate(all="ignore"):
        for tensor, counts in zip(elements.tensors_of(table), out, strict=True):
            counts[bins.ZEROS] = tensor.numel
            for bits, _ in tensor.stored_chunks():
                counts[bins.ZEROS] -= len(bits)
                _tally(elements.values(elements.divided(bits, tensor.kind, divisor), tensor.kind), counts)
    return out


def adam_histograms(firsts: HostTable, seconds: HostTable, constants: Floats) -> Int64s:
    """Count m/(sqrt(v)+epsilon), where the rows of `constants` are the two bias corrections and epsilon. 0/0 is 0."""
    out = np.zeros((firsts.columns.shape[1], bins.WORDS), np.int64)
    for index, moments in enumerate(zip(elements.tensors_of(firsts), elements.tensors_of(seconds), strict=True)):
        first_correction, second_correction, eps = constants[:3, index]
        is_alike = len({(moment.numel, t.is_complex(moment.kind)) for moment in moments}) == 1
        for start in range(0, moments[0].numel if is_alike else 0, CHUNK):
            with np.errstate(all="ignore"):
                m, v = (elements.values(moment.between(start, start + CHUNK), moment.kind) for moment in moments)
                ratios = m * (1 / first_correction) / (np.sqrt(v * (1 / second_correction)) + eps)
                _tally(np.where((m == 0) & (v == 0), 0, ratios), out[index])
    return out


def gram_product(table: HostTable, index: int, scale: float, vector: Floats) -> Floats:
    """Return scale² WᵀW `vector`, where W is one tensor of the table in rows as long as the vector."""
    (tensor,), out = elements.tensors_of(table, [index]), np.zeros(len(vector))
    length = max(CHUNK // len(vector), 1) * len(vector)
    for start in range(0, tensor.numel, length):
        rows = elements.values(tensor.between(start, start + length), tensor.kind).reshape(-1, len(vector)) * scale
        out += np.einsum("ij,i->j", rows, np.einsum("ij,j->i", rows, vector))  # einsum wakes no BLAS threads
    return out
