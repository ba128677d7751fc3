"""Wraps the program's signal handlers, to flush rows on SIGTERM and to recognise the exceptions that handlers raise.

Programs choose what to do by the handler that they find, so `signal.signal` and `signal.getsignal` are patched to
return the program's handler and not the wrapper. Python runs handlers only between bytecodes of the main thread, so
never while that thread hangs in a collective. A watchdog thread therefore learns of SIGTERM through the wake-up pipe,
and triggers the default action itself.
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
_SIGNAL_NUMBERS = tuple(sorted(map(int, signal.valid_signals())))
_get_handler, _set_handler = signal.getsignal, signal.signal


_deferred_signals: list[list[int]] = []  # for each open `handlers_held` block, the signals that have arrived


@contextlib.contextmanager
def handlers_held() -> Iterator[None]:
    """Defer the program's signal handlers until the block ends. A handler may save weights that an audit has moved."""
    _deferred_signals.append([])
    try:
        yield
    finally:
        for number in _deferred_signals.pop():
            signal.raise_signal(number)


class _WrappedHandler:
    """A signal handler that flushes on SIGTERM and then does what the program's handler would, noting any exception."""

    def __init__(self, previous: Any, flush: Callable[[bool], None]) -> None:
        self.previous, self._flush = previous, flush

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            self._flush(True)
        if callable(self.previous) and _deferred_signals:
            _deferred_signals[-1].append(number)
        elif callable(self.previous):
            try:
                self.previous(number, frame)
            except Exception as error:
                interrupts.raised[:] = [error]
                raise
        elif _get_handler(number) is self:  # otherwise a later handler has chained to this one, and is in charge
            _set_handler(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _unwrap(handler: Any) -> Any:
    """Return the handler that the program set, without trainprobe's wrapper."""
    return handler.previous if isinstance(handler, _WrappedHandler) else handler


def _needs_wrapper(number: int, handler: Any) -> bool:
    """Return whether to wrap a handler: an unwrapped one that the program set, or the default action for SIGTERM."""
    if callable(handler):
        return not isinstance(handler, _WrappedHandler) and (
            handler is not signal.default_int_handler or number == signal.SIGTERM
        )
    return number == signal.SIGTERM and bool(handler == signal.SIG_DFL)


def _native_action(number: int, new: Any = None) -> Any:
    """Call libc's `sigaction`, setting the action to `new` if given, and return the previous `struct sigaction`.

    The struct starts with the address of the handler that the system really calls.
    """
    old = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, new, old)
    return old


def _replace_handler(number: int, handler: Any) -> None:
    """Set a signal's handler. If old and new are both Python functions, keep the flags and any native handler."""
    native = _native_action(number)
    if callable(_set_handler(number, handler)) and callable(_unwrap(handler)):
        _native_action(number, native)


class _Watchdog:
    """A thread that flushes rows on SIGTERM even if the main thread hangs and cannot run its handler."""

    def __init__(self, flush: Callable[[bool], None]) -> None:
        self._flush = flush
        self._read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.write_fd, False)
        self._thread = threading.Thread(target=self._watch, name="trainprobe-watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        """Flush when the wake-up pipe shows SIGTERM. If the program has no handler, then end the process."""
        while (numbers := os.read(self._read_fd, 64)) and 0 not in numbers:
            if signal.SIGTERM in numbers:
                handler = _get_handler(signal.SIGTERM)
                self._flush(False)
                if isinstance(handler, _WrappedHandler) and not callable(handler.previous):
                    time.sleep(_GRACE_S)
                    if _get_handler(signal.SIGTERM) is handler:
                        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python lets only the main thread do this
                        os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        """Stop the thread, and release the wake-up pipe."""
        if (other := signal.set_wakeup_fd(-1)) != self.write_fd:
            signal.set_wakeup_fd(other)
        if self._thread.is_alive():  # it is not, in a forked child
            os.write(self.write_fd, b"\0")
            self._thread.join()
        os.close(self._read_fd)
        os.close(self.write_fd)


class SignalWrappers:
    """Installs and removes the wrappers around the program's signal handlers, and the SIGTERM watchdog."""

    def __init__(self, flush: Callable[[bool], None], is_wanted: Callable[[], bool]) -> None:
        """Call `flush` on SIGTERM, with whether it runs in the main thread. Install nothing unless `is_wanted()`."""
        self._flush, self._is_wanted = flush, is_wanted
        self._handlers: list[Any] = []  # every signal's handler as `install` last left it
        self._undo_patches: list[Callable[[], None]] = []
        self._watchdog: _Watchdog | None = None

    def install(self) -> None:
        """Wrap each signal handler that needs it, and start the SIGTERM watchdog.

        This is called on each step, since the program may set a handler through a name that it imported before the
        patch.
        """
        if [*map(_signal.getsignal, _SIGNAL_NUMBERS)] == self._handlers:
            return
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if not self._is_wanted():
            return
        for number in _SIGNAL_NUMBERS:
            handler = _get_handler(number)
            # Python reports a native library's handler as the default, so ask the system.
            if _needs_wrapper(number, handler) and (
                callable(handler) or not any(_native_action(number)[: ctypes.sizeof(ctypes.c_void_p)])
            ):
                _replace_handler(number, _WrappedHandler(handler, self._flush))
        self._handlers = [*map(_signal.getsignal, _SIGNAL_NUMBERS)]
        if not self._undo_patches:
            self._undo_patches = [
                intercept(signal, "signal", self._intercept_set_handler),
                intercept(signal, "getsignal", lambda call, number: _unwrap(call(number))),
            ]
        if self._watchdog is None and isinstance(_get_handler(signal.SIGTERM), _WrappedHandler):
            if (other := signal.set_wakeup_fd(-1)) != -1:
                signal.set_wakeup_fd(other)  # an event loop has the pipe
            else:
                self._watchdog = _Watchdog(self._flush)
                signal.set_wakeup_fd(self._watchdog.write_fd, warn_on_full_buffer=False)

    def _intercept_set_handler(self, call: Any, number: int, handler: Any) -> Any:
        """Stand in for `signal.signal`: wrap the new handler if needed, and return the previous one unwrapped."""
        wrapped = _WrappedHandler(handler, self._flush) if _needs_wrapper(number, handler) else handler
        return _unwrap(call(number, wrapped))

    def remove(self) -> None:
        """Restore the program's handlers and the `signal` module, and stop the watchdog. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._handlers = []
        for number in _SIGNAL_NUMBERS:
            if isinstance(handler := _get_handler(number), _WrappedHandler):
                _replace_handler(number, handler.previous)
        while self._undo_patches:
            self._undo_patches.pop()()
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.close()
