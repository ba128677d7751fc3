"""The setting `audit`: which experiments run in which steps of one optimizer, and what becomes of their verdicts."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from trainprobe.core.errors import describe, is_out_of_memory
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.audits import AUDIT_RULES, EXPERIMENTS, FAILED, NOT_CHECKED, PASSED, AuditRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.sink import Sink
from trainprobe.core.source import Source
from trainprobe.replay.audit import again, compiled, generation, isolation, model, precision, slope, splitting
from trainprobe.replay.audit.lab import Lab, Notes
from trainprobe.replay.audit.update import UpdateCheck
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.passes import NO_PASS, Replayer
from trainprobe.replay.ranks import IN_A_STEP, Ranks

AUDITED_STEPS = 4  # the last has a second look: by then, layers that start at 0 have moved, and the optimizer has state
_MOST_POSTPONED = 20  # steps, while a loss scaler finds its scale
_UPDATE = "The update follows the optimizer's formula"
_ROLLOUTS = "Rollouts come from the policy that is trained"
PARTS: dict[str, dict[str, Callable[[Lab], str]]] = {
    "again": {"A step gives the same result again": again.a_step_repeats},
    "slope": {
        "The gradient is the slope of the loss": slope.the_gradient_is_the_slope,
        "The optimizer takes that gradient": slope.the_gradient_is_applied,
    },
    "precision": {
        "Each module agrees with itself in float32": precision.sixteen_bits_suffice,
        "The device agrees with the CPU": precision.the_device_agrees_with_the_cpu,
    },
    "compiled": {"Compiled code agrees with eager code": compiled.compiled_code_agrees},
    "isolation": {
        "A causal model does not see the future": isolation.the_future_is_hidden,
        "Padding changes no result": isolation.padding_is_hidden,
        "Packed documents do not see each other": isolation.documents_are_apart,
        "Samples do not leak into each other": isolation.samples_are_apart,
    },
    "splitting": {"Micro-batches and ranks add up to one batch": splitting.micro_batches_add_up},
    "generation": {
        "The cache changes no log-probability": generation.the_cache_changes_nothing,
        _ROLLOUTS: generation.rollouts_match_training,
    },
    "evaluation": {"Evaluation is deterministic": model.evaluation_is_deterministic},
    "registration": {"Every layer is registered": model.layers_are_registered},
    "state_dict": {"The state_dicts restore the next step": model.state_dicts_restore_the_step},
}


@dataclass
class AuditRecord:
    """Stores the verdicts of one optimizer's experiments, and tells of those that fail."""

    optimizer: str
    attempt: int
    rank: int
    sink: Sink
    tell: Callable[[Finding], None]
    failed: set[str] = field(default_factory=set)  # the experiments

    def make(self, step: int, experiment: str, part: str, verdict: Callable[[], str]) -> None:
        try:
            with np.errstate(all="ignore"):
                outcome, reason = PASSED, verdict()
        except Failed as failure:
            outcome, reason = FAILED, str(failure)
            self._tell(step, experiment, failure)
        except ReplayError as obstacle:
            outcome, reason = NOT_CHECKED, str(obstacle)
        except own_faults() as error:  # the row says so
            outcome, reason = NOT_CHECKED, words_for(error)
        self.sink.audited(AuditRow(self.optimizer, step, experiment, part, outcome, reason))

    def leave_out(self, step: int, experiments: Collection[str], reason: str) -> None:
        for experiment in experiments:
            for part in PARTS.get(experiment, [_UPDATE]):
                self.sink.audited(AuditRow(self.optimizer, step, experiment, part, NOT_CHECKED, reason))

    def _tell(self, step: int, experiment: str, failure: Failed) -> None:
        self.failed.add(experiment)
        finding = Finding(
            optimizer=self.optimizer,
            step=step,
            vpp_stage=None if failure.place is None else failure.place.vpp_stage,
            name=None if failure.place is None else failure.place.name,
            scope=None,
            rule=AUDIT_RULES[experiment],
            severity="warning",
            message=str(failure),
            advice=failure.advice,
            figures={key: float(value) for key, value in failure.figures.items()},
            attempt=self.attempt,
            rank=self.rank,
        )
        self.tell(finding)


def words_for(error: Exception) -> str:
    return "the experiment ran out of memory" if is_out_of_memory(error) else f"the experiment raised {describe(error)}"


