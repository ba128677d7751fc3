"""The one reversible monkeypatch.

All interceptors of an attribute share one replacement, so they can be removed in any order. The last to go
puts the original back, unless another library has patched over it: then the replacement stays and does nothing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

Interceptor = Callable[..., Any]  # called with the next function in line, then the call's own arguments

_lock = threading.RLock()
_patches: dict[tuple[int, str], "_Patch"] = {}


def call_inherited(owner: type, name: str, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(super(owner, instance), name)(*args, **kwargs)


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.own = vars(owner).get(name)
        self.interceptors: list[Interceptor] = []
        self.original = getattr(owner, name)
        is_of_the_class = isinstance(owner, type) and getattr(self.original, "__self__", None) is owner
        if self.own is None and isinstance(owner, type):  # a base class may itself be patched later
            self.original = functools.partial(call_inherited, owner, name)
        self.chain = self.original

        @functools.wraps(getattr(owner, name))
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return self.chain(*args, **kwargs)

        self.replacement: Any = classmethod(replacement) if is_of_the_class and self.own is None else replacement
        setattr(owner, name, self.replacement)

    def link(self) -> None:
        chain = self.original
        for interceptor in self.interceptors:
            chain = functools.partial(interceptor, chain)
        self.chain = chain

    @property
    def in_place(self) -> bool:
        return vars(self.owner).get(self.name) is self.replacement


def intercept(owner: Any, name: str, interceptor: Interceptor) -> Callable[[], None]:
    """Route calls of a class's method, or of a module's or object's function. Returns what undoes that."""
    key = id(owner), name
    with _lock:
        if key not in _patches or not _patches[key].in_place:
            _patches[key] = _Patch(owner, name)
        patch = _patches[key]
        patch.interceptors.append(interceptor)
        patch.link()

    def undo() -> None:
        with _lock:
            patch.interceptors.remove(interceptor)
            patch.link()
            if patch.interceptors:
                return
            if _patches.get(key) is patch:
                del _patches[key]
            if patch.in_place and patch.own is None:
                delattr(owner, name)
            elif patch.in_place:
                setattr(owner, name, patch.own)

    return undo
