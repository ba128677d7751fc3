"""Skips a PyTorch optimizer's update, and the scheduler and loss scale changes that would follow it.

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
    """Skips an optimizer's update by hiding its gradients for the duration of `step`."""

    def __init__(self, view: TorchOptimizer, undo: ExitStack) -> None:
        self._view = view
        self._hidden_gradients: list[tuple[Any, Any]] = []
        # Some optimizers count steps in their parameter groups, so the numbers there are restored afterwards.
        self._saved_group_numbers: list[tuple[Any, dict[str, Any]]] = []
        self._hold = SchedulerHold(lambda given: any(unwrapped(given) is optimizer for optimizer in view.optimizers()))
        self._frozen_scaler: Callable[[], Any] = lambda: None  # the scaler whose next `update` is to change nothing
        _compat.never_compile(self._hold.around_step)
        _compat.never_compile(self._around_scaler_update)
        undo.callback(patches.SCHEDULER_STEP.apply(self._hold.around_step))
        undo.callback(patches.SCALER_UPDATE.apply(self._around_scaler_update))

    def begin(self, scaler: Any) -> None:
        """Hide the gradients, so that the coming update does nothing, and freeze `scaler` for its next update."""
        self._hidden_gradients += [
            (tensor, tensor.grad) for tensor in self._view.held() if tensor.is_leaf and tensor.grad is not None
        ]
        if not self._saved_group_numbers:
            groups = (group for optimizer in self._view.optimizers() for group in own_groups(optimizer))
            self._saved_group_numbers = [
                (group, {k: v for k, v in group.items() if isinstance(v, int | float)}) for group in groups
            ]
        for parameter, _ in self._hidden_gradients:
            parameter.grad = None
        self._frozen_scaler = (lambda: None) if scaler is None else weakref.ref(scaler)

    def step_ended(self, left_out: bool, wipes: bool) -> None:
        """Restore the groups' numbers and the gradients, and hold the schedulers back if the update was `left_out`."""
        self._hold.step_ended(left_out)
        while self._saved_group_numbers:
            group, numbers = self._saved_group_numbers.pop()
            group.update(numbers)
        self.restore_gradients(wipes)

    def restore_gradients(self, wipes: bool) -> None:
        """Put the hidden gradients back on their parameters, zeroed if `wipes`.

        Gradients that are not zeroed show the program what stopped it.
        """
        hidden, self._hidden_gradients = self._hidden_gradients, []
        for parameter, gradient in hidden:
            parameter.grad = gradient
            if wipes:
                gradient.detach().zero_()

    def _around_scaler_update(self, call: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `GradScaler.update`. After a skipped update, restore the scale and the growth tracker."""
        if scaler is not self._frozen_scaler():
            return call(scaler, *args, **kwargs)
        self._frozen_scaler = lambda: None
        saved = [
            (tensor, tensor.clone()) for tensor in _compat.scaler_progress(scaler) if isinstance(tensor, torch.Tensor)
        ]
        result = call(scaler, *args, **kwargs)
        for tensor, before in saved:
            tensor.copy_(before)
        return result
