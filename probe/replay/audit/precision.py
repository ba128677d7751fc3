"""The experiment `precision`: each module agrees with itself in float32, and on the CPU, as its type allows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from trainprobe.core.interrupts import own_faults
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Call, Observer
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.survey import OutputKey
from trainprobe.replay.audit.tensors import ROUNDOFF, Sketch, distance
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.trees import mapped

_JUMP = 5  # times the largest error before it
_LEAST_ERROR, _LEAST_GRADIENT_ERROR = 0.05, 0.5
_Sketches = dict[OutputKey, tuple[Call, Sketch]]


class _Results(Observer):
    """Sketches each module's results and their gradients. With `rounding`, the results keep only that type's bits."""

    follows_operations = True

    def __init__(self, rounding: str | None = None) -> None:
        super().__init__()
        self.outputs: _Sketches = {}
        self.gradients: _Sketches = {}
        self._rounding = rounding

    def leave(self, call: Call, result: Any) -> Any:
        if self._rounding is not None:
            result = mapped(result, self.ops.tensor_type, self._rounded)
        for index, tensor in enumerate(self.ops.floats_in(result)):
            self.outputs.setdefault((call.key, index), (call, self.ops.sketch(tensor)))
            self.ops.on_gradient(tensor, partial(self._gradient, call, index))
        return result

    def _rounded(self, tensor: Any) -> Any:
        is_rounded = self._rounding is not None and self.ops.type_name(tensor) in ROUNDOFF and tensor.ndim
        return self.ops.rounded(tensor, self._rounding or "") if is_rounded else tensor

    def _gradient(self, call: Call, index: int, gradient: Any) -> None:
        with self.ops.quietly():
            if self.ops.type_name(gradient):
                self.gradients[call.key, index] = call, self.ops.sketch(gradient)


def sixteen_bits_suffice(lab: Lab) -> str:
    narrow, wide, type_name = _Results(), _Results(), lab.survey.type_name
    if not lab.is_coarse:
        raise NotChecked(f"the model computes in {type_name} already")
    # Eval mode gives both runs the same network whatever their dropout, but may hide what overflowed in training.
    mode = Mode.STEADY if lab.is_finite else Mode.AS_TRAINED
    scale = 1.0 if lab.is_finite else lab.scale
    lab.run(Run(mode=mode, observer=narrow, backward=True, scale=scale))
    try:
        lab.run(Run(mode=mode, observer=wide, backward=True, scale=scale, in_float32=True))
    except own_faults():  # a checkpoint would run again in 16 bits, so the forward pass is compared alone
        lab.run(Run(mode=mode, observer=(wide := _Results()), in_float32=True))
    for phase, ours, theirs in (
        ("forward", narrow.outputs, wide.outputs),
        ("backward", narrow.gradients, wide.gradients),
    ):
        for key, (call, sketch) in ours.items():
            if key in theirs and not sketch.is_finite and theirs[key][1].is_finite:
                module = call.module if phase == "forward" else _before_in_backward(ours, key)
                raise Failed(
                    f"an overflow of {type_name} begins in the {phase} pass of {lab.words_for(module)}. In float32 its "
                    "results are finite",
                    "Compute that module in float32 or bfloat16, or scale its inputs down.",
                    lab.name_of(module),
                )
    if not lab.is_finite:
        raise NotChecked("the step has NaN or Inf in float32 too")
    errors = _errors(narrow.outputs, wide.outputs)
    if not errors:
        raise NotChecked("no module returns floats")
    if jumps := list(_jumps(narrow.outputs, errors, _LEAST_ERROR)):
        lab.run(Run(mode=mode, observer=(ideal := _Results(type_name)), in_float32=True))
        allowed = _errors(ideal.outputs, wide.outputs)
        for key in (key for key in jumps if errors[key] > 3 * allowed.get(key, 0.0)):
            raise _spoilt(lab, narrow.outputs[key][0].module, "result", errors[key], allowed.get(key, 0.0))
    elif not any(call.chooses for call in narrow.calls):
        of_gradients = _errors(narrow.gradients, wide.gradients)
        for key in _jumps(narrow.gradients, of_gradients, max(_LEAST_GRADIENT_ERROR, 10 * max(errors.values()))):
            if type_name == "float16":  # its range is what a gradient falls out of
                module = _before_in_backward(narrow.gradients, key)
                raise _spoilt(lab, module, "gradient", of_gradients[key], ROUNDOFF[type_name], "Use a loss scaler. ")
    return f"{len(errors)} results in {type_name} are within {max(errors.values()):.2g} of those in float32" + (
        "; the backward pass could not run in float32" * (not wide.gradients)
    )


def _errors(ours: _Sketches, theirs: _Sketches) -> dict[OutputKey, float]:
    both = ((key, sketch, theirs[key][1]) for key, (_, sketch) in ours.items() if key in theirs)
    return {
        key: distance(first.values, second.values)
        for key, first, second in both
        if first.numel == second.numel > 1 and first.is_finite and second.is_finite
    }


def _jumps(sketches: _Sketches, errors: dict[OutputKey, float], least: float) -> Iterator[OutputKey]:
    """Yield where the error grows at once. Over many layers it grows in any case."""
    largest = 0.0
    for key, error in errors.items():
        if error > max(least, _JUMP * largest) and not sketches[key][0].is_near_a_choice:
            yield key
        largest = max(largest, error)


def _before_in_backward(gradients: _Sketches, key: OutputKey) -> Any:
    """Return the module whose backward pass has made that gradient, or None for the loss."""
    calls = [call for call, _ in gradients.values()][: list(gradients).index(key)]
    return next((call.module for call in reversed(calls) if gradients[key][0] not in call.around()), None)


def _spoilt(lab: Lab, module: Any, what: str, error: float, allowed: float, advice: str = "") -> Failed:
    return Failed(
        f"in {lab.survey.type_name}, the {what} of {lab.words_for(module)} is {error:.2g} of its norm from that in "
        f"float32. Rounding what goes in and out of the modules explains {allowed:.2g}",
        f"{advice}Keep that module's sums, variances and positions in float32.",
        lab.name_of(module),
        error=error,
        allowed=allowed,
    )


def the_device_agrees_with_the_cpu(lab: Lab) -> str:
    if lab.subject.device.lower() == "cpu":
        raise NotChecked("the model is on the CPU")
    if lab.subject.has_collectives:
        raise NotChecked("its passes have collectives: try the script on one device")
    found = lab.subject.spoilt_on_device()
    if isinstance(found, int):
        return f"{found} kinds of operation agree with the CPU"
    name, operation, error = found
    raise Failed(
        f"{operation}{'' if name is None else f' in {name.name}'} differs from the CPU's result by {error:.2g} of its "
        f"norm, on rank {lab.rank}, device {lab.subject.device}",
        "Compute it another way or in float32, and report the kernel to the device's maker.",
        name,
        error=error,
    )
