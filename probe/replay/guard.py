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
from trainprobe.replay.incident import BadStepCase, IncidentStore, Runner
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
    """What the guards of one session share."""

    settings: Mapping[str, Any]
    store: IncidentStore
    attempt: int
    rank: int
    count: int = 0


class _Readings(NamedTuple):
    """Of one rank, in a form that can be added up over all."""

    loss: float = 0.0
    losses: float = 0.0  # 1 if it has one
    squares: float = 0.0  # of the gradient's norm
    norms: float = 0.0
    tensors: float = 0.0
    scalers: float = 0.0
    left_out: float = 0.0  # 1 if another optimizer has left out the update from the same pass
    unjudged: float = 0.0  # 1 if it has made its update already


class _Decision(NamedTuple):
    words: str = ""
    leaves_out: bool = False
    raises: bool = False


def _decide(action: str, symptom: Symptom, is_past_limit: bool, limit: int) -> _Decision:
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


class Guard:
    def __init__(
        self, incidents: Incidents, replayer: Replayer, recorder: Recorder, tell: Callable[[Finding], None]
    ) -> None:
        self._incidents, self._replayer, self._recorder, self._tell = incidents, replayer, recorder, tell
        self._losses, self._norms = Series(), Series()
        self._last: Symptom | None = None  # of the last step
        self._in_a_row, self._tensors = 0, 0.0
        self.error: BadStep | None = None  # to raise once the step is on record

    def leaves_out(self, ranks: Ranks, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """The gradients are as the optimizer takes them. Here is the step's one wait for the device."""
        passes: Sequence[Pass] = ()
        own, factor = _Readings(), 1.0
        with self._recorder:  # whatever happens, the other ranks wait for this one
            passes = self._replayer.passes_of([self._recorder.source])
            if passes and passes[-1].is_left_out:
                own = _Readings(left_out=True)
            else:
                own, factor = self._read(passes, scale, unclipped, ranks.judges_loss)
        total = _Readings(*ranks.sum(own, IN_A_STEP))
        if total.left_out or total.unjudged:
            return not total.unjudged
        loss = total.loss / total.losses if total.losses else None
        norm = math.sqrt(total.squares / (ranks.replicas if ranks.shards else total.norms)) if total.norms else None
        symptom, is_summed = self._symptom(loss, norm, total.tensors), ranks.size > 1
        is_overflow = symptom is not None and total.scalers and symptom.what == GRADIENT and not symptom.is_spike
        if is_overflow and not self._overflows_unscaled(ranks, factor):
            symptom = None
        last, self._last = self._last, symptom
        self._in_a_row = 0 if symptom is None else self._in_a_row + 1
        decision = _Decision()
        if symptom is not None:
            action, decision, is_saved = self._agree(symptom, ranks)
            with self._recorder, leaving_on_failure(ranks):  # the others act on the decision, so it stands
                if action != "explain" or last is None or (last.is_spike and not symptom.is_spike):
                    if symptom.what == GRADIENT and not total.scalers and now(unclipped) is None:
                        self._doubt_if_changed(passes)
                    source, step, rank = self._recorder.source, self._recorder.next_step or 0, self._incidents.rank
                    case = BadStepCase(symptom, source, step, factor, self._replayer, ranks, rank, is_summed)
                    self._report(case, decision, is_saved)
            if decision.raises and self.error is None:
                self.error = BadStep(f"step {self._recorder.next_step}: {_sentences(str(symptom), decision.words)}")
            if action == "skip" and not decision.leaves_out:
                self._losses, self._norms = Series(), Series()
        if decision.leaves_out:
            self._forget(passes)
        else:
            self._remember(loss, norm)
        return decision.leaves_out

    def passed_unjudged(self, ranks: Ranks) -> None:
        """Answer the ranks that are waiting to judge a step which this one has made without a look."""
        ranks.sum(_Readings(unjudged=True), IN_A_STEP)

    def _agree(self, symptom: Symptom, ranks: Ranks) -> tuple[str, _Decision, bool]:
        """Return the action, what follows from it, and whether to save an incident. The lowest limits hold for all.

        This second sum also shows that every rank has had the first.
        """
        incidents, settings = self._incidents, self._incidents.settings
        own = self._in_a_row > settings["in_a_row"], incidents.count >= settings["incidents"]
        is_past_limit, is_full = map(bool, ranks.sum(own))
        action = "explain" if ranks.obstacle else settings["action"]
        return (
            action,
            _decide(action, symptom, is_past_limit, min(settings["in_a_row"], self._in_a_row - 1)),
            not is_full,
        )

    def _doubt_if_changed(self, passes: Sequence[Pass]) -> None:
        for kept in passes if self._replayer.gradients_were_changed() else ():
            kept.doubt = "the program has changed the gradients since the backward pass"

    def _read(
        self, passes: Sequence[Pass], scale: Lazy[float | None], unclipped: Lazy[float | None], with_loss: bool
    ) -> tuple[_Readings, float]:
        """With the loss scale."""
        norm, tensors = self._recorder.gradient_norm()
        before, factor = now(unclipped), now(scale)
        if math.isfinite(norm or 0.0):
            norm, passes = norm if before is None else before, _without_dropped(passes)
        losses = [value / (factor or 1.0) for one in passes if with_loss and (value := now(one.loss)) is not None]
        squares = 0.0 if norm is None else norm * norm
        return _Readings(sum(losses), bool(losses), squares, norm is not None, tensors, bool(factor)), factor or 1.0

    def _symptom(self, loss: float | None, norm: float | None, tensors: float) -> Symptom | None:
        a_layer_has_joined, self._tensors = tensors > self._tensors, max(tensors, self._tensors)
        for what, value in ((LOSS, loss), (GRADIENT, norm)):
            if value is not None and not math.isfinite(value):
                return Symptom(what, value)
        if loss is not None and (jump := self._losses.loss_spike(loss)):
            return Symptom(LOSS, loss, jump.usual)
        if norm and not a_layer_has_joined and (jump := self._norms.gradient_spike(norm)):
            return Symptom(GRADIENT, norm, jump.usual)
        return None

    def _overflows_unscaled(self, ranks: Ranks, scale: float) -> bool:
        """A loss scaler overflows now and then on purpose."""
        try:
            with Runner(self._replayer, ranks, [self._recorder.source], scale) as runner:
                overflows = not all(runner(one).is_finite for one in runner.passes)
        except own_faults():  # the scaler leaves the update out in any case
            overflows = False
        return ranks.any(overflows)

    def _remember(self, loss: float | None, norm: float | None) -> None:
        for series, value in ((self._losses, loss), (self._norms, norm or None)):
            if value is not None and math.isfinite(value):
                series.add(value)

    def _forget(self, passes: Sequence[Pass]) -> None:
        for kept in passes:
            kept.is_left_out = True
        with self._recorder:
            # The same random numbers again and again would repeat a fault that they cause.
            self._replayer.forget(self._recorder.source, rewinds_random_state=self._in_a_row == 1)

    def _report(self, case: BadStepCase, decision: _Decision, is_saved: bool) -> None:
        incidents, symptom, source, step = self._incidents, case.symptom, case.source, case.step
        if is_saved:
            incidents.count += 1
            found, is_lead = case.explained()
        else:
            found = Explanation(f"It was not run again or saved: bad_step keeps to {incidents.count} incidents")
            is_lead = not case.ranks.index
        message, lacking = _sentences(str(symptom), found.words, decision.words), ""
        if is_saved:
            about = {"message": message, "repeats": found.repeats}
            lacking = case.save(incidents.store, is_lead, 1e9 * incidents.settings["gigabytes"], about)
        figures = {"value": symptom.value, "usual": symptom.usual, "repeats": found.repeats, **found.figures}
        advice = _ADVICE[None if found.doubt else found.repeats]
        is_harmless = symptom.is_spike or (decision.leaves_out and not decision.raises)
        finding = Finding(
            optimizer=source.label,
            step=step,
            vpp_stage=found.vpp_stage,
            name=found.name,
            scope="loss" if symptom.what == LOSS else "grad",
            rule=BAD_STEP,
            severity="warning" if is_harmless else "error",
            message=_sentences(message, lacking),
            advice=f"{advice} {_REPRODUCE}".strip() if is_saved and not lacking else advice,
            figures={key: float(value) for key, value in figures.items() if value is not None},
            attempt=incidents.attempt,
            rank=incidents.rank,
        )
        if is_lead:
            self._tell(finding)
        if decision.raises:
            self.error = BadStep(f"step {step}: {message}")


def _sentences(*parts: str) -> str:
    return ". ".join(filter(None, parts))


def _without_dropped(passes: Sequence[Pass]) -> list[Pass]:
    """The gradient is finite, so the program has itself passed over an earlier batch whose loss was not."""
    return [one for one in passes if one is passes[-1] or not one.may_be_dropped or math.isfinite(now(one.loss) or 0.0)]
