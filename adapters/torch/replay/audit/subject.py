"""A PyTorch model with the taped passes of one step, for the experiments of an audit."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, cast

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.common.replay import module_names, named_modules
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.audit.compiler import FirstCalls, innermost_miscompiled
from trainprobe.adapters.torch.replay.audit.modes import InFloat32, RepeatedOnHost, ShownOperations
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.adapters.torch.replay.audit.state_dicts import StateDictTrial
from trainprobe.adapters.torch.replay.audit.witness import ModuleWitness
from trainprobe.adapters.torch.replay.model_state import ModelState
from trainprobe.adapters.torch.replay.operations import ReplayMode
from trainprobe.adapters.torch.replay.run import PassRun
from trainprobe.adapters.torch.replay.tape import TapedPass, TapeInput
from trainprobe.core.data.draws import Draw
from trainprobe.core.lazy import now
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.source import Source
from trainprobe.replay.audit.observer import Observer
from trainprobe.replay.audit.subject import Mode, PassFacts, Result, Run, Subject, Weight
from trainprobe.replay.audit.tensors import ROUNDOFF, Array
from trainprobe.replay.audit.verdicts import NotChecked
from trainprobe.replay.audit.witness import Draws, Sightings
from trainprobe.replay.ranks import CollectiveGate, Ranks
from trainprobe.replay.trace import Lines


def _replicas(weight: Any) -> int:
    """Return how many ranks hold the same shard of a weight as this one."""
    placements = enumerate(getattr(weight, "placements", ()))
    parts = math.prod(weight.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())
    return torch.distributed.get_world_size() // parts


def _facts_of(taped: TapedPass) -> PassFacts:
    """Return what the experiments need to know of a taped pass without replaying it."""
    draw, modules = now(taped.draw), [entry for entry in taped.entries if entry.is_module]
    is_shown = isinstance(draw, Draw) and draw.samples is not None and len(draw.samples) == taped.rows
    return PassFacts(
        sightings=taped.sightings,
        program=({(entry.function, entry.lines) for entry in modules}, [loss.entry.lines for loss, _ in taped.losses]),
        is_compiled=any(entry.compiled is not None for entry in modules),
        has_one_loss=bool(taped.losses) and not any(entry.seeds for entry in taped.entries),
        batch_axis=taped.axis if is_shown else None,
    )


def _observe_call(observer: Observer, module: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a module call through the observer, unless it is being traced or transformed."""
    if _compat.is_traced_or_transformed():
        return call(*args, **kwargs)
    return observer.around(module, call, (args, kwargs), _compat.in_backward())


class _CustomFunctions:
    """Finds the custom autograd functions in a graph, visiting each node only once over all calls."""

    def __init__(self) -> None:
        self._visited: set[Any] = set()

    def __call__(self, value: Any) -> list[str]:
        """Return the names of the custom autograd functions behind the tensors in `value` that were not yet visited."""
        nodes = [
            node
            for tensor in OPS.floats_in(value)
            if (node := tensor.grad_fn) is not None and node not in self._visited
        ]
        self._visited.update(nodes)
        for node in nodes:
            new = {next_node for next_node, _ in node.next_functions if next_node is not None} - self._visited
            self._visited |= new
            nodes += new
        return [name for node in nodes if (name := _compat.custom_function_name(node))]


