"""Seeing an engine's steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from trainprobe.adapters.torch.engines.engine import Engine
from trainprobe.adapters.torch.hooks import StepHooks
from trainprobe.adapters.torch.optimizers import own_groups
from trainprobe.core.lazy import Lazy
from trainprobe.core.patch import intercept

if TYPE_CHECKING:
    from trainprobe.adapters.torch.sharded import ShardedSource


class EngineHooks(StepHooks):
    """The engine's `step` is the step. Inside it, an inner optimizer may be called once for each flat buffer."""

    def __init__(self, source: "ShardedSource", engine: Engine) -> None:
        super().__init__(source)
        self._sharded, self._engine = source, engine
        self._reading = False
        self.scale: Lazy[list[float | None]] = [None]
        self.norm: Any = None

    def install(self, undo: ExitStack) -> None:
        for name in self._engine.methods:
            undo.callback(intercept(type(self._engine.optimizer), name, self._around))
        for inner in self._engine.inner():
            undo.callback(inner.register_step_pre_hook(torch.compiler.disable(self._before_inner)).remove)

    def _around(self, call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = self._sharded
        if optimizer is not self._engine.optimizer or self._reading:
            return call(optimizer, *args, **kwargs)
        source.enter()
        self._reading, calls = True, self.calls
        try:
            with source.recorder:
                self.scale = source.meter.numbers([self._engine.loss_scale() if source.recorder.recording else None])
            result = call(optimizer, *args, **kwargs)
            source.updated = True
            with source.recorder:
                source.skipped, self.norm = self._engine.outcome(result)
                if self.calls == calls and not source.skipped and source.inner():
                    source.recorder.without_gradients("the engine made the update without its optimizer's step")
            return result
        finally:
            self._reading = False
            source.leave()

    def _before_inner(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> None:
        source = self._sharded
        self.calls += 1
        with source.recorder:
            if self._reading and source.recorder.recording:
                within = source.owned_by({id(p): 1 for group in own_groups(inner) for p in group["params"]}, 1)
                source.scaling.divisor = 1 / kwargs.get("grad_scale", 1)  # DeepSpeed's CPU Adam multiplies by it
                if within.any():
                    source.recorder.gradients(int(within.argmax()), within)

    def gradients_changed(self) -> None:
        """Only the inner optimizer's are the ones that count."""
