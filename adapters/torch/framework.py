"""How PyTorch's modules are put together."""

from collections.abc import Sequence
from typing import Any

import torch

from trainprobe.adapters.common.framework import Framework, Sample
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import TYPE_NAMES, is_in_memory
from trainprobe.adapters.torch.distributed.engines import engine_of
from trainprobe.adapters.torch.distributed.placement import is_stage
from trainprobe.adapters.torch.step.wrappers import ParameterOptimizers, family, groups_within

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)


class _Torch(Framework):
    name = "PyTorch"
    tensor_type = torch.Tensor
    module_type = torch.nn.Module
    wrapper_children = _compat.WRAPPER_CHILDREN

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        parameters, children = _compat.module_contents(module)
        if isinstance(parameters, dict):
            return parameters, children
        return dict(parameters.items()), dict(children.items())  # TorchScript has mappings of its own

    buffers = staticmethod(_compat.buffers_of)

    def changes(self, tensor: Any) -> object:
        return None if tensor.is_inference() else _compat.version(tensor)

    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        if isinstance(module, _WRAPPERS):
            return "module"
        # Further down, a child called `module` is more often part of the model, as in `Residual(module)`.
        parameters, children = self.contents(module)
        names = list(children)
        wraps = at_root and not parameters and names[:1] in (["module"], [_compat.FABRIC_CHILD])
        return names[0] if wraps and set(names[1:]) <= {_compat.FABRIC_ORIGINAL} else None

    def depends_on_mode(self, module: Any) -> bool:
        rate = module.p if isinstance(module, _compat.Dropout) else vars(module).get("dropout")
        return isinstance(module, _compat.BatchNorm) or (isinstance(rate, float) and rate > 0)

    def is_optimizer(self, candidate: Any) -> bool:
        return issubclass(type(candidate), torch.optim.Optimizer)

    def members_of(self, optimizer: Any) -> list[Any]:
        if (engine := engine_of(optimizer)) is not None:
            return [optimizer, *engine.inner()]
        wrappers, inner = family(optimizer)
        return wrappers + inner

    def held_by(self, optimizer: Any) -> list[Any]:
        if (engine := engine_of(optimizer)) is not None:
            return [flat_slice.parameter for flat_slice in engine.slices()]
        return [tensor for group in groups_within(optimizer, family(optimizer)[1]) for tensor in group["params"]]

    def in_backward(self) -> bool:
        return _compat.in_backward()

    def as_one(self, optimizers: Sequence[Any]) -> Any:
        are_such = all(self.is_optimizer(own) and len(self.held_by(own)) == 1 for own in optimizers)
        return ParameterOptimizers(optimizers) if are_such and len(optimizers) > 1 else None

    def sample(self, tensor: Any) -> Sample | None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_floating_point():
            return None
        if not is_in_memory(tensor):
            return None
        values = tensor.detach().reshape(-1)[:: Sample.stride(tensor.numel())].cpu().double().numpy()
        return Sample(values, TYPE_NAMES.get(tensor.dtype, ""), str(tensor.device))

    def shape_of(self, tensor: Any) -> tuple[int, ...] | None:
        return None if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)

    def model_in(self, given: Any) -> Any:
        return given.submod if is_stage(given) else given


FRAMEWORK = _Torch()
