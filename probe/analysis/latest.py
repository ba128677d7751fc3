"""The latest steps of a run, at a cost that does not grow with its length."""

import time
from dataclasses import dataclass, field

import pandas as pd

from trainprobe.analysis.diagnose.live_ranks import RankWatch
from trainprobe.analysis.run import Run
from trainprobe.analysis.stored_findings import findings_in, first_of_each_cause
from trainprobe.core.schema.findings import Finding
from trainprobe.exporters.store.liveness import State, state_of
from trainprobe.exporters.store.recovery import seal_killed

_WINDOW = 120  # steps
_MOST_TENSORS = 5
_NEVER = 1 << 62
_PRECEDENCE = State.RUNNING, State.KILLED, State.SILENT, State.FINISHED  # among the states of a job's ranks


@dataclass
class Latest:
    state: State = State.RUNNING
    steps: pd.DataFrame = field(default_factory=pd.DataFrame)  # of the lowest rank
    ranks: dict[int, int] = field(default_factory=dict)  # the last step of each
    idle_s: float | None = None
    findings: list[Finding] = field(default_factory=list)
    updates: list[tuple[str, float]] = field(default_factory=list)


class Follower:
    def __init__(self, run: Run) -> None:
        self._run, self._since = run, 0
        self._ranks: dict[int, int] = {}
        self._watch: RankWatch | None = None

    def look(self, is_last: bool = False) -> Latest:
        run, attempts = self._run, self._run.attempts()
        attempt = int(max([*attempts["attempt"], *(part.attempt for part in run._folder.parts()), 0]))
        if self._watch is None or attempt != self._watch.attempt:
            if self._watch is not None:
                self._watch.stop()
            self._watch, self._since, self._ranks = RankWatch(run, attempt), 0, {}
        # The state is taken first, so that the rows of a run that has ended are all there.
        states = {state_of(run.path, one) for one in run._folder.manifests() if one["attempt"] == attempt}
        latest = Latest(next((state for state in _PRECEDENCE if state in states), State.RUNNING))
        if latest.state is not State.RUNNING:
            seal_killed(run.path)
        if is_last or latest.state is not State.RUNNING:
            self._watch.stop(wait=True)
        steps = run.steps(range(self._since, _NEVER), attempt=attempt)
        stored = findings_in(run._scan("findings", attempt=attempt))
        latest.findings = first_of_each_cause([*stored, *self._watch.findings])
        if steps.empty:
            return latest
        self._ranks |= dict(zip(steps["rank"].tolist(), steps["step"].tolist(), strict=True))
        latest.ranks, latest.steps = (
            dict(self._ranks),
            steps[steps["rank"] == steps["rank"].min()].groupby("optimizer").tail(_WINDOW),
        )
        latest.idle_s = None if steps["time"].isna().all() else max(time.time() - float(steps["time"].max()), 0)
        self._since, last = int(latest.steps["step"].min()), latest.steps.iloc[-1]
        signals = run.signals(steps=int(last["step"]), rank=int(last["rank"]), attempt=attempt).dropna(
            subset="update_ratio"
        )
        top = signals.nlargest(_MOST_TENSORS, "update_ratio")
        latest.updates = list(zip(top["name"].tolist(), top["update_ratio"].tolist(), strict=True))
        return latest
