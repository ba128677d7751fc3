"""The passes of a PyTorch program since its last step."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.adapters.torch.replay.audit.subject import TorchSubject
from trainprobe.adapters.torch.replay.audit.updates import updates_of
from trainprobe.adapters.torch.replay.audit.witness import DrawWitness, ModuleWitness
from trainprobe.adapters.torch.replay.files import FILES, state_of
from trainprobe.adapters.torch.replay.followed_model import FollowedModel
from trainprobe.adapters.torch.replay.model_state import ModelState
from trainprobe.adapters.torch.replay.ranks import ranks_of
from trainprobe.adapters.torch.replay.run import PassRun
from trainprobe.adapters.torch.replay.tape import Given, Made, TapedPass
from trainprobe.adapters.torch.replay.thread_passes import ThreadPasses
from trainprobe.adapters.torch.replay.watch import TapeWatch
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.source import Source
from trainprobe.replay.audit.subject import Subject
from trainprobe.replay.audit.update import UpdateCheck
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.passes import Outcome, Pass, Replayer
from trainprobe.replay.ranks import CollectiveGate, Ranks, Terms
from trainprobe.replay.trace import Trace
from trainprobe.replay.trees import mapped


class TorchReplayer(Replayer):
    """Each thread's passes are kept apart, since threads may train models of their own."""

    files = FILES

    def __init__(self, context: MonitorContext, side_pass: bool) -> None:
        self._context, self._side_pass = context, side_pass
        self._model = FollowedModel(context.sources)
        self._witness, self._draws = ModuleWitness(), DrawWitness()
        self._watch = TapeWatch(self, self._witness)
        self._of_thread = threading.local()
        self._latest = ThreadPasses(context, self._model)  # of the last thread to begin a backward pass
        self._all = weakref.WeakSet[ThreadPasses]()
        self._ranks = Ranks()

    def install(self, undo: ExitStack) -> None:
        self._watch.install(undo)
        undo.callback(self._clear_tapes)
        undo.callback(setattr, self._context.passes, "follows_side_pass", False)

    def witness(self, undo: ExitStack) -> None:
        self._refresh()
        self._witness.install(undo, self._model.parameters)
        self._draws.install(undo)

    def _clear_tapes(self) -> None:
        for own in list(self._all):
            own.tape.clear()
        self._of_thread, self._latest = threading.local(), ThreadPasses(self._context, self._model)

    # What the watch tells.

    def thread_passes(self) -> ThreadPasses:
        if (own := getattr(self._of_thread, "passes", None)) is None:
            own = self._of_thread.passes = ThreadPasses(self._context, self._model)
            self._all.add(own)
        return own

    def holds(self, module: Any) -> bool:
        self._refresh()
        return any(id(parameter) in self._model.ids for parameter in module.parameters())

    def call_begins(self, is_compiled: bool) -> None:
        self._context.passes.follows_side_pass |= is_compiled and self._side_pass
        if not (own := self.thread_passes()).is_kept and not capturing():
            self._refresh()
            own.keep_model_state()

    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any:
        self._latest = own = self.thread_passes()
        result = own.backward(call, losses, seeds)
        if self._witness.is_on:
            own.note_sightings(self._witness.take_gradients())
        return result

    def _refresh(self) -> None:
        if self._model.refresh():
            self._watch.model_changed()

    # What the session asks.

    @property
    def _own(self) -> ThreadPasses:
        """A thread that makes no passes steps for another: a device's backward pass runs in a thread of its own."""
        own = getattr(self._of_thread, "passes", None)
        return own if own is not None and own.has_run_backward else self._latest

    def _require_company(self) -> None:
        if self._model.shards and not self._ranks.in_lockstep and torch.distributed.get_world_size() > 1:
            raise ReplayError("its weights are sharded, and the other ranks do not take part")

    def passes(self) -> Sequence[Pass]:
        self._watch.pause()
        return self._own.passes()

    def step_ended(self) -> None:
        self._watch.pause()
        self._own.step_ended()

    def run(
        self,
        one: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        taped, own, model = cast(TapedPass, one), self._own, self._model
        with CollectiveGate(self._ranks, self._ranks.in_lockstep) as gate:
            self._require_company()
            if own is not self.thread_passes():
                taped.doubt = "the step's passes ran in other threads"
            if own.weights_have_changed():
                taped.doubt = "the weights have changed since the pass"
            if any(entry.is_module and entry.function.training != entry.training for entry in taped.entries):
                taped.doubt = "the model has gone into or out of eval mode since the pass"
            run = PassRun(
                taped, sources, model.devices, gate if self._ranks.in_lockstep or model.shards else None, model.shards
            )
            return run(self._state_before(sources), scale, trace, rows)

    def _state_before(self, sources: Sequence[Source]) -> ModelState:
        """Leave out the models that only other optimizers train, and that the passes of these have not called."""
        passes = [cast(TapedPass, kept) for kept in self.passes_of(sources)]
        thread, threads_of = threading.get_ident(), self._context.loop.threads_of
        labels = {source.label for source in sources}
        labels |= {label for kept in passes for label in kept.reached if thread in threads_of(label)}
        called = {entry.function for kept in passes for entry in kept.entries if entry.is_module}
        return self._own.before.without(self._model.modules_of_others(labels, called))

    def gradients_were_changed(self) -> bool:
        return self._own.gradients_were_changed()

    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        own = self._own
        if own.knows_state_before:
            self._state_before([source]).put_back()
        if rewinds_random_state and len(self.passes_of([source])) == len(own.passes()):
            own.rewind_random_state()

    def batch(self, one: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        first = (taped := cast(TapedPass, one)).first_call()
        assert first is not None
        args, kwargs = mapped(first.arguments, (Given, Made), lambda x: x.value if isinstance(x, Given) else None)
        others = [given.value for given in taped.givens() if given not in first.inputs and not given.has_history]
        return args, kwargs, [value for value in others if value.ndim and (value.numel() > 1 or taped.rows == 1)]

    def state(self, source: Source) -> dict[str, Any]:
        self._require_company()
        own = self._own
        return state_of(
            cast(CatalogView, source.model),
            source.optimizer.instance,
            own.before if own.knows_state_before else ModelState(()),
            own.first_random_state(),
        )

    def subject(self, source: Source) -> Subject:
        self._require_company()
        if self._own is not self.thread_passes():
            raise ReplayError("the step's passes ran in other threads")
        passes, model = cast(list[TapedPass], self.passes_of([source])), self._model
        before = self._state_before([source])
        return TorchSubject(
            passes, source, self._context.sources(), before, model.devices, model.shards, self._draws.draws
        )

    def update_check(self, source: Source) -> UpdateCheck:
        return UpdateCheck(OPS, updates_of(source))

    def device(self, source: Source) -> str:
        device = local_part(source.model.parameters().parameters[0]).device
        name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        return str(device) if name is None else f"{device} ({name(device)})"

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        self._refresh()
        modules = cast(CatalogView, source.model).catalog.all_modules()
        wrappers = (one for one in modules if isinstance(one, torch.nn.parallel.DistributedDataParallel))
        synchronises = any(isinstance(one, torch.nn.SyncBatchNorm) for one in modules)
        if terms.action or terms.audit is not None or self._model.shards or synchronises:
            self._ranks = ranks_of(
                next(wrappers, None) or self._watch.data_parallel(), self._model.sharded, synchronises, terms, warn
            )
        return self._ranks
