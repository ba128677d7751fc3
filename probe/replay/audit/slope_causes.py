"""Finding the module in which a gradient leaves the loss's slope, and what in its code does that.

A move of the weights changes each module's inputs and outputs. Where the backward pass is right, the change of the
outputs times their gradient equals that of the inputs and the weights times theirs. What is left over is a leak.
"""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from trainprobe.core.parameters import QualifiedName
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.moves import LossSurface, Move, Slope
from trainprobe.replay.audit.observer import (
    IN_CUSTOM_FUNCTION,
    WITHOUT_GRADIENTS,
    Arguments,
    CallKey,
    ObservedCall,
    Observer,
    Operation,
)
from trainprobe.replay.audit.tensors import ROUNDOFF
from trainprobe.replay.trace import Lines, place_of
from trainprobe.replay.trees import leaves, map_leaves

_Side = tuple[CallKey, int]  # a call, with 1 for its outputs or -1 for its inputs
_DETACHING = {"detach", "data", "stop_gradient", "numpy", "item", "tolist", "tensor"}
_LINEAR = {"add", "radd", "iadd", "sub", "rsub", "isub", "neg", "to", "type_as", "float", "clone", "cast"}
_SCALING = {"mul", "rmul", "div", "truediv"}
_COPYING = {"view_as", "view", "clone", "contiguous", "detach", "reshape", "to", "get"}
_COLLECTIVE = re.compile("all_(gather|reduce|to_all).*|reduce_scatter.*|broadcast|reduce")
_SURROGATE = re.compile("(?i:revers|straight|through|surrogate|grad_?(scal|mult)|scale_?grad|auto_?scal)|STE|GRL")
_SIGNIFICANT = 0.25  # of the whole error


class Cause(NamedTuple):
    """A reason why the gradient differs from the loss's slope, with the module in which it lies."""

    module: Any
    name: QualifiedName | None
    words: str
    advice: str = ""  # empty if the difference is intended
    is_named: bool = True  # whether the responsible code was found, and not only its module

    @property
    def is_meant(self) -> bool:
        return not self.advice


class _Cut(NamedTuple):
    """An operation that cuts a tensor off from the gradient, such as `detach` or one under `no_grad`."""

    name: str
    lines: Lines
    call: ObservedCall
    calls_before: int  # how many child calls the module had made by then


class _Lineage(NamedTuple):
    """Where a tensor comes from: whether it depends on the batch, and the latest gradient cut on its way."""

    tensor: Callable[[], Any]
    is_of_the_batch: bool  # false if it depends on weights alone, as a norm of them does
    cut: _Cut | None  # the latest on the way


@dataclass
class _ModuleCode:
    """What one module's own code was seen to do."""

    call: ObservedCall
    custom: list[str] = field(default_factory=list)  # the names of its autograd functions
    computes_in_custom: bool = False
    cut: _Cut | None = None  # one that its results rest on, or else any
    collective: tuple[str, Lines] | None = None
    cuts_weights: bool = False  # whether it detaches a function of its weights, as DoRA and spectral norms do
    is_estimator: bool = False  # whether it adds a detached tensor to the one that it came from, or hooks a gradient
    shapes_with_gradients: list[tuple[int, ...]] = field(default_factory=list)  # of its results


