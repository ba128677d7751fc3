"""Every table of a run. Writers, readers, SQL views and docs/tables.md follow from their declarations."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from trainprobe.core.schema import audits, data, details, findings, language, model, stats, steps, tensors  # noqa: F401 - importing a module declares its tables
from trainprobe.core.schema.table import DECLARED

TABLES = DECLARED
SCHEMAS = {name: table.schema for name, table in TABLES.items()}
_DICTIONARY_STRING = pa.dictionary(pa.int32(), pa.string())


def with_rank(table: pa.Table, rank: int) -> pa.Table:
    """Return the table with a constant `rank` column inserted after its first column."""
    ranks = pa.py_buffer(np.full(table.num_rows, rank, np.int32))  # pyarrow.array would import pandas
    column = pa.Array.from_buffers(pa.int32(), table.num_rows, [None, ranks])
    return pa.Table.from_arrays(
        [table.column(0), column, *table.columns[1:]], schema=table.schema.insert(1, pa.field("rank", pa.int32()))
    )


def empty_table(name: str) -> pa.Table:
    """Return an Arrow table with no rows that has the columns of the table `name`, and `rank`."""
    return with_rank(SCHEMAS[name].empty_table(), 0)


def conform(table: pa.Table, name: str, columns: Collection[str] | None = None) -> pa.Table:
    """Cast a table, or only the given `columns`, to the current schema of the table `name`.

    Columns that it lacks are filled with nulls. Strings may stay dictionary-encoded.
    """
    conformed = {}
    for field in (field for field in SCHEMAS[name] if columns is None or field.name in columns):
        column = table[field.name] if field.name in table.column_names else pa.nulls(table.num_rows, field.type)
        conformed[field.name] = column if column.type in (field.type, _DICTIONARY_STRING) else column.cast(field.type)
    return pa.Table.from_arrays(list(conformed.values()), list(conformed))


def decoded(table: pa.Table) -> pa.Table:
    """Return the table with its dictionary-encoded columns cast to plain strings."""
    columns = [column.cast(pa.string()) if column.type == _DICTIONARY_STRING else column for column in table.columns]
    return pa.Table.from_arrays(columns, table.column_names)
