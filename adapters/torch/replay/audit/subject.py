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
from trainprobe.adapters.torch.replay.tape import Given, TapedPass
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
    placements = enumerate(getattr(weight, "placements", ()))
    parts = math.prod(weight.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())
    return torch.distributed.get_world_size() // parts


def _facts(taped: TapedPass) -> PassFacts:
    draw, modules = now(taped.draw), [entry for entry in taped.entries if entry.is_module]
    is_shown = isinstance(draw, Draw) and draw.samples is not None and len(draw.samples) == taped.rows
    return PassFacts(
        sightings=taped.sightings,
        program=({(entry.function, entry.lines) for entry in modules}, [loss.entry.lines for loss, _ in taped.losses]),
        is_compiled=any(entry.compiled is not None for entry in modules),
        has_one_loss=bool(taped.losses) and not any(entry.seeds for entry in taped.entries),
        batch_axis=taped.axis if is_shown else None,
    )


def _observed(observer: Observer, module: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _compat.is_traced_or_transformed():
        return call(*args, **kwargs)
    return observer.around(module, call, (args, kwargs), _compat.in_backward())


class _CustomFunctions:
    def __init__(self) -> None:
        self._met: set[Any] = set()

    def __call__(self, value: Any) -> list[str]:
        nodes = [
            node for tensor in OPS.floats_in(value) if (node := tensor.grad_fn) is not None and node not in self._met
        ]
        self._met.update(nodes)
        for node in nodes:
            new = {before for before, _ in node.next_functions if before is not None} - self._met
            self._met |= new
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
        self.modules, self.names, self.passes = self._first.modules, module_names(sources), [*map(_facts, passes)]
        held = {id(weight) for group in source.optimizer.groups() for weight in group}
        self._parameters = [pair for pair in self._first.parameters if id(pair[1]) in held and _is_plain(pair[1])]
        self.weights = [
            Weight(name, weight, weight.grad, _replicas(weight) if is_sharded else 1, _compat.has_foreign_hooks(weight))
            for name, weight in self._parameters
        ]
        self.device = str(local_part(self._first.parameters[0][1]).device)
        self._harmless: set[tuple[int, Mode]] = set()  # the passes and modes that have shown nothing to undo
        self._targets = defaultdict[bool, dict[Any, Any]](dict)

    def run(self, run: Run, gate: CollectiveGate | None) -> Result:
        if gate is None and self.is_sharded:  # it is the only rank
            gate = CollectiveGate(Ranks(), False)
        replay, kind = self._make_run(self._taped[run.index]), (run.index, run.mode)
        replay.parameters, is_harmless = self._parameters, kind in self._harmless
        if run.compiled and (
            obstacle := _compat.no_compiled_replay() or "its passes have side effects" * (not is_harmless)
        ):
            raise NotChecked(f"the compiled code cannot run again: {obstacle}")
        with replay.sandbox(self._before, run.compiled) as undo:
            self._set_mode(replay.modules, run.mode)
            guard = ReplayMode(None if self.is_sharded else undo, gate)
            with contextlib.nullcontext() if is_harmless else guard:
                result = self._run(replay, run, undo)
        self.has_collectives |= guard.has_met_a_collective
        if not guard.was_needed and not self.is_sharded and run.backward | (run.mode != Mode.AS_TRAINED):
            self._harmless.add(kind)
        return result

    def _run(self, replay: PassRun, run: Run, undo: ExitStack) -> Result:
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
                self._observe(observer, replay.lines, anchors, undo, modes)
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
                [output for own in replay.sightings for output in own.outputs], witness.take_gradients()
            )
            if self.is_sharded:  # the hooks of sharded weights are never called
                sketches = {
                    id(own.tensor): [OPS.sketch(grad)]
                    for own, grad in zip(self.weights, gradients, strict=False)
                    if OPS.type_name(grad)
                }
                sightings.gradients = {**sightings.gradients, **sketches}  # type: ignore[dict-item]
        loss = sum(OPS.dot(end, seed) for end, seed in replay.seeded_losses())
        roundoff = max((ROUNDOFF.get(OPS.type_name(end), 0.0) for end in losses), default=0.0)
        return Result(loss, roundoff, gradients, sightings)

    def _observe(
        self,
        observer: Observer,
        lines: Callable[[], Lines],
        anchors: list[torch.Tensor],
        undo: ExitStack,
        modes: ExitStack,
    ) -> None:
        def tracked(tensor: Any) -> Any:
            if not anchors:
                anchors.append(torch.zeros((), requires_grad=True, device="cpu"))
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            return (tensor + anchors[0]).to(tensor.dtype) if is_plain else tensor.clone()

        observer.ops, observer.tracked, observer.custom_functions = OPS, tracked, _CustomFunctions()
        undo.callback(watch(Watcher(lambda module: module, partial(_observed, observer))))
        if observer.follows_operations:
            modes.enter_context(ShownOperations(observer, lines, self.is_sharded))

    def _set_mode(self, modules: list[Any], mode: Mode) -> None:
        """The sandbox puts the flags back. `eval()` is not called, since a module may do more there, as LoRA merges."""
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
        taped = self._taped[0]
        with self._first.sandbox(self._before):
            prepared = [tensor for entry in taped.entries if entry.is_prepared for tensor in self._first.results(entry)]
        givens = [given.value for given in taped.givens() if isinstance(given, Given)]
        return [OPS.array(tensor) for tensor in (*givens, *prepared) if OPS.type_name(tensor)]

    def labels(self) -> list[Array]:
        return self._labels

    def weights_within(self, module: Any) -> set[int]:
        return set(map(id, module.parameters()))

    def kept_tensors(self, module: Any) -> list[Any]:
        inner = () if module is None else module.modules()
        values = (value for own in inner for value in (*vars(own).values(), *own.buffers(recurse=False)))
        nested = (value.values() if type(value) is dict else [value] for value in values)
        tensors = OPS.floats_in([*flattened([*values] for values in nested)])
        return [tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter)]

    def modules_with_changed_state(self) -> set[int]:
        own = set(map(id, self.modules))  # a wrapper such as DDP's keeps state of its own
        changed = (module for module in self._before.changed_modules(len(self._taped) > 1) if id(module) in own)
        return {id(inner) for module in changed for inner in module.modules()}

    def spoilt_on_device(self) -> tuple[QualifiedName | None, str, float] | int:
        replay = self._make_run(self._taped[0])
        with replay.sandbox(self._before) as undo, ReplayMode(undo, None), RepeatedOnHost(replay.site) as mode:
            replay.forward()
            replay.backward(1.0, None)
        return next(((site.module, site.operation, error) for site, error in mode.spoilt), mode.agreed)

    def miscompiled_module(self, tolerance: float) -> tuple[QualifiedName | None, float] | None:
        index, taped = next(pair for pair in enumerate(self._taped) if self.passes[pair[0]].is_compiled)
        wrappers = [own for entry in taped.entries if entry.compiled is not None for own in entry.compiled.modules()]
        if (compile_ := next(filter(None, map(_compat.compiler_of, wrappers)), None)) is None:
            return None
        self.run(Run(index, Mode.STEADY, calls := FirstCalls()), None)
        replay = self._make_run(taped)
        with replay.sandbox(self._before, compiled=None):
            self._set_mode(replay.modules, Mode.STEADY)
            found = innermost_miscompiled(calls, compile_, tolerance)
        return None if found is None else (self.names.get(id(found[0])), found[1])

    def unregistered_layers(self) -> list[str]:
        known = set(map(id, self.modules)) | {
            id(own) for source in self._sources for own in source.model.parameters().parameters
        }
        found = []
        for prefix, module in named_modules(cast(CatalogView, self._source.model)).items():
            for name, value in vars(module).items():
                members = (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
                )
                layers = (
                    member for member in members if isinstance(member, torch.nn.Module) and id(member) not in known
                )
                if any(own.grad is not None and id(own) not in known for layer in layers for own in layer.parameters()):
                    found.append(prefix + name)
        return found

    def remember_start(self, may_leave_traces: bool) -> object:
        if self.is_sharded or self.has_collectives:
            raise NotChecked("its passes have collectives: try the script on one device")
        return StateDictTrial(self._source, self._first).remember_start(may_leave_traces)

    def lost_by_state_dicts(self, start: object) -> list[str] | None:
        return StateDictTrial(self._source, self._first).lost(start)


def _is_plain(weight: Any) -> bool:
    """A rank's shard may be empty."""
    return OPS.type_name(weight) in ROUNDOFF or (hasattr(weight, "placements") and not local_part(weight).numel())
