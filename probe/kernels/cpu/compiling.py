"""Compiles Numba's kernels in the background, so that no step waits for them. NumPy's kernels are used meanwhile.

One child process on each machine fills the cache, under a file lock. Other ranks find the lock taken, and poll.
"""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from trainprobe.core.errors import describe, warn
from trainprobe.kernels.cpu import cache
from trainprobe.kernels.cpu.with_numpy import kernels as numpy_kernels

_POLL_S = 0.5
_MAX_LAUNCHES = 3
# The child exits if its parent is killed. A parent that exits normally first writes a byte to the child's stdin, so
# that the child goes on and fills the cache for the next run.
_CHILD_PROGRAM = """import os, sys, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
sys.path[:] = sys.argv[1:]
from trainprobe.kernels.cpu.compiling import COMPILER
COMPILER.compile_here()"""


class Compiler:
    """Switches the CPU kernels from NumPy's to Numba's once those are compiled. `kernels` is the module in use.

    Numba is not imported until its kernels are requested.
    """

    def __init__(self) -> None:
        self.kernels: Any = numpy_kernels
        self.is_pending = False  # whether Numba's kernels have been requested and may still arrive
        self._was_wanted, self._next_poll, self._launches = False, 0.0, 0
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def want(self) -> None:
        """Request Numba's kernels without waiting for the compiler. Only the first call has an effect."""
        if not self._was_wanted:
            self._was_wanted = self.is_pending = True
            self.poll()

    def poll(self) -> None:
        """Load Numba's kernels if they are cached, or else make sure that a process is compiling them.

        Calls within half a second of the last check do nothing.
        """
        if time.monotonic() < self._next_poll or not self._lock.acquire(blocking=False):
            return
        try:
            is_first, self._next_poll = not self._next_poll, time.monotonic() + _POLL_S
            if (folder := cache.folder()) is None:
                self._give_up("no folder can be written for them. Set NUMBA_CACHE_DIR to one")
            elif not (is_first and self._load_from_cache()) and (self._child is None or self._child.poll() is not None):
                self._load_or_launch(folder)
        except (ImportError, OSError) as error:
            self._give_up(describe(error))
        finally:
            self._lock.release()

    def compile_here(self) -> None:
        """Compile in this process the Numba kernels that are not cached, and switch to Numba's kernels."""
        from trainprobe.kernels.cpu.with_numba import jit, kernels

        jit.compile_despite_cache_errors(kernels.call_each)
        self.kernels, self.is_pending, self._was_wanted = kernels, False, True

    def _load_from_cache(self) -> bool:
        """Switch to Numba's kernels if all of them are cached, and return whether they were."""
        from trainprobe.kernels.cpu.with_numba import jit, kernels

        if jit.load_from_cache(kernels.call_each):
            self.kernels, self.is_pending = kernels, False
        return not self.is_pending

    def _load_or_launch(self, folder: Path) -> None:
        """Take the cache's file lock, then load the kernels or start a child process that compiles them.

        Do nothing if another process holds the lock. Give up after `_MAX_LAUNCHES` children.
        """
        self._release_child()
        with (folder / "compiling.lock").open("ab") as lock:
            if not _try_lock(lock):
                return
            cache.take_over_read_only(folder)
            if self._load_from_cache():
                return
            if self._launches == _MAX_LAUNCHES or not sys.executable or getattr(sys, "frozen", False):
                self._give_up("no process could compile them. Run trainprobe selftest --device cpu to see why")
                return
            self._launches += 1
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-c", _CHILD_PROGRAM, *map(os.fspath, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()] if sys.platform != "win32" else [],  # so the lock lasts as long as the child
                start_new_session=True,  # signals to the job's process group must not reach the child
            )
            atexit.register(self._release_child)

    def _release_child(self) -> None:
        """Drop the compiling child process, and tell it to keep running even after this process exits."""
        child, self._child = self._child, None
        if child is not None and child.stdin is not None:
            with contextlib.suppress(OSError), child.stdin:
                if child.poll() is None:
                    child.stdin.write(b"!")
            child.returncode = child.returncode or 0  # or `Popen` warns that it is still running

    def _give_up(self, reason: str) -> None:
        """Stop waiting for Numba's kernels, and warn that recording stays slower."""
        self.is_pending = False
        warn(f"the CPU kernels cannot be compiled, so steps are recorded more slowly: {reason}")


def _try_lock(lock: IO[bytes]) -> bool:
    """Try to lock the file without waiting. Return False only if another process holds the lock.

    Where files cannot be locked, the result is True, so every process compiles.
    """
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


COMPILER = Compiler()
