"""Tensors on a device that are not fp32, bf16 or fp16, which are all that a back end knows."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.shards import AT_HOME
from trainprobe.core.source import Sampling
from trainprobe.kernels.cpu import checksum, sampling
from trainprobe.kernels.cpu.host import HostPart, HostSamples
from trainprobe.kernels.cpu.table import F32, FIRST_BYTE_KIND, I16, I32, I64, ITEM_SIZE, Form
from trainprobe.kernels.cpu.with_numpy.stats import joined
from trainprobe.kernels.device.backend import Backend, DevicePart, laid_out
from trainprobe.kernels.device.channel import Channel

CHUNK = 1 << 23  # elements; less than twice as many are held as float32 at once
LEAST = 1 << 18  # a smaller tensor is cheaper to send to the host whole


def stays_on_device(form: Form, position: Sequence[int] = AT_HOME) -> bool:
    """Return whether it suits an `IntegerPart`. A shard may begin inside a word of its whole tensor's checksum."""
    is_integer = form.kind >= FIRST_BYTE_KIND or form.kind in (I16, I32, I64)
    return is_integer and form.numel >= LEAST and not any(n * int(ITEM_SIZE[form.kind]) % 4 for n in position)


class SentPart(DevicePart):
    """Tensors that travel to the host whole, with the step's results, and are measured there."""

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._host = HostPart([Form(None, form.kind, form.numel) for form in forms], positions)
        self._starts, self._size = (
            (self.numel.cumsum() - self.numel) * self.item_size,
            int(self.numel.sum()) * self.item_size,
        )
        self._lock = threading.RLock()  # the host's part has one table of addresses

    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        data = self.channel.add(self.arrays.snapshot(*tensors), self._size, "uint8")

        def on_host(wants_stats: bool, sampling: Sampling) -> Any:
            addresses = (data().ctypes.data + self._starts).tolist()
            with self._lock:
                stats, samples = self._host.read((), addresses, float(divisor), wants_stats, sampling)
                return stats if samples is None else self._host.on_host(samples)

        return lambda: on_host(True, Sampling.NONE), lambda: on_host(False, Sampling.FOR_NOW)

    def on_host(self, samples: Lazy[HostSamples]) -> Lazy[HostSamples]:
        return samples


class IntegerPart(DevicePart):
    """Large tensors of integers or 8-bit floats.

    Each is read twice, a chunk at a time: cast for its values, and with its bits taken as words for the checksum.
    """

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self._groups = []
        for group in self._chunks():
            sizes = [stop - start for _, start, stop in group]
            of_values = backend.part([Form(None, F32, size) for size in sizes], None, channel)
            words = [Form(None, F32, -(-size * self.item_size // 4)) for size in sizes]
            places = np.array([self._position_in_words(index, start) for index, start, _ in group]).T
            self._groups.append((group, of_values, backend.part(words, places, channel)))
        runs = {numel: sampling.run_starts(numel) // sampling.RUN for numel in self.numel.tolist()}
        self._runs = {numel: self.arrays.upload(numbers) for numel, numbers in runs.items()}

    def _chunks(self) -> Iterator[list[tuple[int, int, int]]]:
        """Yield lists of a tensor's index with a start and a stop."""
        group, size = [], 0
        for index, numel in enumerate(self.numel.tolist()):
            for start in range(0, numel, CHUNK):
                group.append((index, start, min(start + CHUNK, numel)))
                if (size := size + group[-1][2] - start) >= CHUNK:
                    yield group
                    group, size = [], 0
        yield from [group] * bool(group)

    def _position_in_words(self, index: int, start: int) -> list[int]:
        *place, skip = self.positions[:, index].tolist()
        return [
            *(n if n == AT_HOME[1] else n * self.item_size // 4 for n in place),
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
        with self.arrays.quietly():
            flats = list(map(self.arrays.flat, tensors))
            return self._stats(flats, addresses) if wants_stats else None, self._samples(flats) if sampling else None

    def _stats(self, flats: list[Any], addresses: list[int]) -> Lazy[Int64s]:
        arrays, owners, values, words, extremes = self.arrays, list[int](), [], [], []

        def as_words(index: int, chunk: Any) -> Any:
            data = arrays.view(chunk, "uint8")
            padding = [arrays.upload(np.zeros(missing, np.uint8))] if (missing := -data.shape[0] % 4) else []
            in_place = not padding and addresses[index] and not addresses[index] % 4
            return arrays.view(data if in_place else arrays.cat([data, *padding]), "float32")

        for group, of_values, of_words in self._groups:
            indices = [index for index, _, _ in group]
            chunks = [flats[index][start:stop] for index, start, stop in group]
            owners += indices
            values.append(of_values.measure([arrays.cast(chunk, "float32") for chunk in chunks]))
            words.append(of_words.measure(list(map(as_words, indices, chunks))))
            if self.item_size > 2:  # float32 would round them
                ends = [arrays.row_max(side.reshape(1, -1)) for chunk in chunks for side in (-1 - chunk, chunk)]
                extremes.append(self.channel.fetch(arrays.cat(ends), self.dtype))

        def finished() -> Int64s:
            parts, bits = (np.concatenate(list(map(now, results)), axis=1) for results in (values, words))
            parts[schema.CHECKSUM] = bits[schema.CHECKSUM] - bits[schema.NUMEL] * checksum.PER_ELEMENT
            if extremes:
                low, high = np.concatenate([ends() for ends in extremes]).reshape(-1, 2).T
                parts[schema.MIN : schema.MEAN] = np.array([-1 - low, high], np.float64).view(np.int64)
            return joined(parts, np.array(owners), self.numel)

        return finished

    def _samples(self, flats: list[Any]) -> Lazy[HostSamples]:
        arrays, parts = self.arrays, []
        for flat, numel in zip(flats, self.numel.tolist(), strict=True):
            data = arrays.view(flat[: numel - numel % sampling.RUN], "uint8")
            parts.append(data.reshape(numel // sampling.RUN, -1)[self._runs[numel]].reshape(-1))
        data, starts = self.channel.fetch(arrays.cat(parts), "uint8"), (self.sampled.cumsum() - self.sampled)
        return lambda: laid_out(data(), starts * self.item_size, self.sampled, self.kind, 1.0)

    def on_host(self, samples: Lazy[HostSamples]) -> Lazy[HostSamples]:
        return samples
