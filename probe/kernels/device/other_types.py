"""Measures device tensors of dtypes other than fp32, bf16 and fp16, which are the only ones that a back end reads."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.shards import WHOLE_TENSOR_POSITION
from trainprobe.core.source import Sampling
from trainprobe.kernels.cpu import checksum, sampling
from trainprobe.kernels.cpu.host import HostPart, HostSamples
from trainprobe.kernels.cpu.table import F32, FIRST_BYTE_KIND, I16, I32, I64, ITEM_SIZE, Form
from trainprobe.kernels.cpu.with_numpy.stats import merge_parts
from trainprobe.kernels.device.backend import Backend, DevicePart, as_host_samples
from trainprobe.kernels.device.channel import Channel

CHUNK = 1 << 23  # elements; less than twice as many are held as float32 at once
LEAST = 1 << 18  # a smaller tensor is cheaper to send to the host whole


def stays_on_device(form: Form, position: Sequence[int] = WHOLE_TENSOR_POSITION) -> bool:
    """Return whether a tensor is measured on its device by an `IntegerPart`, rather than copied to the host.

    It must be a large integer or 8-bit tensor, and not a shard that is misaligned with the checksum's 32-bit words.
    """
    is_integer = form.kind >= FIRST_BYTE_KIND or form.kind in (I16, I32, I64)
    return is_integer and form.numel >= LEAST and not any(n * int(ITEM_SIZE[form.kind]) % 4 for n in position)


class SentPart(DevicePart):
    """A plan for device tensors that are copied to the host whole, with the step's results, and measured there."""

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._host = HostPart([Form(None, form.kind, form.numel) for form in forms], positions)
        self._starts, self._size = (
            (self.numel.cumsum() - self.numel) * self.item_size,
            int(self.numel.sum()) * self.item_size,
        )
        self._lock = threading.RLock()  # every lazy read uses the one table of addresses in `_host`

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        """Queue a snapshot of the tensors for the host, and return lazy statistics and samples computed there."""
        data = self.channel.add(self.arrays.snapshot(*tensors), self._size, "uint8")

        def read_on_host(wants_stats: bool, sampling: Sampling) -> Any:
            """Read the host's copy of the tensors, and return their samples if `sampling`, or else their statistics."""
            addresses = (data().ctypes.data + self._starts).tolist()
            with self._lock:
                stats, samples = self._host.read((), addresses, float(divisor), wants_stats, sampling)
                return stats if samples is None else self._host.on_host(samples)

        return lambda: read_on_host(True, Sampling.NONE), lambda: read_on_host(False, Sampling.FOR_NOW)

    def on_host(self, samples: Lazy[HostSamples]) -> Lazy[HostSamples]:
        """Return the samples unchanged, since `read` already delivers them on the host."""
        return samples


