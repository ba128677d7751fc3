"""Running one taped pass, eagerly."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.common.origins import calling_lines
from trainprobe.adapters.common.replay import attributes_kept, module_names, running_module, trained_parameters
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState, gradients_aside, storage_kept
from trainprobe.adapters.torch.replay.operations import ReplayMode, looked_at, memory_of
from trainprobe.adapters.torch.replay.tape import Entry, Given, Made, TapedPass, history, kinds_of, results_of
from trainprobe.core.replay.passes import Outcome, outcome
from trainprobe.core.replay.ranks import CollectiveGate
from trainprobe.core.replay.state import REPLAY
from trainprobe.core.replay.trace import FORWARD, Site, Trace
from trainprobe.core.replay.trees import mapped
from trainprobe.core.source import Source


class PassRun:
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
        self.modules = list({id(one): one for module in called for one in module.modules()}.values())
        self._entry: Entry | None = None
        self._values: dict[Any, Any] = {}

    @contextlib.contextmanager
    def eagerly(self) -> Iterator[ExitStack]:
        with ExitStack() as undo:
            undo.enter_context(REPLAY.running(REPLAY.is_side_pass))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))  # the flag above is this thread's
            undo.enter_context(_compat.eagerly())
            undo.enter_context(torch.inference_mode(False))
            undo.callback(RandomState.now(self._devices).set)
            yield undo

    @contextlib.contextmanager
    def sandbox(self, before: ModelState) -> Iterator[ExitStack]:
        """`before` is the state before the step's first pass. Afterwards the modules are as they were."""
        with self.eagerly() as undo:
            undo.callback(ModelState([*self.modules, *before.modules]).keep().put_back)
            undo.enter_context(attributes_kept(self.modules))
            owned = (one for module in self.modules for one in module.parameters(recurse=False))
            undo.enter_context(storage_kept(() if self._shards else owned))
            before.put_back()
            yield undo

    def __call__(self, before: ModelState, scale: float, trace: Trace | None, rows: Sequence[int] | None) -> Outcome:
        with self.sandbox(before) as undo:
            self._give({given: self._of_rows(given.value, rows) for given in self._taped.givens()})
            if trace is not None:
                self._introduce(trace)
            undo.push(self._recover)
            with ReplayMode(None if self._shards else undo, self._gate, trace, self._site):
                for entry in self._taped.entries:
                    self._execute(entry)
                losses = [self._value(loss) for loss, _ in self._taped.losses]
                gradients = self._backward(scale, rows)
            return self._outcome(losses, gradients, scale, trace)

    def _recover(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for module in () if error is None else self.modules:
            _compat.fsdp2_recover(module)

    def results(self, last: Entry, given: Mapping[Given, Any], draws_anew: bool = False) -> list[torch.Tensor]:
        """Those of one entry, from other inputs. Only within `eagerly`, as is the next."""
        self._give(given)
        for entry in history([last]):
            self._execute(entry, draws_anew)
        return list(self._values[last])

    def gradients(self) -> Sequence[Any]:
        self._give({})
        for entry in self._taped.entries:
            self._execute(entry)
        return self._backward(1.0, None)

    def _give(self, values: Mapping[Given, Any]) -> None:
        for given in self._taped.givens():
            value = values[given] if given in values else given.value.clone()
            self._values[given] = value.requires_grad_(given.needs_gradient)

    def _of_rows(self, value: Any, rows: Sequence[int] | None) -> Any:
        """Labels may have been flattened, so that each sample has several rows."""
        axis, count = self._taped.axis if value.ndim > 1 else 0, self._taped.rows
        if rows is None or not value.ndim or value.layout != torch.strided or value.shape[axis] % count:
            return value.clone()
        index = torch.tensor(rows, device=value.device)
        if self._taped.axis > axis:
            return value.unflatten(0, (-1, count)).index_select(1, index).flatten()
        return value.unflatten(axis, (count, -1)).index_select(axis, index).flatten(axis, axis + 1)

    def _introduce(self, trace: Trace) -> None:
        for module in self.modules:
            owner = self._names.get(id(module))
            for name, buffer in dict(_compat.buffers_of(module).items()).items():
                trace.know(memory_of(buffer), f"the buffer {name} of {owner.name if owner else type(module).__name__}")
        for fqn, parameter in self.parameters:
            trace.know(memory_of(parameter), f"the parameter {fqn.name}")
        inputs = first.inputs if (first := self._taped.first_call()) else ()
        for given in self._taped.givens():
            words = "the model's input" if given in inputs else "the targets"
            trace.know(memory_of(self._values[given]), "a tensor from before the model" if given.has_history else words)

    def _site(self, operation: str) -> Site:
        until, entry = PassRun._execute.__code__, self._entry
        if entry is None:
            until = PassRun._backward.__code__
        return Site(
            operation, FORWARD, running_module(self._names, until), calling_lines(until, entry.lines if entry else ())
        )

    def _value(self, stand_in: Any) -> Any:
        return self._values[stand_in.entry][stand_in.index] if isinstance(stand_in, Made) else self._values[stand_in]

    def _execute(self, entry: Entry, draws_anew: bool = False) -> None:
        self._entry, (args, kwargs) = entry, mapped(entry.arguments, (Given, Made), self._value)
        if entry.device is not None:
            args, kwargs = mapped((args, kwargs), torch.Tensor, lambda tensor: tensor.to(entry.device))
        with ExitStack() as setting:
            setting.enter_context(torch.set_grad_enabled(entry.gives_gradients))
            self._cast(setting, dict(entry.autocast))
            if entry.random is not None and not draws_anew:
                with _compat.without_dispatch_modes():
                    entry.random.set()
            self._values[entry] = results_of(entry.function(*args, **kwargs), () if entry.is_module else args)
            self._values[entry] += [getattr(module, name) for module, name in entry.attributes]

    def _cast(self, setting: ExitStack, types: dict[str, torch.dtype]) -> None:
        for device in (one for one in kinds_of(self._devices) if one in types or _compat.autocast_type(one)):
            setting.enter_context(torch.autocast(device, types.get(device), device in types, cache_enabled=False))

    def _backward(self, scale: float, rows: Sequence[int] | None) -> Sequence[Any]:
        self._entry, parameters = None, [parameter for _, parameter in self.parameters]
        ends: list[tuple[Any, Any]] = [
            (self._value(loss), None if seed is None else self._value(seed)) for loss, seed in self._taped.losses
        ]
        for entry in self._taped.entries:
            ends += [(self._values[entry][i], self._of_rows(seed, rows)) for i, seed in (entry.seeds or {}).items()]
        ends = [(end, torch.ones_like(end) if seed is None else seed) for end, seed in ends if end.requires_grad]
        results, seeds = [end for end, _ in ends], [seed if scale == 1 else seed / scale for _, seed in ends]
        if not results or not parameters:
            return [None] * len(parameters)
        with ExitStack() as setting:
            self._cast(setting, {})
            if not self._shards and not _has_reentrant_checkpoint(results):
                given = [self._values[one] for one in self._taped.givens() if one.needs_gradient]
                return torch.autograd.grad(results, parameters + given, seeds, allow_unused=True)[: len(parameters)]
            others = [one for module in self.modules for one in module.parameters(recurse=False) if one.requires_grad]
            everything = list({id(one): one for one in parameters + others}.values())
            setting.enter_context(gradients_aside(everything))
            setting.enter_context(_compat.without_accumulation_hooks(everything))
            torch.autograd.backward(results, seeds)
            return [parameter.grad for parameter in parameters]

    def _outcome(self, losses: list[Any], gradients: Sequence[Any], scale: float, trace: Trace | None) -> Outcome:
        if REPLAY.is_side_pass:
            return Outcome(None, 0.0, None, None)
        present = [(fqn, one) for (fqn, _), one in zip(self.parameters, gradients, strict=True) if one is not None]
        origin = None
        if trace is not None:
            results = [self._values[entry][index] for entry in self._taped.entries for index in entry.seeds or ()]
            origin = trace.origin_of(looked_at(results)) or trace.origin_of(looked_at(losses)) or trace.sent
            origin = origin or trace.origin_of(looked_at(gradient for _, gradient in present))
        is_whole = len(losses) == 1 and losses[0].numel() == 1 and self._taped.losses[0][1] is None
        loss = float(local_part(losses[0]).detach()) if is_whole and self._taped.loss is not None else None
        return outcome(loss, [(fqn, _norm(gradient)) for fqn, gradient in present], origin, scale)


def _norm(gradient: Any) -> float:
    values = local_part(gradient).detach()
    values = values.coalesce().values() if values.is_sparse else values
    peak = next((one.peak for one in looked_at([values])), 0.0)
    return (
        abs(peak) * float((values / peak).to(torch.promote_types(values.dtype, torch.float32)).norm())
        if 0 < peak < math.inf
        else abs(peak)
    )


def _has_reentrant_checkpoint(results: Sequence[torch.Tensor]) -> bool:
    """`autograd.grad` does not work through one."""
    nodes = [result.grad_fn for result in results if result.grad_fn is not None]
    met = set(nodes)
    for node in nodes:
        if "CheckpointFunction" in node.name():
            return True
        new = {before for before, _ in node.next_functions if before is not None} - met
        met |= new
        nodes += new
    return False
