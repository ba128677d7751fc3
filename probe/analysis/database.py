"""The tables of runs as DuckDB views. Sealed Parquet files are read in place, so filters reach their row groups."""

import glob
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa

from trainprobe.analysis.memory import free_bytes
from trainprobe.analysis.tables import RunTables
from trainprobe.core.errors import RunError
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import SCHEMAS, decoded, empty_table
from trainprobe.exporters.store.pushdown import SETTINGS, listed, literal

_RANK = r"regexp_extract(filename, 'rank=(\d+)[/\\][^/\\]*$', 1)::integer"
_CONFINED_MEMORY, _CONFINED_SPILL = 2 << 30, "4GB"


class Database(ExitStack):
    """A DuckDB connection in which each table of one run, or of several named runs, is a view.

    With several runs, each table has a column `run`, and the DataFrame that `overview` returns is the view `runs`.
    """

    def __init__(
        self, runs: RunTables | Mapping[str, RunTables], overview: Callable[[], pd.DataFrame] | None = None
    ) -> None:
        super().__init__()
        self._runs, self._overview, self._files = runs, overview, list[Path]()
        self._time_limit_s: float | None = None
        spill_folder = self.enter_context(tempfile.TemporaryDirectory(prefix="trainprobe-"))
        self._memory_limit_bytes = max(free_bytes() // 2, 256 << 20)
        settings = SETTINGS | {"temp_directory": spill_folder, "memory_limit": f"{self._memory_limit_bytes}B"}
        self._connection = self.enter_context(duckdb.connect(config=dict(settings)))

    def confine(self, time_limit_s: float) -> None:
        """Restrict `query` to one SELECT, which may read only the runs' tables and must end within `time_limit_s`."""
        self._time_limit_s = time_limit_s

    def query(self, text: str) -> Iterator[pa.Table]:
        """Run SQL and yield its result in chunks, of which the first is empty. Raise RunError on failure."""
        if not isinstance(text, str) or not text.strip():
            raise RunError(f"query: expected SQL on the tables {', '.join(sorted(SCHEMAS))}")
        try:
            for table in (table for table in SCHEMAS if table in text.lower() or "show" in text.lower()):
                self._create_view(table)
            if self._overview is not None and ("runs" in text.lower() or "show" in text.lower()):
                self._connection.register("runs", self._overview().apply(_of_one_type))
            if self._time_limit_s is not None:
                self._lock_down(text, self._time_limit_s)
            if (result := self._connection.sql(text)) is None:  # a statement with no result, such as COPY
                yield pa.table({})
                return
            reader = result.to_arrow_reader(2048 if self._time_limit_s else 1_000_000)
            yield reader.schema.empty_table()
            yield from (pa.Table.from_batches([batch]) for batch in reader)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if self._time_limit_s is not None and "interrupt" in str(error).lower()[:40]:
                raise RunError(f"the query took over {self._time_limit_s:g} s: narrow it by step or name") from None
            hint = f" The tables are {', '.join(sorted(SCHEMAS))}." if "Table with name" in str(error) else ""
            first, *others = str(error).split("LINE")[0].strip().splitlines()
            hint += "".join(f" {line}" for line in others if line.startswith("Candidate bindings"))
            raise RunError(f"{first}{hint}") from None

    def _lock_down(self, text: str, time_limit_s: float) -> None:
        """Apply the restrictions of `confine`: limit files and memory, require that `text` is one SELECT, and start the
        timer that interrupts it.
        """
        paths = {literal(spelling) for path in self._files for spelling in (str(path), glob.escape(str(path)))}
        for setting in (
            f"allowed_paths = [{', '.join(paths)}]",
            f"memory_limit = '{min(self._memory_limit_bytes, _CONFINED_MEMORY)}B'",
            f"max_temp_directory_size = '{_CONFINED_SPILL}'",
            "autoload_known_extensions = false",
            "python_enable_replacements = false",
            "enable_external_access = false",
            "lock_configuration = true",
        ):
            self._connection.execute(f"set {setting}")
        if [statement.type for statement in self._connection.extract_statements(text)] != [duckdb.StatementType.SELECT]:
            raise RunError("query: expected one SELECT statement, since the runs are only read")
        timer = threading.Timer(time_limit_s, self._connection.interrupt)
        self.callback(timer.cancel)
        timer.start()

    def _create_view(self, table: str) -> None:
        """Create the SQL view of one table, which with several runs is the union of their rows."""
        if isinstance(self._runs, RunTables):
            source = self._select_sql(self._runs, table, f"_{table}")
        else:
            source = " union all by name ".join(
                f"(select {literal(name)} as run, * from ({self._select_sql(run, table, f'_{table}_{index}')}))"
                for index, (name, run) in enumerate(self._runs.items())
            )
            self._connection.execute(f"set max_expression_depth = {1000 + 10 * len(self._runs)}")
        self._connection.execute(f"create view {table} as {source}")

    def _select_sql(self, run: RunTables, table: str, unsealed_name: str) -> str:
        """Return a SELECT statement for one run's table. Rows outside sealed Parquet files are read into memory and
        registered with DuckDB as `unsealed_name`.
        """
        folder = run._folder
        files = folder.sealed(table)
        unsealed_chunks = map(decoded, folder.scan(table, lambda part: part not in files))
        unsealed_rows = pa.concat_tables([empty_table(table), *unsealed_chunks])
        # A step's row is written again when logged values are added to it.
        if table == "steps" and unsealed_rows.num_rows:
            all_rows = pa.concat_tables([unsealed_rows.schema.empty_table(), *map(decoded, folder.scan(table))])
            last_versions = all_rows.select(list(STEP_KEYS)).to_pandas().drop_duplicates(keep="last").index.to_numpy()
            unsealed_rows, files = all_rows.take(last_versions), {}
        self._connection.register(unsealed_name, unsealed_rows)
        source = f"select * from {unsealed_name}"
        if files:
            self._files += files.values()
            options = "union_by_name = true, hive_partitioning = false, filename = true"
            source += f" union all by name select * exclude (filename), {_RANK} as rank"
            source += f" from read_parquet({listed(files.values())}, {options})"
        ends = run._ends() if run._as_history else {}
        superseded_conditions = [
            f"(attempt = {key[0]} and optimizer = {literal(key[1])} and step >= {end})" for key, end in ends.items()
        ]
        run._warn_of_problems()
        return f"select * from ({source}) where not ({' or '.join(superseded_conditions) or 'false'})"


def _of_one_type(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Return a column as text if its values have several types, as a tag's may. A column of SQL has one."""
    has_several = column.dtype == object and column.dropna().map(type).nunique() > 1
    return column.map(str, na_action="ignore") if has_several else column


def distinct_names(names: list[str]) -> list[str]:
    """Return column names made unique by adding `_1`, `_2` and so on to repeated ones."""
    distinct: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" if number else name for number in count())
        distinct.append(next(candidate for candidate in candidates if candidate not in distinct))
    return distinct
