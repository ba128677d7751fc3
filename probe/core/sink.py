"""Where a session's rows go."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from trainprobe.core.schema.audits import AuditRow
from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import MarkRow


class StartingState(NamedTuple):
    """What shows where an optimizer's first step continues from. The functions may wait for a device."""

    counter: int | None
    checksum: Callable[[], int]
    mark: Callable[[], int | None]
    has_state: Callable[[], bool]


class Start(NamedTuple):
    step: int
    parent: int | None = None  # the attempt that has left these very weights, if there is one
    is_sure: bool = True


class Sink(Protocol):
    """Takes a session's rows. No method raises, and only `flush` and `close` wait for long."""

    vocabulary: Vocabulary

    @property
    def writing(self) -> bool:
        """Whether it may hold rows that the end of the process would lose."""

    def write(self, batch: StepBatch) -> None:
        """Take a batch once, though an interrupt may have it given twice. No two threads call this at once."""

    def note(self, gap: Gap) -> None: ...
    def found(self, finding: Finding) -> None: ...

    def audited(self, row: AuditRow) -> None: ...

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Store the row without waiting for its step to end. If it is `urgent`, wait a moment for that."""

    def each_round(self, action: Callable[[bool], None]) -> None:
        """Call it before each write, more often than once a second. It is told if somebody waits for all rows."""

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None: ...
    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add to what is stored of the run's environment."""

    def take_failure(self) -> str | None: ...
    def marked(self, row: MarkRow) -> None: ...

    def first_step(self, optimizer: str, given: int | None, state: StartingState) -> int:
        """Return the number of an optimizer's first step, and put it on record."""

    def flush(self, is_ending: bool = False) -> None:
        """If the process `is_ending`, also have the system store the rows."""

    def close(self, wait: bool = True) -> None: ...
