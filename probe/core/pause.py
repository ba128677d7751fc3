"""Pausing the recording in one thread, for passes that are no part of the training."""

import contextlib
import threading
from collections.abc import Iterator


class _Pause(threading.local):
    """Whatever counts or records passes asks here first."""

    is_on = False
    spares_modules = False  # whether the monitors that follow module calls still see the pass

    @contextlib.contextmanager
    def __call__(self, spares_modules: bool = False) -> Iterator[None]:
        before, self.is_on, self.spares_modules = (self.is_on, self.spares_modules), True, spares_modules
        try:
            yield
        finally:
            self.is_on, self.spares_modules = before


PAUSE = _Pause()
