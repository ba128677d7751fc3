"""The entry point to the kernels, for tensors anywhere. Those on a device are measured there, with lazy results."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, Transfer
from trainprobe.core.scalars import number_or_none
from trainprobe.core.shards import WHOLE_TENSOR_POSITION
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

_PLAIN_NUMBER_TYPES = frozenset({float, int, type(None)})
_MAX_COPIED_BYTES = 16 << 20  # limits the contiguous copies of strided tensors that exist at the same time
# A run on a device compiles the CPU kernels only for a list with this many elements on the host, such as offloaded
# state.
_MIN_ELEMENTS_TO_COMPILE = 1 << 22
Fetch = Callable[[Any], Callable[[], Any]]
_seal = methodcaller("seal")


class Devices(Protocol):
    """What the kernels need to know about a framework's devices. `way` is the value of TRAINPROBE_BACKEND."""

    way: str

    def choice(self, device: Any) -> Choice:
        """Return the object that chooses this device's back end for each dtype."""

    def locate(self, value: Any) -> tuple[Any, str] | None:
        """Return the device and dtype of a plain, dense tensor that a device back end reads, or else None."""

    def whole(self, value: Any) -> Any:
        """Return `value` as a plain tensor if it is a tensor, or None if other ranks hold a part of it."""


class _Fetchers(dict[tuple[Any, int], Fetch | None]):
    """A cache, by device and kind, of functions that copy a small tensor to the host. None means there is none."""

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
        """Return whether NumPy's kernels are standing in while Numba's are compiled."""
        return COMPILER.is_pending

    def channel(self, device: Any, backend: Backend) -> Channel:
        """Return the channel that copies this device's results to the host, and create it on first use."""
        return self.channels.get(device) or self.channels.setdefault(device, Channel(backend.arrays))

    def seal(self) -> list[Transfer]:
        """Start copying every device's queued results to the host, and return the copies begun since the last call."""
        return [*chain(*map(_seal, [*self.channels.values()]))] if self.channels else []

    def plan(self, forms: Sequence[Form], shards: Int64s | None = None, are_weights: bool = False) -> PartedList:
        """Return a reusable plan for reading tensors of these forms, grouped into parts by device, dtype and layout.

        `shards` is as in `ParameterList`. Weights on the host show that the run is on a CPU, so Numba's kernels are
        requested however small the weights are.
        """
        positions = None
        if shards is not None:
            matches_shard = shards[4] == [-2 if form.layout[:1] == (SPARSE,) else form.numel for form in forms]
            positions = np.where(matches_shard, shards[:4], np.array(WHOLE_TENSOR_POSITION)[:, None])
        groups: dict[Any, list[int]] = {}
        copied_bytes = 0
        for index, form in enumerate(forms):
            key: Any = None
            if form.device is not None and form.numel:
                key = (
                    form.device,
                    form.kind,
                    *self._part_class_and_access(
                        form, WHOLE_TENSOR_POSITION if positions is None else positions[:, index]
                    ),
                )
                if key[-1] == "copied":
                    copied_bytes += form.numel * int(ITEM_SIZE[form.kind])
                    key += (copied_bytes // _MAX_COPIED_BYTES,)
            groups.setdefault(key, []).append(index)
        host_elements = sum(forms[index].numel for index in groups.get(None, ()))
        if host_elements >= (1 if are_weights else _MIN_ELEMENTS_TO_COMPILE):
            COMPILER.want()
        parts = []
        for key, indices in groups.items():
            part_positions = None if positions is None else np.ascontiguousarray(positions[:, indices])
            parts.append((indices, self._make_part(key, [forms[index] for index in indices], part_positions)))
        return PartedList(forms, parts)

    def _part_class_and_access(self, form: Form, position: Any) -> tuple[type[Part] | None, str]:
        """Return the `Part` class for a device tensor (None for the back end's own), and how its elements are accessed.

        A strided float tensor is "strided" if it is read in place and "copied" if not. Any other tensor gives "".
        """
        if form.kind > F16:
            stays = other_types.stays_on_device(form, list(map(int, position)))
            return other_types.IntegerPart if stays else other_types.SentPart, ""
        if not form.layout:
            return None, ""
        return None, "strided" if self.devices.choice(form.device).reads_in_place(form) else "copied"

    def _make_part(self, key: Any, forms: list[Form], positions: Int64s | None) -> Part:
        """Build the `Part` that reads one group of tensors from `plan`. A `key` of None means that they are on the
        host.
        """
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
        """Return a function that lazily copies tensors like `value` to the host as flat arrays.

        Return None if `value` is not on a device that has a working back end.
        """
        location = self.devices.locate(value)
        return None if location is None else self.fetchers[location[0], KINDS[location[1]]]

    def _make_fetcher(self, device: Any, kind: int) -> Fetch | None:
        """Build the function that copies this device's tensors of one dtype to the host, or None if no back end can."""
        if self.devices.way == "host" or (backend := self.devices.choice(device).backend(TYPE_NAMES[kind])) is None:
            return None
        channel, dtype = self.channel(device, backend), TYPE_NAMES[kind]
        is_unknown_to_numpy = dtype == "bfloat16" or dtype.startswith("float8")
        return partial(_fetch_as_float32, channel) if is_unknown_to_numpy else partial(channel.copy, dtype)

    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor as a NumPy array. From a device, the array is flat and lazy."""
        if (fetch := self.fetcher(tensor)) is not None:
            return fetch(tensor)
        if hasattr(tensor, "asnumpy"):
            return tensor.asnumpy().copy()
        return np.asarray(tensor.cpu() if hasattr(tensor, "cpu") else tensor)

    def number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or else None. From a device, the number is lazy."""
        if type(value) in _PLAIN_NUMBER_TYPES:
            return value if type(value) is not int else number_or_none(value)
        if (fetch := self.fetcher(value := self.devices.whole(value))) is None:
            return None if value is None else number_or_none(value)
        if not set(value.shape) <= {1} or "complex" in str(value.dtype).lower():
            return None
        return partial(first_number, fetch(value))

    def numbers(self, values: Sequence[Any]) -> Lazy[list[float | None]]:
        """Convert each value as `number` does. The whole list is lazy if any value is on a device."""
        if {*map(type, values)} <= {float, type(None)}:
            return [*values]
        numbers = list(map(self.number, values))
        if not any(map(callable, numbers)):
            return numbers  # type: ignore[return-value]
        return lambda: [number() if callable(number) else number for number in numbers]


def first_number(values: Callable[[], Any]) -> float:
    """Evaluate a lazy array, and return its first element as a float."""
    return float(values()[0])


def _fetch_as_float32(channel: Channel, tensor: Any) -> Callable[[], Any]:
    """Queue a float32 copy of a device tensor for the host, and return it as a lazy flat array."""
    with channel.arrays.quietly():
        return channel.fetch(channel.arrays.flat(channel.arrays.cast(tensor, "float32")), "float32")
