"""The experiment `precision`: 16-bit results agree with float32, and the device's with the CPU's, within rounding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from trainprobe.core.interrupts import own_faults
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import ObservedCall, Observer
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.survey import OutputKey
from trainprobe.replay.audit.tensors import ROUNDOFF, Sketch, distance
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.trees import map_leaves

_JUMP = 5  # an error jumps if it is this many times the largest error before it
_LEAST_ERROR, _LEAST_GRADIENT_ERROR = 0.05, 0.5
_Sketches = dict[OutputKey, tuple[ObservedCall, Sketch]]


class _ResultSketches(Observer):
    """Sketches each module's results and their gradients. With `rounding`, the results keep only that type's bits."""

    follows_operations = True

    def __init__(self, rounding: str | None = None) -> None:
        super().__init__()
        self.outputs: _Sketches = {}
        self.gradients: _Sketches = {}
        self._rounding = rounding

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Round the call's results if asked to, sketch them, and hook their gradients."""
        if self._rounding is not None:
            result = map_leaves(result, self.ops.tensor_type, self._rounded)
        for index, tensor in enumerate(self.ops.floats_in(result)):
            self.outputs.setdefault((call.key, index), (call, self.ops.sketch(tensor)))
            self.ops.on_gradient(tensor, partial(self._sketch_gradient, call, index))
        return result

    def _rounded(self, tensor: Any) -> Any:
        """Round a float tensor to the precision of the type `rounding`, and return any other as it is."""
        is_rounded = self._rounding is not None and self.ops.type_name(tensor) in ROUNDOFF and tensor.ndim
        return self.ops.rounded(tensor, self._rounding or "") if is_rounded else tensor

    def _sketch_gradient(self, call: ObservedCall, index: int, gradient: Any) -> None:
        with self.ops.quietly():
            if self.ops.type_name(gradient):
                self.gradients[call.key, index] = call, self.ops.sketch(gradient)


def sixteen_bits_suffice(lab: Lab) -> str:
    """Check that no module overflows in 16 bits, or differs from a float32 replay by more than rounding explains."""
    narrow, wide, type_name = _ResultSketches(), _ResultSketches(), lab.survey.type_name
    if not lab.is_coarse:
        raise NotChecked(f"the model computes in {type_name} already")
    # Eval mode gives both runs the same network whatever their dropout, but may hide what overflowed in training.
    mode = Mode.STEADY if lab.is_finite else Mode.AS_TRAINED
    scale = 1.0 if lab.is_finite else lab.scale
    lab.run(Run(mode=mode, observer=narrow, backward=True, scale=scale))
    try:
        lab.run(Run(mode=mode, observer=wide, backward=True, scale=scale, in_float32=True))
    except own_faults():  # a checkpoint would run again in 16 bits, so the forward pass is compared alone
        lab.run(Run(mode=mode, observer=(wide := _ResultSketches()), in_float32=True))
    for phase, in_16_bits, in_float32 in (
        ("forward", narrow.outputs, wide.outputs),
        ("backward", narrow.gradients, wide.gradients),
    ):
        for key, (call, sketch) in in_16_bits.items():
            if key in in_float32 and not sketch.is_finite and in_float32[key][1].is_finite:
                module = call.module if phase == "forward" else _maker_of_gradient(in_16_bits, key)
                raise Failed(
                    f"an overflow of {type_name} begins in the {phase} pass of {lab.words_for(module)}. In float32 its "
                    "results are finite",
                    "Compute that module in float32 or bfloat16, or scale its inputs down.",
                    lab.name_of(module),
                )
    if not lab.is_finite:
        raise NotChecked("the step has NaN or Inf in float32 too")
    errors = _relative_errors(narrow.outputs, wide.outputs)
    if not errors:
        raise NotChecked("no module returns floats")
    if jumps := list(_error_jumps(narrow.outputs, errors, _LEAST_ERROR)):
        lab.run(Run(mode=mode, observer=(ideal := _ResultSketches(type_name)), in_float32=True))
        allowed = _relative_errors(ideal.outputs, wide.outputs)
        for key in (key for key in jumps if errors[key] > 3 * allowed.get(key, 0.0)):
            raise _precision_failure(lab, narrow.outputs[key][0].module, "result", errors[key], allowed.get(key, 0.0))
    elif not any(call.chooses for call in narrow.calls):
        gradient_errors = _relative_errors(narrow.gradients, wide.gradients)
        for key in _error_jumps(
            narrow.gradients, gradient_errors, max(_LEAST_GRADIENT_ERROR, 10 * max(errors.values()))
        ):
            if type_name == "float16":  # its range is what a gradient falls out of
                module = _maker_of_gradient(narrow.gradients, key)
                raise _precision_failure(
                    lab, module, "gradient", gradient_errors[key], ROUNDOFF[type_name], "Use a loss scaler. "
                )
    return f"{len(errors)} results in {type_name} are within {max(errors.values()):.2g} of those in float32" + (
        "; the backward pass could not run in float32" * (not wide.gradients)
    )


def _relative_errors(sketches: _Sketches, reference: _Sketches) -> dict[OutputKey, float]:
    """Return the relative distance between two runs' sketches, for each finite result that both have."""
    both = ((key, sketch, reference[key][1]) for key, (_, sketch) in sketches.items() if key in reference)
    return {
        key: distance(first.values, second.values)
        for key, first, second in both
        if first.numel == second.numel > 1 and first.is_finite and second.is_finite
    }


def _error_jumps(sketches: _Sketches, errors: dict[OutputKey, float], least: float) -> Iterator[OutputKey]:
    """Yield the results at which the error jumps, away from discrete choices. Over many layers it grows in any case."""
    largest = 0.0
    for key, error in errors.items():
        if error > max(least, _JUMP * largest) and not sketches[key][0].is_near_a_choice:
            yield key
        largest = max(largest, error)


def _maker_of_gradient(gradients: _Sketches, key: OutputKey) -> Any:
    """Return the module whose backward pass made the gradient at `key`, or None if the loss made it."""
    calls = [call for call, _ in gradients.values()][: list(gradients).index(key)]
    return next((call.module for call in reversed(calls) if gradients[key][0] not in call.with_callers()), None)


def _precision_failure(lab: Lab, module: Any, quantity: str, error: float, allowed: float, advice: str = "") -> Failed:
    """Return the failure for a module whose result or gradient in 16 bits is too far from that in float32."""
    return Failed(
        f"in {lab.survey.type_name}, the {quantity} of {lab.words_for(module)} is {error:.2g} of its norm from that in "
        f"float32. Rounding what goes in and out of the modules explains {allowed:.2g}",
        f"{advice}Keep that module's sums, variances and positions in float32.",
        lab.name_of(module),
        error=error,
        allowed=allowed,
    )


def the_device_agrees_with_the_cpu(lab: Lab) -> str:
    """Check that the pass's operations give the same results on the accelerator as on the CPU."""
    if lab.subject.device.lower() == "cpu":
        raise NotChecked("the model is on the CPU")
    if lab.subject.has_collectives:
        raise NotChecked("its passes have collectives: try the script on one device")
    comparison = lab.subject.compare_with_cpu()
    if isinstance(comparison, int):
        return f"{comparison} kinds of operation agree with the CPU"
    name, operation, error = comparison
    raise Failed(
        f"{operation}{'' if name is None else f' in {name.name}'} differs from the CPU's result by {error:.2g} of its "
        f"norm, on rank {lab.rank}, device {lab.subject.device}",
        "Compute it another way or in float32, and report the kernel to the device's maker.",
        name,
        error=error,
    )
