"""Reading CSV files, also after an editor or a spreadsheet has saved them again.

Arrow reads a file as we wrote it. Neither its reader nor DuckDB's opens one with UTF-16, decimal commas or a title.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from trainprobe.core.errors import nearest
from trainprobe.core.schema.tables import SCHEMAS, TABLES
from trainprobe.core.text import TextError, decode
from trainprobe.exporters.csv import unmark

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_KEY_COLUMNS = {"attempt", "optimizer", "step"}
_ESSENTIAL_COLUMNS = {*_KEY_COLUMNS, "vpp_stage", "name", "scope", "numel", "nans", "infs", "zeros", "checksum"}
_FLAGS = {"true": True, "false": False, "1": True, "0": False}


def read_csv(path: Path, table: str, rank: int, faults: list[str]) -> pa.Table:
    """Return the rows in one rank's CSV file of `table`.

    A cut-off last row is left out and noted in `faults`. A row that cannot be understood raises `TextError`.
    """
    data = path.read_bytes()
    schema = SCHEMAS[table]
    required = {
        key for key, column in TABLES[table].columns.items() if key in _ESSENTIAL_COLUMNS and not column.nullable
    }
    unedited = _read_unedited(data, schema, required, rank) if table in ("stats", "signals") else None
    return (
        _read_tolerantly(decode(data, allow_torn_end=True), schema, required, rank, faults)
        if unedited is None
        else unedited
    )


def _read_unedited(data: bytes, schema: pa.Schema, required: set[str], rank: int) -> pa.Table | None:
    """Read a CSV file quickly with pyarrow if it is in the form that trainprobe wrote, and otherwise return None."""
    *names, last = data[: max(data.find(b"\n"), 0)].decode("latin-1").split(",")
    has_columns = len(names) <= len(schema) and required <= set(names)
    if not has_columns or names != schema.names[: len(names)] or last != "rank" or not data.endswith(b",%d\n" % rank):
        return None
    schema = pa.schema(list(schema)[: len(names)])  # an earlier release had fewer columns
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
            ),
        ).select(schema.names)
    except pa.ArrowInvalid:
        return None
    if any(table[name].null_count for name in required):
        return None
    for index, field in enumerate(schema):
        if pa.types.is_string(field.type):
            coded = table[index].combine_chunks().dictionary_encode()
            texts = pa.array([unmark(text) for text in coded.dictionary.to_pylist()], pa.string())
            table = table.set_column(index, field.name, texts.take(coded.indices))
    return table


def cells_of(text: str, keys: set[str]) -> tuple[int, str, list[str], Iterator[tuple[int, list[str], bool]]]:
    """Split CSV text into its header's line number, its separator, its column names and an iterator over its rows.

    The header is the first line that has all `keys`. A row is its line number, its cells, and whether the file ends in
    it without a line break.
    """
    lines = io.StringIO(text.rstrip("\x1a"), newline="").readlines()
    header_line, separator, names = _find_header(lines, keys)
    for name in names:
        if name and names.count(name) > 1:
            raise TextError(header_line, f"column {name!r} occurs twice")
    return header_line, separator, names, _data_rows(lines, header_line, separator)


def _read_tolerantly(text: str, schema: pa.Schema, required: set[str], rank: int, faults: list[str]) -> pa.Table:
    """Parse CSV text cell by cell, allowing for the separators, number forms and headers that a spreadsheet saves."""
    header_line, separator, names, rows = cells_of(text, _KEY_COLUMNS)
    for name in required.difference(names):
        raise TextError(header_line, f"column {name!r} is missing")
    unknown = [name for name in names if name and name not in (*schema.names, "rank")]
    known = [name for name in schema.names if name in names]
    if unknown and known != schema.names[: len(known)]:  # an earlier release had only the first columns
        raise TextError(header_line, f"unknown column {unknown[0]!r}. {nearest(unknown[0], schema.names)}")
    parsers = [
        (names.index(field.name), field.name, parser_of(field.type, separator))
        for field in schema
        if field.name in names
    ]
    columns: dict[str, list[Any]] = {name: [] for _, name, _ in parsers}
    width = max(position for position, name in enumerate(names) if name) + 1
    for line, cells, is_last in rows:
        is_complete = len(cells) >= width and not any(cell.strip() for cell in cells[len(names) :])
        if is_last and (len(cells) < width or (names[width - 1] == "rank" and cells[width - 1].strip() != str(rank))):
            faults.append(f"it is cut off in line {line}")
        elif not is_complete:
            raise TextError(line, f"{len(cells)} values for {width} columns")
        elif [_normalize_header(cell) for cell in cells[:width]] != names[:width]:  # a repeated header holds no data
            for position, name, parse in parsers:
                try:
                    columns[name].append(parse(cells[position]))
                    if columns[name][-1] is None and name in required:
                        columns[name][-1] = _value_of_empty_cell(schema.field(name).type)
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                    hint = f": {error}" if isinstance(error, _AmbiguousNumber) else ""
                    raise TextError(line, f"{cells[position][:40]!r} is not a value for {name!r}{hint}") from None
    return pa.table({name: pa.array(values, schema.field(name).type) for name, values in columns.items()})


def _value_of_empty_cell(kind: pa.DataType) -> str:
    """Return the value of an empty cell in a required column: "" for text. Raise ValueError for any other type."""
    if not pa.types.is_string(kind):
        raise ValueError
    return ""


def _normalize_header(cell: str) -> str:
    """Return a header cell as a column name: unquoted, in lower case, and with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').lower())


