"""The interface that hides how each framework stores a model's modules, parameters and optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainprobe.core.arrays import Floats


class Sample(NamedTuple):
    """A few elements of a tensor, taken from the same positions in every tensor of that shape."""

    values: Floats
    dtype: str
    device: str

    @staticmethod
    def stride(numel: int) -> int:
        """Return the odd step between sampled elements that gives about 64 of them."""
        return numel // 64 | 1


class Framework(ABC):
    """The operations for inspecting one framework's modules, tensors and optimizers."""

    name: str
    tensor_type: type
    module_type: type
    wrapper_children: frozenset[str] = frozenset()  # attribute names under which a wrapper holds the real module
    ignored_children: frozenset[str] = frozenset()  # children that the framework adds, and that only call their parent

    @abstractmethod
    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the module's own live dicts of parameters and of children."""

    buffers: Callable[[Any], dict[str, Any]]  # returns a module's own live dict of tensors that are not parameters

    @abstractmethod
    def changes(self, tensor: Any) -> object:
        """Return a value, such as a version counter, that changes when the tensor is modified in place."""

    @abstractmethod
    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        """Return the name of the child that `module` only wraps, or None. That name is left out of parameter names."""

    @abstractmethod
    def depends_on_mode(self, module: Any) -> bool:
        """Return whether the module itself behaves differently in train and eval mode, as dropout and batch norm do."""

    @abstractmethod
    def is_optimizer(self, candidate: Any) -> bool: ...

    @abstractmethod
    def members_of(self, optimizer: Any) -> list[Any]:
        """Return the optimizer and every optimizer that it wraps."""

    def combine_optimizers(self, optimizers: Sequence[Any]) -> Any:
        """Combine several single-parameter optimizers into one object. Return None for any other optimizers."""
        return None

    def in_backward(self) -> bool:
        """Return whether this thread is in a backward pass. It is always False where optimizers cannot step in one."""
        return False

    @abstractmethod
    def held_by(self, optimizer: Any) -> list[Any]:
        """Return the parameters that an instance of one of the framework's optimizer classes updates."""

    @abstractmethod
    def sample(self, tensor: Any) -> Sample | None:
        """Return a few elements of a plain float tensor, and None for any other. This waits for the device."""

    def shape_of(self, tensor: Any) -> tuple[int, ...] | None:
        """Return the tensor's shape, or None if it has none yet, like a lazy parameter."""
        return tuple(tensor.shape)

    def model_in(self, given: Any) -> Any:
        """Return the module that an object such as a pipeline stage stands for, or else `given` itself."""
        return given

    def is_module(self, candidate: Any) -> bool:
        """Return whether `candidate` is one of the framework's modules and is not an optimizer."""
        return issubclass(type(candidate), self.module_type) and not self.is_optimizer(candidate)

    def without_wrappers(self, name: str) -> str:
        """Return a dotted name without the parts that wrapper modules have added to it."""
        return ".".join(part for part in name.split(".") if part not in self.wrapper_children)
