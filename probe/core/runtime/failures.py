"""The one failure policy: a fault of ours, or of a user's monitor, rule or exporter, never ends the training."""

from collections.abc import Hashable

from trainprobe.core.errors import RecordingError, describe, raised_at, warn

NOT_RECORDED = "step{} could not be recorded ({}). Training goes on; run.gaps() lists such steps"
_MOST_WARNINGS = 100


def monitor_fault(kind: str, error: Exception) -> tuple[str, str]:
    """Return the reason to store, and the warning. An error's text may hold the user's data, so it is not stored."""
    where = raised_at(error)
    message = f"monitor {kind!r} raised {describe(error)}{where}. Training goes on; run.gaps() lists such steps"
    return f"monitor {kind!r} raised {type(error).__name__}{where}", message


class FailurePolicy:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.passing: BaseException | None = None  # an exception of `on_finding`, which is meant for the loop
        self._said: set[Hashable] = set()

    def report(self, topic: Hashable, message: str, cause: BaseException | None = None) -> None:
        """Raise if the probe is strict; otherwise warn, once for each topic."""
        if self.strict:
            raise RecordingError(
                message if cause is None or topic == message else f"recording failed: {describe(cause)}"
            ) from cause
        if topic not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(topic)
            warn(message)

    def warn(self, message: str, cause: BaseException | None = None) -> None:
        self.report(message, message, cause)
