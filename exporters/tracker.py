"""What the exporters to experiment trackers share: a few curves and all findings, for the user's current run."""

import contextlib
from collections import deque
from typing import Any, NamedTuple

import pyarrow as pa

from trainprobe.core.schema.findings import Finding, finding_from
from trainprobe.exporters.base import Destination, Exporter

_CURVES = ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale")
_MOST_WAITING = 10_000  # steps


class Point(NamedTuple):
    """One optimizer's values in one step."""

    prefix: str
    step: int
    time: float
    values: dict[str, float]


class Tracker(Exporter):
    """The program may start its run after the probe, so rows wait for that. Often only rank 0 has one."""

    only_tables = ("steps", "findings")

    def current_run(self) -> Any:
        """Return the tracker's run that the program has open, or None."""
        raise NotImplementedError

    def send_points(self, run: Any, points: list[Point]) -> None:
        raise NotImplementedError

    def send_findings(self, run: Any, news: list[Finding]) -> None:
        """Send the findings that are new. After an error they are given again."""
        raise NotImplementedError

    def open(self, destination: Destination) -> None:
        self.destination, self.findings = destination, list[Finding]()
        self._points, self._has_sent = deque[Point](maxlen=_MOST_WAITING), False
        self._findings_sent = self._findings_tried = 0

    def write(self, table: str, rows: pa.Table) -> None:
        for row in rows.to_pylist():
            if table == "findings":
                self.findings.append(finding_from(row))
            else:
                values = {key: row[key] for key in _CURVES if row[key] is not None}
                self._points.append(Point(self._prefix(row["optimizer"]), row["step"], row["time"], values))
        if (run := self.current_run()) is None:
            return
        self._send_points(run)
        if len(self.findings) > self._findings_tried:
            # An error here would count the steps as missed, though their curves have arrived. `close` tries again.
            with contextlib.suppress(*[Exception] * (table == "steps")):
                self._send_findings(run)

    def close(self) -> None:
        if (run := self.current_run()) is not None:
            self._send_points(run)
            self._send_findings(run)
        elif self._points and not self._has_sent and not self.destination.rank:
            raise RuntimeError(f"the program had no {self.kind} run, so nothing was sent")

    def _send_points(self, run: Any) -> None:
        if points := list(self._points):
            self._points.clear()
            self._has_sent = True
            self.send_points(run, points)

    def _send_findings(self, run: Any) -> None:
        if news := self.findings[self._findings_sent :]:
            self._findings_tried = len(self.findings)
            self.send_findings(run, news)
            self._findings_sent = self._findings_tried

    def _prefix(self, optimizer: str) -> str:
        rank = self.destination.rank
        return "trainprobe/" + f"rank{rank}/" * (rank > 0) + f"optimizer_{optimizer}/" * (optimizer != "0")
