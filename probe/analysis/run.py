"""`load` and `Run`, the public way to read a stored run."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import pyarrow as pa

from trainprobe.analysis.diagnose.diagnosis import diagnose
from trainprobe.analysis.incident import Incident, incidents_in
from trainprobe.analysis.memory import collected
from trainprobe.analysis.scanner import TOO_LARGE_ADVICE, Numbers, Texts, whole_numbers
from trainprobe.analysis.shard_map import ShardMap
from trainprobe.analysis.tables import RunTables
from trainprobe.core.schema.frames import to_frame
from trainprobe.core.schema.tables import empty_table

if TYPE_CHECKING:
    from trainprobe.analysis.database import Database

_EXACT_TYPES = {pa.int64(): pd.Int64Dtype()}  # with a null among them, checksums would be rounded to floats


def load(path: str | os.PathLike[str]) -> "Run":
    """Open the run in the folder `path`, finished or live, and return a `Run`.

    Damaged or missing files give a warning and are listed in `Run.problems`. Raises `RunError` if the folder is not a
    run.
    """
    return Run(path)


class Run(RunTables):
    """A recorded run, finished or live, whose tables come as pandas DataFrames. `load` returns one.

    Each query reads the folder as it is at that moment. Every filter is optional and takes one value or several, and
    text filters are globs. A text filter that matches nothing in the run gives a warning with the nearest match. A
    query whose result would not fit in memory raises `RunError`.

    `path` is the run's folder, and `manifest` is the first attempt's manifest.
    """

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
        """Return the table `stats`: a row for each tensor, scope and step, with statistics over all its elements.

        `scope` selects the kind of tensor, such as "grad" or "param_post", and `name` the parameter or module.

        With `merged`, the shards of a distributed run are added up to whole tensors, and replicas count once. A merged
        row has no `rank`, and the table gains the columns `model_part`, `partial` and `replicas_differ`.
        """
        rows = self._frame("stats", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)
        return ShardMap(self, whole_numbers("attempt", attempt)).merge(rows) if merged else rows

    def findings(self, rules: Mapping[str, Any] | bool | None = None) -> pd.DataFrame:
        """Run the rules over the stored rows, and return a row for each finding, earliest first.

        `rules` takes the same values as the setting of that name, and replaces the one that the run was recorded with.
        """
        rows = [asdict(finding) for finding in diagnose(self, rules).findings]
        return to_frame(pa.Table.from_pylist(rows, empty_table("findings").schema), "findings")

    def incidents(self) -> list[Incident]:
        """Return the bad steps that the setting `bad_step` has saved, earliest first."""
        return sorted(incidents_in(self.path), key=lambda incident: (incident.attempt, incident.step, incident.rank))

    def sql(self, query: str) -> pd.DataFrame:
        """Run a DuckDB query in which each of the run's tables is a view, and return the result as a DataFrame.

        Raises `RunError` if the query fails, or if its result would not fit in memory.
        """
        from trainprobe.analysis.database import Database

        return sql_result(Database(self), query)

    def plot(self, name: Texts = None, scope: str = "grad", value: str = "norm", steps: Numbers = None) -> Any:
        """Return a Plotly figure of a value over the steps of the run's history.

        If `name` is a column of the table `steps`, such as "loss", that column is plotted. Otherwise `name` selects
        tensors, which are drawn as lines if there are up to 8, and as a heat map if there are more. `value` is a column
        of `stats` or `signals`, or "rms", and `scope` applies to those of `stats`. Raises `RunError` if there is
        nothing to plot.
        """
        from trainprobe.analysis.plots import plot

        return plot(self, name, scope, value, steps)

    def _repr_html_(self) -> str:
        from trainprobe.analysis.notebook import as_html

        return as_html(self)


def sql_result(database: "Database", query: str) -> pd.DataFrame:
    """Return the whole result of a query as a DataFrame, and close the database."""
    with database:
        rows = collected(database.query(query), "the result", TOO_LARGE_ADVICE)
    return cast(pd.DataFrame, rows.to_pandas(types_mapper=_EXACT_TYPES.get))
