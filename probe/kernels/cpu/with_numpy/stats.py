"""Computes the statistics of a list of tensors. The chunks of small tensors are concatenated and reduced together."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.scalars import shorten
from trainprobe.core.shards import WHOLE_TENSOR_POSITION
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.table import HostTable
from trainprobe.kernels.cpu.with_numpy import elements

_KEYS = checksum.KEYS[:-1].astype(np.int64)
# the checksum weights of a tensor's first 16 blocks
_FIRST_WEIGHTS = np.outer(checksum.block_weights(np.arange(16)), _KEYS).ravel()
_Chunk = tuple[int, Any, int]  # its tensor's index, its bits, and their contribution to the checksum


def _partial_checksum(bits: Any, where: int | Int64s, position: list[int] | None) -> Any:
    """Return what these elements add to their tensor's checksum.

    `where` is the first element's index, or an array of every index. `position` is a shard's `Shard.position`.
    """
    if position is None and isinstance(where, int) and not bits.nbytes % 4:
        words = bits.view(np.uint32)
        if not where and len(words) <= len(_FIRST_WEIGHTS):
            return _FIRST_WEIGHTS[: len(words)].dot(words)
        if not len(words) % checksum.BLOCK_WORDS:
            sums = np.einsum("ij,j->i", words.reshape(-1, checksum.BLOCK_WORDS), _KEYS)
            return sums @ checksum.block_weights(where * bits.itemsize // checksum.BLOCK_BYTES + np.arange(len(sums)))
    first, run, stride, skip = position or WHOLE_TENSOR_POSITION
    rows, columns = np.divmod(skip + (where + np.arange(len(bits)) if isinstance(where, int) else where), run)
    byte_offsets = ((first + rows * stride + columns) * bits.itemsize)[:, None] + np.arange(0, bits.itemsize, 4)
    words, byte_in_word = np.divmod(byte_offsets.ravel(), 4)
    weights = _KEYS[words % checksum.BLOCK_WORDS] * checksum.block_weights(words // checksum.BLOCK_WORDS)
    return (bits.view(f"u{min(bits.itemsize, 4)}").astype(np.int64) << 8 * byte_in_word) @ weights


def _batches(table: HostTable, divisor: float) -> Iterator[tuple[int, list[_Chunk]]]:
    """Cut the tensors into unscaled, checksummed chunks, and yield them in order, in batches of one dtype."""
    chunks, size, kind = list[_Chunk](), 0, t.F32
    shards = table.positions.T.tolist()
    for index, tensor in enumerate(elements.tensors_of(table)):
        position = shards[index] if shards and tuple(shards[index]) != WHOLE_TENSOR_POSITION else None
        for bits, where in tensor.stored_chunks():
            if chunks and (tensor.kind != kind or size >= elements.CHUNK):
                yield kind, chunks
                chunks, size = [], 0
            bits, kind = elements.divided(bits, tensor.kind, divisor), tensor.kind
            chunks.append((index, bits, _partial_checksum(bits, where, position)))
            size += len(bits)
    if chunks:
        yield kind, chunks


def _chunk_stats(kind: int, chunks: list[_Chunk]) -> Int64s:
    """Return a column of statistics for each chunk. All chunks have the dtype `kind`."""
    _, bits, checksums = zip(*chunks, strict=True)
    values = elements.values(bits[0] if len(bits) == 1 else np.concatenate(bits), kind)
    if t.is_complex(kind):
        real, imaginary = values[::2], values[1::2]
        values = np.where(np.isnan(real) | np.isnan(imaginary), np.nan, np.hypot(real, imaginary))
    out = np.zeros((len(schema.STAT_VALUES), len(chunks)), np.int64)
    out[schema.NUMEL], out[schema.CHECKSUM] = list(map(len, bits)), checksums
    sizes = out[schema.NUMEL]
    starts = sizes.cumsum() - sizes
    if np.count_nonzero(is_zero := values == 0):
        out[schema.ZEROS] = np.add.reduceat(is_zero, starts, dtype=np.int32)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    if not np.isfinite(high - low).all():
        out[schema.NANS : schema.ZEROS] = np.add.reduceat([np.isnan(values), np.isinf(values)], starts, 1, np.int64)
        values[~np.isfinite(values)] = np.nan  # a quiet one: `fmin` does not pass over a signalling NaN
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        values[np.isnan(values)] = 0
    scale: Any = 1.0
    if kind in (t.F64, t.C128):  # their squares may leave the range of float64
        scale = np.where((largest := np.fmax(-low, high)) > 0, largest, 1.0)
        values /= scale.repeat(sizes)
    mean = np.add.reduceat(values, starts) / (sizes - out[schema.NANS] - out[schema.INFS]) * scale
    norm = np.sqrt(np.add.reduceat(np.square(values, out=values), starts)) * scale
    out[schema.MIN : schema.NANS].view(np.float64)[:] = low, high, mean, norm
    return out


def merge_parts(parts: Int64s, owners: Any, numel: Int64s) -> Int64s:
    """Merge the statistics of tensors' parts into one column for each tensor. Elements in no part count as zeros.

    `owners` has the index of each part's tensor. A part's checksum is its weighted sum, without the term for `numel`.
    """
    out = np.zeros((len(schema.STAT_VALUES), len(numel)), np.int64)
    np.add.at(out.T, owners, parts.T)
    absent, finite = numel - out[schema.NUMEL], numel - out[schema.NANS] - out[schema.INFS]
    out[schema.NUMEL] = numel
    out[schema.ZEROS] += absent
    out[schema.CHECKSUM] += numel * checksum.PER_ELEMENT
    floats, part_floats = np.zeros((4, len(numel))), parts[schema.MIN : schema.NANS].view(np.float64)
    low, high, mean, norm = floats
    floats[:2] = np.where(absent, 0.0, np.nan)
    part_finite = parts[schema.NUMEL] - parts[schema.NANS] - parts[schema.INFS]
    np.fmin.at(low, owners, part_floats[0])
    np.fmax.at(high, owners, part_floats[1])
    np.add.at(mean, owners, np.where(part_finite, part_floats[2] * (part_finite / np.maximum(finite[owners], 1)), 0))
    np.hypot.at(norm, owners, np.where(part_finite, part_floats[3], 0))
    floats[2:] = shorten(floats[2:])
    np.clip(mean, low, high, out=mean)
    out[schema.MIN : schema.NANS] = np.where(finite, floats, np.nan).view(np.int64)
    return out


def measure(table: HostTable, divisor: float) -> Int64s:
    """Return a column of statistics for each tensor in the table, with the loss scale `divisor` divided out."""
    owners, parts = list[int](), [np.empty((len(schema.STAT_VALUES), 0), np.int64)]
    with np.errstate(all="ignore"):
        for kind, chunks in _batches(table, divisor):
            owners += [owner for owner, _, _ in chunks]
            parts.append(_chunk_stats(kind, chunks))
        return merge_parts(np.concatenate(parts, axis=1), np.array(owners, np.int64), table.columns[t.NUMEL])
