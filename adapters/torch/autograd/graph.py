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
    """Gives the monitors of forward and backward passes access to PyTorch's module calls and autograd graph."""

    tensor_type, xp = torch.Tensor, torch
    compiled_advice = "Set side_pass=True, or run the steps that matter under torch.compiler.set_stance('force_eager')"

    def __init__(self, reader: TorchReader) -> None:
        self._reader, self._on_host = reader, reader.devices.way in ("", "host")

    def install(self, calls: CallObserver, undo: ExitStack) -> None:
        """Report the calls of watched modules to `calls`, until `undo` is closed."""
        self.calls = calls
        undo.callback(watch(Watcher.of(calls.watched, self.hook(self._enter), self.hook(self._leave))))

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tell the observer that a module call begins, and return its frame.

        Return None for a call that cannot be read: one that is traced, transformed or captured in a graph.
        """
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
        """Tell the observer that a module call has ended with `result`."""
        with _compat.without_function_modes():
            self.calls.leave(frame, result)

    def hook_node(self, node: Any, hook: Callable[..., None], before: bool) -> Callable[[], None]:
        """Call `hook` before or after an autograd node runs, and return a function that removes it."""
        return patches.NODE_HOOK.apply(node, hook, before)

    def number(self, node: Any) -> int:
        """Return an autograd node's sequence number, which grows with each node that is created."""
        return cast(int, _compat.sequence_number(node))

    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor as a lazy NumPy array."""
        return self._reader.kernels.fetch(tensor)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` wrapped so that `torch.compile` does not trace it."""
        return _compat.disable(function)

    def recording(self) -> bool:
        """Return whether autograd is recording operations (grad mode is on)."""
        return torch.is_grad_enabled()

    def may_be_recomputed(self) -> bool:
        """Return whether this may be the first, gradient-free run of an activation checkpoint.

        An `autograd.Function` switches forward-mode gradients off while it runs, and `no_grad` does not.
        """
        return not _compat.forward_gradients_enabled() and not torch.is_inference_mode_enabled()

    def trains(self, root: Any) -> bool:
        """Return whether the model `root` is in training mode."""
        return bool(getattr(root, "training", True))

    def in_backward(self) -> bool:
        return _compat.in_backward()

    def when_pass_ends(self, action: Callable[[], None]) -> None:
        """Call `action` when the running backward pass ends."""
        _compat.after_backward(action)

    def running_node(self) -> int | None:
        """Return the sequence number of the autograd node that is running backward, or None."""
        node = _compat.running_node()
        return None if node is None else int(_compat.sequence_number(node))

    def next_number(self) -> int:
        """Return the sequence number that the next autograd node will get."""
        return int(_compat.next_sequence_number())

    def node(self, tensor: Any) -> Any:
        """Return the autograd node that produced the tensor, or None."""
        return tensor.grad_fn

    def edge(self, tensor: Any) -> Edge | None:
        """Return the autograd node and input index that receive the tensor's gradient, or None if there is none."""
        if (node := tensor.grad_fn) is not None:
            return node, tensor.output_nr
        if not tensor.requires_grad or tensor.layout != torch.strided:
            return None
        with _compat.without_dispatch_modes():
            view_node = tensor.view_as(tensor).grad_fn
        return None if view_node is None else (view_node.next_functions[0][0], 0)

    def key(self, node: Any) -> Hashable:
        """Return a key that identifies an autograd node while the node is alive."""
        return id(node)

    def base(self, tensor: Any, lasting: bool) -> Base | None:
        """Return how to get a view's gradient from that of its base tensor, or None if it is no such view.

        With `lasting`, the result keeps none of the tensor's memory alive.
        """
        base = _compat.base_of(tensor)
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype or type(tensor) is not torch.Tensor:
            return None
        base_layout = base.shape, base.stride()
        view_layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        if lasting:  # the stand-in shares the tensor's version counter, and none of its memory
            with _compat.without_dispatch_modes():
                tensor = tensor.detach()
                tensor.data = tensor.new_empty(0)
        version = _compat.version(tensor)

        def view_gradient(gradient: torch.Tensor) -> torch.Tensor:
            """Return the view's part of a gradient of the base tensor."""
            with self.quietly():
                if gradient.stride() != base_layout[1] or gradient.storage_offset():
                    gradient = gradient.new_empty_strided(*base_layout).copy_(gradient)
                return gradient.as_strided(*view_layout)

        def zero_outside_view(gradient: torch.Tensor) -> torch.Tensor:
            """Return a copy of the base tensor's gradient, with zeros outside the view."""
            with self.quietly():
                result = gradient.new_empty_strided(*base_layout).zero_()
                result.as_strided(*view_layout).copy_(view_gradient(gradient))
                return result

        return Base(
            (base.grad_fn, base.output_nr), lambda: _compat.version(tensor) != version, view_gradient, zero_outside_view
        )

    def fresh_base(self, tensor: Any, since: int) -> Edge | None:
        """Return the gradient edge of the tensor's base, if the tensor only reshapes all of a new base.

        A base is new if its node's sequence number is at least `since`. In any other case, return None.
        """
        base = _compat.base_of(tensor)
        if base is None or (node := base.grad_fn) is None or _compat.sequence_number(node) < since:
            return None
        covers_base = base.dtype == tensor.dtype and base.numel() == tensor.numel() and type(tensor) is torch.Tensor
        if not covers_base or not base.is_contiguous() or not tensor.is_contiguous():
            return None
        input_edges = tensor.grad_fn.next_functions
        return (node, base.output_nr) if tensor.grad_fn.name() in _RESHAPES and input_edges[0][0] is node else None

    def measure(self, tensor: Any) -> Any:
        """Return the tensor's statistics, computed out of sight of the program's modes."""
        with _compat.without_function_modes(), _compat.without_dispatch_modes():
            return self._reader.stats_of(tensor)

    def on_host(self, tensor: Any) -> bool:
        """Return whether the tensor's statistics can be read without waiting for a device."""
        return self._on_host and bool(tensor.is_cpu)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Hide the block's operations from autograd, autocast and dispatch modes."""
        with torch.no_grad(), _compat.without_autocast(), _compat.without_dispatch_modes():
            yield

    def array(self, tensor: Any) -> Any:
        """Return this rank's part of the tensor, detached."""
        return local_part(tensor).detach()

    def compiled_code_ran(self, modules: Iterable[Any]) -> bool:
        """Return whether `torch.compile` has compiled anything, or any of `modules` is TorchScript."""
        return bool(_compat.compiled_graphs()) or any(isinstance(module, torch.jit.ScriptModule) for module in modules)

    def has_gradient(self, parameter: Any) -> bool:
        return bool(parameter.is_leaf and parameter.grad is not None)


_RESHAPES = {"ViewBackward0", "ReshapeAliasBackward0", "SqueezeBackward1", "UnsqueezeBackward0"}
