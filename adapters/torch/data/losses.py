"""Intercepts the losses that a PyTorch program calls `backward` on."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainprobe.adapters.common.heap import all_objects
from trainprobe.adapters.common.patch import Subscribers, Undo
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.data.terms import inspect
from trainprobe.core.data.term import LossTerm
from trainprobe.core.errors import Unsupported
from trainprobe.core.monitors.loss import LossMonitor


def watch_losses(monitor: LossMonitor) -> Undo:
    """Tell `monitor` of each loss that is sent backward, and return a function that stops this."""
    return _subscribers.add(monitor)


def _inspect_if_supported(loss: Any) -> LossTerm:
    """Return the loss's kind and labels, or an empty description if this PyTorch version does not show them."""
    try:
        return inspect(loss)
    except Unsupported:  # its row has no kind, and the rules that need one are listed as not checked
        return LossTerm(is_alone=False)


@_compat.disable
def _notify_monitors(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
    """Pass the losses and initial gradients of a `torch.autograd.backward` call to each loss monitor that is due."""
    if type(tensors) is torch.Tensor and grad_tensors is None:
        losses, seeds, are_losses = [tensors], [None], tensors.requires_grad
    else:
        losses = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        seeds = list(grad_tensors) if isinstance(grad_tensors, list | tuple) else [grad_tensors] * len(losses)
        are_losses = 0 < len(seeds) == len(losses) and all(
            isinstance(loss, torch.Tensor) and loss.requires_grad for loss in losses
        )
    for monitor in _subscribers.all if are_losses else ():
        if monitor.due:
            monitor.on_backward(losses, seeds, partial(_inspect_if_supported, losses[0]))


def _around_backward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Notify the loss monitors, then run `torch.autograd.backward`."""
    if (args or "tensors" in kwargs) and not _compat.is_traced_by_dynamo():
        _notify_monitors(*args, **kwargs)
    return call(*args, **kwargs)


def live_scalers() -> list[Callable[[], Any]]:
    """Search the heap for `GradScaler`s, and return weak references to them.

    Finding them by a patch of `scale` would cause a graph break in a compiled function.
    """
    scaler_classes = tuple(patches.scaler_classes())
    return [weakref.ref(candidate) for candidate in all_objects() if issubclass(type(candidate), scaler_classes)]


def _install(undo: ExitStack) -> None:
    """Patch `torch.autograd.backward` to notify the loss monitors, until `undo` is closed."""
    _compat.never_compile(_around_backward)
    undo.callback(patches.BACKWARD.apply(_around_backward))
    _compat.never_compile(torch.autograd.backward)


_subscribers = Subscribers[LossMonitor](_install)
