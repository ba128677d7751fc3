"""Builds the tables that the Triton kernels take, and makes one launch for all of a list's tensors of a dtype."""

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
from trainprobe.kernels.device.backend import (
    SIGNAL_WORDS,
    Backend,
    FloatPart,
    adam_table,
    merge_span_stats,
    signal_decoders,
)
from trainprobe.kernels.device.channel import Channel, Decoder
from trainprobe.kernels.device.fused import kernels, wide_scan
from trainprobe.kernels.part import Compare

MAX_PROGRAMS = 65_535  # in one launch, on Ascend
CUDA_OPTIONS = {"num_warps": wide_scan.WARPS, "enable_fp_fusion": True, "maxnreg": 64}
ROCM_OPTIONS = {"num_warps": wide_scan.WARPS // 2, "enable_fp_fusion": True}  # its warps are twice as wide
_RESULT_BYTES = 64
_ENOUGH_CHUNKS = 4096  # to keep a device busy. More would only add to the results that go to the host
_MAX_CACHED_OFFSETS = 4  # an allocator may give the gradients a few sets of addresses in turn


class Triton(Backend):
    """The back end that runs the fused Triton kernels, with the wide scan for CUDA and ROCm."""

    name = "triton"
    is_narrow = False
    chunk_blocks = 32, 240  # the fewest and the most 8 KiB blocks in a chunk; a chunk's counts have 20 bits

    def __init__(self, arrays: Arrays, options: dict[str, Any]) -> None:
        super().__init__(arrays)
        self.options = options
        keys = checksum.KEYS.view(np.int32)
        # Checksum keys by element size. The narrow scan takes a key for each element, and the wide scan one for each
        # word.
        self.keys = {size: arrays.upload(keys.repeat(4 // size if self.is_narrow else 1)) for size in (2, 4)}

    def reads_in_place(self, form: Form) -> bool:
        """Return whether a strided tensor needs no copy: up to three axes (as in channels-last) and int32 offsets.

        The narrow scan reads no strided tensors.
        """
        axes, sizes, strides = form.layout[0], form.layout[1::2], form.layout[2::2]
        return not self.is_narrow and 0 < axes <= 3 and max(form.numel, int(np.dot(sizes, strides))) < 2**31

    def part(self, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> FloatPart:
        """Return a plan for reading tensors of one dtype with one Triton kernel launch."""
        return _TritonPart(self, forms, positions, channel)


class TritonAscend(Triton):
    """The Triton back end for Ascend NPUs, which uses the narrow scan."""

    name = "triton-ascend"
    is_narrow = True
    chunk_blocks = 32, 32  # each lane sums in float32, which stays accurate for this many terms


def backend_for(platform: str, arrays: Arrays) -> Triton:
    """Return the Triton back end for a platform: "ascend", "rocm", or otherwise CUDA."""
    if platform == "ascend":
        return TritonAscend(arrays, {})
    return Triton(arrays, ROCM_OPTIONS if platform == "rocm" else CUDA_OPTIONS)


class _TritonPart(FloatPart):
    """The Triton back end's plan for tensors of one dtype. It keeps the kernel's tables on the device."""

    backend: Triton

    def __init__(self, backend: Triton, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._needs_copies = forms[0].layout == UNKNOWN
        is_strided = not self._needs_copies and any(form.layout for form in forms)
        self.sample_starts, self._sample_bytes = self.sampled.cumsum() - self.sampled, 4 * int(self.sampled.sum())
        self._owners, chunks = self._chunk_table()
        sizes, size_numbers = np.unique(self.numel, return_inverse=True)
        large = sizes > schema.SAMPLE
        tensors = np.zeros((len(forms), 8), np.int64)
        tensors[:, :3].T[:] = self.numel, self.sample_starts, (large.cumsum() - 1)[size_numbers] * sampling.RUNS
        if is_strided:
            tensors[:, 3:] = [_strided_axes(form) for form in forms]
        tables = chunks.ravel(), tensors.ravel(), *map(sampling.run_starts, sizes[large].tolist())
        self._tables = self.arrays.upload(np.concatenate(tables))
        start, keys = self.arrays.address(self._tables), self.arrays.address(backend.keys[self.item_size])
        self._table_addresses = start, start + chunks.nbytes, start + chunks.nbytes + tensors.nbytes, keys
        self._kernel_flags, self._counts = (is_strided, backend.is_narrow), (len(chunks), len(forms))
        self._offsets: dict[bytes, Any] = {}
        self._addresses: list[int] = []
        self._offsets_address = 0
        self._decoder = Decoder(self._decode_stats)

    def _chunk_table(self) -> tuple[Int64s, Int64s]:
        """Cut the tensors into chunks, one for each Triton program. Return each chunk's tensor, and the table of
        chunks.
        """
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
        """Launch the kernel that measures and samples the tensors. Return lazy statistics and samples, or None for
        each.
        """
        arrays, (chunks, count) = self.arrays, self._counts
        loss_scale = None if divisor == 1 else self.divisor_tensor(divisor)
        if self._needs_copies:
            with arrays.quietly():
                tensors = arrays.flats(tensors)
            addresses = list(map(arrays.address, tensors))
        chunks = chunks if wants_stats else 0
        with arrays.launching():
            if not self._offsets_address or (count > 1 and addresses != self._addresses):
                self._set_addresses(addresses)
            # any tensor will do as a placeholder
            out = arrays.empty(chunks * _RESULT_BYTES) if wants_stats else self._tables
            samples = arrays.empty(self._sample_bytes) if sampling else out
            buffers = map(arrays.address, (out if loss_scale is None else loss_scale, out, samples))
            arguments = (
                chunks,
                *self._table_addresses,
                self._offsets_address,
                addresses[0],
                *buffers,
                self.dtype,
                loss_scale is not None,
            )
            programs = chunks + (count if sampling else 0)
            _launch(kernels.read, programs, self.backend.options, *arguments, *self._kernel_flags)
        stats = self.channel.add(out, chunks * _RESULT_BYTES, self._decoder) if wants_stats else None
        return stats, samples if sampling else None

    def _set_addresses(self, addresses: list[int]) -> None:
        """Upload the tensors' addresses for the kernel, unless the same table of them is cached on the device.

        The table holds offsets from the first address, so that a single tensor needs no upload when it moves.
        """
        offsets = np.array(addresses, np.int64) - addresses[0]
        if (key := offsets.tobytes()) not in self._offsets:
            if len(self._offsets) == _MAX_CACHED_OFFSETS:
                del self._offsets[next(iter(self._offsets))]
            self._offsets[key] = self.arrays.upload(offsets)
        self._addresses, self._offsets_address = addresses, self.arrays.address(self._offsets[key])

    def _decode_stats(self, data: Bytes) -> Any:
        """Turn the kernel's results for each chunk into each tensor's statistics, for every read (row) in `data`."""
        words = data.view(np.int64).reshape(len(data), -1, 8).transpose(2, 0, 1)
        if self.backend.is_narrow:
            total, scale, squares, _ = data.view(np.float32).reshape(len(data), -1, 16)[..., 4:8].transpose(2, 0, 1)
            sums = np.array([total / (scale := scale.astype(np.float64)), squares / (scale * scale)])
        else:
            sums = words[2:4].view(np.float64)
        return merge_span_stats(self.numel, self._owners, words[:2], sums, words[4:]).swapaxes(0, 1)

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        """Return a function that computes a signal on the device, for the tensors that `pairs` matches up."""
        return _Comparer(parts, pairs)


class _Comparer:
    """Computes signals from samples on the device, with the Triton kernel `compare`."""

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
        """Launch the kernel that compares the paired samples, and return the signal's lazy values."""
        arrays, size = self._arrays, 4 * SIGNAL_WORDS * self._count
        with arrays.launching():
            out = arrays.empty(size)
            if adam is not None and self._constants[0] is not adam[0]:
                self._constants = adam[0], arrays.upload(adam_table(adam[0]))
            last_buffers = (out, out, out) if adam is None else (self._constants[1], adam[1])
            addresses = map(arrays.address, (self._rows, out, *samples, *last_buffers))
            _launch(kernels.compare, self._count, self._options, *addresses, int(signal))
        return self._channel.add(out, size, self._decoders[signal])


def _launch(kernel: Any, programs: int, options: dict[str, Any], *arguments: Any) -> None:
    """Run a Triton kernel on a grid of `programs`, in several launches if there are more than `MAX_PROGRAMS`."""
    for first in range(0, programs, MAX_PROGRAMS):
        count = programs - first if programs - first < MAX_PROGRAMS else MAX_PROGRAMS
        kernel.run(first, *arguments, grid=(count,), warmup=False, **options)


def _strided_axes(form: Form) -> tuple[int, ...]:
    """Return the size and stride of a tensor's two inner axes, and the stride of its outer axis."""
    axes = (*(form.layout[1:] or (form.numel, 1)), 1, 0, 1, 0)
    return *axes[:4], axes[5]
