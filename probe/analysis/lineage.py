"""Which attempt of a resumed run continues which, and so which steps are in the run's history and which were lost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainprobe.core.schema.batch import Gap
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import decoded
from trainprobe.core.selection import Selection
from trainprobe.exporters.store.reader import Folder

UNWRITTEN = "the process ended before it had written them"


@dataclass
class _AttemptSteps:
    """The range of one optimizer's steps in one attempt."""

    number: int
    first: int
    lasts: dict[int, int] = field(default_factory=dict)  # each rank's last step
    parent: int | None = None  # the attempt that left the weights which this one started from, if known
    is_sure: bool = True  # whether the step that it resumed from is known


class Lineage:
    """The chain of a run's attempts, for each optimizer: which attempt resumed from which, and at what step."""

    def __init__(self, folder: Folder) -> None:
        self._manifests = {(manifest["attempt"], manifest["rank"]): manifest for manifest in folder.manifests()}
        self._unfinished = {
            attempt for (attempt, _), manifest in self._manifests.items() if not manifest.get("finished")
        }
        self._attempts: dict[str, dict[int, _AttemptSteps]] = defaultdict(dict)
        if len({part.attempt for part in folder.parts()}) > 1:
            self._read_step_ranges(folder)

    def _read_step_ranges(self, folder: Folder) -> None:
        """Read each optimizer's first and last step in each attempt, and which attempt it resumed from."""
        for rows in map(decoded, folder.scan("steps", columns=list(STEP_KEYS))):
            for span in rows.group_by(list(STEP_KEYS[:3])).aggregate([("step", "min"), ("step", "max")]).to_pylist():
                number, rank = span["attempt"], span["rank"]
                attempt = self._attempts[span["optimizer"]].setdefault(number, _AttemptSteps(number, span["step_min"]))
                start = self._manifests.get((number, rank), {}).get("starts", {}).get(span["optimizer"], {})
                attempt.first = min(attempt.first, span["step_min"], start.get("step", attempt.first))
                attempt.lasts[rank] = max(attempt.lasts.get(rank, 0), span["step_max"])
                attempt.parent = attempt.parent if start.get("parent") is None else start["parent"]
                attempt.is_sure &= start.get("is_sure", True)

    def _resumptions(self, attempts: dict[int, _AttemptSteps]) -> Iterator[tuple[_AttemptSteps, _AttemptSteps]]:
        """Yield pairs of an attempt and the attempt that resumed from it, from the last attempt backwards."""
        later = attempts[max(attempts)]
        while earlier := [attempts[number] for number in sorted(attempts, reverse=True) if number < later.number]:
            if later.is_sure:
                earlier = [attempt for attempt in earlier if attempt.first < later.first]
                # A killed attempt may have got further than its rows show, but a finished one has not.
                possible = [
                    attempt
                    for attempt in earlier
                    if attempt.number in self._unfinished
                    or max(attempt.lasts.values()) + self._step_spacing(attempt) >= later.first
                ]
                earlier = [attempt for attempt in earlier if attempt.number == later.parent] or possible or earlier
            if not earlier:
                return
            yield earlier[0], later
            later = earlier[0]

    def _selection(self, attempt: int, rank: int) -> Selection:
        """Return which steps a rank of an attempt was set to record, after any changes of its settings."""
        manifest = self._manifests.get((attempt, rank), {})
        settings: dict[str, Any] = dict(manifest.get("settings", {}))
        for change in manifest.get("changes", ()):
            settings |= change["settings"]
        return Selection(start=settings.get("start") or 0, stop=settings.get("stop"), every=settings.get("every") or 1)

    def _step_spacing(self, attempt: _AttemptSteps) -> int:
        """Return the interval between an attempt's recorded steps."""
        return self._selection(attempt.number, min(attempt.lasts)).spacing

    def ends(self) -> dict[tuple[int, str], int]:
        """Return, by attempt and optimizer, the first step that a later attempt replaces in the run's history."""
        ends: dict[tuple[int, str], int] = {}
        for optimizer, attempts in self._attempts.items():
            end_by_attempt = dict.fromkeys(attempts.keys() - {max(attempts)}, 0)
            for earlier, later in self._resumptions(attempts):
                end_by_attempt[earlier.number] = later.first
                if not later.is_sure:
                    del end_by_attempt[earlier.number]
            ends |= {(number, optimizer): end for number, end in end_by_attempt.items()}
        return ends

    def doubts(self) -> list[str]:
        """Return a message for each attempt that does not show which step it resumed from."""
        return [
            f"attempt {later.number} does not show which step of optimizer {optimizer!r} it continues from, so "
            f"history() keeps all of attempt {earlier.number} before it. Give attach() first_step"
            for optimizer, attempts in self._attempts.items()
            for earlier, later in self._resumptions(attempts)
            if not later.is_sure
        ]

    def gaps(self) -> Iterator[tuple[int, int, Gap]]:
        """Yield the attempt, rank and range of steps that were lost in a kill and that no later attempt ran again."""
        for optimizer, attempts in self._attempts.items():
            for earlier, later in self._resumptions(attempts):
                if later.is_sure and self._unfinished.intersection(range(earlier.number, later.number)):
                    ranks = {rank for attempt, rank in self._manifests if attempt == earlier.number}
                    for rank in sorted(ranks):
                        lost_steps = range(earlier.lasts.get(rank, earlier.first - 1) + 1, later.first)
                        is_recorded = self._selection(earlier.number, rank).records
                        if (first := next(filter(is_recorded, lost_steps), None)) is not None:
                            last = next(filter(is_recorded, reversed(lost_steps)))
                            yield earlier.number, rank, Gap(optimizer, first, last, UNWRITTEN)
