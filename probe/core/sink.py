"""The interface through which a session stores its rows, gaps and findings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from trainprobe.core.schema.audits import AuditRow
from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import MarkRow


class StartingState(NamedTuple):
    """An optimizer's state before its first step, which shows the step that a resumed run continues from.

    The functions may wait for a device.
    """

    # the optimizer's own count of updates
    counter: int | None
    # of all recorded weights
    checksum: Callable[[], int]
    # the checksum of one or two small weights
    mark: Callable[[], int | None]
    has_state: Callable[[], bool]


class Start(NamedTuple):
    """The number of an optimizer's first step in this attempt, and the attempt that it resumes."""

    step: int
    parent: int | None = None  # the attempt that saved exactly these weights, if there is one
    is_sure: bool = True


class Sink(Protocol):
    """The destination of a session's rows. No method raises, and only `flush` and `close` wait for long."""

    vocabulary: Vocabulary

    @property
    def writing(self) -> bool:
        """Whether the sink may hold unwritten rows that would be lost if the process ended."""

    def write(self, batch: StepBatch) -> None:
        """Store one step's rows, only once even if an interrupt repeats the call. No two threads call this at once."""

    def note(self, gap: Gap) -> None:
        """Store a gap: steps or tensors that were due but could not be recorded."""

    def found(self, finding: Finding) -> None:
        """Store a finding."""

    def audited(self, row: AuditRow) -> None:
        """Store the outcome of one part of an audit."""

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Store a collective call's row before its step ends. If it is `urgent`, wait briefly for the write."""

    def each_round(self, action: Callable[[bool], None]) -> None:
        """Register a callback to run before each round of writing, which is more often than once a second.

        Its argument says whether a caller is waiting for all rows to be written.
        """

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None:
        """Record that settings changed during the run, and from which step of each optimizer."""

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add facts to the stored description of the run's environment."""

    def take_failure(self) -> str | None:
        """Return the message of a failure to write, if one has occurred, and clear it."""

    def marked(self, row: MarkRow) -> None:
        """Store a mark: a checksum of a few weights, by which a resumed run finds its step."""

    def first_step(self, optimizer: str, given: int | None, state: StartingState) -> int:
        """Decide and record the number of an optimizer's first step: `given`, or else what `state` shows."""

    def flush(self, is_ending: bool = False) -> None:
        """Write all pending rows. If the process `is_ending`, also have the operating system put them on disk."""

    def close(self, wait: bool = True) -> None: ...
