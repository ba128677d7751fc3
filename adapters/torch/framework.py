"""How PyTorch's modules are put together."""

from collections.abc import Sequence
from typing import Any

import torch

from trainprobe.adapters.common.framework import Framework, Sample
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import TYPE_NAMES, is_in_memory
from trainprobe.adapters.torch.distributed.engines import engine_of
from trainprobe.adapters.torch.distributed.placement import is_stage
from trainprobe.adapters.torch.step.wrappers import ParameterOptimizers, groups_within, wrappers_and_inner

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)


class _Torch(Framework):
    """Answers the shared adapter code's questions about PyTorch's modules, tensors and optimizers."""

    name = "PyTorch"
    tensor_type = torch.Tensor
    module_type = torch.nn.Module
    wrapper_children = _compat.WRAPPER_CHILDREN

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the module's own parameters and its children, by name."""
        parameters, children = _compat.module_contents(module)
        if isinstance(parameters, dict):
            return parameters, children
        return dict(parameters.items()), dict(children.items())  # TorchScript has mappings of its own

    buffers = staticmethod(_compat.buffers_of)

    def changes(self, tensor: Any) -> object:
        """Return the tensor's version counter, which counts in-place changes, or None for an inference tensor."""
        return None if tensor.is_inference() else _compat.version(tensor)

    def wrapped_child(self, module: Any, at_root: bool) -> str | None:
        """Return the name of the child that `module` only wraps, as DDP does, or None if it is no wrapper."""
        if isinstance(module, _WRAPPERS):
            return "module"
        # Further down, a child called `module` is more often part of the model, as in `Residual(module)`.
        parameters, children = self.contents(module)
        names = list(children)
        wraps = at_root and not parameters and names[:1] in (["module"], [_compat.FABRIC_CHILD])
        return names[0] if wraps and set(names[1:]) <= {_compat.FABRIC_ORIGINAL} else None

    def depends_on_mode(self, module: Any) -> bool:
        """Return whether the module itself behaves differently in training mode: it has dropout or is a batch norm."""
        rate = module.p if isinstance(module, _compat.Dropout) else vars(module).get("dropout")
        return isinstance(module, _compat.BatchNorm) or (isinstance(rate, float) and rate > 0)

    def is_optimizer(self, candidate: Any) -> bool:
        return issubclass(type(candidate), torch.optim.Optimizer)

    def members_of(self, optimizer: Any) -> list[Any]:
        """Return the optimizer and all the optimizers that it wraps."""
        if (engine := engine_of(optimizer)) is not None:
            return [optimizer, *engine.inner()]
        wrappers, inner = wrappers_and_inner(optimizer)
        return wrappers + inner

    def held_by(self, optimizer: Any) -> list[Any]:
        """Return the parameters that the optimizer trains, looking through wrappers and engines."""
        if (engine := engine_of(optimizer)) is not None:
            return [flat_slice.parameter for flat_slice in engine.slices()]
        return [
            tensor for group in groups_within(optimizer, wrappers_and_inner(optimizer)[1]) for tensor in group["params"]
        ]

    def in_backward(self) -> bool:
        return _compat.in_backward()

    def combine_optimizers(self, optimizers: Sequence[Any]) -> Any:
        """Return one object that stands for several optimizers of one parameter each, or None if they are not such."""
        are_per_parameter = all(
            self.is_optimizer(optimizer) and len(self.held_by(optimizer)) == 1 for optimizer in optimizers
        )
        return ParameterOptimizers(optimizers) if are_per_parameter and len(optimizers) > 1 else None

    def sample(self, tensor: Any) -> Sample | None:
        """Return a few evenly spaced elements of a plain float tensor, or else None. This waits for its device."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_floating_point():
            return None
        if not is_in_memory(tensor):
            return None
        values = tensor.detach().reshape(-1)[:: Sample.stride(tensor.numel())].cpu().double().numpy()
        return Sample(values, TYPE_NAMES.get(tensor.dtype, ""), str(tensor.device))

    def shape_of(self, tensor: Any) -> tuple[int, ...] | None:
        """Return the tensor's shape, or None if it is nested or not yet initialised."""
        return None if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)

    def model_in(self, given: Any) -> Any:
        """Return the module of a pipeline stage, and any other object as it is."""
        return given.submod if is_stage(given) else given


FRAMEWORK = _Torch()
