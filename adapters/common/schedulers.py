"""Keeps a learning-rate scheduler from advancing after an update that was skipped."""

import weakref
from collections.abc import Callable
from typing import Any


class SchedulerHold:
    """Suppresses `scheduler.step()` after a skipped update, if the scheduler is stepped after every update.

    A scheduler that is stepped once an epoch, or is given its position as an argument, still advances.
    """

    def __init__(self, is_watched_optimizer: Callable[[Any], bool]) -> None:
        """Hold only the schedulers for whose optimizer `is_watched_optimizer` returns True."""
        self._is_watched_optimizer, self._steps = is_watched_optimizer, 0
        self._was_skipped = self._in_scheduler_step = False
        self._steps_at_last_call = weakref.WeakKeyDictionary[Any, int]()  # by scheduler

    def step_ended(self, left_out: bool) -> None:
        """Count an optimizer step, and note whether its update was skipped."""
        self._steps, self._was_skipped = self._steps + 1, left_out

    def around_step(self, call: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted `scheduler.step()`, unless it follows every update and the last update was skipped."""
        if self._in_scheduler_step or not self._is_watched_optimizer(getattr(scheduler, "optimizer", None)):
            return call(scheduler, *args, **kwargs)
        follows_each_step, self._steps_at_last_call[scheduler] = (
            self._steps_at_last_call.get(scheduler, 0) >= self._steps - 1,
            self._steps,
        )
        if follows_each_step and self._was_skipped and all(argument is None for argument in (*args, *kwargs.values())):
            return None
        self._in_scheduler_step = True
        try:
            return call(scheduler, *args, **kwargs)
        finally:
            self._in_scheduler_step = False


def step_methods(base: type) -> list[tuple[Any, str]]:
    """Return a (class, "step") pair for `base` and each of its subclasses that defines its own `step` method."""
    classes: list[Any] = [base]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
    return [(cls, "step") for cls in classes if "step" in vars(cls)]
