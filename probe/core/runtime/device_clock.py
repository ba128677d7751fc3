"""Times a step's forward and backward passes on its device, with events that the host never waits for."""

from collections.abc import Callable

from trainprobe.core.source import DeviceTimer, TensorReader


class DeviceClock:
    """Times a step on the device, from its first model call to its last gradient, before any wait for other ranks."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._timer: DeviceTimer | None = None
        self._has_ended = False

    def model_called(self) -> None:
        """Start the timer, if this is the step's first call of the model."""
        if self._timer is None and not self._reader.capturing() and (timer := self._reader.timer()) is not None:
            timer.mark()
            self._timer = timer

    def gradient_made(self) -> None:
        """Move the end of the timed span to this point, since a gradient has just been computed."""
        if self._timer is not None and not self._reader.capturing():
            self._timer.mark_end()
            self._has_ended = True

    def take(self) -> Callable[[], float | None] | None:
        """Reset the clock, and return a function that gives the ended step's device seconds; None if it was not timed.

        The function returns None until the device has finished the step.
        """
        timer, has_ended, self._timer, self._has_ended = self._timer, self._has_ended, None, False
        return timer.seconds if timer is not None and has_ended else None
