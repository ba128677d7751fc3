"""The setting `bad_step`: judging each step of one optimizer before its update, and acting on a bad one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainprobe.core.errors import BadStep
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.schema.findings import BAD_STEP, Finding
from trainprobe.core.spikes import Series
from trainprobe.replay.explain import GRADIENT, LOSS, Explanation, Symptom
from trainprobe.replay.incident import BadStepCase, IncidentStore, ReplayRunner
from trainprobe.replay.passes import Pass, Replayer
from trainprobe.replay.ranks import IN_A_STEP, Ranks, leaving_on_failure

_REPRODUCE = "run.incidents() has its batches, weights and random state."
_ADVICE = {
    True: "Mend or drop the sample, or guard the operation with a clamp, an epsilon or a mask.",
    False: "Unless the program has changed the gradients, or a value that the pass reads, test or replace that device.",
    None: "",
}


@dataclass
class Incidents:
    """The `bad_step` settings, the incident store and the count of incidents, shared by a session's optimizers."""

    settings: Mapping[str, Any]
    store: IncidentStore
    attempt: int
    rank: int
    count: int = 0


class _Readings(NamedTuple):
    """One rank's loss and gradient norm for a step, in a form that can be summed over the ranks."""

    loss: float = 0.0
    losses: float = 0.0  # 1 if the rank has a loss
    squares: float = 0.0  # the square of the gradient norm
    # 1 if the rank has a gradient norm
    norms: float = 0.0
    # the number of gradient tensors
    tensors: float = 0.0
    # 1 if the rank uses a loss scaler
    scalers: float = 0.0
    left_out: float = 0.0  # 1 if another optimizer has left out the update from the same pass
    unjudged: float = 0.0  # 1 if the rank has already made its update


class _Decision(NamedTuple):
    """What to do about a bad step: whether to skip its update and whether to raise, with words for the finding."""

    words: str = ""
    leaves_out: bool = False
    raises: bool = False


def _decide(action: str, symptom: Symptom, is_past_limit: bool, limit: int) -> _Decision:
    """Turn the `bad_step` action into a decision. `is_past_limit` says that too many updates in a row were skipped."""
    if action == "explain":
        return _Decision()
    if action == "stop":
        return _Decision("Training stopped before the update", leaves_out=True, raises=True)
    if not is_past_limit:
        return _Decision("The update was left out", leaves_out=True)
    after = f"After {limit} updates in a row were left out"
    if symptom.is_spike:
        return _Decision(f"{after}, this is taken as the new level")
    return _Decision(f"{after}, training stopped", leaves_out=True, raises=True)


