"""The exporter to Weights & Biases.

Each `log` advances the run's step, and W&B then drops what the program logs for an earlier one. So nothing is committed
here while the program may log: values join the program's next row, and have their own step as their axis.
"""

import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from trainprobe.core.patch import intercept
from trainprobe.core.schema.findings import Finding
from trainprobe.exporters.base import Destination
from trainprobe.exporters.tracker import Point, Tracker

_COLUMNS = ["attempt", "rank", "optimizer", "step", "severity", "rule", "name", "message", "advice"]
_PEAKS = ("loss", "grad_norm", "grad_norm_before_clip")
_MOST_RECENT_POINTS = 10_000  # steps


class WandbExporter(Tracker):
    """Sends the main curves and the findings to the program's W&B run."""

    kind = "wandb"

    def open(self, destination: Destination) -> None:
        super().open(destination)
        self._alerted = 0
        self._run: Any = None
        self._unfinished_run: Any = None
        self._undo, self._is_hooked, self._is_closed = ExitStack(), False, False
        self.current_run()

    def current_run(self) -> Any:
        """Return the program's open W&B run, or None. For a new run, reset the state."""
        run_class = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", None)
        if run_class is not None and not self._is_hooked:
            # `finish` and `__exit__` both end there. A `with` block has looked `__exit__` up before it could be hooked.
            ending = "_finish" if hasattr(run_class, "_finish") else "finish"
            self._undo.callback(intercept(run_class, ending, self._around_finish))
            self._is_hooked = True
        run = getattr(sys.modules.get("wandb"), "run", None) or self._unfinished_run or _newest_run()
        run = None if getattr(run, "_is_finished", False) else run
        if run is not None and run is not self._run:
            self._run = self._unfinished_run = run
            self._wandb_step, self._defined_prefixes = None, set[str]()
            self._recent_points, self._peaks = deque[Point](maxlen=_MOST_RECENT_POINTS), dict[str, float]()
        return run

    def send_points(self, run: Any, points: list[Point]) -> None:
        """Add the latest values, and the peaks of the loss and gradient norms, to the run's uncommitted row.

        In a run that several processes share, each step is logged as a row of its own instead.
        """
        for prefix in {point.prefix for point in points} - self._defined_prefixes:
            self._defined_prefixes.add(prefix)
            for key in ("lr", "loss_scale", *_PEAKS, *(f"{key}_peak" for key in _PEAKS)):
                run.define_metric(prefix + key, step_metric=f"{prefix}step")
        if _is_shared(run):
            for point in points:
                run.log(_metrics_of(point))
            return
        if self._wandb_step != (row := run.step):
            self._wandb_step, self._peaks = row, {}
        values: dict[str, Any] = {}
        for point in points:
            values |= _metrics_of(point)
            for key in (key for key in _PEAKS if key in point.values):  # a row may stand for several steps
                name, value = f"{point.prefix}{key}_peak", point.values[key]
                self._peaks[name] = value if math.isnan(value) else max(self._peaks.get(name, value), value)
        self._recent_points += points
        run.log(values | self._peaks, commit=False)

    def send_findings(self, run: Any, new_findings: list[Finding]) -> None:
        """Send a W&B alert for each new warning or error, and log all findings as a table and in the run's summary."""
        for finding in (finding for finding in self.findings[self._alerted :] if finding.severity != "info"):
            title, text = f"trainprobe: {finding.rule}"[:64], f"{finding.line}. {finding.advice}"[:4096]
            run.alert(title, text, "ERROR" if finding.severity == "error" else "WARN", wait_duration=1)
        self._alerted = len(self.findings)  # if the table fails, the findings are given again
        rows = [[getattr(finding, key) for key in _COLUMNS] for finding in self.findings]
        run.summary["trainprobe/findings"] = list(map(str, self.findings))
        run.log({"trainprobe/findings_table": sys.modules["wandb"].Table(_COLUMNS, rows)}, commit=_is_shared(run))

    def close(self) -> None:
        """Send what is buffered. The hook on `finish` stays for as long as the W&B run is open."""
        try:
            super().close()
        finally:
            self._is_closed = True
            if self._unfinished_run is None:
                self._undo.close()

    def _around_finish(self, call: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Send the pending rows before the W&B run finishes. If the program logged no row, log one for each step."""
        with contextlib.suppress(Exception):
            self.destination.flush()
            if run is self._run:
                self._unfinished_run = None
                for point in self._recent_points.copy() if self._recent_points and not run.step else ():
                    run.log(_metrics_of(point))
        if self._is_closed and self._unfinished_run is None:
            self._undo.close()
        return call(run, *args, **kwargs)


def _metrics_of(point: Point) -> dict[str, float]:
    """Return a point's step and values by their full metric names."""
    return {point.prefix + key: value for key, value in {"step": point.step, **point.values}.items()}


def _newest_run() -> Any:
    """Return the last run that was started and has not ended. One of `reinit="create_new"` is never `wandb.run`."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return getattr(setup, "most_recent_active_run", None)


def _is_shared(run: Any) -> bool:
    """Return whether several processes log to the run. Such a run has no step that logging could advance."""
    return bool(run.settings.mode == "shared")
