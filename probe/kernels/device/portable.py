"""Statistics and signals from a framework's own operations, for any device.

Tensors are packed into matrices, and each operation works on a whole one, so launches follow bytes and not tensors.
Each element meets only float32 arithmetic. Ascend has nothing fast that is wider.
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
from trainprobe.kernels.device.backend import INFINITY_BITS, Backend, FloatPart, adam_table, concluded, signal_decoders
from trainprobe.kernels.device.channel import Channel, Decoder
from trainprobe.kernels.device.packing import FILLER, SAMPLE_LANES, Piece
from trainprobe.kernels.part import Compare

LARGEST = float(np.finfo(np.float32).max)
_INFINITIES = {"float32": INFINITY_BITS, "bfloat16": 0x7F80, "float16": 0x7C00}
_LANES = 2048  # of a row of floats
_AN_INF = 4096.0  # a NaN counts 1, so that one exact sum has both counts
_DIGITS = 16


def _key_digits() -> Int64s:
    """Each byte's weight in a block's checksum, in digits of base 16 from -8 to 7.

    A block's bytes times one column of them is under 2^24, so a matrix product in float32 is exact.
    """
    places = np.arange(checksum.BLOCK_BYTES, dtype=np.uint64)
    weights = checksum.KEYS[places // 4].astype(np.uint64) << np.uint64(8) * (places % np.uint64(4))
    shifts = np.arange(0, 4 * _DIGITS, 4, dtype=np.uint64)
    raised = weights + np.uint64(0x8888888888888888)
    digits: Int64s = (raised[:, None] >> shifts & np.uint64(15)).astype(np.int64) - 8
    return digits


class Portable(Backend):
    name = "portable"

    def __init__(self, arrays: Arrays) -> None:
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
        return _PortablePart(self, forms, positions, channel)


class _PortablePart(FloatPart):
    """Its samples are a matrix, in which each tensor has whole rows. The lanes that no element fills hold NaN."""

    backend: Portable

    def __init__(self, backend: Portable, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._width = checksum.BLOCK_BYTES // self.item_size
        self._rows, most = (
            packing.rows_of(self.numel, self.positions, self._width),
            self.arrays.matrix_size // self._width,
        )
        spans = (self._rows[:, start : start + most] for start in range(0, self._rows.shape[1], most))
        self._matrices = [list(packing.pieces_of(span, self._width)) for span in spans]
        self._sizes, self.sample_rows = self.numel.tolist(), -(-self.sampled // SAMPLE_LANES)
        self._sample_groups = list(packing.sample_groups(self._sizes, self.arrays.matrix_size))
        self.sample_starts = (self.sample_rows.cumsum() - self.sample_rows) * SAMPLE_LANES
        self._decoder = Decoder(lambda rows: list(map(self._finished, rows)))

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        by = None if divisor == 1 else self.divisor_tensor(divisor)
        with self.arrays.quietly():
            flats = self.arrays.flats(tensors)
            return self._stats(flats, addresses, by) if wants_stats else None, self._samples(
                flats, by
            ) if sampling else None

    def _stats(self, flats: list[Any], addresses: list[int], divisor: Any) -> Lazy[Int64s]:
        arrays, floats, products = self.arrays, [], []
        scratch = [arrays.scratch(min(self._rows.shape[1] * self._width, arrays.matrix_size)) for _ in range(3)]
        for pieces in self._matrices:
            parts, address = self._parts(pieces, flats), addresses[pieces[0].tensor]
            is_borrowed = len(parts) == 1 and address and not address % 4 and not pieces[0].start % 2
            matrix = parts[0] if is_borrowed else arrays.cat(parts)
            matrix = matrix if divisor is None else matrix / divisor
            products.append(arrays.view(self._products(matrix, scratch), "float32"))
            floats.append(self._reduced(matrix, scratch))
        return self.channel.fetch(arrays.cat([*floats, *products]), self._decoder)

    def _parts(self, pieces: Sequence[Piece], flats: list[Any]) -> list[Any]:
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

    def _products(self, matrix: Any, scratch: list[Any]) -> Any:
        arrays = self.arrays
        if arrays.multiplies_int8:
            return arrays.int8_product(matrix, self.backend.digits, scratch[0]).reshape(-1)
        data = arrays.view(matrix, "uint8")
        step = (
            arrays.matrix_size // checksum.BLOCK_BYTES * checksum.BLOCK_BYTES
        )  # as floats, the bytes take four times the room
        parts = (arrays.floats(data[at : at + step], None) for at in range(0, data.shape[0], step))
        return arrays.cat(
            [arrays.product(one.reshape(-1, checksum.BLOCK_BYTES), self.backend.digits).reshape(-1) for one in parts]
        )

    def _reduced(self, matrix: Any, scratch: list[Any]) -> Any:
        """Seven numbers for each row of floats, as `_finished` takes them."""
        arrays, count = self.arrays, matrix.shape[0]
        wide, spare, clean = (None if one is None else one[:count].reshape(-1, _LANES) for one in scratch)
        values = arrays.floats(matrix.reshape(-1, _LANES), wide)
        low = arrays.row_min(arrays.replaced(values, LARGEST, LARGEST, spare))
        high = arrays.row_max(spare := arrays.replaced(values, -LARGEST, -LARGEST, spare))
        others = arrays.nonzero_flags(spare).sum(1)
        clean, marked = arrays.replaced(values, 0.0, 0.0, clean), arrays.replaced(values, 1.0, _AN_INF, spare)
        marked -= clean
        # Each row is scaled to about 1, so that its squares neither overflow nor vanish.
        scale = 1 / arrays.where(high > -low, high, -low).clamp(2.0**-126, 2.0**126)
        clean *= scale.reshape(-1, 1)
        columns = high, low, others, marked.sum(1), scale, *arrays.row_sums_and_norms(clean)
        return arrays.stack(columns).reshape(-1)

    def _finished(self, data: Bytes) -> Int64s:
        (owners, _, blocks, lows, highs), filler = self._rows, self.backend.filler_sums[self.dtype]
        floats, products = np.split(data, [len(data) - 4 * _DIGITS * len(owners)])
        found = floats.view(np.float32).reshape(len(owners), -1, 7).T  # a block of 16-bit elements is two rows
        bits = np.ascontiguousarray(found[:2]).view(np.int32).astype(np.int64)
        keys = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * np.array([1, -1])[:, None, None]
        others, marks, scale, total, norm = found[2:].astype(np.float64)
        (infs, nans), lanes = np.divmod(marks.astype(np.int64), int(_AN_INF)), _LANES * len(others)
        digits = products.view(np.int32 if self.arrays.multiplies_int8 else np.float32).reshape(-1, _DIGITS)
        weighed = ((digits.astype(np.int64) + self.backend.offsets) << np.arange(0, 4 * _DIGITS, 4)).sum(1)
        weighed = (weighed - (filler[-1] - (filler[highs] - filler[lows]))) * checksum.block_weights(blocks)
        counts = [nans.sum(0), infs.sum(0) - (lanes - (highs - lows)), lanes - others.sum(0).astype(np.int64), weighed]
        sums = np.array([total / scale, (norm / scale) ** 2]).sum(1)
        return concluded(self.numel, owners, keys.max(1), sums, np.array(counts))

    def _samples(self, flats: list[Any], divisor: Any) -> Any:
        arrays, parts = self.arrays, []
        for span in self._sample_groups:
            sizes = tuple(self._sizes[span])
            is_whole = len(sizes) == 1 and not self.sampled[span.start] % SAMPLE_LANES
            joined = flats[span.start] if is_whole else arrays.cat([*flats[span], self.backend.nans[self.dtype]])
            parts.append(arrays.take(arrays.view(joined, f"int{8 * self.item_size}"), self.backend.places(sizes)))
        values = arrays.floats(arrays.view(arrays.cat(parts), self.dtype), None).reshape(-1, SAMPLE_LANES)
        return values if divisor is None else values / divisor

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        return _Comparer(parts, pairs)


class _Comparer:
    def __init__(self, parts: Sequence[_PortablePart], pairs: Int64s) -> None:
        self._arrays, self._channel = parts[0].arrays, parts[0].channel
        rows, sampled = parts[0].sample_rows[pairs[0]], parts[0].sampled[pairs[0]]
        self._owners, numbers = repeated_indices(rows)
        self._decoders = signal_decoders(rows.cumsum() - rows, sampled, rows * SAMPLE_LANES - sampled)
        self._rows = []  # to take from each list's samples, or None for all
        for part, positions in zip(parts, pairs, strict=True):
            wanted = (part.sample_starts[positions] // SAMPLE_LANES)[self._owners] + numbers
            is_all = np.array_equal(wanted, np.arange(part.sample_rows.sum()))
            self._rows.append(None if is_all else self._arrays.upload(wanted.astype(np.int32)))
        self._constants: tuple[Floats | None, list[Any]] = None, []

    def __call__(self, signal: Signal, samples: Sequence[Any], adam: Any) -> Lazy[Floats]:
        arrays = self._arrays
        with arrays.quietly():
            first, second, *third = (
                matrix if rows is None else arrays.take(matrix, rows)
                for matrix, rows in zip(samples, self._rows, strict=True)
            )
            if signal is Signal.UPDATE:
                change = self._series(second - first)
                columns = [
                    *change,
                    *change[:2],
                    self._count(arrays.view(first, "int32") == arrays.view(second, "int32")),
                ]
            elif signal is Signal.AGREEMENT:
                signs = arrays.replaced(first, 0.0, 0.0, None).sign() * arrays.replaced(second, 0.0, 0.0, None).sign()
                columns = [self._count(signs != 0)] * 3 + [self._count(signs > 0)] * 3
            else:
                columns = self._of_adam(first, second, third[0], *adam)
            return self._channel.fetch(arrays.stack(columns).reshape(-1), self._decoders[signal])

    def _of_adam(self, gradient: Any, first: Any, second: Any, constants: Floats, counts: Any) -> list[Any]:
        arrays = self._arrays
        if self._constants[0] is not constants:
            *floats, counters = adam_table(constants)[self._owners].T
            self._constants = (
                constants,
                list(map(arrays.upload, [*np.array(floats)[..., None], counters.astype(np.int32)])),
            )
        log_beta1, log_beta2, eps, counters = self._constants[1]
        updates = arrays.take(counts, counters).clamp(1.0).reshape(-1, 1)
        root = second.sqrt() / (-(updates * log_beta2).expm1()).sqrt()
        root = arrays.replaced(root, float("nan"), float("nan"), None)
        update = first / -(updates * log_beta1).expm1() / (root + eps)
        return [*self._series(update), *self._series(gradient / arrays.where(root < eps, eps, root))]

    def _series(self, values: Any) -> list[Any]:
        """Return each row's scale, and the scaled squares and the count of its finite values."""
        sizes = abs(values)
        finite = self._arrays.replaced(sizes, 0.0, 0.0, None)
        scale = 1 / self._arrays.row_max(finite).clamp(2.0**-126, 2.0**126)
        scaled = finite * scale.reshape(-1, 1)
        return [scale, (scaled * scaled).sum(1), self._count(sizes <= LARGEST)]

    def _count(self, flags: Any) -> Any:
        return self._arrays.cast(flags, "float32").sum(1)
