"""Copies a device's results to the host: one asynchronous copy for all results of a step, which is decoded later."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainprobe.kernels.device.arrays import Arrays, Bytes, Copy

_MAX_QUEUED_BYTES = 256 << 20  # once more than this is queued, the copy starts without waiting for `seal`
_MAX_DECODED_TOGETHER = 256


class Parcel:
    """A group of results that go from the device to the host in one copy."""

    def __init__(self, channel: "Channel") -> None:
        self.parts: list[Any] = []
        self.streams: dict[object, Any] = {}  # the streams that compute the parts, by id
        self.size = 0
        self.data: Bytes | None = None  # set once the copy has arrived
        self.copy: Copy | None = None
        self._channel = channel

    def done(self) -> bool:
        """Return whether no copy of this parcel is in flight, without waiting for the device."""
        return self.copy is None or self.copy.done()

    def result(self) -> Bytes:
        """Return the parcel's bytes on the host. Start the copy if it has not started, and wait until it is done."""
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
    """Turns the bytes of one kind of result into values. All results that have arrived are decoded as one array."""

    def __init__(self, decode: Callable[[Bytes], Sequence[Any]]) -> None:
        """Wrap `decode`, which takes a row of bytes for each result and returns a value for each."""
        self._decode = decode
        self.undecoded: deque[weakref.ref[Pending]] = deque(maxlen=_MAX_DECODED_TOGETHER)

    def decode_with_arrived(self, wanted: "Pending") -> None:
        """Set the value of `wanted`, waiting if need be, and of every other undecoded result that is on the host."""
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
    """A lazy value: a result that is on its way from a device to the host."""

    __slots__ = ("__weakref__", "_decoder", "parcel", "value", "where")

    def __init__(self, parcel: Parcel, where: slice, decoder: Decoder | str) -> None:
        self.parcel, self.where, self._decoder = parcel, where, decoder
        self.value: Any = None

    def __call__(self) -> Any:
        """Return the decoded result, and wait for the device if it has not arrived."""
        if self.value is None and isinstance(self._decoder, str):
            self.value = self.parcel.result()[self.where].copy().view(self._decoder)
        elif self.value is None:
            self._decoder.decode_with_arrived(self)  # type: ignore[union-attr]
        return self.value


class Channel:
    """Collects one reader's results on one device, and copies them to the host together."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.lock = arrays, threading.RLock()
        self._open_parcel = Parcel(self)
        self._sent_parcels: list[Parcel] = []

    def add(self, data: Any, size: int, decoder: Decoder | str) -> Pending:
        """Queue `data`, a device tensor of `size` bytes, for the next copy to the host, and return its lazy value.

        Nothing may change `data` afterwards. `decoder` may be the name of a NumPy dtype to view the bytes as.
        """
        with self.lock:
            parcel = self._open_parcel
            result = Pending(parcel, slice(parcel.size, parcel.size + size), decoder)
            parcel.parts += (data,)
            parcel.size += size
            if (stream := self.arrays.stream_id()) not in parcel.streams:
                parcel.streams[stream] = self.arrays.stream(stream)
            if parcel.size > _MAX_QUEUED_BYTES:
                self._sent_parcels = self.seal()
        if type(decoder) is Decoder:
            decoder.undecoded += (weakref.ref(result),)
        return result

    def copy(self, dtype: str, tensor: Any) -> Pending:
        """Snapshot a tensor that the program may change, queue it for the host, and return a lazy flat array."""
        data = self.arrays.snapshot(tensor)
        return self.add(data, data.shape[0], dtype)

    def fetch(self, tensor: Any, decoder: Decoder | str) -> Pending:
        """Queue a flat tensor that nothing will change for a copy to the host, and return its lazy decoded value."""
        data = self.arrays.view(tensor, "uint8")
        return self.add(data, data.shape[0], decoder)

    def seal(self) -> list[Parcel]:
        """Start copying the queued results to the host, and return the parcels started since the last call."""
        with self.lock:
            sent, self._sent_parcels = self._sent_parcels, []
            if not self._open_parcel.parts:
                return sent
            parcel, self._open_parcel = self._open_parcel, Parcel(self)
            parts, parcel.parts = parcel.parts, []
            parcel.copy = self.arrays.download(parts, parcel.streams)
            return [*sent, parcel]
