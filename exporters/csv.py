"""Writing CSV files.

Lists and logged values are JSON text. Text that a spreadsheet would run as a formula gets an apostrophe in
front. `rank` comes last, where it shows the reader that the row is whole.
"""

import json

import pyarrow as pa
import pyarrow.csv

from trainprobe.core.schema.arrow import array_of
from trainprobe.exporters.archive import ArchiveExporter, TableWriter
from trainprobe.exporters.files import RawFile

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def _needs_apostrophe(text: str) -> bool:
    """Return whether a spreadsheet could run the text as a formula, or it starts with an apostrophe itself."""
    return text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)


def unmark(text: str) -> str:
    """Remove the apostrophe that `marked` has put in front of a cell's text, if any."""
    return text[1:] if text.startswith("'") and _needs_apostrophe(text[1:]) else text


def marked(text: str) -> str:
    """Return the text with an apostrophe in front if a spreadsheet could run it as a formula."""
    return f"'{text}" if _needs_apostrophe(text) else text


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Return a string array with an apostrophe in front of each text that a spreadsheet could run as a formula."""
    return array_of([text and marked(text) for text in texts.to_pylist()], pa.string())


def _csv_column(column: pa.Array) -> pa.Array:
    """Return a column as it is written to CSV: text with formulas escaped, and lists and maps as JSON."""
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_buffers(
            column.type,
            len(column),
            column.indices.buffers(),
            _escape_formulas(column.dictionary),
            offset=column.offset,
        )
    if pa.types.is_string(column.type):
        return _escape_formulas(column)
    if pa.types.is_nested(column.type):
        values = (
            (dict(pairs or ()) for pairs in column.to_pylist()) if pa.types.is_map(column.type) else column.to_pylist()
        )
        return array_of(
            [None if value is None else json.dumps(value, ensure_ascii=False) for value in values], pa.string()
        )
    return column


class CsvExporter(ArchiveExporter):
    kind = "csv"

    def writer(self, file: RawFile, rank: int) -> TableWriter:
        return CsvWriter(file, rank)


class CsvWriter:
    """Writes one table's rows to a CSV file."""

    def __init__(self, file: RawFile, rank: int | None) -> None:
        """Set up a writer that adds `rank` as the last column. Pass None if the rows already have that column."""
        self._file = file
        self._rank = rank

    def write(self, rows: pa.Table) -> None:
        """Append the rows, after a header line if the file is empty."""
        for batch in rows.to_batches():
            columns, names = list(map(_csv_column, batch.columns)), batch.schema.names
            if self._rank is not None:
                columns, names = [*columns, array_of([self._rank] * batch.num_rows, pa.int32())], [*names, "rank"]
            if not self._file.size:
                self._file.write(",".join(names).encode() + b"\n")
            schema = pa.schema([(name, column.type) for name, column in zip(names, columns, strict=True)])
            options = pyarrow.csv.WriteOptions(include_header=False)
            pyarrow.csv.write_csv(
                pa.RecordBatch.from_arrays(columns, schema=schema), pa.PythonFile(self._file, "w"), options
            )

    def finish(self) -> None:
        """Do nothing, since every row is already in the file."""
