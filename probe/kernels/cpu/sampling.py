"""Defines a tensor's sample: the elements of a large tensor that the signals are computed from.

The tensor is cut into equal spans, and one run of adjacent elements is taken from each, at an offset that depends on
the element count alone. Runs are taken because memory is fetched by the cache line. Their offsets are scattered because
a fixed stride would see the same few columns of a matrix.
"""

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.schema import SAMPLE
from trainprobe.kernels.cpu.checksum import splitmix

RUN = 16
RUNS = SAMPLE // RUN
# Where each run lies in its span, as a pseudo-random fraction of 2**24.
RUN_OFFSETS = (splitmix(np.arange(RUNS, dtype=np.uint64)) >> np.uint64(40)).astype(np.int64)


def run_starts(numel: int) -> Int64s:
    """Return the index at which each run of sampled elements starts, in a tensor of more than `SAMPLE` elements."""
    edges = np.arange(RUNS + 1) * (numel // RUN) // RUNS
    starts: Int64s = (edges[:-1] + (RUN_OFFSETS * np.diff(edges) >> 24)) * RUN
    return starts


def sampled_elements(numel: int) -> Int64s:
    """Return the indices of the elements that are sampled from a tensor of this size. A small tensor is taken whole."""
    return np.arange(numel) if numel <= SAMPLE else (run_starts(numel)[:, None] + np.arange(RUN)).ravel()
