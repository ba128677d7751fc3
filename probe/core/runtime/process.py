"""Gets the rows of every session written when the process ends without `stop()`.

Exits, exceptions and Ctrl-C run exit hooks. SIGTERM runs none, so its handler is wrapped: the wrapper flushes, then
does what would have happened without it. Programs choose what to do by the handler that they find, so
`signal.signal` and `signal.getsignal` are patched to show the one inside. Python runs handlers only between
bytecodes of the main thread, which never comes when that thread hangs in a collective. A watchdog therefore hears
of the signal through the wake-up pipe, and lets the default action through itself.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from trainprobe.core.errors import RecordingError, warn
from trainprobe.core.patch import intercept

_GRACE_S = 0.5


class Stoppable(Protocol):
    """A session, as far as the end of the process needs it."""

    active: bool

    @property
    def writing(self) -> bool: ...
    def flush_arrived(self, from_training_thread: bool) -> None: ...
    def stop(self) -> None: ...


_sessions: list[Stoppable] = []
_get_handler, _set_handler = signal.getsignal, signal.signal
_disguises: list[Callable[[], None]] = []
_forking = threading.local()
_exit_hooks_pid: int | None = None
_watchdog: "_Watchdog | None" = None


class _Termination:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _flush(from_training_thread=True)
        if callable(self.previous):
            self.previous(number, frame)
        elif _get_handler(number) is self:  # else a later handler passes the call on, and is in charge
            _set_handler(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _as_the_program_set_it(handler: Any) -> Any:
    return handler.previous if isinstance(handler, _Termination) else handler


def _around_set(call: Any, number: int, handler: Any) -> Any:
    wraps = number == signal.SIGTERM and (callable(handler) or handler == signal.SIG_DFL)
    return _as_the_program_set_it(call(number, _Termination(handler) if wraps else handler))


def _native_action(new: Any = None) -> Any:
    """SIGTERM's `struct sigaction`, which starts with the address of the handler that the system really calls."""
    old = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(signal.SIGTERM, new, old)
    return old


class _Watchdog:
    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        os.set_blocking(self.writing, False)
        self._thread = threading.Thread(target=self._watch, name="trainprobe-watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while (numbers := os.read(self._reading, 64)) and 0 not in numbers:
            if signal.SIGTERM in numbers:
                handler = _get_handler(signal.SIGTERM)
                _flush(from_training_thread=False)
                if isinstance(handler, _Termination) and not callable(handler.previous):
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


def register(session: Stoppable) -> None:
    global _exit_hooks_pid
    _sessions[:] = [other for other in _sessions if other.active or other.writing]
    _sessions.append(session)
    if _exit_hooks_pid != os.getpid():
        _exit_hooks_pid = os.getpid()
        atexit.register(_stop_all)
        if multiprocessing.parent_process() is not None:  # such a child leaves through os._exit
            multiprocessing.util.Finalize(None, _stop_all, exitpriority=0)
    guard_termination()


def unregister(session: Stoppable) -> None:
    with contextlib.suppress(ValueError):
        _sessions.remove(session)
    if not any(other.active for other in _sessions) and _in_main_thread():
        _unguard()


def guard_termination() -> None:
    """Wrap the SIGTERM handler, again if the program has set a new one since."""
    global _watchdog
    if type(_signal.getsignal(signal.SIGTERM)) is _Termination:  # it is asked on each step, and has no enum to look up
        return
    if sys.platform == "win32" or not _in_main_thread() or not any(s.active and s.writing for s in _sessions):
        return
    current = _get_handler(signal.SIGTERM)
    if isinstance(current, _Termination) or current in (signal.SIG_IGN, None):
        return
    native = _native_action()
    if not callable(current) and any(native[: ctypes.sizeof(ctypes.c_void_p)]):
        return  # a native library handles it, which Python takes for the default
    _set_handler(signal.SIGTERM, _Termination(current))
    if callable(current):
        _native_action(native)  # keeps its flags, and a native handler that stands before Python's
    if not _disguises:
        _disguises.append(intercept(signal, "signal", _around_set))
        _disguises.append(intercept(signal, "getsignal", lambda call, number: _as_the_program_set_it(call(number))))
    if _watchdog is None:
        if (other := signal.set_wakeup_fd(-1)) != -1:
            signal.set_wakeup_fd(other)  # an event loop has the pipe
        else:
            _watchdog = _Watchdog()
            signal.set_wakeup_fd(_watchdog.writing, warn_on_full_buffer=False)


def _unguard() -> None:
    global _watchdog
    if isinstance(current := _get_handler(signal.SIGTERM), _Termination):
        native = _native_action()
        _set_handler(signal.SIGTERM, current.previous)
        if callable(current.previous):
            _native_action(native)
    while _disguises:
        _disguises.pop()()
    if _watchdog is not None:
        _watchdog.close()
        _watchdog = None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _flush(from_training_thread: bool) -> None:
    for session in _sessions[:]:
        session.flush_arrived(from_training_thread)


def _stop_all() -> None:
    for session in reversed(_sessions[:]):
        try:
            session.stop()
        except RecordingError as error:  # the exit code is the program's
            warn(str(error))


def _before_fork() -> None:
    """Until a child has let go of the wake-up pipe, a SIGTERM for it would look like one for its parent."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    try:
        for session in _sessions:
            session.active = False
        _sessions.clear()
        _unguard()
    finally:
        _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
