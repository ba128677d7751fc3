"""Computes the statistics that are stored of a batch's field. None of them may reveal a sample or a label."""

import math
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.data.draws import Draw
from trainprobe.core.schema.data import FEWEST_SHOWN

_FEWEST_BITS = 96  # a checksum is a weighted sum of 64 bits, which can be solved for elements that hold little more
_BITS_OF_A_REAL = 8  # at least, as in bf16


def batch_values(
    stats: Int64s | None, bad_row: int | None, drawn_row: int | None, draw: Draw | None
) -> tuple[Any, ...]:
    """Return the columns of `batches` from `numel` to `bad_sample`."""
    if stats is None:
        return (None,) * 11
    numel, _, _, _, _, nans, infs, zeros, checksum = stats.tolist()
    bad_row = bad_row if nans + infs else None
    sample = None if bad_row is None or draw is None else draw.sample_in(bad_row, drawn_row)
    if (finite := numel - nans - infs) < FEWEST_SHOWN:
        return numel, None, None, None, None, nans, infs, None, None, bad_row, sample
    floats = stats[schema.MIN : schema.NANS].view(np.float64).tolist()
    is_safe = floats[0] == floats[1] or _bits_in(finite, zeros, *floats) >= _FEWEST_BITS
    return numel, *floats, nans, infs, zeros, checksum if is_safe else None, bad_row, sample


def _bits_in(count: int, zeros: int, low: float, high: float, mean: float, norm: float) -> float:
    """Return a low estimate of the bits of information that the elements hold beyond their statistics."""
    span = high - low
    variance, max_variance = max(norm * norm / count - mean * mean, 0.0), (mean - low) * (high - mean)
    if not math.isfinite(span * span + variance):
        return 0.0
    has_two_values = variance >= max_variance * (1 - 1e-4)
    if not has_two_values and not (low.is_integer() and high.is_integer()):
        return (count - zeros) * _BITS_OF_A_REAL
    # Most labels may be the ignored index, or padding. By Cauchy-Schwarz, at least this share differs from an extreme.
    share = min(gap * gap / (variance + gap * gap or 1.0) for gap in (mean - low, high - mean))
    return share * count * math.log2((1.0 if has_two_values else span) / share) if share else 0.0
