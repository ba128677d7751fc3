"""The sink of a monitor that is used on its own, without a probe or a run folder."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from trainprobe.core.launch import current_launch
from trainprobe.core.schema.arrow import Encoder
from trainprobe.core.schema.audits import AuditRow
from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import MarkRow
from trainprobe.core.schema.tables import SCHEMAS, conform, with_rank
from trainprobe.core.sink import StartingState

if TYPE_CHECKING:
    import pandas as pd


class MemorySink:
    """A sink that keeps rows in memory until they are taken as a DataFrame."""

    writing = False

    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        self._batches: deque[StepBatch] = deque()

    def take(self, name: str) -> "pd.DataFrame":
        """Return the table `name` of the steps held so far as a DataFrame, and forget those steps."""
        from trainprobe.core.schema.frames import to_frame  # pandas is imported only when a DataFrame is asked for

        batches = [self._batches.popleft() for _ in range(len(self._batches))]
        table = Encoder(self.vocabulary, 0).table(name, batches) if batches else SCHEMAS[name].empty_table()
        return to_frame(with_rank(conform(table, name), current_launch().rank), name)

    def write(self, batch: StepBatch) -> None:
        """Keep a step's batch in memory, unless it has been written already."""
        if not batch.open_row.is_written:
            batch.open_row.is_written = True
            self._batches += (batch,)

    def note(self, gap: Gap) -> None:
        """Ignore the gap: the session's warning is the only record of it."""

    def found(self, finding: Finding) -> None:
        """Do nothing: a monitor on its own runs no rules."""

    def audited(self, row: AuditRow) -> None:
        """Do nothing: only a probe runs audits."""

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Do nothing: only a probe has the `collective` monitor."""

    def each_round(self, action: Callable[[bool], None]) -> None:
        """Do nothing: there is no writer thread to run the callback."""

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None:
        """Do nothing: there is no manifest in which to record changed settings."""

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Do nothing: there is no manifest in which to record the environment."""

    def take_failure(self) -> str | None:
        return None

    def marked(self, row: MarkRow) -> None:
        """Ignore the mark: no run resumes from memory."""

    def first_step(self, optimizer: str, given: int | None, state: StartingState) -> int:
        """Return the number of the first step: `given`, or else the optimizer's own count of updates."""
        return (state.counter or 0) if given is None else given

    def flush(self, is_ending: bool = False) -> None:
        """Do nothing: rows are ready as soon as they are written."""

    def close(self, wait: bool = True) -> None:
        """Do nothing: rows stay until they are taken."""
