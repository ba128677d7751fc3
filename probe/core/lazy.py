"""Values that are still on a device, and the work that waits for them, so that no step has to."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from trainprobe.core.interrupts import own_faults

T = TypeVar("T")
U = TypeVar("U")
Lazy: TypeAlias = T | Callable[[], T]  # to call one before its transfer is done waits for the device

_MOST_TRANSFERS, _MOST_BYTES = 256, 512 << 20


def now(value: Lazy[T]) -> T:
    return value() if callable(value) else value


def then(value: Lazy[T], function: Callable[[T], U]) -> Lazy[U]:
    """`function` of the value: at once if that is known, and else when it is asked for."""
    return (lambda: function(value())) if callable(value) else function(value)


def then_all(function: Callable[..., U], *values: Any) -> Lazy[U]:
    """`then` for several values. An array that is known now is copied if another has yet to arrive."""
    if not any(map(callable, values)):
        return function(*values)
    kept = [value.copy() if hasattr(value, "flags") else value for value in values]
    return lambda: function(*map(now, kept))


class Transfer(Protocol):
    size: int  # in bytes

    def done(self) -> bool: ...

    def result(self) -> Any:
        """The bytes. Waits, unless it is done."""


class Backlog:
    """Actions in order, each to run once its transfers are done. With none, it runs as soon as those before it have.

    Only the program's own threads run them: to ask a CUDA event from another thread would spoil a graph capture.
    """

    def __init__(self) -> None:
        self.entries: deque[tuple[Sequence[Transfer], Callable[[], None]]] = deque()
        self._transfers = self._bytes = 0
        self._lock = threading.RLock()
        self._running = False

    def add(self, action: Callable[[], None], transfers: Sequence[Transfer] = ()) -> None:
        if not transfers and not self.entries:
            action()
            return
        self.entries += ((transfers, action),)
        for transfer in transfers:
            self._transfers += 1
            self._bytes += transfer.size

    def run(self, wait: bool = False, blocking: bool = True) -> None:
        """A host that is far ahead of its device waits too, which bounds the memory that is held."""
        if not self.entries or not self._lock.acquire(blocking):
            return
        was_running, self._running = self._running, True
        try:
            while self.entries and not was_running:
                transfers, action = self.entries[0]
                is_full = self._transfers > _MOST_TRANSFERS or (self._bytes > _MOST_BYTES and self._transfers > 4)
                try:
                    for transfer in transfers:  # even if nobody reads it, its buffer must outlast it
                        if not (wait or is_full or transfer.done()):
                            return
                        transfer.result()
                    action()
                except own_faults():  # after an interrupt, it is tried again
                    self._pop()
                    raise
                self._pop()
        finally:
            self._running = was_running
            self._lock.release()

    def _pop(self) -> None:
        for transfer in self.entries.popleft()[0]:
            self._transfers -= 1
            self._bytes -= transfer.size
