"""Telling a hang from a slow step, a long validation or a checkpoint, by looking at a run from another thread."""

import re
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from trainprobe.endings.record import Frame

_LEAST_S, _LEAST_AT_THE_START_S, _LEAST_FOR_AN_ALARM_S = 10.0, 60.0, 300.0
_TIMES_THE_USUAL, _TIMES_FOR_A_LONG_TASK = 10, 10
_LONG_TASK = re.compile(
    "save|(?<!non_reentrant_)checkpoint(?!ed)|ckpt|valid|eval|generate|rollout|compile|upload|test_(loop|epoch)", re.I
)


class Verdict(NamedTuple):
    is_unusual: bool  # it counts as a hang if the run ends in it
    is_alarming: bool  # it counts as one now


class Patience:
    """A sign of life is a step, a backward pass or a call of the model. A pause is the time between two."""

    def __init__(self, stall_s: float | None) -> None:
        self._stall_s, self._pauses, self._longest = stall_s, deque[float](maxlen=32), 0.0

    def pause_ended(self, seconds: float) -> None:
        self._pauses.append(seconds)
        self._longest = max(self._longest, seconds)

    @property
    def limit_s(self) -> float:
        """The pause after which the stacks are kept."""
        if self._stall_s is not None:
            return self._stall_s
        return (
            max(_LEAST_S, _TIMES_THE_USUAL * statistics.median(self._pauses)) if self._pauses else _LEAST_AT_THE_START_S
        )

    def judge(self, seconds: float, frames: Sequence[Frame]) -> Verdict:
        # Activation checkpointing shares its name with the saving of a checkpoint.
        names = (frame.function for frame in frames if not frame.file.endswith("utils/checkpoint.py"))
        is_in_a_pass = any(frame.function in ("forward", "construct", "backward") for frame in frames)
        is_long_task = any(map(_LONG_TASK.search, names)) and (
            not is_in_a_pass or any("_dynamo" in frame.file for frame in frames)
        )
        if not any(frame.is_the_users for frame in frames):  # as in a notebook that waits for its next cell
            return Verdict(False, False)
        patience = _TIMES_FOR_A_LONG_TASK if is_long_task else 1
        if self._stall_s is not None:
            is_late = seconds >= (
                max(patience * self._stall_s, _LEAST_FOR_AN_ALARM_S) if is_long_task else self._stall_s
            )
            return Verdict(is_late, is_late)
        unusual_s = max(self.limit_s, 2 * self._longest)
        is_alarming = seconds >= patience * max(unusual_s, _LEAST_FOR_AN_ALARM_S)
        return Verdict(is_alarming or (seconds >= unusual_s and not is_long_task), is_alarming)
