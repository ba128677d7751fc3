"""Finding the step that a restart continues from, by the weights that it starts with and the optimizer's count."""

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


class _StoredStep(NamedTuple):
    """The columns of a `steps` row that show whether a restart continues from it."""

    attempt: int
    step: int
    optimizer_steps: int | None
    checksum_pre: int | None
    checksum_post: int | None


class _EarlierAttempts:
    """A reader of one rank's rows in the latest attempts before this one. It leaves damage for `load` to report."""

    def __init__(self, root: Path, attempt: int, rank: int) -> None:
        self._folder, self._attempt, self._ranks = Folder(root), attempt, {rank}

    @functools.cached_property
    def _attempts(self) -> list[int]:
        """The numbers of the last few earlier attempts in which this rank has rows."""
        known = {part.attempt for part in self._folder.parts(self._ranks) if part.attempt < self._attempt}
        return sorted(known)[-_MOST_ATTEMPTS:]

    def scan(self, table: str, **options: Any) -> Iterator[pa.Table]:
        """Yield a table's rows in the earlier attempts, in chunks. Stop silently at a file that cannot be read."""
        with contextlib.suppress(RunError):
            yield from self._folder.scan(
                table, lambda part: part.attempt in self._attempts, ranks=self._ranks, **options
            )

    def latest_rows(self, table: str, optimizer: str, columns: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
        """Yield an optimizer's rows as tuples of `columns`, newest first, from about the table's last 100,000 rows."""
        rows_left = _MOST_ROWS
        for chunk in self.scan(table, columns={"optimizer", *columns}, newest_first=True):
            rows = zip(*(chunk[name].to_pylist() for name in ("optimizer", *columns)), strict=True)
            yield from (row[1:] for row in reversed(list(rows)) if row[0] == optimizer)
            if (rows_left := rows_left - chunk.num_rows) <= 0:
                return

    def steps(self, optimizer: str) -> Iterator[_StoredStep]:
        """Return an iterator over an optimizer's recorded steps, newest first."""
        return map(_StoredStep._make, self.latest_rows("steps", optimizer, _StoredStep._fields))


def find_start(root: Path, attempt: int, ranks: tuple[int, int], optimizer: str, state: StartingState) -> Start:
    """Return the step at which an optimizer starts in this attempt, and the attempt that it resumes if that is known.

    The evidence is, in order: a noted checkpoint, a step that left the same weights, and the optimizer's update count.
    `ranks` are the first rank that records, and this one. All ranks go by the first one's rows, and so agree. Only a
    rank that holds other weights needs its own rows.
    """
    if not attempt:
        return Start(state.counter or 0)
    first_rank_rows, own_rows = (_EarlierAttempts(root, attempt, rank) for rank in ranks)
    if (start := _start_by_checkpoint(first_rank_rows, optimizer, state)) is not None:
        return start
    start, seen_steps = _start_by_weights(first_rank_rows, optimizer, state)
    if start is None and ranks[0] != ranks[1] and not _are_replicas(seen_steps, own_rows.steps(optimizer)):
        start, own_seen_steps = _start_by_weights(own_rows, optimizer, state)
        seen_steps = seen_steps or own_seen_steps
    if start is not None:
        return start
    if state.counter is None:  # nothing tells a new start from a resume, unless the optimizer has state
        last = max(seen_steps, default=None)
        return Start(last.step + 1 if last is not None and state.has_state() else 0, is_sure=last is None)
    # Count on from the nearest recorded step, since skipped steps leave the counter behind.
    steps_up_to_count = [row for row in seen_steps if 0 < (row.optimizer_steps or 0) <= state.counter]
    nearest = max(steps_up_to_count, key=lambda row: (row.optimizer_steps, row.attempt, -row.step), default=None)
    return Start(state.counter + (0 if nearest is None else nearest.step + 1 - (nearest.optimizer_steps or 0)))


def _start_by_checkpoint(earlier: _EarlierAttempts, optimizer: str, state: StartingState) -> Start | None:
    """Return the start after the noted checkpoint that has this update count and these weights, or None.

    If only the count matches, as when the weights were sharded anew, the start names no parent attempt.
    """
    if state.counter == 0 or (state.counter is None and not state.has_state()):
        return None
    start_by_count, mark = None, state.mark()
    columns = "attempt", "step", "checksum", "is_checkpoint", "optimizer_steps"
    for attempt, step, checksum, is_checkpoint, count in earlier.latest_rows("marks", optimizer, columns):
        if is_checkpoint and count == state.counter:
            if mark is not None and checksum == mark:
                return Start(step + 1, attempt)
            start_by_count = start_by_count or (None if count is None else Start(step + 1))
    return start_by_count


def _start_by_weights(
    earlier: _EarlierAttempts, optimizer: str, state: StartingState
) -> tuple[Start | None, list[_StoredStep]]:
    """Return the start after the step that left these weights, or None, and the steps that were examined.

    A step whose update count contradicts the optimizer's does not match.
    """
    seen_steps, match = list[_StoredStep](), None
    for row in earlier.steps(optimizer):
        seen_steps.append(row)
        if not state.counter and not row.step and row.checksum_pre == state.checksum():
            return Start(0), seen_steps
        is_same = row.checksum_post is not None and row.checksum_post == state.checksum()
        if is_same and (not state.counter or row.optimizer_steps == state.counter):
            match = max(match or row, row)
        has_moved = state.counter or row.checksum_pre != state.checksum()
        if match is not None and has_moved and row.attempt <= match.attempt:
            break
    if match is not None:
        return Start(match.step + 1, match.attempt), seen_steps
    if state.counter is None and (mark := state.mark()) is not None:
        marked = [
            row for row in earlier.latest_rows("marks", optimizer, ("attempt", "step", "checksum")) if row[2] == mark
        ]
        if len({step for _, step, _ in marked}) == 1:
            return Start(marked[0][1] + 1, marked[0][0]), seen_steps
    return None, seen_steps


def _are_replicas(rows: list[_StoredStep], others: Iterator[_StoredStep]) -> bool:
    """Return whether two ranks held the same weights, by the checksums of the first step that both lists have."""
    checksums = {row[:2]: row.checksum_post for row in rows if row.checksum_post is not None}
    return next((checksums[row[:2]] == row.checksum_post for row in others if row[:2] in checksums), False)


def earlier_run(root: Path, attempt: int, rank: int) -> EarlierRun | None:
    """Return a reader of this rank's rows in earlier attempts, for the rules that check a resume. None in attempt 0."""
    earlier = _EarlierAttempts(root, attempt, rank)

    def scan(table: str, steps: tuple[int, int] | None) -> Iterator[pa.Table]:
        """Yield a table's chunks for a span of steps or, if `steps` is None, only the key columns of all its rows."""
        return earlier.scan(table, steps=steps, columns=STEP_KEYS if steps is None else None)

    return EarlierRun(scan) if attempt else None
