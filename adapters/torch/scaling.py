"""Seeing what `GradScaler` and the clipping functions do to gradients on their way to the optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils import clip_grad

from trainprobe.core.patch import intercept
from trainprobe.adapters.torch.monitors import gradients_of
from trainprobe.adapters.torch.optimizers import unwrapped
from trainprobe.core.batch import StepRow

if TYPE_CHECKING:
    from trainprobe.adapters.torch.source import TorchSource

# clip_grad_norm_ looks the first of these up at each call, so it is seen however it was imported.
_CLIPPERS = (
    (clip_grad, "_clip_grads_with_norm_"),
    (clip_grad, "clip_grad_value_"),
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
)


class Scaling:
    def __init__(self, source: "TorchSource") -> None:
        self._source = source
        self.reset()

    def reset(self) -> None:
        self.divisor = 1.0
        self._scale: float | None = None
        self.forget_clipping()

    def forget_clipping(self) -> None:
        self._norm_before_clip: float | None = None
        self._clipped = self._clipped_while_scaled = False

    def install(self, undo: ExitStack) -> None:
        undo.callback(intercept(torch.amp.GradScaler, "step", self._around_scaler_step))
        undo.callback(intercept(torch.amp.GradScaler, "unscale_", self._around_unscale))
        for module, name in _CLIPPERS:
            if hasattr(module, name):
                undo.callback(intercept(module, name, self._around_clip))

    def before_update(self, optimizer: Any) -> None:
        """A fused optimizer is called even for a step to be skipped, and unscales the gradients itself."""
        scale, overflow = (getattr(optimizer, "__dict__", {}).get(name) for name in ("grad_scale", "found_inf"))
        if isinstance(overflow, torch.Tensor):
            self._source.skipped |= bool(overflow.item())
            self.divisor = 1.0 if scale is None else float(scale.item())
            self._clipped_while_scaled |= self._clipped and scale is not None

    def note(self, row: StepRow) -> None:
        row.loss_scale, row.grad_norm_before_clip = self._scale, self._norm_before_clip
        row.clipped_while_scaled = self._clipped_while_scaled if self._clipped and self._scale else None
        if self._clipped_while_scaled and self._norm_before_clip is not None:
            row.grad_norm_before_clip = self._norm_before_clip / self._scale if self._scale else None

    def _is_ours(self, scaler: Any, optimizer: Any) -> bool:
        return bool(scaler.is_enabled()) and any(one is unwrapped(optimizer) for one in self._source.optimizers())

    def _around_unscale(self, call: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
        if not torch.compiler.is_compiling() and self._is_ours(scaler, optimizer):
            self._clipped_while_scaled = self._clipped
        return call(scaler, optimizer)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _around_scaler_step(
        self, call: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        source = self._source
        calls = self.see_scaler(scaler, optimizer)
        result = call(scaler, optimizer, *args, **kwargs)
        if calls == source.hooks.calls:
            source.hooks.skip()
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def see_scaler(self, scaler: Any, optimizer: Any) -> int | None:
        """Returns how often the optimizer has been called so far, or None if it is not ours."""
        with self._source.recorder:
            if self._is_ours(scaler, optimizer):
                self._scale = float(scaler.get_scale()) if self._source.recorder.due else None
                return self._source.hooks.calls
        return None

    def _around_clip(self, call: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        source = self._source
        if torch.compiler.is_compiling() or not source.recorder.due:
            return call(parameters, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not self._clipped:
            with source.recorder:
                held = source.held()
                if not set(map(id, held)).isdisjoint(map(id, parameters)):
                    self._clipped = True
                    self._norm_before_clip = source.recorder.norm_of([g for g in gradients_of(held) if g is not None])
        result = call(parameters, *args, **kwargs)
        source.hooks.gradients_changed()
        return result
