"""Gets the rows of every session written when the process ends without `stop()`.

Exits, exceptions and Ctrl-C run exit hooks. SIGTERM runs none, so its handler is wrapped: the wrapper
flushes, then does what would have happened without it. Python runs handlers only between bytecodes of the
main thread, which never comes when that thread hangs in a collective. A watchdog therefore hears of the
signal through the wake-up pipe, and lets the default action through itself.
"""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

from trainprobe.core.errors import RecordingError, warn

if TYPE_CHECKING:
    from trainprobe.core.recorder import Recorder
    from trainprobe.core.session import Session

_GRACE_S = 0.5

_sessions: list["Session"] = []
_exit_hooks_pid: int | None = None
_watchdog: "_Watchdog | None" = None


class _Termination:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _flush()
        if callable(self.previous):
            self.previous(number, frame)
        elif signal.getsignal(number) is self:  # else a later handler passes the call on, and is in charge
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


class _Watchdog:
    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        os.set_blocking(self.writing, False)
        self._thread = threading.Thread(target=self._watch, name="trainprobe-watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while (numbers := os.read(self._reading, 64)) and 0 not in numbers:
            if signal.SIGTERM in numbers:
                handler = signal.getsignal(signal.SIGTERM)
                _flush()
                if isinstance(handler, _Termination) and not callable(handler.previous):
                    time.sleep(_GRACE_S)
                    if signal.getsignal(signal.SIGTERM) is handler:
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


def enlist(session: "Session") -> None:
    global _exit_hooks_pid
    _sessions[:] = [other for other in _sessions if other.active or other.sink.writing]
    _sessions.append(session)
    if _exit_hooks_pid != os.getpid():
        _exit_hooks_pid = os.getpid()
        atexit.register(_stop_all)
        if multiprocessing.parent_process() is not None:  # such a child leaves through os._exit
            multiprocessing.util.Finalize(None, _stop_all, exitpriority=0)
    guard_termination()


def recorders() -> list["Recorder"]:
    return [recorder for session in _sessions[:] for recorder in session.recorders]


def discharge(session: "Session") -> None:
    with contextlib.suppress(ValueError):
        _sessions.remove(session)
    if not any(other.active for other in _sessions) and _in_main_thread():
        _unguard()


def guard_termination() -> None:
    """Wrap the SIGTERM handler, again if the program has set a new one since."""
    global _watchdog
    if sys.platform == "win32" or not _in_main_thread() or not any(s.sink.writing for s in _sessions):
        return
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, _Termination) or current in (signal.SIG_IGN, None):
        return
    signal.signal(signal.SIGTERM, _Termination(current))
    if _watchdog is None:
        if (other := signal.set_wakeup_fd(-1)) != -1:
            signal.set_wakeup_fd(other)  # an event loop has the pipe
        else:
            _watchdog = _Watchdog()
            signal.set_wakeup_fd(_watchdog.writing, warn_on_full_buffer=False)


def _unguard() -> None:
    global _watchdog
    if isinstance(current := signal.getsignal(signal.SIGTERM), _Termination):
        signal.signal(signal.SIGTERM, current.previous)
    if _watchdog is not None:
        _watchdog.close()
        _watchdog = None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _flush() -> None:
    for session in _sessions[:]:
        session.sink.flush()


def _stop_all() -> None:
    for session in reversed(_sessions[:]):
        try:
            session.stop()
        except RecordingError as error:  # the exit code is the program's
            warn(str(error))


def _after_fork() -> None:
    _sessions.clear()
    _unguard()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
