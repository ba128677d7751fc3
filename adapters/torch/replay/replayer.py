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
from trainprobe.adapters.torch.replay.tape import TapedPass, TapeInput, TapeResult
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
from trainprobe.replay.trees import map_leaves


class TorchReplayer(Replayer):
    """Tapes a PyTorch program's passes since its last step, and replays them.

    Each thread's passes are kept apart, since threads may train models of their own.
    """

    files = FILES

    def __init__(self, context: MonitorContext, side_pass: bool) -> None:
        self._context, self._side_pass = context, side_pass
        self._model = FollowedModel(context.sources)
        self._witness, self._draws = ModuleWitness(), DrawWitness()
        self._watch = TapeWatch(self, self._witness)
        self._of_thread = threading.local()
        self._latest = ThreadPasses(context, self._model)  # of the last thread to begin a backward pass
        self._all_threads = weakref.WeakSet[ThreadPasses]()
        self._ranks = Ranks()

    def install(self, undo: ExitStack) -> None:
        """Start taping the program's passes, until `undo` closes."""
        self._watch.install(undo)
        undo.callback(self._clear_tapes)
        undo.callback(setattr, self._context.passes, "follows_side_pass", False)

    def witness(self, undo: ExitStack) -> None:
        """Sketch module outputs and gradients and record sampled tokens, for an audit, until `undo` closes."""
        self._refresh()
        self._witness.install(undo, self._model.parameters)
        self._draws.install(undo)

    def _clear_tapes(self) -> None:
        """Drop the tapes and passes of all threads."""
        for thread_passes in list(self._all_threads):
            thread_passes.tape.clear()
        self._of_thread, self._latest = threading.local(), ThreadPasses(self._context, self._model)

    # Called by the `TapeWatch`.

    def thread_passes(self) -> ThreadPasses:
        """Return the calling thread's passes, creating them at first use."""
        if (thread_passes := getattr(self._of_thread, "passes", None)) is None:
            thread_passes = self._of_thread.passes = ThreadPasses(self._context, self._model)
            self._all_threads.add(thread_passes)
        return thread_passes

    def holds(self, module: Any) -> bool:
        """Return whether the module has a parameter of a recorded model."""
        self._refresh()
        return any(id(parameter) in self._model.ids for parameter in module.parameters())

    def call_begins(self, is_compiled: bool) -> None:
        """Take note that the model is about to be called with gradients. At a step's first call, copy its buffers."""
        self._context.passes.follows_side_pass |= is_compiled and self._side_pass
        if not (thread_passes := self.thread_passes()).is_kept and not capturing():
            self._refresh()
            thread_passes.keep_model_state()

    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any:
        """Run the program's backward pass `call`, and keep the pass that it ends."""
        self._latest = thread_passes = self.thread_passes()
        result = thread_passes.backward(call, losses, seeds)
        if self._witness.is_on:
            thread_passes.note_sightings(self._witness.take_gradients())
        return result

    def _refresh(self) -> None:
        """Update the cached view of the model, and tell the watch if its parameters have changed."""
        if self._model.refresh():
            self._watch.model_changed()

    # Called by the session.

    @property
    def _stepping_passes(self) -> ThreadPasses:
        """The passes behind this thread's step: its own, or else those of the last thread to run a backward pass.

        A thread that makes no passes steps for another: a device's backward pass runs in a thread of its own.
        """
        thread_passes = getattr(self._of_thread, "passes", None)
        return thread_passes if thread_passes is not None and thread_passes.has_run_backward else self._latest

    def _require_all_shards(self) -> None:
        """Raise ReplayError if the weights are sharded and the other ranks do not replay with this one."""
        if self._model.shards and not self._ranks.in_lockstep and torch.distributed.get_world_size() > 1:
            raise ReplayError("its weights are sharded, and the other ranks do not take part")

    def passes(self) -> Sequence[Pass]:
        """Stop taping operations, and return the passes whose gradients this thread's coming updates will use."""
        self._watch.pause()
        return self._stepping_passes.passes()

    def step_ended(self) -> None:
        """Stop taping operations, and drop the passes that no optimizer still needs."""
        self._watch.pause()
        self._stepping_passes.step_ended()

    def run(
        self,
        step_pass: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        """Replay a taped pass eagerly and return its outcome, noting on the pass any reason why it may be inexact."""
        taped, thread_passes, model = cast(TapedPass, step_pass), self._stepping_passes, self._model
        with CollectiveGate(self._ranks, self._ranks.in_lockstep) as gate:
            self._require_all_shards()
            if thread_passes is not self.thread_passes():
                taped.doubt = "the step's passes ran in other threads"
            if thread_passes.weights_have_changed():
                taped.doubt = "the weights have changed since the pass"
            if any(entry.is_module and entry.function.training != entry.training for entry in taped.entries):
                taped.doubt = "the model has gone into or out of eval mode since the pass"
            run = PassRun(
                taped, sources, model.devices, gate if self._ranks.in_lockstep or model.shards else None, model.shards
            )
            return run(self._state_before(sources), scale, trace, rows)

    def _state_before(self, sources: Sequence[Source]) -> ModelState:
        """Return the modules' state from before the step, for a replay of the passes of `sources`.

        Leave out the models that only other optimizers train, and that these passes have not called.
        """
        passes = [cast(TapedPass, step_pass) for step_pass in self.passes_of(sources)]
        thread, threads_of = threading.get_ident(), self._context.loop.threads_of
        labels = {source.label for source in sources}
        labels |= {label for step_pass in passes for label in step_pass.reached if thread in threads_of(label)}
        called = {entry.function for step_pass in passes for entry in step_pass.entries if entry.is_module}
        return self._stepping_passes.before.without(self._model.modules_of_others(labels, called))

    def gradients_were_changed(self) -> bool:
        return self._stepping_passes.gradients_were_changed()

    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        """Undo what the optimizer's passes did to the model's buffers and, if asked, to the random state."""
        thread_passes = self._stepping_passes
        if thread_passes.knows_state_before:
            self._state_before([source]).put_back()
        if rewinds_random_state and len(self.passes_of([source])) == len(thread_passes.passes()):
            thread_passes.rewind_random_state()

    def batch(self, step_pass: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Return the args and kwargs of the pass's first module call, and the other batch tensors that it took."""
        first = (taped := cast(TapedPass, step_pass)).first_call()
        assert first is not None
        args, kwargs = map_leaves(
            first.arguments,
            (TapeInput, TapeResult),
            lambda stand_in: stand_in.value if isinstance(stand_in, TapeInput) else None,
        )
        others = [
            tape_input.value
            for tape_input in taped.tape_inputs()
            if tape_input not in first.inputs and not tape_input.has_history
        ]
        return args, kwargs, [value for value in others if value.ndim and (value.numel() > 1 or taped.rows == 1)]

    def state(self, source: Source) -> dict[str, Any]:
        """Return the weights, optimizer state and random state as they were before the step's passes."""
        self._require_all_shards()
        thread_passes = self._stepping_passes
        return state_of(
            cast(CatalogView, source.model),
            source.optimizer.instance,
            thread_passes.before if thread_passes.knows_state_before else ModelState(()),
            thread_passes.first_random_state(),
        )

    def subject(self, source: Source) -> Subject:
        """Return the optimizer's model and passes, for an audit. Raise ReplayError if they cannot be replayed."""
        self._require_all_shards()
        if self._stepping_passes is not self.thread_passes():
            raise ReplayError("the step's passes ran in other threads")
        passes, model = cast(list[TapedPass], self.passes_of([source])), self._model
        before = self._state_before([source])
        return TorchSubject(
            passes, source, self._context.sources(), before, model.devices, model.shards, self._draws.draws
        )

    def update_check(self, source: Source) -> UpdateCheck:
        """Return a check of the optimizer's coming update against its formula."""
        return UpdateCheck(OPS, updates_of(source))

    def device(self, source: Source) -> str:
        """Return words for the model's device, with its product name if it has one."""
        device = local_part(source.model.parameters().parameters[0]).device
        name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        return str(device) if name is None else f"{device} ({name(device)})"

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        """Connect to the other ranks if the settings or the model need them, and return the group."""
        self._refresh()
        modules = cast(CatalogView, source.model).catalog.all_modules()
        wrappers = (module for module in modules if isinstance(module, torch.nn.parallel.DistributedDataParallel))
        synchronises = any(isinstance(module, torch.nn.SyncBatchNorm) for module in modules)
        if terms.action or terms.audit is not None or self._model.shards or synchronises:
            self._ranks = ranks_of(
                next(wrappers, None) or self._watch.data_parallel(), self._model.sharded, synchronises, terms, warn
            )
        return self._ranks
