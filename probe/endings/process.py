"""Learning that an exception is the process's last: from the hooks that print it, from `sys.exit`, or at the exit."""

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
    def uncaught(self, error: BaseException, thread: int | None = None) -> None: ...
    def process_ends(self) -> None: ...
    def forked(self) -> None: ...


_listeners: list[Listener] = []
_hooks = ExitStack()
_exit_hooks_pid: int | None = None


def add(listener: Listener) -> None:
    global _exit_hooks_pid
    if not _listeners:
        _hooks.callback(intercept(sys, "excepthook", _around_excepthook))
        _hooks.callback(intercept(threading, "excepthook", _around_thread_hook))
        _hooks.callback(intercept(sys, "exit", _around_exit))
    _listeners.append(listener)
    if _exit_hooks_pid != os.getpid():
        _exit_hooks_pid = os.getpid()
        atexit.register(_at_exit)
        if multiprocessing.parent_process() is not None:  # such a child leaves through os._exit
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=1)


def remove(listener: Listener) -> None:
    _listeners[:] = [other for other in _listeners if other is not listener]
    if not _listeners:
        _hooks.close()


def _tell(error: BaseException | None, thread: int | None = None) -> None:
    for listener in _listeners[:] if error is not None else ():
        listener.uncaught(error, thread)  # type: ignore[arg-type]


def _around_excepthook(call: Callable[..., Any], kind: Any, error: BaseException, frames: Any) -> Any:
    try:
        return call(kind, error, frames)
    finally:
        _tell(error)


def _around_thread_hook(call: Callable[..., Any], details: Any) -> Any:
    try:
        return call(details)
    finally:
        _tell(details.exc_value, threading.get_ident())


def _around_exit(call: Callable[..., Any], /, *args: Any) -> Any:
    """Launchers such as Hydra and `torch.multiprocessing.spawn` print the exception themselves, and then exit."""
    if args and args[0] not in (None, 0) and threading.current_thread() is threading.main_thread():
        frames = None
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            frames = TracebackType(frames, frame, frame.f_lasti, line)
        _tell(sys.exc_info()[1] or SystemExit(args[0]).with_traceback(frames))
    return call(*args)


def _at_exit() -> None:
    _tell(getattr(sys, "last_value", None) if not hasattr(sys, "ps1") and "IPython" not in sys.modules else None)
    if isinstance(error := sys.exc_info()[1], Exception):  # in a child of multiprocessing, it is still on its way
        _tell(error)
    for listener in _listeners[:]:
        listener.process_ends()


def _in_child() -> None:
    for listener in _listeners[:]:
        listener.forked()
        remove(listener)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_child)
