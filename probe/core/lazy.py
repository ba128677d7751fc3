"""Lazy values, which are still on a device, and the work that is deferred until they reach the host."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from trainprobe.core.interrupts import own_faults

T = TypeVar("T")
U = TypeVar("U")
Lazy: TypeAlias = T | Callable[[], T]  # calling a lazy value before its transfer is done waits for the device

_MOST_TRANSFERS, _MOST_BYTES = 256, 512 << 20


def now(value: Lazy[T]) -> T:
    """Return the actual value of a lazy one. This waits for the device if the value has not reached the host."""
    return value() if callable(value) else value


def then(value: Lazy[T], function: Callable[[T], U]) -> Lazy[U]:
    """Apply `function` to a value: at once if the value is known, and lazily if it is lazy."""
    return (lambda: function(value())) if callable(value) else function(value)


def then_all(function: Callable[..., U], *values: Any) -> Lazy[U]:
    """Call `function` with several values: at once if all are known, and lazily if any is lazy.

    In the lazy case, the NumPy arrays among the known values are copied first.
    """
    if not any(map(callable, values)):
        return function(*values)
    snapshots = [value.copy() if hasattr(value, "flags") else value for value in values]
    return lambda: function(*map(now, snapshots))


class Transfer(Protocol):
    """An asynchronous copy from a device to the host."""

    size: int  # in bytes

    def done(self) -> bool:
        """Return whether the copy has finished, without waiting for it."""

    def result(self) -> Any:
        """Return the copied bytes, waiting for the copy if it has not finished."""


class Backlog:
    """A queue of actions that run in order, each once its device-to-host transfers are done.

    Only the program's own threads run them: querying a CUDA event from another thread would spoil a graph capture.
    """

    def __init__(self) -> None:
        self.entries: deque[tuple[Sequence[Transfer], Callable[[], None]]] = deque()
        self._transfers = self._bytes = 0
        self._lock = threading.RLock()
        self._running = False

    def add(self, action: Callable[[], None], transfers: Sequence[Transfer] = ()) -> None:
        """Queue an action to run after its transfers. Run it at once if it has none and the queue is empty."""
        if not transfers and not self.entries:
            action()
            return
        self.entries += ((transfers, action),)
        for transfer in transfers:
            self._transfers += 1
            self._bytes += transfer.size

    def run(self, wait: bool = False, blocking: bool = True) -> None:
        """Run the queued actions in order, up to the first whose transfers are not done.

        With `wait=True`, wait for the transfers. Also wait if too many are pending, which bounds the memory that they
        hold. With `blocking=False`, return at once if another thread is running the queue.
        """
        if not self.entries or not self._lock.acquire(blocking):
            return
        was_running, self._running = self._running, True
        try:
            while self.entries and not was_running:
                transfers, action = self.entries[0]
                is_full = self._transfers > _MOST_TRANSFERS or (self._bytes > _MOST_BYTES and self._transfers > 4)
                try:
                    for transfer in transfers:  # a transfer's buffer must outlive the copy, even if nobody reads it
                        if not (wait or is_full or transfer.done()):
                            return
                        transfer.result()
                    action()
                except own_faults():  # after an interrupt, the action stays queued and is tried again
                    self._pop()
                    raise
                self._pop()
        finally:
            self._running = was_running
            self._lock.release()

    def _pop(self) -> None:
        """Remove the oldest action, and subtract its transfers from the pending totals."""
        for transfer in self.entries.popleft()[0]:
            self._transfers -= 1
            self._bytes -= transfer.size
