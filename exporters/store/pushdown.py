"""Reading the rows of a few tensor names out of large Parquet files, with DuckDB's filter pushdown.

Every row group holds every tensor. Arrow would decode all its rows, and DuckDB only those that are asked for. DuckDB
does not verify pages, so its rows are used only if the file's own checksum matches.
"""

import glob
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainprobe.exporters.store import parquet_reader

_LEAST_BYTES = 64 << 20  # smaller files are not worth starting DuckDB for
_MOST_GLOBS, _MOST_PICKED = 64, 2_000_000
Globs = Mapping[str, Collection[str]]  # glob patterns, by text column
SETTINGS = {"autoinstall_known_extensions": "false", "enable_external_file_cache": "false"}  # no network, less memory


def literal(text: str) -> str:
    """Return text as a quoted SQL string."""
    return "'" + text.replace("'", "''") + "'"


def listed(paths: Iterable[Path]) -> str:
    """Return the paths as a DuckDB list of strings, with glob characters escaped."""
    return f"[{', '.join(literal(glob.escape(str(path))) for path in paths)}]"


def _like_pattern(pattern: str) -> str:
    """Return a pattern for SQL's LIKE that matches at least what the glob `pattern` does."""
    head, bracket, _ = pattern.partition("[")
    return re.sub(r"[%_\\]", r"\\\g<0>", head).replace("*", "%").replace("?", "_") + "%" * bool(bracket)


def _sql_condition(column: str, pattern: str) -> str:
    """Return an SQL condition that holds at least where `column` matches the glob `pattern`."""
    is_glob = re.search(r"[*?\[]", pattern)
    return (
        f"{column} like {literal(_like_pattern(pattern))} escape '\\'" if is_glob else f"{column} = {literal(pattern)}"
    )


def pick(paths: Sequence[Path], globs: Globs, columns: Collection[str] | None) -> dict[Path, pa.Table]:
    """Return, by file, at least the rows that match `globs`, read with DuckDB.

    A file whose checksum fails is left out, for the caller to read whole. So are all files if there is no filter on
    names, if they are small, if too many rows match, or if DuckDB fails.
    """
    globs = {
        column: patterns
        for column, patterns in globs.items()
        if 0 < len(patterns) <= _MOST_GLOBS and "*" not in patterns
    }
    if "name" not in globs:
        return {}
    import duckdb

    conditions = (
        f"({' or '.join(_sql_condition(column, pattern) for pattern in patterns)})"
        for column, patterns in globs.items()
    )
    selected = "*" if columns is None else f"columns('^({'|'.join(columns)})$')"
    source = f"read_parquet({listed(paths)}, hive_partitioning = false, union_by_name = true)"
    query = f"select file_index, {selected} from {source} where {' and '.join(conditions)}"
    try:
        if sum(path.stat().st_size for path in paths) < _LEAST_BYTES:
            return {}
        with duckdb.connect(config=dict(SETTINGS)) as connection:
            reader, batches, count = connection.sql(query).to_arrow_reader(), [], 0
            for batch in reader:
                batches.append(batch)
                if (count := count + batch.num_rows) > _MOST_PICKED:  # LIMIT would leave DuckDB one thread
                    return {}
            rows = pa.Table.from_batches(batches, reader.schema)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            sound = list(pool.map(parquet_reader.checksum_holds, paths))
    except (duckdb.Error, pa.ArrowException, OSError, ValueError):  # parquet_reader then reports what is wrong
        return {}
    edges = np.searchsorted(rows["file_index"].to_numpy(), np.arange(len(paths) + 1))
    return {path: rows[edges[index] : edges[index + 1]] for index, path in enumerate(paths) if sound[index]}
