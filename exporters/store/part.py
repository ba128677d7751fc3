"""One part of a run while it is written: a journal, and the table files that will replace it."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from trainprobe.exporters.archive import ArchiveExporter
from trainprobe.exporters.base import Destination
from trainprobe.exporters.files import RawFile
from trainprobe.exporters.layout import JOURNAL, PartId
from trainprobe.exporters.store import journal


class Archives:
    """The Parquet and CSV exporters of one part, which are written, published and discarded together."""

    def __init__(self, root: Path, identity: PartId, kinds: Sequence[type[ArchiveExporter]]) -> None:
        self._exporters = [kind() for kind in kinds]
        self.rows: Counter[str] = Counter()
        for exporter in self._exporters:
            exporter.open(Destination(root, identity.attempt, identity.rank, identity.number))

    def write(self, tables: Mapping[str, pa.Table]) -> None:
        """Give the tables to each exporter and count their rows, leaving out the steps that are still open."""
        for name in tables.keys() - {journal.OPEN_STEPS}:
            self.rows[name] += tables[name].num_rows
            for exporter in self._exporters:
                exporter.write(name, tables[name])

    def publish(self) -> None:
        """Finish the part's files, and give them their final names."""
        for exporter in self._exporters:
            exporter.close()

    def discard(self) -> None:
        """Delete the files that have not been published."""
        for exporter in self._exporters:
            exporter.discard()


class Part:
    """A part that is being written: its journal, and the Parquet or CSV files that grow beside it.

    Only the journal has to succeed. If a table file fails, sealing rebuilds them all from the journal.
    """

    def __init__(self, root: Path, identity: PartId, kinds: Sequence[type[ArchiveExporter]]) -> None:
        self.identity = identity
        self.rows: Counter[str] = Counter()
        self.journal = RawFile(identity.path(root, JOURNAL))
        self._new_files = partial(Archives, root, identity, kinds)
        self._files: Archives | None = self._new_files()

    def append(self, tables: Mapping[str, pa.Table]) -> None:
        """Append the tables to the journal, and to the table files unless those have failed."""
        journal.append(self.journal, tables)
        self.rows.update({name: table.num_rows for name, table in tables.items() if name != journal.OPEN_STEPS})
        if self._files is not None:
            try:
                self._files.write(tables)
            except Exception:  # noqa: BLE001 - the rows are safe, and `seal` raises if the fault lasts
                self._discard_files()

    def seal(self) -> None:
        """Publish the part's table files, rebuilt from the journal if they had failed, and delete the journal."""
        self.journal.close()
        try:
            if self._files is None:
                self._files = self._new_files()
                with contextlib.suppress(journal.TornJournal):  # a failed append, whose rows went to a later part
                    for tables in journal.frames(self.journal.path):
                        self._files.write(tables)
            self._files.publish()
        finally:
            self._discard_files()
        self.journal.path.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Delete the unpublished table files, and close the journal but leave it on disk."""
        self._discard_files()
        self.journal.close()

    def _discard_files(self) -> None:
        files, self._files = self._files, None
        if files is not None:
            files.discard()
