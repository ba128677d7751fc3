"""What becomes of a finding in a live run: it is stored, printed, and handed to `on_finding`."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trainprobe.core.errors import printable, say
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.schema.batch import StepBatch
from trainprobe.core.schema.findings import Finding
from trainprobe.core.sink import Sink


class RuleChecker(Protocol):
    def steps(self, batches: Sequence[StepBatch]) -> list[Finding]: ...
    def finish(self) -> list[Finding]: ...

    def suspect(self, finding: Finding) -> str | None:
        """The name near which to look deeper, or None for the whole model."""


class LiveFindings:
    def __init__(
        self, checker: RuleChecker | None, sink: Sink, policy: FailurePolicy, callback: Callable[[Finding], Any] | None
    ) -> None:
        self._checker, self._sink, self._policy, self._callback = checker, sink, policy, callback
        self.undelivered: deque[Finding] = deque()
        self._suspects: deque[str | None] = deque(maxlen=1024)
        self._optimizers: set[str] = set()

    def check(self, batches: Sequence[StepBatch]) -> None:
        self._optimizers.update(batch.row.optimizer for batch in batches)
        if (checker := self._checker) is not None:
            self.publish(findings := checker.steps(batches))
            self._suspects += [checker.suspect(finding) for finding in findings if finding.severity != "info"]

    def take_suspects(self) -> list[str | None]:
        """Return the suspects of the warnings and errors since the last call."""
        return [self._suspects.popleft() for _ in range(len(self._suspects))]

    def finish(self) -> None:
        checker, self._checker = self._checker, None
        if checker is not None:
            self.publish(checker.finish())

    def publish(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._sink.found(finding)
            line = finding.placed(optimizers=len(self._optimizers) > 1)
            say(f"{finding.label} {line}. {printable(finding.advice)}")
            if self._callback is not None:
                self.undelivered.append(finding)

    def deliver(self) -> None:
        """Called once a step is over and on record, so that the callback may save, stop or raise."""
        while self.undelivered and self._callback is not None:
            try:
                self._callback(self.undelivered.popleft())
            except BaseException as error:
                self._policy.passing = error
                raise