class Auditor:
    """All ranks come to the same plan, since they count steps from the same one and agree on all that they add."""

    def __init__(
        self, settings: Mapping[str, Any], replayer: Replayer, source: Source, record: AuditRecord, is_trial: bool
    ) -> None:
        self._replayer, self._source, self._record, self._is_trial = replayer, source, record, is_trial
        self._every, self._skipped = settings.get("every"), settings.get("skip", ())
        self._notes, self._count = Notes(), 0  # the steps that have ended
        self._plan: dict[int, set[str]] = {0: set(EXPERIMENTS)}  # the experiments that are due, by that count
        self._is_first, self._has_looked = True, False
        self._update: UpdateCheck | None = None
        self.obstacle: str | None = None  # why no step can be audited
        self.is_due = True  # whether the step under way, or else the next, is audited

    def step_ended(self, step: int, is_skipped: bool) -> bool:
        """Return whether the next step is due."""
        if self.is_due:
            self._finish(step, is_skipped)
        self._count += 1
        self.is_due = self._count in self._plan
        return self.is_due

    def _finish(self, step: int, is_skipped: bool) -> None:
        (update, self._update), due = (self._update, None), self._plan.pop(self._count)
        if update is not None and is_skipped:
            self._record.leave_out(step, ["update"], "the update was skipped")
        elif update is not None:
            self._record.make(step, "update", _UPDATE, update)
        if not self._has_looked:
            reason = self.obstacle or "the update is made where its passes cannot run again, as in a graph"
            self._record.leave_out(step, [name for name in EXPERIMENTS if name in due], reason)
        self._has_looked = False

    def _add(self, steps_on: int, experiments: Collection[str]) -> None:
        if experiments:
            self._plan.setdefault(self._count + steps_on, set()).update(experiments)

    def before_update(
        self, step: int, ranks: Ranks, scale: Lazy[float | None], unclipped: Lazy[float | None], is_left_out: bool
    ) -> None:
        self._has_looked, due = True, self._plan[self._count]
        with PAUSE():
            lab, obstacle = self._lab(step, ranks, now(scale), is_left_out)
            if obstacle is not None and self._is_first and self._count < (_MOST_POSTPONED if now(scale) else 1):
                self._add(1, due)
                self._record.leave_out(step, ["again"], f"{obstacle}, so the audit waits for the next step")
                return
            skipped = [name for name in EXPERIMENTS if name in due and name in self._skipped]
            self._record.leave_out(step, skipped if self._is_first else (), "the setting skips it")
            due = due - set(skipped) - (self._record.failed - {"again"} if ranks.size == 1 else set())
            if lab is None:
                self._record.leave_out(step, [name for name in PARTS if name in due], obstacle or "")
            else:
                lab.unclipped_norm, lab.may_leave_traces, lab.is_first = now(unclipped), self._is_trial, self._is_first
                self._experiment(lab, due)
            if "update" in due:
                self._prepare_update(step)
            self._plan_on(step, ranks, lab is not None and bool(lab.subject.draws))

    def _lab(self, step: int, ranks: Ranks, scale: float | None, is_left_out: bool) -> tuple[Lab | None, str | None]:
        """Return the lab, or why some rank has none. This is where the ranks meet."""
        lab, obstacle = None, None
        try:
            passes = self._replayer.passes_of([self._source])
            if obstacle := next(filter(None, [kept.obstacle for kept in passes] or [NO_PASS]), None):
                raise ReplayError(obstacle)
            lab = Lab(self._replayer.subject(self._source), ranks, self._record.rank, step, scale or 1.0, self._notes)
            has_loss = all(math.isfinite(now(kept.loss) or 0.0) for kept in passes)
            gradients = (weight.applied for weight in lab.subject.weights if lab.ops.type_name(weight.applied))
            lab.is_finite = has_loss and all(lab.ops.sketch(gradient).is_finite for gradient in gradients)
            if scale and has_loss and not lab.is_finite and self._count < _MOST_POSTPONED:
                raise NotChecked("the loss scaler's gradient has overflowed")
            if is_left_out:
                raise NotChecked("bad_step has left the update out")
        except own_faults() as error:  # the rows say so
            obstacle = str(error) if isinstance(error, ReplayError) else words_for(error)
        if ranks.any(obstacle is not None, IN_A_STEP):
            return None, next(filter(None, ranks.share(obstacle)), obstacle)
        return lab, None

    def _experiment(self, lab: Lab, due: set[str]) -> None:
        def make(part: Callable[[Lab], str], experiment: str) -> str:
            with lab.together():
                if not lab.is_finite and experiment not in ("again", "precision", "registration"):
                    raise NotChecked("the step has NaN or Inf")
                if lab.notes.is_noisy and experiment not in ("again", "registration"):
                    raise NotChecked("replays differ from each other, so no change can be measured")
                return part(lab)

        for experiment in (name for name in PARTS if name in due):
            for title, part in PARTS[experiment].items():
                if self._is_first or experiment != "generation" or title == _ROLLOUTS:
                    self._record.make(lab.step, experiment, title, partial(make, part, experiment))

    def _prepare_update(self, step: int) -> None:
        try:
            self._update = self._replayer.update_check(self._source)
        except own_faults() as error:  # the row says so
            self._record.leave_out(step, ["update"], str(error) if isinstance(error, ReplayError) else words_for(error))

    def _plan_on(self, step: int, ranks: Ranks, has_rollouts: bool) -> None:
        notes = self._notes
        wishes = (
            [*notes.to_repeat, *["generation"] * has_rollouts],
            notes.deviation is not None,
            notes.awaits_a_refresh,
            step,
        )
        repeats, deviations, caches, steps = zip(*ranks.share(wishes), strict=True)
        repeated = {name for names in repeats for name in names}
        notes.to_repeat, notes.awaits_a_refresh = set(), False
        if self._is_first:
            self._add(AUDITED_STEPS - 1, {"update", *repeated})
        elif any(caches):
            self._add(1, ["slope"])
        if any(deviations):
            self._add(1, ["again"])
        if self._every is not None:
            self._add(self._every - steps[0] % self._every, ["again"])
        self._is_first = False
