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
    """`faulthandler` has one file for crashes in a process, so the program's own choice of that wins."""

    def __init__(self, path: Path, undo: ExitStack) -> None:
        path.parent.mkdir(exist_ok=True)
        self.descriptor, self._takes_crashes = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), False
        undo.callback(self._close, path)
        if not faulthandler.is_enabled():
            faulthandler.enable(self.descriptor)
            self._takes_crashes = True
            for name in ("enable", "disable"):
                undo.callback(intercept(faulthandler, name, self._around_choice))
            undo.callback(intercept(faulthandler, "is_enabled", lambda call: call() and not self._takes_crashes))

    def _around_choice(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._takes_crashes = False
        return call(*args, **kwargs)

    def let_go(self) -> None:
        """Leave crashes alone from here on, as a forked child must."""
        if self._takes_crashes:
            self._takes_crashes = False
            faulthandler.disable()

    def dump(self) -> None:
        self.clear()
        faulthandler.dump_traceback(self.descriptor)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self.descriptor, 0)

    def _close(self, path: Path) -> None:
        self.let_go()
        with contextlib.suppress(OSError):
            if not os.fstat(self.descriptor).st_size:
                path.unlink()
                path.parent.rmdir()
        os.close(self.descriptor)


class DeadMansTimer:
    """Dumps the stacks unless this thread winds it up again in time, which it cannot while native code holds the GIL.

    It signals this thread alone, so that no call of the program is interrupted. It works only on Linux.
    """

    def __init__(self, descriptor: int, undo: ExitStack) -> None:
        self._timer: ctypes.c_void_p | None = None
        with contextlib.suppress(OSError, AttributeError, RuntimeError, StopIteration):
            self._library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else ctypes.CDLL("")
            number = next(own for own in range(signal.SIGRTMIN + 11, signal.SIGRTMAX - 4) if self._is_free(own))
            event = (ctypes.c_int * 16)(0, 0, number, _TO_ONE_THREAD, threading.get_native_id())
            faulthandler.register(number, descriptor)
            undo.callback(faulthandler.unregister, number)
            if not self._library.timer_create(_MONOTONIC, event, ctypes.byref(timer := ctypes.c_void_p())):
                self._timer = timer
                undo.callback(self._library.timer_delete, timer)

    @staticmethod
    def _is_free(number: int) -> bool:
        action = ctypes.create_string_buffer(256)
        return not ctypes.CDLL(None).sigaction(number, None, action) and not any(
            action[: ctypes.sizeof(ctypes.c_void_p)]
        )

    def wind(self, seconds: float) -> None:
        if self._timer is not None:
            self._library.timer_settime(
                self._timer, 0, (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9)), None
            )


def read_stacks(path: Path, thread: int | None) -> tuple[str | None, list[Frame]]:
    """Return the reason of any native crash, and the frames of the thread that crashed or else of that thread."""
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MOST_BYTES)
    fatal = _FATAL.search(text)
    blocks = re.split(r"^(?=(?:Current thread|Thread) 0x)", text[fatal.start() if fatal else 0 :], flags=re.M)[1:]
    wanted = [block for block in blocks if fatal and block.startswith("Current") and "File" in block]
    wanted += [block for block in blocks if thread is not None and f"{thread:x} " in block.partition("\n")[0]] + blocks[
        -1:
    ]
    found = re.findall(r'File "(.+)", line (\d+) in (\S+)', wanted[0]) if wanted else []
    return fatal[1] if fatal else None, [Frame(file, int(line), function) for file, line, function in found]
