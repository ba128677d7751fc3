"""Following PyTorch's forward and backward passes."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, cast

import torch

from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.core.lazy import Lazy
from trainprobe.core.passes.autograd import Autograd, Base, CallObserver, Edge


class TorchAutograd(Autograd):
    tensor_type, xp = torch.Tensor, torch
    compiled_advice = "Set side_pass=True, or run the steps that matter under torch.compiler.set_stance('force_eager')"

    def __init__(self, reader: TorchReader) -> None:
        self._reader, self._on_host = reader, reader.devices.way in ("", "host")

    def install(self, calls: CallObserver, undo: ExitStack) -> None:
        self.calls = calls
        undo.callback(watch(Watcher.of(calls.watched, self.hook(self._enter), self.hook(self._leave))))

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _compat.is_fake():
            return None
        if _compat.is_traced_or_transformed():
            self.calls.omit("*", "a pass cannot be read: it ran under torch.jit.trace or a torch.func transform")
            return None
        if capturing():
            self.calls.omit("*", "a pass cannot be read: it is captured in a graph")
            return None
        with _compat.without_function_modes():
            return self.calls.enter(module, args, kwargs)

    def _leave(self, frame: Any, result: Any) -> None:
        with _compat.without_function_modes():
            self.calls.leave(frame, result)

    def hook_node(self, node: Any, hook: Callable[..., None], before: bool) -> Callable[[], None]:
        return patches.NODE_HOOK.apply(node, hook, before)

    def number(self, node: Any) -> int:
        return cast(int, _compat.sequence_number(node))

    def fetch(self, tensor: Any) -> Lazy[Any]:
        return self._reader.kernels.fetch(tensor)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _compat.disable(function)

    def recording(self) -> bool:
        return torch.is_grad_enabled()

    def may_be_recomputed(self) -> bool:
        """An `autograd.Function` switches forward-mode gradients off while it runs, and `no_grad` does not."""
        return not _compat.forward_gradients_enabled() and not torch.is_inference_mode_enabled()

    def trains(self, root: Any) -> bool:
        return bool(getattr(root, "training", True))

    def in_backward(self) -> bool:
        return _compat.in_backward()

    def when_pass_ends(self, action: Callable[[], None]) -> None:
        _compat.after_backward(action)

    def running_node(self) -> int | None:
        node = _compat.running_node()
        return None if node is None else int(_compat.sequence_number(node))

    def next_number(self) -> int:
        return int(_compat.next_sequence_number())

    def node(self, tensor: Any) -> Any:
        return tensor.grad_fn

    def edge(self, tensor: Any) -> Edge | None:
        if (node := tensor.grad_fn) is not None:
            return node, tensor.output_nr
        if not tensor.requires_grad or tensor.layout != torch.strided:
            return None
        with _compat.without_dispatch_modes():
            made = tensor.view_as(tensor).grad_fn
        return None if made is None else (made.next_functions[0][0], 0)

    def key(self, node: Any) -> Hashable:
        return id(node)

    def base(self, tensor: Any, lasting: bool) -> Base | None:
        base = _compat.base_of(tensor)
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype or type(tensor) is not torch.Tensor:
            return None
        whole = base.shape, base.stride()
        part = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        if lasting:  # this shares the tensor's count of changes, and none of its memory
            with _compat.without_dispatch_modes():
                tensor = tensor.detach()
                tensor.data = tensor.new_empty(0)
        version = _compat.version(tensor)

        def cut(gradient: torch.Tensor) -> torch.Tensor:
            with self.quietly():
                if gradient.stride() != whole[1] or gradient.storage_offset():
                    gradient = gradient.new_empty_strided(*whole).copy_(gradient)
                return gradient.as_strided(*part)

        def alone(gradient: torch.Tensor) -> torch.Tensor:
            with self.quietly():
                result = gradient.new_empty_strided(*whole).zero_()
                result.as_strided(*part).copy_(cut(gradient))
                return result

        return Base((base.grad_fn, base.output_nr), lambda: _compat.version(tensor) != version, cut, alone)

    def fresh_base(self, tensor: Any, since: int) -> Edge | None:
        base = _compat.base_of(tensor)
        if base is None or (node := base.grad_fn) is None or _compat.sequence_number(node) < since:
            return None
        whole = base.dtype == tensor.dtype and base.numel() == tensor.numel() and type(tensor) is torch.Tensor
        if not whole or not base.is_contiguous() or not tensor.is_contiguous():
            return None
        before = tensor.grad_fn.next_functions
        return (node, base.output_nr) if tensor.grad_fn.name() in _RESHAPES and before[0][0] is node else None

    def measure(self, tensor: Any) -> Any:
        with _compat.without_function_modes(), _compat.without_dispatch_modes():
            return self._reader.stats_of(tensor)

    def on_host(self, tensor: Any) -> bool:
        return self._on_host and bool(tensor.is_cpu)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        with torch.no_grad(), _compat.without_autocast(), _compat.without_dispatch_modes():
            yield

    def array(self, tensor: Any) -> Any:
        return local_part(tensor).detach()

    def compiled_code_ran(self, modules: Iterable[Any]) -> bool:
        return bool(_compat.compiled_graphs()) or any(isinstance(module, torch.jit.ScriptModule) for module in modules)

    def has_gradient(self, parameter: Any) -> bool:
        return bool(parameter.is_leaf and parameter.grad is not None)


_RESHAPES = {"ViewBackward0", "ReshapeAliasBackward0", "SqueezeBackward1", "UnsqueezeBackward0"}
