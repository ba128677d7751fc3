"""Which elements of a large tensor the signals look at.

The tensor is cut into equal spans, and one run of neighbours is taken from each, at a place that depends on the element
count alone. They are runs because memory is fetched by the cache line. Their places are scattered because a fixed
stride would see the same few columns of a matrix.
"""

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.schema import SAMPLE
from trainprobe.kernels.cpu.checksum import splitmix

RUN = 16
RUNS = SAMPLE // RUN
CHANCES = (splitmix(np.arange(RUNS, dtype=np.uint64)) >> np.uint64(40)).astype(np.int64)


def run_starts(numel: int) -> Int64s:
    """Return the first element of each run in a tensor of more than `SAMPLE` elements."""
    edges = np.arange(RUNS + 1) * (numel // RUN) // RUNS
    starts: Int64s = (edges[:-1] + (CHANCES * np.diff(edges) >> 24)) * RUN
    return starts


def sampled_elements(numel: int) -> Int64s:
    """Return the indices of a tensor's sample, which is all of a small tensor."""
    return np.arange(numel) if numel <= SAMPLE else (run_starts(numel)[:, None] + np.arange(RUN)).ravel()
