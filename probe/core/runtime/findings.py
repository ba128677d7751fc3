"""Handles the findings of a live run: each is stored, printed, and passed to the `on_finding` callback."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trainprobe.core.errors import printable, say
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.schema.batch import StepBatch
from trainprobe.core.schema.findings import Finding
from trainprobe.core.sink import Sink


class RuleChecker(Protocol):
    """The rule engine, as a session uses it."""

    def steps(self, batches: Sequence[StepBatch]) -> list[Finding]:
        """Run the rules on these steps, and return their findings."""

    def finish(self) -> list[Finding]:
        """Return the findings that the rules still hold when the run ends."""

    def suspect(self, finding: Finding) -> str | None:
        """Return the tensor or module to record more closely after a finding, or None for the whole model."""


class LiveFindings:
    """Runs the rules on a live run's steps, and publishes their findings."""

    def __init__(
        self, checker: RuleChecker | None, sink: Sink, policy: FailurePolicy, callback: Callable[[Finding], Any] | None
    ) -> None:
        self._checker, self._sink, self._policy, self._callback = checker, sink, policy, callback
        self.undelivered: deque[Finding] = deque()
        self._suspects: deque[str | None] = deque(maxlen=1024)
        self._optimizers: set[str] = set()

    def check(self, batches: Sequence[StepBatch]) -> None:
        """Run the rules on these steps, publish the findings, and note the suspects of warnings and errors."""
        self._optimizers.update(batch.row.optimizer for batch in batches)
        if (checker := self._checker) is not None:
            self.publish(findings := checker.steps(batches))
            self._suspects += [checker.suspect(finding) for finding in findings if finding.severity != "info"]

    def take_suspects(self) -> list[str | None]:
        """Return and clear the names that warnings and errors have pointed to. None stands for the whole model."""
        return [self._suspects.popleft() for _ in range(len(self._suspects))]

    def finish(self) -> None:
        """Publish the rules' last findings, and stop checking."""
        checker, self._checker = self._checker, None
        if checker is not None:
            self.publish(checker.finish())

    def publish(self, findings: list[Finding]) -> None:
        """Store and print each finding, and queue it for the `on_finding` callback."""
        for finding in findings:
            self._sink.found(finding)
            line = finding.placed(optimizers=len(self._optimizers) > 1)
            say(f"{finding.label} {line}. {printable(finding.advice)}")
            if self._callback is not None:
                self.undelivered.append(finding)

    def deliver(self) -> None:
        """Pass the queued findings to the `on_finding` callback.

        This is called once a step is over and recorded, so that the callback may save, stop or raise.
        """
        while self.undelivered and self._callback is not None:
            try:
                self._callback(self.undelivered.popleft())
            except BaseException as error:
                self._policy.passing = error
                raise
