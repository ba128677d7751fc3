"""Seeing the steps that MindSpore's loss scalers leave out. The optimizer is not called for them.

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
    def __init__(
        self, view: MindSporeOptimizer, recorder: Recorder, passes: BackwardWatch, skip: Callable[..., None]
    ) -> None:
        self._view, self._recorder, self._passes, self._skip = view, recorder, passes, skip
        self._in_graphs: list[Any] = []  # the dynamic scalers that a compiled step may use
        self._has_fallen = False
        self._own: Any = None  # the scale's tensor, once it has been seen to unscale this optimizer's gradients
        self.reset()

    def reset(self) -> None:
        self.scale: Lazy[float | None] = None  # of the step under way
        self._view.divisor = 1.0
        self._unscaled = False
        self._noted: Any = None  # the tensor that `scale` was read from

    def install(self, undo: ExitStack) -> None:
        undo.callback(patches.SCALER_HELPERS.apply(self._around_compiled))
        undo.callback(patches.SCALING_CELL.apply(self._around_cell))

    def _are_its_gradients(self, tensors: Any) -> bool:
        return self._passes.count > 0 and self._view.fits(tensors)

    def _value(self) -> float:
        return (self.scale() if callable(self.scale) else self.scale) or 0.0

    def _around_compiled(self, call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = executor.fn
        if getattr(function, "__module__", None) != "mindspore.amp" or self._view.stepping or PAUSE.is_on:
            return call(executor, *args, **kwargs)
        if function.__name__ in (_compat.SCALE, _compat.UNSCALE):
            with self._recorder:
                self._note_scale(args[0], args[1] if function.__name__ == _compat.UNSCALE else None)
        result = call(executor, *args, **kwargs)
        if function.__name__ == _compat.ALL_FINITE:
            with self._recorder:  # the program is about to wait for the same result
                if self.scale is not None and self._are_its_gradients(args[0]) and not result:
                    self._view.divisor = 1.0 if self._unscaled else self._value() or 1.0
                    self._skip(args[0])
        return result

    def _note_scale(self, tensor: Any, unscaled: Any) -> None:
        if self._are_its_gradients(unscaled):
            self._own = tensor
        elif self._own is None and isinstance(unscaled, tuple | list):  # it is another optimizer's scaler
            if tensor is self._noted:
                self.reset()
            return
        elif tensor is not self._own and (self._own is not None or self._passes.count > 0):
            return
        scale = self._view.reader.number(tensor)
        # A program with its own test for an overflow shows a skip only in the next step's lower scale.
        if self._passes.count > 0 and tensor is self._noted and (now(scale) or 0) < self._value():
            self._skip()
        self._noted, self.scale, self._unscaled = tensor, scale, unscaled is not None and self._passes.count > 0

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cell.optimizer is not self._view.instance:
            return call(cell, *args, **kwargs)
        ended = self._recorder.steps_ended
        with self._recorder:
            self.scale = self._view.reader.number(cell.scale_sense)
        result = call(cell, *args, **kwargs)
        with self._recorder:
            overflow = result[1] if isinstance(result, tuple) and len(result) > 2 else None
            is_flag = isinstance(overflow, ms.Tensor) and overflow.dtype == ms.bool_ and overflow.size == 1
            if self._recorder.steps_ended == ended and is_flag and overflow:
                self._skip()
        return result

    def find_scalers(self) -> None:
        """For a graph that has just been compiled with the optimizer in it."""
        self._in_graphs = [one for one in all_objects() if issubclass(type(one), ms.amp.DynamicLossScaler)]

    def scales(self) -> list[float]:
        return [float(one.scale_value.item()) for one in self._in_graphs]

    def graph_ran(self, before: Sequence[float], updated: bool) -> bool:
        """Whether it has skipped a step. A graph that only accumulates makes no update either."""
        fallen = [old for old, new in zip(before, self.scales(), strict=True) if new < old]
        self._has_fallen |= bool(fallen)
        if self.scale is None and len(known := fallen or before) == 1:
            self.scale = known[0]
        # The scale stops falling at 1, where an overflow shows only in the count of good steps.
        spent = self._has_fallen and any(one.scale_value.item() == 1 and not one.counter for one in self._in_graphs)
        return not updated and (bool(fallen) or spent)
