"""A stored run, as DataFrames."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import pyarrow as pa

from trainprobe.analysis.diagnose.diagnosis import diagnose
from trainprobe.analysis.incident import Incident, incidents_in
from trainprobe.analysis.memory import collected
from trainprobe.analysis.shard_map import ShardMap
from trainprobe.analysis.tables import TOO_LARGE_ADVICE, Numbers, RunTables, Texts, whole_numbers
from trainprobe.core.schema.frames import to_frame
from trainprobe.core.schema.tables import empty_table

if TYPE_CHECKING:
    from trainprobe.analysis.database import Database

_EXACT_TYPES = {pa.int64(): pd.Int64Dtype()}  # with a null among them, checksums would be rounded to floats


def load(path: str | os.PathLike[str]) -> "Run":
    """Open a run, finished or live. Whatever in it is damaged or missing is warned of and listed in `problems`."""
    return Run(path)


class Run(RunTables):
    """Each query reads the folder as it is then. Filters take one value or several; text filters are globs."""

    def stats(
        self,
        scope: Texts = None,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
        merged: bool = False,
    ) -> pd.DataFrame:
        """With `merged`, shards are added up to whole tensors, and replicas count once."""
        rows = self._frame("stats", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)
        return ShardMap(self, whole_numbers("attempt", attempt)).merge(rows) if merged else rows

    def findings(self, rules: Mapping[str, Any] | bool | None = None) -> pd.DataFrame:
        """What the rules find in the stored rows, earliest first. `rules` replaces the run's own setting."""
        rows = [asdict(finding) for finding in diagnose(self, rules).findings]
        return to_frame(pa.Table.from_pylist(rows, empty_table("findings").schema), "findings")

    def incidents(self) -> list[Incident]:
        """The bad steps that the setting `bad_step` has saved, earliest first."""
        return sorted(incidents_in(self.path), key=lambda one: (one.attempt, one.step, one.rank))

    def sql(self, query: str) -> pd.DataFrame:
        """The result of a DuckDB query in which each table is a view."""
        from trainprobe.analysis.database import Database

        return sql_result(Database(self), query)

    def plot(self, name: Texts = None, scope: str = "grad", value: str = "norm", steps: Numbers = None) -> Any:
        """A Plotly figure: the history of a few tensors or of a column of `steps`, or a heat map of many tensors."""
        from trainprobe.analysis.plots import plot

        return plot(self, name, scope, value, steps)

    def _repr_html_(self) -> str:
        from trainprobe.analysis.notebook import as_html

        return as_html(self)


def sql_result(database: "Database", query: str) -> pd.DataFrame:
    """Return the whole result of a query, and close the database."""
    with database:
        rows = collected(database.query(query), "the result", TOO_LARGE_ADVICE)
    return cast(pd.DataFrame, rows.to_pandas(types_mapper=_EXACT_TYPES.get))