class IntegerPart(DevicePart):
    """A plan for large tensors of integers or 8-bit floats, which are measured on the device with the float32 kernels.

    Each is read twice, a chunk at a time: cast to float32 for its values, and viewed as 32-bit words for the checksum.
    """

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._groups = []
        for group in self._chunk_groups():
            sizes = [stop - start for _, start, stop in group]
            value_part = backend.part([Form(None, F32, size) for size in sizes], None, channel)
            word_forms = [Form(None, F32, -(-size * self.item_size // 4)) for size in sizes]
            word_positions = np.array([self._position_in_words(index, start) for index, start, _ in group]).T
            self._groups.append((group, value_part, backend.part(word_forms, word_positions, channel)))
        runs = {numel: sampling.run_starts(numel) // sampling.RUN for numel in self.numel.tolist()}
        self._sampled_runs = {numel: self.arrays.upload(run_numbers) for numel, run_numbers in runs.items()}

    def _chunk_groups(self) -> Iterator[list[tuple[int, int, int]]]:
        """Cut the tensors into chunks of (tensor index, start, stop), and yield them in groups of about `CHUNK`
        elements.
        """
        group, size = [], 0
        for index, numel in enumerate(self.numel.tolist()):
            for start in range(0, numel, CHUNK):
                group.append((index, start, min(start + CHUNK, numel)))
                if (size := size + group[-1][2] - start) >= CHUNK:
                    yield group
                    group, size = [], 0
        yield from [group] * bool(group)

    def _position_in_words(self, index: int, start: int) -> list[int]:
        """Return the `Shard.position` of tensor `index` from its element `start` on, counted in 32-bit words."""
        *first_run_stride, skip = self.positions[:, index].tolist()
        return [
            *(
                count if count == WHOLE_TENSOR_POSITION[1] else count * self.item_size // 4
                for count in first_run_stride
            ),
            (skip + start) * self.item_size // 4,
        ]

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        """Measure and sample the tensors on the device, and return lazy `(statistics, samples)`, each None unless
        wanted.
        """
        with self.arrays.quietly():
            flats = list(map(self.arrays.flat, tensors))
            return self._measure(flats, addresses) if wants_stats else None, self._take_samples(
                flats
            ) if sampling else None

    def _measure(self, flats: list[Any], addresses: list[int]) -> Lazy[Int64s]:
        """Launch the kernels that measure the flattened tensors, and return their lazy statistics."""
        arrays, owners, value_stats, word_stats, extremes = self.arrays, list[int](), [], [], []

        def as_words(index: int, chunk: Any) -> Any:
            """View a chunk's bytes as float32 words for the checksum, copied and zero-padded if unaligned."""
            data = arrays.view(chunk, "uint8")
            padding = [arrays.upload(np.zeros(missing, np.uint8))] if (missing := -data.shape[0] % 4) else []
            in_place = not padding and addresses[index] and not addresses[index] % 4
            return arrays.view(data if in_place else arrays.cat([data, *padding]), "float32")

        for group, value_part, word_part in self._groups:
            indices = [index for index, _, _ in group]
            chunks = [flats[index][start:stop] for index, start, stop in group]
            owners += indices
            value_stats.append(value_part.measure([arrays.cast(chunk, "float32") for chunk in chunks]))
            word_stats.append(word_part.measure(list(map(as_words, indices, chunks))))
            if self.item_size > 2:  # float32 would round the extremes
                maxima = [arrays.row_max(side.reshape(1, -1)) for chunk in chunks for side in (-1 - chunk, chunk)]
                extremes.append(self.channel.fetch(arrays.cat(maxima), self.dtype))

        def merged_stats() -> Int64s:
            """Combine the chunks' value statistics, checksums and exact extremes into each tensor's statistics."""
            parts, bits = (np.concatenate(list(map(now, results)), axis=1) for results in (value_stats, word_stats))
            parts[schema.CHECKSUM] = bits[schema.CHECKSUM] - bits[schema.NUMEL] * checksum.PER_ELEMENT
            if extremes:
                low, high = np.concatenate([maxima() for maxima in extremes]).reshape(-1, 2).T
                parts[schema.MIN : schema.MEAN] = np.array([-1 - low, high], np.float64).view(np.int64)
            return merge_parts(parts, np.array(owners), self.numel)

        return merged_stats

    def _take_samples(self, flats: list[Any]) -> Lazy[HostSamples]:
        """Gather each tensor's sample on the device, queue it for the host, and return lazy `HostSamples`."""
        arrays, parts = self.arrays, []
        for flat, numel in zip(flats, self.numel.tolist(), strict=True):
            data = arrays.view(flat[: numel - numel % sampling.RUN], "uint8")
            parts.append(data.reshape(numel // sampling.RUN, -1)[self._sampled_runs[numel]].reshape(-1))
        data, starts = self.channel.fetch(arrays.cat(parts), "uint8"), (self.sampled.cumsum() - self.sampled)
        return lambda: as_host_samples(data(), starts * self.item_size, self.sampled, self.kind, 1.0)

    def on_host(self, samples: Lazy[HostSamples]) -> Lazy[HostSamples]:
        """Return the samples unchanged, since `read` already delivers them on the host."""
        return samples
