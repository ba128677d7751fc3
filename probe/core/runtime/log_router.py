"""Decides which step a logged value belongs to.

A loop may log before its optimizer's step or after it, so both calls fall between two steps. A value goes
to the coming step if an adapter has seen work on that step begin, and else to the one just ended. Where no
adapter can tell, a key that was first logged before any step keeps going to the coming one.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trainprobe.core.lazy import Backlog, now
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.hooks import StepHooks, in_this_thread
from trainprobe.core.runtime.logged import ValueLogger, Values
from trainprobe.core.runtime.recorder import Recorder

_ANY_THREAD = 0


class LogRouter:
    def __init__(self, followed: Callable[[], list[StepHooks]], backlog: Backlog, policy: FailurePolicy) -> None:
        self._followed, self._backlog, self._policy = followed, backlog, policy
        self._logger = ValueLogger(backlog, policy)
        self.supplier: Callable[[str], Mapping[str, Any]] | None = None  # a trainer's values for an optimizer's step
        self._waiting: dict[int, Values] = {}  # by thread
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
        states = [
            (one.recorder, one.recorder.in_step or one.busy()) for one in ours
        ]  # before asking whose work that is
        busy = {state for recorder, state in states if last is None or not recorder.begun_elsewhere()}
        if last is None and True not in busy:
            self._leading.update(values)
        ahead = {
            key: value
            for key, value in values.items()
            if last is None or True in busy or (None in busy and key in self._leading)
        }
        if ahead and (not ours or any(one.recorder.due for one in ours)):
            thread = threading.get_ident() if by_thread else _ANY_THREAD
            self._waiting.setdefault(thread, {}).update(self._numbers(ahead))
        if last is not None and (row := last.last_row) is not None and len(ahead) < len(values):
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
        waiting = self._waiting.pop(_ANY_THREAD, {}) | self._waiting.pop(threading.get_ident(), {})
        supplied = {} if self.supplier is None else self.supplier(recorder.source.label)
        if recorder.last_row is not None:
            self._logger.put(recorder.last_row, (self._numbers(supplied) if supplied else {}) | waiting)

    def forget(self) -> Values:
        """Lets go of the optimizers. Returns the values that wait for a step."""
        waiting = {key: value for values in self._waiting.values() for key, value in values.items()}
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
        return self._logger.numbers(values, next((one.source.reader.kernels for one in self._followed()), None))
