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
    """The part of a session that the exit hooks and the SIGTERM handler use."""

    active: bool

    @property
    def writing(self) -> bool:
        """Whether the session may hold unwritten rows."""

    def terminated(self, from_training_thread: bool) -> None:
        """Write the session's rows, because SIGTERM has arrived."""

    def stop(self) -> None: ...


_sessions: list[Stoppable] = []
_forking = threading.local()
_exit_hooks_pid: int | None = None


def _flush_sessions(from_training_thread: bool) -> None:
    """Tell every session that SIGTERM has arrived, so that each writes its rows."""
    for session in _sessions[:]:
        session.terminated(from_training_thread)


SIGNALS = SignalWrappers(_flush_sessions, lambda: any(session.active and session.writing for session in _sessions))


def register(session: Stoppable) -> None:
    """Have a session stopped at exit and flushed on SIGTERM, installing the hooks for that if needed."""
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
    """Forget a session, and restore the program's signal handlers if no other session is active."""
    with contextlib.suppress(ValueError):
        _sessions.remove(session)
    if not any(other.active for other in _sessions):
        SIGNALS.remove()


def _stop_all() -> None:
    """Stop all sessions, newest first, turning a `RecordingError` into a warning."""
    for session in reversed(_sessions[:]):
        try:
            session.stop()
        except RecordingError as error:  # do not change the program's exit code
            warn(str(error))


def _block_sigterm_before_fork() -> None:
    """Block SIGTERM: until a child has closed the wake-up pipe, its SIGTERM would look like one for its parent."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore_signal_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_forked_child() -> None:
    """Deactivate the sessions that a forked child inherited, and restore its signal handlers and mask."""
    try:
        for session in _sessions:
            session.active = False
        _sessions.clear()
        SIGNALS.remove()
    finally:
        _restore_signal_mask()


if sys.platform != "win32":
    os.register_at_fork(
        before=_block_sigterm_before_fork, after_in_parent=_restore_signal_mask, after_in_child=_reset_in_forked_child
    )
