"""Works out where each element of a list of tensors goes in the matrices that the portable back end reads.

A matrix has a row for each 8 KiB block of the checksum. The lanes (columns) that no element fills hold Inf.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.core.arrays import Int32s, Int64s, repeated_indices
from trainprobe.kernels.cpu.sampling import sampled_elements

FILLER = -1
SAMPLE_LANES = 256  # the width of a row of samples
_MIN_GATHERED_ALONE = 1 << 18  # elements; concatenating larger tensors would cost more than a kernel launch for each


class Piece(NamedTuple):
    """A stretch of a packed matrix: a tensor's elements `start:stop`, or that much padding if `tensor` is FILLER."""

    tensor: int
    start: int
    stop: int
    scattered: Int32s | None = None  # for a slice of columns: each row's origin, and the lanes that it fills


def rows_of(numel: Int64s, positions: Int64s, width: int) -> Int64s:
    """Lay tensors out in matrix rows of `width` lanes, which line up with the checksum's blocks.

    Return a column for each row: its tensor, the index of its first element, its block in the whole (unsharded) tensor,
    and the start and stop of the lanes that it fills.
    """
    first, run, stride, skip = positions
    owners, number = repeated_indices((skip + numel - 1) // run - skip // run + 1)  # a span lies in one run
    first, run, stride, skip, numel = (column[owners] for column in (first, run, stride, skip, numel))
    row = skip // run + number
    begin, end = np.maximum(row * run, skip), np.minimum((row + 1) * run, skip + numel)
    whole_index = first + row * stride + begin - row * run
    span, number = repeated_indices((whole_index + end - begin - 1) // width - whole_index // width + 1)
    whole_index, length = whole_index[span], (end - begin)[span]
    blocks = whole_index // width + number
    lows, highs = np.maximum(whole_index - blocks * width, 0), np.minimum(whole_index + length - blocks * width, width)
    return np.array([owners[span], (begin - skip)[span] + blocks * width + lows - whole_index, blocks, lows, highs])


def pieces_of(rows: Int64s, width: int) -> Iterator[Piece]:
    """Yield the tensor slices and the padding which, concatenated, make the matrix with these rows from `rows_of`."""
    starts = np.flatnonzero(np.diff(rows[0], prepend=-1)).tolist()
    for first, last in zip(starts, [*starts[1:], rows.shape[1]], strict=True):
        owners, sources, _, lows, highs = rows[:, first:last]
        owner, start, stop = int(owners[0]), int(sources[0]), int(sources[-1] + highs[-1] - lows[-1])
        if lows[1:].any() or (highs[:-1] != width).any():
            yield Piece(owner, start, stop, np.array([sources - lows - start, lows, highs], np.int32)[:, :, None])
        else:
            parts = Piece(FILLER, 0, int(lows[0])), Piece(owner, start, stop), Piece(FILLER, int(highs[-1]), width)
            yield from (part for part in parts if part.start < part.stop)


def sample_groups(sizes: list[int], max_elements: int) -> Iterator[slice]:
    """Yield slices of the tensors to concatenate, up to `max_elements`, so that one kernel launch gathers their
    samples.

    A large tensor is in a group of its own.
    """
    start = total = 0
    for index, size in enumerate(sizes):
        is_alone = size >= _MIN_GATHERED_ALONE
        if index > start and (is_alone or total + size > max_elements):
            yield slice(start, index)
            start, total = index, 0
        total += max_elements if is_alone else size
    yield slice(start, len(sizes))


def sample_places(sizes: tuple[int, ...]) -> Int64s:
    """Return the indices of the sampled elements in the concatenation of tensors of these sizes.

    Each tensor's indices are padded to whole rows of `SAMPLE_LANES`, with the index just past the last tensor.
    """
    indices, offset, total = list[Int64s](), 0, sum(sizes)
    for size in sizes:
        sample_indices = offset + sampled_elements(size)
        indices += sample_indices, np.full(-len(sample_indices) % SAMPLE_LANES, total)
        offset += size
    return np.asarray(np.concatenate(indices), np.int32 if total < 2**31 else np.int64)
