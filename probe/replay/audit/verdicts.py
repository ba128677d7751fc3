"""The exceptions that end a part of an experiment. A part that passes returns words on what it found instead."""

from trainprobe.core.parameters import QualifiedName
from trainprobe.replay.errors import ReplayError


class NotChecked(ReplayError):
    """The experiment could not be made. The message says why."""


class Failed(Exception):
    """The experiment has found a fault. `place` is the module or tensor, and `figures` go into the finding."""

    def __init__(self, message: str, advice: str, place: QualifiedName | None = None, **figures: float) -> None:
        super().__init__(message)
        self.advice, self.place, self.figures = advice, place, figures
