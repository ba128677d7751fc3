"""A way to measure fp32, bf16 and fp16 tensors on a device, and the arithmetic that is left for the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.scalars import shorten
from trainprobe.core.shards import AT_HOME
from trainprobe.core.source import AdamConstants, Sampling, Signal
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu.host import HostSamples
from trainprobe.kernels.cpu.table import DENSE, F32, ITEM_SIZE, TYPE_NAMES, Form, HostTable
from trainprobe.kernels.cpu.with_numpy import signals
from trainprobe.kernels.device.arrays import Arrays, Bytes
from trainprobe.kernels.device.channel import Channel, Decoder
from trainprobe.kernels.part import Part

INFINITY_BITS = 0x7F800000
SIGNAL_WORDS = 6  # for each of two series: a scale, the sum of the squares of the scaled values, and their count


@dataclass(frozen=True, eq=False)
class Scale:
    """A divisor that is on a device."""

    tensor: Any
    value: Lazy[float | None]

    def __float__(self) -> float:
        return now(self.value) or 1.0


class Backend(ABC):
    name: str

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def reads_in_place(self, form: Form) -> bool:
        """Return whether a strided tensor can be read without a contiguous copy."""
        return False

    @abstractmethod
    def part(self, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> "FloatPart":
        """Plan the reading of tensors of one type, none of them empty. It is called `quietly`."""


class DevicePart(Part):
    """Tensors of one type on one device."""

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        self.backend, self.arrays, self.channel, self.kind = backend, backend.arrays, channel, forms[0].kind
        self.dtype, self.item_size = TYPE_NAMES[self.kind], int(ITEM_SIZE[self.kind])
        self.numel = np.array([form.numel for form in forms], np.int64)
        self.sampled = np.minimum(self.numel, schema.SAMPLE)
        self.positions = np.repeat(np.array(AT_HOME)[:, None], len(forms), 1) if positions is None else positions


class FloatPart(DevicePart):
    """Its samples are one tensor of float32 on the device, with the loss scale taken out."""

    sample_starts: Int64s

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self.engine = backend

    def measure(self, tensors: Sequence[Any]) -> Lazy[Int64s]:
        """Return the statistics of contiguous tensors of our own."""
        stats: Lazy[Int64s] = self.read(tensors, list(map(self.arrays.address, tensors)), 1.0, True, Sampling.NONE)[0]
        return stats

    def divisor_tensor(self, divisor: SupportsFloat) -> Any:
        """Return None unless there is something to divide by. The narrow types have been divided already."""
        if self.kind != F32:
            return None
        with self.arrays.quietly():
            if isinstance(divisor, Scale):
                return self.arrays.flat(divisor.tensor)
            return self.arrays.upload(np.array([divisor], np.float32))

    def on_host(self, samples: Any) -> Lazy[HostSamples]:
        with self.arrays.quietly():
            values = self.channel.fetch(samples.reshape(-1), "uint8")
        return lambda: laid_out(values(), 4 * self.sample_starts, self.sampled, F32, 1.0)

    def counts_of(self, adam: AdamConstants) -> Any:
        if adam.counts_on_device is not None and adam.counts_on_device.device == self._device:
            return adam.counts_on_device
        if callable(adam.counts):
            return None
        with self.arrays.launching():
            return self.arrays.upload(adam.counts.astype(np.float32))

    @cached_property
    def _device(self) -> Any:
        with self.arrays.launching():
            return self.arrays.empty(1).device


def laid_out(data: Bytes, starts: Int64s, numel: Int64s, kind: int, divisor: float) -> HostSamples:
    """Describe contiguous tensors that lie in `data` from those bytes on."""
    columns = np.array(np.broadcast_arrays(data.ctypes.data + starts, numel, kind, DENSE), np.int64)
    return HostTable(columns)[:2], divisor, data


def adam_table(constants: Floats) -> Any:
    """Return a row for each pair, with the logarithms of its betas, its epsilon and the place of its count."""
    with np.errstate(all="ignore"):
        return np.vstack([np.log(constants[:2]).clip(-1e3), constants[2:]]).T.astype(np.float32, order="C")


def signal_decoders(starts: Int64s, sampled: Int64s, padding: Any = 0) -> dict[Signal, Decoder]:
    """`starts` has each pair's first row of results. `padding` is how many unmoved elements it has too many."""

    def decode(signal: Signal, data: Bytes) -> Any:
        scale, squares, counts = (
            data.view(np.float32).reshape(len(data), -1, 2, 3).astype(np.float64).transpose(3, 2, 0, 1)
        )
        with np.errstate(all="ignore"):
            squares, counts = np.add.reduceat([squares / (scale * scale), counts], starts, axis=-1)
            counts[1] -= padding if signal is Signal.UPDATE else 0
            return signals.concluded(signal, np.sqrt(squares), counts, sampled).swapaxes(0, 1)

    return {signal: Decoder(partial(decode, signal)) for signal in Signal}


def concluded(numel: Int64s, owners: Int64s, keys: Any, sums: Floats, counts: Any) -> Int64s:
    """Make whole tensors' statistics from those of their spans, which are in order on the last axis.

    A key is a float32's magnitude bits with its sign. `keys` has the largest key and the largest negated one, `sums`
    the sum and the sum of squares, and `counts` NaN, Inf, zeros and the checksum's weighted sum.
    """
    starts = np.searchsorted(owners, np.arange(len(numel)))
    out = np.empty((len(schema.STAT_VALUES), *keys.shape[1:-1], len(numel)), np.int64)
    out[schema.NUMEL], out[schema.NANS :] = numel, np.add.reduceat(counts.astype(np.int64), starts, axis=-1)
    out[schema.CHECKSUM] += numel * checksum.PER_ELEMENT
    tops, (total, squares) = np.maximum.reduceat(keys, starts, axis=-1), np.add.reduceat(sums, starts, axis=-1)
    finite = numel - out[schema.NANS] - out[schema.INFS]
    with np.errstate(all="ignore"):
        exponent, fraction = np.divmod(np.abs(tops), 1 << 23)  # as integers, since the host may flush denormals
        high, low = np.ldexp(
            fraction + (exponent > 0) * 2.0**23, np.maximum(exponent, 1).astype(np.intc) - 150
        ) * np.sign(tops)
        values = [0 - low, high, shorten(total / finite).clip(-low, high), shorten(np.sqrt(squares))]
    out[schema.MIN : schema.NANS] = np.where(finite, values, np.nan).view(np.int64)
    return out
