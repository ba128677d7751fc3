"""The latest steps of a run, for `trainprobe watch`. Reading them costs no more as the run gets longer."""

import time
from dataclasses import dataclass, field

import pandas as pd

from trainprobe.analysis.diagnose.live_ranks import RankWatch
from trainprobe.analysis.run import Run
from trainprobe.analysis.stored_findings import findings_in, first_of_each_cause
from trainprobe.core.schema.findings import Finding
from trainprobe.exporters.store.liveness import State, state_of
from trainprobe.exporters.store.recovery import seal_killed

_WINDOW_STEPS = 120
_MOST_TENSORS = 5
_BEYOND_ANY_STEP = 1 << 62
# A job's state is the first of these that any of its ranks has.
_STATE_PRECEDENCE = State.RUNNING, State.KILLED, State.SILENT, State.FINISHED


@dataclass
class Latest:
    """A snapshot of a run's last attempt. `updates` has the tensors with the largest update ratio in the last step."""

    state: State = State.RUNNING
    steps: pd.DataFrame = field(default_factory=pd.DataFrame)  # of the lowest rank
    ranks: dict[int, int] = field(default_factory=dict)  # each rank's last step
    idle_s: float | None = None
    findings: list[Finding] = field(default_factory=list)
    updates: list[tuple[str, float]] = field(default_factory=list)


class Follower:
    """Polls a run that may still be training, and compares its ranks in a background thread."""

    def __init__(self, run: Run) -> None:
        self._run, self._window_start = run, 0
        self._last_step_by_rank: dict[int, int] = {}
        self._rank_watch: RankWatch | None = None

    def look(self, is_last: bool = False) -> Latest:
        """Return a snapshot of the last attempt: its state, recent steps, findings and largest updates.

        With `is_last`, or once the run has ended, first wait for the comparison of its ranks to finish.
        """
        run, attempts = self._run, self._run.attempts()
        attempt = int(max([*attempts["attempt"], *(part.attempt for part in run._folder.parts()), 0]))
        if self._rank_watch is None or attempt != self._rank_watch.attempt:
            if self._rank_watch is not None:
                self._rank_watch.stop()
            self._rank_watch, self._window_start, self._last_step_by_rank = RankWatch(run, attempt), 0, {}
        # The state is taken first, so that the rows of a run that has ended are all there.
        states = {
            state_of(run.path, manifest) for manifest in run._folder.manifests() if manifest["attempt"] == attempt
        }
        latest = Latest(next((state for state in _STATE_PRECEDENCE if state in states), State.RUNNING))
        if latest.state is not State.RUNNING:
            seal_killed(run.path)
        if is_last or latest.state is not State.RUNNING:
            self._rank_watch.stop(wait=True)
        steps = run.steps(range(self._window_start, _BEYOND_ANY_STEP), attempt=attempt)
        stored_findings = findings_in(run._scan("findings", attempt=attempt))
        latest.findings = first_of_each_cause([*stored_findings, *self._rank_watch.findings])
        if steps.empty:
            return latest
        self._last_step_by_rank |= dict(zip(steps["rank"].tolist(), steps["step"].tolist(), strict=True))
        latest.ranks, latest.steps = (
            dict(self._last_step_by_rank),
            steps[steps["rank"] == steps["rank"].min()].groupby("optimizer").tail(_WINDOW_STEPS),
        )
        latest.idle_s = None if steps["time"].isna().all() else max(time.time() - float(steps["time"].max()), 0)
        self._window_start, last_row = int(latest.steps["step"].min()), latest.steps.iloc[-1]
        signals = run.signals(steps=int(last_row["step"]), rank=int(last_row["rank"]), attempt=attempt).dropna(
            subset="update_ratio"
        )
        largest_updates = signals.nlargest(_MOST_TENSORS, "update_ratio")
        latest.updates = list(
            zip(largest_updates["name"].tolist(), largest_updates["update_ratio"].tolist(), strict=True)
        )
        return latest
