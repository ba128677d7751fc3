"""Leaving a PyTorch optimizer's update out, with all that would have followed from it.

A hook cannot cancel a step. But an optimizer passes over each parameter that has no gradient.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.common.schedulers import SchedulerHold
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.adapters.torch.step.wrappers import own_groups, unwrapped


class Skipping:
    def __init__(self, view: TorchOptimizer, undo: ExitStack) -> None:
        self._view = view
        self._aside: list[tuple[Any, Any]] = []
        self._counters: list[tuple[Any, dict[str, Any]]] = []  # some optimizers count in their groups
        self._hold = SchedulerHold(lambda given: any(unwrapped(given) is one for one in view.optimizers()))
        self._scaler: Callable[[], Any] = lambda: None  # that is to stay as it is at its next update
        _compat.never_compile(self._hold.around_step)
        _compat.never_compile(self._around_update)
        undo.callback(patches.SCHEDULER_STEP.apply(self._hold.around_step))
        undo.callback(patches.SCALER_UPDATE.apply(self._around_update))

    def begin(self, scaler: Any) -> None:
        self._aside += [(held, held.grad) for held in self._view.held() if held.is_leaf and held.grad is not None]
        if not self._counters:
            groups = (group for optimizer in self._view.optimizers() for group in own_groups(optimizer))
            self._counters = [
                (group, {k: v for k, v in group.items() if isinstance(v, int | float)}) for group in groups
            ]
        for parameter, _ in self._aside:
            parameter.grad = None
        self._scaler = (lambda: None) if scaler is None else weakref.ref(scaler)

    def step_ended(self, left_out: bool, wipes: bool) -> None:
        self._hold.step_ended(left_out)
        while self._counters:
            group, numbers = self._counters.pop()
            group.update(numbers)
        self.hand_back(wipes)

    def hand_back(self, wipes: bool) -> None:
        """Return the gradients to their parameters. Those that are not wiped show the program what stopped it."""
        aside, self._aside = self._aside, []
        for parameter, gradient in aside:
            parameter.grad = gradient
            if wipes:
                gradient.detach().zero_()

    def _around_update(self, call: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler is not self._scaler():
            return call(scaler, *args, **kwargs)
        self._scaler = lambda: None
        kept = [(one, one.clone()) for one in _compat.scaler_progress(scaler) if isinstance(one, torch.Tensor)]
        result = call(scaler, *args, **kwargs)
        for tensor, before in kept:
            tensor.copy_(before)
        return result
