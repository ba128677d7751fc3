"""Reversible monkeypatching. All of trainprobe's patches go through this module.

All interceptors of an attribute share one replacement, so they can be removed in any order. Removing the last restores
the original, unless another library has patched over it: then the replacement stays and does nothing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

Interceptor = Callable[..., Any]  # called with the next function in line, then the call's own arguments

_lock = threading.RLock()
_patches: dict[tuple[int, str], "_Patch"] = {}


def call_inherited(owner: type, name: str, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method `name` that the class `owner` inherits from its bases."""
    return getattr(super(owner, instance), name)(*args, **kwargs)


class _Patch:
    """One patched attribute: its original, its replacement, and the interceptors that its calls go through."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.own_attribute = vars(owner).get(name)
        self.interceptors: list[Interceptor] = []
        self.original = getattr(owner, name)
        is_classmethod = isinstance(owner, type) and getattr(self.original, "__self__", None) is owner
        if self.own_attribute is None and isinstance(owner, type):  # a base class may itself be patched later
            self.original = functools.partial(call_inherited, owner, name)
        self.chain = self.original

        @functools.wraps(getattr(owner, name))
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return self.chain(*args, **kwargs)

        self.replacement: Any = (
            classmethod(replacement) if is_classmethod and self.own_attribute is None else replacement
        )
        setattr(owner, name, self.replacement)

    def rebuild_chain(self) -> None:
        """Nest the interceptors around the original function, with the newest outermost."""
        chain = self.original
        for interceptor in self.interceptors:
            chain = functools.partial(interceptor, chain)
        self.chain = chain

    @property
    def is_installed(self) -> bool:
        """Whether the attribute is still this patch's replacement, and has not been patched over."""
        return vars(self.owner).get(self.name) is self.replacement


def intercept(owner: Any, name: str, interceptor: Interceptor) -> Callable[[], None]:
    """Patch a method or function so that its calls go through `interceptor`. Return a function that undoes this."""
    key = id(owner), name
    with _lock:
        if key not in _patches or not _patches[key].is_installed:
            _patches[key] = _Patch(owner, name)
        patch = _patches[key]
        patch.interceptors.append(interceptor)
        patch.rebuild_chain()

    def undo() -> None:
        with _lock:
            patch.interceptors.remove(interceptor)
            patch.rebuild_chain()
            if patch.interceptors:
                return
            if _patches.get(key) is patch:
                del _patches[key]
            if patch.is_installed and patch.own_attribute is None:
                delattr(owner, name)
            elif patch.is_installed:
                setattr(owner, name, patch.own_attribute)

    return undo
