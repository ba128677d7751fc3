"""Every table of a run. Writers, readers, SQL views and docs/tables.md follow from their declarations."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from trainprobe.core.schema import audits, data, details, findings, language, model, stats, steps, tensors  # noqa: F401 - they declare
from trainprobe.core.schema.table import DECLARED

TABLES = DECLARED
SCHEMAS = {name: table.schema for name, table in TABLES.items()}
_CODED = pa.dictionary(pa.int32(), pa.string())


def with_rank(table: pa.Table, rank: int) -> pa.Table:
    ranks = pa.py_buffer(np.full(table.num_rows, rank, np.int32))  # pyarrow.array would import pandas
    column = pa.Array.from_buffers(pa.int32(), table.num_rows, [None, ranks])
    return pa.Table.from_arrays(
        [table.column(0), column, *table.columns[1:]], schema=table.schema.insert(1, pa.field("rank", pa.int32()))
    )


def empty_table(name: str) -> pa.Table:
    """With `rank`."""
    return with_rank(SCHEMAS[name].empty_table(), 0)


def conform(table: pa.Table, name: str, columns: Collection[str] | None = None) -> pa.Table:
    """`table`, or those of its `columns`, with nulls for what is newer than it. Strings may stay coded."""
    found = {}
    for field in (field for field in SCHEMAS[name] if columns is None or field.name in columns):
        column = table[field.name] if field.name in table.column_names else pa.nulls(table.num_rows, field.type)
        found[field.name] = column if column.type in (field.type, _CODED) else column.cast(field.type)
    return pa.Table.from_arrays(list(found.values()), list(found))


def decoded(table: pa.Table) -> pa.Table:
    """With plain strings."""
    columns = [column.cast(pa.string()) if column.type == _CODED else column for column in table.columns]
    return pa.Table.from_arrays(columns, table.column_names)
