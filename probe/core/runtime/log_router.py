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


class _PendingValues(NamedTuple):
    """The values of one `log` call, which wait for the coming step."""

    values: Values
    # the last step's row, which takes them if the forward pass before them was a validation's
    ended: OpenRow | None = None
    # each returns True if that forward pass was not part of the coming step
    doubts: tuple[Callable[[], bool], ...] = ()


class LogRouter:
    """Sends each logged value to the row of the step that it belongs to."""

    def __init__(self, followed: Callable[[], list[StepHooks]], backlog: Backlog, policy: FailurePolicy) -> None:
        self._followed, self._backlog, self._policy = followed, backlog, policy
        self._logger = ValueLogger(backlog, policy)
        self.supplier: Callable[[str], Mapping[str, Any]] | None = None  # a trainer's values for an optimizer's step
        # by thread, and then by logged keys: the latest call wins
        self._waiting: dict[int, dict[object, _PendingValues]] = {}
        self._last_stepped: Recorder | None = None
        self._thread = threading.local()
        self._keys_logged_before_step: set[Any] = set()

    def log(self, values: Mapping[Any, Any]) -> None:
        """Add values to the last step's row, or hold them for the coming step if work on that has begun."""
        if self._refuse_in_graph_capture():
            return
        all_hooks = self._followed()
        thread_hooks = in_this_thread(all_hooks)
        candidates, by_thread = thread_hooks or all_hooks, bool(thread_hooks) and len(all_hooks) > 1
        last: Recorder | None = getattr(self._thread, "last", None) if by_thread else self._last_stepped
        # ask this before asking which thread the work is in
        states = [(hooks, hooks.recorder.in_step or hooks.busy()) for hooks in candidates]
        states = [(hooks, state) for hooks, state in states if last is None or not hooks.recorder.begun_elsewhere()]
        busy = {state for _, state in states}
        if last is None and True not in busy:
            self._keys_logged_before_step.update(values)
        for_next_step = {
            key: value
            for key, value in values.items()
            if last is None or True in busy or (None in busy and key in self._keys_logged_before_step)
        }
        row = None if last is None else last.last_row
        if for_next_step and (
            row is not None or not candidates or any(hooks.recorder.keeps_values for hooks in candidates)
        ):
            doubts = [
                None if hooks.recorder.in_step else hooks.validation_pass_test() for hooks, state in states if state
            ]
            ended = row if doubts and None not in doubts else None
            waiting = self._waiting.setdefault(threading.get_ident() if by_thread else _ANY_THREAD, {})
            key = *for_next_step, ended is None
            waiting.pop(key, None)
            waiting[key] = _PendingValues(self._as_numbers(for_next_step), ended, tuple(filter(None, doubts)))
        if row is not None and len(for_next_step) < len(values):
            self._logger.put(
                row, self._as_numbers({key: value for key, value in values.items() if key not in for_next_step})
            )
        for recorder in [hooks.recorder for hooks in candidates[:1]] if last is None else [last]:
            with recorder:
                self._backlog.run()

    def report(self, trainer_step: int | None, values: Mapping[str, Any]) -> None:
        """Add a trainer's step number and values to the rows of the steps that have ended since its last report."""
        for recorder in () if self._refuse_in_graph_capture() else (hooks.recorder for hooks in self._followed()):
            row = recorder.last_row
            if row is not None and (recorder is self._last_stepped or not row.reported):
                self._logger.put(row, self._as_numbers(values))
                if trainer_step is not None:
                    row.reported = True
                    self._backlog.add(partial(row.set, trainer_step=trainer_step))
                with recorder:
                    self._backlog.run()

    def step_ended(self, recorder: Recorder) -> None:
        """Add the waiting values, and those that a trainer supplies, to the row of the step that has just ended."""
        self._last_stepped = self._thread.last = recorder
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
            # supplied values alone do not give an unrecorded step a row
            is_wanted = supplied and (values or row.store is None)
            self._logger.put(row, (self._as_numbers(supplied) if is_wanted else {}) | values)

    def settle(self) -> None:
        """At the end of the run, add waiting values that came from a final validation to the last step's row.

        Those are taken to be the keys that the row lacks, other than `loss`.
        """
        for logged in self._all_waiting():
            if (row := logged.ended) is not None:
                new_keys = [key for key in logged.values if key != "loss" and key not in row.logged]
                self._logger.put(row, {key: logged.values.pop(key) for key in new_keys})
        self._backlog.run(wait=True, blocking=False)

    def _all_waiting(self) -> list[_PendingValues]:
        """Return the logged values of all threads that wait for a step."""
        return [logged for waiting in list(self._waiting.values()) for logged in waiting.values()]

    def forget(self) -> Values:
        """Drop all references to the optimizers. Return and clear the values that wait for a step."""
        waiting = {key: value for logged in self._all_waiting() for key, value in logged.values.items()}
        self._waiting.clear()
        self._last_stepped, self._thread = None, threading.local()
        return waiting

    def close(self) -> None:
        """Warn of logged values that still wait for a step, since they will not be stored."""
        if unstored := {key: now(value) for key, value in self.forget().items()}:
            self._policy.report("unfinished", f"logged for a step that never ended, and not stored: {unstored}")

    def _refuse_in_graph_capture(self) -> bool:
        """Return whether a device graph capture is under way, and if so warn that logged values are not stored."""
        if captured := any(hooks.source.reader.capturing() for hooks in self._followed()[:1]):
            self._policy.report("capture", "log() inside a graph capture is not stored: call it after the replay")
        return captured

    def _as_numbers(self, values: Mapping[Any, Any]) -> Values:
        """Convert logged values to floats, which may be lazy, and drop those that are not single real numbers."""
        followed = self._followed()
        return self._logger.numbers(values, followed[0].source.reader.kernels if followed else None)
