"""Where each element of a list of tensors goes in the matrices that the portable back end reads.

A matrix has a row for each 8 KiB block of the checksum. The lanes that no element fills hold Inf.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.core.arrays import Int32s, Int64s, repeated_indices
from trainprobe.kernels.cpu.sampling import sampled_elements

FILLER = -1
SAMPLE_LANES = 256  # of a row of samples
_GATHERED_ALONE = 1 << 18  # elements. To join larger tensors would cost more than a launch for each


class Piece(NamedTuple):
    """The elements `start:stop` of a tensor, or that many of the filler."""

    tensor: int
    start: int
    stop: int
    scattered: Int32s | None = None  # for a slice of columns: each row's origin, and the lanes that it fills


def rows_of(numel: Int64s, positions: Int64s, width: int) -> Int64s:
    """For each row: its tensor, its first element there, its block in the whole tensor, and the lanes that it fills."""
    first, run, stride, skip = positions
    owners, number = repeated_indices((skip + numel - 1) // run - skip // run + 1)  # a span lies in one run
    first, run, stride, skip, numel = (column[owners] for column in (first, run, stride, skip, numel))
    row = skip // run + number
    begin, end = np.maximum(row * run, skip), np.minimum((row + 1) * run, skip + numel)
    home = first + row * stride + begin - row * run
    span, number = repeated_indices((home + end - begin - 1) // width - home // width + 1)
    home, length = home[span], (end - begin)[span]
    blocks = home // width + number
    lows, highs = np.maximum(home - blocks * width, 0), np.minimum(home + length - blocks * width, width)
    return np.array([owners[span], (begin - skip)[span] + blocks * width + lows - home, blocks, lows, highs])


def pieces_of(rows: Int64s, width: int) -> Iterator[Piece]:
    """Those that make a matrix of these rows, end to end."""
    starts = np.flatnonzero(np.diff(rows[0], prepend=-1)).tolist()
    for first, last in zip(starts, [*starts[1:], rows.shape[1]], strict=True):
        owners, sources, _, lows, highs = rows[:, first:last]
        owner, start, stop = int(owners[0]), int(sources[0]), int(sources[-1] + highs[-1] - lows[-1])
        if lows[1:].any() or (highs[:-1] != width).any():
            yield Piece(owner, start, stop, np.array([sources - lows - start, lows, highs], np.int32)[:, :, None])
        else:
            parts = Piece(FILLER, 0, int(lows[0])), Piece(owner, start, stop), Piece(FILLER, int(highs[-1]), width)
            yield from (part for part in parts if part.start < part.stop)


def sample_groups(sizes: list[int], most: int) -> Iterator[slice]:
    """Spans of tensors that are joined, so that one launch gathers all their samples."""
    start = total = 0
    for index, size in enumerate(sizes):
        is_alone = size >= _GATHERED_ALONE
        if index > start and (is_alone or total + size > most):
            yield slice(start, index)
            start, total = index, 0
        total += most if is_alone else size
    yield slice(start, len(sizes))


def sample_places(sizes: tuple[int, ...]) -> Int64s:
    """Return where the samples of tensors that lie end to end are. Each is padded with the place after the last."""
    places, offset, total = list[Int64s](), 0, sum(sizes)
    for size in sizes:
        own = offset + sampled_elements(size)
        places += own, np.full(-len(own) % SAMPLE_LANES, total)
        offset += size
    return np.asarray(np.concatenate(places), np.int32 if total < 2**31 else np.int64)
