"""The portable back end, which computes statistics and signals with a framework's own operations, on any device.

Tensors are packed into matrices, and each operation works on a whole matrix, so the number of kernel launches grows
with the bytes and not with the tensors. Elements meet only float32 arithmetic, as Ascend has nothing wider that is
fast.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core.arrays import Floats, Int64s, repeated_indices
from trainprobe.core.lazy import Lazy
from trainprobe.core.source import Sampling, Signal
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu.table import Form
from trainprobe.kernels.device import packing
from trainprobe.kernels.device.arrays import Arrays, Bytes
from trainprobe.kernels.device.backend import (
    INFINITY_BITS,
    Backend,
    FloatPart,
    adam_table,
    merge_span_stats,
    signal_decoders,
)
from trainprobe.kernels.device.channel import Channel, Decoder
from trainprobe.kernels.device.packing import FILLER, SAMPLE_LANES, Piece
from trainprobe.kernels.part import Compare

LARGEST = float(np.finfo(np.float32).max)
_INFINITIES = {"float32": INFINITY_BITS, "bfloat16": 0x7F80, "float16": 0x7C00}
_LANES = 2048  # the width of a row of floats
_INF_MARK = 4096.0  # an Inf counts this much and a NaN counts 1, so that one exact sum holds both counts
_DIGITS = 16


def _key_digits() -> Int64s:
    """Return the checksum weight of each byte of a block, as a row of 16 digits in base 16 that run from -8 to 7.

    A block's bytes times one column of digits is under 2^24, so a matrix product in float32 is exact.
    """
    places = np.arange(checksum.BLOCK_BYTES, dtype=np.uint64)
    weights = checksum.KEYS[places // 4].astype(np.uint64) << np.uint64(8) * (places % np.uint64(4))
    shifts = np.arange(0, 4 * _DIGITS, 4, dtype=np.uint64)
    raised = weights + np.uint64(0x8888888888888888)
    digits: Int64s = (raised[:, None] >> shifts & np.uint64(15)).astype(np.int64) - 8
    return digits


class Portable(Backend):
    """The back end that uses only the operations of `Arrays`, and so runs on any device."""

    name = "portable"

    def __init__(self, arrays: Arrays) -> None:
        """Upload the constants that all parts share: checksum digits, lane indices, and Inf and NaN for padding."""
        super().__init__(arrays)
        digits = _key_digits()
        self.digits = arrays.upload(digits.astype(np.int8 if arrays.multiplies_int8 else np.float32))
        self.offsets = 128 * digits.sum(0) * arrays.multiplies_int8  # bytes are made signed by taking 128 off
        self.lanes = arrays.upload(np.arange(checksum.BLOCK_BYTES // 2, dtype=np.int32))
        self.places = lru_cache(1024)(lambda sizes: arrays.upload(packing.sample_places(sizes)))
        self.filler = lru_cache(4096)(lambda dtype, start, stop: self.fillers[dtype][start:stop])
        self.fillers, self.filler_sums, self.nans = {}, {}, {}
        for dtype, bits in _INFINITIES.items():
            size = 4 if dtype == "float32" else 2
            lanes = np.arange(checksum.BLOCK_BYTES // size)
            self.fillers[dtype] = arrays.view(arrays.upload(np.full(len(lanes), bits, f"i{size}")), dtype)
            self.nans[dtype] = arrays.view(arrays.upload(np.full(1, -1, f"i{size}")), dtype)
            weights = checksum.KEYS[lanes * size // 4].astype(np.int64) << 8 * (lanes * size % 4)
            self.filler_sums[dtype] = np.append(0, (weights * bits).cumsum())

    def part(self, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> FloatPart:
        """Return a plan for reading tensors of one dtype by packing them into matrices."""
        return _PortablePart(self, forms, positions, channel)


class _PortablePart(FloatPart):
    """The portable back end's plan for tensors of one dtype.

    Its samples are a matrix, in which each tensor has whole rows. The lanes that no element fills hold NaN.
    """

    backend: Portable

    def __init__(self, backend: Portable, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._width = checksum.BLOCK_BYTES // self.item_size
        self._rows, rows_per_matrix = (
            packing.rows_of(self.numel, self.positions, self._width),
            self.arrays.matrix_size // self._width,
        )
        spans = (
            self._rows[:, start : start + rows_per_matrix] for start in range(0, self._rows.shape[1], rows_per_matrix)
        )
        self._matrices = [list(packing.pieces_of(span, self._width)) for span in spans]
        self._sizes, self.sample_rows = self.numel.tolist(), -(-self.sampled // SAMPLE_LANES)
        self._sample_groups = list(packing.sample_groups(self._sizes, self.arrays.matrix_size))
        self.sample_starts = (self.sample_rows.cumsum() - self.sample_rows) * SAMPLE_LANES
        self._decoder = Decoder(lambda rows: list(map(self._decode_stats, rows)))

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        """Measure and sample the tensors on the device, and return lazy statistics and samples, or None for each."""
        loss_scale = None if divisor == 1 else self.divisor_tensor(divisor)
        with self.arrays.quietly():
            flats = self.arrays.flats(tensors)
            return self._measure(flats, addresses, loss_scale) if wants_stats else None, self._take_samples(
                flats, loss_scale
            ) if sampling else None

    def _measure(self, flats: list[Any], addresses: list[int], divisor: Any) -> Lazy[Int64s]:
        """Pack the flat tensors into matrices, reduce each on the device, and return the tensors' lazy statistics."""
        arrays, floats, products = self.arrays, [], []
        scratch = [arrays.scratch(min(self._rows.shape[1] * self._width, arrays.matrix_size)) for _ in range(3)]
        for pieces in self._matrices:
            parts, address = self._piece_tensors(pieces, flats), addresses[pieces[0].tensor]
            reads_in_place = len(parts) == 1 and address and not address % 4 and not pieces[0].start % 2
            matrix = parts[0] if reads_in_place else arrays.cat(parts)
            matrix = matrix if divisor is None else matrix / divisor
            products.append(arrays.view(self._checksum_products(matrix, scratch), "float32"))
            floats.append(self._reduce_rows(matrix, scratch))
        return self.channel.fetch(arrays.cat([*floats, *products]), self._decoder)

    def _piece_tensors(self, pieces: Sequence[Piece], flats: list[Any]) -> list[Any]:
        """Return a flat device tensor for each piece of a matrix: a slice of a tensor, or padding."""
        arrays, dtype, width, parts = self.arrays, self.dtype, self._width, list[Any]()
        for tensor, start, stop, scattered in pieces:
            if tensor == FILLER:
                parts += (self.backend.filler(dtype, start, stop),)
                continue
            part = flats[tensor] if stop - start == self._sizes[tensor] else flats[tensor][start:stop]
            if scattered is not None:  # moved as integers, which every device can gather
                (origin, low, high), lanes, bits = (
                    arrays.upload(scattered),
                    self.backend.lanes[:width],
                    f"int{8 * self.item_size}",
                )
                taken = arrays.take(arrays.view(part, bits), (origin + lanes).clamp(0, stop - start - 1).reshape(-1))
                filler = arrays.view(self.backend.fillers[dtype], bits)
                part = arrays.where((lanes >= low) & (lanes < high), taken.reshape(-1, width), filler)
                part = arrays.view(part.reshape(-1), dtype)
            parts += (part,)
        return parts

    def _checksum_products(self, matrix: Any, scratch: list[Any]) -> Any:
        """Multiply each 8 KiB block's bytes by the digits of their checksum weights, and return the flat products."""
        arrays = self.arrays
        if arrays.multiplies_int8:
            return arrays.int8_product(matrix, self.backend.digits, scratch[0]).reshape(-1)
        data = arrays.view(matrix, "uint8")
        # As floats, the bytes take four times the memory, so they are converted in slices.
        step = arrays.matrix_size // checksum.BLOCK_BYTES * checksum.BLOCK_BYTES
        parts = (arrays.floats(data[start : start + step], None) for start in range(0, data.shape[0], step))
        return arrays.cat(
            [
                arrays.product(byte_floats.reshape(-1, checksum.BLOCK_BYTES), self.backend.digits).reshape(-1)
                for byte_floats in parts
            ]
        )

    def _reduce_rows(self, matrix: Any, scratch: list[Any]) -> Any:
        """Reduce each row of `_LANES` elements to seven float32 numbers, for `_decode_stats`.

        They are the finite maximum and minimum, the nonzero count, the packed NaN and Inf counts, a scale, and the
        scaled sum and norm.
        """
        arrays, count = self.arrays, matrix.shape[0]
        wide, spare, clean = (None if buffer is None else buffer[:count].reshape(-1, _LANES) for buffer in scratch)
        values = arrays.floats(matrix.reshape(-1, _LANES), wide)
        low = arrays.row_min(arrays.replaced(values, LARGEST, LARGEST, spare))
        high = arrays.row_max(spare := arrays.replaced(values, -LARGEST, -LARGEST, spare))
        nonzeros = arrays.nonzero_flags(spare).sum(1)
        clean, marked = arrays.replaced(values, 0.0, 0.0, clean), arrays.replaced(values, 1.0, _INF_MARK, spare)
        marked -= clean
        # Each row is scaled to about 1, so that its squares neither overflow nor vanish.
        scale = 1 / arrays.where(high > -low, high, -low).clamp(2.0**-126, 2.0**126)
        clean *= scale.reshape(-1, 1)
        columns = high, low, nonzeros, marked.sum(1), scale, *arrays.row_sums_and_norms(clean)
        return arrays.stack(columns).reshape(-1)

    def _decode_stats(self, data: Bytes) -> Int64s:
        """Turn the bytes that `_measure` sent to the host into a column of statistics for each tensor."""
        (owners, _, blocks, lows, highs), filler = self._rows, self.backend.filler_sums[self.dtype]
        floats, products = np.split(data, [len(data) - 4 * _DIGITS * len(owners)])
        reduced = floats.view(np.float32).reshape(len(owners), -1, 7).T  # a block of 16-bit elements is two rows
        bits = np.ascontiguousarray(reduced[:2]).view(np.int32).astype(np.int64)
        keys = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * np.array([1, -1])[:, None, None]
        nonzeros, marks, scale, total, norm = reduced[2:].astype(np.float64)
        (infs, nans), lanes = np.divmod(marks.astype(np.int64), int(_INF_MARK)), _LANES * len(nonzeros)
        digits = products.view(np.int32 if self.arrays.multiplies_int8 else np.float32).reshape(-1, _DIGITS)
        weighted = ((digits.astype(np.int64) + self.backend.offsets) << np.arange(0, 4 * _DIGITS, 4)).sum(1)
        weighted = (weighted - (filler[-1] - (filler[highs] - filler[lows]))) * checksum.block_weights(blocks)
        counts = [
            nans.sum(0),
            infs.sum(0) - (lanes - (highs - lows)),
            lanes - nonzeros.sum(0).astype(np.int64),
            weighted,
        ]
        sums = np.array([total / scale, (norm / scale) ** 2]).sum(1)
        return merge_span_stats(self.numel, owners, keys.max(1), sums, np.array(counts))

    def _take_samples(self, flats: list[Any], divisor: Any) -> Any:
        """Gather the tensors' samples into one unscaled float32 matrix on the device."""
        arrays, parts = self.arrays, []
        for span in self._sample_groups:
            sizes = tuple(self._sizes[span])
            is_whole = len(sizes) == 1 and not self.sampled[span.start] % SAMPLE_LANES
            joined = flats[span.start] if is_whole else arrays.cat([*flats[span], self.backend.nans[self.dtype]])
            parts.append(arrays.take(arrays.view(joined, f"int{8 * self.item_size}"), self.backend.places(sizes)))
        values = arrays.floats(arrays.view(arrays.cat(parts), self.dtype), None).reshape(-1, SAMPLE_LANES)
        return values if divisor is None else values / divisor

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        """Return a function that computes a signal on the device, for the tensors that `pairs` matches up."""
        return _Comparer(parts, pairs)


