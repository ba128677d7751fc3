"""The entry points of the NumPy kernels. `with_numba.kernels` has the same functions."""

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
    """Return a column of statistics for each tensor in the table, and copy the samples as `copy_samples` does."""
    copy_samples(table, targets, exact)
    return stats.measure(table, divisor)


def measure_one(address: int, numel: int, kind: int, out: Int64s) -> None:
    """Write the statistics of one contiguous tensor into `out`."""
    out[:] = stats.measure(HostTable(np.array([[address], [numel], [kind], [t.DENSE]])), 1.0)[:, 0]


def copy_samples(table: HostTable, targets: Int64s, exact: bool) -> None:
    """Copy each tensor's sample, or with `exact` the whole tensor, to its address in `targets`, unless that is 0."""
    wanted = np.flatnonzero(targets)
    for tensor, target in zip(elements.tensors_of(table, wanted), targets[wanted].tolist(), strict=True):
        is_whole = exact or tensor.numel <= SAMPLE
        bits = tensor.between(0, tensor.numel) if is_whole else tensor.take(sampled_elements(tensor.numel))
        elements.memory(target, len(bits), tensor.kind)[:] = bits


def count_labels(values: Int64s, ignored: int, classes: int) -> tuple[float, ...]:
    """Summarise a batch's class labels, leaving out those that equal `ignored`.

    Return the number of labels, the number of distinct classes, the commonest class and its count, the entropy, the
    smallest and largest label, and the position of the first invalid label (or -1).
    """
    is_counted, is_class = values != ignored, (values >= 0) & (values < classes)
    counted, invalid = values[is_counted], np.flatnonzero(is_counted & ~is_class)
    labels, frequencies = np.unique(values[is_counted & is_class], return_counts=True)
    top_label, top_count = (labels[frequencies.argmax()], frequencies.max()) if len(frequencies) else (0, 0)
    entropy = (frequencies * np.log(len(counted) / frequencies)).sum() / max(len(counted), 1)
    low, high = (counted.min(), counted.max()) if len(counted) else (0, 0)
    return tuple(
        map(float, (len(counted), len(labels), top_label, top_count, entropy, low, high, next(iter(invalid), -1)))
    )


def _add_to_histogram(values: Floats, out: Int64s) -> None:
    """Add `values` to the histogram row `out`: its bins, and its counts of zeros, NaN, Inf, underflow and overflow."""
    magnitudes = np.abs(values)
    counted = (magnitudes > 0) & (magnitudes < np.inf)
    bin_indices = (np.frexp(values[counted])[1] - 1 - bins.LOWEST).clip(0, bins.BINS - 1) + bins.BINS * (
        values[counted] < 0
    )
    out[: bins.ZEROS] += np.bincount(bin_indices, minlength=bins.ZEROS)
    limits = [
        (counted & (magnitudes <= under), counted & (magnitudes >= over))
        for under, over in zip(bins.UNDER, bins.OVER, strict=True)
    ]
    flags = [magnitudes == 0, np.isnan(magnitudes), magnitudes == np.inf, *(mask for pair in limits for mask in pair)]
    out[bins.ZEROS :] += list(map(np.count_nonzero, flags))


def histograms(table: HostTable, divisor: float) -> Int64s:
    """Return a row of histogram counts for each tensor, laid out as in `bins`, with the loss scale divided out."""
    out = np.zeros((table.columns.shape[1], bins.WORDS), np.int64)
    with np.errstate(all="ignore"):
        for tensor, counts in zip(elements.tensors_of(table), out, strict=True):
            counts[bins.ZEROS] = tensor.numel
            for bits, _ in tensor.stored_chunks():
                counts[bins.ZEROS] -= len(bits)
                _add_to_histogram(elements.values(elements.divided(bits, tensor.kind, divisor), tensor.kind), counts)
    return out


def adam_histograms(firsts: HostTable, seconds: HostTable, constants: Floats) -> Int64s:
    """Return a row of histogram counts for each parameter's Adam update, m/(sqrt(v)+epsilon), with 0/0 taken as 0.

    The rows of `constants` are the two bias corrections and epsilon.
    """
    out = np.zeros((firsts.columns.shape[1], bins.WORDS), np.int64)
    for index, moments in enumerate(zip(elements.tensors_of(firsts), elements.tensors_of(seconds), strict=True)):
        first_correction, second_correction, eps = constants[:3, index]
        moments_match = len({(moment.numel, t.is_complex(moment.kind)) for moment in moments}) == 1
        for start in range(0, moments[0].numel if moments_match else 0, CHUNK):
            with np.errstate(all="ignore"):
                m, v = (elements.values(moment.between(start, start + CHUNK), moment.kind) for moment in moments)
                ratios = m * (1 / first_correction) / (np.sqrt(v * (1 / second_correction)) + eps)
                _add_to_histogram(np.where((m == 0) & (v == 0), 0, ratios), out[index])
    return out


def gram_product(table: HostTable, index: int, scale: float, vector: Floats) -> Floats:
    """Return scale² WᵀW `vector`, where W is the table's tensor `index`, viewed as rows of the vector's length."""
    (tensor,), out = elements.tensors_of(table, [index]), np.zeros(len(vector))
    length = max(CHUNK // len(vector), 1) * len(vector)
    for start in range(0, tensor.numel, length):
        rows = elements.values(tensor.between(start, start + length), tensor.kind).reshape(-1, len(vector)) * scale
        out += np.einsum("ij,i->j", rows, np.einsum("ij,j->i", rows, vector))  # einsum wakes no BLAS threads
    return out
