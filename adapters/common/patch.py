"""The reversible changes that trainprobe makes to the user's process. Each framework's patches.py lists its own."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from trainprobe.adapters.common.versions import Missing
from trainprobe.core.lazy import T
from trainprobe.core.patch import Interceptor, intercept

Undo = Callable[[], None]


@dataclass(frozen=True)
class Patch:
    """One reversible change to the user's process.

    `what`, `when` and `why` are its row in docs/patches.md. `apply` installs it, and returns a function that undoes it.
    """

    what: str
    when: str
    why: str
    apply: Callable[..., Undo]


def calls_of(targets: Callable[..., Iterable[tuple[Any, str]]]) -> Callable[..., Undo]:
    """Build a `Patch.apply` that intercepts the calls of the (owner, method name) pairs that `targets` returns.

    The result takes the interceptor, and passes its other arguments to `targets`.
    """

    def apply(interceptor: Interceptor, *subjects: Any) -> Undo:
        """Install the interceptor on each target that exists, and return a function that removes it."""
        with ExitStack() as undo:
            for owner, name in (target for target in targets(*subjects) if not isinstance(target[0], Missing)):
                undo.callback(intercept(owner, name, interceptor))
            return undo.pop_all().close

    return apply


class Subscribers(Generic[T]):
    """The sessions or optimizers that share one patch, so that a thousand of them do not nest a thousand calls."""

    def __init__(self, install: Callable[[ExitStack], object]) -> None:
        self.all: list[T] = []  # replaced and never mutated, since other threads may be reading it
        self._install, self._lock, self._undo = install, threading.RLock(), ExitStack()

    def add(self, subscriber: T) -> Undo:
        """Add a subscriber, installing the patch if it is the first. Return a function that removes the subscriber."""
        with self._lock:
            if not self.all:
                self._install(self._undo)
            self.all = [*self.all, subscriber]
        return partial(self._remove, subscriber)

    def _remove(self, subscriber: T) -> None:
        """Remove a subscriber, and undo the patch if it was the last."""
        with self._lock:
            self.all = [other for other in self.all if other is not subscriber]
            if not self.all:
                self._undo.close()
