"""Bringing a device's results to the host: one copy for all that a step has asked for, which is decoded later."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainprobe.kernels.device.arrays import Arrays, Bytes, Copy

_MOST_HELD_BYTES = 256 << 20  # results past this are sent ahead
_MOST_TOGETHER = 256


class Parcel:
    """The results that travel in one copy."""

    def __init__(self, channel: "Channel") -> None:
        self.parts: list[Any] = []
        self.streams: dict[object, Any] = {}  # those that make the parts, by id
        self.size = 0
        self.data: Bytes | None = None  # once it has arrived
        self.copy: Copy | None = None
        self._channel = channel

    def done(self) -> bool:
        return self.copy is None or self.copy.done()

    def result(self) -> Bytes:
        """Return the bytes. This waits for the device, unless the copy is done."""
        if self.data is None:
            with self._channel.lock:
                if self.parts:
                    self._channel.seal()
                if self.copy is not None:
                    self.data, self.copy = self.copy.result(), None
        if self.data is None:
            raise RuntimeError("the copy from the device could not be started")
        return self.data


class Decoder:
    """Turns the bytes of one kind of result into values. All that have arrived are decoded together, as one array."""

    def __init__(self, decode: Callable[[Bytes], Sequence[Any]]) -> None:
        """`decode` is given a row for each result."""
        self._decode = decode
        self.undecoded: deque[weakref.ref[Pending]] = deque(maxlen=_MOST_TOGETHER)

    def run(self, wanted: "Pending") -> None:
        results = [wanted]
        for reference in self.undecoded.copy():
            if (other := reference()) is not None and other is not wanted and other.value is None:
                results += [other] * (other.parcel.data is not None)
        rows = np.array([result.parcel.result()[result.where] for result in results])
        for result, value in zip(results, self._decode(rows), strict=True):
            result.value = value
        while self.undecoded and ((oldest := self.undecoded[0]()) is None or oldest.value is not None):
            self.undecoded.popleft()


class Pending:
    """A lazy value: a result on its way from a device."""

    __slots__ = ("__weakref__", "_decoder", "parcel", "value", "where")

    def __init__(self, parcel: Parcel, where: slice, decoder: Decoder | str) -> None:
        self.parcel, self.where, self._decoder = parcel, where, decoder
        self.value: Any = None

    def __call__(self) -> Any:
        if self.value is None and isinstance(self._decoder, str):
            self.value = self.parcel.result()[self.where].copy().view(self._decoder)
        elif self.value is None:
            self._decoder.run(self)  # type: ignore[union-attr]
        return self.value


class Channel:
    """Gathers one reader's results on one device."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.lock = arrays, threading.RLock()
        self._open = Parcel(self)
        self._sent: list[Parcel] = []

    def add(self, data: Any, size: int, decoder: Decoder | str) -> Pending:
        """`data` is a tensor of `size` bytes that nothing will change. A NumPy type's name serves as a decoder."""
        with self.lock:
            parcel = self._open
            result = Pending(parcel, slice(parcel.size, parcel.size + size), decoder)
            parcel.parts += (data,)
            parcel.size += size
            if (stream := self.arrays.stream_id()) not in parcel.streams:
                parcel.streams[stream] = self.arrays.stream(stream)
            if parcel.size > _MOST_HELD_BYTES:
                self._sent = self.seal()
        if type(decoder) is Decoder:
            decoder.undecoded += (weakref.ref(result),)
        return result

    def copy(self, dtype: str, tensor: Any) -> Pending:
        """Do as `add` does, for a tensor that the program may change."""
        data = self.arrays.snapshot(tensor)
        return self.add(data, data.shape[0], dtype)

    def fetch(self, tensor: Any, decoder: Decoder | str) -> Pending:
        """Do as `add` does, for a flat tensor of any type."""
        data = self.arrays.view(tensor, "uint8")
        return self.add(data, data.shape[0], decoder)

    def seal(self) -> list[Parcel]:
        """Start the copy. Return those that have been started since the last call."""
        with self.lock:
            sent, self._sent = self._sent, []
            if not self._open.parts:
                return sent
            parcel, self._open = self._open, Parcel(self)
            parts, parcel.parts = parcel.parts, []
            parcel.copy = self.arrays.download(parts, parcel.streams)
            return [*sent, parcel]