class StepJudge:
    """Checks each step of one optimizer for NaN, Inf and spikes before its update, and acts on a bad step."""

    def __init__(
        self, incidents: Incidents, replayer: Replayer, recorder: Recorder, tell: Callable[[Finding], None]
    ) -> None:
        self._incidents, self._replayer, self._recorder, self._tell = incidents, replayer, recorder, tell
        self._losses, self._norms = Series(), Series()
        self._last_symptom: Symptom | None = None
        self._bad_in_a_row, self._most_gradients = 0, 0.0
        self.error: BadStep | None = None  # raised once the step has been recorded

    def leaves_out(self, ranks: Ranks, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Judge the step together with the other ranks, report it if it is bad, and return whether to skip its update.

        The gradients must be as the optimizer takes them. This is the step's only wait for the device.
        """
        passes: Sequence[Pass] = ()
        readings, loss_scale = _Readings(), 1.0
        with self._recorder:  # catches our errors: whatever happens, the other ranks wait for this one
            passes = self._replayer.passes_of([self._recorder.source])
            if passes and passes[-1].is_left_out:
                readings = _Readings(left_out=True)
            else:
                readings, loss_scale = self._read_step(passes, scale, unclipped, ranks.judges_loss)
        total = _Readings(*ranks.sum(readings, IN_A_STEP))
        if total.left_out or total.unjudged:
            return not total.unjudged
        loss = total.loss / total.losses if total.losses else None
        norm = math.sqrt(total.squares / (ranks.replicas if ranks.shards else total.norms)) if total.norms else None
        symptom, is_summed = self._find_symptom(loss, norm, total.tensors), ranks.size > 1
        is_overflow = symptom is not None and total.scalers and symptom.what == GRADIENT and not symptom.is_spike
        if is_overflow and not self._overflows_unscaled(ranks, loss_scale):
            symptom = None
        last_symptom, self._last_symptom = self._last_symptom, symptom
        self._bad_in_a_row = 0 if symptom is None else self._bad_in_a_row + 1
        decision = _Decision()
        if symptom is not None:
            action, decision, is_saved = self._agree_on_action(symptom, ranks)
            with self._recorder, leaving_on_failure(ranks):  # the other ranks act on the decision, so it must stand
                if action != "explain" or last_symptom is None or (last_symptom.is_spike and not symptom.is_spike):
                    if symptom.what == GRADIENT and not total.scalers and now(unclipped) is None:
                        self._note_changed_gradients(passes)
                    source, step, rank = self._recorder.source, self._recorder.next_step or 0, self._incidents.rank
                    case = BadStepCase(symptom, source, step, loss_scale, self._replayer, ranks, rank, is_summed)
                    self._report_bad_step(case, decision, is_saved)
            if decision.raises and self.error is None:
                self.error = BadStep(f"step {self._recorder.next_step}: {_sentences(str(symptom), decision.words)}")
            if action == "skip" and not decision.leaves_out:
                self._losses, self._norms = Series(), Series()
        if decision.leaves_out:
            self._undo_passes(passes)
        else:
            self._add_to_history(loss, norm)
        return decision.leaves_out

    def passed_unjudged(self, ranks: Ranks) -> None:
        """Tell the ranks that are waiting to judge a step that this rank has already made it without judging."""
        ranks.sum(_Readings(unjudged=True), IN_A_STEP)

    def _agree_on_action(self, symptom: Symptom, ranks: Ranks) -> tuple[str, _Decision, bool]:
        """Agree with the other ranks on the action, the decision, and whether to save an incident.

        The lowest limits of any rank hold for all. This second all-reduce also shows that every rank has had the first.
        """
        incidents, settings = self._incidents, self._incidents.settings
        limits_reached = self._bad_in_a_row > settings["in_a_row"], incidents.count >= settings["incidents"]
        is_past_limit, is_full = map(bool, ranks.sum(limits_reached))
        action = "explain" if ranks.obstacle else settings["action"]
        return (
            action,
            _decide(action, symptom, is_past_limit, min(settings["in_a_row"], self._bad_in_a_row - 1)),
            not is_full,
        )

    def _note_changed_gradients(self, passes: Sequence[Pass]) -> None:
        """Note on the passes that a replay is inexact if the program has changed the gradients since backward."""
        for step_pass in passes if self._replayer.gradients_were_changed() else ():
            step_pass.doubt = "the program has changed the gradients since the backward pass"

    def _read_step(
        self, passes: Sequence[Pass], scale: Lazy[float | None], unclipped: Lazy[float | None], with_loss: bool
    ) -> tuple[_Readings, float]:
        """Return this rank's unscaled loss and unclipped gradient norm as `_Readings`, and the loss scale."""
        norm, tensors = self._recorder.gradient_norm()
        unclipped_norm, loss_scale = now(unclipped), now(scale)
        if math.isfinite(norm or 0.0):
            norm, passes = norm if unclipped_norm is None else unclipped_norm, _without_dropped(passes)
        losses = [
            value / (loss_scale or 1.0)
            for step_pass in passes
            if with_loss and (value := now(step_pass.loss)) is not None
        ]
        squares = 0.0 if norm is None else norm * norm
        return _Readings(
            sum(losses), bool(losses), squares, norm is not None, tensors, bool(loss_scale)
        ), loss_scale or 1.0

    def _find_symptom(self, loss: float | None, norm: float | None, tensors: float) -> Symptom | None:
        """Return the step's NaN, Inf or spike in the loss or the gradient norm, or None if the step is sound.

        A jump of the norm does not count if more tensors have gradients than ever before.
        """
        a_layer_has_joined, self._most_gradients = tensors > self._most_gradients, max(tensors, self._most_gradients)
        for quantity, value in ((LOSS, loss), (GRADIENT, norm)):
            if value is not None and not math.isfinite(value):
                return Symptom(quantity, value)
        if loss is not None and (jump := self._losses.loss_spike(loss)):
            return Symptom(LOSS, loss, jump.usual)
        if norm and not a_layer_has_joined and (jump := self._norms.gradient_spike(norm)):
            return Symptom(GRADIENT, norm, jump.usual)
        return None

    def _overflows_unscaled(self, ranks: Ranks, scale: float) -> bool:
        """Return whether any rank's replay has NaN or Inf even without the loss scale.

        A loss scaler overflows now and then on purpose, which is no bad step.
        """
        try:
            with ReplayRunner(self._replayer, ranks, [self._recorder.source], scale) as runner:
                overflows = not all(runner(step_pass).is_finite for step_pass in runner.passes)
        except own_faults():  # the scaler leaves the update out in any case
            overflows = False
        return ranks.any(overflows)

    def _add_to_history(self, loss: float | None, norm: float | None) -> None:
        """Add a finite loss and gradient norm to the series against which spikes are measured."""
        for series, value in ((self._losses, loss), (self._norms, norm or None)):
            if value is not None and math.isfinite(value):
                series.add(value)

    def _undo_passes(self, passes: Sequence[Pass]) -> None:
        """Mark the passes of a skipped update as left out, and undo their changes to buffers and random state."""
        for step_pass in passes:
            step_pass.is_left_out = True
        with self._recorder:
            # Rewind only once in a row: the same random numbers would keep repeating a fault that they cause.
            self._replayer.forget(self._recorder.source, rewinds_random_state=self._bad_in_a_row == 1)

    def _report_bad_step(self, case: BadStepCase, decision: _Decision, is_saved: bool) -> None:
        """Explain the bad step and save it as an incident if `is_saved`, and report its finding from the lead rank."""
        incidents, symptom, source, step = self._incidents, case.symptom, case.source, case.step
        if is_saved:
            incidents.count += 1
            explanation, is_lead = case.explained()
        else:
            explanation = Explanation(f"It was not run again or saved: bad_step keeps to {incidents.count} incidents")
            is_lead = not case.ranks.index
        message, unsaved_note = _sentences(str(symptom), explanation.words, decision.words), ""
        if is_saved:
            about = {"message": message, "repeats": explanation.repeats}
            unsaved_note = case.save(incidents.store, is_lead, 1e9 * incidents.settings["gigabytes"], about)
        figures = {
            "value": symptom.value,
            "usual": symptom.usual,
            "repeats": explanation.repeats,
            **explanation.figures,
        }
        advice = _ADVICE[None if explanation.doubt else explanation.repeats]
        is_harmless = symptom.is_spike or (decision.leaves_out and not decision.raises)
        finding = Finding(
            optimizer=source.label,
            step=step,
            vpp_stage=explanation.vpp_stage,
            name=explanation.name,
            scope="loss" if symptom.what == LOSS else "grad",
            rule=BAD_STEP,
            severity="warning" if is_harmless else "error",
            message=_sentences(message, unsaved_note),
            advice=f"{advice} {_REPRODUCE}".strip() if is_saved and not unsaved_note else advice,
            figures={key: float(value) for key, value in figures.items() if value is not None},
            attempt=incidents.attempt,
            rank=incidents.rank,
        )
        if is_lead:
            self._tell(finding)
        if decision.raises:
            self.error = BadStep(f"step {step}: {message}")


def _sentences(*parts: str) -> str:
    """Join the non-empty parts with full stops."""
    return ". ".join(filter(None, parts))


def _without_dropped(passes: Sequence[Pass]) -> list[Pass]:
    """Leave out earlier passes with a NaN or Inf loss whose gradients the program may have discarded.

    This is called when the gradient is finite, which shows that the program has itself skipped those batches.
    """
    return [
        step_pass
        for step_pass in passes
        if step_pass is passes[-1] or not step_pass.may_be_dropped or math.isfinite(now(step_pass.loss) or 0.0)
    ]
