"""The ranks that judge a step together, and run its passes again together."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.core.errors import describe
from trainprobe.core.interrupts import is_interrupt
from trainprobe.replay.errors import ReplayError

# How long a rank waits for the others, as a share of the timeout of the program's own collectives.
IN_A_STEP = 0.5  # a rank that has gone on without us waits in one of the program's collectives, and must not time out
IN_AN_INCIDENT = 1.0
WHILE_SAVING = math.inf


class Terms(NamedTuple):
    """The settings that must be the same on all ranks, since they decide when the ranks talk."""

    action: str | None  # of `bad_step`
    side_pass: bool
    audit: Mapping[str, Any] | None


class Ranks:
    """The ranks that make one update together. This base class is a single rank that decides by itself."""

    size, index = 1, 0
    in_lockstep = False  # a pass has collectives, so that each rank must run as many as the others
    shards, replicas = False, 1  # whether gradients are sharded, and how many ranks hold each shard

    def __init__(self, has_strangers: bool = False, obstacle: str | None = None) -> None:
        self.has_strangers = has_strangers  # whether there are other ranks that this one cannot reach
        self.obstacle = obstacle  # why the ranks cannot skip an update together

    @property
    def judges_loss(self) -> bool:
        """Whether this rank's loss counts in judging a step.

        It does not if the update could be skipped here while other ranks, which cannot see this loss, make theirs.
        """
        return not self.has_strangers or self.obstacle is not None

    def sum(self, values: Sequence[float], patience: float = IN_AN_INCIDENT) -> list[float]:
        """All-reduce the values. If a rank does not answer, leave the group and return this rank's own."""
        return list(values)

    def share(self, value: Any) -> list[Any]:
        """All-gather a JSON-serialisable value, and return each rank's."""
        return [value]

    def any(self, flag: bool, patience: float = IN_AN_INCIDENT) -> bool:
        """Return whether `flag` is true on any rank."""
        return self.sum([flag], patience)[0] > 0

    def leave(self, reason: str | None = None) -> None:
        """Decide alone from here on, and tell the other ranks not to wait. `reason` is None when the probe stops."""


class FailedElsewhere(ReplayError):
    """The replay has failed on another rank."""

    def __init__(self) -> None:
        super().__init__("that failed on another rank")


class CollectiveGate:
    """Wraps one lockstep replay, so that no rank enters a collective that a failed rank will never reach.

    The ranks add up how many have failed and how many are still running: before each collective, and at the end.
    """

    def __init__(self, ranks: Ranks, is_needed: bool) -> None:
        self._ranks, self._is_needed, self._has_failed = ranks, is_needed, False

    def __enter__(self) -> "CollectiveGate":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait until all ranks have finished the replay, or tell them that it has failed on this rank."""
        if error is None:
            while self._sync(is_running=False):
                pass
        elif self._is_needed and not self._has_failed and not is_interrupt(error):
            self._ranks.sum([True, False])

    def before_collective(self) -> None:
        """Wait for the other ranks, and raise FailedElsewhere if the replay has failed on one of them."""
        self._sync(is_running=True)

    def _sync(self, is_running: bool) -> bool:
        """Exchange status with the other ranks, and return whether any is still running. Raise if one has failed."""
        failed, running = self._ranks.sum([False, is_running]) if self._is_needed and not self._has_failed else (0, 0)
        self._has_failed |= self._is_needed and (failed > 0 or self._ranks.size == 1)
        if self._has_failed:
            raise FailedElsewhere
        return running > 0


@contextlib.contextmanager
def leaving_on_failure(ranks: Ranks) -> Iterator[None]:
    """Leave the group of ranks if the block raises, since this rank then misses all-reduces that others wait for."""
    try:
        yield
    except BaseException as error:
        ranks.leave(f"this rank has met {describe(error)}")
        raise
