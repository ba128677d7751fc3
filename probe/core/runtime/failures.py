"""The failure policy: an error in trainprobe, or in a user's monitor, rule or exporter, never ends the training."""

from collections.abc import Hashable

from trainprobe.core.errors import RecordingError, describe, raised_at, warn

NOT_RECORDED = "step{} could not be recorded ({}). Training goes on; run.gaps() lists such steps"
_MOST_WARNINGS = 100


def monitor_fault(kind: str, error: Exception) -> tuple[str, str]:
    """Return the gap reason to store and the warning to show for a monitor's exception.

    The reason omits the exception's message, which may hold the user's data.
    """
    where = raised_at(error)
    message = f"monitor {kind!r} raised {describe(error)}{where}. Training goes on; run.gaps() lists such steps"
    return f"monitor {kind!r} raised {type(error).__name__}{where}", message


class FailurePolicy:
    """Turns a failure to record into a warning, or with `strict=True` into a `RecordingError`."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        # an exception that must reach the training loop, as from `on_finding`
        self.passing: BaseException | None = None
        self._warned_topics: set[Hashable] = set()

    def report(self, topic: Hashable, message: str, cause: BaseException | None = None) -> None:
        """Raise `RecordingError` if the probe is strict; otherwise warn, once for each topic."""
        if self.strict:
            raise RecordingError(
                message if cause is None or topic == message else f"recording failed: {describe(cause)}"
            ) from cause
        if topic not in self._warned_topics and len(self._warned_topics) < _MOST_WARNINGS:
            self._warned_topics.add(topic)
            warn(message)

    def warn(self, message: str, cause: BaseException | None = None) -> None:
        """Warn once for each distinct message, or raise `RecordingError` if the probe is strict."""
        self.report(message, message, cause)
