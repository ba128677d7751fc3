"""Seeing what a PyTorch program sends backward."""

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
    return _watching.add(monitor)


def _inspect(loss: Any) -> LossTerm:
    try:
        return inspect(loss)
    except Unsupported:  # its row has no kind, and the rules that need one are listed as not checked
        return LossTerm(is_alone=False)


@_compat.disable
def _tell(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
    if type(tensors) is torch.Tensor and grad_tensors is None:
        losses, seeds, are_losses = [tensors], [None], tensors.requires_grad
    else:
        losses = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        seeds = list(grad_tensors) if isinstance(grad_tensors, list | tuple) else [grad_tensors] * len(losses)
        are_losses = 0 < len(seeds) == len(losses) and all(
            isinstance(loss, torch.Tensor) and loss.requires_grad for loss in losses
        )
    for monitor in _watching.all if are_losses else ():
        if monitor.due:
            monitor.on_backward(losses, seeds, partial(_inspect, losses[0]))


def _around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (args or "tensors" in kwargs) and not _compat.is_traced_by_dynamo():
        _tell(*args, **kwargs)
    return call(*args, **kwargs)


def live_scalers() -> list[Callable[[], Any]]:
    """Held weakly. A patch of `scale` would split a compiled function's graph."""
    kinds = tuple(patches.scaler_classes())
    return [weakref.ref(one) for one in all_objects() if issubclass(type(one), kinds)]


def _install(undo: ExitStack) -> None:
    _compat.never_compile(_around)
    undo.callback(patches.BACKWARD.apply(_around))
    _compat.never_compile(torch.autograd.backward)


_watching = Subscribers[LossMonitor](_install)
