"""Following a model's forward and backward passes, for all the monitors that listen to them."""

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
from trainprobe.core.passes.rows import Call, RowTarget
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.batch import NO_CALL_STATS, CallStats, Details, Vocabulary
from trainprobe.core.source import Source


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


class PassTracker:
    """One for each session. It installs nothing until it has a listener."""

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
        self._stack = _Stack()
        self._awaiting: dict[TrackedModule, list[tuple[int, Call]]] = {}  # calls that a checkpoint may run again
        self._in_pass, self._last_pass = False, -1
        self._last_steps: dict[str, int] = {}  # by optimizer
        self._undo = ExitStack()

    def subscribe(self, listener: PassListener, make_autograd: Callable[[], Autograd]) -> Callable[[], None]:
        """Returns what undoes that."""
        if not self.listeners:
            self.autograd = make_autograd()
            self.autograd.install(self, self._undo)
        self.listeners.append(listener)
        return partial(self._unsubscribe, listener)

    def _unsubscribe(self, listener: PassListener) -> None:
        self.set_due(listener, False)
        self.listeners.remove(listener)
        if not self.listeners:
            self.modules, self._params, self._awaiting = {}, [], {}
            self._undo.close()
            self.log.clear()

    def set_due(self, listener: PassListener, due: bool) -> None:
        self.due = [one for one in self.listeners if (due if one is listener else one in self.due)]

    def refresh(self, sources: Sequence[Source]) -> int:
        """Take in the model as it is now. Returns a number that changes when the model has."""
        params = [source.model.parameters() for source in sources]
        if not same_objects(params, self._params):
            named = {id(one.module()): one for source in reversed(sources) for one in source.model.modules()}
            self.modules = {key: TrackedModule(one, self.log.vocabulary) for key, one in named.items()}
            self._params, self._version = params, self._version + 1
        return self._version

    def watched(self, module: Any) -> TrackedModule | None:
        is_followed = self.due and (PAUSE.spares_modules if PAUSE.is_on else not self.follows_side_pass)
        tracked = self.modules.get(id(module)) if is_followed else None
        return tracked if tracked is not None and tracked.module() is module else None

    @property
    def awaits_module_calls(self) -> bool:
        return any(one.sees_module_calls for one in self.due)

    @property
    def frames(self) -> list[Frame]:
        """This thread's calls, outermost first."""
        return self._stack.frames

    @property
    def depth(self) -> int:
        return len(self._stack.frames)

    def enter(self, module: TrackedModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        module.seen, frame = self.steps, None
        with self.log:
            frame = self._again(module) if self.autograd.in_backward() else self._first(module)
            if frame is not None:
                self._stack.frames.append(frame)
                for listener in self.due:
                    listener.before_call(frame, args, kwargs)
        return frame

    def leave(self, frame: Frame, result: Any) -> None:
        self._stack.frames.pop()
        with self.log:
            if frame.undo is not None:
                frame.undo()
            for listener in self.due:
                listener.after_call(frame, result)

    def _first(self, module: TrackedModule) -> Frame | None:
        autograd, frames, recording = self.autograd, self._stack.frames, self.autograd.recording()
        if frames:
            forward = frames[-1].call.forward
        elif recording or autograd.may_be_recomputed():
            self.end_pass()  # one that raised has not been ended
            forward = self.log.forward(module.fqn.vpp_stage, recording and autograd.trains(module.root()))
        elif (root := module.root()) is not module.module() and getattr(root, "training", False):
            forward = self.log.forward(module.fqn.vpp_stage, False)  # such as a frozen backbone, or else validation
            forward.is_part = True
        else:
            return None
        frame = Frame(module, self.log.call(module.fqn, module.name, forward), False)
        if not recording and autograd.may_be_recomputed():
            self._awaiting.setdefault(module, []).append((autograd.next_number(), frame.call))
        return frame

    def _again(self, module: TrackedModule) -> Frame | None:
        """Only a reentrant checkpoint's second run has gradients of its own. They belong to the first."""
        self._begin_pass()
        awaiting, running = self._awaiting.get(module), self.autograd.running_node()
        if not awaiting or not self.autograd.recording():
            return None
        later = [entry for entry in awaiting if running is not None and entry[0] > running]
        entry = later[0] if later else max(awaiting, key=lambda entry: entry[0])
        awaiting.remove(entry)
        self.log.reach(entry[1])
        return Frame(module, entry[1], True)

    def measure(self, targets: list[RowTarget], tensor: Any, micro_step: int = -1) -> bool:
        """Give the tensor a row for each target. Returns whether it could be read."""
        log, words = self.log, self.log.vocabulary
        try:
            stats = self.autograd.measure(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            for call, scope, _ in targets:
                log.omit(call.fqn.name, f"{scope} cannot be read: {describe(error).partition(': ')[2]}")
            return False
        for call, scope, item in targets:
            log.add(call, micro_step, words.scopes.code(scope), words.items.code(item) if item else -1, stats)
        return True

    def measure_gradient(self, targets: list[RowTarget], gradient: Any) -> None:
        self.measure(targets, gradient, max([self.reach(target[0]) for target in targets]))

    def reach(self, call: Call) -> int:
        """The backward pass under way has come to `call`. Returns the pass's number."""
        self._begin_pass()
        return self.log.reach(call)

    def _begin_pass(self) -> None:
        self._last_pass = self.steps
        if not self._in_pass:
            self._in_pass = True
            self.autograd.when_pass_ends(self.autograd.hook(self.end_pass))

    def start_again(self) -> None:
        """The side passes are to have the numbers of the program's own."""
        self.end_pass()
        self.log.count_anew()

    def end_pass(self) -> None:
        if self._in_pass:
            self._tell_of_end()
            self._in_pass = False
            self.log.end_pass()

    def _tell_of_end(self) -> None:
        with self.log:
            for listener in self.listeners:
                listener.end_pass()

    def take(
        self, source: Source | None, due: Collection[object] | None, omit: Callable[[str, str], None]
    ) -> Lazy[tuple[CallStats, Details]]:
        """The rows of a step that has ended, of the listeners that are `due` in it or else of all."""
        if not self.listeners:
            return NO_CALL_STATS, {}
        listeners = [one for one in self.listeners if due is None or one in due]
        with self.log:
            self.end_pass()
            self._tell_of_end()
            self._awaiting.clear()
            if source is not None:
                since, self._last_steps[source.label] = self._last_steps.get(source.label, 0), self.steps + 1
                coverage = Coverage(self.autograd, self.log, self.modules.values(), source, since, self._last_pass)
                for listener in listeners:
                    listener.check_seen(coverage)
        self.steps += 1
        rows, omitted = self.log.rows, list(self.log.omitted) if listeners else []
        self.log.clear()
        for name, reason in omitted:
            omit(name, reason)
        scopes, tables = (
            [scope for one in listeners for scope in one.scopes],
            [t for one in listeners for t in one.tables],
        )
        return functools.cache(partial(rows.finish, scopes, tables))
