"""Telling a hang from a slow step, a long validation or a checkpoint, by a pause's length and the stack during it."""

import re
import statistics
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainprobe.core.frameworks import FRAMEWORKS
from trainprobe.endings.record import Frame

_MIN_LIMIT_S, _LIMIT_AT_START_S, _MIN_ALARM_S = 10.0, 60.0, 300.0
_MEDIAN_PAUSE_FACTOR, _LONG_TASK_FACTOR = 10, 10
_LONG_TASK = re.compile(
    "save|(?<!non_reentrant_)checkpoint(?!ed)|ckpt|valid|eval|generate|rollout|compile|upload|test_(loop|epoch)", re.I
)


class StallVerdict(NamedTuple):
    is_unusual: bool  # the pause counts as a hang if the run ends in it
    is_alarming: bool  # the pause counts as a hang already


class StallJudge:
    """Decides whether a pause is a hang, from the setting `stall_s` or else from the run's earlier pauses.

    A pause is the time between two signs of life: steps, backward passes or calls of the model.
    """

    def __init__(self, stall_s: float | None) -> None:
        self._stall_s, self._pauses, self._longest = stall_s, deque[float](maxlen=32), 0.0

    def pause_ended(self, seconds: float) -> None:
        """Remember the length of a pause after which training went on."""
        self._pauses.append(seconds)
        self._longest = max(self._longest, seconds)

    @property
    def limit_s(self) -> float:
        """The length of a pause from which the stacks are saved and the pause is judged."""
        if self._stall_s is not None:
            return self._stall_s
        return (
            max(_MIN_LIMIT_S, _MEDIAN_PAUSE_FACTOR * statistics.median(self._pauses))
            if self._pauses
            else _LIMIT_AT_START_S
        )

    def judge(self, seconds: float, frames: Sequence[Frame]) -> StallVerdict:
        """Return whether a pause of `seconds` is unusual or alarming, given the training thread's stack.

        A long task, such as saving a checkpoint, evaluating or compiling, is allowed ten times as long.
        """
        # Activation checkpointing shares its name with the saving of a checkpoint.
        names = (frame.function for frame in frames if not frame.file.endswith("utils/checkpoint.py"))
        is_in_a_pass = any(frame.function in ("forward", "construct", "backward") for frame in frames)
        is_long_task = any(map(_LONG_TASK.search, names)) and (
            not is_in_a_pass or any("_dynamo" in frame.file for frame in frames)
        )
        # A notebook that waits for its next cell is in neither. An installed trainer has no frame of the user's.
        if not any(frame.is_user_code or not set(FRAMEWORKS).isdisjoint(Path(frame.file).parts) for frame in frames):
            return StallVerdict(False, False)
        factor = _LONG_TASK_FACTOR if is_long_task else 1
        if self._stall_s is not None:
            is_late = seconds >= (max(factor * self._stall_s, _MIN_ALARM_S) if is_long_task else self._stall_s)
            return StallVerdict(is_late, is_late)
        unusual_s = max(self.limit_s, 2 * self._longest)
        is_alarming = seconds >= factor * max(unusual_s, _MIN_ALARM_S)
        return StallVerdict(is_alarming or (seconds >= unusual_s and not is_long_task), is_alarming)
