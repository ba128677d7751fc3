"""How a part of an experiment ends. It returns words on what has passed, or raises one of these."""

from trainprobe.core.parameters import QualifiedName
from trainprobe.replay.errors import ReplayError


class NotChecked(ReplayError):
    """The message says why the experiment could not be made."""


class Failed(Exception):
    """The message says what was seen. `place` is the module or tensor, and `figures` go into the finding."""

    def __init__(self, message: str, advice: str, place: QualifiedName | None = None, **figures: float) -> None:
        super().__init__(message)
        self.advice, self.place, self.figures = advice, place, figures
