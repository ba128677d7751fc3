"""Seeing an engine's steps."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.torch import patches
from trainprobe.adapters.torch.distributed.engine import TrainingEngine
from trainprobe.adapters.torch.distributed.sharded import ShardedOptimizer
from trainprobe.adapters.torch.step.hooks import TorchHooks
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core.lazy import Lazy
from trainprobe.core.plan.record import StepRecord


class EngineHooks(TorchHooks):
    """The engine's `step` is the step. Inside it, an inner optimizer may be called once for each flat buffer."""

    def __init__(self, view: ShardedOptimizer, engine: TrainingEngine) -> None:
        super().__init__(view)
        self._engine = engine
        self._reading = False
        self._scale: Lazy[float | None] = None
        self._norm: Any = None

    @property
    def no_gate(self) -> str | None:
        return "DeepSpeed and Megatron keep gradients and updates to themselves"

    def _follow(self, undo: ExitStack) -> None:
        undo.callback(patches.ENGINE_STEP.apply(self._around, type(self._engine.optimizer), self._engine.methods))
        for inner in self._engine.inner():  # only there are gradients reduced, unscaled and clipped
            undo.callback(patches.STEP_HOOKS.apply(inner, torch.compiler.disable(self._before_inner)))

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        values = super().describe(record)
        record.later += ((_engine_columns, self._scale, self._view.reader.number(self._norm)),)
        return values

    def _around(self, call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if optimizer is not self._engine.optimizer or self._reading or self._is_captured():
            return call(optimizer, *args, **kwargs)
        self.enter()
        self._reading, calls = True, self.calls
        try:
            with self.recorder:
                self._scale = self._view.reader.number(self._engine.loss_scale() if self.recorder.record else None)
            result = call(optimizer, *args, **kwargs)
            self.updated = True
            with self.recorder:
                self.skipped, self._norm = self._engine.outcome(result)
                if self.calls == calls and not self.skipped and self._view.inner():
                    self.recorder.without_gradients("the engine made the update without its optimizer's step")
            return result
        finally:
            self._reading = False
            self.leave()

    def _before_inner(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.calls += 1
        with self.recorder:
            if self._reading and self.recorder.record:
                held = {id(p): 1 for group in own_groups(inner) for p in group["params"]}
                within = self._view.parts_of(self._view.recorded_parameters(), held) == 1
                self._view.divisor = 1 / kwargs.get("grad_scale", 1)  # DeepSpeed's CPU Adam multiplies by it
                if within.any():
                    self.recorder.gradients(int(within.argmax()), within)

    def gradients_changed(self) -> None:
        """Only the inner optimizer's are the ones that count."""


def _engine_columns(scale: float | None, norm: float | None) -> dict[str, Any]:
    return {"loss_scale": scale, "grad_norm_before_clip": norm}
