"""A MindSpore model with the passes of one step, for the experiments of an audit."""

import contextlib
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.common.replay import module_names, trained_parameters
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.adapters.mindspore.replay.audit.ops import HALVES, OPS
from trainprobe.adapters.mindspore.replay.operations import ReplayMode
from trainprobe.adapters.mindspore.replay.run import KeptCall, PassRun
from trainprobe.adapters.mindspore.replay.tracing import inputs_of, is_legacy_operator
from trainprobe.core.source import Source
from trainprobe.replay.audit.observer import WITH_GRADIENTS, Observer, Operation
from trainprobe.replay.audit.subject import Mode, PassFacts, Result, Run, Subject, Weight
from trainprobe.replay.audit.tensors import ROUNDOFF, Array
from trainprobe.replay.audit.witness import Sightings, Witness
from trainprobe.replay.ranks import CollectiveGate
from trainprobe.replay.trace import Lines
from trainprobe.replay.trees import leaves, map_leaves

_NAMES = {
    "reduce_sum": "sum",
    "reduce_mean": "mean",
    "arg_max_with_value": "argmax",
    "arg_max": "argmax",
    "real_div": "div",
}
_HALF_IDS, _FLOAT32_ID = (42, 45), 43  # the ids by which an operator's argument names a dtype


class _ExperimentMode(ReplayMode):
    """A `ReplayMode` that can also widen 16-bit floats to float32, and show each operation to an observer."""

    def __init__(self, undo: ExitStack, run: Run, lines: Callable[[], Lines]) -> None:
        super().__init__(undo, seed=int(run.draws_anew))
        self._run, self._lines = run, lines

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Run one operation, in float32 if the run asks for that, and show it to the observer under PyTorch's name."""
        if _compat.in_backward():
            return super().__ms_dispatch__(func, args, kwargs)
        if self._run.in_float32 and not func.name.startswith(("Assign", "Inplace")):
            args = map_leaves(args, ms.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor)
            if func.name == "Cast" and not is_legacy_operator(args) and args[1] in _HALF_IDS:
                args = [args[0], _FLOAT32_ID]
        result, observer = super().__ms_dispatch__(func, args, kwargs), self._run.observer
        inputs = [value for value in inputs_of(args) if isinstance(value, ms.Tensor)]
        if observer is None or not observer.follows_operations or not inputs:
            return result
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", re.sub("(Ext|Scalar|(?<=Mul|Div)s)$", "", func.name)).lower()
        if name == "cast" and inputs[0].dtype == ms.bool_ and result.is_floating_point():
            name = "flag_cast"
        return observer.operation(Operation(_NAMES.get(name, name), inputs, result, WITH_GRADIENTS, self._lines))


class MindSporeSubject(Subject):
    ops = OPS

    def __init__(self, calls: Sequence[KeptCall], source: Source, make_run: Callable[[KeptCall], PassRun]) -> None:
        self._calls, self._make_run, self.names = calls, make_run, module_names([source])
        self.modules = [cell for named in source.model.modules() if (cell := named.module()) is not None]
        view: Any = source.optimizer
        applied = dict(zip(map(id, view.inner.parameters), view.given, strict=False))
        self.weights = [
            Weight(name, weight, applied[id(weight)])
            for name, weight in trained_parameters([source])
            if id(weight) in applied
        ]
        self.passes = [
            PassFacts(None if call.doubt else call.sightings, (call.function, call.lines), False, True, None)
            for call in calls
        ]
        self.device = device_of(self.weights[0].tensor)
        self._anchor = ms.Parameter(ms.Tensor(0.0, ms.float32), name="anchor")

    def run(self, run: Run, gate: CollectiveGate | None) -> Result:
        """Replay one kept call in a sandbox as `run` describes, and return its loss, gradients and sketches."""
        replay, witness = self._make_run(self._calls[run.index]), Witness(OPS, follows_gradients=False)
        sightings, weights = Sightings(), [weight.tensor for weight in self.weights]
        with replay.sandbox(run.draws_anew) as undo:
            self._set_mode(run.mode, undo)
            if run.is_witnessed:
                undo.callback(patches.CELL_CALL.apply(partial(call_and_sketch, witness, self.names, sightings)))
            if (observer := run.observer) is not None:
                observer.ops, observer.tracked, observer.custom_functions = (
                    OPS,
                    self._copy_with_gradient,
                    lambda value: [],
                )
                undo.callback(patches.CELL_CALL.apply(partial(self._observe_call, observer)))
            is_backward = run.backward and not run.in_float32  # the mode works below autograd, which keeps its types
            with (mode := _ExperimentMode(undo, run, replay.lines)):
                total, gradients = replay(run.scale, [*weights, self._anchor] if is_backward else None)
        if mode.has_stood_in:
            self.passes[run.index] = self.passes[run.index]._replace(sightings=None)
        for weight, gradient in zip(weights, gradients if run.is_witnessed else (), strict=False):
            witness.gradient(id(weight), gradient)
        sightings.gradients = witness.take_gradients()
        roundoff = max(ROUNDOFF.get(OPS.type_name(loss), 0.0) for loss in replay.losses)
        return Result(float(total.item()) * run.scale, roundoff, gradients[: len(weights)], sightings)

    def _copy_with_gradient(self, tensor: Any) -> Any:
        """Return a copy of the tensor that gets a gradient, by adding a zero parameter to it."""
        return tensor + self._anchor.astype(tensor.dtype)

    def _observe_call(
        self, observer: Observer, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a cell's call, through the observer if the cell belongs to the model."""
        if id(cell) not in self.names:
            return call(cell, *args, **kwargs)
        return observer.around(cell, partial(call, cell), (args, kwargs), _compat.in_backward())

    def _set_mode(self, mode: Mode, undo: ExitStack) -> None:
        """Switch the cells that `mode` names to eval mode, until `undo` closes."""
        for cell in self.modules if mode != Mode.AS_TRAINED else ():
            is_norm, is_dropout = ("BatchNorm" in type(cell).__name__, "Dropout" in type(cell).__name__)
            if mode == Mode.EVALUATION or (is_norm or is_dropout if mode == Mode.APART else not is_norm):
                undo.callback(setattr, cell, "training", cell.training)
                cell.training = False

    def labels(self) -> list[Array]:
        """Return the tensor arguments of the first pass as arrays. The loss may take its targets from them."""
        return [OPS.array(tensor) for tensor in leaves(self._calls[0].arguments, ms.Tensor) if OPS.type_name(tensor)]

    def weights_within(self, module: Any) -> set[int]:
        """Return the ids of the cell's parameters, with those of its children."""
        return set(map(id, module.get_parameters()))

    def held_tensors(self, module: Any) -> list[Any]:
        """Return the float tensors that the cell and its children hold besides their parameters."""
        cells = () if module is None else (cell for _, cell in module.cells_and_names())
        tensors = OPS.floats_in(
            [*flattened(value for cell in cells for value in vars(cell).values() if type(value) is not dict)]
        )
        return [tensor for tensor in tensors if not isinstance(tensor, ms.Parameter)]


def call_and_sketch(
    witness: Witness,
    names: Any,
    sightings: Sightings | None,
    call: Callable[..., Any],
    cell: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a cell's call, and add sketches of its results to `sightings`."""
    result = call(cell, *args, **kwargs)
    if sightings is not None and id(cell) in names and not _compat.in_backward():
        with contextlib.suppress(RuntimeError, MemoryError):  # the audit then compares less
            sightings.outputs += witness.outputs(cell, result)
    return result
