"""Holds the decorators that compile the kernels with Numba, and loads the kernels from Numba's cache.

Kernels hold no Python object and allocate nothing, so they run without the GIL and survive a fork.
"""

import hashlib
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from trainprobe.kernels.cpu import cache

F = TypeVar("F", bound=Callable[..., Any])

_ENTRIES: list[Any] = []
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Numba notices an edit only in the file of the cached function, not in those that it calls.
_SOURCE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()[:12]


# Numba does integer arithmetic in the type that it infers, so kernels name the one that they mean.
i32: Callable[[Any], int] = cast(Any, np.int32)
i64: Callable[[Any], int] = cast(Any, np.int64)
f64: Callable[[Any], float] = cast(Any, np.float64)


def helper(function: F) -> F:
    """Compile a function that only other kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def reduction(function: F) -> F:
    """Compile a helper whose sums may be reordered, so that they vectorise. NaN and Inf keep their meaning."""
    fastmath = {"reassoc", "nsz", "contract"}
    return cast(F, numba.njit(no_cpython_wrapper=True, fastmath=fastmath, **_OPTIONS)(function))


def entry(function: F) -> F:
    """Compile a function that Python calls, and keep the machine code in the cache folder."""
    function.__qualname__ += f"_{_SOURCE_HASH}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    if (folder := cache.folder()) is not None:
        saved_cache_dir, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = saved_cache_dir
    _ENTRIES.append(dispatcher)
    return cast(F, dispatcher)


def compile_despite_cache_errors(first_calls: Callable[[], None]) -> None:
    """Run `first_calls`, which compiles the kernels, and retry if the cache cannot be written or is damaged.

    A full disk or a damaged cache file must not keep a training run from starting.
    """
    for _ in _ENTRIES:
        try:
            return first_calls()
        except OSError:  # one more kernel has been compiled, but could not be saved
            continue
        except (pickle.UnpicklingError, EOFError):
            for dispatcher in (kernel for kernel in _ENTRIES if not kernel.signatures):
                dispatcher.recompile()  # with no signature yet, this only empties its cache
    return first_calls()


class _NotCached(Exception):
    """Raised to stop Numba from compiling a kernel that is not in the cache."""

    pass


class _CompileBlocker(event.Listener):  # type: ignore[misc]
    """A Numba listener that stops this thread from compiling any entry kernel."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def on_start(self, event: Any) -> None:
        """Raise `_NotCached` if Numba starts to compile an entry kernel in the thread that created this listener."""
        if threading.get_ident() == self._thread and event.data["dispatcher"] in _ENTRIES:
            raise _NotCached

    def on_end(self, event: Any) -> None:
        pass


def load_from_cache(first_calls: Callable[[], None]) -> bool:
    """Load the kernels from the cache by running `first_calls`. Return False at once if any needs compiling."""
    try:
        with event.install_listener("numba:compile", _CompileBlocker()):
            first_calls()
    except (_NotCached, OSError, pickle.UnpicklingError, EOFError):
        return False
    return True