def _find_header(lines: list[str], keys: set[str]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and column names of the first line that has all `keys`, or raise ValueError."""
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        if keys <= set(map(_normalize_header, re.split(f"[{_SEPARATORS}]", line))):
            separator = csv.Sniffer().sniff(line.replace('"', "").strip(), _SEPARATORS).delimiter
            return number, separator, [_normalize_header(cell) for cell in line.split(separator)]
    *first_keys, last_key = sorted(keys)
    wanted = f"{', '.join(first_keys)} and {last_key}"
    raise ValueError(f"no header with the columns {wanted} is in its first {_HEADER_WITHIN_LINES} lines")


def _data_rows(lines: list[str], header: int, separator: str) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each non-blank row after the header: its line, its cells, and whether it ends the file with no newline."""
    padded = f"{separator} " in lines[header - 1]  # else a leading space is part of a name
    reader = csv.reader(lines[header:], delimiter=separator, skipinitialspace=padded)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                line = header + reader.line_num
                yield line, cells, line == len(lines) and not lines[-1].endswith(("\n", "\r"))
    except csv.Error as error:
        raise TextError(header + reader.line_num, str(error)) from None


class _AmbiguousNumber(ValueError):
    """A cell's number cannot be known for sure, because of how a spreadsheet has saved it."""


def parser_of(kind: pa.DataType, separator: str) -> Callable[[str], Any]:
    """Return a function that parses a CSV cell into a value of the Arrow type `kind`, or None if it is empty."""

    def parse_integer(cell: str) -> int:
        """Parse an integer, which may end in ".0". Refuse one in exponent form, or too large for the column's type."""
        if re.fullmatch(r"[-+]?\d[.,]?\d*[eE]\+?\d+", cell):
            raise _AmbiguousNumber("a spreadsheet has rounded it; restore the file as it was written")
        value = int(re.sub(r"[.,]0{1,2}$", "", cell))
        if not -(2 ** (kind.bit_width - 1)) <= value < 2 ** (kind.bit_width - 1):
            raise OverflowError
        return value

    def parse_float(cell: str) -> float:
        """Parse a float, which may have a decimal comma. Refuse one whose comma could also mark thousands."""
        if "," in cell and separator == "," and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
            raise _AmbiguousNumber("the comma may mark decimals or thousands")
        return float(cell.replace(",", "."))

    def parse_json(cell: str) -> Any:
        """Parse a JSON cell into a list, or into a map's pairs."""
        value = json.loads(cell)
        return pa.scalar(list(value.items()) if isinstance(value, dict) else value, kind).as_py()

    if pa.types.is_string(kind):
        return lambda cell: unmark(cell) if cell else None
    parse: Callable[[str], Any] = parse_json
    if pa.types.is_boolean(kind):
        parse = lambda cell: _FLAGS[cell.lower()]  # noqa: E731
    elif pa.types.is_primitive(kind):
        parse = parse_float if pa.types.is_floating(kind) else parse_integer
    return lambda cell: parse(cell.strip()) if cell.strip() else None
