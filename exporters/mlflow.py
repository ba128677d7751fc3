"""The exporter to MLflow."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple

from trainprobe.core.patch import intercept
from trainprobe.core.schema.findings import Finding
from trainprobe.exporters.base import Destination
from trainprobe.exporters.tracker import Point, Tracker

_MOST_METRICS_PER_CALL = 1000


class MlflowRun(NamedTuple):
    """An MLflow run's id, and the client through which it is reached."""

    id: str
    client: Any = None  # None for the program's default tracking server


class MlflowExporter(Tracker):
    """Sends the main curves and the findings to the program's MLflow run."""

    kind = "mlflow"
    trainer_run: ClassVar[MlflowRun | None] = None  # the run of a trainer's logger, which is never MLflow's active run

    def __init__(self) -> None:
        self._default_client: Any = None
        self._ending_run: MlflowRun | None = None  # the run that the program is about to end
        self._last_run: MlflowRun | None = None
        self._tags_sent: set[tuple[str, str, str]] = set()
        self._undo: Callable[[], None] | None = None

    def open(self, destination: Destination) -> None:
        super().open(destination)
        self.current_run()

    def current_run(self) -> MlflowRun | None:
        """Return the run to send to: the one that is ending, the trainer's, the active one, or that of `MLFLOW_RUN_ID`.

        Once MLflow is imported, this also hooks the end of a run, so that the last rows are sent before it.
        """
        run_id = os.environ.get("MLFLOW_RUN_ID")
        if (fluent := sys.modules.get("mlflow.tracking.fluent")) is not None and hasattr(fluent, "end_run"):
            self._undo = self._undo or intercept(fluent.MlflowClient, "set_terminated", self._around_set_terminated)
            # Each thread has an active run of its own, and this thread is not the program's.
            active = getattr(fluent, "_get_latest_active_run", fluent.active_run)()
            run_id = active.info.run_id if active else run_id
        run = self._ending_run or self.trainer_run or (MlflowRun(run_id) if run_id else None)
        self._last_run = run or self._last_run
        return run

    def _around_set_terminated(
        self, call: Callable[..., Any], client: Any, run_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Send the pending rows to a run that the program is ending, and then let MLflow end it."""
        self._ending_run = MlflowRun(run_id, client)
        try:
            self.destination.flush()
        finally:
            self._ending_run = None
        return call(client, run_id, *args, **kwargs)

    def close(self) -> None:
        """Send the last step's row, which comes late, to the current or last run, and remove the hook on MLflow."""
        self._ending_run = self.current_run() or self._last_run
        try:
            super().close()
        finally:
            if self._undo is not None:
                self._undo()

    def _client_of(self, run: MlflowRun) -> Any:
        from mlflow import MlflowClient

        if run.client is None and self._default_client is None:
            self._default_client = MlflowClient()
        return run.client or self._default_client

    def send_points(self, run: MlflowRun, points: list[Point]) -> None:
        """Log the points' values as MLflow metrics, in batches."""
        from mlflow.entities import Metric

        metrics = [
            Metric(re.sub(r"[^\w/ -]", "_", point.prefix) + key, value, int(1000 * point.time), point.step)
            for point in points
            for key, value in point.values.items()
        ]
        for start in range(0, len(metrics), _MOST_METRICS_PER_CALL):
            self._client_of(run).log_batch(run.id, metrics[start : start + _MOST_METRICS_PER_CALL], synchronous=True)

    def send_findings(self, run: MlflowRun, new_findings: list[Finding]) -> None:
        """Set a tag on the run for each new finding, and upload all findings so far as a JSON artifact."""
        client = self._client_of(run)
        for finding in new_findings:
            where = f"attempt{finding.attempt}." * (finding.attempt > 0) + f"rank{finding.rank}." * (finding.rank > 0)
            name = re.sub(r"[^\w.-]", "_", f"trainprobe.{where}{finding.rule}.step{finding.step}")
            if (tag := (run.id, name[:250], str(finding)[:5000])) not in self._tags_sent:
                client.set_tag(*tag, synchronous=True)
                self._tags_sent.add(tag)
        name = f"trainprobe/findings-attempt{self.destination.attempt}-rank{self.destination.rank}.json"
        client.log_dict(run.id, {"findings": list(map(asdict, self.findings))}, name)
