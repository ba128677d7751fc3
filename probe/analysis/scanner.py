"""Opening a stored run, and reading the rows of a table that match some filters."""

import functools
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from trainprobe.analysis import progress, unmatched
from trainprobe.analysis.lineage import Lineage
from trainprobe.analysis.memory import collected, require_free_memory
from trainprobe.core.errors import RunError, warn
from trainprobe.core.schema.frames import to_frame
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import decoded, empty_table
from trainprobe.core.selection import matches
from trainprobe.exporters.store.reader import Bookmarks, Folder
from trainprobe.exporters.store.recovery import seal_killed

Texts = str | Iterable[str] | None
Numbers = int | Iterable[int] | None

TOO_LARGE_ADVICE = (
    "Narrow it with name=, scope= or steps=, aggregate with run.sql(), or write it out with trainprobe export"
)


class RunScanner:
    """An open run, whose tables can be read in chunks or as one DataFrame. `RunTables` adds a query for each table."""

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        """Open the run in `path`. Unless `read_only`, first turn the journals of killed processes into tables."""
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._folder = Folder(self.path)
        self._as_history = False
        self._problems_warned_of = 0
        self._bookmarks: Bookmarks | None = None
        # The warnings given so far of filters that match nothing, or None in a view that gives no such warnings.
        self._unmatched_warnings: set[str] | None = set()
        self.manifest = self._folder.inspect()
        if not read_only:
            seal_killed(self.path)
        self._warn_of_problems()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}){'.history()' if self._as_history else ''}"

    @property
    def problems(self) -> list[str]:
        """Messages on the damaged, foreign or missing files found so far. Damage in a file shows once it is read."""
        return list(self._folder.problems)

    def history(self) -> Self:
        """Return a view of the run, with the same queries, in which resumed attempts are joined into one line of steps.

        Where a later attempt resumed from an earlier step, its rows replace those of earlier attempts from that step
        on.
        """
        return self._view(as_history=True)

    def _all_attempts(self) -> Self:
        """Return a view of the run with the rows of all attempts, including the steps that `history` leaves out."""
        return self._view(as_history=False)

    def _without_filter_warnings(self) -> Self:
        """Return a view of the run whose queries do not warn of filters that match nothing."""
        view = self._view(self._as_history)
        view._unmatched_warnings = None
        return view

    def _incremental(self) -> Self:
        """Return a view that gives each row only once: a table's next query has the rows written since its last."""
        view = self._without_filter_warnings()
        view._bookmarks = {}
        return view

    def _view(self, as_history: bool) -> Self:
        """Return a shallow copy of this run that shows either its joined history or all its attempts."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _as_history=as_history)
        return view

    def _frame(
        self, table: str, steps: Numbers, rank: Numbers, attempt: Numbers, **text_filters: Texts
    ) -> pd.DataFrame:
        """Return a table's matching rows as a DataFrame, if memory allows. Warn of filters that match nothing."""
        texts = {
            column: _checked_patterns(column, patterns)
            for column, patterns in text_filters.items()
            if patterns is not None
        }
        empty, chunks = empty_table(table), self._scan(table, steps, rank, attempt, **texts)
        shows_all_rows = not self._as_history and self._bookmarks is None
        if shows_all_rows and not texts and all(numbers is None for numbers in (steps, rank, attempt)):
            require_free_memory(self._count(table) * 8 * len(empty.schema), f"all of {table}", TOO_LARGE_ADVICE)
        frame = to_frame(collected(chain([empty], chunks), f"this much of {table}", TOO_LARGE_ADVICE), table)
        if table == "steps":
            frame = frame.drop_duplicates(list(STEP_KEYS), keep="last")
            frame = frame.sort_values(["attempt", "rank", "time"], kind="stable", ignore_index=True)
        self._warn_of_unmatched_filters(table, frame, texts)
        return frame

    def _warn_of_unmatched_filters(self, table: str, frame: pd.DataFrame, texts: Mapping[str, list[str]]) -> None:
        """Warn, once, of each text filter that matches nothing in the run."""
        if self._unmatched_warnings is None:
            return
        for column, patterns in texts.items():
            # A name in the table `tensors` is no typo, even if it has no row here. That table is also quick to read.
            tables = ["tensors"] * (column != "scope" and table in ("stats", "signals")) + [table]
            chunks = chain.from_iterable(self._folder.scan(source_table, columns=[column]) for source_table in tables)
            for text in unmatched.messages(column, patterns, frame[column].unique(), chunks):
                if (message := f"{self.path}, {table}: {text}") not in self._unmatched_warnings:
                    self._unmatched_warnings.add(message)
                    warn(message)

    def _count(self, table: str) -> int:
        """Return the number of rows that the manifests list for a table's sealed parts, without reading them."""
        parts = (rows for manifest in self._folder.manifests() for rows in manifest["parts"].values())
        return sum(count for rows in parts if isinstance(count := rows.get(table), int))

    def _scan(
        self, table: str, steps: Numbers = None, rank: Numbers = None, attempt: Numbers = None, **texts: Texts
    ) -> Iterator[pa.Table]:
        """Yield a table's matching rows in Arrow chunks of bounded size, with text columns as plain strings."""
        return map(decoded, self._scan_encoded(table, None, steps, rank, attempt, **texts))

    def _scan_encoded(
        self,
        table: str,
        columns: Collection[str] | None,
        steps: Numbers = None,
        rank: Numbers = None,
        attempt: Numbers = None,
        **texts: Texts,
    ) -> Iterator[pa.Table]:
        """Yield a table's matching rows in Arrow chunks, with text left dictionary-encoded if it is stored so.

        A chunk has the step's keys, the filtered columns and `columns`, or every column if that is None.
        """
        wanted_steps, ranks, attempts = (
            whole_numbers("steps", steps),
            whole_numbers("rank", rank),
            whole_numbers("attempt", attempt),
        )
        glob_filters = {
            column: _GlobFilter(_checked_patterns(column, patterns))
            for column, patterns in texts.items()
            if patterns is not None
        }
        ends = self._ends() if self._as_history else {}
        bounds = None if wanted_steps is None else _min_and_max(wanted_steps)
        for rows in self._folder.scan(
            table,
            lambda part: (ranks is None or part.rank in ranks) and (attempts is None or part.attempt in attempts),
            bounds,
            None if columns is None else {*STEP_KEYS, *columns, *glob_filters},
            ranks,
            {column: glob_filter.patterns for column, glob_filter in glob_filters.items()},
            bookmarks=self._bookmarks,
        ):
            progress.read(rows.num_rows * (table == "stats"))
            for column, glob_filter in glob_filters.items():
                rows = glob_filter.filter(rows, column)
            if wanted_steps is not None:
                passing = [step for step in pc.unique(rows["step"]).to_pylist() if step in wanted_steps]
                rows = rows.filter(pc.is_in(rows["step"], pa.array(passing, pa.int64())))
            for (earlier, optimizer), end in ends.items():
                if rows.num_rows and rows["attempt"][0].as_py() == earlier:
                    rows = rows.filter(pc.or_(pc.not_equal(rows["optimizer"], optimizer), pc.less(rows["step"], end)))
            yield rows
        self._warn_of_problems()

    def _ends(self) -> dict[tuple[int, str], int]:
        """Return, by attempt and optimizer, the first step that `history` leaves out.

        An attempt that does not show which step it resumed from is listed in `problems`.
        """
        lineage = Lineage(self._folder)
        for doubt in lineage.doubts():
            self._folder.report(doubt)
        return lineage.ends()

    def _warn_of_problems(self) -> None:
        """Give one warning about the problems with the run's files that have been found since the last such warning."""
        new, self._problems_warned_of = self.problems[self._problems_warned_of :], len(self._folder.problems)
        if new:
            more = f"; and {len(new) - 5} more in run.problems" if len(new) > 5 else ""
            warn(f"{self.path}: {'; '.join(new[:5])}{more}")


