"""Observes the steps that MindSpore's loss scalers skip. The optimizer is not called for those steps.

A scaler's methods may be compiled into the program's graphs, so they are not patched. In PyNative mode its work shows
in the compiled helpers that it calls, and in a graph only in its scale.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.heap import all_objects
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.step.backward import BackwardWatch
from trainprobe.adapters.mindspore.step.optimizer import MindSporeOptimizer
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.pause import PAUSE
from trainprobe.core.runtime.recorder import Recorder


class Scaling:
    """Tracks the loss scale of one optimizer's steps, and reports the steps that are skipped for overflow."""

    def __init__(
        self, view: MindSporeOptimizer, recorder: Recorder, passes: BackwardWatch, record_skip: Callable[..., None]
    ) -> None:
        self._view, self._recorder, self._passes, self._record_skip = view, recorder, passes, record_skip
        self._graph_scalers: list[Any] = []  # the dynamic scalers that a compiled step may use
        self._scale_has_fallen = False
        self._own_scale_tensor: Any = None  # set once it is seen to unscale this optimizer's gradients
        self.reset()

    def reset(self) -> None:
        """Forget the loss scale of the step that has ended."""
        self.scale: Lazy[float | None] = None  # of the step under way
        self._view.divisor = 1.0
        self._is_unscaled = False
        self._last_scale_tensor: Any = None  # the tensor that `scale` was read from

    def install(self, undo: ExitStack) -> None:
        """Patch the compiled helpers of `mindspore.amp`, and `TrainOneStepWithLossScaleCell`."""
        undo.callback(patches.SCALER_HELPERS.apply(self._around_scaler_helper))
        undo.callback(patches.SCALING_CELL.apply(self._around_scaling_cell))

    def _are_optimizer_gradients(self, tensors: Any) -> bool:
        """Return whether this step has had a backward pass, and `tensors` have the optimizer's parameters' shapes."""
        return self._passes.count > 0 and self._view.fits(tensors)

    def _scale_as_float(self) -> float:
        """Return the step's loss scale, waiting for the device if needed, or 0 if it is unknown."""
        return (self.scale() if callable(self.scale) else self.scale) or 0.0

    def _around_scaler_helper(self, call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted `jit` function. For a loss scaler's helper, note the scale or record an overflow skip."""
        function = executor.fn
        if getattr(function, "__module__", None) != "mindspore.amp" or self._view.stepping or PAUSE.is_on:
            return call(executor, *args, **kwargs)
        if function.__name__ in (_compat.SCALE, _compat.UNSCALE):
            with self._recorder:
                self._note_scale(args[0], args[1] if function.__name__ == _compat.UNSCALE else None)
        result = call(executor, *args, **kwargs)
        if function.__name__ == _compat.ALL_FINITE:
            with self._recorder:  # the program is about to wait for the same result
                if self.scale is not None and self._are_optimizer_gradients(args[0]) and not result:
                    self._view.divisor = 1.0 if self._is_unscaled else self._scale_as_float() or 1.0
                    self._record_skip(args[0])
        return result

    def _note_scale(self, scale_tensor: Any, unscaled: Any) -> None:
        """Remember the loss scale in `scale_tensor`, unless it belongs to another optimizer's scaler.

        `unscaled` is what the scaler is unscaling, or None if it is scaling. Record a skipped step if the scale has
        fallen.
        """
        if self._are_optimizer_gradients(unscaled):
            self._own_scale_tensor = scale_tensor
        elif self._own_scale_tensor is None and isinstance(unscaled, tuple | list):  # it is another optimizer's scaler
            if scale_tensor is self._last_scale_tensor:
                self.reset()
            return
        elif scale_tensor is not self._own_scale_tensor and (
            self._own_scale_tensor is not None or self._passes.count > 0
        ):
            return
        scale = self._view.reader.number(scale_tensor)
        # A program with its own test for an overflow shows a skip only in the next step's lower scale.
        if (
            self._passes.count > 0
            and scale_tensor is self._last_scale_tensor
            and (now(scale) or 0) < self._scale_as_float()
        ):
            self._record_skip()
        self._last_scale_tensor, self.scale, self._is_unscaled = (
            scale_tensor,
            scale,
            unscaled is not None and self._passes.count > 0,
        )

    def _around_scaling_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted `TrainOneStepWithLossScaleCell`, note its scale, and record a skip if it overflowed."""
        if cell.optimizer is not self._view.instance:
            return call(cell, *args, **kwargs)
        steps_before = self._recorder.steps_ended
        with self._recorder:
            self.scale = self._view.reader.number(cell.scale_sense)
        result = call(cell, *args, **kwargs)
        with self._recorder:
            overflow = result[1] if isinstance(result, tuple) and len(result) > 2 else None
            is_flag = isinstance(overflow, ms.Tensor) and overflow.dtype == ms.bool_ and overflow.size == 1
            if self._recorder.steps_ended == steps_before and is_flag and overflow:
                self._record_skip()
        return result

    def find_scalers(self) -> None:
        """Find every `DynamicLossScaler` in the process, once a graph has been compiled with the optimizer in it."""
        self._graph_scalers = [
            candidate for candidate in all_objects() if issubclass(type(candidate), ms.amp.DynamicLossScaler)
        ]

    def scales(self) -> list[float]:
        """Return the present scale of each loss scaler that a compiled step may use."""
        return [float(scaler.scale_value.item()) for scaler in self._graph_scalers]

    def graph_ran(self, before: Sequence[float], updated: bool) -> bool:
        """Return whether the graph that just ran skipped its step for overflow, given the loss scales before it ran.

        The lack of an update does not show this, since a graph that only accumulates gradients makes none either.
        """
        fallen = [old for old, new in zip(before, self.scales(), strict=True) if new < old]
        self._scale_has_fallen |= bool(fallen)
        if self.scale is None and len(candidates := fallen or before) == 1:
            self.scale = candidates[0]
        # The scale stops falling at 1, where an overflow shows only in the count of good steps.
        overflowed_at_minimum = self._scale_has_fallen and any(
            scaler.scale_value.item() == 1 and not scaler.counter for scaler in self._graph_scalers
        )
        return not updated and (bool(fallen) or overflowed_at_minimum)
