"""One part of a run while it is written: a journal, and the table files that will replace it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from trainprobe.exporters import journal, layout
from trainprobe.exporters.csv import CsvExporter
from trainprobe.exporters.files import RawFile
from trainprobe.exporters.parquet import ParquetExporter


class Exporter(Protocol):
    """Writes one table to one file."""

    def write(self, table: pa.Table) -> None: ...
    def finish(self) -> None: ...


_EXPORTERS: dict[str, Callable[[RawFile, int], Exporter]] = {"parquet": ParquetExporter, "csv": CsvExporter}


class Part:
    """The table files grow beside the journal under hidden names, so that sealing takes no time.

    Only the journal has to succeed. If a table file fails, sealing makes them all anew from the journal.
    """

    def __init__(self, root: Path, identity: layout.PartId, formats: Sequence[str]) -> None:
        self.identity = identity
        self.rows: Counter[str] = Counter()
        self.journal = RawFile(identity.path(root, layout.JOURNAL))
        self._root, self._formats = root, formats
        self._files: dict[tuple[str, str], tuple[RawFile, Exporter]] = {}
        self._files_are_whole = True

    def append(self, tables: Mapping[str, pa.Table]) -> None:
        journal.append(self.journal, tables)
        self.rows.update({name: table.num_rows for name, table in tables.items() if name != journal.OPEN_STEPS})
        if self._files_are_whole:
            try:
                self._export(tables)
            except Exception:  # noqa: BLE001 - the rows are safe, and `seal` raises if the fault lasts
                self._discard_files()

    def seal(self) -> None:
        self.journal.close()
        try:
            if not self._files_are_whole:
                with contextlib.suppress(journal.TornJournal):  # a failed append, whose rows went to a later part
                    for tables in journal.frames(self.journal.path):
                        self._export(tables)
            for (kind, name), (file, exporter) in self._files.items():
                exporter.finish()
                file.publish(self.identity.path(self._root, kind, name))
        finally:
            self._discard_files()
        self.journal.path.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Let go of the files, and leave the journal as it is."""
        self._discard_files()
        self.journal.close()

    def _export(self, tables: Mapping[str, pa.Table]) -> None:
        for name in tables.keys() - {journal.OPEN_STEPS}:
            for kind in self._formats:
                if (kind, name) not in self._files:
                    file = RawFile(layout.unfinished(self.identity.path(self._root, kind, name)), overwrite=True)
                    self._files[kind, name] = file, _EXPORTERS[kind](file, self.identity.rank)
                self._files[kind, name][1].write(tables[name])

    def _discard_files(self) -> None:
        for file, _ in self._files.values():
            file.discard()
        self._files, self._files_are_whole = {}, False
