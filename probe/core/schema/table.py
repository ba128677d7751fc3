"""Declares tables. A table's columns are the fields of its row class that are annotated with their meaning.

A new column goes last, so that the files of earlier releases hold a prefix of the columns.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import pyarrow as pa

Row = TypeVar("Row", bound=type)
INT32 = pa.int32()  # follows the meaning in the annotation of an integer column that is 32 bits wide
STEP_KEYS = ("attempt", "rank", "optimizer", "step")
_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    nullable: bool
    meaning: str


_STEP_COLUMNS = (
    Column("attempt", pa.int32(), False, "Which start into the folder, from 0."),
    Column("optimizer", pa.string(), False, "The optimizer's label."),
    Column("step", pa.int64(), False, "The optimizer's [step](guide.md#steps)."),
)


class Table:
    """The declaration of one table: its row class, its columns and its Arrow schema.

    `keys` are the columns that tell apart the rows of one step. `schema` lacks `rank`, which on disk is the name of a
    folder.
    """

    def __init__(self, name: str, row: Any, keys: tuple[str, ...], is_for_rules: bool) -> None:
        self.name, self.row, self.keys, self.is_for_rules = name, row, keys, is_for_rules
        hints = get_type_hints(row, include_extras=True)
        self.own_columns = [
            _column(key, *get_args(hint)) for key, hint in hints.items() if get_origin(hint) is Annotated
        ]
        self.columns = {column.name: column for column in (*_STEP_COLUMNS, *self.own_columns)}
        self.schema = pa.schema([(column.name, column.type) for column in self.columns.values()])


DECLARED: dict[str, Table] = {}


def table(name: str, *keys: str, is_for_rules: bool = False) -> Callable[[Row], Row]:
    """Return a decorator that declares a row class as the table `name`, with `keys` as its key columns.

    With `is_for_rules`, rules find the table's rows in `StepBatch.details`.
    """

    def declare(row: Row) -> Row:
        DECLARED[name] = Table(name, row, keys, is_for_rules)
        return row

    return declare


def _column(name: str, hint: Any, meaning: str, kind: pa.DataType | None = None) -> Column:
    """Build a column from a field's type hint and meaning. `kind` overrides the Arrow type."""
    return Column(name, kind or _arrow_type(hint), NoneType in get_args(hint), meaning)


def _arrow_type(hint: Any) -> pa.DataType:
    """Return the Arrow type for a Python type hint."""
    arguments = get_args(hint)
    if NoneType in arguments:
        return _arrow_type(arguments[0])
    if get_origin(hint) in (dict, Mapping):
        return pa.map_(*map(_arrow_type, arguments))
    return pa.list_(_arrow_type(arguments[0])) if arguments else _TYPES[hint]


Stage = Annotated[int, "The model chunk; 0 if there is only one.", INT32]
Name = Annotated[str, "The name of the tensor or module."]
