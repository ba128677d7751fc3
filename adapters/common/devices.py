"""Decides which tensors are measured on their own device, and by which back end."""

import contextlib
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from trainprobe.core.errors import SettingsError
from trainprobe.kernels.device.arrays import Arrays
from trainprobe.kernels.device.backend import Backend
from trainprobe.kernels.device.check import Choice
from trainprobe.kernels.device.portable import Portable

_BACKEND_SETTINGS = ("", "host", "portable", "triton", "triton-ascend")
_choices: dict[tuple[Any, ...], Choice] = {}


class Devices(ABC):
    """A framework's devices, and the back end that measures tensors on each.

    `way` is the value of TRAINPROBE_BACKEND. If it is "", the device decides. Any other value applies to all tensors,
    including those on the CPU.
    """

    # A context manager that hides trainprobe's queries about tensors from the program's dispatch and function modes.
    unseen: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    def __init__(self, way: str | None = None) -> None:
        self.way = os.environ.get("TRAINPROBE_BACKEND", "").strip().lower() if way is None else way
        if self.way not in _BACKEND_SETTINGS:
            raise SettingsError(f"TRAINPROBE_BACKEND: {self.way!r} is not one of {', '.join(_BACKEND_SETTINGS[1:])}")
        self.cpu_is_host = self.way in ("", "host")

    @abstractmethod
    def locate(self, value: Any) -> tuple[Any, str] | None:
        """Return the device and dtype name of a plain, dense tensor that is measured on its device, or else None."""

    @abstractmethod
    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        """Return the device's array operations and its platform: `cuda`, `rocm`, `ascend` or another."""

    @abstractmethod
    def named(self, name: str | None) -> tuple[Any, str]:
        """Return the device called `name`, or the default device, with its description. Raise if it cannot be used."""

    def all_local(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Return this rank's values of each tensor, as a plain tensor where that is possible."""
        return tensors

    def whole(self, value: Any) -> Any:
        """Return `value` as a plain tensor, or None if other ranks hold a part of it."""
        return value

    def choice(self, device: Any) -> Choice:
        """Return the cached `Choice` of back ends for a device, creating it on first use."""
        key = type(self), self.way, device
        return _choices.get(key) or _choices.setdefault(key, self._create_choice(device))

    def _create_choice(self, device: Any) -> Choice:
        """Create a device's `Choice` of back ends: Triton if available or requested, then the portable back end."""
        arrays, platform = self.arrays_of(device)
        platform = "ascend" if self.way == "triton-ascend" else platform

        def fused(arrays: Arrays) -> Backend:
            from trainprobe.kernels.device.fused.backend import backend_for

            return backend_for(platform, arrays)

        tries_triton = self.way.startswith("triton") or (not self.way and _has_triton(platform))
        return Choice(arrays, [fused, Portable] if tries_triton else [Portable])

    def backend_for(self, device: Any, dtype: str) -> Backend | None:
        """Return the back end that measures tensors of this dtype on this device, or None if there is none."""
        return self.choice(device).backend(dtype)

    def backend(self, value: Any) -> Backend | None:
        """Return the back end that measures the tensor `value` on its device, or None if the host reads it."""
        device_and_dtype = self.locate(value)
        return None if device_and_dtype is None else self.backend_for(*device_and_dtype)


class EventTimer:
    """Times spans of work on a device's stream with events, and never waits for the device."""

    def __init__(self, event_class: Any, stream: Callable[[], Any]) -> None:
        self._event_class, self._stream, self._events = event_class, stream, list[Any]()

    def mark(self) -> None:
        """Record an event on the current stream, to begin or end a timed span."""
        self._events.append(self._event_class(enable_timing=True))
        self._events[-1].record(self._stream())

    def mark_end(self) -> None:
        """End the first span here, dropping any events that were recorded since its start."""
        del self._events[1:]
        self.mark()

    def seconds(self) -> float | None:
        """Return the total length of the spans, or None if the device has not yet reached all their events."""
        if not all(event.query() for event in self._events[::-1]):
            return None
        spans = zip(self._events[::2], self._events[1::2], strict=False)
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000


def _has_triton(platform: str) -> bool:
    """Return whether Triton is installed for this platform.

    triton-ascend installs under Triton's own name, so it is recognised by its back end's folder.
    """
    spec = importlib.util.find_spec("triton") if platform in ("cuda", "rocm", "ascend") else None
    folders = [] if spec is None else spec.submodule_search_locations or []
    return any(platform != "ascend" or os.path.isdir(os.path.join(folder, "backends", "ascend")) for folder in folders)
