"""The base of the exporters to experiment trackers, which send a few curves and all findings to the user's run."""

import contextlib
from collections import deque
from typing import Any, NamedTuple

import pyarrow as pa

from trainprobe.core.schema.findings import Finding, finding_from
from trainprobe.exporters.base import Destination, Exporter

_CURVES = ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale")
_MOST_WAITING = 10_000  # steps


class Point(NamedTuple):
    """One optimizer's curve values in one step, with the prefix of their metric names."""

    prefix: str
    step: int
    time: float
    values: dict[str, float]


class Tracker(Exporter):
    """An exporter to an experiment tracker, such as W&B or MLflow.

    The program may start the tracker's run after the probe, so rows are buffered until then. Often only rank 0 has a
    run.
    """

    only_tables = ("steps", "findings")

    def current_run(self) -> Any:
        """Return the tracker's run that the program has open, or None."""
        raise NotImplementedError

    def send_points(self, run: Any, points: list[Point]) -> None:
        """Log these steps' curve values to the tracker's run."""
        raise NotImplementedError

    def send_findings(self, run: Any, new_findings: list[Finding]) -> None:
        """Send the new findings to the tracker's run. If this raises, they are given again later."""
        raise NotImplementedError

    def open(self, destination: Destination) -> None:
        self.destination, self.findings = destination, list[Finding]()
        self._points, self._has_sent = deque[Point](maxlen=_MOST_WAITING), False
        self._findings_sent = self._findings_tried = 0

    def write(self, table: str, rows: pa.Table) -> None:
        """Buffer rows of `steps` or `findings`, and send all that is buffered if the program has a tracker run open."""
        for row in rows.to_pylist():
            if table == "findings":
                self.findings.append(finding_from(row))
            else:
                values = {key: row[key] for key in _CURVES if row[key] is not None}
                self._points.append(Point(self._metric_prefix(row["optimizer"]), row["step"], row["time"], values))
        if (run := self.current_run()) is None:
            return
        self._send_buffered_points(run)
        if len(self.findings) > self._findings_tried:
            # An error here would count the steps as missed, though their curves have arrived. `close` tries again.
            with contextlib.suppress(*[Exception] * (table == "steps")):
                self._send_unsent_findings(run)

    def close(self) -> None:
        """Send what is still buffered. Raise on rank 0 if there were steps but the program never had a tracker run."""
        if (run := self.current_run()) is not None:
            self._send_buffered_points(run)
            self._send_unsent_findings(run)
        elif self._points and not self._has_sent and not self.destination.rank:
            raise RuntimeError(f"the program had no {self.kind} run, so nothing was sent")

    def _send_buffered_points(self, run: Any) -> None:
        if points := list(self._points):
            self._points.clear()
            self._has_sent = True
            self.send_points(run, points)

    def _send_unsent_findings(self, run: Any) -> None:
        if new_findings := self.findings[self._findings_sent :]:
            self._findings_tried = len(self.findings)
            self.send_findings(run, new_findings)
            self._findings_sent = self._findings_tried

    def _metric_prefix(self, optimizer: str) -> str:
        """Return the start of an optimizer's metric names: `trainprobe/`, then the rank and the optimizer unless 0."""
        rank = self.destination.rank
        return "trainprobe/" + f"rank{rank}/" * (rank > 0) + f"optimizer_{optimizer}/" * (optimizer != "0")
