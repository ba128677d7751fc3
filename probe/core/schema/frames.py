"""Converts Arrow tables to the pandas DataFrames that users get."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trainprobe.core.schema.tables import TABLES, decoded


def to_frame(table: pa.Table, name: str) -> pd.DataFrame:
    """Convert the Arrow table `name` to a DataFrame, with nullable dtypes and a column for each logged key."""
    columns: dict[str, pd.Series[Any]] = {}
    table, declared = decoded(table), TABLES[name].columns
    for field, column in zip(table.schema, table.columns, strict=True):
        nullable = field.name in declared and declared[field.name].nullable
        if pa.types.is_boolean(field.type) and nullable:
            columns[field.name] = pd.Series(column.to_pylist(), dtype="boolean")
        elif pa.types.is_integer(field.type) and (nullable or column.null_count):  # an import may lack any value
            values = column.fill_null(0).to_numpy()
            columns[field.name] = pd.Series(pd.arrays.IntegerArray(values.copy(), _null_mask(column)))
        elif (name == "steps" or field.name == "value") and pa.types.is_floating(field.type):
            columns[field.name] = _nullable_floats(column.fill_null(0.0).to_numpy().copy(), _null_mask(column))
        elif pa.types.is_list(field.type):
            columns[field.name] = pd.Series(column.to_pylist(), dtype=object)
        elif not pa.types.is_map(field.type):
            columns[field.name] = column.to_pandas()
        elif field.name != "logged":
            columns[field.name] = pd.Series([dict(pairs or ()) for pairs in column.to_pylist()], dtype=object)
    if name == "steps":
        _add_logged_columns(columns, table["logged"].combine_chunks())
    return pd.DataFrame(columns)


def _null_mask(column: pa.ChunkedArray) -> np.typing.NDArray[np.bool_]:
    return np.array(column.is_null().to_numpy(), bool)


def _nullable_floats(values: np.typing.NDArray[np.float64], nulls: np.typing.NDArray[np.bool_]) -> "pd.Series[float]":
    """Return a float Series that keeps NaN apart from null, since a NaN loss differs from one that was not logged."""
    return pd.Series(pd.arrays.FloatingArray(values, nulls))


def _add_logged_columns(columns: dict[str, "pd.Series[float]"], logged: pa.MapArray) -> None:
    """Add a column for each logged key, with `logged.` in front if the name is taken."""
    if not len(logged):
        return
    offsets = logged.offsets.to_numpy()
    rows = np.repeat(np.arange(len(logged)), np.diff(offsets))
    keys = logged.keys[offsets[0] : offsets[-1]].dictionary_encode()
    codes, values = keys.indices.to_numpy(), logged.items[offsets[0] : offsets[-1]].to_numpy(zero_copy_only=False)
    names = keys.dictionary.to_pylist()
    for code, key in enumerate(names):
        column, nulls = np.zeros(len(logged)), np.ones(len(logged), bool)
        column[rows[codes == code]], nulls[rows[codes == code]] = values[codes == code], False
        label = key
        while label in columns or (label != key and label in names):
            label = f"logged.{label}"
        columns[label] = _nullable_floats(column, nulls)