class _GlobFilter:
    """Filters rows by matching a text column against globs. Each distinct value is matched only once."""

    def __init__(self, patterns: list[str]) -> None:
        self.patterns = patterns
        self._matches = functools.cache(lambda text: matches([text], patterns))
        self._dictionary: pa.Array | None = None

    def filter(self, rows: pa.Table, column: str) -> pa.Table:
        """Return the rows whose value in `column` matches one of the globs."""
        coded = rows[column].combine_chunks().dictionary_encode()
        if self._dictionary is None or not self._dictionary.equals(coded.dictionary):
            self._dictionary = coded.dictionary
            self._is_match = np.fromiter(map(self._matches, self._dictionary.to_pylist()), bool)
        return rows.take(np.flatnonzero(self._is_match[coded.indices.to_numpy()]))


def _min_and_max(wanted: range | set[int]) -> tuple[int, int]:
    """Return the lowest and highest of the numbers, or (0, -1) if there are none."""
    ends = [wanted[0], wanted[-1]] if isinstance(wanted, range) and wanted else wanted
    return min(ends, default=0), max(ends, default=-1)


def whole_numbers(argument: str, given: Any) -> range | set[int] | None:
    """Return a numeric filter as a range, a set or None. Raise RunError unless it is of whole numbers."""
    if given is None or isinstance(given, range):
        return given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(value, numbers.Integral) and not isinstance(value, bool | np.bool_) for value in values):
        raise RunError(f"{argument}: expected a whole number, a range or a list of whole numbers, got {given!r}")
    return {int(value) for value in values}


def _checked_patterns(argument: str, given: Any) -> list[str]:
    """Return a text filter as a list of globs. Raise RunError unless it is a string or several strings."""
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(value, str) for value in values):
        raise RunError(f"{argument}: expected a glob or a list of globs, got {given!r}")
    return values
