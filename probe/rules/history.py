"""Links each step to the one before. Monitors can have their own schedules, so that depends on which a rule needs."""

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
_GAP_MEMORY_STEPS = 500  # a gap in the recording matters for this many recorded steps: as far as a rule counts back


@dataclass
class _Track:
    """The position in the sequence of steps that a given set of monitors have all recorded."""

    last_update: StepView | None = None
    last_step: int = -1
    steps: int = 0
    steps_at_gap: float = -math.inf


# The track key for each set of monitors that rules need, and the track for each key.
_Plan = tuple[dict[Monitors, Monitors], dict[Monitors, _Track]]


class StepHistory:
    """Makes the `StepView`s of one optimizer's steps, each linked to the previous step that its monitors recorded."""

    def __init__(self, vocabulary: Vocabulary, context: RunContext) -> None:
        self._tensors, self._context = Tensors(vocabulary), context
        self._tracks: dict[Monitors, _Track] = defaultdict(_Track)
        self._plans: dict[tuple[str, ...], _Plan] = {}  # by the monitors that are on
        self.steps = self.steps_at_new_monitors = 0

    def unlinked_views(self, batch: StepBatch, needed: Iterable[Monitors]) -> Views:
        """Return views of a batch with no previous step, without adding the batch to the history."""
        return dict.fromkeys((ANY_MONITORS, *needed), StepView(batch, self._tensors, None, self._context))

    def add(self, batch: StepBatch, needed: Iterable[Monitors]) -> Views:
        """Append a step, and return its view for each needed set of monitors that recorded it."""
        row, vocabulary = batch.row, self._tensors.vocabulary
        if (plan := self._plans.get(enabled := monitors_of(row))) is None:
            plan = self._plans[enabled] = self._plan_tracks(frozenset(enabled), needed)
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

    def shared_previous(self, batch: StepBatch) -> StepView | None:
        """Return the view of the last update if all rules would have it as this batch's `previous`, or else None."""
        if (plan := self._plans.get(monitors_of(batch.row))) is None:
            return None
        first, *others = (track.last_update for track in plan[1].values())
        return first if all(other is first for other in others) else None

    def _plan_tracks(self, enabled: Monitors, needed: Iterable[Monitors]) -> _Plan:
        """Assign a track to each needed set of monitors that is enabled.

        Only the default monitors tell tracks apart. A deep monitor comes and goes with escalation, so its rules
        continue from the default monitors' steps.
        """
        keys = {
            monitors: monitors.intersection(TENSOR_MONITORS)
            for monitors in (ANY_MONITORS, *needed)
            if monitors <= enabled
        }
        return keys, {key: self._tracks[key] for key in keys.values()}

    def _advance(self, track: _Track, batch: StepBatch, shared: dict[tuple[object, ...], StepView]) -> StepView:
        """Move a track on to this step, and return the step's view. Tracks with the same history share one view."""
        row = batch.open_row.row
        previous, unrecorded = track.last_update, max(row.step - track.last_step - 1, 0)
        if unrecorded and track.steps:
            track.steps_at_gap = track.steps
        is_sampled = track.steps - track.steps_at_gap < _GAP_MEMORY_STEPS
        if (view := shared.get(key := (previous and previous.step, unrecorded, is_sampled))) is None:
            view = shared[key] = StepView(batch, self._tensors, previous, self._context)
            view.unrecorded, view.is_sampled = unrecorded, is_sampled
        if previous is not None:
            previous.previous = None
        track.last_step, track.steps = row.step, track.steps + 1
        if not row.skipped:
            track.last_update = view
        return view
