"""Queries of a stored run's tables. The rest of the analysis is built on these."""

import functools
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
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
from trainprobe.core.errors import RunError, nearest, warn
from trainprobe.core.schema.audits import OUTCOMES
from trainprobe.core.schema.frames import to_frame
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import TABLES, decoded, empty_table
from trainprobe.core.selection import matches
from trainprobe.exporters.store.liveness import ending_of
from trainprobe.exporters.store.reader import Bookmarks, Folder
from trainprobe.exporters.store.recovery import seal_killed

Texts = str | Iterable[str] | None
Numbers = int | Iterable[int] | None

_GAP_COLUMNS = ["attempt", "rank", "optimizer", "first_step", "last_step", "name", "reason"]
TOO_LARGE_ADVICE = (
    "Narrow it with name=, scope= or steps=, aggregate with run.sql(), or write it out with trainprobe export"
)


def _by_name(table: str) -> Callable[..., pd.DataFrame]:
    def query(
        self: "RunTables",
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        return self._frame(table, steps, rank, attempt, name=name, optimizer=optimizer)

    query.__name__, query.__qualname__ = table, f"Run.{table}"
    return query


class RunTables:
    """Each query reads the folder as it is then. Filters take one value or several; text filters are globs."""

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        """Open a run. Unless it is `read_only`, the journals that a killed process has left are turned into tables."""
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._folder = Folder(self.path)
        self._as_history = False
        self._warned = 0
        self._bookmarks: Bookmarks | None = None
        self._lacked: set[str] | None = set()  # None for our own queries, which may ask for what is not there
        self.manifest = self._folder.inspect()
        if not read_only:
            seal_killed(self.path)
        self._warn_of_problems()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}){'.history()' if self._as_history else ''}"

    @property
    def problems(self) -> list[str]:
        """What has been found damaged, foreign or missing so far. Damage inside a file shows once it is read."""
        return list(self._folder.problems)

    def stats(
        self,
        scope: Texts = None,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        return self._frame("stats", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    signals = _by_name("signals")

    def histograms(
        self,
        scope: Texts = None,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        return self._frame("histograms", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    spectra = _by_name("spectra")
    attention = _by_name("attention")
    units = _by_name("units")
    slices = _by_name("slices")
    routers = _by_name("routers")
    buffers = _by_name("buffers")
    modules = _by_name("modules")
    ops = _by_name("ops")

    def table(
        self, name: str, /, steps: Numbers = None, *, rank: Numbers = None, attempt: Numbers = None, **texts: Texts
    ) -> pd.DataFrame:
        """Return any table by its name. The other keywords are patterns for its columns of text."""
        if name not in TABLES:
            raise RunError(f"there is no table {name!r}. {nearest(name, TABLES)}")
        columns = [column.name for column in TABLES[name].columns.values() if column.type == pa.string()]
        for key in texts.keys() - columns:
            raise RunError(f"the table {name!r} has no column of text {key!r}. {nearest(key, columns)}")
        return self._frame(name, steps, rank, attempt, **texts)

    def steps(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("steps", steps, rank, attempt, optimizer=optimizer)

    def collectives(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("collectives", steps, rank, attempt, optimizer=optimizer)

    def batches(
        self,
        steps: Numbers = None,
        *,
        field: Texts = None,
        phase: Texts = None,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        return self._frame("batches", steps, rank, attempt, field=field, phase=phase, optimizer=optimizer)

    def losses(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("losses", steps, rank, attempt, optimizer=optimizer)

    def terms(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("terms", steps, rank, attempt, optimizer=optimizer)

    def tokens(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("tokens", steps, rank, attempt, optimizer=optimizer)

    def copies(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("copies", steps, rank, attempt, optimizer=optimizer)

    def audits(
        self,
        steps: Numbers = None,
        *,
        parts: bool = False,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return a row for each experiment that was made or left out, or with `parts` for each of their parts."""
        rows = self._frame("audits", steps, rank, attempt, optimizer=optimizer)
        if parts or rows.empty:
            return rows if parts else rows.drop(columns="part")
        keys = [*STEP_KEYS, "experiment"]
        has_several = rows.duplicated(keys, keep=False)
        rows["reason"] = rows["reason"].mask(
            has_several, rows["part"] + " (" + rows["outcome"] + "): " + rows["reason"] + "."
        )
        rows = rows.sort_values("outcome", key=lambda outcomes: outcomes.map(OUTCOMES.index), kind="stable")
        return rows.groupby(keys, as_index=False).agg({"outcome": "first", "reason": " ".join})

    def tensors(
        self, name: Texts = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        return self._frame("tensors", None, rank, attempt, name=name, optimizer=optimizer)

    def gaps(self) -> pd.DataFrame:
        """The steps, or single tensors, that were due but could not be recorded, and why."""
        manifests = self._folder.manifests()
        noted = [(manifest["attempt"], manifest["rank"], gap) for manifest in manifests for gap in manifest["gaps"]]
        found = [*noted, *Lineage(self._folder).gaps()]
        rows = [{"attempt": attempt, "rank": rank, **asdict(gap)} for attempt, rank, gap in found]
        return pd.DataFrame(rows, columns=_GAP_COLUMNS)

    def attempts(self) -> pd.DataFrame:
        """Return each rank of each start into this folder. `finished` says whether its files are, and `ending` why."""
        columns = [
            "attempt",
            "rank",
            "world_size",
            "started",
            "finished",
            "settings",
            "environment",
            "changes",
            "ending",
        ]
        manifests = (
            {"changes": [], **manifest, "ending": ending_of(self.path, manifest)}
            for manifest in self._folder.manifests()
        )
        return pd.DataFrame([[m.get(column) for column in columns] for m in manifests], columns=columns)

    def history(self) -> Self:
        """The run as one line of steps: where a later attempt went back, it replaces the earlier ones from there."""
        return self._viewed(as_history=True)

    def _everything(self) -> Self:
        return self._viewed(as_history=False)

    def _quiet(self) -> Self:
        view = self._viewed(self._as_history)
        view._lacked = None
        return view

    def _following(self) -> Self:
        """Return a view that gives each row only once: a table's next query has the rows written since its last."""
        view = self._quiet()
        view._bookmarks = {}
        return view

    def _viewed(self, as_history: bool) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _as_history=as_history)
        return view

    def _frame(self, table: str, steps: Numbers, rank: Numbers, attempt: Numbers, **given: Texts) -> pd.DataFrame:
        texts = {column: _patterns(column, some) for column, some in given.items() if some is not None}
        empty, chunks = empty_table(table), self._scan(table, steps, rank, attempt, **texts)
        is_whole = not self._as_history and self._bookmarks is None
        if is_whole and not texts and all(numbers is None for numbers in (steps, rank, attempt)):
            require_free_memory(self._count(table) * 8 * len(empty.schema), f"all of {table}", TOO_LARGE_ADVICE)
        frame = to_frame(collected(chain([empty], chunks), f"this much of {table}", TOO_LARGE_ADVICE), table)
        if table == "steps":
            frame = frame.drop_duplicates(list(STEP_KEYS), keep="last")
            frame = frame.sort_values(["attempt", "rank", "time"], kind="stable", ignore_index=True)
        self._warn_of_lacking(table, frame, texts)
        return frame

    def _warn_of_lacking(self, table: str, frame: pd.DataFrame, texts: Mapping[str, list[str]]) -> None:
        if self._lacked is None:
            return
        for column, patterns in texts.items():
            # A tensor that the run describes is no mistake, even where it has no row. And this table is short.
            tables = ["tensors"] * (column != "scope" and table in ("stats", "signals")) + [table]
            chunks = chain.from_iterable(self._folder.scan(one, columns=[column]) for one in tables)
            for text in unmatched.messages(column, patterns, frame[column].unique(), chunks):
                if (message := f"{self.path}, {table}: {text}") not in self._lacked:
                    self._lacked.add(message)
                    warn(message)

    def _count(self, table: str) -> int:
        """The rows of the sealed parts, as the manifests have it."""
        parts = (rows for manifest in self._folder.manifests() for rows in manifest["parts"].values())
        return sum(count for rows in parts if isinstance(count := rows.get(table), int))

    def _scan(
        self, table: str, steps: Numbers = None, rank: Numbers = None, attempt: Numbers = None, **texts: Texts
    ) -> Iterator[pa.Table]:
        """The matching rows in chunks of bounded size."""
        return map(decoded, self._coded(table, None, steps, rank, attempt, **texts))

    def _coded(
        self,
        table: str,
        columns: Collection[str] | None,
        steps: Numbers = None,
        rank: Numbers = None,
        attempt: Numbers = None,
        **texts: Texts,
    ) -> Iterator[pa.Table]:
        """The same for the step's keys and some `columns`, with strings coded where the file has them so."""
        wanted, ranks, attempts = (
            whole_numbers("steps", steps),
            whole_numbers("rank", rank),
            whole_numbers("attempt", attempt),
        )
        tests = {column: _Globs(_patterns(column, given)) for column, given in texts.items() if given is not None}
        ends = self._ends() if self._as_history else {}
        bounds = None if wanted is None else _bounds(wanted)
        for rows in self._folder.scan(
            table,
            lambda part: (ranks is None or part.rank in ranks) and (attempts is None or part.attempt in attempts),
            bounds,
            None if columns is None else {*STEP_KEYS, *columns, *tests},
            ranks,
            {column: test.patterns for column, test in tests.items()},
            bookmarks=self._bookmarks,
        ):
            progress.read(rows.num_rows * (table == "stats"))
            for column, test in tests.items():
                rows = test.filter(rows, column)
            if wanted is not None:
                passing = [step for step in pc.unique(rows["step"]).to_pylist() if step in wanted]
                rows = rows.filter(pc.is_in(rows["step"], pa.array(passing, pa.int64())))
            for (earlier, optimizer), end in ends.items():
                if rows.num_rows and rows["attempt"][0].as_py() == earlier:
                    rows = rows.filter(pc.or_(pc.not_equal(rows["optimizer"], optimizer), pc.less(rows["step"], end)))
            yield rows
        self._warn_of_problems()

    def _ends(self) -> dict[tuple[int, str], int]:
        lineage = Lineage(self._folder)
        for doubt in lineage.doubts():
            self._folder.report(doubt)
        return lineage.ends()

    def _warn_of_problems(self) -> None:
        new, self._warned = self.problems[self._warned :], len(self._folder.problems)
        if new:
            more = f"; and {len(new) - 5} more in run.problems" if len(new) > 5 else ""
            warn(f"{self.path}: {'; '.join(new[:5])}{more}")


class _Globs:
    """Filters rows by a text column. Each distinct value is matched once."""

    def __init__(self, patterns: list[str]) -> None:
        self.patterns = patterns
        self._matches = functools.cache(lambda text: matches([text], patterns))
        self._words: pa.Array | None = None

    def filter(self, rows: pa.Table, column: str) -> pa.Table:
        coded = rows[column].combine_chunks().dictionary_encode()
        if self._words is None or not self._words.equals(coded.dictionary):
            self._words = coded.dictionary
            self._passing = np.fromiter(map(self._matches, self._words.to_pylist()), bool)
        return rows.take(np.flatnonzero(self._passing[coded.indices.to_numpy()]))


def _bounds(wanted: range | set[int]) -> tuple[int, int]:
    ends = [wanted[0], wanted[-1]] if isinstance(wanted, range) and wanted else wanted
    return min(ends, default=0), max(ends, default=-1)


def whole_numbers(argument: str, given: Any) -> range | set[int] | None:
    if given is None or isinstance(given, range):
        return given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(value, numbers.Integral) and not isinstance(value, bool | np.bool_) for value in values):
        raise RunError(f"{argument}: expected a whole number, a range or a list of whole numbers, got {given!r}")
    return {int(value) for value in values}


def _patterns(argument: str, given: Any) -> list[str]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(value, str) for value in values):
        raise RunError(f"{argument}: expected a glob or a list of globs, got {given!r}")
    return values
