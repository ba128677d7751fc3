"""What a session does with a step's passes just before its update: the side pass, `bad_step` and the audit."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import BadStep
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.pause import PAUSE
from trainprobe.core.runtime.hooks import StepHooks
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.runtime.session import Session
from trainprobe.replay.auditor import Auditor, AuditRecord
from trainprobe.replay.errors import reason_of
from trainprobe.replay.incident import ReplayRunner
from trainprobe.replay.judge import Incidents, StepJudge
from trainprobe.replay.passes import Replayer
from trainprobe.replay.ranks import IN_A_STEP, Ranks, Terms, leaving_on_failure
from trainprobe.replay.trial import Trial

_MOST_STEPS_AWAITED = 50  # steps of other optimizers, during which passes are kept for one whose audit is due


@dataclass(frozen=True)
class ReplayPlan:
    """Which of `bad_step`, `side_pass` and `audit` a session uses, and what they need."""

    make_replayer: Callable[[MonitorContext, bool], Replayer]  # the flag is `side_pass`
    settings: Settings
    incidents: Incidents | None  # None unless `bad_step` is on
    attempt: int
    rank: int
    trial: Trial | None

    @property
    def settings_on(self) -> list[str]:
        """The names of the replay settings that are turned on."""
        flags = {"bad_step": self.incidents, "side_pass": self.settings.side_pass or None, "audit": self.settings.audit}
        return [name for name, value in flags.items() if value is not None]

    @property
    def terms(self) -> Terms:
        """The settings on which all ranks must agree."""
        action = None if self.incidents is None else self.incidents.settings["action"]
        return Terms(action, self.settings.side_pass, self.settings.audit)


class Replays:
    """The session extension that sets up `bad_step`, `side_pass` and `audit` for each optimizer.

    It keeps the passes of every step or, if only `audit` is on, of the steps that are due.
    """

    def __init__(self, plan: ReplayPlan, session: Session, context: MonitorContext) -> None:
        self._plan, self._session, self._context = plan, session, context
        self._replayer = plan.make_replayer(context, plan.settings.side_pass)
        self._keeping, self._witnessing = _Switch(self._replayer.install), _Switch(self._replayer.witness)
        self._auditors = weakref.WeakKeyDictionary[Recorder, Auditor]()
        # the steps of all optimizers, and that count at each optimizer's last step
        self._steps, self._last_steps = 0, dict[str, int]()
        # a weak reference to the last pass that had a side pass
        self._last_side_passed: Callable[[], object] = lambda: None

    def join(self, hooks: StepHooks) -> None:
        """Put a gate before the optimizer's updates that runs the enabled replays, or warn if none can be put there."""
        plan, recorder, tell = self._plan, hooks.recorder, self._session.records.tell
        label, auditor = recorder.source.label, None
        if plan.settings.audit is not None:
            record = AuditRecord(label, plan.attempt, plan.rank, self._context.sink, tell)
            auditor = Auditor(plan.settings.audit, self._replayer, recorder.source, record, plan.trial is not None)
            self._auditors[recorder], self._last_steps[label] = auditor, self._steps
            recorder.is_audited = True
        if obstacle := hooks.gate_obstacle:
            names = " and ".join(plan.settings_on)
            recorder.warn(f"{names} {'are' if ' ' in names else 'is'} off for optimizer {label!r}: {obstacle}")
            if auditor is not None:
                auditor.obstacle = obstacle
            return
        judge = None if plan.incidents is None else StepJudge(plan.incidents, self._replayer, recorder, tell)
        side_pass = self._run_side_pass if plan.settings.side_pass else None
        self._switch_hooks()
        hooks.set_gate(OptimizerReplays(self._replayer, recorder, plan.terms, judge, side_pass, auditor))

    def step_ended(self, recorder: Recorder, step: int, is_skipped: bool) -> None:
        """Advance the optimizer's audit, and end a `trainprobe check` run once it has made enough steps."""
        if (auditor := self._auditors.get(recorder)) is not None:
            self._steps = self._last_steps[recorder.source.label] = self._steps + 1
            recorder.is_audited = auditor.step_ended(step, is_skipped)
            if recorder.is_audited or self._witnessing.is_on:
                self._switch_hooks()
        if (trial := self._plan.trial) is not None and trial.step_ended(recorder.source.label):
            self._session.stop()
            trial.finish()

    def _switch_hooks(self) -> None:
        """Install or remove the hooks that keep passes and that sketch them, as the settings and due audits need."""
        is_due = any(
            auditor.is_due and self._steps - self._last_steps[recorder.source.label] < _MOST_STEPS_AWAITED
            for recorder, auditor in self._auditors.items()
        )
        self._witnessing.set(False)
        self._keeping.set(is_due or self._plan.settings_on != ["audit"])
        self._witnessing.set(is_due)

    def close(self) -> None:
        self._witnessing.set(False)
        self._keeping.set(False)

    def _run_side_pass(self, ranks: Ranks) -> None:
        """Replay the step's passes eagerly if monitors still await module calls that compiled code has hidden."""
        tracker, last_pass = self._context.passes, next(reversed(self._replayer.passes()), None)
        is_due = (
            tracker.follows_side_pass
            and tracker.awaits_module_calls
            and (last_pass is None or last_pass is not self._last_side_passed())
        )
        if not (ranks.any(is_due, IN_A_STEP) if ranks.in_lockstep else is_due):
            return
        runner = ReplayRunner(self._replayer, ranks, self._context.sources(), 1.0)
        self._last_side_passed = (lambda: None) if last_pass is None else weakref.ref(last_pass)
        tracker.start_again()
        try:
            with runner, PAUSE(spares_modules=True):
                for step_pass in runner.passes:
                    runner(step_pass)
        except own_faults() as error:  # the error is recorded as a gap
            tracker.omit("*", f"the side pass was not run: {reason_of(error)}")


