"""Wraps the program's signal handlers: to flush on SIGTERM, and to know the exceptions that they raise.

Programs choose what to do by the handler that they find, so `signal.signal` and `signal.getsignal` are patched to
show the one inside. Python runs handlers only between bytecodes of the main thread, which never comes when that thread
hangs in a collective. A watchdog therefore hears of SIGTERM through the wake-up pipe, and lets the default action
through itself.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from trainprobe.core import interrupts
from trainprobe.core.patch import intercept

_GRACE_S = 0.5
_NUMBERS = tuple(sorted(map(int, signal.valid_signals())))
_get_handler, _set_handler = signal.getsignal, signal.signal


_held: list[list[int]] = []  # for each open `handlers_held`, the signals that have come


@contextlib.contextmanager
def handlers_held() -> Iterator[None]:
    """Call the program's signal handlers only after the block. One may save the weights, which an audit moves."""
    _held.append([])
    try:
        yield
    finally:
        for number in _held.pop():
            signal.raise_signal(number)


class _Wrapped:
    def __init__(self, previous: Any, flush: Callable[[bool], None]) -> None:
        self.previous, self._flush = previous, flush

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            self._flush(True)
        if callable(self.previous) and _held:
            _held[-1].append(number)
        elif callable(self.previous):
            try:
                self.previous(number, frame)
            except Exception as error:
                interrupts.raised[:] = [error]
                raise
        elif _get_handler(number) is self:  # else a later handler passes the call on, and is in charge
            _set_handler(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _as_the_program_set_it(handler: Any) -> Any:
    return handler.previous if isinstance(handler, _Wrapped) else handler


def _needs_wrapper(number: int, handler: Any) -> bool:
    if callable(handler):
        return not isinstance(handler, _Wrapped) and (
            handler is not signal.default_int_handler or number == signal.SIGTERM
        )
    return number == signal.SIGTERM and bool(handler == signal.SIG_DFL)


def _native_action(number: int, new: Any = None) -> Any:
    """Return the `struct sigaction`, which starts with the address of the handler that the system really calls."""
    old = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, new, old)
    return old


def _replace(number: int, handler: Any) -> None:
    """Between two of Python's handlers, keep the flags, and a native handler that stands before Python's."""
    native = _native_action(number)
    if callable(_set_handler(number, handler)) and callable(_as_the_program_set_it(handler)):
        _native_action(number, native)


class _Watchdog:
    def __init__(self, flush: Callable[[bool], None]) -> None:
        self._flush = flush
        self._reading, self.writing = os.pipe()
        os.set_blocking(self.writing, False)
        self._thread = threading.Thread(target=self._watch, name="trainprobe-watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while (numbers := os.read(self._reading, 64)) and 0 not in numbers:
            if signal.SIGTERM in numbers:
                handler = _get_handler(signal.SIGTERM)
                self._flush(False)
                if isinstance(handler, _Wrapped) and not callable(handler.previous):
                    time.sleep(_GRACE_S)
                    if _get_handler(signal.SIGTERM) is handler:
                        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python lets only the main thread do this
                        os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        if (other := signal.set_wakeup_fd(-1)) != self.writing:
            signal.set_wakeup_fd(other)
        if self._thread.is_alive():  # it is not, in a forked child
            os.write(self.writing, b"\0")
            self._thread.join()
        os.close(self._reading)
        os.close(self.writing)


class SignalWrappers:
    def __init__(self, flush: Callable[[bool], None], is_wanted: Callable[[], bool]) -> None:
        """`flush` is told whether it runs in the main thread."""
        self._flush, self._is_wanted = flush, is_wanted
        self._handlers: list[Any] = []  # as they were left
        self._disguises: list[Callable[[], None]] = []
        self._watchdog: _Watchdog | None = None

    def install(self) -> None:
        """It is called on each step, since the program may set a handler through a name that it imported earlier."""
        if [*map(_signal.getsignal, _NUMBERS)] == self._handlers:
            return
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if not self._is_wanted():
            return
        for number in _NUMBERS:
            handler = _get_handler(number)
            # Python takes a native library's handler for the default.
            if _needs_wrapper(number, handler) and (
                callable(handler) or not any(_native_action(number)[: ctypes.sizeof(ctypes.c_void_p)])
            ):
                _replace(number, _Wrapped(handler, self._flush))
        self._handlers = [*map(_signal.getsignal, _NUMBERS)]
        if not self._disguises:
            self._disguises = [
                intercept(signal, "signal", self._around_set),
                intercept(signal, "getsignal", lambda call, number: _as_the_program_set_it(call(number))),
            ]
        if self._watchdog is None and isinstance(_get_handler(signal.SIGTERM), _Wrapped):
            if (other := signal.set_wakeup_fd(-1)) != -1:
                signal.set_wakeup_fd(other)  # an event loop has the pipe
            else:
                self._watchdog = _Watchdog(self._flush)
                signal.set_wakeup_fd(self._watchdog.writing, warn_on_full_buffer=False)

    def _around_set(self, call: Any, number: int, handler: Any) -> Any:
        wrapped = _Wrapped(handler, self._flush) if _needs_wrapper(number, handler) else handler
        return _as_the_program_set_it(call(number, wrapped))

    def remove(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._handlers = []
        for number in _NUMBERS:
            if isinstance(handler := _get_handler(number), _Wrapped):
                _replace(number, handler.previous)
        while self._disguises:
            self._disguises.pop()()
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.close()