class _Comparer:
    """Computes signals from the portable back end's sample matrices, on the device."""

    def __init__(self, parts: Sequence[_PortablePart], pairs: Int64s) -> None:
        self._arrays, self._channel = parts[0].arrays, parts[0].channel
        rows, sampled = parts[0].sample_rows[pairs[0]], parts[0].sampled[pairs[0]]
        self._owners, numbers = repeated_indices(rows)
        self._decoders = signal_decoders(rows.cumsum() - rows, sampled, rows * SAMPLE_LANES - sampled)
        self._rows = []  # the rows to take from each list's samples, or None for all
        for part, positions in zip(parts, pairs, strict=True):
            wanted = (part.sample_starts[positions] // SAMPLE_LANES)[self._owners] + numbers
            is_all = np.array_equal(wanted, np.arange(part.sample_rows.sum()))
            self._rows.append(None if is_all else self._arrays.upload(wanted.astype(np.int32)))
        self._constants: tuple[Floats | None, list[Any]] = None, []

    def __call__(self, signal: Signal, samples: Sequence[Any], adam: Any) -> Lazy[Floats]:
        """Reduce each row of the paired samples on the device, and return the signal's lazy values."""
        arrays = self._arrays
        with arrays.quietly():
            first, second, *third = (
                matrix if rows is None else arrays.take(matrix, rows)
                for matrix, rows in zip(samples, self._rows, strict=True)
            )
            if signal is Signal.UPDATE:
                change = self._scaled_squares(second - first)
                columns = [
                    *change,
                    *change[:2],
                    self._count_per_row(arrays.view(first, "int32") == arrays.view(second, "int32")),
                ]
            elif signal is Signal.AGREEMENT:
                signs = arrays.replaced(first, 0.0, 0.0, None).sign() * arrays.replaced(second, 0.0, 0.0, None).sign()
                columns = [self._count_per_row(signs != 0)] * 3 + [self._count_per_row(signs > 0)] * 3
            else:
                columns = self._adam_columns(first, second, third[0], *adam)
            return self._channel.fetch(arrays.stack(columns).reshape(-1), self._decoders[signal])

    def _adam_columns(self, gradient: Any, first: Any, second: Any, constants: Floats, counts: Any) -> list[Any]:
        """Return `_scaled_squares` of Adam's update, and then of the gradient over the root of its second moment."""
        arrays = self._arrays
        if self._constants[0] is not constants:
            *floats, counters = adam_table(constants)[self._owners].T
            self._constants = (
                constants,
                list(map(arrays.upload, [*np.array(floats)[..., None], counters.astype(np.int32)])),
            )
        log_beta1, log_beta2, eps, counters = self._constants[1]
        step_counts = arrays.take(counts, counters).clamp(1.0).reshape(-1, 1)
        root = second.sqrt() / (-(step_counts * log_beta2).expm1()).sqrt()
        root = arrays.replaced(root, float("nan"), float("nan"), None)
        update = first / -(step_counts * log_beta1).expm1() / (root + eps)
        return [*self._scaled_squares(update), *self._scaled_squares(gradient / arrays.where(root < eps, eps, root))]

    def _scaled_squares(self, values: Any) -> list[Any]:
        """Return, for each row, a scale, the sum of squares of its scaled finite values, and their count."""
        magnitudes = abs(values)
        finite = self._arrays.replaced(magnitudes, 0.0, 0.0, None)
        scale = 1 / self._arrays.row_max(finite).clamp(2.0**-126, 2.0**126)
        scaled = finite * scale.reshape(-1, 1)
        return [scale, (scaled * scaled).sum(1), self._count_per_row(magnitudes <= LARGEST)]

    def _count_per_row(self, flags: Any) -> Any:
        """Return the number of true flags in each row, as float32."""
        return self._arrays.cast(flags, "float32").sum(1)
