"""Reading PyTorch's batches and labels, and finding the modules that take them."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.common.language import language_of
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.adapters.torch.device.tensors import PLAIN_TYPES, flat_view, is_in_memory, local_part, values_of
from trainprobe.adapters.torch.framework import FRAMEWORK
from trainprobe.core.data.access import DataAccess, Field
from trainprobe.core.data.entries import ModuleAccess
from trainprobe.core.data.language import Language
from trainprobe.core.lazy import Lazy
from trainprobe.core.passes.autograd import tensors_in
from trainprobe.core.pause import PAUSE

_NUMPY_FLOAT_TYPES = torch.float16, torch.float32, torch.float64
_ELEMENTS_AT_ONCE = 1 << 21


class TorchData(DataAccess):
    """Reads the PyTorch tensors of batches, labels and losses for the monitors, without waiting for a device."""

    tensor_type = torch.Tensor

    def __init__(self, reader: TorchReader) -> None:
        self._reader, self._way = reader, reader.devices.way
        self.measure, self.number = reader.stats_of, reader.number

    def field(self, name: str, tensor: Any) -> Field:
        """Describe one tensor of a batch by its name, shape and dtype."""
        if type(tensor) is not torch.Tensor or tensor.is_nested:
            tensor = local_part(tensor)
            return Field(name, tensor, FRAMEWORK.shape_of(tensor) or (), str(tensor.dtype).removeprefix("torch."))
        return Field(name, tensor, (*tensor.shape,), str(tensor.dtype)[6:])

    def values(self, tensor: Any, stride: int = 1) -> Lazy[Any]:
        """Return every `stride`-th element as a lazy, flat NumPy array, which may share the tensor's memory."""
        if self._way in ("", "host") and tensor.is_cpu and (view := flat_view(tensor)) is not None:
            return view[::stride]
        if stride == 1 and (fetch := self._reader.kernels.fetcher(tensor)) is not None:
            return fetch(tensor)
        if (values := values_of(tensor)).layout != torch.strided:
            raise TypeError("it is sparse")
        values = values.reshape(-1)[::stride]
        return self._fetch(
            values.float() if values.is_floating_point() and values.dtype not in _NUMPY_FLOAT_TYPES else values
        )

    def _fetch(self, values: Any) -> Lazy[Any]:
        """Return a tensor as a lazy NumPy array. One on the host is cloned, so NumPy never gets its storage."""
        return self._reader.kernels.fetch(values.clone() if self.is_on_host(values) else values)

    def watch_pulls(self, result: Any, take: Callable[[tuple[int, ...], Sequence[Lazy[Any]]], None]) -> None:
        """Hook the logits in a model's `result`, so that the backward pass calls `take` with their gradient's extremes.

        `take` gets the shape and, for each position, the least element, its index and the greatest element.
        """
        tensors = (tensor for _, tensor in tensors_in(result, torch.Tensor))
        logits = next((tensor for tensor in tensors if type(tensor) is torch.Tensor and tensor.ndim == 3), None)
        if logits is not None and logits.grad_fn is not None and not logits.is_nested and logits.numel():
            hook = partial(self._read_logit_gradient, logits.output_nr, take)
            patches.NODE_HOOK.apply(logits.grad_fn, _compat.disable(hook), True)

    def _read_logit_gradient(self, index: int, take: Callable[..., None], gradients: Sequence[Any]) -> None:
        """Pass `take` the shape of the logits' gradient, and its minimum, argmin and maximum at each position."""
        gradient = gradients[index]
        if type(gradient) is not torch.Tensor or gradient.layout != torch.strided or PAUSE.is_on:
            return
        # If this fails, the model's arguments are used instead.
        with contextlib.suppress(RuntimeError), self.quietly(), torch.no_grad():
            if not _compat.is_traced_or_transformed():
                lowest, tokens = gradient.min(-1)
                parts = lowest.float(), tokens, gradient.amax(-1).float()
                take(tuple(gradient.shape), [self.copy(part) for part in parts])

    def row_distances(self, matrix: Any) -> Lazy[Any]:
        """Return each row's distance from the mean row, then each row's norm. Return None for an unreadable matrix."""
        if type(matrix) not in PLAIN_TYPES or not matrix.is_floating_point() or not is_in_memory(matrix):
            return None
        with torch.no_grad():
            blocks = matrix.detach().split(max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1))
            mean = sum(block.float().sum(0) for block in blocks) / len(matrix)
            distances = [(block.float() - centre).norm(dim=1) for centre in (mean, 0) for block in blocks]
            return self.copy(torch.cat(distances))

    def row_sums(self, tensor: Any) -> Lazy[Any]:
        """Return the tensor's sums over all axes but the first, as a lazy NumPy array. A sparse tensor gives zeros."""
        values = values_of(tensor)
        if values.layout != torch.strided:
            return np.zeros(len(values))
        return self._fetch(values.sum(list(range(1, values.ndim)), dtype=torch.float32) if values.ndim > 1 else values)

    def is_on_host(self, tensor: Any) -> bool:
        """Return whether the tensor is read by the CPU, and not by kernels on its device."""
        return self._way == "host" or (not self._way and bool(tensor.is_cpu) and tensor.layout == torch.strided)

    def share_memory(self, tensor: Any, other: Any) -> bool:
        """Return whether two tensors are the same object or start at the same address."""
        are_plain = all(type(operand) in PLAIN_TYPES and _compat.has_storage(operand) for operand in (tensor, other))
        return tensor is other or (are_plain and tensor.data_ptr() == other.data_ptr() != 0)

    def memory_of(self, tensor: Any) -> Hashable:
        """Return a key that is the same for tensors that start at one address, until they are changed in place."""
        if type(tensor) is not torch.Tensor or not _compat.has_storage(tensor) or tensor.is_inference():
            return id(tensor)
        return tensor.data_ptr(), _compat.version(tensor)

    def has_history(self, tensor: Any) -> bool:
        """Return whether the tensor was computed from something that requires a gradient."""
        return tensor.grad_fn is not None

    def gives_gradients(self, module: Any) -> bool:
        """Return whether a module call made at this point gets gradients, at once or when a checkpoint reruns it."""
        return torch.is_grad_enabled() or not (_compat.forward_gradients_enabled() or torch.is_inference_mode_enabled())

    def is_real_pass(self) -> bool:
        """Return whether this is the program's own pass, and not a replay, trace, graph capture or recomputation."""
        return not PAUSE.is_on and _compat.is_first_run() and not capturing()

    def is_transformed(self) -> bool:
        """Return whether the program's own pass is running under a `torch.func` transform."""
        return not PAUSE.is_on and _compat.is_only_transformed()

    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context that hides trainprobe's operations from the program's function and dispatch modes."""
        if not _compat.has_dispatch_modes():
            return _compat.without_function_modes()
        contexts = ExitStack()
        contexts.enter_context(_compat.without_function_modes())
        contexts.enter_context(_compat.without_dispatch_modes())
        return contexts


class TorchModules(ModuleAccess):
    """Inspects and watches PyTorch modules, so that the `data` monitor can find those that take batches."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def watch(self, kinds: Collection[type] | None) -> Callable[[], None]:
        """Report calls of modules of the classes `kinds`, or of all, and return a function that stops this."""
        return watch(self._watcher, kinds)

    def inner(self, module: Any) -> Any:
        """Return the module whose calls a `torch.compile` or `DataParallel` wrapper hides, or else None."""
        children = module.__dict__.get(_compat.CHILDREN)
        if type(children) is not dict:
            return None
        if isinstance(module, torch.nn.DataParallel):  # `DataParallel` calls replicas of its module
            return children.get("module")
        inner = children.get(_compat.COMPILED_CHILD)
        return inner.module if isinstance(inner, torch.nn.parallel.DistributedDataParallel) else inner

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the module's own parameters and its children, by name."""
        return FRAMEWORK.contents(module)

    def depends_on_mode(self, module: Any) -> bool:
        """Return whether the module itself behaves differently in training mode, as dropout and batch norm do."""
        return FRAMEWORK.depends_on_mode(module)

    def forward_of(self, module: Any) -> Any:
        return module.forward

    def language_of(self, module: Any, access: DataAccess) -> Language:
        """Return a language model's vocabulary and special token ids, from its configuration and tokenizer."""
        return language_of(FRAMEWORK, module, access.row_distances)
