"""Getting Numba's kernels with no step waiting for the compiler. NumPy's stand in until they are there.

One child process on each machine fills the cache, under a file lock. Other ranks find the lock taken, and look again.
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
_MOST_LAUNCHES = 3
# The child ends with a parent that is killed. One that exits says so first, and leaves the next run a full cache.
_PROGRAM = """import os, sys, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
sys.path[:] = sys.argv[1:]
from trainprobe.kernels.cpu.compiling import COMPILER
COMPILER.compile_here()"""


class Compiler:
    """`kernels` is the module to call now. Numba is not even imported until somebody wants it."""

    def __init__(self) -> None:
        self.kernels: Any = numpy_kernels
        self.is_pending = False  # whether Numba's kernels are wanted, and may yet come
        self._was_wanted, self._next_poll, self._launches = False, 0.0, 0
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def want(self) -> None:
        if not self._was_wanted:
            self._was_wanted = self.is_pending = True
            self.poll()

    def poll(self) -> None:
        """Load the kernels if the cache has them by now. Otherwise see to it that some process is compiling them."""
        if time.monotonic() < self._next_poll or not self._lock.acquire(blocking=False):
            return
        try:
            is_first, self._next_poll = not self._next_poll, time.monotonic() + _POLL_S
            if (folder := cache.folder()) is None:
                self._give_up("no folder can be written for them. Set NUMBA_CACHE_DIR to one")
            elif not (is_first and self._load()) and (self._child is None or self._child.poll() is not None):
                self._load_or_launch(folder)
        except (ImportError, OSError) as error:
            self._give_up(describe(error))
        finally:
            self._lock.release()

    def compile_here(self) -> None:
        """Compile in this process whatever the cache lacks."""
        from trainprobe.kernels.cpu.with_numba import jit, kernels

        jit.despite_the_cache(kernels.call_each)
        self.kernels, self.is_pending, self._was_wanted = kernels, False, True

    def _load(self) -> bool:
        from trainprobe.kernels.cpu.with_numba import jit, kernels

        if jit.from_the_cache(kernels.call_each):
            self.kernels, self.is_pending = kernels, False
        return not self.is_pending

    def _load_or_launch(self, folder: Path) -> None:
        self._release_child()
        with (folder / "compiling.lock").open("ab") as lock:
            if not _take(lock):
                return
            cache.take_over_read_only(folder)
            if self._load():
                return
            if self._launches == _MOST_LAUNCHES or not sys.executable or getattr(sys, "frozen", False):
                self._give_up("no process could compile them. Run trainprobe selftest --device cpu to see why")
                return
            self._launches += 1
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-c", _PROGRAM, *map(os.fspath, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()] if sys.platform != "win32" else [],  # so the lock lasts as long as the child
                start_new_session=True,  # a signal to the job's process group is not for it
            )
            atexit.register(self._release_child)

    def _release_child(self) -> None:
        child, self._child = self._child, None
        if child is not None and child.stdin is not None:
            with contextlib.suppress(OSError), child.stdin:
                if child.poll() is None:
                    child.stdin.write(b"!")
            child.returncode = child.returncode or 0  # or `Popen` warns that it is still running

    def _give_up(self, reason: str) -> None:
        self.is_pending = False
        warn(f"the CPU kernels cannot be compiled, so steps are recorded more slowly: {reason}")


def _take(lock: IO[bytes]) -> bool:
    """Return False if another process holds the lock. Where files cannot be locked, each process compiles."""
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


COMPILER = Compiler()
