"""Where a session's rows go."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding


class Sink(Protocol):
    """Takes a session's rows. No method raises, and only `flush` and `close` wait for long."""

    vocabulary: Vocabulary

    @property
    def writing(self) -> bool:
        """Whether it may hold rows that the end of the process would lose."""

    def write(self, batch: StepBatch) -> None: ...
    def note(self, gap: Gap) -> None: ...
    def found(self, finding: Finding) -> None: ...

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Store the row without waiting for its step to end. If it is `urgent`, wait a moment for that."""

    def each_round(self, action: Callable[[bool], None]) -> None:
        """Call it before each write, more often than once a second. It is told if somebody waits for all rows."""

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None: ...
    def take_failure(self) -> str | None: ...
    def resumed_step(self, optimizer: str, counter: int | None, checksum: Callable[[], int]) -> int | None: ...
    def flush(self) -> None: ...
    def close(self, wait: bool = True) -> None: ...
