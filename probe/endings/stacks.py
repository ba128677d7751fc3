"""The file into which `faulthandler` writes each thread's stack, at a hang or a native crash."""

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainprobe.core.patch import intercept
from trainprobe.endings.record import Frame

_MOST_BYTES = 1 << 20
_FATAL = re.compile("^Fatal Python error: (.*)", re.M)
_TO_ONE_THREAD, _MONOTONIC = 4, 1  # Linux's SIGEV_THREAD_ID and CLOCK_MONOTONIC


class StackFile:
    """A rank's file of stack dumps, which also receives `faulthandler`'s report of a native crash.

    `faulthandler` has one crash file for each process, so if the program enables or disables it, that choice wins.
    """

    def __init__(self, path: Path, undo: ExitStack) -> None:
        """Open the file, and direct crash reports to it unless `faulthandler` is already enabled. `undo` closes it."""
        path.parent.mkdir(exist_ok=True)
        self.descriptor, self._catches_crashes = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), False
        undo.callback(self._close, path)
        if not faulthandler.is_enabled():
            faulthandler.enable(self.descriptor)
            self._catches_crashes = True
            for name in ("enable", "disable"):
                undo.callback(intercept(faulthandler, name, self._around_enable_or_disable))
            undo.callback(intercept(faulthandler, "is_enabled", lambda call: call() and not self._catches_crashes))

    def _around_enable_or_disable(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pass on the program's own call of `faulthandler.enable` or `disable`, and give up the crash reports."""
        self._catches_crashes = False
        return call(*args, **kwargs)

    def stop_catching_crashes(self) -> None:
        """Disable `faulthandler` if it was enabled for this file, as a forked child must."""
        if self._catches_crashes:
            self._catches_crashes = False
            faulthandler.disable()

    def dump(self) -> None:
        """Replace the file's content with the current stack of each thread."""
        self.clear()
        faulthandler.dump_traceback(self.descriptor)

    def clear(self) -> None:
        """Empty the file."""
        with contextlib.suppress(OSError):
            os.ftruncate(self.descriptor, 0)

    def _close(self, path: Path) -> None:
        """Stop catching crashes and close the file. If it is empty, delete it, and its folder if that is empty too."""
        self.stop_catching_crashes()
        with contextlib.suppress(OSError):
            if not os.fstat(self.descriptor).st_size:
                path.unlink()
                path.parent.rmdir()
        os.close(self.descriptor)


class WatchdogTimer:
    """A kernel timer that dumps all stacks unless it is restarted in time, as when native code hangs holding the GIL.

    It signals only the thread that created it, so that no call of the program is interrupted. It works only on Linux.
    """

    def __init__(self, descriptor: int, undo: ExitStack) -> None:
        """Create the timer, with a free real-time signal on which `faulthandler` dumps the stacks to `descriptor`."""
        self._timer: ctypes.c_void_p | None = None
        with contextlib.suppress(OSError, AttributeError, RuntimeError, StopIteration):
            self._library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else ctypes.CDLL("")
            signal_number = next(
                candidate
                for candidate in range(signal.SIGRTMIN + 11, signal.SIGRTMAX - 4)
                if self._has_no_handler(candidate)
            )
            event = (ctypes.c_int * 16)(0, 0, signal_number, _TO_ONE_THREAD, threading.get_native_id())
            faulthandler.register(signal_number, descriptor)
            undo.callback(faulthandler.unregister, signal_number)
            if not self._library.timer_create(_MONOTONIC, event, ctypes.byref(timer := ctypes.c_void_p())):
                self._timer = timer
                undo.callback(self._library.timer_delete, timer)

    @staticmethod
    def _has_no_handler(signal_number: int) -> bool:
        """Return whether a signal has the default action, with no handler from Python or native code."""
        action = ctypes.create_string_buffer(256)
        return not ctypes.CDLL(None).sigaction(signal_number, None, action) and not any(
            action[: ctypes.sizeof(ctypes.c_void_p)]
        )

    def restart(self, seconds: float) -> None:
        """Set the timer to fire in `seconds`, in place of its earlier deadline."""
        if self._timer is not None:
            self._library.timer_settime(
                self._timer, 0, (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9)), None
            )


def read_stacks(path: Path, thread: int | None) -> tuple[str | None, list[Frame]]:
    """Parse a stack file, and return the reason of any native crash and one thread's frames, innermost first.

    The thread is the one that crashed, or else the one with the id `thread`, or else the last in the file.
    """
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MOST_BYTES)
    fatal = _FATAL.search(text)
    blocks = re.split(r"^(?=(?:Current thread|Thread) 0x)", text[fatal.start() if fatal else 0 :], flags=re.M)[1:]
    candidates = [block for block in blocks if fatal and block.startswith("Current") and "File" in block]
    candidates += [
        block for block in blocks if thread is not None and f"{thread:x} " in block.partition("\n")[0]
    ] + blocks[-1:]
    matches = re.findall(r'File "(.+)", line (\d+) in (\S+)', candidates[0]) if candidates else []
    return fatal[1] if fatal else None, [Frame(file, int(line), function) for file, line, function in matches]
