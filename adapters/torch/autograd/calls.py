"""Seeing PyTorch's modules being called.

Forward hooks would be pickled and copied with the model, traced by `torch.compile`, and would turn off the fast paths
of `nn.Transformer`. So calls are seen through a class attribute that an eager call asks for first and compiled code
never does. While calls are watched, that attribute is a descriptor.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.torch import _compat, patches
from trainprobe.core.passes.autograd import around_call


class Watcher(NamedTuple):
    """`around` takes what `watched` has returned for a module, unless that is None, and the call with its arguments."""

    watched: Callable[[Any], Any]
    around: Callable[..., Any]
    context: tuple[Any, ...] = ()  # the first arguments of `around`

    @staticmethod
    def of(watched: Callable[[Any], Any], enter: Callable[..., Any], leave: Callable[..., None]) -> "Watcher":
        """Make one from the parts of a `CallObserver`. `enter` and `leave` must be hidden from the compiler."""
        return Watcher(watched, around_call, (enter, leave))


class _Caller:
    """`Module.compile` sets the attribute on an instance, where it stays."""

    def __get__(self, module: Any, kind: Any = None) -> Any:
        call = None if module is None else module.__dict__.get(_compat.COMPILED_CALL)
        if module is not None and not _compat.is_compiling():
            for action in _state.before_calls:
                action(module)
            for watched, around, context in _state.watchers:
                if (tracked := watched(module)) is not None:
                    call = partial(around, *context, tracked, call or _compat.eager_call(module))
        return call

    def __set__(self, module: Any, call: Any) -> None:
        module.__dict__[_compat.COMPILED_CALL] = call

    def __delete__(self, module: Any) -> None:
        del module.__dict__[_compat.COMPILED_CALL]

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's classes, attributes and all."""
        return type(None), ()


class _State:
    """The lists are replaced, never changed: other threads may be reading them."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.before_calls: list[Callable[[Any], None]] = []
        self.lock = threading.RLock()
        self.users = Counter[Any]()  # of each class's descriptor, and of each watcher
        self.undo: dict[type, Undo] = {}


def _outside(watched: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same for a watcher that is added again, so that it is asked only once."""
    known = (one.watched for one in _state.watchers if getattr(one.watched, "__wrapped__", None) == watched)
    return next(known, None) or _compat.outside_the_compiler(watched)


def watch(watcher: Watcher, kinds: Collection[type] | None = None) -> Undo:
    """`kinds` are the classes whose calls matter, or None for all."""
    watcher = watcher._replace(watched=_outside(watcher.watched))
    with _state.lock:
        undo = _describe([torch.nn.Module] if kinds is None else kinds)
        _state.users[watcher] += 1
        _state.watchers = [*dict.fromkeys([*_state.watchers, watcher])]

    def remove() -> None:
        with _state.lock:
            _state.users -= Counter([watcher])
            _state.watchers = [one for one in _state.watchers if _state.users[one]]
            undo()

    return remove


def before_each_call(action: Callable[[Any], None]) -> Undo:
    """A watcher that `action` adds sees that same call."""
    with _state.lock:
        undo = _describe([torch.nn.Module])
        _state.before_calls = [*_state.before_calls, action]

    def remove() -> None:
        with _state.lock:
            _state.before_calls = [one for one in _state.before_calls if one is not action]
            undo()

    return remove


def _describe(kinds: Collection[type]) -> Undo:
    _compat.never_compile(_Caller.__get__)
    _compat.never_compile(around_call)
    for kind in kinds:
        if kind not in _state.undo:
            _state.undo[kind] = patches.MODULE_CALLS.apply(kind, _Caller())
        _state.users[kind] += 1

    def undo() -> None:
        _state.users -= Counter(kinds)
        for kind in (kind for kind in kinds if not _state.users[kind]):
            _state.undo.pop(kind)()

    return undo


_state = _State()