class _Boundaries(Observer):
    """Copies each module call's inputs and outputs, keeps their gradients, and notes what the module's code does."""

    follows_operations = True

    def __init__(self) -> None:
        super().__init__()
        self.gradients: dict[tuple[_Side, int], Any] = {}
        self.code: dict[int, _ModuleCode] = {}
        self._lineages: dict[int, _Lineage] = {}
        self._sources: dict[int, tuple[Any, set[int], set[int]]] = {}  # each tensor's live and detached summands, by id

    def _code_of(self, call: ObservedCall) -> _ModuleCode:
        """Return the notes on the code of the call's module, creating them at first use."""
        return self.code.setdefault(id(call.module), _ModuleCode(call))

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Note custom autograd functions in the caller's code, and replace the inputs by copies with kept gradients."""
        self._code_of(call.parent or self.outside).custom += self.custom_functions(arguments)
        for tensor in leaves(arguments, self.ops.tensor_type) if call.parent is None else ():
            self._lineages[id(tensor)] = _Lineage(weakref.ref(tensor), True, None)
        return self._copy_with_gradients((call.key, -1), call, arguments)  # type: ignore[no-any-return]

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Note the module's custom backward passes and gradient cuts, and replace its results by tracked copies."""
        self._code_of(call).custom += self.custom_functions(result) + ["bprop"] * hasattr(call.module, "bprop")
        cuts = (self._lineage_of(tensor).cut for tensor in self.ops.floats_in(result))
        own_cuts = (
            cut
            for cut in cuts
            if cut is not None and call in cut.call.with_callers() and (cut.call is call or cut.name == "no_grad")
        )
        self._code_of(call).cut = next(own_cuts, self._code_of(call).cut)
        return self._copy_with_gradients((call.key, 1), call, result)

    def _lineage_of(self, tensor: Any) -> _Lineage:
        """Return the tensor's recorded lineage, or a guess for one that no observed operation has made."""
        known = self._lineages.get(id(tensor))
        if known is not None and known.tensor() is tensor:
            return known
        is_computed = self.ops.has_history(tensor) and type(tensor).__name__ != "Parameter"
        return _Lineage(lambda: None, is_computed or self.ops.type_name(tensor) not in ROUNDOFF, None)

    def loss_made(self, losses: list[Any]) -> None:
        """Note the custom autograd functions between the model and the losses."""
        self._code_of(self.outside).custom += self.custom_functions(losses)
        self._sources.clear()

    def _copy_with_gradients(self, side: _Side, call: ObservedCall, value: Any) -> Any:
        """Replace each float tensor in `value` by a copy whose gradient is kept under `side`."""
        copies: dict[int, Any] = {}

        def copy(tensor: Any) -> Any:
            if self.ops.type_name(tensor) in ROUNDOFF and id(tensor) not in copies:
                copies[id(tensor)] = self.tracked(tensor)
                self._lineages[id(copies[id(tensor)])] = self._lineage_of(tensor)._replace(
                    tensor=weakref.ref(copies[id(tensor)])
                )
                self.ops.on_gradient(copies[id(tensor)], partial(self._keep_gradient, (side, len(copies) - 1), call))
            return copies.get(id(tensor), tensor)

        return map_leaves(value, self.ops.tensor_type, copy)

    def _keep_gradient(self, key: tuple[_Side, int], call: ObservedCall, gradient: Any) -> None:
        """Keep a copy of the gradient of one input or output of a call, and note an output's shape."""
        if self.ops.type_name(gradient):
            with self.ops.quietly():
                self.gradients[key] = self.ops.copy(gradient)
            self._code_of(call).shapes_with_gradients += [tuple(gradient.shape)] * (key[0][1] > 0)

    def see(self, operation: Operation) -> Any:
        """Note whether an operation cuts the gradient, is a collective or forms a straight-through estimator."""
        name, call = operation.name, self.current
        code, is_live = self._code_of(call), any(map(self.ops.has_history, operation.inputs))
        lineages, results = [*map(self._lineage_of, operation.inputs)], leaves(operation.result, self.ops.tensor_type)
        is_of_the_batch = any(lineage.is_of_the_batch for lineage in lineages)
        cut = next((lineage.cut for lineage in lineages if lineage.cut is not None and lineage.cut.call is call), None)
        cut = cut or next((lineage.cut for lineage in lineages if lineage.cut is not None), None)
        if operation.context == IN_CUSTOM_FUNCTION or hasattr(call.module, "bprop"):
            code.computes_in_custom |= name not in _COPYING and isinstance(operation.result, self.ops.tensor_type)
        elif _COLLECTIVE.fullmatch(name) and is_live:
            code.collective = code.collective or (name, operation.lines())
        elif is_live and (
            name in _DETACHING or (operation.context == WITHOUT_GRADIENTS and self.ops.floats_in(results))
        ):
            how = name if name in _DETACHING else "no_grad"
            code.cuts_weights |= not is_of_the_batch
            if is_of_the_batch:
                cut = _Cut(how, operation.lines(), call, len(call.children))
                code.cut = code.cut or (cut if operation.inputs[0].ndim else None)
        for tensor in results:
            self._lineages[id(tensor)] = _Lineage(weakref.ref(tensor), is_of_the_batch, cut)
        code.is_estimator |= name == "register_hook" or self._joins_with_its_source(operation)
        return operation.result

    def _joins_with_its_source(self, operation: Operation) -> bool:
        """Return whether the operation adds a detached tensor to the one it came from, as in `x + (y - x).detach()`."""
        inputs = [
            tensor for tensor in operation.inputs if tensor.ndim or len(operation.inputs) == 1
        ] or operation.inputs
        is_detach = operation.name in _DETACHING
        if not (is_detach or operation.name in _LINEAR or (operation.name in _SCALING and len(inputs) == 1)):
            return False
        known = [self._sources.setdefault(id(tensor), (tensor, {id(tensor)}, set())) for tensor in inputs]
        live, detached = (set[int]().union(*(entry[side] for entry in known)) for side in (1, 2))
        live, detached = (set(), live | detached) if is_detach else (live, detached)
        self._sources[id(operation.result)] = operation.result, live, detached
        return not live.isdisjoint(detached)


