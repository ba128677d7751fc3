"""The kernels of one reader, for tensors anywhere. Those on a device are measured there, and their results are lazy."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, Transfer
from trainprobe.core.scalars import number_or_none
from trainprobe.core.shards import AT_HOME
from trainprobe.kernels.cpu import host
from trainprobe.kernels.cpu.compiling import COMPILER
from trainprobe.kernels.cpu.table import F16, ITEM_SIZE, KINDS, SPARSE, TYPE_NAMES, UNKNOWN, Form
from trainprobe.kernels.cpu.work import Threads
from trainprobe.kernels.device import other_types
from trainprobe.kernels.device.backend import Backend
from trainprobe.kernels.device.channel import Channel
from trainprobe.kernels.device.check import Choice
from trainprobe.kernels.lists import PartedList
from trainprobe.kernels.part import Part

_NO_TENSORS = frozenset({float, int, type(None)})
_MOST_COPIED_BYTES = 16 << 20  # of strided tensors, whose contiguous copies exist at the same time
_WORTH_COMPILING = 1 << 22  # elements on the host, such as offloaded state, in a run on a device
Fetch = Callable[[Any], Callable[[], Any]]
_seal = methodcaller("seal")


class Devices(Protocol):
    way: str

    def choice(self, device: Any) -> Choice: ...

    def locate(self, value: Any) -> tuple[Any, str] | None:
        """Return the device and type of a plain, dense tensor that is not to be read by the host."""

    def whole(self, value: Any) -> Any: ...


class _Fetchers(dict[tuple[Any, int], Fetch | None]):
    """By device and kind, what brings a small tensor to the host. It is None where the host must read it itself."""

    def __init__(self, make: Callable[[Any, int], Fetch | None]) -> None:
        self._make = make

    def __missing__(self, key: tuple[Any, int]) -> Fetch | None:
        return self.setdefault(key, self._make(*key))


class AllKernels:
    """Implements `core.source.Kernels`, and hands each tensor to the host or to its device's back end."""

    count_labels = staticmethod(host.count_labels)
    histograms, adam_histograms = staticmethod(host.histograms), staticmethod(host.adam_histograms)
    spectra = staticmethod(host.spectra)

    def __init__(self, exact: bool, threads: Callable[[], int], devices: Devices) -> None:
        self.exact, self.devices, self.threads = exact, devices, Threads(threads)
        self.close = self.threads.close
        self.channels: dict[Any, Channel] = {}  # by device
        self.fetchers = _Fetchers(self._make_fetcher)

    @property
    def is_compiling(self) -> bool:
        return COMPILER.is_pending

    def channel(self, device: Any, backend: Backend) -> Channel:
        return self.channels.get(device) or self.channels.setdefault(device, Channel(backend.arrays))

    def seal(self) -> list[Transfer]:
        return [*chain(*map(_seal, [*self.channels.values()]))] if self.channels else []

    def plan(self, forms: Sequence[Form], shards: Int64s | None = None, are_weights: bool = False) -> PartedList:
        """`shards` is as in `ParameterList`. Weights on the host show that the run is one on a CPU."""
        positions = None
        if shards is not None:
            fits = shards[4] == [-2 if form.layout[:1] == (SPARSE,) else form.numel for form in forms]
            positions = np.where(fits, shards[:4], np.array(AT_HOME)[:, None])
        groups: dict[Any, list[int]] = {}
        copied = 0
        for index, form in enumerate(forms):
            key: Any = None
            if form.device is not None and form.numel:
                key = form.device, form.kind, *self._way_of(form, AT_HOME if positions is None else positions[:, index])
                if key[-1] == "copied":
                    copied += form.numel * int(ITEM_SIZE[form.kind])
                    key += (copied // _MOST_COPIED_BYTES,)
            groups.setdefault(key, []).append(index)
        on_host = sum(forms[index].numel for index in groups.get(None, ()))
        if on_host >= (1 if are_weights else _WORTH_COMPILING):
            COMPILER.want()
        parts = []
        for key, at in groups.items():
            own = None if positions is None else np.ascontiguousarray(positions[:, at])
            parts.append((at, self._part(key, [forms[index] for index in at], own)))
        return PartedList(forms, parts)

    def _way_of(self, form: Form, position: Any) -> tuple[type[Part] | None, str]:
        """Return the class that reads the tensor, or None for the back end's own, and how its elements are reached."""
        if form.kind > F16:
            stays = other_types.stays_on_device(form, list(map(int, position)))
            return other_types.IntegerPart if stays else other_types.SentPart, ""
        if not form.layout:
            return None, ""
        return None, "strided" if self.devices.choice(form.device).reads_in_place(form) else "copied"

    def _part(self, key: Any, forms: list[Form], positions: Int64s | None) -> Part:
        if key is None:
            return host.HostPart(forms, positions, self.exact, self.threads)
        device, kind, part_class = key[:3]
        backend = self.devices.choice(device).backend(TYPE_NAMES[kind])
        assert backend is not None  # or the reader would have copied the tensors to the host
        forms = [form._replace(layout=UNKNOWN) for form in forms] if "copied" in key[3:4] else forms
        make = backend.part if part_class is None else partial(part_class, backend)
        with backend.arrays.quietly():
            part: Part = make(forms, positions, self.channel(device, backend))
        return part

    def fetcher(self, value: Any) -> Fetch | None:
        """Return what brings tensors like this one to the host as flat arrays, or None if it is on no usable device."""
        where = self.devices.locate(value)
        return None if where is None else self.fetchers[where[0], KINDS[where[1]]]

    def _make_fetcher(self, device: Any, kind: int) -> Fetch | None:
        if self.devices.way == "host" or (backend := self.devices.choice(device).backend(TYPE_NAMES[kind])) is None:
            return None
        channel, dtype = self.channel(device, backend), TYPE_NAMES[kind]
        is_unknown_to_numpy = dtype == "bfloat16" or dtype.startswith("float8")
        return partial(_fetch_widened, channel) if is_unknown_to_numpy else partial(channel.copy, dtype)

    def fetch(self, tensor: Any) -> Lazy[Any]:
        if (fetch := self.fetcher(tensor)) is not None:
            return fetch(tensor)
        if hasattr(tensor, "asnumpy"):
            return tensor.asnumpy().copy()
        return np.asarray(tensor.cpu() if hasattr(tensor, "cpu") else tensor)

    def number(self, value: Any) -> Lazy[float | None]:
        if type(value) in _NO_TENSORS:
            return value if type(value) is not int else number_or_none(value)
        if (fetch := self.fetcher(value := self.devices.whole(value))) is None:
            return None if value is None else number_or_none(value)
        if not set(value.shape) <= {1} or "complex" in str(value.dtype).lower():
            return None
        return partial(first_number, fetch(value))

    def numbers(self, values: Sequence[Any]) -> Lazy[list[float | None]]:
        if {*map(type, values)} <= {float, type(None)}:
            return [*values]
        found = list(map(self.number, values))
        if not any(map(callable, found)):
            return found  # type: ignore[return-value]
        return lambda: [number() if callable(number) else number for number in found]


def first_number(values: Callable[[], Any]) -> float:
    return float(values()[0])


def _fetch_widened(channel: Channel, tensor: Any) -> Callable[[], Any]:
    with channel.arrays.quietly():
        return channel.fetch(channel.arrays.flat(channel.arrays.cast(tensor, "float32")), "float32")
