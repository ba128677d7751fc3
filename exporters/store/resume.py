"""Finds the step that a restart continues from, by the weights that it starts with and the optimizer's count."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from trainprobe.core.earlier import EarlierRun
from trainprobe.core.errors import RunError
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.sink import Start, StartingState
from trainprobe.exporters.store.reader import Folder

# A restart looks only so far back, so that its time does not grow with the run.
_MOST_ATTEMPTS, _MOST_ROWS = 8, 100_000


class _Step(NamedTuple):
    attempt: int
    step: int
    optimizer_steps: int | None
    checksum_pre: int | None
    checksum_post: int | None


class _Earlier:
    """One rank's rows of the latest attempts before this one. Damage in them is for `load` to report."""

    def __init__(self, root: Path, attempt: int, rank: int) -> None:
        self._folder, self._attempt, self._ranks = Folder(root), attempt, {rank}

    @functools.cached_property
    def _attempts(self) -> list[int]:
        known = {part.attempt for part in self._folder.parts(self._ranks) if part.attempt < self._attempt}
        return sorted(known)[-_MOST_ATTEMPTS:]

    def scan(self, table: str, **options: Any) -> Iterator[pa.Table]:
        with contextlib.suppress(RunError):
            yield from self._folder.scan(
                table, lambda part: part.attempt in self._attempts, ranks=self._ranks, **options
            )

    def latest(self, table: str, optimizer: str, columns: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
        """Yield rows from the last part to the first."""
        left = _MOST_ROWS
        for chunk in self.scan(table, columns={"optimizer", *columns}, newest_first=True):
            rows = zip(*(chunk[name].to_pylist() for name in ("optimizer", *columns)), strict=True)
            yield from (row[1:] for row in reversed(list(rows)) if row[0] == optimizer)
            if (left := left - chunk.num_rows) <= 0:
                return

    def steps(self, optimizer: str) -> Iterator[_Step]:
        return map(_Step._make, self.latest("steps", optimizer, _Step._fields))


def find_start(root: Path, attempt: int, ranks: tuple[int, int], optimizer: str, state: StartingState) -> Start:
    """`ranks` are the first that records, and this one.

    All ranks go by the first one's rows, and so agree. Only one that holds other weights needs its own.
    """
    if not attempt:
        return Start(state.counter or 0)
    first, own = (_Earlier(root, attempt, rank) for rank in ranks)
    if (found := _by_checkpoint(first, optimizer, state)) is not None:
        return found
    found, seen = _by_weights(first, optimizer, state)
    if found is None and ranks[0] != ranks[1] and not _are_replicas(seen, own.steps(optimizer)):
        found, own_seen = _by_weights(own, optimizer, state)
        seen = seen or own_seen
    if found is not None:
        return found
    if state.counter is None:  # nothing tells a new start from a resume, unless the optimizer has state
        last = max(seen, default=None)
        return Start(last.step + 1 if last is not None and state.has_state() else 0, is_sure=last is None)
    # Count on from the nearest recorded step, since skipped steps leave the counter behind.
    below = [row for row in seen if 0 < (row.optimizer_steps or 0) <= state.counter]
    near = max(below, key=lambda row: (row.optimizer_steps, row.attempt, -row.step), default=None)
    return Start(state.counter + (0 if near is None else near.step + 1 - (near.optimizer_steps or 0)))


def _by_checkpoint(earlier: _Earlier, optimizer: str, state: StartingState) -> Start | None:
    """Return the start after a checkpoint with this count and these weights. With a count, other shards will do."""
    if state.counter == 0 or (state.counter is None and not state.has_state()):
        return None
    found, mark = None, state.mark()
    columns = "attempt", "step", "checksum", "is_checkpoint", "optimizer_steps"
    for attempt, step, checksum, is_checkpoint, count in earlier.latest("marks", optimizer, columns):
        if is_checkpoint and count == state.counter:
            if mark is not None and checksum == mark:
                return Start(step + 1, attempt)
            found = found or (None if count is None else Start(step + 1))
    return found


def _by_weights(earlier: _Earlier, optimizer: str, state: StartingState) -> tuple[Start | None, list[_Step]]:
    """Return the start after the step that left these weights, if the counter does not deny it, and the rows seen."""
    seen, found = list[_Step](), None
    for row in earlier.steps(optimizer):
        seen.append(row)
        if not state.counter and not row.step and row.checksum_pre == state.checksum():
            return Start(0), seen
        is_same = row.checksum_post is not None and row.checksum_post == state.checksum()
        if is_same and (not state.counter or row.optimizer_steps == state.counter):
            found = max(found or row, row)
        has_moved = state.counter or row.checksum_pre != state.checksum()
        if found is not None and has_moved and row.attempt <= found.attempt:
            break
    if found is not None:
        return Start(found.step + 1, found.attempt), seen
    if state.counter is None and (mark := state.mark()) is not None:
        marked = [row for row in earlier.latest("marks", optimizer, ("attempt", "step", "checksum")) if row[2] == mark]
        if len({step for _, step, _ in marked}) == 1:
            return Start(marked[0][1] + 1, marked[0][0]), seen
    return None, seen


def _are_replicas(rows: list[_Step], others: Iterator[_Step]) -> bool:
    checksums = {row[:2]: row.checksum_post for row in rows if row.checksum_post is not None}
    return next((checksums[row[:2]] == row.checksum_post for row in others if row[:2] in checksums), False)


def earlier_run(root: Path, attempt: int, rank: int) -> EarlierRun | None:
    earlier = _Earlier(root, attempt, rank)

    def scan(table: str, steps: tuple[int, int] | None) -> Iterator[pa.Table]:
        return earlier.scan(table, steps=steps, columns=STEP_KEYS if steps is None else None)

    return EarlierRun(scan) if attempt else None
