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

AUDITED_STEPS = 4  # the last is audited again: by then, zero-initialised layers have moved and the optimizer has state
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
    """Writes the verdicts of one optimizer's experiments to the sink, and reports a finding for each failure."""

    optimizer: str
    attempt: int
    rank: int
    sink: Sink
    tell: Callable[[Finding], None]
    failed: set[str] = field(default_factory=set)  # the names of the experiments that have failed

    def run_part(self, step: int, experiment: str, part: str, verdict: Callable[[], str]) -> None:
        """Run one part of an experiment by calling `verdict`, and write a row: passed, failed or not checked."""
        try:
            with np.errstate(all="ignore"):
                outcome, reason = PASSED, verdict()
        except Failed as failure:
            outcome, reason = FAILED, str(failure)
            self._report_failure(step, experiment, failure)
        except ReplayError as obstacle:
            outcome, reason = NOT_CHECKED, str(obstacle)
        except own_faults() as error:  # the error is reported in the audit's row
            outcome, reason = NOT_CHECKED, words_for(error)
        self.sink.audited(AuditRow(self.optimizer, step, experiment, part, outcome, reason))

    def record_not_checked(self, step: int, experiments: Collection[str], reason: str) -> None:
        """Write a "not checked" row with `reason` for every part of the given experiments."""
        for experiment in experiments:
            for part in PARTS.get(experiment, [_UPDATE]):
                self.sink.audited(AuditRow(self.optimizer, step, experiment, part, NOT_CHECKED, reason))

    def _report_failure(self, step: int, experiment: str, failure: Failed) -> None:
        """Mark the experiment as failed, and report the failure as a warning finding."""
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
    """Return the reason to record for an experiment that raised an unexpected error."""
    return "the experiment ran out of memory" if is_out_of_memory(error) else f"the experiment raised {describe(error)}"