class TorchSubject(Subject):
    ops = OPS

    def __init__(
        self,
        passes: Sequence[TapedPass],
        source: Source,
        sources: list[Source],
        before: ModelState,
        devices: tuple[str, ...],
        is_sharded: bool,
        draws: Sequence[Draws],
    ) -> None:
        self._taped, self._source, self._sources, self._before = passes, source, sources, before
        self._make_run = partial(PassRun, sources=[source], devices=devices, shards=is_sharded)
        self._first, self.is_sharded, self.draws = self._make_run(passes[0]), is_sharded, list(draws)
        self.modules, self.names, self.passes = self._first.modules, module_names(sources), [*map(_facts_of, passes)]
        optimized_ids = {id(weight) for group in source.optimizer.groups() for weight in group}
        self._parameters = [
            pair for pair in self._first.parameters if id(pair[1]) in optimized_ids and _is_plain(pair[1])
        ]
        self.weights = [
            Weight(name, weight, weight.grad, _replicas(weight) if is_sharded else 1, _compat.has_foreign_hooks(weight))
            for name, weight in self._parameters
        ]
        self.device = str(local_part(self._first.parameters[0][1]).device)
        # The passes and modes that have shown nothing to undo.
        self._without_side_effects: set[tuple[int, Mode]] = set()
        self._targets = defaultdict[bool, dict[Any, Any]](dict)

    def run(self, run: Run, gate: CollectiveGate | None) -> Result:
        """Replay one taped pass in a sandbox as `run` describes, and return its loss, gradients and sketches."""
        if gate is None and self.is_sharded:  # it is the only rank
            gate = CollectiveGate(Ranks(), False)
        replay, kind = self._make_run(self._taped[run.index]), (run.index, run.mode)
        replay.parameters, is_harmless = self._parameters, kind in self._without_side_effects
        if run.compiled and (
            obstacle := _compat.no_compiled_replay() or "its passes have side effects" * (not is_harmless)
        ):
            raise NotChecked(f"the compiled code cannot run again: {obstacle}")
        with replay.sandbox(self._before, run.compiled) as undo:
            self._set_mode(replay.modules, run.mode)
            replay_mode = ReplayMode(None if self.is_sharded else undo, gate)
            with contextlib.nullcontext() if is_harmless else replay_mode:
                result = self._run_in_sandbox(replay, run, undo)
        self.has_collectives |= replay_mode.has_met_a_collective
        if not replay_mode.was_needed and not self.is_sharded and run.backward | (run.mode != Mode.AS_TRAINED):
            self._without_side_effects.add(kind)
        return result

    def _run_in_sandbox(self, replay: PassRun, run: Run, undo: ExitStack) -> Result:
        """Run the forward and any backward pass under the run's witness, observer and float32 mode."""
        witness, anchors = ModuleWitness(of_replays=True), list[torch.Tensor]()
        if run.is_witnessed:
            witness.install(undo, [weight.tensor for weight in self.weights] * run.backward)
        with ExitStack() as modes:
            if run.in_float32:
                widening = modes.enter_context(InFloat32(self.is_sharded))
                undo.callback(
                    watch(Watcher(lambda module: _compat.in_backward() or None, widening.around_recomputation))
                )
            if (observer := run.observer) is not None:
                self._install_observer(observer, replay.lines, anchors, undo, modes)
            losses = replay.forward(
                draws_anew=run.draws_anew,
                targets=self._targets[run.in_float32] if run.holds_targets else None,
                gives_gradients=run.backward or not self.is_sharded,  # FSDP would wait for the backward pass
                compiled=run.compiled,
                witness=witness if run.is_witnessed else None,
            )
        if observer is not None:
            observer.loss_made(losses)
        gradients = replay.backward(run.scale, None, anchors) if run.backward else []
        sightings = None
        if run.is_witnessed:
            sightings = Sightings(
                [output for module_sightings in replay.sightings for output in module_sightings.outputs],
                witness.take_gradients(),
            )
            if self.is_sharded:  # the hooks of sharded weights are never called
                sketches = {
                    id(weight.tensor): [OPS.sketch(grad)]
                    for weight, grad in zip(self.weights, gradients, strict=False)
                    if OPS.type_name(grad)
                }
                sightings.gradients = {**sightings.gradients, **sketches}  # type: ignore[dict-item]
        loss = sum(OPS.dot(loss_tensor, seed) for loss_tensor, seed in replay.seeded_losses())
        roundoff = max((ROUNDOFF.get(OPS.type_name(loss_tensor), 0.0) for loss_tensor in losses), default=0.0)
        return Result(loss, roundoff, gradients, sightings)

    def _install_observer(
        self,
        observer: Observer,
        lines: Callable[[], Lines],
        anchors: list[torch.Tensor],
        undo: ExitStack,
        modes: ExitStack,
    ) -> None:
        """Show the replay's module calls to the observer, and its operations too if the observer follows those."""

        def tracked(tensor: Any) -> Any:
            """Return a copy of the tensor that gets a gradient, by adding a zero leaf to it."""
            if not anchors:
                anchors.append(torch.zeros((), requires_grad=True, device="cpu"))
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            return (tensor + anchors[0]).to(tensor.dtype) if is_plain else tensor.clone()

        observer.ops, observer.tracked, observer.custom_functions = OPS, tracked, _CustomFunctions()
        undo.callback(watch(Watcher(lambda module: module, partial(_observe_call, observer))))
        if observer.follows_operations:
            modes.enter_context(ShownOperations(observer, lines, self.is_sharded))

    def _set_mode(self, modules: list[Any], mode: Mode) -> None:
        """Clear the `training` flag of the modules that `mode` puts in eval mode. The sandbox restores the flags.

        `eval()` is not called, since a module may do more there, as LoRA merges its weights.
        """
        for module in modules if mode != Mode.AS_TRAINED else ():
            is_norm = isinstance(module, _compat.BatchNorm) or "running_mean" in dict(
                _compat.buffers_of(module).items()
            )
            if mode == Mode.EVALUATION or (
                is_norm or isinstance(module, _compat.Dropout) if mode == Mode.APART else not is_norm
            ):
                vars(module)["training"] = False

    @cached_property
    def _labels(self) -> list[Array]:
        """The first pass's input tensors and their reshaped or moved versions, as arrays."""
        taped = self._taped[0]
        with self._first.sandbox(self._before):
            prepared = [tensor for entry in taped.entries if entry.is_prepared for tensor in self._first.results(entry)]
        inputs = [tape_input.value for tape_input in taped.tape_inputs() if isinstance(tape_input, TapeInput)]
        return [OPS.array(tensor) for tensor in (*inputs, *prepared) if OPS.type_name(tensor)]

    def labels(self) -> list[Array]:
        """Return the tensors of the first pass's batch, from which the loss may take its targets."""
        return self._labels

    def weights_within(self, module: Any) -> set[int]:
        """Return the ids of the module's parameters, with those of its children."""
        return set(map(id, module.parameters()))

    def held_tensors(self, module: Any) -> list[Any]:
        """Return the float tensors that the module and its children hold besides their parameters."""
        submodules = () if module is None else module.modules()
        values = (
            value
            for submodule in submodules
            for value in (*vars(submodule).values(), *submodule.buffers(recurse=False))
        )
        nested = (value.values() if type(value) is dict else [value] for value in values)
        tensors = OPS.floats_in([*flattened([*values] for values in nested)])
        return [tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter)]

    def modules_with_changed_state(self) -> set[int]:
        """Return the ids of the modules whose buffers or attributes the step has changed, and of their submodules."""
        called_ids = set(map(id, self.modules))  # a wrapper such as DDP's keeps state of its own
        changed = (module for module in self._before.changed_modules(len(self._taped) > 1) if id(module) in called_ids)
        return {id(inner) for module in changed for inner in module.modules()}

    def compare_with_cpu(self) -> tuple[QualifiedName | None, str, float] | int:
        """Repeat operations on the CPU. Return the module, name and error of a wrong one, or how many agreed."""
        replay = self._make_run(self._taped[0])
        with replay.sandbox(self._before) as undo, ReplayMode(undo, None), RepeatedOnHost(replay.site) as mode:
            replay.forward()
            replay.backward(1.0, None)
        return next(((site.module, site.operation, error) for site, error in mode.mismatches), mode.agreed)

    def miscompiled_module(self, tolerance: float) -> tuple[QualifiedName | None, float] | None:
        """Compile the modules one by one, and return the name and error of the innermost that differs from eager."""
        index, taped = next(pair for pair in enumerate(self._taped) if self.passes[pair[0]].is_compiled)
        wrappers = [
            wrapper for entry in taped.entries if entry.compiled is not None for wrapper in entry.compiled.modules()
        ]
        if (compile_ := next(filter(None, map(_compat.compiler_of, wrappers)), None)) is None:
            return None
        self.run(Run(index, Mode.STEADY, calls := FirstCalls()), None)
        replay = self._make_run(taped)
        with replay.sandbox(self._before, compiled=None):
            self._set_mode(replay.modules, Mode.STEADY)
            miscompiled = innermost_miscompiled(calls, compile_, tolerance)
        return None if miscompiled is None else (self.names.get(id(miscompiled[0])), miscompiled[1])

    def unregistered_layers(self) -> list[str]:
        """Return the attribute paths of plain containers that hide a layer with gradients from model and optimizers."""
        known = set(map(id, self.modules)) | {
            id(parameter) for source in self._sources for parameter in source.model.parameters().parameters
        }
        paths = []
        for prefix, module in named_modules(cast(CatalogView, self._source.model)).items():
            for name, value in vars(module).items():
                members = (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
                )
                layers = (
                    member for member in members if isinstance(member, torch.nn.Module) and id(member) not in known
                )
                if any(
                    parameter.grad is not None and id(parameter) not in known
                    for layer in layers
                    for parameter in layer.parameters()
                ):
                    paths.append(prefix + name)
        return paths

    def remember_start(self, may_leave_traces: bool) -> object:
        """Return snapshots of the model and the optimizer, for `lost_by_state_dicts`."""
        if self.is_sharded or self.has_collectives:
            raise NotChecked("its passes have collectives: try the script on one device")
        return StateDictTrial(self._source, self._first).remember_start(may_leave_traces)

    def lost_by_state_dicts(self, start: object) -> list[str] | None:
        """Return the names of the state that a save and load loses, or None if the next step gives the same weights."""
        return StateDictTrial(self._source, self._first).lost(start)


def _is_plain(weight: Any) -> bool:
    """Return whether a weight is an ordinary float tensor, or a DTensor whose shard on this rank is empty."""
    return OPS.type_name(weight) in ROUNDOFF or (hasattr(weight, "placements") and not local_part(weight).numel())
