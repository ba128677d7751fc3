"""Pauses recording in one thread, for forward and backward passes that are not part of training."""

import contextlib
import threading
from collections.abc import Iterator


class _Pause(threading.local):
    """A per-thread flag that says recording is paused. Code that counts or records passes checks it first."""

    is_on = False
    spares_modules = False  # whether the monitors that follow module calls still see the pass

    @contextlib.contextmanager
    def __call__(self, spares_modules: bool = False) -> Iterator[None]:
        """Pause recording in this thread for the length of a `with` block."""
        before, self.is_on, self.spares_modules = (self.is_on, self.spares_modules), True, spares_modules
        try:
            yield
        finally:
            self.is_on, self.spares_modules = before


PAUSE = _Pause()
