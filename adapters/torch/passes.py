"""Seeing PyTorch's modules being called, and its backward passes.

Forward hooks would be pickled and copied with the model, traced by `torch.compile`, and would turn off the fast paths
of `nn.Transformer`. So calls are seen through `Module._compiled_call_impl`, which an eager call asks for first and
compiled code never does. While a pass is watched, that class attribute is a descriptor.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.utils._python_dispatch import _disable_current_modes

from trainprobe.adapters.autograd import Autograd, Base, Edge
from trainprobe.adapters.passes import Frame, Passes, Place, around_call
from trainprobe.adapters.torch.arrays import capturing
from trainprobe.adapters.torch.attention import AttentionWatch
from trainprobe.adapters.torch.backward import remove_hooks
from trainprobe.adapters.torch.tensors import local_part, plain

if TYPE_CHECKING:
    from trainprobe.adapters.source import HostSource

_SLOT = "_compiled_call_impl"
_lock = threading.RLock()
_watching: list["TorchAutograd"] = []


class _Caller:
    """`Module.compile` sets the attribute on an instance, where it stays."""

    def __get__(self, module: Any, kind: Any = None) -> Any:
        call = None if module is None else module.__dict__.get(_SLOT)
        if not torch.compiler.is_compiling():
            for one in _watching:
                if (place := one.passes.place_of(module)) is not None:
                    call = partial(around_call, one.enter, one.leave, place, call or module._call_impl)
        return call

    def __set__(self, module: Any, call: Any) -> None:
        module.__dict__[_SLOT] = call

    def __delete__(self, module: Any) -> None:
        del module.__dict__[_SLOT]


skip_code(_Caller.__get__.__code__)
skip_code(around_call.__code__)


class TorchAutograd(Autograd):
    tensor_type, xp = torch.Tensor, torch
    compiled_advice = "Run the steps that matter under torch.compiler.set_stance('force_eager')"

    def __init__(self, source: "HostSource") -> None:
        self._meter, self._measure, self._on_host = (
            source.meter.host,
            source.measure,
            source.devices.way in ("", "host"),
        )
        self._hooks: dict[int, tuple[Any, Any]] = {}

    def install(self, passes: Passes, undo: ExitStack) -> None:
        self.passes, self._attention = passes, AttentionWatch(self, passes)
        self.enter, self.leave = self.hook(self._enter), self.hook(self._leave)
        with _lock:
            if not _watching:
                setattr(torch.nn.Module, _SLOT, _Caller())
            _watching.append(self)
        undo.callback(self._uninstall)

    def _uninstall(self) -> None:
        self.watch_parameters(self.passes, [])
        with _lock:
            _watching.remove(self)
            if not _watching:
                setattr(torch.nn.Module, _SLOT, None)

    def _enter(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
            self.passes.trace.omit("*", "a pass cannot be read: it ran under torch.jit.trace or a torch.func transform")
            return None
        if capturing():
            self.passes.trace.omit("*", "a pass cannot be read: it is captured in a graph")
            return None
        with torch._C.DisableTorchFunction():
            frame = self.passes.enter(place, args, kwargs)
        if frame is not None and self.passes.watches_attention:
            self._attention.enter(frame)
        return frame

    def _leave(self, frame: Frame, result: Any) -> None:
        if frame.undo is not None:
            frame.undo()
        with torch._C.DisableTorchFunction():
            self.passes.leave(frame, result)

    def watch_parameters(self, passes: Passes, parameters: list[Any]) -> None:
        wanted = {id(p): p for p in parameters if not torch.nn.parameter.is_lazy(p)}
        if any(hasattr(p, "placements") for p in parameters):
            wanted |= {key: whole for key, whole in self._gathered(passes) if key in wanted}
        for key in [key for key, (tensor, _) in self._hooks.items() if wanted.get(key) is not tensor]:
            remove_hooks(*self._hooks.pop(key))
        for key in wanted.keys() - self._hooks.keys():
            hook = torch.utils.hooks.unserializable_hook(self.hook(partial(passes.local_gradient, key)))
            self._hooks[key] = wanted[key], wanted[key].register_hook(hook)

    def _gathered(self, passes: Passes) -> Iterator[tuple[int, Any]]:
        """FSDP2 runs its passes on other parameters than those that it shows. It makes them in the first."""
        for module in (place.member.module() for place in passes.places.values()):
            for group in module._get_fsdp_state()._fsdp_param_groups if hasattr(module, "_get_fsdp_state") else ():
                made = (one for one in group.fsdp_params if hasattr(one, "_unsharded_param"))
                yield from ((id(one.sharded_param), one._unsharded_param) for one in made)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        hidden: Callable[..., Any] = torch.compiler.disable(function)
        return hidden

    def recording(self) -> bool:
        return torch.is_grad_enabled()

    def may_be_recomputed(self) -> bool:
        """An `autograd.Function` switches forward-mode gradients off while it runs, and `no_grad` does not."""
        return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()

    def trains(self, root: Any) -> bool:
        return bool(getattr(root, "training", True))

    def in_backward(self) -> bool:
        return bool(torch._C._current_graph_task_id() != -1)

    def when_pass_ends(self, action: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(action)

    def running_node(self) -> int | None:
        node = torch._C._current_autograd_node()
        return None if node is None else int(node._sequence_nr())

    def next_number(self) -> int:
        return int(torch._C._autograd._get_sequence_nr())

    def node(self, tensor: Any) -> Any:
        return tensor.grad_fn

    def edge(self, tensor: Any) -> Edge | None:
        if (node := tensor.grad_fn) is not None:
            return node, tensor.output_nr
        if not tensor.requires_grad or tensor.layout != torch.strided:
            return None
        with _without_modes():
            made = tensor.view_as(tensor).grad_fn
        return None if made is None else (made.next_functions[0][0], 0)

    def key(self, node: Any) -> Hashable:
        return id(node)

    def base(self, tensor: Any, lasting: bool) -> Base | None:
        base = tensor._base
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype or type(tensor) is not torch.Tensor:
            return None
        whole = base.shape, base.stride()
        part = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        if lasting:  # this shares the tensor's count of changes, and none of its memory
            with _without_modes():
                tensor = tensor.detach()
                tensor.data = tensor.new_empty(0)
        version = tensor._version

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

        return Base((base.grad_fn, base.output_nr), lambda: tensor._version != version, cut, alone)

    def fresh_base(self, tensor: Any, since: int) -> Edge | None:
        base = tensor._base
        if base is None or (node := base.grad_fn) is None or node._sequence_nr() < since:
            return None
        whole = base.dtype == tensor.dtype and base.numel() == tensor.numel() and type(tensor) is torch.Tensor
        if not whole or not base.is_contiguous() or not tensor.is_contiguous():
            return None
        before = tensor.grad_fn.next_functions
        return (node, base.output_nr) if tensor.grad_fn.name() in _RESHAPES and before[0][0] is node else None

    def measure(self, tensor: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if self._on_host and (found := plain(tensor)) is not None:
                return self._meter.stats_of_one(*found)
        with _without_modes():
            return self._measure(tensor)

    def on_host(self, tensor: Any) -> bool:
        return self._on_host and bool(tensor.is_cpu)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        with torch.no_grad(), torch._C._DisableAutocast(), _without_modes():
            yield

    def array(self, tensor: Any) -> Any:
        return local_part(tensor).detach()

    def compiled_code_ran(self) -> bool:
        counters = sys.modules["torch._dynamo.utils"].counters
        scripted = (isinstance(place.member.module(), torch.jit.ScriptModule) for place in self.passes.places.values())
        return bool(counters.get("stats", {}).get("unique_graphs")) or any(scripted)

    def has_gradient(self, parameter: Any) -> bool:
        return bool(parameter.is_leaf and parameter.grad is not None)


_RESHAPES = {"ViewBackward0", "ReshapeAliasBackward0", "SqueezeBackward1", "UnsqueezeBackward0"}


def _without_modes() -> Any:
    """Selective checkpointing counts the operations of a forward pass, and ours would put it out of step."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
