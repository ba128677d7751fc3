"""What recording costs a run. `every="auto"` goes by that, and without it the user is told once if it is high."""

import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from trainprobe.core.errors import say
from trainprobe.core.selection import Pace
from trainprobe.core.source import DeviceTimer

BUDGET = 0.02  # of a step's time, under `every="auto"`
LONGEST_INTERVAL = 1024
NOTICED_SHARE, NOTICED_STEP_S = 0.05, 0.05
_WARM_UP = 2  # recorded steps, which make the plan and check the back end
_ENOUGH, _TIMED_EVERY = 5, 64  # without `auto`: so many recorded steps are timed, and from then on one in so many
_ROW_S = 1e-6  # what a row costs the writer's thread, about


class Stopwatch:
    """Adds up our own time in one step, on the host and on the device."""

    def __init__(self, device: DeviceTimer | None) -> None:
        self.device, self.host_s, self.rows = device, 0.0, 0
        self._depth, self._began = 0, 0.0

    def start(self, on_device: bool = True) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began = time.perf_counter()
            if on_device and self.device is not None:
                self.device.mark()

    def stop(self, on_device: bool = True) -> None:
        self._depth -= 1
        if not self._depth:
            if on_device and self.device is not None:
                self.device.mark()
            self.host_s += time.perf_counter() - self._began

    def seconds(self) -> float | None:
        """Return None while the device is behind. Its spans hold the time in which it waits for the host."""
        on_device = 0.0 if self.device is None else self.device.seconds()
        return None if on_device is None else max(self.host_s, on_device) + self.rows * _ROW_S


@dataclass
class _Costs:
    """What the recorded steps of one optimizer have cost."""

    recorded: int = 0
    running: deque[Stopwatch] = field(default_factory=lambda: deque(maxlen=16))
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_ENOUGH))
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=16))  # of steps, less our time on the host


class Pacer:
    def __init__(self) -> None:
        self.pace = Pace()
        self._has_spoken = False
        self._costs: dict[str, _Costs] = defaultdict(_Costs)
        self._conditions: object = None

    def step_ended(
        self, optimizer: str, duration_s: float, stopwatch: Stopwatch | None, spacing: int | None, conditions: object
    ) -> bool:
        """Return whether the next step is to be timed.

        `stopwatch` is there if this one was timed and had its tensors recorded. `spacing` is None under `auto`, and 0
        if the cost does not count for now. What was measured under other `conditions` is forgotten.
        """
        if conditions != self._conditions:
            self._conditions, self.pace.interval = conditions, 1
            self._costs.clear()
        if spacing is not None and (self._has_spoken or not spacing):
            return False
        costs = self._costs[optimizer]
        costs.durations += (duration_s if stopwatch is None else max(duration_s - stopwatch.host_s, 1e-9),)
        if stopwatch is not None:
            costs.recorded += 1
            costs.running += [stopwatch] * (costs.recorded > _WARM_UP)
        while costs.running and (seconds := costs.running[0].seconds()) is not None:
            costs.running.popleft()
            costs.seconds.append(seconds)
            if spacing is None:
                self._set_interval()
            elif len(costs.seconds) == _ENOUGH:
                self._notice(spacing, statistics.median(costs.durations))
        if spacing is None:
            return True
        costs.recorded += stopwatch is None and costs.recorded >= _WARM_UP + _ENOUGH
        return duration_s > NOTICED_STEP_S and (
            costs.recorded < _WARM_UP + _ENOUGH or not costs.recorded % _TIMED_EVERY
        )

    def _share(self) -> float:
        """Return what a recorded step costs, as a share of a step without us."""
        measured = [costs for costs in self._costs.values() if costs.seconds]
        return sum(statistics.median_low(costs.seconds) / statistics.median(costs.durations) for costs in measured)

    def _set_interval(self) -> None:
        """Choose a power of two, so that ranks which choose differently still have steps in common."""
        needed, interval = self._share() / BUDGET, self.pace.interval
        while interval < min(needed, LONGEST_INTERVAL):
            interval *= 2
        while interval > max(2.5 * needed, 1):  # with some slack, or noise would change it all the time
            interval //= 2
        self.pace.interval = interval

    def _notice(self, spacing: int, step_s: float) -> None:
        if step_s > NOTICED_STEP_S and (share := self._share() / spacing) > NOTICED_SHARE:
            self._has_spoken = True
            say(
                f"recording adds about {share:.0%} to a step of {1000 * step_s:,.0f} ms. "
                f'Set every="auto" to keep that under {BUDGET:.0%}: each step still gets its row, batches and loss.'
            )
