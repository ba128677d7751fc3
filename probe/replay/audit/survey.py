"""A first look at a pass: the model's inputs, the type that it computes in, and the results that the loss reads."""

import inspect
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trainprobe.core.passes.autograd import tensors_in
from trainprobe.replay.audit.observer import Arguments, CallKey, ObservedCall, Observer
from trainprobe.replay.audit.tensors import ROUNDOFF, Array, Sketch, distance, norm

OutputKey = tuple[CallKey, int]
_LAST_RESULTS = 4
_LARGEST_INPUT = 1 << 26  # elements


@dataclass
class Input:
    """One tensor that the program passes to the model, copied to the host."""

    call: ObservedCall
    name: str
    values: Array


@dataclass
class ReadOutput:
    """A module output that gets a gradient from the loss. The arrays have a value per vector along its last axis."""

    key: OutputKey
    shape: tuple[int, ...]
    counts: Array  # whether the row has a gradient
    pulled: Array  # the element with the largest gradient, which in logits is the target
    pull: Array  # that gradient


def argument_names(module: Any) -> list[str]:
    """Return the parameter names of the module's `forward` or `construct`, or none if they cannot be inspected."""
    try:
        return [*inspect.signature(getattr(module, "construct", None) or module.forward).parameters]
    except (TypeError, ValueError):  # it is native
        return []


def named_arguments(module: Any, arguments: Arguments) -> dict[str, Any]:
    """Return a module call's positional and keyword arguments as one dict, by parameter name."""
    names = argument_names(module)
    return {names[i] if i < len(names) else str(i): value for i, value in enumerate(arguments[0])} | arguments[1]


class Survey(Observer):
    """Collects a pass's inputs, narrowest float type and recomputed results, and the outputs that the loss reads."""

    follows_operations = True

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Input] = []  # of the outermost calls
        self.type_name = "float64"  # the narrowest of the modules' results
        self.reads: list[ReadOutput] = []  # the last results before the loss, the very last first
        self.recomputed: list[tuple[ObservedCall, Sketch]] = []
        self._with_gradients: list[tuple[float, Sketch, Sketch]] = []
        self._sketches: dict[int, list[Sketch]] = {}

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Keep copies of the input tensors of an outermost module call."""
        if call.parent is None and not call.is_recomputed:
            for name, tensor in tensors_in(named_arguments(call.module, arguments), self.ops.tensor_type):
                is_data = not self.calls or self.ops.type_name(tensor) not in ROUNDOFF or tensor.ndim <= 2
                if self.ops.type_name(tensor) and is_data and math.prod(tensor.shape) <= _LARGEST_INPUT:
                    self.inputs.append(Input(call, name, self.ops.array(tensor)))
        return arguments

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Sketch each float result of the call, note its type, and ask for its gradient."""
        for index, tensor in enumerate(self.ops.floats_in(result)):
            self.type_name = max(self.type_name, self.ops.type_name(tensor), key=ROUNDOFF.__getitem__)
            sketch = self.ops.sketch(tensor)
            if call.is_recomputed:
                self.recomputed.append((call, sketch))
            else:
                self._sketches.setdefault(id(call.module), []).append(sketch)
            if tensor.ndim:
                roundoff = 0.0 if call.children else ROUNDOFF[self.ops.type_name(tensor)]  # each result counts once
                self.ops.on_gradient(tensor, partial(self._note_gradient, (call.key, index), sketch, roundoff))
        return result

    def _note_gradient(self, key: OutputKey, result: Sketch, roundoff: float, gradient: Any) -> None:
        """Sketch a result's gradient. For the last results before the loss, also keep each row's largest element."""
        if not self.ops.type_name(gradient):
            return
        with self.ops.quietly():
            self._with_gradients.append((roundoff, result, self.ops.sketch(gradient)))
            if len(self.reads) >= _LAST_RESULTS:  # the backward pass comes to the last results first
                return
            rows = gradient.reshape(-1, gradient.shape[-1] if gradient.ndim > 1 else 1)
            pulled = abs(rows).argmax(1)
            pull = self.ops.array(rows[self.ops.tensor(np.arange(len(rows)), pulled), pulled])
            if np.nan_to_num(pull).any():
                self.reads.append(ReadOutput(key, tuple(gradient.shape), pull != 0, self.ops.array(pulled), pull))

    def rounding_noise(self) -> float:
        """Return about how much the rounding of the modules' results adds to the loss."""
        parts = (
            roundoff * norm(result.values) * norm(gradient.values) / math.sqrt(result.numel)
            for roundoff, result, gradient in self._with_gradients
        )
        return math.hypot(*parts) / 2

    def recomputation_errors(self) -> list[tuple[ObservedCall, float]]:
        """Return how far each recomputed result is from the nearest that the module gave in the forward pass."""
        return [
            (call, min(distance(sketch.values, first.values) for first in self._sketches[id(call.module)]))
            for call, sketch in self.recomputed
            if id(call.module) in self._sketches
        ]
