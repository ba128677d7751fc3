"""The ranks that judge a step together, and run its passes again together."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.core.errors import describe
from trainprobe.core.interrupts import is_interrupt
from trainprobe.replay.errors import ReplayError

# How long a rank waits for the others, as a share of the timeout of the program's own collectives.
IN_A_STEP = 0.5  # a rank that has gone on without us is waiting in one of those, and must not reach its timeout
IN_AN_INCIDENT = 1.0
WHILE_SAVING = math.inf


class Terms(NamedTuple):
    """The settings that must be the same on all ranks, since they decide when the ranks talk."""

    action: str | None  # of `bad_step`
    side_pass: bool
    audit: Mapping[str, Any] | None


class Ranks:
    """The ranks that make one update together. This base is a rank that decides by itself."""

    size, index = 1, 0
    in_lockstep = False  # a pass has collectives, so that each rank must run as many as the others
    shards, replicas = False, 1  # whether each has only a part of the gradient, and how many have that part

    def __init__(self, has_strangers: bool = False, obstacle: str | None = None) -> None:
        self.has_strangers = has_strangers  # whether there are other ranks, which this one cannot ask
        self.obstacle = obstacle  # why the others would not leave an update out

    @property
    def judges_loss(self) -> bool:
        """Not where an update may be left out, and the others would never learn of this rank's loss."""
        return not self.has_strangers or self.obstacle is not None

    def sum(self, values: Sequence[float], patience: float = IN_AN_INCIDENT) -> list[float]:
        """Add up all ranks' values. If one does not answer, this rank leaves and gets its own."""
        return list(values)

    def share(self, value: Any) -> list[Any]:
        """Return each rank's value, which JSON can hold."""
        return [value]

    def any(self, flag: bool, patience: float = IN_AN_INCIDENT) -> bool:
        return self.sum([flag], patience)[0] > 0

    def leave(self, reason: str | None = None) -> None:
        """Decide alone from here on, and tell the others not to wait. There is no `reason` when the probe stops."""


class FailedElsewhere(ReplayError):
    def __init__(self) -> None:
        super().__init__("that failed on another rank")


class CollectiveGate:
    """Stands around one replay in lockstep. No rank enters a collective that a rank whose replay has raised will miss.

    The ranks add up how many have failed and how many are still running: before each collective, and at the end.
    """

    def __init__(self, ranks: Ranks, is_needed: bool) -> None:
        self._ranks, self._is_needed, self._is_shut = ranks, is_needed, False

    def __enter__(self) -> "CollectiveGate":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            while self._meet(is_running=False):
                pass
        elif self._is_needed and not self._is_shut and not is_interrupt(error):
            self._ranks.sum([True, False])

    def before_collective(self) -> None:
        self._meet(is_running=True)

    def _meet(self, is_running: bool) -> bool:
        """Return whether any rank is still running."""
        failed, running = self._ranks.sum([False, is_running]) if self._is_needed and not self._is_shut else (0, 0)
        self._is_shut |= self._is_needed and (failed > 0 or self._ranks.size == 1)
        if self._is_shut:
            raise FailedElsewhere
        return running > 0


@contextlib.contextmanager
def leaving_on_failure(ranks: Ranks) -> Iterator[None]:
    """An exception takes this rank past sums that the others will wait for."""
    try:
        yield
    except BaseException as error:
        ranks.leave(f"this rank has met {describe(error)}")
        raise
