"""Weights & Biases.

Each `log` moves the run's step on, and W&B then drops what the program logs for an earlier one. So nothing is
committed here while the program may log: values join its next row, and have their own step as their axis.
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
_MOST_KEPT = 10_000  # steps


class WandbExporter(Tracker):
    kind = "wandb"

    def open(self, destination: Destination) -> None:
        super().open(destination)
        self._run: Any = None
        self._unfinished: Any = None
        self._undo = ExitStack()
        self.current_run()

    def current_run(self) -> Any:
        run = getattr(sys.modules.get("wandb"), "run", None) or self._unfinished or _newest_run()
        if run is not None and run is not self._run:
            self._undo.close()
            self._run = self._unfinished = run
            self._row, self._prefixes = None, set[str]()
            self._kept, self._peaks = deque[Point](maxlen=_MOST_KEPT), dict[str, float]()
            for ending in ("finish", "__exit__"):
                self._undo.callback(intercept(type(run), ending, self._around_finish))
        return run

    def send_points(self, run: Any, points: list[Point]) -> None:
        for prefix in {point.prefix for point in points} - self._prefixes:
            self._prefixes.add(prefix)
            for key in ("lr", "loss_scale", *_PEAKS, *(f"{key}_peak" for key in _PEAKS)):
                run.define_metric(prefix + key, step_metric=f"{prefix}step")
        if _is_shared(run):
            for point in points:
                run.log(_named(point))
            return
        if self._row != (row := run.step):
            self._row, self._peaks = row, {}
        values: dict[str, Any] = {}
        for point in points:
            values |= _named(point)
            for key in (key for key in _PEAKS if key in point.values):  # a row may stand for several steps
                name, value = f"{point.prefix}{key}_peak", point.values[key]
                self._peaks[name] = value if math.isnan(value) else max(self._peaks.get(name, value), value)
        self._kept += points
        run.log(values | self._peaks, commit=False)

    def send_findings(self, run: Any, news: list[Finding]) -> None:
        for finding in (finding for finding in news if finding.severity != "info"):
            title, text = f"trainprobe: {finding.rule}"[:64], f"{finding.line}. {finding.advice}"[:4096]
            run.alert(title, text, "ERROR" if finding.severity == "error" else "WARN", wait_duration=1)
        rows = [[getattr(finding, key) for key in _COLUMNS] for finding in self.findings]
        run.summary["trainprobe/findings"] = list(map(str, self.findings))
        run.log({"trainprobe/findings_table": sys.modules["wandb"].Table(_COLUMNS, rows)}, commit=_is_shared(run))

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._run is None or self.current_run() is not self._run:
                self._undo.close()

    def _around_finish(self, call: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Send what is left before the run ends. If the program has made no row, each step gets its own."""
        if run is self._run:
            with contextlib.suppress(Exception):
                self._undo.close()
                self.destination.flush()
                for point in self._kept.copy() if self._kept and not run.step else ():
                    run.log(_named(point))
            self._unfinished = None
        return call(run, *args, **kwargs)


def _named(point: Point) -> dict[str, float]:
    return {point.prefix + key: value for key, value in {"step": point.step, **point.values}.items()}


def _newest_run() -> Any:
    """Return the last run that was started and has not ended. One of `reinit="create_new"` is never `wandb.run`."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return getattr(setup, "most_recent_active_run", None)


def _is_shared(run: Any) -> bool:
    """Return whether several processes log to the run. It then has no step that a row of ours could move."""
    return bool(run.settings.mode == "shared")
