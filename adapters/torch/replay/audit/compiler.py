"""Compiling a model's modules one by one, to find the innermost that the compiler gets wrong."""

import time
import types
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.core.pause import PAUSE
from trainprobe.replay.audit.observer import Arguments, ObservedCall, Observer
from trainprobe.replay.audit.tensors import Array, distance
from trainprobe.replay.trees import map_leaves

_PATIENCE_S = 120.0


def _call_forward(module: Any, args: Any, kwargs: Any) -> Any:
    """Call the module's `forward` directly, without its hooks."""
    return type(module).forward(module, *args, **kwargs)


class FirstCalls(Observer):
    """Keeps the arguments of the first call of each class of module."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[type, tuple[ObservedCall, Arguments]] = {}

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Keep a copy of the arguments if this is the first call of the module's class."""
        if type(call.module) not in self.arguments:
            self.arguments[type(call.module)] = (
                call,
                map_leaves(arguments, torch.Tensor, lambda tensor: tensor.detach().clone()),
            )
        return arguments


def innermost_miscompiled(
    calls: FirstCalls, compile_: Callable[[Any], Any], tolerance: float
) -> tuple[Any, float] | None:
    """Compile modules one by one, innermost first, and return the first that differs from eager, with its error.

    Each gets a code object of its own, so that the compiler's cache for the program's code stays as it is.
    """
    deadline, first_calls = time.monotonic() + _PATIENCE_S, dict(calls.arguments.values())
    for call in (call for call in calls.calls if call in first_calls and time.monotonic() < deadline):
        own_code = types.FunctionType(_call_forward.__code__.replace(co_name=f"alone_{id(call)}"), globals())
        with PAUSE(), _compat.eagerly():
            eager = _sketch_forward_and_backward(_call_forward, call.module, first_calls[call])
        error = max(
            map(distance, eager, _sketch_forward_and_backward(compile_(own_code), call.module, first_calls[call])),
            default=0.0,
        )
        if error > tolerance:
            return call.module, error
    return None


def _sketch_forward_and_backward(function: Callable[..., Any], module: Any, arguments: Arguments) -> list[Array]:
    """Return sketches of the module's results, and of the gradients that they give to its inputs."""
    leaves: list[torch.Tensor] = []

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of an input. A float one gets a new leaf, whose gradient is taken."""
        if not tensor.is_floating_point():
            return tensor.clone()
        leaves.append(tensor.clone().requires_grad_())
        return leaves[-1].clone()

    with torch.enable_grad():
        results = OPS.floats_in(function(module, *map_leaves(arguments, torch.Tensor, fresh)))
    outputs = [result for result in results if result.requires_grad]
    seeds = [OPS.noise(output, 0) for output in outputs]
    gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs and leaves else ()
    return [OPS.sketch(tensor).values for tensor in OPS.floats_in([*results, *gradients])]
