"""The passes of a PyNative program since its last step. Each is one call of a function that is differentiated."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.lines import calling_lines
from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.common.replay import module_names, trained_parameters
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.nodes import memory_of
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.adapters.mindspore.replay import operations
from trainprobe.adapters.mindspore.replay.audit.ops import OPS
from trainprobe.adapters.mindspore.replay.audit.subject import MindSporeSubject, witnessed
from trainprobe.adapters.mindspore.replay.audit.updates import updates_of
from trainprobe.adapters.mindspore.replay.files import FILES, state_of
from trainprobe.adapters.mindspore.replay.operations import ReplayMode, copy_of, put, sandbox
from trainprobe.adapters.mindspore.replay.run import KeptCall, PassRun, kept_copy, losses_in
from trainprobe.adapters.mindspore.replay.tracing import gradient_origin, looked_at
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.launch import current_launch
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.pause import PAUSE
from trainprobe.core.source import Source
from trainprobe.replay.audit.subject import Subject
from trainprobe.replay.audit.update import UpdateCheck
from trainprobe.replay.audit.witness import Sightings, Witness, first_elements
from trainprobe.replay.errors import ReplayError, reason_of
from trainprobe.replay.passes import MOST_KEPT_BYTES, MOST_PASSES, Outcome, Pass, Replayer, outcome
from trainprobe.replay.ranks import Ranks, Terms
from trainprobe.replay.trace import Trace
from trainprobe.replay.trees import leaves, mapped


class MindSporeReplayer(Replayer):
    files = FILES

    def __init__(self, context: MonitorContext, side_pass: bool) -> None:
        self._context, self._side_pass = context, side_pass
        self._passes: list[KeptCall] = []
        self._open: KeptCall | None = None
        self._witness: Witness | None = None  # in a step that is audited
        self._steps_since = self._bytes = self._compiled_depth = 0
        self._buffers: list[tuple[Any, Any]] | None = None  # with their values before the step's first pass
        self._saw_graph = False  # in a function that was being differentiated
        self._without_passes = weakref.WeakSet[Any]()  # `jit` functions that have shown that they do not train

    def install(self, undo: ExitStack) -> None:
        undo.callback(setattr, self, "_passes", [])
        undo.callback(patches.FORWARD_START.apply(self._around_start))
        undo.callback(patches.FORWARD_END.apply(self._around_end))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        undo.callback(patches.EAGER_JIT.apply(self._around_graph))
        self._saw_graph = any(hasattr(cell.construct, _compat.JIT_MARK) for cell in self._cells())
        self._context.passes.follows_side_pass = self._saw_graph and self._side_pass

    def witness(self, undo: ExitStack) -> None:
        self._witness, names = Witness(OPS, follows_gradients=False), module_names(self._context.sources())
        undo.callback(setattr, self, "_witness", None)
        undo.callback(patches.CELL_CALL.apply(partial(self._around_cell, self._witness, names)))

    def _around_cell(self, witness: Witness, names: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_seen = (
            self._open is not None and self._open.result is None and self._is_outermost() and not self._compiled_depth
        )
        return witnessed(witness, names, self._open.sightings if self._open and is_seen else None, *args, **kwargs)

    def _cells(self) -> list[Any]:
        views = [cast(CatalogView, source.model) for source in self._context.sources()]
        return list({id(cell): cell for view in views for cell in view.catalog.all_modules()}.values())

    def _is_outermost(self) -> bool:
        return not PAUSE.is_on and not _compat.in_backward() and not _compat.is_tracing()

    def _around_start(
        self, call: Callable[..., Any], executor: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_nested = self._open is not None and self._open.result is None and _compat.executor.requires_grad()
        result = call(executor, function, *args, **kwargs)  # first: before 2.8, no operation may come just before it
        if self._is_outermost() and not is_nested:
            self._open = KeptCall(function=function, may_be_dropped=True, obstacle=_compat.no_operations())
            try:
                with _compat.no_grad():
                    self._keep(self._open, (args, kwargs))
            except own_faults() as error:  # the pass says so
                self._open.obstacle = f"keeping its pass raised {describe(error)}"
        return result

    def _keep(self, one: KeptCall, arguments: Any) -> None:
        if self._buffers is None:
            tensors = (tensor for source in self._context.sources() for tensor in source.model.parameters().parameters)
            self._buffers = [(tensor, copy_of(tensor)) for tensor in filter(operations.is_buffer, tensors)]
        one.arguments = mapped(arguments, ms.Tensor, kept_copy)
        one.lines, one.random = calling_lines(), operations.random_state()
        if self._witness is not None:
            one.sightings = Sightings(
                weights=first_elements(OPS, [own for _, own in trained_parameters(self._context.sources())])
            )

    def _around_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_outermost() and self._open is not None and args[1] is self._open.function:
            self._open.result = args[2]
        return call(*args, **kwargs)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        function, operation, weights, has_aux, given = _compat.backward_call(args)
        if self._is_outermost() and (one := self._open) is not None and function is one.function:
            self._open = None
            try:
                if weights is not None:
                    self._add(one, getattr(operation, "sens_param", False), has_aux, given)
            except own_faults() as error:  # the same
                one.obstacle = f"keeping its pass raised {describe(error)}"
            gradients = call(*args)
            if self._witness is not None and one.sightings is not None and isinstance(weights, list | tuple):
                self._note_gradients(self._witness, one.sightings, weights, gradients)
            return gradients
        return call(*args)

    def _note_gradients(self, witness: Witness, sightings: Sightings, weights: Sequence[Any], gradients: Any) -> None:
        try:
            for weight, gradient in zip(weights, gradients, strict=True):
                witness.gradient(id(weight), gradient)
            sightings.gradients = witness.take_gradients()
        except own_faults():  # the call gave more than the weights' gradients, so the audit compares only the outputs
            witness.take_gradients()

    def _add(self, one: KeptCall, has_seeds: bool, has_aux: bool, given: Sequence[Any]) -> None:
        if not self._steps_since and len(self._passes) >= MOST_PASSES:
            one.doubt = f"the step has over {MOST_PASSES} passes"
        if self._steps_since or len(self._passes) >= MOST_PASSES:
            self._passes, self._steps_since, self._bytes = [], 0, 0
        self._passes.append(one)
        one.has_aux, one.draw, (args, kwargs) = has_aux, self._context.latest.draw, one.arguments
        one.seeds = given[-1] if has_seeds and len(given) > len(args) + len(kwargs) else None
        losses, one.result = losses_in(one.result, has_aux), None
        if len(losses) == 1 and losses[0].size == 1:
            number = cast(Reader, self._context.sources()[0].reader).number
            with _compat.no_grad():
                factors = [number(value) for value in (*losses, *leaves(one.seeds, ms.Tensor))]
            one.loss = lambda: math.prod(math.nan if (f := now(x)) is None else f for x in factors)
        tensors = [tensor for tensor in leaves(one.arguments, ms.Tensor) if not isinstance(tensor, ms.Parameter)]
        one.rows = next(iter(max((tensor.shape for tensor in tensors), key=math.prod, default=())), 0)
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        if self._bytes > MOST_KEPT_BYTES:
            one.obstacle, one.arguments = f"the step's batches are over {MOST_KEPT_BYTES >> 30} GiB", ((), {})
        if self._saw_graph:
            one.doubt = "the step ran compiled, and the replay eagerly"

    def _around_graph(self, call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A graph that has its own backward pass hides it from Python, so its side pass runs just before it."""
        function, tracker = executor.fn, self._context.passes
        if self._is_outermost() and not self._compiled_depth and not operations.is_of_mindspore(function):
            if self._open is not None and self._open.result is None:
                self._saw_graph = True
            elif self._side_pass and function not in self._without_passes and tracker.awaits_module_calls:
                try:
                    self._beside(function, args, kwargs)
                except own_faults() as error:  # it becomes a gap
                    _compat.executor.clear_res()
                    tracker.omit("*", f"the side pass was not run: {reason_of(error)}")
        self._compiled_depth += 1
        try:
            return call(executor, *args, **kwargs)
        finally:
            self._compiled_depth -= 1

    def _beside(self, function: Any, args: Any, kwargs: Any) -> None:
        if obstacle := _compat.no_operations():
            raise ReplayError(obstacle)
        passes = []

        def count(call: Callable[..., Any], /, *given: Any) -> Any:
            passes.append(True)
            return call(*given)

        with PAUSE(spares_modules=True), sandbox(self._cells()) as undo:
            undo.callback(patches.BACKWARD.apply(count))
            args, kwargs = mapped((args, kwargs), ms.Tensor, kept_copy)
            with ReplayMode(undo):
                function(*args, **kwargs)
        if not passes:
            self._without_passes.add(function)

    def passes(self) -> Sequence[Pass]:
        if self._steps_since >= len(self._context.sources()):
            self._passes = []
        return self._passes

    def step_ended(self) -> None:
        self._steps_since, self._buffers, self._open = self._steps_since + 1, None, None
        self._context.passes.follows_side_pass = self._saw_graph and self._side_pass
        self.passes()

    def run(
        self,
        one: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        kept, parameters = cast(KeptCall, one), trained_parameters(sources)
        replay = PassRun(kept, self._cells(), self._buffers or (), rows)
        with replay.sandbox() as undo:
            if trace is not None:
                for fqn, parameter in parameters:
                    trace.know(memory_of(parameter), f"the parameter {fqn.name}")
                for tensor in leaves(replay.arguments, ms.Tensor):
                    trace.know(memory_of(tensor), "the batch")
            with (mode := ReplayMode(undo, trace, partial(replay.site, module_names(sources)))):
                total, gradients = replay(scale, [weight for _, weight in parameters], mode.trace_backward)
        if mode.has_stood_in:
            kept.doubt = "its dropout or noise was other than the step's, which MindSpore cannot draw again"
        if PAUSE.spares_modules:
            return Outcome(None, 0.0, None, None)
        with np.errstate(all="ignore"):
            arrays = (np.asarray(gradient.asnumpy(), np.float64) for gradient in gradients)
            norms = [(fqn, float(np.linalg.norm(one))) for (fqn, _), one in zip(parameters, arrays, strict=True)]
        origin = None if trace is None else trace.origin_of(looked_at(replay.losses))
        if trace is not None and origin is None and not all(math.isfinite(norm) for _, norm in norms):
            origin = gradient_origin(trace)
        return outcome(None if one.loss is None else float(total.item()), norms, origin, 1.0)

    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        for buffer, values in self._buffers or ():
            put(buffer, values)

    def batch(self, one: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        args, kwargs = cast(KeptCall, one).arguments
        return args, kwargs, []

    def state(self, source: Source) -> dict[str, Any]:
        random = next((one.random for one in self._passes if one.random), None) or operations.random_state()
        earlier = {id(buffer): values for buffer, values in self._buffers or ()}
        return state_of(cast(CatalogView, source.model), source.optimizer.instance, earlier, random)

    def subject(self, source: Source) -> Subject:
        calls = cast(list[KeptCall], self.passes_of([source]))
        return MindSporeSubject(calls, source, partial(PassRun, cells=self._cells(), buffers=self._buffers or ()))

    def update_check(self, source: Source) -> UpdateCheck:
        return UpdateCheck(OPS, updates_of(source))

    def device(self, source: Source) -> str:
        return device_of(source.model.parameters().parameters[0])

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        """The reduced gradient is the same on all ranks, so they need not talk."""
        return Ranks(has_strangers=not current_launch().alone)
