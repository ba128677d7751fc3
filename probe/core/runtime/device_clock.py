"""Timing a step's passes on its device, with events that nobody waits for."""

from collections.abc import Callable

from trainprobe.core.source import DeviceTimer, TensorReader


class DeviceClock:
    """A step's span runs from its first call of the model to its last gradient, before any wait for other ranks."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._timer: DeviceTimer | None = None
        self._has_ended = False

    def model_called(self) -> None:
        if self._timer is None and not self._reader.capturing() and (timer := self._reader.timer()) is not None:
            timer.mark()
            self._timer = timer

    def gradient_made(self) -> None:
        if self._timer is not None and not self._reader.capturing():
            self._timer.mark_end()
            self._has_ended = True

    def take(self) -> Callable[[], float | None] | None:
        """Return what gives the span of the step that has ended, once the device has come that far."""
        timer, has_ended, self._timer, self._has_ended = self._timer, self._has_ended, None, False
        return timer.seconds if timer is not None and has_ended else None