class _Flows(Observer):
    """Sums, for each call, its outputs times their earlier gradients, less its inputs times theirs."""

    def __init__(self, gradients: dict[tuple[_Side, int], Any]) -> None:
        super().__init__()
        self._gradients, self.flows = gradients, defaultdict[CallKey, float](float)

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Subtract the call's inputs times their gradients from its flow."""
        self._add_flow((call.key, -1), arguments)
        return arguments

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Add the call's outputs times their gradients to its flow."""
        self._add_flow((call.key, 1), result)
        return result

    def _add_flow(self, side: _Side, value: Any) -> None:
        """Add a call's outputs times their gradients to its flow, or subtract its inputs times theirs."""
        tensors: dict[int, Any] = {}
        map_leaves(value, self.ops.tensor_type, lambda tensor: tensors.setdefault(id(tensor), tensor))
        for index, tensor in enumerate(self.ops.floats_in(list(tensors.values()))):
            if (gradient := self._gradients.get((side, index))) is not None and gradient.shape == tensor.shape:
                self.flows[side[0]] += side[1] * self.ops.dot(gradient, tensor)


def causes_of(lab: Lab, surface: LossSurface, move: Move, slope: Slope) -> list[Cause]:
    """Return the causes of a wrong slope that the modules' code shows, largest first, or else the likeliest module."""
    lab.run(replace(surface.run, observer=(boundaries := _Boundaries()), backward=True))
    leaks = _errors_by_module(lab, surface, move, boundaries, slope)
    ranked = sorted(leaks, key=lambda key: -abs(leaks[key]))
    code_by_name = {lab.words_for(module_code.call.module): module_code for module_code in boundaries.code.values()}
    # A move of weights that get no gradient is a wide one, whose effect on the loss is not of first order.
    whole = abs(slope.error) if slope.typical else max(abs(leaks[key]) for key in leaks if key != lab.words_for(None))
    significant = [
        code_by_name[key] for key in ranked if key in code_by_name and abs(leaks[key]) > _SIGNIFICANT * whole
    ]
    if causes := [
        cause for module_code in significant if (cause := _cause_in(lab, module_code, boundaries)) is not None
    ]:
        return causes
    module = next((module_code.call.module for module_code in significant), None)
    if any(module_code.call.chooses for module_code in code_by_name.values()) and (slope.measured or slope.bend):
        return [Cause(module, None, "the model makes discrete choices, which a gradient cannot follow")]
    if not slope.typical:
        advice = "Give a reentrant checkpoint an input that requires a gradient, or set use_reentrant=False."
        words = f"{lab.words_for(module)} gets no gradient, although the loss depends on its weights"
        return [Cause(module, lab.name_of(module), words, f"{advice} Look also for a pass under no_grad.", False)]
    return [
        Cause(
            module,
            lab.name_of(module),
            f"the gradient is wrong from {lab.words_for(module)} on",
            "Look there for a kernel with a wrong backward pass, or for values that leave autograd and come back.",
            is_named=False,
        )
    ]


