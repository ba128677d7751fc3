"""Follows what `GradScaler` and the clipping functions do to gradients on their way to the optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch

from trainprobe.adapters.common.patch import Subscribers
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer, gradients_of
from trainprobe.adapters.torch.step.wrappers import unwrapped
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.grad import Unclipped
from trainprobe.core.parameters import same_objects
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.runtime.unrecorded import OverflowFlags
from trainprobe.kernels.device.backend import Scale


class StepCalls(Protocol):
    """The part of the step hooks that `Scaling` uses."""

    calls: int  # how many times the optimizer's `step` has been called

    def skip(self) -> None:
        """Record a step that the loss scaler has skipped."""

    def gradients_changed(self) -> None:
        """Note that clipping has changed the gradients."""


class Scaling:
    """Tracks the loss scale, overflows and gradient clipping of one optimizer's step."""

    def __init__(self, view: TorchOptimizer, recorder: Recorder, hooks: StepCalls) -> None:
        self._view, self._reader, self._recorder, self.hooks = view, view.reader, recorder, hooks
        self.reset()
        recorder.undo.callback(_subscribers.add(self))

    def reset(self) -> None:
        """Forget the last step's loss scale, overflows and clipping."""
        self._view.divisor, self._view.unscales_in_place = 1.0, False
        self._scale: Lazy[float | None] = None
        self._overflows: list[Lazy[float | None]] = []
        self._passed_scaler: Any = None  # the scaler, if it was an argument of the step
        self.scaler: Any = None  # the scaler that runs the step under way
        self._unclipped: Unclipped | None = None
        self._clipped = self._clipped_while_scaled = self._clipped_between_passes = False

    def pass_begins(self) -> None:
        """Forget any clipping as a new backward pass begins, but note that it came between two passes."""
        self._clipped_between_passes |= self._clipped
        self._unclipped, self._clipped, self._clipped_while_scaled = None, False, False

    def before_update(self, optimizer: Any, scaler: Any) -> None:
        """Note the loss scale and the overflow flag of a fused optimizer, which unscales the gradients itself.

        Such an optimizer is called even for a step to be skipped. It gets the scale and the overflow as attributes, or
        else it gets the `scaler` as an argument and checks for overflow itself.
        """
        scale, overflow = map(getattr(optimizer, "__dict__", {}).get, ("grad_scale", "found_inf"))
        if overflow is None and scaler is None:
            return
        if isinstance(overflow, torch.Tensor):
            self._overflows.append(self._reader.number(overflow))
            self._view.unscales_in_place = True
        elif issubclass(type(scaler), tuple(patches.scaler_classes())) and scaler.is_enabled():
            self._passed_scaler, self._scale = scaler, self._reader.number(_compat.scale_tensor(scaler))
            unscaled = any(state["stage"].name == "UNSCALED" for state in self._scaler_states(scaler))
            scale = None if unscaled else _compat.scale_tensor(scaler)
        else:
            return
        value = 1.0 if scale is None else self._reader.number(scale)
        self._view.divisor = Scale(scale, value) if callable(value) else value or 1.0
        self._clipped_while_scaled |= self._clipped and scale is not None

    def overflow_flags(self, optimizer: Any, scaler: Any) -> OverflowFlags:
        """Return a function that gives a fused optimizer's `found_inf` tensors. None of them is read yet."""
        if isinstance(overflow := getattr(optimizer, "__dict__", {}).get("found_inf"), torch.Tensor):
            return partial(iter, [overflow])
        if scaler is None or not issubclass(type(scaler), tuple(patches.scaler_classes())) or not scaler.is_enabled():
            return tuple
        states = self._scaler_states(scaler)
        return lambda: [flag for state in states for flag in state["found_inf_per_device"].values()]

    def _scaler_states(self, scaler: Any) -> list[dict[str, Any]]:
        """Return the state that the scaler keeps for this optimizer and for those inside it."""
        states = _compat.scaler_states(scaler)
        return [states[id(optimizer)] for optimizer in self._view.optimizers() if id(optimizer) in states]

    def describe(self, record: StepRecord) -> None:
        """Add the loss scale, the clipping and any skip for an overflow to the step's record."""
        for state in () if self._passed_scaler is None else self._scaler_states(self._passed_scaler):
            self._overflows += map(self._reader.number, state["found_inf_per_device"].values())
        if self._overflows and not record.columns["skipped"]:
            record.later += ((_overflow_column, *self._overflows),)
        if self._clipped_between_passes:
            record.columns["clipped_between_passes"] = True
        if self._scale is not None or self._clipped:
            record.later += ((_scale_columns, self._scale, self._unclipped, self._clipped, self._clipped_while_scaled),)

    def _is_due(self) -> bool:
        """Return whether the coming step is recorded, judged or audited, and no graph is being captured."""
        return (
            self._recorder.due or self._recorder.is_judged_before_update or self._recorder.is_audited
        ) and not self._reader.capturing()

    def scale_and_norm(self) -> tuple[Lazy[float | None], Lazy[float | None]]:
        """Return the loss scale, and the unscaled gradient norm before clipping, both lazily."""
        scale, unclipped, clipped_while_scaled = self._scale, self._unclipped, self._clipped_while_scaled

        def norm() -> float | None:
            """Return the unscaled gradient norm before clipping, or None if it was not measured."""
            return None if unclipped is None else unclipped.norm(now(scale) if clipped_while_scaled else 1.0)

        return scale, norm

    def follows(self, scaler: Any, optimizer: Any) -> bool:
        """Return whether the scaler is enabled, and `optimizer` is one that this object tracks."""
        return bool(scaler.is_enabled()) and any(tracked is unwrapped(optimizer) for tracked in self._view.optimizers())

    def before_unscale(self) -> None:
        """Note whether the gradients were clipped before `unscale_`, while they were still scaled."""
        self._clipped_while_scaled = self._clipped

    def before_scaler_step(self, scaler: Any) -> Callable[[], None]:
        """Note the loss scale before `GradScaler.step`, and return a function to call after it.

        That function records a skipped step if the optimizer was not called.
        """
        hooks, calls = self.hooks, self.hooks.calls
        with self._recorder:
            scale, self.scaler = _compat.scale_tensor(scaler), scaler
            due = self._is_due()
            self._scale = self._reader.number(scaler.get_scale() if scale is None else scale) if due else None
        return lambda: hooks.skip() if hooks.calls == calls else None

    def before_clip(self, clipped: list[Any]) -> None:
        """Measure this optimizer's gradients before they are first clipped, if `clipped` has any of its parameters."""
        try:
            if self._clipped or not self._is_due():
                return
            held = self._view.held()
            if same_objects(held, clipped) or not {*map(id, clipped)}.isdisjoint(map(id, held)):
                self._clipped = True
                self._unclipped = self._recorder.before_clip(held, gradients_of(held), self._view.model.named)
        except own_faults() as error:
            self._recorder.failed(error)


