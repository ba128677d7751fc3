"""Finds attention in a MindSpore forward pass, by its softmax over the logits."""

from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.autograd.graph import MindSporeAutograd
from trainprobe.core.monitors.attention import AttentionMonitor
from trainprobe.kernels.attention import sums


class SoftmaxMode(_compat.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that shows the input of each softmax to the attention monitor."""

    def __init__(self, monitor: AttentionMonitor, autograd: MindSporeAutograd) -> None:
        self._monitor, self._autograd = monitor, autograd

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Run an operation, first inspecting its input if it is a softmax."""
        if func.name == "Softmax":
            with self._monitor.tracker.log:
                self._on_softmax(*args)
        return func(*args, **kwargs or {})

    def _on_softmax(self, logits: Any, axes: Any, *_: Any) -> None:
        """Measure the logits of a softmax over the last axis, if the attention monitor takes it for attention."""
        is_last_axis = (axes[0] if isinstance(axes, tuple | list) else axes) in (-1, logits.ndim - 1)
        if is_last_axis and not self._autograd.compiling and (call := self._monitor.attending(logits.ndim)) is not None:
            with self._autograd.quietly():
                values = logits.asnumpy()
                dtype = np.float64 if values.itemsize > 4 else np.float32
                mask_threshold = -3e4 if logits.dtype == ms.float16 else -1e30
                attention_sums = sums(
                    np, values.shape, lambda index: values[index].astype(dtype, copy=False), mask_threshold
                )
            self._monitor.add(call, values.shape[-1], attention_sums)
