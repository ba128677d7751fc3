"""Intercepts the calls of PyTorch modules.

Forward hooks would be pickled and copied with the model, traced by `torch.compile`, and would turn off the fast paths
of `nn.Transformer`. So calls are seen through a class attribute that an eager call looks up first and compiled code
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
    """A pair of callbacks for module calls: `watched` picks the modules, and `around` wraps their calls.

    Unless `watched(module)` returns None, `around` gets that result, then the call and its arguments.
    """

    watched: Callable[[Any], Any]
    around: Callable[..., Any]
    context: tuple[Any, ...] = ()  # the first arguments of `around`

    @staticmethod
    def of(watched: Callable[[Any], Any], enter: Callable[..., Any], leave: Callable[..., None]) -> "Watcher":
        """Build a watcher that calls `enter` before and `leave` after each watched module call.

        The arguments are the methods of a `CallObserver`. `enter` and `leave` must be hidden from the compiler.
        """
        return Watcher(watched, around_call, (enter, leave))


class _ModuleCallDescriptor:
    """Replaces `Module._compiled_call_impl`, so that watchers can wrap each eager module call.

    `Module.compile` sets that attribute on an instance, where it stays.
    """

    def __get__(self, module: Any, kind: Any = None) -> Any:
        """Run the before-call actions, and return the module's call wrapped by each watcher that wants it.

        If none does, return the module's compiled call, or None.
        """
        call = None if module is None else module.__dict__.get(_compat.COMPILED_CALL)
        if module is not None and not _compat.is_compiling():
            for action in _registry.before_calls:
                action(module)
            for watched, around, context in _registry.watchers:
                if (tracked := watched(module)) is not None:
                    call = partial(around, *context, tracked, call or _compat.eager_call(module))
        return call

    def __set__(self, module: Any, call: Any) -> None:
        """Store the module's compiled call on the instance."""
        module.__dict__[_compat.COMPILED_CALL] = call

    def __delete__(self, module: Any) -> None:
        """Remove the module's compiled call from the instance."""
        del module.__dict__[_compat.COMPILED_CALL]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, since cloudpickle copies a script's classes with all their attributes."""
        return type(None), ()


class _Registry:
    """Holds the process's watchers and installed descriptors.

    The lists are replaced, never changed in place, since other threads may be reading them.
    """

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.before_calls: list[Callable[[Any], None]] = []
        self.lock = threading.RLock()
        self.use_counts = Counter[Any]()  # of each class's descriptor, and of each watcher
        self.undo: dict[type, Undo] = {}


def _uncompiled_filter(watched: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the module filter `watched`, hidden from the compiler.

    A filter that is already registered gets the same wrapper, so a watcher that is added twice runs only once.
    """
    wrappers = (
        watcher.watched for watcher in _registry.watchers if getattr(watcher.watched, "__wrapped__", None) == watched
    )
    return next(wrappers, None) or _compat.outside_the_compiler(watched)


def watch(watcher: Watcher, kinds: Collection[type] | None = None) -> Undo:
    """Register a watcher of module calls, and return a function that removes it.

    `kinds` are the module classes whose calls matter, or None for all.
    """
    watcher = watcher._replace(watched=_uncompiled_filter(watcher.watched))
    with _registry.lock:
        undo = _install_descriptor([torch.nn.Module] if kinds is None else kinds)
        _registry.use_counts[watcher] += 1
        _registry.watchers = [*dict.fromkeys([*_registry.watchers, watcher])]

    def remove() -> None:
        """Release this registration of the watcher, and its use of the descriptors."""
        with _registry.lock:
            _registry.use_counts -= Counter([watcher])
            _registry.watchers = [other for other in _registry.watchers if _registry.use_counts[other]]
            undo()

    return remove


def before_each_call(action: Callable[[Any], None]) -> Undo:
    """Call `action(module)` before every module call, and return a function that stops this.

    A watcher that `action` adds sees that same call.
    """
    with _registry.lock:
        undo = _install_descriptor([torch.nn.Module])
        _registry.before_calls = [*_registry.before_calls, action]

    def remove() -> None:
        """Unregister the action, and release its use of the descriptor."""
        with _registry.lock:
            _registry.before_calls = [other for other in _registry.before_calls if other is not action]
            undo()

    return remove


def _install_descriptor(kinds: Collection[type]) -> Undo:
    """Put the call descriptor on each module class in `kinds`, and return a function that releases it."""
    _compat.never_compile(_ModuleCallDescriptor.__get__)
    _compat.never_compile(around_call)
    for kind in kinds:
        if kind not in _registry.undo:
            _registry.undo[kind] = patches.MODULE_CALLS.apply(kind, _ModuleCallDescriptor())
        _registry.use_counts[kind] += 1

    def undo() -> None:
        """Release the descriptors, and remove each one that has no user left."""
        _registry.use_counts -= Counter(kinds)
        for kind in (kind for kind in kinds if not _registry.use_counts[kind]):
            _registry.undo.pop(kind)()

    return undo


_registry = _Registry()
