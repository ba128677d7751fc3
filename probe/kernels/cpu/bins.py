"""Defines the histogram bins: one for each sign and binary exponent. All tensors share them, so counts add up."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s

LOWEST, BINS = -150, 279  # float32's range, and one bin at each end for all that lies beyond it
# A tensor's row of counts has the positive bins, the negative bins, these three counts, and one for each limit below.
ZEROS, NANS, INFS, FIRST_LIMIT = range(2 * BINS, 2 * BINS + 4)
WORDS = FIRST_LIMIT + 6
# For fp16, fp8 e4m3 and fp8 e5m2: the largest magnitude that rounds to zero, and the least that rounds out of range.
UNDER = (2.0**-25, 2.0**-10, 2.0**-17)
OVER = (65520.0, math.nextafter(464.0, math.inf), 61440.0)


def trimmed(counts: Int64s) -> Iterator[tuple[Any, ...]]:
    """Convert each tensor's row of counts into its `histograms` columns from `numel` on, without empty bins at the
    ends.
    """
    bins = counts[:, :ZEROS].reshape(-1, 2, BINS)
    used = bins.any(axis=1)
    starts = used.argmax(axis=1)
    stops = np.where(used.any(axis=1), BINS - used[:, ::-1].argmax(axis=1), 0)
    totals = counts[:, :FIRST_LIMIT].sum(axis=1).tolist()
    for tensor_bins, start, stop, numel, other_counts in zip(
        bins, starts.tolist(), stops.tolist(), totals, counts[:, ZEROS:].tolist(), strict=True
    ):
        limit_fractions = [count / numel if numel else None for count in other_counts[3:]]
        yield (
            numel,
            *other_counts[:3],
            start + LOWEST if stop else 0,
            *tensor_bins[:, start:stop].copy(),
            *limit_fractions,
        )
