"""Helpers that reduce a tensor, or the statistics of many tensors, to a single number."""

import math
import numbers
from itertools import compress
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.interrupts import own_faults

_LEAST_BITS, _MOST_BITS = np.array([1e-300, 1e300]).view(np.int64).tolist()


def number_or_none(value: Any) -> float | None:
    """Return a real number, or the one that a single-element tensor or array holds, as a float; otherwise None."""
    try:
        number = value.item() if hasattr(value, "item") else value
        return float(number) if isinstance(number, (float, int, numbers.Number)) else None  # type: ignore[arg-type]
    except own_faults():  # if the user's object raises anything, it is not a number
        return None


def weights_checksum(stats: Int64s) -> int:
    """Return the sum of the checksums in an array of tensor statistics."""
    return int(np.add.reduce(stats[schema.CHECKSUM]))


def global_norm(blocks: list[Int64s]) -> float | None:
    """Return the overall L2 norm of tensors from their statistics.

    The norm is NaN or Inf if an element is, and None if there is no tensor.
    """
    stats = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1) if blocks else None
    if stats is None or not stats.size:
        return None
    if np.count_nonzero(stats[schema.NANS : schema.ZEROS]):
        return math.nan if stats[schema.NANS].any() else math.inf
    return math.hypot(*compress(stats[schema.NORM].view(np.float64).tolist(), stats[schema.NUMEL].tolist()))


def shorten(values: Floats) -> Any:
    """Round float64 values to 24 significant bits, which halves a row's size on disk."""
    bits = np.ascontiguousarray(values).view(np.int64)
    is_ordinary = ((bits & 0x7FFFFFFFFFFFFFFF) - _LEAST_BITS).view(np.uint64) < _MOST_BITS - _LEAST_BITS
    return np.where(is_ordinary, (bits + (1 << 28)) & -(1 << 29), bits).view(np.float64)
