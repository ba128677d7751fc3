"""What differs between frameworks in reading a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainprobe.core.arrays import Floats


class Sample(NamedTuple):
    """A few elements of a tensor, from the same places in any of that shape."""

    values: Floats
    dtype: str
    device: str

    @staticmethod
    def stride(numel: int) -> int:
        return numel // 64 | 1


class Framework(ABC):
    name: str
    tensor_type: type
    module_type: type
    wrapper_children: frozenset[str] = frozenset()  # names under which a wrapper holds the real module
    ignored_children: frozenset[str] = frozenset()  # of the framework's own, which only call their parent

    @abstractmethod
    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The module's own live dicts of parameters and of children."""

    buffers: Callable[[Any], dict[str, Any]]  # gives a module's own live dict of tensors that are no parameters

    @abstractmethod
    def changes(self, tensor: Any) -> object:
        """Something that moves when the tensor is changed in place."""

    @abstractmethod
    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        """The child whose name is left out of parameter names, if `module` is only a wrapper around it."""

    @abstractmethod
    def depends_on_mode(self, module: Any) -> bool:
        """Whether the module itself works differently in training, as dropout and batch norm do."""

    @abstractmethod
    def is_optimizer(self, candidate: Any) -> bool: ...

    @abstractmethod
    def members_of(self, optimizer: Any) -> list[Any]:
        """The optimizer and all that it wraps."""

    def as_one(self, optimizers: Sequence[Any]) -> Any:
        """Return what stands for several optimizers that each update one parameter, or None if they are not such."""
        return None

    def in_backward(self) -> bool:
        """Return whether this thread is inside a backward pass, where optimizers can step there."""
        return False

    @abstractmethod
    def held_by(self, optimizer: Any) -> list[Any]:
        """The parameters of an object of the framework's own optimizer classes."""

    @abstractmethod
    def sample(self, tensor: Any) -> Sample | None:
        """None unless it is a plain tensor of floats. This waits for its device."""

    def shape_of(self, tensor: Any) -> tuple[int, ...] | None:
        """None if it has none yet."""
        return tuple(tensor.shape)

    def model_in(self, given: Any) -> Any:
        """The module that an object such as a pipeline stage stands for, or else `given`."""
        return given

    def is_module(self, candidate: Any) -> bool:
        return issubclass(type(candidate), self.module_type) and not self.is_optimizer(candidate)

    def without_wrappers(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in self.wrapper_children)
