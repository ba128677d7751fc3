"""Inspects MindSpore's cells, tensors and optimizers."""

from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.framework import Framework, Sample
from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.device.tensors import is_in_memory, type_name
from trainprobe.adapters.mindspore.step.families import OPTIMIZERS


class _MindSpore(Framework):
    name = "MindSpore"
    tensor_type = ms.Tensor
    module_type = ms.nn.Cell
    ignored_children = frozenset({_compat.RECOMPUTE_CHILD})

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the cell's own live dicts of parameters and of children."""
        return _compat.parameters_of(module), _compat.children_of(module)

    buffers = staticmethod(_compat.buffers_of)

    def changes(self, tensor: Any) -> object:
        """Return the tensor's version counter, which counts its in-place changes."""
        return _compat.version(tensor)

    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        """Return the name of the child that is the real network, if `module` is a training wrapper at the root."""
        is_builtin_wrapper = any(
            cls.__module__.startswith(("mindspore.nn.wrap", "mindspore.train")) for cls in type(module).__mro__
        )
        holds_optimizer = any(isinstance(child, OPTIMIZERS) for child in _compat.children_of(module).values())
        if at_root and (is_builtin_wrapper or holds_optimizer):
            return next((name for name in _compat.NETWORK_CHILDREN if name in _compat.children_of(module)), None)
        return None

    def depends_on_mode(self, module: Any) -> bool:
        """Return whether the cell is an active dropout or a batch norm, which depend on train or eval mode."""
        names = [cls.__name__ for cls in type(module).__mro__]
        is_dropout = any(name.startswith("Dropout") for name in names) and getattr(module, "p", None) != 0
        return is_dropout or any("BatchNorm" in name for name in names)

    def is_optimizer(self, candidate: Any) -> bool:
        return issubclass(type(candidate), OPTIMIZERS)

    def members_of(self, optimizer: Any) -> list[Any]:
        """Return the optimizer and every optimizer that it wraps."""
        return [cell for _, cell in optimizer.cells_and_names() if self.is_optimizer(cell)]

    def held_by(self, optimizer: Any) -> list[Any]:
        """Return the parameters that the optimizer updates."""
        return list(getattr(optimizer, "parameters", ()))

    def sample(self, tensor: Any) -> Sample | None:
        """Return a few evenly spaced elements of a float tensor, or None if it has another dtype or no values."""
        if tensor.has_init or "float" not in (dtype := type_name(tensor.dtype)) or not is_in_memory(tensor):
            return None
        values = tensor.asnumpy().reshape(-1)[:: Sample.stride(tensor.size)]
        return Sample(values.astype(np.float64), dtype, "")


FRAMEWORK = _MindSpore()
