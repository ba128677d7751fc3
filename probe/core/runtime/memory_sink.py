"""The sink of a monitor that works alone."""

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
    writing = False

    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        self._batches: deque[StepBatch] = deque()

    def take(self, name: str) -> "pd.DataFrame":
        from trainprobe.core.schema.frames import to_frame  # pandas is loaded only by those who ask for it

        batches = [self._batches.popleft() for _ in range(len(self._batches))]
        table = Encoder(self.vocabulary, 0).table(name, batches) if batches else SCHEMAS[name].empty_table()
        return to_frame(with_rank(conform(table, name), current_launch().rank), name)

    def write(self, batch: StepBatch) -> None:
        if not batch.open_row.is_written:
            batch.open_row.is_written = True
            self._batches += (batch,)

    def note(self, gap: Gap) -> None:
        """The session's warning is all the record there is."""

    def found(self, finding: Finding) -> None:
        """A monitor alone runs no rules."""

    def audited(self, row: AuditRow) -> None:
        """Only a probe makes an audit."""

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Only a probe has the `collective` monitor."""

    def each_round(self, action: Callable[[bool], None]) -> None:
        """It has none."""

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None:
        """There is no manifest."""

    def describe(self, facts: Mapping[str, Any]) -> None:
        """There is no manifest."""

    def take_failure(self) -> str | None:
        return None

    def marked(self, row: MarkRow) -> None:
        """Nothing resumes from memory."""

    def first_step(self, optimizer: str, given: int | None, state: StartingState) -> int:
        return (state.counter or 0) if given is None else given

    def flush(self, is_ending: bool = False) -> None:
        """Rows are ready as soon as they are written."""

    def close(self, wait: bool = True) -> None:
        """Rows stay until they are collected."""
