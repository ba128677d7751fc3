"""A run's tables as DuckDB views. Sealed Parquet files are read in place, so filters reach their row groups."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import duckdb
import pyarrow as pa

from trainprobe.analysis.memory import free_bytes
from trainprobe.analysis.tables import RunTables
from trainprobe.core.errors import RunError
from trainprobe.core.schema.tables import SCHEMAS, decoded, empty_table
from trainprobe.exporters.store.pushdown import SETTINGS, listed, literal

_RANK = r"regexp_extract(filename, 'rank=(\d+)[/\\][^/\\]*$', 1)::integer"


class Database(ExitStack):
    def __init__(self, run: RunTables) -> None:
        super().__init__()
        self._run = run
        spill = self.enter_context(tempfile.TemporaryDirectory(prefix="trainprobe-"))
        settings = SETTINGS | {"temp_directory": spill, "memory_limit": f"{max(free_bytes() // 2, 256 << 20)}B"}
        self._connection = self.enter_context(duckdb.connect(config=dict(settings)))

    def query(self, text: str) -> Iterator[pa.Table]:
        """The result in chunks, at least one."""
        if not isinstance(text, str) or not text.strip():
            raise RunError(f"query: expected SQL on the tables {', '.join(sorted(SCHEMAS))}")
        try:
            for table in (table for table in SCHEMAS if table in text.lower() or "show" in text.lower()):
                self._make_view(table)
            if (result := self._connection.sql(text)) is None:  # a statement with no result, such as COPY
                yield pa.table({})
                return
            reader = result.to_arrow_reader()
            yield reader.schema.empty_table()
            yield from (pa.Table.from_batches([batch]) for batch in reader)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            hint = f" The tables are {', '.join(sorted(SCHEMAS))}." if "Table with name" in str(error) else ""
            raise RunError(f"{str(error).split('LINE')[0].strip().splitlines()[0]}{hint}") from None

    def _make_view(self, table: str) -> None:
        folder = self._run._folder
        files = folder.sealed(table)
        rest = map(decoded, folder.scan(table, lambda part: part not in files))
        loose = pa.concat_tables([empty_table(table), *rest])
        if table == "steps" and loose.num_rows:  # a row that may yet get logged values is there more than once
            keys = ["attempt", "rank", "optimizer", "step"]
            everything = pa.concat_tables([loose.schema.empty_table(), *map(decoded, folder.scan(table))])
            lasts = everything.select(keys).to_pandas().drop_duplicates(keep="last").index.to_numpy()
            loose, files = everything.take(lasts), {}
        self._connection.register(f"_{table}", loose)
        source = f"select * from _{table}"
        if files:
            options = "union_by_name = true, hive_partitioning = false, filename = true"
            source += f" union all by name select * exclude (filename), {_RANK} as rank"
            source += f" from read_parquet({listed(files.values())}, {options})"
        ends = self._run._ends() if self._run._as_history else {}
        replaced = [
            f"(attempt = {key[0]} and optimizer = {literal(key[1])} and step >= {end})" for key, end in ends.items()
        ]
        self._connection.execute(
            f"create view {table} as select * from ({source}) where not ({' or '.join(replaced) or 'false'})"
        )
        self._run._warn_of_problems()
