"""Detecting an uncaught exception: through the exception hooks, through `sys.exit`, or when the process exits."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Protocol

from trainprobe.core.patch import intercept


class Listener(Protocol):
    """An object that is told of an uncaught exception, of the process's exit, and of being in a forked child."""

    def uncaught(self, error: BaseException, thread: int | None = None) -> None: ...
    def process_ends(self) -> None: ...
    def forked(self) -> None: ...


_listeners: list[Listener] = []
_hooks = ExitStack()
_exit_hooks_pid: int | None = None


def add(listener: Listener) -> None:
    """Register a listener. For the first, hook the exception hooks, `sys.exit` and the process's exit."""
    global _exit_hooks_pid
    if not _listeners:
        _hooks.callback(intercept(sys, "excepthook", _around_excepthook))
        _hooks.callback(intercept(threading, "excepthook", _around_thread_hook))
        _hooks.callback(intercept(sys, "exit", _around_exit))
    _listeners.append(listener)
    if _exit_hooks_pid != os.getpid():
        _exit_hooks_pid = os.getpid()
        atexit.register(_at_exit)
        # a child of multiprocessing exits through os._exit, which skips atexit
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=1)


def remove(listener: Listener) -> None:
    """Unregister a listener. After the last, restore the exception hooks and `sys.exit`."""
    _listeners[:] = [other for other in _listeners if other is not listener]
    if not _listeners:
        _hooks.close()


def _report_uncaught(error: BaseException | None, thread: int | None = None) -> None:
    """Pass an uncaught exception, unless it is None, to every listener."""
    for listener in _listeners[:] if error is not None else ():
        listener.uncaught(error, thread)  # type: ignore[arg-type]


def _around_excepthook(call: Callable[..., Any], error_type: Any, error: BaseException, frames: Any) -> Any:
    """Call the original `sys.excepthook`, and then report the exception to the listeners."""
    try:
        return call(error_type, error, frames)
    finally:
        _report_uncaught(error)


def _around_thread_hook(call: Callable[..., Any], details: Any) -> Any:
    """Call the original `threading.excepthook`, and then report the thread's exception to the listeners."""
    try:
        return call(details)
    finally:
        _report_uncaught(details.exc_value, threading.get_ident())


def _around_exit(call: Callable[..., Any], /, *args: Any) -> Any:
    """Report a failing `sys.exit` in the main thread as an uncaught exception, and then exit.

    Launchers such as Hydra and `torch.multiprocessing.spawn` print the exception themselves, and then call `sys.exit`.
    """
    if args and args[0] not in (None, 0) and threading.current_thread() is threading.main_thread():
        frames = None
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            frames = TracebackType(frames, frame, frame.f_lasti, line)
        _report_uncaught(sys.exc_info()[1] or SystemExit(args[0]).with_traceback(frames))
    return call(*args)


def _at_exit() -> None:
    """Report any exception that is ending the process, and then tell the listeners that the process exits."""
    _report_uncaught(
        getattr(sys, "last_value", None) if not hasattr(sys, "ps1") and "IPython" not in sys.modules else None
    )
    if isinstance(error := sys.exc_info()[1], Exception):  # in a child of multiprocessing, it is still propagating
        _report_uncaught(error)
    for listener in _listeners[:]:
        listener.process_ends()


def _drop_listeners_after_fork() -> None:
    """Tell each listener that it is in a forked child, and unregister it there."""
    for listener in _listeners[:]:
        listener.forked()
        remove(listener)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_listeners_after_fork)
