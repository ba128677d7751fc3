"""Defines the back ends, which measure fp32, bf16 and fp16 tensors on a device, and the arithmetic left to the host."""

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
from trainprobe.core.shards import WHOLE_TENSOR_POSITION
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
    """A loss scale that is a tensor on a device. Converting it to a float may wait for the device."""

    tensor: Any
    value: Lazy[float | None]

    def __float__(self) -> float:
        return now(self.value) or 1.0


class Backend(ABC):
    """An implementation of the statistics and signals on one device."""

    name: str

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def reads_in_place(self, form: Form) -> bool:
        """Return whether a strided tensor can be read without a contiguous copy."""
        return False

    @abstractmethod
    def part(self, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> "FloatPart":
        """Return a plan for reading non-empty tensors of one dtype. It is called inside `Arrays.quietly`."""


class DevicePart(Part):
    """A plan for reading tensors of one dtype on one device."""

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        self.backend, self.arrays, self.channel, self.kind = backend, backend.arrays, channel, forms[0].kind
        self.dtype, self.item_size = TYPE_NAMES[self.kind], int(ITEM_SIZE[self.kind])
        self.numel = np.array([form.numel for form in forms], np.int64)
        self.sampled = np.minimum(self.numel, schema.SAMPLE)
        self.positions = (
            np.repeat(np.array(WHOLE_TENSOR_POSITION)[:, None], len(forms), 1) if positions is None else positions
        )


class FloatPart(DevicePart):
    """A back end's plan for fp32, bf16 or fp16 tensors. Its samples are one unscaled float32 tensor on the device."""

    sample_starts: Int64s

    def __init__(self, backend: Backend, forms: Sequence[Form], positions: Int64s | None, channel: Channel) -> None:
        super().__init__(backend, forms, positions, channel)
        self.engine = backend

    def measure(self, tensors: Sequence[Any]) -> Lazy[Int64s]:
        """Return the lazy statistics of contiguous tensors that trainprobe itself created, without sampling them."""
        stats: Lazy[Int64s] = self.read(tensors, list(map(self.arrays.address, tensors)), 1.0, True, Sampling.NONE)[0]
        return stats

    def divisor_tensor(self, divisor: SupportsFloat) -> Any:
        """Return the loss scale as a device tensor, or None for bf16 and fp16, which are unscaled already."""
        if self.kind != F32:
            return None
        with self.arrays.quietly():
            if isinstance(divisor, Scale):
                return self.arrays.flat(divisor.tensor)
            return self.arrays.upload(np.array([divisor], np.float32))

    def on_host(self, samples: Any) -> Lazy[HostSamples]:
        """Queue the samples for a copy to the host, and return them as lazy `HostSamples`."""
        with self.arrays.quietly():
            values = self.channel.fetch(samples.reshape(-1), "uint8")
        return lambda: as_host_samples(values(), 4 * self.sample_starts, self.sampled, F32, 1.0)

    def counts_of(self, adam: AdamConstants) -> Any:
        """Return Adam's step counts as a float32 tensor on this device, or None if that means waiting for a device."""
        if adam.counts_on_device is not None and adam.counts_on_device.device == self._device:
            return adam.counts_on_device
        if callable(adam.counts):
            return None
        with self.arrays.launching():
            return self.arrays.upload(adam.counts.astype(np.float32))

    @cached_property
    def _device(self) -> Any:
        """Return the framework's object for the device that this part reads."""
        with self.arrays.launching():
            return self.arrays.empty(1).device


def as_host_samples(data: Bytes, starts: Int64s, numel: Int64s, kind: int, divisor: float) -> HostSamples:
    """Wrap a byte buffer as `HostSamples`: contiguous tensors that begin at the byte offsets `starts` in `data`."""
    columns = np.array(np.broadcast_arrays(data.ctypes.data + starts, numel, kind, DENSE), np.int64)
    return HostTable(columns)[:2], divisor, data


def adam_table(constants: Floats) -> Any:
    """Return a float32 row of Adam's constants for each parameter: log beta1, log beta2, eps, step count's index."""
    with np.errstate(all="ignore"):
        return np.vstack([np.log(constants[:2]).clip(-1e3), constants[2:]]).T.astype(np.float32, order="C")


def signal_decoders(starts: Int64s, sampled: Int64s, padding: Any = 0) -> dict[Signal, Decoder]:
    """Return, for each signal, a decoder that turns the device's sums for each row into the values for each pair.

    `starts` has each pair's first row of results. `padding` is how many padding elements each pair counts as unmoved.
    """

    def decode(signal: Signal, data: Bytes) -> Any:
        """Sum the device's results over each pair's rows, and return the signal's values for each row of `data`."""
        scale, squares, counts = (
            data.view(np.float32).reshape(len(data), -1, 2, 3).astype(np.float64).transpose(3, 2, 0, 1)
        )
        with np.errstate(all="ignore"):
            squares, counts = np.add.reduceat([squares / (scale * scale), counts], starts, axis=-1)
            counts[1] -= padding if signal is Signal.UPDATE else 0
            return signals.signal_values(signal, np.sqrt(squares), counts, sampled).swapaxes(0, 1)

    return {signal: Decoder(partial(decode, signal)) for signal in Signal}


def merge_span_stats(numel: Int64s, owners: Int64s, keys: Any, sums: Floats, counts: Any) -> Int64s:
    """Merge the device's results for spans of tensors, which are in order on the last axis, into each tensor's
    statistics.

    `owners` has each span's tensor. A key is a float32's magnitude bits with its sign. `keys` has the largest key and
    the largest negated one, `sums` the sum and the sum of squares, and `counts` NaN, Inf, zeros and the checksum's
    weighted sum.
    """
    starts = np.searchsorted(owners, np.arange(len(numel)))
    out = np.empty((len(schema.STAT_VALUES), *keys.shape[1:-1], len(numel)), np.int64)
    out[schema.NUMEL], out[schema.NANS :] = numel, np.add.reduceat(counts.astype(np.int64), starts, axis=-1)
    out[schema.CHECKSUM] += numel * checksum.PER_ELEMENT
    max_keys, (total, squares) = np.maximum.reduceat(keys, starts, axis=-1), np.add.reduceat(sums, starts, axis=-1)
    finite = numel - out[schema.NANS] - out[schema.INFS]
    with np.errstate(all="ignore"):
        exponent, fraction = np.divmod(np.abs(max_keys), 1 << 23)  # as integers, since the host may flush denormals
        high, low = np.ldexp(
            fraction + (exponent > 0) * 2.0**23, np.maximum(exponent, 1).astype(np.intc) - 150
        ) * np.sign(max_keys)
        values = [0 - low, high, shorten(total / finite).clip(-low, high), shorten(np.sqrt(squares))]
    out[schema.MIN : schema.NANS] = np.where(finite, values, np.nan).view(np.int64)
    return out
