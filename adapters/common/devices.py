"""Which tensors are measured where they are, and by which back end."""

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

_WAYS = ("", "host", "portable", "triton", "triton-ascend")
_choices: dict[tuple[Any, ...], Choice] = {}


class Devices(ABC):
    """`way` is "" to choose by the device. Any other holds for all tensors, those on the CPU too."""

    unseen: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # hides questions from program's modes

    def __init__(self, way: str | None = None) -> None:
        self.way = os.environ.get("TRAINPROBE_BACKEND", "").strip().lower() if way is None else way
        if self.way not in _WAYS:
            raise SettingsError(f"TRAINPROBE_BACKEND: {self.way!r} is not one of {', '.join(_WAYS[1:])}")
        self.cpu_is_host = self.way in ("", "host")

    @abstractmethod
    def locate(self, value: Any) -> tuple[Any, str] | None:
        """Return the device and type of a plain, dense tensor that is not to be read by the host."""

    @abstractmethod
    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        """Return the device's operations, and its maker's platform: `cuda`, `rocm`, `ascend` or another."""

    @abstractmethod
    def named(self, name: str | None) -> tuple[Any, str]:
        """Return a device and its description. Raises if it cannot be used."""

    def all_local(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Return this rank's values of each as a plain tensor, where there are such."""
        return tensors

    def whole(self, value: Any) -> Any:
        """Return one value as a plain tensor, or None if other ranks hold a part of it."""
        return value

    def choice(self, device: Any) -> Choice:
        key = type(self), self.way, device
        return _choices.get(key) or _choices.setdefault(key, self._open(device))

    def _open(self, device: Any) -> Choice:
        arrays, platform = self.arrays_of(device)
        platform = "ascend" if self.way == "triton-ascend" else platform

        def fused(arrays: Arrays) -> Backend:
            from trainprobe.kernels.device.fused.backend import backend_for

            return backend_for(platform, arrays)

        tries_triton = self.way.startswith("triton") or (not self.way and _has_triton(platform))
        return Choice(arrays, [fused, Portable] if tries_triton else [Portable])

    def backend_for(self, device: Any, dtype: str) -> Backend | None:
        return self.choice(device).backend(dtype)

    def backend(self, value: Any) -> Backend | None:
        found = self.locate(value)
        return None if found is None else self.backend_for(*found)


class EventTimer:
    """Times spans of a device's queue with events, and never waits for them."""

    def __init__(self, event_class: Any, stream: Callable[[], Any]) -> None:
        self._event_class, self._stream, self._events = event_class, stream, list[Any]()

    def mark(self) -> None:
        self._events.append(self._event_class(enable_timing=True))
        self._events[-1].record(self._stream())

    def mark_end(self) -> None:
        del self._events[1:]
        self.mark()

    def seconds(self) -> float | None:
        if not all(event.query() for event in self._events[::-1]):
            return None
        spans = zip(self._events[::2], self._events[1::2], strict=False)
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000


def _has_triton(platform: str) -> bool:
    """triton-ascend installs under Triton's own name, so it is known by its back end's folder."""
    spec = importlib.util.find_spec("triton") if platform in ("cuda", "rocm", "ascend") else None
    folders = [] if spec is None else spec.submodule_search_locations or []
    return any(platform != "ascend" or os.path.isdir(os.path.join(folder, "backends", "ascend")) for folder in folders)
