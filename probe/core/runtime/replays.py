"""What a session does with a step's passes just before its update: the side pass, and the guard against a bad step."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from trainprobe.core.errors import BadStep
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.replay.incident import Runner, reason_of
from trainprobe.core.replay.passes import Replayer
from trainprobe.core.replay.ranks import IN_A_STEP, Ranks, Terms, leaving_on_failure
from trainprobe.core.replay.state import REPLAY
from trainprobe.core.runtime.guard import Guard, Incidents
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.schema.findings import Finding
from trainprobe.core.trial.trial import Trial


@dataclass(frozen=True)
class ReplayPlan:
    make_replayer: Callable[[MonitorContext, bool], Replayer]  # the flag is `side_pass`
    incidents: Incidents | None  # None unless `bad_step` is on
    side_pass: bool
    trial: Trial | None = None


class Replays:
    """One for each session that has either setting."""

    def __init__(self, plan: ReplayPlan, context: MonitorContext, tell: Callable[[Finding], None]) -> None:
        self._plan, self._context, self._tell = plan, context, tell
        self._replayer: Replayer | None = None
        self._undo = ExitStack()
        self._shown: Callable[[], object] = lambda: None  # the last pass that has had its side pass

    def join(self, recorder: Recorder) -> "OptimizerReplays":
        if self._replayer is None:
            self._replayer = self._plan.make_replayer(self._context, self._plan.side_pass)
            self._replayer.install(self._undo)
        incidents = self._plan.incidents
        guard = None if incidents is None else Guard(incidents, self._replayer, recorder, self._tell)
        side_pass = self._side_pass if self._plan.side_pass else None
        terms = Terms(None if incidents is None else incidents.settings["action"], self._plan.side_pass)
        return OptimizerReplays(self._replayer, recorder, terms, guard, side_pass, self._plan.trial)

    def close(self) -> None:
        self._replayer = None
        self._undo.close()

    def _side_pass(self, replayer: Replayer, ranks: Ranks) -> None:
        tracker = self._context.passes
        last = next(reversed(replayer.passes()), None)
        is_due = (
            tracker.follows_side_pass and tracker.awaits_module_calls and (last is None or last is not self._shown())
        )
        if not (ranks.any(is_due, IN_A_STEP) if ranks.in_lockstep else is_due):
            return
        runner = Runner(replayer, ranks, self._context.sources(), 1.0)
        self._shown = (lambda: None) if last is None else weakref.ref(last)
        tracker.start_again()
        try:
            with runner, REPLAY.running(is_side_pass=True):
                for one in runner.passes:
                    runner(one)
        except own_faults() as error:  # it becomes a gap
            tracker.omit("*", f"the side pass was not run: {reason_of(error)}")


class OptimizerReplays:
    def __init__(
        self,
        replayer: Replayer,
        recorder: Recorder,
        terms: Terms,
        guard: Guard | None,
        side_pass: Callable[[Replayer, Ranks], None] | None,
        trial: Trial | None,
    ) -> None:
        self._terms, self._trial = terms, trial
        self.replayer, self._recorder, self._guard, self._side_pass = replayer, recorder, guard, side_pass
        self._ranks: Ranks | None = None
        self.has_looked = self.has_left_out = False  # in the step under way
        recorder.is_guarded = guard is not None

    def before_update(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Whether to leave the update out. Only the first call in a step counts."""
        if self.has_looked:
            return False
        self.has_looked = True
        if self._ranks is None:
            self._ranks = Ranks(has_strangers=True, obstacle="the ranks could not meet")
            self._ranks = self.replayer.ranks(self._recorder.source, self._recorder.warn, self._terms)
            self._recorder.undo.callback(self._ranks.leave)
        with leaving_on_failure(self._ranks):
            if self._side_pass is not None:
                self._side_pass(self.replayer, self._ranks)
            if self._trial is not None:
                self._trial.before_update(self.replayer, self._recorder.source)
            self.has_left_out = self._guard is not None and self._guard.leaves_out(self._ranks, scale, unclipped)
        return self.has_left_out

    @property
    def stops(self) -> bool:
        return self._guard is not None and self._guard.error is not None

    def step_abandoned(self) -> None:
        self.has_looked = self.has_left_out = False

    def step_ended(self) -> BadStep | None:
        has_looked, self.has_looked, self.has_left_out = self.has_looked, False, False
        self.replayer.step_ended()
        if not has_looked and (ranks := self._ranks) is not None:
            if self._side_pass is not None and ranks.in_lockstep:
                ranks.leave("this rank has made a step without its side pass")
            elif self._guard is not None:
                self._guard.passed_unjudged(ranks)
        if self._guard is None:
            return None
        error, self._guard.error = self._guard.error, None
        return error
