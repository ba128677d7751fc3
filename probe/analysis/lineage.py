"""Which attempt continues which, and so which of their steps are the run's history, and which are missing from it."""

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
class _Attempt:
    """One optimizer's steps in one attempt."""

    number: int
    first: int
    lasts: dict[int, int] = field(default_factory=dict)  # by rank
    parent: int | None = None  # the attempt that left the weights which it started with, if that is known
    is_sure: bool = True  # of its numbers


class Lineage:
    def __init__(self, folder: Folder) -> None:
        self._manifests = {(manifest["attempt"], manifest["rank"]): manifest for manifest in folder.manifests()}
        self._unfinished = {attempt for (attempt, _), own in self._manifests.items() if not own.get("finished")}
        self._attempts: dict[str, dict[int, _Attempt]] = defaultdict(dict)
        if len({part.attempt for part in folder.parts()}) > 1:
            self._read(folder)

    def _read(self, folder: Folder) -> None:
        for rows in map(decoded, folder.scan("steps", columns=list(STEP_KEYS))):
            for span in rows.group_by(list(STEP_KEYS[:3])).aggregate([("step", "min"), ("step", "max")]).to_pylist():
                number, rank = span["attempt"], span["rank"]
                attempt = self._attempts[span["optimizer"]].setdefault(number, _Attempt(number, span["step_min"]))
                start = self._manifests.get((number, rank), {}).get("starts", {}).get(span["optimizer"], {})
                attempt.first = min(attempt.first, span["step_min"], start.get("step", attempt.first))
                attempt.lasts[rank] = max(attempt.lasts.get(rank, 0), span["step_max"])
                attempt.parent = attempt.parent if start.get("parent") is None else start["parent"]
                attempt.is_sure &= start.get("is_sure", True)

    def _links(self, attempts: dict[int, _Attempt]) -> Iterator[tuple[_Attempt, _Attempt]]:
        """Yield each attempt of the history with the one that follows it there, from the last back."""
        later = attempts[max(attempts)]
        while earlier := [attempts[number] for number in sorted(attempts, reverse=True) if number < later.number]:
            if later.is_sure:
                earlier = [attempt for attempt in earlier if attempt.first < later.first]
                # An attempt that was killed may have come further than its rows show. One that finished has not.
                possible = [
                    attempt
                    for attempt in earlier
                    if attempt.number in self._unfinished
                    or max(attempt.lasts.values()) + self._spacing(attempt) >= later.first
                ]
                earlier = [attempt for attempt in earlier if attempt.number == later.parent] or possible or earlier
            if not earlier:
                return
            yield earlier[0], later
            later = earlier[0]

    def _selection(self, attempt: int, rank: int) -> Selection:
        manifest = self._manifests.get((attempt, rank), {})
        settings: dict[str, Any] = dict(manifest.get("settings", {}))
        for change in manifest.get("changes", ()):
            settings |= change["settings"]
        return Selection(start=settings.get("start") or 0, stop=settings.get("stop"), every=settings.get("every") or 1)

    def _spacing(self, attempt: _Attempt) -> int:
        return self._selection(attempt.number, min(attempt.lasts)).spacing

    def ends(self) -> dict[tuple[int, str], int]:
        """Return for attempts and optimizers the step from which on they are no part of the history."""
        ends: dict[tuple[int, str], int] = {}
        for optimizer, attempts in self._attempts.items():
            own = dict.fromkeys(attempts.keys() - {max(attempts)}, 0)
            for earlier, later in self._links(attempts):
                own[earlier.number] = later.first
                if not later.is_sure:
                    del own[earlier.number]
            ends |= {(number, optimizer): end for number, end in own.items()}
        return ends

    def doubts(self) -> list[str]:
        return [
            f"attempt {later.number} does not show which step of optimizer {optimizer!r} it continues from, so "
            f"history() keeps all of attempt {earlier.number} before it. Give attach() first_step"
            for optimizer, attempts in self._attempts.items()
            for earlier, later in self._links(attempts)
            if not later.is_sure
        ]

    def gaps(self) -> Iterator[tuple[int, int, Gap]]:
        """Yield an attempt, a rank and the steps that a kill has cost it, and that no later attempt has made again."""
        for optimizer, attempts in self._attempts.items():
            for earlier, later in self._links(attempts):
                if later.is_sure and self._unfinished.intersection(range(earlier.number, later.number)):
                    ranks = {rank for attempt, rank in self._manifests if attempt == earlier.number}
                    for rank in sorted(ranks):
                        lost = range(earlier.lasts.get(rank, earlier.first - 1) + 1, later.first)
                        records = self._selection(earlier.number, rank).records
                        if (first := next(filter(records, lost), None)) is not None:
                            last = next(filter(records, reversed(lost)))
                            yield earlier.number, rank, Gap(optimizer, first, last, UNWRITTEN)
