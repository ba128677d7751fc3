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
from trainprobe.adapters.mindspore.replay.audit.subject import MindSporeSubject, call_and_sketch
from trainprobe.adapters.mindspore.replay.audit.updates import updates_of
from trainprobe.adapters.mindspore.replay.files import FILES, state_of
from trainprobe.adapters.mindspore.replay.operations import ReplayMode, copy_of, put, sandbox
from trainprobe.adapters.mindspore.replay.run import KeptCall, PassRun, kept_copy, losses_in
from trainprobe.adapters.mindspore.replay.tracing import gradient_origin, summaries_of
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
from trainprobe.replay.trees import leaves, map_leaves


class MindSporeReplayer(Replayer):
    """Keeps each call of a differentiated function since the last step, and replays it."""

    files = FILES

    def __init__(self, context: MonitorContext, side_pass: bool) -> None:
        self._context, self._side_pass = context, side_pass
        self._passes: list[KeptCall] = []
        self._open_call: KeptCall | None = None
        self._witness: Witness | None = None  # in a step that is audited
        self._steps_since = self._bytes = self._compiled_depth = 0
        self._buffers: list[tuple[Any, Any]] | None = None  # with their values before the step's first pass
        self._has_compiled_part = False  # whether a `jit` graph ran in a function that was being differentiated
        self._without_passes = weakref.WeakSet[Any]()  # `jit` functions that have shown that they do not train

    def install(self, undo: ExitStack) -> None:
        """Patch MindSpore's forward, backward and `jit` calls to keep each pass, until `undo` closes."""
        undo.callback(setattr, self, "_passes", [])
        undo.callback(patches.FORWARD_START.apply(self._around_start))
        undo.callback(patches.FORWARD_END.apply(self._around_end))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        undo.callback(patches.EAGER_JIT.apply(self._around_graph))
        self._has_compiled_part = any(hasattr(cell.construct, _compat.JIT_MARK) for cell in self._cells())
        self._context.passes.follows_side_pass = self._has_compiled_part and self._side_pass

    def witness(self, undo: ExitStack) -> None:
        """Sketch the results of cell calls for an audit, until `undo` closes."""
        self._witness, names = Witness(OPS, follows_gradients=False), module_names(self._context.sources())
        undo.callback(setattr, self, "_witness", None)
        undo.callback(patches.CELL_CALL.apply(partial(self._around_cell, self._witness, names)))

    def _around_cell(self, witness: Witness, names: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a cell's call, and sketch its results if it is an eager part of the program's forward pass."""
        is_seen = (
            self._open_call is not None
            and self._open_call.result is None
            and self._is_program_forward()
            and not self._compiled_depth
        )
        return call_and_sketch(
            witness, names, self._open_call.sightings if self._open_call and is_seen else None, *args, **kwargs
        )

    def _cells(self) -> list[Any]:
        """Return every cell of the recorded models, each once."""
        views = [cast(CatalogView, source.model) for source in self._context.sources()]
        return list({id(cell): cell for view in views for cell in view.catalog.all_modules()}.values())

    def _is_program_forward(self) -> bool:
        """Return whether the running code is the program's own: not a replay, a backward pass or a trace."""
        return not PAUSE.is_on and not _compat.in_backward() and not _compat.is_tracing()

    def _around_start(
        self, call: Callable[..., Any], executor: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Start the forward pass of a differentiated function, and begin keeping the call unless it is nested."""
        is_nested = self._open_call is not None and self._open_call.result is None and _compat.executor.requires_grad()
        result = call(executor, function, *args, **kwargs)  # first: before 2.8, no operation may come just before it
        if self._is_program_forward() and not is_nested:
            self._open_call = KeptCall(function=function, may_be_dropped=True, obstacle=_compat.no_operations())
            try:
                with _compat.no_grad():
                    self._copy_inputs(self._open_call, (args, kwargs))
            except own_faults() as error:  # the error becomes the pass's obstacle
                self._open_call.obstacle = f"keeping its pass raised {describe(error)}"
        return result

    def _copy_inputs(self, kept_call: KeptCall, arguments: Any) -> None:
        """Keep a call's arguments, source lines and random state and, at a step's first call, the model's buffers."""
        if self._buffers is None:
            tensors = (tensor for source in self._context.sources() for tensor in source.model.parameters().parameters)
            self._buffers = [(tensor, copy_of(tensor)) for tensor in filter(operations.is_buffer, tensors)]
        kept_call.arguments = map_leaves(arguments, ms.Tensor, kept_copy)
        kept_call.lines, kept_call.random = calling_lines(), operations.random_state()
        if self._witness is not None:
            kept_call.sightings = Sightings(
                weights=first_elements(OPS, [weight for _, weight in trained_parameters(self._context.sources())])
            )

    def _around_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """End the forward pass of a differentiated function, and keep its result until the backward pass."""
        if self._is_program_forward() and self._open_call is not None and args[1] is self._open_call.function:
            self._open_call.result = args[2]
        return call(*args, **kwargs)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Run a backward pass. If it is that of the open call, add the call to the step's passes."""
        function, operation, weights, has_aux, arguments = _compat.backward_call(args)
        if self._is_program_forward() and (kept_call := self._open_call) is not None and function is kept_call.function:
            self._open_call = None
            try:
                if weights is not None:
                    self._add_pass(kept_call, getattr(operation, "sens_param", False), has_aux, arguments)
            except own_faults() as error:  # the error becomes the pass's obstacle
                kept_call.obstacle = f"keeping its pass raised {describe(error)}"
            gradients = call(*args)
            if self._witness is not None and kept_call.sightings is not None and isinstance(weights, list | tuple):
                self._note_gradients(self._witness, kept_call.sightings, weights, gradients)
            return gradients
        return call(*args)

    def _note_gradients(self, witness: Witness, sightings: Sightings, weights: Sequence[Any], gradients: Any) -> None:
        """Put sketches of the weights' gradients into `sightings`."""
        try:
            for weight, gradient in zip(weights, gradients, strict=True):
                witness.gradient(id(weight), gradient)
            sightings.gradients = witness.take_gradients()
        except own_faults():  # the call gave more than the weights' gradients, so the audit compares only the outputs
            witness.take_gradients()

    def _add_pass(self, kept_call: KeptCall, has_seeds: bool, has_aux: bool, backward_arguments: Sequence[Any]) -> None:
        """Add a finished call to the step's passes, with its loss, its batch size and any obstacle to replaying it."""
        if not self._steps_since and len(self._passes) >= MOST_PASSES:
            kept_call.doubt = f"the step has over {MOST_PASSES} passes"
        if self._steps_since or len(self._passes) >= MOST_PASSES:
            self._passes, self._steps_since, self._bytes = [], 0, 0
        self._passes.append(kept_call)
        kept_call.has_aux, kept_call.draw, (args, kwargs) = has_aux, self._context.latest.draw, kept_call.arguments
        kept_call.seeds = (
            backward_arguments[-1] if has_seeds and len(backward_arguments) > len(args) + len(kwargs) else None
        )
        losses, kept_call.result = losses_in(kept_call.result, has_aux), None
        if len(losses) == 1 and losses[0].size == 1:
            number = cast(Reader, self._context.sources()[0].reader).number
            with _compat.no_grad():
                factors = [number(value) for value in (*losses, *leaves(kept_call.seeds, ms.Tensor))]
            kept_call.loss = lambda: math.prod(
                math.nan if (value := now(factor)) is None else value for factor in factors
            )
        tensors = [tensor for tensor in leaves(kept_call.arguments, ms.Tensor) if not isinstance(tensor, ms.Parameter)]
        kept_call.rows = next(iter(max((tensor.shape for tensor in tensors), key=math.prod, default=())), 0)
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        if self._bytes > MOST_KEPT_BYTES:
            kept_call.obstacle, kept_call.arguments = (
                f"the step's batches are over {MOST_KEPT_BYTES >> 30} GiB",
                ((), {}),
            )
        if self._has_compiled_part:
            kept_call.doubt = "the step ran compiled, and the replay eagerly"

    def _around_graph(self, call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a `jit` function, after running its side pass if one is due.

        A graph that has its own backward pass hides that from Python, so its side pass runs just before the graph.
        """
        function, tracker = executor.fn, self._context.passes
        if self._is_program_forward() and not self._compiled_depth and not operations.is_of_mindspore(function):
            if self._open_call is not None and self._open_call.result is None:
                self._has_compiled_part = True
            elif self._side_pass and function not in self._without_passes and tracker.awaits_module_calls:
                try:
                    self._run_side_pass(function, args, kwargs)
                except own_faults() as error:  # the error is recorded as a gap
                    _compat.executor.clear_res()
                    tracker.omit("*", f"the side pass was not run: {reason_of(error)}")
        self._compiled_depth += 1
        try:
            return call(executor, *args, **kwargs)
        finally:
            self._compiled_depth -= 1

    def _run_side_pass(self, function: Any, args: Any, kwargs: Any) -> None:
        """Run a `jit` function eagerly in a sandbox for the monitors, and remember it if it makes no backward pass."""
        if obstacle := _compat.no_operations():
            raise ReplayError(obstacle)
        passes = []

        def count(call: Callable[..., Any], /, *arguments: Any) -> Any:
            """Run a backward pass, and note that there was one."""
            passes.append(True)
            return call(*arguments)

        with PAUSE(spares_modules=True), sandbox(self._cells()) as undo:
            undo.callback(patches.BACKWARD.apply(count))
            args, kwargs = map_leaves((args, kwargs), ms.Tensor, kept_copy)
            with ReplayMode(undo):
                function(*args, **kwargs)
        if not passes:
            self._without_passes.add(function)

    def passes(self) -> Sequence[Pass]:
        """Return the kept passes. They are dropped once as many steps have ended as there are optimizers."""
        if self._steps_since >= len(self._context.sources()):
            self._passes = []
        return self._passes

    def step_ended(self) -> None:
        """Count a step, and drop the saved buffers and the passes that no optimizer still needs."""
        self._steps_since, self._buffers, self._open_call = self._steps_since + 1, None, None
        self._context.passes.follows_side_pass = self._has_compiled_part and self._side_pass
        self.passes()

    def run(
        self,
        step_pass: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        """Replay a pass eagerly in a sandbox, and return its loss, gradient norm and the origin of any NaN or Inf."""
        kept_call, parameters = cast(KeptCall, step_pass), trained_parameters(sources)
        replay = PassRun(kept_call, self._cells(), self._buffers or (), rows)
        with replay.sandbox() as undo:
            if trace is not None:
                for fqn, parameter in parameters:
                    trace.name_tensor(memory_of(parameter), f"the parameter {fqn.name}")
                for tensor in leaves(replay.arguments, ms.Tensor):
                    trace.name_tensor(memory_of(tensor), "the batch")
            with (mode := ReplayMode(undo, trace, partial(replay.site, module_names(sources)))):
                total, gradients = replay(scale, [weight for _, weight in parameters], mode.trace_backward)
        if mode.has_stood_in:
            kept_call.doubt = "its dropout or noise was other than the step's, which MindSpore cannot draw again"
        if PAUSE.spares_modules:
            return Outcome(None, 0.0, None, None)
        with np.errstate(all="ignore"):
            arrays = (np.asarray(gradient.asnumpy(), np.float64) for gradient in gradients)
            norms = [(fqn, float(np.linalg.norm(array))) for (fqn, _), array in zip(parameters, arrays, strict=True)]
        origin = None if trace is None else trace.origin_of(summaries_of(replay.losses))
        if trace is not None and origin is None and not all(math.isfinite(norm) for _, norm in norms):
            origin = gradient_origin(trace)
        return outcome(None if step_pass.loss is None else float(total.item()), norms, origin, 1.0)

    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        """Restore the model's buffers to their values before the step. The random state is not rewound."""
        for buffer, values in self._buffers or ():
            put(buffer, values)

    def batch(self, step_pass: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Return the args and kwargs of the pass's call, and no further tensors."""
        args, kwargs = cast(KeptCall, step_pass).arguments
        return args, kwargs, []

    def state(self, source: Source) -> dict[str, Any]:
        """Return the weights, optimizer state and random state as they were before the step's passes."""
        random = (
            next((kept_call.random for kept_call in self._passes if kept_call.random), None)
            or operations.random_state()
        )
        earlier = {id(buffer): values for buffer, values in self._buffers or ()}
        return state_of(cast(CatalogView, source.model), source.optimizer.instance, earlier, random)

    def subject(self, source: Source) -> Subject:
        """Return the optimizer's model with its passes, for the audit's experiments."""
        calls = cast(list[KeptCall], self.passes_of([source]))
        return MindSporeSubject(calls, source, partial(PassRun, cells=self._cells(), buffers=self._buffers or ()))

    def update_check(self, source: Source) -> UpdateCheck:
        """Return a check of the optimizer's coming update against its formula."""
        return UpdateCheck(OPS, updates_of(source))

    def device(self, source: Source) -> str:
        return device_of(source.model.parameters().parameters[0])

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        """Return a rank that decides alone: the all-reduced gradient is the same on all ranks, so none need talk."""
        return Ranks(has_strangers=not current_launch().alone)
