"""The interface that a framework supplies so that passes can be followed. Both have autograd nodes with like hooks."""

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, is_dataclass
from typing import Any, Protocol

from trainprobe.core.lazy import Lazy

Edge = tuple[Any, int]  # the node that made a tensor, and which of its results that is
_MOST_ITEMS_SEARCHED = 32
LEAF = 2**64 - 1  # the sequence number of a leaf's node


@dataclass(frozen=True, slots=True)
class Base:
    """The base tensor of a view. Once the view is changed in place, its gradient passes only through the base."""

    edge: Edge
    # whether the view has been changed in place
    changed: Callable[[], bool]
    cut: Callable[[Any], Any]  # returns the view's part of a gradient of the base
    alone: Callable[[Any], Any]  # returns a gradient of the base with zeros outside the view's part


class CallObserver(Protocol):
    """Receives the calls of modules."""

    def watched(self, module: Any) -> Any:
        """Return the object to pass to `enter` for this module, or None if its calls do not matter now."""

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Begin a module's call, and return its frame, or None if the call is not followed.

        If a frame is returned, `leave` must be called with it and the result, whatever happens.
        """

    def leave(self, frame: Any, result: Any) -> None: ...
    def omit(self, name: str, reason: str) -> None: ...


class Autograd(ABC):
    """A framework's module hooks, autograd nodes and tensors, as far as following a pass needs them."""

    tensor_type: type
    xp: Any  # the array library for the results of `array`
    compiled_advice: str

    @abstractmethod
    def install(self, calls: CallObserver, undo: ExitStack) -> None:
        """Report to `calls` each call of a module that it watches. Put the cleanup on `undo`."""

    @abstractmethod
    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` in a form that a compiler will not trace."""

    @abstractmethod
    def recording(self) -> bool:
        """Return whether autograd is recording operations now."""

    @abstractmethod
    def may_be_recomputed(self) -> bool:
        """Return whether this may be an activation checkpoint's first run, which gets its gradients in a second."""

    @abstractmethod
    def trains(self, root: Any) -> bool:
        """Return whether a forward pass of this model with gradients is training, even if no backward pass follows."""

    @abstractmethod
    def in_backward(self) -> bool: ...

    @abstractmethod
    def when_pass_ends(self, action: Callable[[], None]) -> None: ...

    @abstractmethod
    def running_node(self) -> int | None:
        """Return the sequence number of the node that the backward pass is running, or None if that is unknown."""

    @abstractmethod
    def next_number(self) -> int:
        """Return a lower bound on the sequence numbers of all nodes that are made from now on."""

    @abstractmethod
    def hook_node(self, node: Any, hook: Callable[..., None], before: bool) -> Callable[[], None]:
        """Have `hook` called before or after the node runs. Return a function that removes the hook."""

    @abstractmethod
    def number(self, node: Any) -> int:
        """Return the node's sequence number, which grows with each node that is made."""

    @abstractmethod
    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor of the probe's own as a NumPy array, lazily if it is on a device."""

    @abstractmethod
    def node(self, tensor: Any) -> Any:
        """Return the autograd node that made the tensor, or None."""

    @abstractmethod
    def edge(self, tensor: Any) -> Edge | None: ...

    @abstractmethod
    def key(self, node: Any) -> Hashable:
        """Return a key that identifies the node for as long as the node is held."""

    @abstractmethod
    def measure(self, tensor: Any) -> Any:
        """Return a tensor's column of statistics. Raise TypeError or ValueError if it cannot be read."""

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context that hides the probe's own operations from the program's autograd, modes and autocast."""

    @abstractmethod
    def array(self, tensor: Any) -> Any:
        """Return the tensor as an array of the library `xp`. Call this inside `quietly`."""

    @abstractmethod
    def compiled_code_ran(self, modules: Iterable[Any]) -> bool: ...

    @abstractmethod
    def has_gradient(self, parameter: Any) -> bool: ...

    def on_host(self, tensor: Any) -> bool:
        """Return whether a result for this tensor can be read without waiting for a device."""
        return False

    def base(self, tensor: Any, lasting: bool) -> Base | None:
        """Return the base of a view, or None for any other tensor. A `lasting` result keeps no tensor memory alive."""
        return None

    def fresh_base(self, tensor: Any, since: int) -> Edge | None:
        """Return the edge of the tensor's base, if the tensor only reshapes all of a new base. Otherwise return None.

        A base is new if its node's sequence number is at least `since`.
        """
        return None

    def tensors_in(self, value: Any) -> list[tuple[str, Any]]:
        """Return the tensors in a module's arguments or result, each with its path of positions, keys and fields."""
        return tensors_in(value, self.tensor_type)


def tensors_in(value: Any, tensor_type: type) -> list[tuple[str, Any]]:
    """Return the tensors nested in a value, each with its dotted path of positions, keys and fields."""
    unwrapped = value[0] if type(value) is tuple and len(value) == 1 else value
    if isinstance(unwrapped, tensor_type):
        return [("0", unwrapped)]
    tensors: list[tuple[str, Any]] = []
    _collect_tensors(value, tensor_type, "", (), tensors)
    return tensors


def _collect_tensors(
    value: Any, tensor_type: type, prefix: str, ancestor_ids: tuple[int, ...], tensors: list[tuple[str, Any]]
) -> None:
    """Append the tensors nested in a container to `tensors`, with their paths. `ancestor_ids` stops cycles."""
    if type(value) is list and len(value) > _MOST_ITEMS_SEARCHED and isinstance(value[0], int | float | str):
        return
    if isinstance(value, list | tuple):
        items: Any = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif isinstance(value, dict | UserDict):  # another mapping may make up its values, and draw random numbers for it
        items = dict.items(value if isinstance(value, dict) else value.data)
    elif isinstance(value, Mapping) and type(value).__module__.startswith(("tensordict.", "builtins")):
        items = value.items()
    elif is_dataclass(value) and not isinstance(value, type):
        items = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
    elif type(value).__module__.startswith("torch_geometric.data") and hasattr(value, "to_dict"):
        items = value.to_dict().items()
    else:
        return
    count_before = len(tensors)
    for index, (key, inner) in enumerate(items):
        if index == _MOST_ITEMS_SEARCHED and len(tensors) == count_before:  # a list of numbers or texts
            return
        if isinstance(inner, tensor_type):
            tensors.append((f"{prefix}{key}", inner))
        elif inner is not None and not isinstance(inner, int | float | str) and id(inner) not in ancestor_ids:
            _collect_tensors(inner, tensor_type, f"{prefix}{key}.", (*ancestor_ids, id(value)), tensors)


def around_call(
    enter: Callable[..., Any],
    leave: Callable[..., None],
    module: Any,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a module's `call` between `enter` and `leave`, and return its result.

    `leave` runs even if the call raises, unless `enter` has returned None.
    """
    frame, result = enter(module, args, kwargs), None
    try:
        result = call(*args, **kwargs)
        return result
    finally:
        if frame is not None:
            leave(frame, result)
