"""Decides which step a logged value belongs to.

A loop may log before its optimizer's step or after it, so both calls fall between two steps. A value goes
to the coming step if an adapter has seen work on that step begin, and else to the one just ended. Where no
adapter can tell, a key that was first logged before any step keeps going to the coming one. A forward pass
may prove to be a validation's, and then what was logged after it goes back to the step just ended.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from trainprobe.core.lazy import Backlog, now
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.hooks import StepHooks, in_this_thread
from trainprobe.core.runtime.logged import ValueLogger, Values
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.schema.steps import OpenRow

_ANY_THREAD = 0


class _Logged(NamedTuple):
    """The values of one call, which wait for the coming step."""

    values: Values
    ended: OpenRow | None = None  # the row that takes them if the forward pass before them was none of that step's
    doubts: tuple[Callable[[], bool], ...] = ()


class LogRouter:
    def __init__(self, followed: Callable[[], list[StepHooks]], backlog: Backlog, policy: FailurePolicy) -> None:
        self._followed, self._backlog, self._policy = followed, backlog, policy
        self._logger = ValueLogger(backlog, policy)
        self.supplier: Callable[[str], Mapping[str, Any]] | None = None  # a trainer's values for an optimizer's step
        self._waiting: dict[int, dict[object, _Logged]] = {}  # by thread, and then by keys: the latest call holds
        self._last: Recorder | None = None
        self._thread = threading.local()
        self._leading: set[Any] = set()

    def log(self, values: Mapping[Any, Any]) -> None:
        if self._is_captured():
            return
        everyone = self._followed()
        here = in_this_thread(everyone)
        ours, by_thread = here or everyone, bool(here) and len(everyone) > 1
        last: Recorder | None = getattr(self._thread, "last", None) if by_thread else self._last
        states = [(hooks, hooks.recorder.in_step or hooks.busy()) for hooks in ours]  # before asking whose work it is
        states = [(hooks, state) for hooks, state in states if last is None or not hooks.recorder.begun_elsewhere()]
        busy = {state for _, state in states}
        if last is None and True not in busy:
            self._leading.update(values)
        ahead = {
            key: value
            for key, value in values.items()
            if last is None or True in busy or (None in busy and key in self._leading)
        }
        row = None if last is None else last.last_row
        if ahead and (row is not None or not ours or any(hooks.recorder.keeps_values for hooks in ours)):
            doubts = [None if hooks.recorder.in_step else hooks.doubt_of_forward_pass() for hooks, s in states if s]
            ended = row if doubts and None not in doubts else None
            waiting = self._waiting.setdefault(threading.get_ident() if by_thread else _ANY_THREAD, {})
            key = *ahead, ended is None
            waiting.pop(key, None)
            waiting[key] = _Logged(self._numbers(ahead), ended, tuple(filter(None, doubts)))
        if row is not None and len(ahead) < len(values):
            self._logger.put(row, self._numbers({key: value for key, value in values.items() if key not in ahead}))
        for recorder in [one.recorder for one in ours[:1]] if last is None else [last]:
            with recorder:
                self._backlog.run()

    def report(self, trainer_step: int | None, values: Mapping[str, Any]) -> None:
        """What a trainer says of the steps that have ended since it last spoke."""
        for recorder in () if self._is_captured() else (one.recorder for one in self._followed()):
            row = recorder.last_row
            if row is not None and (recorder is self._last or not row.reported):
                self._logger.put(row, self._numbers(values))
                if trainer_step is not None:
                    row.reported = True
                    self._backlog.add(partial(row.set, trainer_step=trainer_step))
                with recorder:
                    self._backlog.run()

    def step_ended(self, recorder: Recorder) -> None:
        self._last = self._thread.last = recorder
        if not self._waiting and self.supplier is None:
            return
        values: Values = {}
        for thread in (_ANY_THREAD, threading.get_ident()):
            for logged in self._waiting.pop(thread, {}).values():
                if logged.ended is not None and all(doubt() for doubt in logged.doubts):
                    self._logger.put(logged.ended, logged.values)
                else:
                    values |= logged.values
        supplied = {} if self.supplier is None else self.supplier(recorder.source.label)
        if (row := recorder.last_row) is not None:
            is_wanted = supplied and (values or row.store is None)  # nobody has asked for a row for these alone
            self._logger.put(row, (self._numbers(supplied) if is_wanted else {}) | values)

    def settle(self) -> None:
        """No step will come. Keys that are new since the last one follow a validation, and not a next step's pass."""
        for logged in self._all_waiting():
            if (row := logged.ended) is not None:
                new = [key for key in logged.values if key != "loss" and key not in row.logged]
                self._logger.put(row, {key: logged.values.pop(key) for key in new})
        self._backlog.run(wait=True, blocking=False)

    def _all_waiting(self) -> list[_Logged]:
        return [logged for waiting in list(self._waiting.values()) for logged in waiting.values()]

    def forget(self) -> Values:
        """Let go of the optimizers. Return the values that wait for a step."""
        waiting = {key: value for logged in self._all_waiting() for key, value in logged.values.items()}
        self._waiting.clear()
        self._last, self._thread = None, threading.local()
        return waiting

    def close(self) -> None:
        """Values that wait for a step that never came are of no step, and are reported."""
        if known := {key: now(value) for key, value in self.forget().items()}:
            self._policy.report("unfinished", f"logged for a step that never ended, and not stored: {known}")

    def _is_captured(self) -> bool:
        if captured := any(one.source.reader.capturing() for one in self._followed()[:1]):
            self._policy.report("capture", "log() inside a graph capture is not stored: call it after the replay")
        return captured

    def _numbers(self, values: Mapping[Any, Any]) -> Values:
        followed = self._followed()
        return self._logger.numbers(values, followed[0].source.reader.kernels if followed else None)
