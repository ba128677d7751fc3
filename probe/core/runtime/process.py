"""Gets the rows of every session written when the process ends without `stop()`.

Exits, exceptions and Ctrl-C run exit hooks. SIGTERM runs none, so its handler is wrapped.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
from typing import Protocol

from trainprobe.core.errors import RecordingError, warn
from trainprobe.core.runtime.signals import SignalWrappers


class Stoppable(Protocol):
    """A session, as far as the end of the process needs it."""

    active: bool

    @property
    def writing(self) -> bool: ...
    def terminated(self, from_training_thread: bool) -> None: ...
    def stop(self) -> None: ...


_sessions: list[Stoppable] = []
_forking = threading.local()
_exit_hooks_pid: int | None = None


def _flush(from_training_thread: bool) -> None:
    for session in _sessions[:]:
        session.terminated(from_training_thread)


SIGNALS = SignalWrappers(_flush, lambda: any(session.active and session.writing for session in _sessions))


def register(session: Stoppable) -> None:
    global _exit_hooks_pid
    _sessions[:] = [other for other in _sessions if other.active or other.writing]
    _sessions.append(session)
    if _exit_hooks_pid != os.getpid():
        _exit_hooks_pid = os.getpid()
        atexit.register(_stop_all)
        if multiprocessing.parent_process() is not None:  # such a child leaves through os._exit
            multiprocessing.util.Finalize(None, _stop_all, exitpriority=0)
    SIGNALS.install()


def unregister(session: Stoppable) -> None:
    with contextlib.suppress(ValueError):
        _sessions.remove(session)
    if not any(other.active for other in _sessions):
        SIGNALS.remove()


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
        SIGNALS.remove()
    finally:
        _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
