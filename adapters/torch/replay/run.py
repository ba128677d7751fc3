"""Running one taped pass, eagerly."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from trainprobe.adapters.common.lines import calling_lines
from trainprobe.adapters.common.replay import module_names, restoring_attributes, running_module, trained_parameters
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState, gradients_aside, storage_kept
from trainprobe.adapters.torch.replay.operations import ReplayMode
from trainprobe.adapters.torch.replay.tape import (
    Entry,
    TapedPass,
    TapeInput,
    TapeResult,
    device_types_of,
    results_of,
    with_dependencies,
)
from trainprobe.adapters.torch.replay.tracing import TraceMode, memory_of, summaries_of
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.details import FORWARD
from trainprobe.core.source import Source
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.passes import Outcome, outcome
from trainprobe.replay.ranks import CollectiveGate
from trainprobe.replay.trace import Lines, Site, Trace
from trainprobe.replay.trees import map_leaves


class EntryWitness(Protocol):
    """Is told when each taped module call begins and ends, so that it can sketch the results."""

    def begin(self, module: Any) -> Sightings: ...
    def end(self, result: Any) -> None: ...


class PassRun:
    """Replays one taped pass eagerly, entry by entry."""

    def __init__(
        self,
        taped: TapedPass,
        sources: Sequence[Source],
        devices: tuple[str, ...],
        gate: CollectiveGate | None = None,
        shards: bool = False,
    ) -> None:
        self._taped, self._devices, self._gate, self._shards = taped, devices, gate, shards
        self._names, self.parameters = module_names(sources), trained_parameters(sources)
        called = dict.fromkeys(entry.function for entry in taped.entries if entry.is_module)
        self.modules = list({id(submodule): submodule for module in called for submodule in module.modules()}.values())
        self._entry: Entry | None = None
        self._values: dict[Any, Any] = {}
        self.sightings: list[Sightings] = []  # one for each module call of a witnessed pass

    @contextlib.contextmanager
    def sandbox(self, before: ModelState, compiled: bool | None = False) -> Iterator[ExitStack]:
        """Start the block from the state `before`, and restore the modules and the random state afterwards.

        Compiled code runs eagerly if `compiled` is False, and as already compiled if True. With None, new code may be
        compiled too.
        """
        with ExitStack() as undo:
            undo.enter_context(PAUSE(PAUSE.spares_modules))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))  # the pause is this thread's
            if compiled is not None:
                undo.enter_context(_compat.as_compiled() if compiled else _compat.eagerly())
            undo.enter_context(torch.inference_mode(False))
            undo.callback(RandomState.now(self._devices).set)
            undo.callback(ModelState([*self.modules, *before.modules]).keep().put_back)
            undo.enter_context(restoring_attributes(self.modules))
            owned = (weight for module in self.modules for weight in module.parameters(recurse=False))
            undo.enter_context(storage_kept(() if self._shards else owned))
            undo.push(self._reset_fsdp)
            before.put_back()
            yield undo

    def __call__(self, before: ModelState, scale: float, trace: Trace | None, rows: Sequence[int] | None) -> Outcome:
        """Replay the forward and backward pass in a sandbox, and return the outcome.

        With `rows`, use only those samples.
        """
        with self.sandbox(before) as undo:
            self._load_inputs(
                {tape_input: self._select_rows(tape_input.value, rows) for tape_input in self._taped.tape_inputs()}
            )
            if trace is not None:
                self._name_tensors(trace)
            tracing = contextlib.nullcontext() if trace is None else TraceMode(trace, self.site)
            with ReplayMode(None if self._shards else undo, self._gate), tracing:
                for entry in self._taped.entries:
                    self._execute(entry)
                losses = [self._value(loss) for loss, _ in self._taped.losses]
                gradients = self.backward(scale, rows)
            return self._outcome(losses, gradients, scale, trace)

    def _reset_fsdp(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Reshard FSDP modules after a replay, and reset their state if it raised.

        FSDP keeps its root's weights gathered after a forward pass, and would use them again in the next.
        """
        for module in self.modules if self._shards else ():
            if error is not None:
                _compat.fsdp2_recover(module)
            if _compat.is_fsdp2(module):
                module.reshard()

    def results(self, last: Entry) -> list[torch.Tensor]:
        """Run one entry and those that it depends on, and return its results. Call this within the sandbox."""
        self._load_inputs({})
        for entry in with_dependencies([last]):
            self._execute(entry)
        return list(self._values[last])

    def forward(
        self,
        draws_anew: bool = False,
        targets: dict[Any, Any] | None = None,
        gives_gradients: bool = True,
        compiled: bool = False,
        witness: EntryWitness | None = None,
    ) -> list[torch.Tensor]:
        """Run the taped entries, and return the losses. Call this within the sandbox.

        `targets` keeps the results that the program has detached, so that later runs reuse the same values.
        """
        self._load_inputs({})
        for entry in self._taped.entries:
            if witness is not None and entry.is_module:
                self.sightings.append(witness.begin(entry.function))
            self._execute(entry, draws_anew, gives_gradients, compiled)
            if witness is not None and entry.is_module:
                witness.end(self._values[entry][: len(self._values[entry]) - len(entry.attributes)])
            if targets is not None and entry.is_target:
                held_results = targets.setdefault(entry, [result.clone() for result in self._values[entry]])
                self._values[entry] = [result.clone() for result in held_results]
        return [self._value(loss) for loss, _ in self._taped.losses]

    def seeded_losses(self) -> list[tuple[Any, Any]]:
        """Return each loss with the gradient that its backward pass starts from."""
        losses = [(self._value(loss), seed) for loss, seed in self._taped.losses]
        return [(loss, torch.ones_like(loss) if seed is None else self._value(seed)) for loss, seed in losses]

    def _load_inputs(self, values: Mapping[TapeInput, Any]) -> None:
        """Set the tape's input tensors for a run: from `values`, or else to copies of the taped ones."""
        for tape_input in self._taped.tape_inputs():
            value = values[tape_input] if tape_input in values else tape_input.value.clone()
            self._values[tape_input] = value.requires_grad_(tape_input.needs_gradient)

    def _select_rows(self, value: Any, rows: Sequence[int] | None) -> Any:
        """Return a copy of a batch tensor, made of the samples in `rows` if those are given and fit.

        Labels may have been flattened, so that each sample has several rows.
        """
        axis, count = self._taped.axis if value.ndim > 1 else 0, self._taped.rows
        if rows is None or not value.ndim or value.layout != torch.strided or value.shape[axis] % count:
            return value.clone()
        index = torch.tensor(rows, device=value.device)
        if self._taped.axis > axis:
            return value.unflatten(0, (-1, count)).index_select(1, index).flatten()
        return value.unflatten(axis, (count, -1)).index_select(axis, index).flatten(axis, axis + 1)

    def _name_tensors(self, trace: Trace) -> None:
        """Give the trace words for the buffers, parameters and inputs, in case one already holds NaN or Inf."""
        for module in self.modules:
            owner = self._names.get(id(module))
            for name, buffer in dict(_compat.buffers_of(module).items()).items():
                trace.name_tensor(
                    memory_of(buffer), f"the buffer {name} of {owner.name if owner else type(module).__name__}"
                )
        for fqn, parameter in self.parameters:
            trace.name_tensor(memory_of(parameter), f"the parameter {fqn.name}")
        inputs = first.inputs if (first := self._taped.first_call()) else ()
        for tape_input in self._taped.tape_inputs():
            words = "the model's input" if tape_input in inputs else "the targets"
            trace.name_tensor(
                memory_of(self._values[tape_input]),
                "a tensor from before the model" if tape_input.has_history else words,
            )

    def site(self, operation: str) -> Site:
        """Return the site of the operation that is running: its module and source lines."""
        until, entry = PassRun._execute.__code__, self._entry
        if entry is None:
            until = PassRun.backward.__code__
        return Site(
            operation, FORWARD, running_module(self._names, until), calling_lines(until, entry.lines if entry else ())
        )

    def lines(self) -> Lines:
        """Return the program's source lines for the operation that is running."""
        return calling_lines(PassRun._execute.__code__, self._entry.lines if self._entry else ())

    def _value(self, stand_in: Any) -> Any:
        """Return the tensor that a tape's input or result has in this run."""
        return (
            self._values[stand_in.entry][stand_in.index] if isinstance(stand_in, TapeResult) else self._values[stand_in]
        )

    def _execute(
        self, entry: Entry, draws_anew: bool = False, gives_gradients: bool = True, compiled: bool = False
    ) -> None:
        """Run one entry with its taped grad mode, autocast and random state, and keep its results."""
        self._entry, (args, kwargs) = entry, map_leaves(entry.arguments, (TapeInput, TapeResult), self._value)
        if entry.device is not None:
            args, kwargs = map_leaves((args, kwargs), torch.Tensor, lambda tensor: tensor.to(entry.device))
        with ExitStack() as setting:
            setting.enter_context(torch.set_grad_enabled(entry.gives_gradients and gives_gradients))
            self._enter_autocast(setting, dict(entry.autocast))
            if entry.random is not None and not draws_anew:
                with _compat.without_dispatch_modes():
                    entry.random.set()
            function = entry.compiled if compiled and entry.compiled is not None else entry.function
            if hasattr(result := function(*args, **kwargs), "is_completed"):  # the handle of a collective
                result.wait()
            self._values[entry] = results_of(result, () if entry.is_module else args)
            self._values[entry] += [getattr(module, name) for module, name in entry.attributes]

    def _enter_autocast(self, setting: ExitStack, types: dict[str, torch.dtype]) -> None:
        """Enable autocast for the device types in `types`, and disable it for the others, until `setting` closes."""
        for device in (
            device_type
            for device_type in device_types_of(self._devices)
            if device_type in types or _compat.autocast_type(device_type)
        ):
            setting.enter_context(torch.autocast(device, types.get(device), device in types, cache_enabled=False))

    def backward(self, scale: float, rows: Sequence[int] | None, leaves: Sequence[Any] = ()) -> Sequence[Any]:
        """Run the backward pass, and return the parameters' gradients without changing their `.grad`.

        The pass also goes as far as the further `leaves`.
        """
        self._entry, parameters, seeded_outputs = (
            None,
            [parameter for _, parameter in self.parameters],
            self.seeded_losses(),
        )
        for entry in self._taped.entries:
            seeded_outputs += [
                (self._values[entry][i], self._select_rows(seed, rows)) for i, seed in (entry.seeds or {}).items()
            ]
        seeded_outputs = [(output, seed) for output, seed in seeded_outputs if output.requires_grad]
        results, seeds = (
            [output for output, _ in seeded_outputs],
            [seed if scale == 1 else seed / scale for _, seed in seeded_outputs],
        )
        if not results or not parameters:
            return [None] * len(parameters)
        with ExitStack() as setting:
            self._enter_autocast(setting, {})
            if not self._shards and not _has_reentrant_checkpoint(results):
                inputs = [
                    self._values[tape_input] for tape_input in self._taped.tape_inputs() if tape_input.needs_gradient
                ]
                return torch.autograd.grad(results, [*parameters, *inputs, *leaves], seeds, allow_unused=True)[
                    : len(parameters)
                ]
            others = [
                parameter
                for module in self.modules
                for parameter in module.parameters(recurse=False)
                if parameter.requires_grad
            ]
            everything = list({id(parameter): parameter for parameter in parameters + others}.values())
            setting.enter_context(gradients_aside(everything))
            setting.enter_context(_compat.without_accumulation_hooks(everything))
            torch.autograd.backward(results, seeds)
            return [parameter.grad for parameter in parameters]

    def _outcome(self, losses: list[Any], gradients: Sequence[Any], scale: float, trace: Trace | None) -> Outcome:
        """Return the replay's unscaled loss, gradient norm and any origin of NaN or Inf.

        A side pass gets an empty outcome.
        """
        if PAUSE.spares_modules:
            return Outcome(None, 0.0, None, None)
        present = [
            (fqn, gradient)
            for (fqn, _), gradient in zip(self.parameters, gradients, strict=True)
            if gradient is not None
        ]
        origin = None
        if trace is not None:
            results = [self._values[entry][index] for entry in self._taped.entries for index in entry.seeds or ()]
            origin = trace.origin_of(summaries_of(results)) or trace.origin_of(summaries_of(losses)) or trace.sent
            origin = origin or trace.origin_of(summaries_of(gradient for _, gradient in present))
        is_whole = len(losses) == 1 and losses[0].numel() == 1 and self._taped.losses[0][1] is None
        loss = float(local_part(losses[0]).detach()) if is_whole and self._taped.loss is not None else None
        return outcome(loss, [(fqn, _norm(gradient)) for fqn, gradient in present], origin, scale)


def _norm(gradient: Any) -> float:
    """Return the L2 norm of this rank's shard of a gradient, scaled by its peak so that it cannot overflow."""
    values = local_part(gradient).detach()
    values = values.coalesce().values() if values.is_sparse else values
    peak = next((summary.peak for summary in summaries_of([values])), 0.0)
    return (
        abs(peak) * float((values / peak).to(torch.promote_types(values.dtype, torch.float32)).norm())
        if 0 < peak < math.inf
        else abs(peak)
    )


def _has_reentrant_checkpoint(results: Sequence[torch.Tensor]) -> bool:
    """Return whether the graph behind `results` has a reentrant checkpoint, through which `autograd.grad` fails."""
    nodes = [result.grad_fn for result in results if result.grad_fn is not None]
    visited = set(nodes)
    for node in nodes:
        if "CheckpointFunction" in node.name():
            return True
        new = {next_node for next_node, _ in node.next_functions if next_node is not None} - visited
        visited |= new
        nodes += new
    return False
