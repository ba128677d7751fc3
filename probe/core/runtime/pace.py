"""Measures the overhead of recording, to set the interval of `every="auto"` or else to warn once if it is high."""

import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from trainprobe.core.errors import say
from trainprobe.core.selection import Pace
from trainprobe.core.source import DeviceTimer

BUDGET = 0.02  # the overhead that `every="auto"` allows, as a share of a step's time
LONGEST_INTERVAL = 1024
# the user is told only if both the overhead and the step time exceed these
NOTICED_SHARE, NOTICED_STEP_S = 0.05, 0.05
_WARM_UP_STEPS = 2  # the first recorded steps make the plan and check the back end, so they do not count
# without `auto`: how many steps are timed at first, and the interval between timed steps after that
_TIMED_STEPS, _TIMED_EVERY = 5, 64
_WRITER_S_PER_ROW = 1e-6  # an estimate of the writer thread's time for one row


class Stopwatch:
    """Adds up the time that trainprobe itself takes in one step, on the host and on the device."""

    def __init__(self, device: DeviceTimer | None) -> None:
        self.device, self.host_s, self.rows = device, 0.0, 0
        self._depth, self._began = 0, 0.0

    def start(self, on_device: bool = True) -> None:
        """Begin a timed span. Calls may nest, and only the outermost pair counts."""
        self._depth += 1
        if self._depth == 1:
            self._began = time.perf_counter()
            if on_device and self.device is not None:
                self.device.mark()

    def stop(self, on_device: bool = True) -> None:
        """End a timed span, and add its host time to the total if it is the outermost."""
        self._depth -= 1
        if not self._depth:
            if on_device and self.device is not None:
                self.device.mark()
            self.host_s += time.perf_counter() - self._began

    def seconds(self) -> float | None:
        """Return the step's estimated overhead in seconds, or None if the device has not finished it.

        Host and device time are not added, since the device's spans include its waits for the host.
        """
        on_device = 0.0 if self.device is None else self.device.seconds()
        return None if on_device is None else max(self.host_s, on_device) + self.rows * _WRITER_S_PER_ROW


@dataclass
class _Costs:
    """The recent measurements of one optimizer's recording overhead and step time."""

    recorded: int = 0
    running: deque[Stopwatch] = field(default_factory=lambda: deque(maxlen=16))
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))
    # step times, less trainprobe's time on the host
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=16))


class Pacer:
    """Tracks the overhead of recording, to set the interval of `every="auto"` or to warn if it is high."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._has_warned = False
        self._costs: dict[str, _Costs] = defaultdict(_Costs)
        self._conditions: object = None

    def step_ended(
        self, optimizer: str, duration_s: float, stopwatch: Stopwatch | None, spacing: int | None, conditions: object
    ) -> bool:
        """Take in a step's duration and overhead, and adjust the interval or warn. Return whether to time the next
        step.

        `stopwatch` is given if this step was timed and had its tensors recorded. `spacing` is the interval between
        recorded steps: None under `auto`, and 0 if overhead is to be ignored for now. Measurements made under other
        `conditions` are forgotten.
        """
        if conditions != self._conditions:
            self._conditions, self.pace.interval = conditions, 1
            self._costs.clear()
        if spacing is not None and (self._has_warned or not spacing):
            return False
        costs = self._costs[optimizer]
        costs.durations += (duration_s if stopwatch is None else max(duration_s - stopwatch.host_s, 1e-9),)
        if stopwatch is not None:
            costs.recorded += 1
            costs.running += [stopwatch] * (costs.recorded > _WARM_UP_STEPS)
        while costs.running and (seconds := costs.running[0].seconds()) is not None:
            costs.running.popleft()
            costs.seconds.append(seconds)
            if spacing is None:
                self._set_interval()
            elif len(costs.seconds) == _TIMED_STEPS:
                self._warn_if_overhead_is_high(spacing, statistics.median(costs.durations))
        if spacing is None:
            return True
        costs.recorded += stopwatch is None and costs.recorded >= _WARM_UP_STEPS + _TIMED_STEPS
        return duration_s > NOTICED_STEP_S and (
            costs.recorded < _WARM_UP_STEPS + _TIMED_STEPS or not costs.recorded % _TIMED_EVERY
        )

    def _overhead_share(self) -> float:
        """Return the overhead of a recorded step, as a share of the step's time without trainprobe."""
        measured = [costs for costs in self._costs.values() if costs.seconds]
        return sum(statistics.median_low(costs.seconds) / statistics.median(costs.durations) for costs in measured)

    def _set_interval(self) -> None:
        """Set the interval between recorded steps so that the overhead stays within the budget.

        It is a power of two, so that ranks which choose differently still have steps in common.
        """
        needed, interval = self._overhead_share() / BUDGET, self.pace.interval
        while interval < min(needed, LONGEST_INTERVAL):
            interval *= 2
        while interval > max(2.5 * needed, 1):  # with some slack, or noise would change it all the time
            interval //= 2
        self.pace.interval = interval

    def _warn_if_overhead_is_high(self, spacing: int, step_s: float) -> None:
        """Print advice to set `every="auto"` if the steps are long enough to matter and the overhead is high."""
        if step_s > NOTICED_STEP_S and (share := self._overhead_share() / spacing) > NOTICED_SHARE:
            self._has_warned = True
            say(
                f"recording adds about {share:.0%} to a step of {1000 * step_s:,.0f} ms. "
                f'Set every="auto" to keep that under {BUDGET:.0%}: each step still gets its row, batches and loss.'
            )