def _errors_by_module(
    lab: Lab, surface: LossSurface, move: Move, boundaries: _Boundaries, slope: Slope
) -> dict[str, float]:
    """Return how much each module's own code adds to the error of the slope, by the module's name."""
    leaks = defaultdict[str, float](float)
    weights_by_module = {
        lab.words_for(call.module): lab.subject.weights_within(call.module) for call in boundaries.calls
    }
    innermost_first = sorted(weights_by_module, key=lambda words: len(weights_by_module[words]))
    for sign in (1, -1):
        _, predictions = surface.end_of(move, sign, flows := _Flows(boundaries.gradients))
        for call in flows.calls:
            own_flow = flows.flows[call.key] - sum(flows.flows[child.key] for child in call.children)
            leaks[lab.words_for(call.module)] += sign * own_flow / 2
        for place, change in zip(move.places, predictions, strict=True):
            holders = (
                words for words in innermost_first if id(surface.weights[place].tensor) in weights_by_module[words]
            )
            leaks[next(holders, lab.words_for(None))] -= sign * change / 2
    total = Counter[str]()
    for rank_leaks in lab.share(leaks) if surface.is_shared else [leaks]:
        total.update(rank_leaks)
    total.pop(lab.words_for(None), None)
    return {**total, lab.words_for(None): slope.error - sum(total.values())}


def _cause_in(lab: Lab, code: _ModuleCode, boundaries: _Boundaries) -> Cause | None:
    """Return what in one module's code makes the gradient differ from the slope, or None if nothing shows."""
    call, where = code.call, lab.words_for(code.call.module)
    cause = partial(Cause, call.module, lab.name_of(call.module))
    if code.collective is not None:
        return cause(
            f"the {code.collective[0]} in {where}{place_of(code.collective[1])}, drops its gradient",
            "Use the collectives of torch.distributed.nn, which have a backward pass.",
        )
    if any(inner.chooses for inner in (call, *call.children)) and (code.custom or code.cut):
        return cause(f"{where} has a straight-through estimator")
    if code.custom:
        names = ", ".join(dict.fromkeys(code.custom))
        if not code.computes_in_custom or _SURROGATE.search(f"{names} {type(call.module).__name__}"):
            return cause(f"{names} in {where} is there to change the gradient")
        return cause(
            f"the custom backward pass {names} in {where} does not give the gradient of its forward pass",
            "Check its formula in float64, as torch.autograd.gradcheck does.",
        )
    if code.is_estimator:
        return cause(f"{where} scales or replaces a gradient")
    if code.cut is None:
        return cause(f"{where} holds a norm or a copy of its weights still") if code.cuts_weights else None
    how = f"{'a ' * (code.cut.name == 'detach')}{code.cut.name} in {where}{place_of(code.cut.lines)}"
    if _is_a_target(lab, code, boundaries):
        return cause(f"{how}, keeps a target or a side branch from the gradient")
    return cause(
        f"{how}, cuts the gradient off from a tensor that the result depends on",
        "Remove it. To freeze weights, set requires_grad=False, which lets the gradient pass through.",
    )


def _is_a_target(lab: Lab, code: _ModuleCode, boundaries: _Boundaries) -> bool:
    """Return whether a detached tensor serves a loss or a second head, and is not on the way to the main result."""
    call, shapes = code.call, code.shapes_with_gradients
    if call.module is None or not shapes:
        return True
    assert code.cut is not None
    if code.cut.name == "no_grad":
        has_a_teacher = max(Counter(id(inner.module) for inner in call.within()).values()) > 1
        earlier = takewhile(lambda other: other is not code.cut.call, boundaries.calls)  # type: ignore[union-attr]
        trained = {id(weight.tensor) for weight in lab.subject.weights}
        is_frozen_start = all(
            trained.isdisjoint(lab.subject.weights_within(other.module)) or other in code.cut.call.within()
            for other in earlier
        )
        if has_a_teacher or is_frozen_start:
            return True
    later = call.children[code.cut.calls_before :]
    feeds_a_layer = any(lab.subject.weights_within(child.module) for child in later)
    results = [shape for shape in shapes if shape]
    has_own_loss, has_two_heads = (
        len(results) < len(shapes),
        call.parent is None and len(results) > len(boundaries.outside.children),
    )
    return has_two_heads or (has_own_loss and not feeds_a_layer)
