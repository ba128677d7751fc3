"""How kernels are compiled and cached.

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
_SOURCES = hashlib.sha256(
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
    """A helper whose sums may be reordered, so that they vectorise. NaN and Inf keep their meaning."""
    fastmath = {"reassoc", "nsz", "contract"}
    return cast(F, numba.njit(no_cpython_wrapper=True, fastmath=fastmath, **_OPTIONS)(function))


def entry(function: F) -> F:
    """Compile a function that Python calls, and keep the machine code in the cache folder."""
    function.__qualname__ += f"_{_SOURCES}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    if (folder := cache.folder()) is not None:
        programs_own, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = programs_own
    _ENTRIES.append(dispatcher)
    return cast(F, dispatcher)


def despite_the_cache(first_calls: Callable[[], None]) -> None:
    """A full disk or a damaged cache file must not keep a training run from starting."""
    for _ in _ENTRIES:
        try:
            return first_calls()
        except OSError:  # one more kernel is compiled, and could not be saved
            continue
        except (pickle.UnpicklingError, EOFError):
            for dispatcher in (one for one in _ENTRIES if not one.signatures):
                dispatcher.recompile()  # with no signature yet, this only empties its cache
    return first_calls()


class _NotCached(Exception):
    pass


class _Refusal(event.Listener):  # type: ignore[misc]
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def on_start(self, event: Any) -> None:
        if threading.get_ident() == self._thread and event.data["dispatcher"] in _ENTRIES:
            raise _NotCached

    def on_end(self, event: Any) -> None:
        pass


def from_the_cache(first_calls: Callable[[], None]) -> bool:
    """False, at once, if a kernel would have to be compiled."""
    try:
        with event.install_listener("numba:compile", _Refusal()):
            first_calls()
    except (_NotCached, OSError, pickle.UnpicklingError, EOFError):
        return False
    return True
