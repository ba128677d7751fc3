"""The tables that the Triton kernels take, and their launches: one for all tensors of a list that have one type."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s, repeated_indices
from trainprobe.core.lazy import Lazy
from trainprobe.core.source import Sampling, Signal
from trainprobe.kernels.cpu import checksum, sampling
from trainprobe.kernels.cpu.table import UNKNOWN, Form
from trainprobe.kernels.device.arrays import Arrays, Bytes
from trainprobe.kernels.device.backend import SIGNAL_WORDS, Backend, FloatPart, adam_table, concluded, signal_decoders
from trainprobe.kernels.device.channel import Channel, Decoder
from trainprobe.kernels.device.fused import kernels, wide_scan
from trainprobe.kernels.part import Compare

MOST_PROGRAMS = 65_535  # in one launch, on Ascend
CUDA_OPTIONS = {"num_warps": wide_scan.WARPS, "enable_fp_fusion": True, "maxnreg": 64}
ROCM_OPTIONS = {"num_warps": wide_scan.WARPS // 2, "enable_fp_fusion": True}  # its warps are twice as wide
_RESULT_BYTES = 64
_ENOUGH_CHUNKS = 4096  # to keep a device busy. More would only add to the results that go to the host
_KEPT_OFFSETS = 4  # an allocator may give the gradients a few sets of addresses in turn


class Triton(Backend):
    name = "triton"
    is_narrow = False
    chunk_blocks = 32, 240  # the least and the most. A chunk's counts have 20 bits

    def __init__(self, arrays: Arrays, options: dict[str, Any]) -> None:
        super().__init__(arrays)
        self.options = options
        keys = checksum.KEYS.view(np.int32)
        # By the size of an element. The narrow scan takes a key for each element, and the wide one for each word.
        self.keys = {size: arrays.upload(keys.repeat(4 // size if self.is_narrow else 1)) for size in (2, 4)}

    def reads_in_place(self, form: Form) -> bool:
        """A strided tensor may have three axes, as one that is channels-last has, and must fit int32 offsets."""
        axes, sizes, strides = form.layout[0], form.layout[1::2], form.layout[2::2]
        return not self.is_narrow and 0 < axes <= 3 and max(form.numel, int(np.dot(sizes, strides))) < 2**31

    def part(self, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> FloatPart:
        return _TritonPart(self, forms, positions, channel)


class TritonAscend(Triton):
    name = "triton-ascend"
    is_narrow = True
    chunk_blocks = 32, 32  # each lane adds in float32, which holds so many terms well


def backend_for(platform: str, arrays: Arrays) -> Triton:
    if platform == "ascend":
        return TritonAscend(arrays, {})
    return Triton(arrays, ROCM_OPTIONS if platform == "rocm" else CUDA_OPTIONS)


class _TritonPart(FloatPart):
    backend: Triton

    def __init__(self, backend: Triton, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._copies = forms[0].layout == UNKNOWN
        is_strided = not self._copies and any(form.layout for form in forms)
        self.sample_starts, self._sample_bytes = self.sampled.cumsum() - self.sampled, 4 * int(self.sampled.sum())
        self._owners, chunks = self._chunks()
        sizes, size_numbers = np.unique(self.numel, return_inverse=True)
        large = sizes > schema.SAMPLE
        tensors = np.zeros((len(forms), 8), np.int64)
        tensors[:, :3].T[:] = self.numel, self.sample_starts, (large.cumsum() - 1)[size_numbers] * sampling.RUNS
        if is_strided:
            tensors[:, 3:] = [_axes(form) for form in forms]
        tables = chunks.ravel(), tensors.ravel(), *map(sampling.run_starts, sizes[large].tolist())
        self._tables = self.arrays.upload(np.concatenate(tables))
        start, keys = self.arrays.address(self._tables), self.arrays.address(backend.keys[self.item_size])
        self._fixed = start, start + chunks.nbytes, start + chunks.nbytes + tensors.nbytes, keys
        self._traits, self._counts = (is_strided, backend.is_narrow), (len(chunks), len(forms))
        self._offsets: dict[bytes, Any] = {}
        self._addresses: list[int] = []
        self._offsets_address = 0
        self._decoder = Decoder(self._decode)

    def _chunks(self) -> tuple[Int64s, Int64s]:
        """Return each chunk's tensor, and the table of chunks."""
        width = checksum.BLOCK_BYTES // self.item_size
        blocks = np.clip(self.numel.sum() // width // _ENOUGH_CHUNKS, *self.backend.chunk_blocks)
        length = blocks * np.minimum(self.positions[1], width)
        owners, numbers = repeated_indices(-(-self.numel // length))
        start = numbers * length[owners]
        stop = np.minimum(start + length[owners], self.numel[owners])
        return owners, np.stack([owners, start, stop, *self.positions[:, owners]], axis=1)

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        arrays, (chunks, count) = self.arrays, self._counts
        by = None if divisor == 1 else self.divisor_tensor(divisor)
        if self._copies:
            with arrays.quietly():
                tensors = arrays.flats(tensors)
            addresses = list(map(arrays.address, tensors))
        chunks = chunks if wants_stats else 0
        with arrays.launching():
            if not self._offsets_address or (count > 1 and addresses != self._addresses):
                self._point(addresses)
            out = arrays.empty(chunks * _RESULT_BYTES) if wants_stats else self._tables  # or any that is not used
            samples = arrays.empty(self._sample_bytes) if sampling else out
            given = map(arrays.address, (out if by is None else by, out, samples))
            arguments = chunks, *self._fixed, self._offsets_address, addresses[0], *given, self.dtype, by is not None
            programs = chunks + (count if sampling else 0)
            _launch(kernels.read, programs, self.backend.options, *arguments, *self._traits)
        stats = self.channel.add(out, chunks * _RESULT_BYTES, self._decoder) if wants_stats else None
        return stats, samples if sampling else None

    def _point(self, addresses: list[int]) -> None:
        """Addresses are kept as offsets from the first, so that a single tensor needs no upload when it moves."""
        offsets = np.array(addresses, np.int64) - addresses[0]
        if (key := offsets.tobytes()) not in self._offsets:
            if len(self._offsets) == _KEPT_OFFSETS:
                del self._offsets[next(iter(self._offsets))]
            self._offsets[key] = self.arrays.upload(offsets)
        self._addresses, self._offsets_address = addresses, self.arrays.address(self._offsets[key])

    def _decode(self, data: Bytes) -> Any:
        words = data.view(np.int64).reshape(len(data), -1, 8).transpose(2, 0, 1)
        if self.backend.is_narrow:
            total, scale, squares, _ = data.view(np.float32).reshape(len(data), -1, 16)[..., 4:8].transpose(2, 0, 1)
            sums = np.array([total / (scale := scale.astype(np.float64)), squares / (scale * scale)])
        else:
            sums = words[2:4].view(np.float64)
        return concluded(self.numel, self._owners, words[:2], sums, words[4:]).swapaxes(0, 1)

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        return _Comparer(parts, pairs)


class _Comparer:
    def __init__(self, parts: Sequence[_TritonPart], pairs: Int64s) -> None:
        self._arrays, self._channel, self._options = parts[0].arrays, parts[0].channel, parts[0].backend.options
        sampled = parts[0].sampled[pairs[0]]
        owners, numbers = repeated_indices(rows := -(-sampled // kernels.SIGNAL_LANES))
        table, offsets = np.zeros((5, len(owners)), np.int64), numbers * kernels.SIGNAL_LANES
        table[:2] = np.minimum(sampled[owners] - offsets, kernels.SIGNAL_LANES), owners
        for index, part in enumerate(parts):
            table[2 + index] = part.sample_starts[pairs[index]][owners] + offsets
        self._rows, self._count = self._arrays.upload(table.T.ravel()), len(owners)
        self._decoders = signal_decoders(rows.cumsum() - rows, sampled)
        self._constants: tuple[Floats | None, Any] = None, None

    def __call__(self, signal: Signal, samples: Sequence[Any], adam: Any) -> Lazy[Floats]:
        arrays, size = self._arrays, 4 * SIGNAL_WORDS * self._count
        with arrays.launching():
            out = arrays.empty(size)
            if adam is not None and self._constants[0] is not adam[0]:
                self._constants = adam[0], arrays.upload(adam_table(adam[0]))
            more = (out, out, out) if adam is None else (self._constants[1], adam[1])
            addresses = map(arrays.address, (self._rows, out, *samples, *more))
            _launch(kernels.compare, self._count, self._options, *addresses, int(signal))
        return self._channel.add(out, size, self._decoders[signal])


def _launch(kernel: Any, programs: int, options: dict[str, Any], *arguments: Any) -> None:
    for first in range(0, programs, MOST_PROGRAMS):
        count = programs - first if programs - first < MOST_PROGRAMS else MOST_PROGRAMS
        kernel.run(first, *arguments, grid=(count,), warmup=False, **options)


def _axes(form: Form) -> tuple[int, ...]:
    """Return the size and stride of the two inner axes, and the stride of the outer one."""
    axes = (*(form.layout[1:] or (form.numel, 1)), 1, 0, 1, 0)
    return *axes[:4], axes[5]
