"""Rules on speed: waiting for the DataLoader, and a drop in throughput."""

import statistics
from collections import deque
from dataclasses import dataclass

from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import StepRow
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView


@dataclass
class InputBound(Rule):
    id = "input_bound"
    order = 962
    advice = "Give the loader more workers, pin its memory, or prepare the samples ahead of time."
    least_steps = 12
    explains = frozenset({"throughput_drop"})
    sees_skipped = of_process = True

    share: float = 0.5
    seconds: float = 0.005
    steps: int = 12

    def __post_init__(self) -> None:
        self._recent = deque[tuple[float, float]](maxlen=self.steps)

    def skim(self, block: StepBlock) -> bool:
        """Return True, and clear the window of recent waits, if no step in the block waited long for its input."""
        if any((row.data_wait_s or 0.0) >= self.seconds for row in block.rows):
            return False
        self._recent.clear()
        return True

    def check(self, step: StepView) -> Finding | None:
        """Report a run that spends at least `share` of its time waiting for the DataLoader."""
        wait = step.row.data_wait_s
        if wait is None or wait < self.seconds:
            # Workers that cannot keep up hand over several batches at once, so that only some steps wait.
            self._recent.append((wait or 0.0, step.row.duration_s))
            return None
        self._recent.append((wait, step.row.duration_s))
        waits = sorted(step_wait for step_wait, _ in self._recent)
        # The longest wait is left out: it may be for the workers to start.
        waited, spent = sum(waits[:-1]), sum(duration for _, duration in self._recent) - waits[-1]
        if len(waits) < self.steps or waited < max(self.share * spent, self.seconds * (len(waits) - 1)):
            return None
        message = f"the run waits for its input: the loader takes {waited / spent:.0%} of each step's time"
        return self.finding(step, message, scope="batch", share=waited / spent, data_wait_s=waited / (len(waits) - 1))


@dataclass
class ThroughputDrop(Rule):
    id = "throughput_drop"
    order = 964
    advice = (
        "Look for another job on the machine, a device that throttles, swapping, or work that grows with each step."
    )
    least_steps = 40
    sees_skipped = of_process = provisional = True

    factor: float = 1.5
    seconds: float = 0.02  # by which a step must be longer
    steps: int = 20

    def __post_init__(self) -> None:
        self._window: list[StepRow] = []
        self._best: tuple[float, float] | None = None  # the least median time of a unit of work, and of a step

    def forget_tensors(self) -> None:
        """Restart the timing baseline, since recording other tensors changes the time of a step."""
        self.__post_init__()

    def skim(self, block: StepBlock) -> bool:
        """Return True if every step in the block is too short to matter, and add them to the timing window."""
        if any(row.duration_s >= self.seconds for row in block.rows):
            return False
        for row in block.rows[:-1]:
            self._add_to_window(row)
        return True

    def _add_to_window(self, row: StepRow) -> tuple[float, float, float] | None:
        """Add a step to the timing window, and return the window's timings if it is full, or else None.

        They are the lower-quartile time per token, sample or step, the best median of that so far, and the median step
        time.
        """
        self._window.append(row)
        if len(self._window) < self.steps:
            return None
        rows, self._window = self._window, []
        costs = sorted(window_row.duration_s / (window_row.tokens or window_row.samples or 1) for window_row in rows)
        latest = statistics.median(costs), statistics.median(window_row.duration_s for window_row in rows)
        self._best = min(self._best or latest, latest)
        return costs[len(costs) // 4], self._best[0], latest[1]

    def check(self, step: StepView) -> Finding | None:
        """Report throughput that has been `factor` below its best for a window of `steps` steps."""
        if step.batch.tensors or (step.previous is not None and step.previous.row.monitors != step.row.monitors):
            self.__post_init__()  # other layers train, or other monitors record
        self._latest = self._add_to_window(step.row)
        if self._latest is None or self._best is None:
            return None
        cost, best, duration = self._latest
        if cost < self.factor * best or duration < max(self._best[1] + self.seconds, 1.2 * self._best[1]):
            return None
        unit = "tokens" if step.row.tokens else "samples" if step.row.samples else "steps"
        message = (
            f"throughput has dropped from {1 / best:,.4g} to {1 / cost:,.4g} {unit} a second, for {self.steps} steps"
        )
        return self.finding(step, message, before=1 / best, now=1 / cost)

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once throughput is back within 10% of its best."""
        is_back = self._latest is not None and self._latest[0] < 1.1 * self._latest[1]
        return "throughput is back where it was" if is_back else None
