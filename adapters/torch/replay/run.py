"""Running one taped pass, eagerly."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from trainprobe.adapters.common.lines import calling_lines
from trainprobe.adapters.common.replay import attributes_kept, module_names, running_module, trained_parameters
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState, gradients_aside, storage_kept
from trainprobe.adapters.torch.replay.operations import ReplayMode
from trainprobe.adapters.torch.replay.tape import Entry, Given, Made, TapedPass, history, kinds_of, results_of
from trainprobe.adapters.torch.replay.tracing import TraceMode, looked_at, memory_of
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.details import FORWARD
from trainprobe.core.source import Source
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.passes import Outcome, outcome
from trainprobe.replay.ranks import CollectiveGate
from trainprobe.replay.trace import Lines, Site, Trace
from trainprobe.replay.trees import mapped


class EntryWitness(Protocol):
    def begin(self, module: Any) -> Sightings: ...
    def end(self, result: Any) -> None: ...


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
        self.sightings: list[Sightings] = []  # of each module that a witnessed pass has called

    @contextlib.contextmanager
    def sandbox(self, before: ModelState, compiled: bool | None = False) -> Iterator[ExitStack]:
        """Start from the state `before`, and leave the modules as they were.

        Compiled code runs as it was written, or as it was `compiled`. With None, new code may be compiled too.
        """
        with ExitStack() as undo:
            undo.enter_context(PAUSE(PAUSE.spares_modules))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))  # the pause is this thread's
            if compiled is not None:
                undo.enter_context(_compat.as_compiled() if compiled else _compat.eagerly())
            undo.enter_context(torch.inference_mode(False))
            undo.callback(RandomState.now(self._devices).set)
            undo.callback(ModelState([*self.modules, *before.modules]).keep().put_back)
            undo.enter_context(attributes_kept(self.modules))
            owned = (weight for module in self.modules for weight in module.parameters(recurse=False))
            undo.enter_context(storage_kept(() if self._shards else owned))
            undo.push(self._recover)
            before.put_back()
            yield undo

    def __call__(self, before: ModelState, scale: float, trace: Trace | None, rows: Sequence[int] | None) -> Outcome:
        with self.sandbox(before) as undo:
            self._give({given: self._of_rows(given.value, rows) for given in self._taped.givens()})
            if trace is not None:
                self._introduce(trace)
            tracing = contextlib.nullcontext() if trace is None else TraceMode(trace, self.site)
            with ReplayMode(None if self._shards else undo, self._gate), tracing:
                for entry in self._taped.entries:
                    self._execute(entry)
                losses = [self._value(loss) for loss, _ in self._taped.losses]
                gradients = self.backward(scale, rows)
            return self._outcome(losses, gradients, scale, trace)

    def _recover(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """FSDP keeps its root's weights gathered after a forward pass, and would use them again in the next."""
        for module in self.modules if self._shards else ():
            if error is not None:
                _compat.fsdp2_recover(module)
            if _compat.is_fsdp2(module):
                module.reshard()

    def results(self, last: Entry) -> list[torch.Tensor]:
        """Return those of one entry. Like `forward` and `backward`, it is called within the sandbox."""
        self._give({})
        for entry in history([last]):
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
        """Return the losses. `targets` keeps, for later runs, what the program has cut from the gradient."""
        self._give({})
        for entry in self._taped.entries:
            if witness is not None and entry.is_module:
                self.sightings.append(witness.begin(entry.function))
            self._execute(entry, draws_anew, gives_gradients, compiled)
            if witness is not None and entry.is_module:
                witness.end(self._values[entry][: len(self._values[entry]) - len(entry.attributes)])
            if targets is not None and entry.is_target:
                kept = targets.setdefault(entry, [result.clone() for result in self._values[entry]])
                self._values[entry] = [result.clone() for result in kept]
        return [self._value(loss) for loss, _ in self._taped.losses]

    def seeded_losses(self) -> list[tuple[Any, Any]]:
        """Return each loss with the gradient that its backward pass starts from."""
        losses = [(self._value(loss), seed) for loss, seed in self._taped.losses]
        return [(loss, torch.ones_like(loss) if seed is None else self._value(seed)) for loss, seed in losses]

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

    def site(self, operation: str) -> Site:
        until, entry = PassRun._execute.__code__, self._entry
        if entry is None:
            until = PassRun.backward.__code__
        return Site(
            operation, FORWARD, running_module(self._names, until), calling_lines(until, entry.lines if entry else ())
        )

    def lines(self) -> Lines:
        return calling_lines(PassRun._execute.__code__, self._entry.lines if self._entry else ())

    def _value(self, stand_in: Any) -> Any:
        return self._values[stand_in.entry][stand_in.index] if isinstance(stand_in, Made) else self._values[stand_in]

    def _execute(
        self, entry: Entry, draws_anew: bool = False, gives_gradients: bool = True, compiled: bool = False
    ) -> None:
        self._entry, (args, kwargs) = entry, mapped(entry.arguments, (Given, Made), self._value)
        if entry.device is not None:
            args, kwargs = mapped((args, kwargs), torch.Tensor, lambda tensor: tensor.to(entry.device))
        with ExitStack() as setting:
            setting.enter_context(torch.set_grad_enabled(entry.gives_gradients and gives_gradients))
            self._cast(setting, dict(entry.autocast))
            if entry.random is not None and not draws_anew:
                with _compat.without_dispatch_modes():
                    entry.random.set()
            function = entry.compiled if compiled and entry.compiled is not None else entry.function
            if hasattr(result := function(*args, **kwargs), "is_completed"):  # the handle of a collective
                result.wait()
            self._values[entry] = results_of(result, () if entry.is_module else args)
            self._values[entry] += [getattr(module, name) for module, name in entry.attributes]

    def _cast(self, setting: ExitStack, types: dict[str, torch.dtype]) -> None:
        for device in (one for one in kinds_of(self._devices) if one in types or _compat.autocast_type(one)):
            setting.enter_context(torch.autocast(device, types.get(device), device in types, cache_enabled=False))

    def backward(self, scale: float, rows: Sequence[int] | None, leaves: Sequence[Any] = ()) -> Sequence[Any]:
        """Return the parameters' gradients. The pass also goes as far as those further `leaves`."""
        self._entry, parameters, ends = None, [parameter for _, parameter in self.parameters], self.seeded_losses()
        for entry in self._taped.entries:
            ends += [(self._values[entry][i], self._of_rows(seed, rows)) for i, seed in (entry.seeds or {}).items()]
        ends = [(end, seed) for end, seed in ends if end.requires_grad]
        results, seeds = [end for end, _ in ends], [seed if scale == 1 else seed / scale for _, seed in ends]
        if not results or not parameters:
            return [None] * len(parameters)
        with ExitStack() as setting:
            self._cast(setting, {})
            if not self._shards and not _has_reentrant_checkpoint(results):
                given = [self._values[one] for one in self._taped.givens() if one.needs_gradient]
                return torch.autograd.grad(results, [*parameters, *given, *leaves], seeds, allow_unused=True)[
                    : len(parameters)
                ]
            others = [one for module in self.modules for one in module.parameters(recurse=False) if one.requires_grad]
            everything = list({id(one): one for one in parameters + others}.values())
            setting.enter_context(gradients_aside(everything))
            setting.enter_context(_compat.without_accumulation_hooks(everything))
            torch.autograd.backward(results, seeds)
            return [parameter.grad for parameter in parameters]

    def _outcome(self, losses: list[Any], gradients: Sequence[Any], scale: float, trace: Trace | None) -> Outcome:
        if PAUSE.spares_modules:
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