class Auditor:
    """Schedules and runs the audit's experiments for one optimizer.

    All ranks reach the same schedule, since they count steps from the same start and agree on every addition.
    """

    def __init__(
        self, settings: Mapping[str, Any], replayer: Replayer, source: Source, record: AuditRecord, is_trial: bool
    ) -> None:
        self._replayer, self._source, self._record, self._is_trial = replayer, source, record, is_trial
        self._every, self._skipped = settings.get("every"), settings.get("skip", ())
        self._notes, self._steps_ended = Notes(), 0
        self._schedule: dict[int, set[str]] = {0: set(EXPERIMENTS)}  # the due experiments, by the count of ended steps
        self._is_first, self._has_seen_update = True, False
        self._update: UpdateCheck | None = None
        self.obstacle: str | None = None  # why no step can be audited
        self.is_due = True  # whether the step under way, or else the next, is audited

    def step_ended(self, step: int, is_skipped: bool) -> bool:
        """Finish the step's audit if it had one, and return whether the next step is to be audited."""
        if self.is_due:
            self._finish_audited_step(step, is_skipped)
        self._steps_ended += 1
        self.is_due = self._steps_ended in self._schedule
        return self.is_due

    def _finish_audited_step(self, step: int, is_skipped: bool) -> None:
        """Check the optimizer's update against its formula, and record what could not be checked in this step."""
        (update, self._update), due = (self._update, None), self._schedule.pop(self._steps_ended)
        if update is not None and is_skipped:
            self._record.record_not_checked(step, ["update"], "the update was skipped")
        elif update is not None:
            self._record.run_part(step, "update", _UPDATE, update)
        if not self._has_seen_update:
            reason = self.obstacle or "the update is made where its passes cannot run again, as in a graph"
            self._record.record_not_checked(step, [name for name in EXPERIMENTS if name in due], reason)
        self._has_seen_update = False

    def _schedule_in(self, steps_ahead: int, experiments: Collection[str]) -> None:
        """Schedule the experiments for the step that comes `steps_ahead` steps after this one."""
        if experiments:
            self._schedule.setdefault(self._steps_ended + steps_ahead, set()).update(experiments)

    def before_update(
        self, step: int, ranks: Ranks, scale: Lazy[float | None], unclipped: Lazy[float | None], is_left_out: bool
    ) -> None:
        """Run the experiments that are due in this step, prepare the check of its update, and schedule later audits.

        The first audit is postponed if the step cannot be replayed, as while a loss scaler overflows.
        """
        self._has_seen_update, due = True, self._schedule[self._steps_ended]
        with PAUSE():
            lab, obstacle = self._open_lab(step, ranks, now(scale), is_left_out)
            if obstacle is not None and self._is_first and self._steps_ended < (_MOST_POSTPONED if now(scale) else 1):
                self._schedule_in(1, due)
                self._record.record_not_checked(step, ["again"], f"{obstacle}, so the audit waits for the next step")
                return
            skipped = [name for name in EXPERIMENTS if name in due and name in self._skipped]
            self._record.record_not_checked(step, skipped if self._is_first else (), "the setting skips it")
            due = due - set(skipped) - (self._record.failed - {"again"} if ranks.size == 1 else set())
            if lab is None:
                self._record.record_not_checked(step, [name for name in PARTS if name in due], obstacle or "")
            else:
                lab.unclipped_norm, lab.may_leave_traces, lab.is_first = now(unclipped), self._is_trial, self._is_first
                self._run_experiments(lab, due)
            if "update" in due:
                self._prepare_update(step)
            self._schedule_follow_ups(step, ranks, lab is not None and bool(lab.subject.draws))

    def _open_lab(
        self, step: int, ranks: Ranks, scale: float | None, is_left_out: bool
    ) -> tuple[Lab | None, str | None]:
        """Return the step's `Lab`, or None and the reason why some rank cannot replay the step. All ranks call this."""
        lab, obstacle = None, None
        try:
            passes = self._replayer.passes_of([self._source])
            if obstacle := next(filter(None, [step_pass.obstacle for step_pass in passes] or [NO_PASS]), None):
                raise ReplayError(obstacle)
            lab = Lab(self._replayer.subject(self._source), ranks, self._record.rank, step, scale or 1.0, self._notes)
            has_loss = all(math.isfinite(now(step_pass.loss) or 0.0) for step_pass in passes)
            gradients = (weight.applied for weight in lab.subject.weights if lab.ops.type_name(weight.applied))
            lab.is_finite = has_loss and all(lab.ops.sketch(gradient).is_finite for gradient in gradients)
            if scale and has_loss and not lab.is_finite and self._steps_ended < _MOST_POSTPONED:
                raise NotChecked("the loss scaler's gradient has overflowed")
            if is_left_out:
                raise NotChecked("bad_step has left the update out")
        except own_faults() as error:  # the error is reported in the audit's rows
            obstacle = str(error) if isinstance(error, ReplayError) else words_for(error)
        if ranks.any(obstacle is not None, IN_A_STEP):
            return None, next(filter(None, ranks.share(obstacle)), obstacle)
        return lab, None

    def _run_experiments(self, lab: Lab, due: set[str]) -> None:
        """Run each part of the due experiments, and record its verdict."""

        def run_part(experiment_part: Callable[[Lab], str], experiment: str) -> str:
            """Run one part together with the other ranks, unless NaN, Inf or noisy replays make it meaningless."""
            with lab.together():
                if not lab.is_finite and experiment not in ("again", "precision", "registration"):
                    raise NotChecked("the step has NaN or Inf")
                if lab.notes.is_noisy and experiment not in ("again", "registration"):
                    raise NotChecked("replays differ from each other, so no change can be measured")
                return experiment_part(lab)

        for experiment in (name for name in PARTS if name in due):
            for title, experiment_part in PARTS[experiment].items():
                if self._is_first or experiment != "generation" or title == _ROLLOUTS:
                    self._record.run_part(lab.step, experiment, title, partial(run_part, experiment_part, experiment))

    def _prepare_update(self, step: int) -> None:
        """Sample the weights, gradients and optimizer state, so that the update can be checked once it is made."""
        try:
            self._update = self._replayer.update_check(self._source)
        except own_faults() as error:  # the error is reported in the audit's row
            self._record.record_not_checked(
                step, ["update"], str(error) if isinstance(error, ReplayError) else words_for(error)
            )

    def _schedule_follow_ups(self, step: int, ranks: Ranks, has_rollouts: bool) -> None:
        """Agree with the other ranks on which experiments to repeat in later steps, and schedule those."""
        notes = self._notes
        requests = (
            [*notes.to_repeat, *["generation"] * has_rollouts],
            notes.deviation is not None,
            notes.awaits_a_refresh,
            step,
        )
        repeats, deviations, cache_waits, steps = zip(*ranks.share(requests), strict=True)
        repeated = {name for names in repeats for name in names}
        notes.to_repeat, notes.awaits_a_refresh = set(), False
        if self._is_first:
            self._schedule_in(AUDITED_STEPS - 1, {"update", *repeated})
        elif any(cache_waits):
            self._schedule_in(1, ["slope"])
        if any(deviations):
            self._schedule_in(1, ["again"])
        if self._every is not None:
            self._schedule_in(self._every - steps[0] % self._every, ["again"])
        self._is_first = False
