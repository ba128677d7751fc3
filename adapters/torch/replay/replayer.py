"""The passes of a PyTorch program since its last step."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.files import FILES, state_of
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState, has_generator
from trainprobe.adapters.torch.replay.ranks import ranks_of
from trainprobe.adapters.torch.replay.run import PassRun
from trainprobe.adapters.torch.replay.subject import TorchSubject
from trainprobe.adapters.torch.replay.tape import UNSEEN, Given, Made, Tape, TapedPass, history
from trainprobe.adapters.torch.replay.watch import TapeWatch
from trainprobe.core.data.draws import Draw
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.parameters import same_objects
from trainprobe.core.replay.passes import MOST_KEPT_BYTES, MOST_PASSES, Outcome, Pass, Ranks, Replayer
from trainprobe.core.replay.state import ReplayError
from trainprobe.core.replay.subject import Subject
from trainprobe.core.replay.trace import Trace
from trainprobe.core.replay.trees import mapped
from trainprobe.core.source import Source


class TorchReplayer(Replayer):
    files = FILES

    def __init__(self, context: MonitorContext, side_pass: bool) -> None:
        self._context, self._side_pass = context, side_pass
        self._tape = Tape(lambda tensor: isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._ids)
        self._watch = TapeWatch(self._tape, self)
        self._lists: list[Any] = []
        self._ids: set[int] = set()
        self._parameters: list[Any] = []
        self._sharded: Any = None  # one of the model's DTensors
        self._ranks, self._is_sequence_first = Ranks(), False
        self._before = ModelState(())
        self._passes: list[TapedPass] = []
        self._steps_since = 0  # that have ended since the last pass
        self._bytes = 0
        self._is_kept = False  # whether the buffers and random state before this step's first call are
        self._random: tuple[RandomState, RandomState | None] | None = None  # then, and now unless others have drawn
        self._witness: tuple[Any, int, object] | None = None  # a parameter, and the versions of it and of its gradient
        self._was_wiped = False  # whether the pass under way has found the gradients of the earlier ones gone
        self._failure: str | None = None

    def install(self, undo: ExitStack) -> None:
        self._watch.install(undo)
        undo.callback(self._tape.clear)
        undo.callback(setattr, self._context.passes, "follows_side_pass", False)

    # What the watch tells.

    def holds(self, module: Any) -> bool:
        self._refresh()
        return any(id(parameter) in self._ids for parameter in module.parameters())

    def failed(self, error: Exception) -> None:
        self._failure = f"keeping its pass raised {describe(error)}"

    def call_begins(self, is_compiled: bool) -> None:
        self._context.passes.follows_side_pass |= is_compiled and self._side_pass
        if not self._is_kept and not capturing():
            self._refresh()
            self._is_kept = True
            self._before.keep()

    def _refresh(self) -> None:
        views = [cast(CatalogView, source.model) for source in self._context.sources()]
        lists = [view.latest or view.parameters() for view in views]
        if not same_objects(lists, self._lists):
            self._lists, self._parameters = lists, [parameter for one in lists for parameter in one.parameters]
            self._ids = set(map(id, self._parameters))
            self._sharded = next((one for one in self._parameters if hasattr(one, "placements")), None)
            self._tape.devices = _devices_of(self._parameters)
            self._before = ModelState(module for view in views for module in view.catalog.all_modules())
            self._is_sequence_first = any(vars(one).get("batch_first") is False for one in self._before.modules)
            self._watch.model_changed()
            self._is_kept = False
        elif self._parameters and str(self._parameters[0].device) not in self._tape.devices:  # it has been moved
            self._tape.devices = _devices_of(self._parameters)

    @property
    def _shards(self) -> bool:
        return self._sharded is not None

    def _require_company(self) -> None:
        if self._shards and not self._ranks.in_lockstep and torch.distributed.get_world_size() > 1:
            raise ReplayError("its weights are sharded, and the other ranks do not take part")

    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any:
        one = None
        try:
            with _compat.without_function_modes():
                one = None if _compat.is_traced_or_transformed() or capturing() else self._begin_pass(losses, seeds)
        except own_faults() as error:  # the next pass says so
            self.failed(error)
        calls, before = list(self._watch.calls), self._context.loop.passes()
        self._watch.calls.clear()
        self._tape.pass_ended()
        result = call()
        try:
            if one is not None and (one.entries or calls or self._context.loop.passes() != before):
                self._end_pass(one, calls)
        except own_faults() as error:  # the same
            self.failed(error)
        return result

    def _begin_pass(self, losses: Any, seeds: Any) -> TapedPass:
        losses = list(losses) if isinstance(losses, list | tuple) else [losses]
        seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds] * len(losses)
        one, tape = TapedPass(draw=self._context.latest.draw, may_be_dropped=self._shards), self._tape
        if len(losses) == 1 and seeds[0] is None and isinstance(losses[0], torch.Tensor) and losses[0].numel() == 1:
            one.loss = cast(Reader, self._context.sources()[0].reader).number(losses[0])
        for loss, seed in zip(losses, seeds, strict=True):
            if (made := tape.made(loss)) is not None:
                one.losses.append((made, None if seed is None else tape.made(seed) or tape.given(seed)))
        ends = [part.entry for pair in one.losses for part in pair if isinstance(part, Made)]
        one.entries = history(ends)
        if len(one.losses) < len(losses) or any(given.has_history for given in one.givens()):
            one.doubt = UNSEEN
            for entry in (entry for entry in self._watch.calls if entry not in one.entries):
                entry.seeds = {}
        self._was_wiped = self._steps_since > 0 or self._has_lost_its_gradient()
        return one

    def _has_lost_its_gradient(self) -> bool:
        """FSDP takes gradients away between the passes of one step."""
        if self._witness is None or self._shards:
            return False
        gradient = self._witness[0].grad
        # Only a program that clips or clears between the passes of one step gets as far as this wait.
        return gradient is None or (_mark(gradient) != self._witness[2] and not gradient.to_dense().any())

    def _end_pass(self, one: TapedPass, calls: list[Any]) -> None:
        if not self._was_wiped and len(self._passes) >= MOST_PASSES:
            self._was_wiped, one.doubt = True, f"the step has over {MOST_PASSES} passes"
        if self._was_wiped:
            self._passes, self._bytes, self._steps_since, self._random = [], 0, 0, None
        one.entries = history([*one.entries, *(entry for entry in calls if entry.seeds)])
        one.doubt = one.doubt or next((entry.doubt for entry in one.entries if entry.doubt), None)
        self._bytes += sum(given.value.numel() * given.value.itemsize for given in one.givens())
        one.obstacle, self._failure = self._failure, None
        if (first := one.first_call()) is None:
            one.obstacle = (
                one.obstacle or "no call of the model was seen to lead to the loss, as in a compiled function"
            )
        elif self._bytes > MOST_KEPT_BYTES:
            one.obstacle = f"the step's batches are over {MOST_KEPT_BYTES >> 30} GiB"
        else:
            _count_rows(
                one, [given.value for given in first.inputs if isinstance(given, Given)], self._is_sequence_first
            )
            self._note_random_state(next(entry.random for entry in one.entries if entry.random))
        if one.obstacle is not None:
            one.entries, one.losses = [], []
        self._passes.append(one)
        witness = next((p for p in reversed(self._parameters) if p.is_leaf and p.grad is not None), None)
        self._witness = None if witness is None else (witness, _compat.version(witness), _mark(witness.grad))

    def _note_random_state(self, at_start: RandomState) -> None:
        first, last = self._random or (at_start, at_start)
        is_ours = last is not None and (last is at_start or last.equals(at_start))
        self._random = first, RandomState.now(self._tape.devices) if is_ours else None

    # What the session asks.

    def passes(self) -> Sequence[Pass]:
        self._watch.pause()
        if self._steps_since >= len(self._context.sources()):
            self._passes = []
        return self._passes

    def step_ended(self) -> None:
        self._steps_since, self._is_kept = self._steps_since + 1, False
        self._watch.calls.clear()
        self._tape.step_ended(len(self._context.sources()))
        self.passes()

    def run(
        self,
        one: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        taped = cast(TapedPass, one)
        self._require_company()
        if self._witness is not None and _compat.version(self._witness[0]) != self._witness[1]:
            taped.doubt = "the weights have changed since the pass"
        if any(entry.is_module and entry.function.training != entry.training for entry in taped.entries):
            taped.doubt = "the model has gone into or out of eval mode since the pass"
        run = PassRun(taped, sources, self._tape.devices, self._ranks.in_lockstep or self._shards, self._shards)
        return run(self._before, scale, trace, rows)

    def gradients_were_changed(self) -> bool:
        gradient = None if self._witness is None or self._shards else self._witness[0].grad
        return self._witness is not None and gradient is not None and _mark(gradient) != self._witness[2]

    def forget(self, rewinds_random_state: bool) -> None:
        if self._is_kept:
            self._before.put_back()
        first, last = self._random or (None, None)
        if rewinds_random_state and first and last and last.equals(RandomState.now(self._tape.devices)):
            first.set(host_too=False)

    def batch(self, one: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        first = (taped := cast(TapedPass, one)).first_call()
        assert first is not None
        args, kwargs = mapped(first.arguments, (Given, Made), lambda x: x.value if isinstance(x, Given) else None)
        others = [given.value for given in taped.givens() if given not in first.inputs and not given.has_history]
        return args, kwargs, [value for value in others if value.ndim and (value.numel() > 1 or taped.rows == 1)]

    def state(self, source: Source) -> dict[str, Any]:
        self._require_company()
        random = self._random[0] if self._random else RandomState.now(self._tape.devices)
        return state_of(
            cast(CatalogView, source.model),
            source.optimizer.instance,
            self._before if self._is_kept else ModelState(()),
            random,
        )

    def subject(self, source: Source) -> Subject:
        if self._shards:
            raise ReplayError("the weights are sharded: try the script on one device")
        taped = cast(TapedPass, self.last_pass())
        return TorchSubject(
            taped,
            PassRun(taped, [source], self._tape.devices, False, False),
            source,
            self._context.sources(),
            self._before,
        )

    def device(self, source: Source) -> str:
        device = local_part(source.model.parameters().parameters[0]).device
        name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        return str(device) if name is None else f"{device} ({name(device)})"

    def ranks(self, source: Source, warn: Callable[[str], None], judges: bool) -> Ranks:
        self._refresh()
        modules = cast(CatalogView, source.model).catalog.all_modules()
        wrappers = (one for one in modules if isinstance(one, torch.nn.parallel.DistributedDataParallel))
        synchronises = any(isinstance(one, torch.nn.SyncBatchNorm) for one in modules)
        if judges or self._shards or synchronises:
            self._ranks = ranks_of(
                next(wrappers, None) or self._watch.data_parallel(), self._sharded, synchronises, warn
            )
        return self._ranks


def _mark(gradient: Any) -> object:
    return _compat.contents_id(gradient), _compat.version(gradient)


def _devices_of(parameters: Sequence[Any]) -> tuple[str, ...]:
    return tuple(filter(has_generator, sorted({"cpu", *(str(one.device) for one in parameters)})))


def _count_rows(one: TapedPass, inputs: list[torch.Tensor], is_sequence_first: bool) -> None:
    """A loader's count of the samples shows their axis, as do labels with one for each. Else the layers hint at it."""
    shape = max((tuple(tensor.shape) for tensor in inputs), key=math.prod, default=())
    counts = [len(one.draw.samples)] if isinstance(one.draw, Draw) and one.draw.samples is not None else []
    counts += [len(given.value) for given in one.givens() if given.value.ndim == 1]
    shown = next((shape.index(count) for count in counts if count in shape[:2]), None)
    one.is_axis_guessed = shown is None and len(shape) > 1 and is_sequence_first
    one.axis = int(one.is_axis_guessed) if shown is None else shown
    one.rows = shape[one.axis] if shape else 0
