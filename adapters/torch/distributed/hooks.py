"""Detects the optimizer steps of DeepSpeed and Megatron."""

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
    """Records each call of a DeepSpeed or Megatron optimizer's `step` as one step.

    Inside it, an inner optimizer may be called once for each flat buffer.
    """

    def __init__(self, view: ShardedOptimizer, engine: TrainingEngine) -> None:
        super().__init__(view)
        self._engine = engine
        self._in_engine_step = False
        self._scale: Lazy[float | None] = None
        self._norm: Any = None

    @property
    def gate_obstacle(self) -> str | None:
        """Return why updates cannot be checked or skipped under these engines."""
        return "DeepSpeed and Megatron keep gradients and updates to themselves"

    def _hook_optimizers(self, undo: ExitStack) -> None:
        """Patch the engine's `step`, and hook the optimizers inside it."""
        undo.callback(
            patches.ENGINE_STEP.apply(self._around_engine_step, type(self._engine.optimizer), self._engine.methods)
        )
        for inner in self._engine.inner():  # only there are gradients reduced, unscaled and clipped
            undo.callback(patches.STEP_HOOKS.apply(inner, torch.compiler.disable(self._before_inner_step)))

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        """Fill in a finished step's record, with the engine's loss scale and gradient norm. Return values to log."""
        values = super().describe(record)
        record.later += ((_engine_columns, self._scale, self._view.reader.number(self._norm)),)
        return values

    def _around_engine_step(self, call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the engine's `step` as a recorded step, and note its loss scale, gradient norm and any skip."""
        if optimizer is not self._engine.optimizer or self._in_engine_step or self._is_captured():
            return call(optimizer, *args, **kwargs)
        self.enter()
        self._in_engine_step, calls = True, self.calls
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
            self._in_engine_step = False
            self.leave()

    def _before_inner_step(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Read the gradients of the shards that an inner optimizer is about to update."""
        self.calls += 1
        with self.recorder:
            if self._in_engine_step and self.recorder.record:
                held = {id(p): 1 for group in own_groups(inner) for p in group["params"]}
                is_updated = self._view.parts_of(self._view.recorded_parameters(), held) == 1
                self._view.divisor = 1 / kwargs.get("grad_scale", 1)  # DeepSpeed's CPU Adam multiplies by it
                if is_updated.any():
                    self.recorder.gradients(int(is_updated.argmax()), is_updated)

    def gradients_changed(self) -> None:
        """Do nothing: only the gradients that reach the inner optimizer are recorded."""


def _engine_columns(scale: float | None, norm: float | None) -> dict[str, Any]:
    """Return the loss scale and the gradient norm as columns of the `steps` table."""
    return {"loss_scale": scale, "grad_norm_before_clip": norm}