def _overflow_column(*overflows: float | None) -> dict[str, Any]:
    """Return the column `skipped`, which is true if any overflow flag is set."""
    return {"skipped": any(overflows)}


def _scale_columns(
    scale: float | None, unclipped: Unclipped | None, clipped: bool, clipped_while_scaled: bool
) -> dict[str, Any]:
    """Return the step's columns for the loss scale, the gradients before clipping, and clipping while scaled."""
    columns = {} if unclipped is None else unclipped.columns(scale if clipped_while_scaled else 1.0)
    return columns | {"loss_scale": scale, "clipped_while_scaled": clipped_while_scaled if clipped and scale else None}


def _around_unscale(call: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
    """Notify the trackers of this optimizer, then run `GradScaler.unscale_`."""
    for scaling in () if _compat.is_compiling() else _subscribers.all:
        if scaling.follows(scaler, optimizer):
            scaling.before_unscale()
    return call(scaler, optimizer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_scaler_step(scaler: Any, optimizer: Any) -> list[Callable[[], None]]:
    """Notify the trackers of this optimizer that `GradScaler.step` begins, and return what to call after it."""
    trackers = (scaling for scaling in _subscribers.all if scaling.follows(scaler, optimizer))
    return [torch.compiler.disable(scaling.before_scaler_step(scaler)) for scaling in trackers]


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _around_scaler_step(call: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `GradScaler.step`, and record a skipped step if it does not call the optimizer."""
    afterwards = _before_scaler_step(scaler, optimizer)
    result = call(scaler, optimizer, *args, **kwargs)
    for action in afterwards:
        action()
    return result


def _around_clip(call: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a gradient clipping function, and notify the trackers before and after it."""
    if _compat.is_traced_by_dynamo():
        return call(parameters, *args, **kwargs)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for scaling in (trackers := _subscribers.all):
        scaling.before_clip(parameters)
    result = call(parameters, *args, **kwargs)
    for scaling in trackers:
        scaling.hooks.gradients_changed()
    return result


def _install(undo: ExitStack) -> None:
    """Patch `GradScaler` and the clipping functions, until `undo` is closed."""
    undo.callback(patches.SCALER_STEP.apply(_around_scaler_step))
    undo.callback(patches.SCALER_UNSCALE.apply(_around_unscale))
    undo.callback(patches.CLIPPING.apply(_around_clip))


_subscribers = Subscribers[Scaling](_install)
