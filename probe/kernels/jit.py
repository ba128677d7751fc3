"""How kernels are compiled and cached.

Kernels hold no Python object and allocate nothing, so they run without the GIL and survive a fork.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Numba notices an edit only in the file of the cached function, not in those that it calls.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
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
    """Compile a function that Python calls, and cache it beside the package or in the user's cache."""
    function.__qualname__ += f"_{_SOURCES}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # nowhere to write: each process compiles for itself
        dispatcher.enable_caching()
        dispatcher._cache = _Forgiving(dispatcher._cache)
    return cast(F, dispatcher)


class _Forgiving:
    """A Numba cache for which a full disk or a damaged file costs a compilation and nothing else."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The public method first imports the whole compiler, which takes 0.6 s and 50 MB. Loading machine
            # code needs only the runtime's symbols.
            rtsys.initialize(context)
            return self._cache._load_overload(signature, context)
        except Exception:  # noqa: BLE001 - unpickling damaged bytes can raise anything
            with contextlib.suppress(OSError):
                self._cache.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            self._cache.save_overload(signature, compiled)
