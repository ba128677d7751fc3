"""Queries of a stored run's tables. The rest of the analysis is built on these."""

import functools
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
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


class RunTables:
    """The queries that return a stored run's tables as pandas DataFrames. `Run` inherits them.

    Each query reads the folder as it is at that moment. Every filter is optional and takes one value or several.
    `steps`, `rank` and `attempt` take whole numbers, in a list or a range. Text filters, such as `name` and
    `optimizer`, are globs.
    """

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
        """Return the table `stats`: a row for each tensor, scope and step, with statistics over all its elements.

        `scope` selects the kind of tensor, such as "grad" or "param_post", and `name` the parameter or module.
        """
        return self._frame("stats", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    def signals(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `signals`: a row for each parameter and step, with derived values such as the update
        ratio.
        """
        return self._frame("signals", steps, rank, attempt, name=name, optimizer=optimizer)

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
        """Return the table `histograms`: the distribution of the elements for each parameter, scope and step."""
        return self._frame("histograms", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    def spectra(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `spectra`: the top singular value and stable rank of each weight matrix in each step."""
        return self._frame("spectra", steps, rank, attempt, name=name, optimizer=optimizer)

    def attention(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `attention`: a row for each attention that was computed, named after the module around
        it.
        """
        return self._frame("attention", steps, rank, attempt, name=name, optimizer=optimizer)

    def units(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `units`: a row for each result of an activation function and step, with its dead units."""
        return self._frame("units", steps, rank, attempt, name=name, optimizer=optimizer)

    def slices(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `slices`: a row for each expert or head of a fused tensor, and scope."""
        return self._frame("slices", steps, rank, attempt, name=name, optimizer=optimizer)

    def routers(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `routers`: a row for each call of a mixture-of-experts router."""
        return self._frame("routers", steps, rank, attempt, name=name, optimizer=optimizer)

    def buffers(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `buffers`: statistics of buffers, such as BatchNorm's running mean, after each step."""
        return self._frame("buffers", steps, rank, attempt, name=name, optimizer=optimizer)

    def modules(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `modules`: each module's class and settings."""
        return self._frame("modules", steps, rank, attempt, name=name, optimizer=optimizer)

    def ops(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `ops`: a row for each tensor that goes into or comes out of an operation."""
        return self._frame("ops", steps, rank, attempt, name=name, optimizer=optimizer)

    def table(
        self, name: str, /, steps: Numbers = None, *, rank: Numbers = None, attempt: Numbers = None, **texts: Texts
    ) -> pd.DataFrame:
        """Return any table by its name. Each further keyword names a text column, and gives globs for it.

        Raises `RunError` if there is no such table or column.
        """
        if name not in TABLES:
            raise RunError(f"there is no table {name!r}. {nearest(name, TABLES)}")
        columns = [column.name for column in TABLES[name].columns.values() if column.type == pa.string()]
        for key in texts.keys() - columns:
            raise RunError(f"the table {name!r} has no column of text {key!r}. {nearest(key, columns)}")
        return self._frame(name, steps, rank, attempt, **texts)

    def steps(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `steps`: a row for each optimizer and step, with loss, learning rate and logged values."""
        return self._frame("steps", steps, rank, attempt, optimizer=optimizer)

    def collectives(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `collectives`: a row for each collective call, such as an all-reduce, in the order made."""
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
        """Return the table `batches`: a row for each tensor that the model was given, in each call.

        `field` selects inputs by name, and `phase` the kind of call, such as "training" or "validation".
        """
        return self._frame("batches", steps, rank, attempt, field=field, phase=phase, optimizer=optimizer)

    def losses(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `losses`: a row for each optimizer and backward pass, on the loss that was sent backward."""
        return self._frame("losses", steps, rank, attempt, optimizer=optimizer)

    def terms(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `terms`: a row for each term of the loss, in each backward pass in which it was examined."""
        return self._frame("terms", steps, rank, attempt, optimizer=optimizer)

    def tokens(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `tokens`: a row of token counts for each training call of a model that takes tokens."""
        return self._frame("tokens", steps, rank, attempt, optimizer=optimizer)

    def copies(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `copies`: how each copy of the weights, such as an EMA, compares with the model."""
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
        """Return a row for each audit experiment that was run or left out, with its outcome and reason.

        An experiment with several parts has failed if any part failed, and otherwise passed if any part passed. With
        `parts`, each part has its own row.
        """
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
        """Return the table `tensors`, which describes each parameter: its shape, dtype, and whether it is trainable.

        A parameter has another row from each `step` at which its description changes.
        """
        return self._frame("tensors", None, rank, attempt, name=name, optimizer=optimizer)

    def gaps(self) -> pd.DataFrame:
        """Return a row for each range of steps, or single tensor, that was due but is missing from the record.

        The columns are `attempt`, `rank`, `optimizer`, `first_step`, `last_step`, `name` and `reason`.
        """
        manifests = self._folder.manifests()
        noted_gaps = [
            (manifest["attempt"], manifest["rank"], gap) for manifest in manifests for gap in manifest["gaps"]
        ]
        all_gaps = [*noted_gaps, *Lineage(self._folder).gaps()]
        rows = [{"attempt": attempt, "rank": rank, **asdict(gap)} for attempt, rank, gap in all_gaps]
        return pd.DataFrame(rows, columns=_GAP_COLUMNS)

    def attempts(self) -> pd.DataFrame:
        """Return a row for each rank of each attempt, that is, of each start of recording into this folder.

        A row has the `world_size`, the time `started`, the `settings`, the `changes` made to them while it ran, and the
        `environment`. `finished` says whether its files are complete, and `ending` is "finished", "running",
        "exception", "signal" or "killed".
        """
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
        return pd.DataFrame([[manifest.get(column) for column in columns] for manifest in manifests], columns=columns)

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
