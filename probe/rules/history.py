"""What came before a step. Monitors may have schedules of their own, so that depends on which ones a rule needs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trainprobe.core.monitors.registry import TENSOR_MONITORS
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.rules.view import RunContext, StepView, Tensors, monitors_of

Monitors = frozenset[str]
Views = dict[Monitors, StepView]  # for each set of monitors that all recorded the step
ANY_MONITORS: Monitors = frozenset()
_LATELY = 500  # recorded steps: as far as a rule counts back


@dataclass
class _Track:
    """The steps that some monitors have all recorded."""

    last_update: StepView | None = None
    last_step: int = -1
    steps: int = 0
    steps_at_gap: float = -math.inf


_Plan = tuple[dict[Monitors, Monitors], dict[Monitors, _Track]]  # for what a rule needs, its track


class StepHistory:
    def __init__(self, vocabulary: Vocabulary, context: RunContext) -> None:
        self._tensors, self._context = Tensors(vocabulary), context
        self._tracks: dict[Monitors, _Track] = defaultdict(_Track)
        self._plans: dict[tuple[str, ...], _Plan] = {}  # by the monitors that are on
        self.steps = self.steps_at_new_monitors = 0

    def alone(self, batch: StepBatch, needed: Iterable[Monitors]) -> Views:
        return dict.fromkeys((ANY_MONITORS, *needed), StepView(batch, self._tensors, None, self._context))

    def add(self, batch: StepBatch, needed: Iterable[Monitors]) -> Views:
        row, vocabulary = batch.row, self._tensors.vocabulary
        if (plan := self._plans.get(on := monitors_of(row))) is None:
            plan = self._plans[on] = self._plan(frozenset(on), needed)
            self.steps_at_new_monitors = self.steps
        self.steps += 1
        if row.reconfigured or batch.tensors:
            self._tensors = Tensors(vocabulary, [*(() if row.reconfigured else self._tensors.rows), *batch.tensors])
            for track in self._tracks.values():
                last = None if row.reconfigured else track.last_update
                track.last_update = last and StepView(last.batch, self._tensors, None, self._context)
        keys, tracks = plan
        shared: dict[tuple[object, ...], StepView] = {}
        views = {key: self._advance(track, batch, shared) for key, track in tracks.items()}
        return {monitors: views[key] for monitors, key in keys.items()}

    def last_for_all(self, batch: StepBatch) -> StepView | None:
        """The step just before, if it is the `previous` of every rule."""
        if (plan := self._plans.get(monitors_of(batch.row))) is None:
            return None
        first, *others = (track.last_update for track in plan[1].values())
        return first if all(other is first for other in others) else None

    def _plan(self, on: Monitors, needed: Iterable[Monitors]) -> _Plan:
        """A deep monitor comes and goes with escalation, and its rules count on from the default monitors' steps."""
        keys = {some: some.intersection(TENSOR_MONITORS) for some in (ANY_MONITORS, *needed) if some <= on}
        return keys, {key: self._tracks[key] for key in keys.values()}

    def _advance(self, track: _Track, batch: StepBatch, shared: dict[tuple[object, ...], StepView]) -> StepView:
        """Tracks that have had the same steps, as is usual, share one view."""
        row = batch.open_row.row
        previous, unrecorded = track.last_update, max(row.step - track.last_step - 1, 0)
        if unrecorded and track.steps:
            track.steps_at_gap = track.steps
        is_sampled = track.steps - track.steps_at_gap < _LATELY
        if (view := shared.get(key := (previous and previous.step, unrecorded, is_sampled))) is None:
            view = shared[key] = StepView(batch, self._tensors, previous, self._context)
            view.unrecorded, view.is_sampled = unrecorded, is_sampled
        if previous is not None:
            previous.previous = None
        track.last_step, track.steps = row.step, track.steps + 1
        if not row.skipped:
            track.last_update = view
        return view
