"""The bins of a histogram: one for each sign and binary exponent, the same for every tensor, so that counts add up."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s

LOWEST, BINS = -150, 279  # float32's range, and one bin at each end for all that lies beyond it
# A result is the positive bins, the negative ones, these counts, and one count for each of the limits.
ZEROS, NANS, INFS, FIRST_LIMIT = range(2 * BINS, 2 * BINS + 4)
WORDS = FIRST_LIMIT + 6
# For fp16, fp8 e4m3 and fp8 e5m2: the largest magnitude that rounds to zero, and the least that rounds out of range.
UNDER = (2.0**-25, 2.0**-10, 2.0**-17)
OVER = (65520.0, math.nextafter(464.0, math.inf), 61440.0)


def trimmed(counts: Int64s) -> Iterator[tuple[Any, ...]]:
    """Yield each tensor's columns of `histograms`, from `numel` on, without the empty bins at both ends."""
    bins = counts[:, :ZEROS].reshape(-1, 2, BINS)
    used = bins.any(axis=1)
    starts = used.argmax(axis=1)
    stops = np.where(used.any(axis=1), BINS - used[:, ::-1].argmax(axis=1), 0)
    totals = counts[:, :FIRST_LIMIT].sum(axis=1).tolist()
    for own, start, stop, numel, rest in zip(
        bins, starts.tolist(), stops.tolist(), totals, counts[:, ZEROS:].tolist(), strict=True
    ):
        shares = [count / numel if numel else None for count in rest[3:]]
        yield numel, *rest[:3], start + LOWEST if stop else 0, *own[:, start:stop].copy(), *shares
