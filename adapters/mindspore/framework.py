"""How MindSpore's cells are put together."""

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
        return _compat.parameters_of(module), _compat.children_of(module)

    buffers = staticmethod(_compat.buffers_of)

    def changes(self, tensor: Any) -> object:
        return _compat.version(tensor)

    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        ours = any(
            kind.__module__.startswith(("mindspore.nn.wrap", "mindspore.train")) for kind in type(module).__mro__
        )
        trains = any(isinstance(child, OPTIMIZERS) for child in _compat.children_of(module).values())
        if at_root and (ours or trains):
            return next((name for name in _compat.NETWORK_CHILDREN if name in _compat.children_of(module)), None)
        return None

    def depends_on_mode(self, module: Any) -> bool:
        names = [kind.__name__ for kind in type(module).__mro__]
        drops = any(name.startswith("Dropout") for name in names) and getattr(module, "p", None) != 0
        return drops or any("BatchNorm" in name for name in names)

    def is_optimizer(self, candidate: Any) -> bool:
        return issubclass(type(candidate), OPTIMIZERS)

    def members_of(self, optimizer: Any) -> list[Any]:
        return [cell for _, cell in optimizer.cells_and_names() if self.is_optimizer(cell)]

    def held_by(self, optimizer: Any) -> list[Any]:
        return list(getattr(optimizer, "parameters", ()))

    def sample(self, tensor: Any) -> Sample | None:
        if tensor.has_init or "float" not in (dtype := type_name(tensor.dtype)) or not is_in_memory(tensor):
            return None
        values = tensor.asnumpy().reshape(-1)[:: Sample.stride(tensor.size)]
        return Sample(values.astype(np.float64), dtype, "")


FRAMEWORK = _MindSpore()
