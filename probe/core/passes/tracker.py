"""Follows a model's forward and backward passes, for all the monitors that listen to them."""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from trainprobe.core.errors import describe
from trainprobe.core.lazy import Lazy
from trainprobe.core.parameters import ParameterList, same_objects
from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.frames import Coverage, Frame, PassListener, TrackedModule
from trainprobe.core.passes.log import PassLog
from trainprobe.core.passes.rows import ModuleCall, RowTarget
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.batch import NO_CALL_STATS, CallStats, Details, Vocabulary
from trainprobe.core.source import Source


class _FrameStack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


class PassTracker:
    """Passes module calls and backward passes on to a session's listeners. It installs no hook until it has one."""

    autograd: Autograd

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.log = PassLog(vocabulary)
        self.omit = self.log.omit
        self.modules: dict[int, TrackedModule] = {}
        self.due: list[PassListener] = []  # replaced, never changed: other threads may be reading it
        self.steps = 0
        self.follows_side_pass = False  # in place of the program's own passes, which are compiled
        self.listeners: list[PassListener] = []
        self._params: list[ParameterList] = []
        self._version = 0
        self._stack = _FrameStack()
        # the calls that an activation checkpoint may run again
        self._awaiting_recomputation: dict[TrackedModule, list[tuple[int, ModuleCall]]] = {}
        self._in_pass, self._steps_at_last_pass = False, -1
        self._last_steps: dict[str, int] = {}  # by optimizer
        self._undo = ExitStack()

    def subscribe(self, listener: PassListener, make_autograd: Callable[[], Autograd]) -> Callable[[], None]:
        """Add a listener, installing the hooks if it is the first. Return a function that removes the listener."""
        if not self.listeners:
            self.autograd = make_autograd()
            self.autograd.install(self, self._undo)
        self.listeners.append(listener)
        return partial(self._unsubscribe, listener)

    def _unsubscribe(self, listener: PassListener) -> None:
        self.set_due(listener, False)
        self.listeners.remove(listener)
        if not self.listeners:
            self.modules, self._params, self._awaiting_recomputation = {}, [], {}
            self._undo.close()
            self.log.clear()

    def set_due(self, listener: PassListener, due: bool) -> None:
        """Set whether the listener is told of the coming step's module calls."""
        self.due = [other for other in self.listeners if (due if other is listener else other in self.due)]

    def refresh(self, sources: Sequence[Source]) -> int:
        """Rebuild the tracked modules if the parameters have changed. Return a number that grows when they do."""
        params = [source.model.parameters() for source in sources]
        if not same_objects(params, self._params):
            named = {
                id(named_module.module()): named_module
                for source in reversed(sources)
                for named_module in source.model.modules()
            }
            self.modules = {
                key: TrackedModule(named_module, self.log.vocabulary) for key, named_module in named.items()
            }
            self._params, self._version = params, self._version + 1
        return self._version

    def watched(self, module: Any) -> TrackedModule | None:
        """Return the module's `TrackedModule` if its calls are being followed now, and otherwise None."""
        is_followed = self.due and (PAUSE.spares_modules if PAUSE.is_on else not self.follows_side_pass)
        tracked = self.modules.get(id(module)) if is_followed else None
        return tracked if tracked is not None and tracked.module() is module else None

    @property
    def awaits_module_calls(self) -> bool:
        """Whether any due listener needs to see module calls."""
        return any(listener.sees_module_calls for listener in self.due)

    @property
    def frames(self) -> list[Frame]:
        """This thread's module calls that are under way, outermost first."""
        return self._stack.frames

    @property
    def depth(self) -> int:
        return len(self._stack.frames)

    def enter(self, module: TrackedModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        """Begin a module's call and tell the due listeners. Return its frame, or None if the call is not followed."""
        module.seen, frame = self.steps, None
        with self.log:
            frame = self._recomputation_frame(module) if self.autograd.in_backward() else self._forward_frame(module)
            if frame is not None:
                self._stack.frames.append(frame)
                for listener in self.due:
                    listener.before_call(frame, args, kwargs)
        return frame

    def leave(self, frame: Frame, result: Any) -> None:
        """End a module's call, and tell the due listeners its result."""
        self._stack.frames.pop()
        with self.log:
            if frame.undo is not None:
                frame.undo()
            for listener in self.due:
                listener.after_call(frame, result)

    def _forward_frame(self, module: TrackedModule) -> Frame | None:
        """Log a module call outside any backward pass, and return its frame. Return None if it cannot be training."""
        autograd, frames, recording = self.autograd, self._stack.frames, self.autograd.recording()
        if frames:
            forward = frames[-1].call.forward
        elif recording or autograd.may_be_recomputed():
            self.end_pass()  # a backward pass that raised has not been ended
            forward = self.log.forward(module.fqn.vpp_stage, recording and autograd.trains(module.root()))
        elif (root := module.root()) is not module.module() and getattr(root, "training", False):
            forward = self.log.forward(module.fqn.vpp_stage, False)  # such as a frozen backbone, or else validation
            forward.is_part = True
        else:
            return None
        frame = Frame(module, self.log.call(module.fqn, module.name, forward), False)
        if not recording and autograd.may_be_recomputed():
            self._awaiting_recomputation.setdefault(module, []).append((autograd.next_number(), frame.call))
        return frame

    def _recomputation_frame(self, module: TrackedModule) -> Frame | None:
        """Return the frame for a module that a checkpoint recomputes in the backward pass, or None.

        Only a reentrant checkpoint's second run has gradients of its own. They are assigned to the first run's call.
        """
        self._begin_pass()
        awaiting, running = self._awaiting_recomputation.get(module), self.autograd.running_node()
        if not awaiting or not self.autograd.recording():
            return None
        later = [entry for entry in awaiting if running is not None and entry[0] > running]
        entry = later[0] if later else max(awaiting, key=lambda entry: entry[0])
        awaiting.remove(entry)
        self.log.reach(entry[1])
        return Frame(module, entry[1], True)

    def measure(self, targets: list[RowTarget], tensor: Any, micro_step: int = -1) -> bool:
        """Log the tensor's statistics as a row for each target. Return whether the tensor could be read."""
        log, vocabulary = self.log, self.log.vocabulary
        try:
            stats = self.autograd.measure(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            for call, scope, _ in targets:
                log.omit(call.fqn.name, f"{scope} cannot be read: {describe(error).partition(': ')[2]}")
            return False
        for call, scope, item in targets:
            log.add(call, micro_step, vocabulary.scopes.code(scope), vocabulary.items.code(item) if item else -1, stats)
        return True

    def measure_gradient(self, targets: list[RowTarget], gradient: Any) -> None:
        """Log a gradient's statistics as a row for each target, under the running backward pass's micro-step."""
        self.measure(targets, gradient, max([self.reach(target[0]) for target in targets]))

    def reach(self, call: ModuleCall) -> int:
        """Note that the running backward pass has reached `call`, and return that pass's micro-step number."""
        self._begin_pass()
        return self.log.reach(call)

    def _begin_pass(self) -> None:
        """Note that a backward pass is running, and have `end_pass` called when it ends."""
        self._steps_at_last_pass = self.steps
        if not self._in_pass:
            self._in_pass = True
            self.autograd.when_pass_ends(self.autograd.hook(self.end_pass))

    def start_again(self) -> None:
        """Restart the numbering of passes, so that side passes get the same numbers as the program's own."""
        self.end_pass()
        self.log.count_anew()

    def end_pass(self) -> None:
        if self._in_pass:
            self._notify_end_of_pass()
            self._in_pass = False
            self.log.end_pass()

    def _notify_end_of_pass(self) -> None:
        with self.log:
            for listener in self.listeners:
                listener.end_pass()

    def take(
        self, source: Source | None, due: Collection[object] | None, omit: Callable[[str, str], None]
    ) -> Lazy[tuple[CallStats, Details]]:
        """End a step: report its omissions, clear the log, and return a function that gives the step's rows.

        The rows are those of the listeners in `due`, or of all listeners if `due` is None.
        """
        if not self.listeners:
            return NO_CALL_STATS, {}
        listeners = [subscriber for subscriber in self.listeners if due is None or subscriber in due]
        with self.log:
            self.end_pass()
            self._notify_end_of_pass()
            self._awaiting_recomputation.clear()
            if source is not None:
                since, self._last_steps[source.label] = self._last_steps.get(source.label, 0), self.steps + 1
                coverage = Coverage(
                    self.autograd, self.log, self.modules.values(), source, since, self._steps_at_last_pass
                )
                for listener in listeners:
                    listener.check_seen(coverage)
        self.steps += 1
        rows, omitted = self.log.rows, list(self.log.omitted) if listeners else []
        self.log.clear()
        for name, reason in omitted:
            omit(name, reason)
        scopes, tables = (
            [scope for subscriber in listeners for scope in subscriber.scopes],
            [table for subscriber in listeners for table in subscriber.tables],
        )
        return functools.cache(partial(rows.finish, scopes, tables))