class _Switch:
    """Turns a set of hooks on and off."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install, self._undo, self.is_on = install, ExitStack(), False

    def set(self, is_on: bool) -> None:
        """Install the hooks or remove them, unless they are already in that state."""
        if is_on != self.is_on:
            self.is_on = is_on
            self._install(self._undo) if is_on else self._undo.close()


class OptimizerReplays:
    """The `UpdateGate` of one optimizer: runs the side pass, `bad_step` and the audit just before each update."""

    def __init__(
        self,
        replayer: Replayer,
        recorder: Recorder,
        terms: Terms,
        judge: StepJudge | None,
        side_pass: Callable[[Ranks], None] | None,
        auditor: Auditor | None,
    ) -> None:
        self._terms, self._auditor = terms, auditor
        self._replayer, self._recorder, self._judge, self._side_pass = replayer, recorder, judge, side_pass
        self._ranks: Ranks | None = None
        self.has_looked = self.has_left_out = False
        recorder.is_judged_before_update = judge is not None

    @property
    def is_needed(self) -> bool:
        """Whether any replay is to run in the step under way, or in the next."""
        return self._judge is not None or self._side_pass is not None or bool(self._auditor and self._auditor.is_due)

    def before_update(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Run the side pass, `bad_step` and any due audit, and return whether to skip the update.

        Only the first call in a step counts.
        """
        if self.has_looked:
            return False
        self.has_looked, recorder = True, self._recorder
        if self._ranks is None:
            self._ranks = Ranks(has_strangers=True, obstacle="the ranks could not meet")
            self._ranks = self._replayer.ranks(recorder.source, recorder.warn, self._terms)
            recorder.undo.callback(self._ranks.leave)
        with leaving_on_failure(self._ranks):
            if self._side_pass is not None:
                self._side_pass(self._ranks)
            self.has_left_out = self._judge is not None and self._judge.leaves_out(self._ranks, scale, unclipped)
            if self._auditor is not None and self._auditor.is_due:
                self._auditor.before_update(recorder.next_step or 0, self._ranks, scale, unclipped, self.has_left_out)
        return self.has_left_out

    @property
    def stops(self) -> bool:
        """Whether the step under way will end by raising `BadStep`."""
        return self._judge is not None and self._judge.error is not None

    def step_abandoned(self) -> None:
        self.has_looked = self.has_left_out = False

    def step_ended(self) -> BadStep | None:
        """Reset for the next step, and return the `BadStep` to raise, if any.

        If the step passed without `before_update`, release the ranks that wait for this one.
        """
        has_looked, self.has_looked, self.has_left_out = self.has_looked, False, False
        self._replayer.step_ended()
        if not has_looked and (ranks := self._ranks) is not None:
            if self._side_pass is not None and ranks.in_lockstep:
                ranks.leave("this rank has made a step without its side pass")
            elif self._judge is not None:
                self._judge.passed_unjudged(ranks)
        if self._judge is None:
            return None
        error, self._judge.error = self._judge.error, None
        return error
