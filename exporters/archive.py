"""The base of the Parquet and CSV exporters, whose files are the run itself and are what `load` reads."""

import uuid
from typing import Protocol

import pyarrow as pa

from trainprobe.exporters.base import Destination, Exporter
from trainprobe.exporters.files import RawFile
from trainprobe.exporters.layout import PartId, unfinished


class TableWriter(Protocol):
    """Writes one table's rows to one file, in one format."""

    def write(self, rows: pa.Table) -> None: ...
    def finish(self) -> None: ...


class ArchiveExporter(Exporter):
    """An exporter that writes one part of the run, as a file for each table. The files have hidden names until `close`.

    The store gives it the same rows as the journal, which its files then replace. The rows are in the journal's form:
    without `rank`, which is the name of a folder, and with strings that may be dictionary-encoded.
    """

    def writer(self, file: RawFile, rank: int) -> TableWriter:
        """Return this format's writer for a new table file."""
        raise NotImplementedError

    def open(self, destination: Destination) -> None:
        self._folder, self._part = destination.folder, PartId(destination.attempt, destination.rank, destination.part)
        self._files: dict[str, tuple[RawFile, TableWriter]] = {}

    def write(self, table: str, rows: pa.Table) -> None:
        """Append rows to the table's hidden file, which is created on first use."""
        if table not in self._files:  # after a kill, several processes may be sealing the same part
            path = self._part.path(self._folder, self.kind, table)
            file = RawFile(unfinished(path.with_name(f"{path.name}.{uuid.uuid4().hex}")))
            self._files[table] = file, self.writer(file, self._part.rank)
        self._files[table][1].write(rows)

    def close(self) -> None:
        """Finish each table's file, and rename it to its final name."""
        for table, (file, writer) in self._files.items():
            writer.finish()
            file.publish(self._part.path(self._folder, self.kind, table))

    def discard(self) -> None:
        """Delete the hidden files that `close` has not renamed."""
        for file, _ in self._files.values():
            file.discard()
