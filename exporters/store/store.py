"""One rank's files in a run folder. Everything here may block or fail, and runs in the writer's thread."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.core.config.settings import Settings
from trainprobe.core.launch import Launch
from trainprobe.core.schema.arrow import Encoder
from trainprobe.core.schema.audits import AuditRow
from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import MarkRow, OpenRow, StepRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.exporters.layout import PartId, unfinished
from trainprobe.exporters.registry import archives
from trainprobe.exporters.store.journal import OPEN_STEPS
from trainprobe.exporters.store.manifest import Manifest
from trainprobe.exporters.store.part import Part

# Parts start short, so that other tools soon find files, and grow, so that a day leaves about fifty.
FIRST_PART_S = 2.0
LONGEST_PART_S = 1800.0
_RANKS_WITH_SHORT_PARTS = 8  # more get longer ones, or a week's files would be too many for a shared file system
# NFS and mounted object stores keep what is written to an open file on this machine, until it is synced.
_SYNC_EVERY_S, _SYNC_SHARE, _LONGEST_SYNC_S = 1.0, 0.05, 3.0
# A Parquet writer keeps a little for each row group until its file ends.
_LARGEST_JOURNAL_BYTES = 8 << 30
_LEAST_ENDED_BYTES = 64 << 20  # the sync of a smaller journal is slow for another reason than its size
_RESERVE_BYTES = 64 << 10
_SILENT_AFTER_S = 3.0
CALLS_LOST = "collectives are missing: the file system did not keep up"
REMOVED = "the run's files were removed while it was recorded"


class Store:
    def __init__(
        self,
        root: Path,
        settings: Settings,
        launch: Launch,
        vocabulary: Vocabulary,
        on_stored: Callable[[Mapping[str, pa.Table]], None] = lambda _: None,
    ) -> None:
        """`on_stored` gets the rows once they are safe in the journal."""
        self._root, self._rank, self._vocabulary = root, launch.rank, vocabulary
        self._archives, self._on_stored = archives(settings.format), on_stored
        self.manifest = Manifest(root, settings, launch)
        self._encoder = Encoder(vocabulary, self.manifest.attempt)
        self.manifest_is_stale, self._notes_saved = False, 0
        self._part: Part | None = None
        self._unsealed: list[Part] = []
        self._parts_begun = 0
        crowding = max(len(settings.ranks or range(launch.world_size or 1)) / _RANKS_WITH_SHORT_PARTS, 1)
        self._longest_part_s = LONGEST_PART_S * crowding
        self._part_length_s = min(FIRST_PART_S * crowding**2, self._longest_part_s)
        self._part_ends = self._next_seal = self._next_sync = 0.0
        self._open: list[tuple[OpenRow, StepRow | None]] = []  # each with its row in the present journal
        self._tensors: dict[tuple[str, int, str], TensorRow] = {}
        self._tensors_due: list[TensorRow] = []
        self.findings: deque[Finding] = deque()  # any thread may add to it
        self.calls: deque[CollectiveRow] = deque()  # and to this
        self.marks: deque[MarkRow] = deque()
        self.audits: deque[AuditRow] = deque()
        self._last_call: float | None = None
        self._spans: dict[int, dict[str, tuple[int, int]]] = {}  # each part's first and last steps
        # Given up when the disk is full, so that the manifest has room to say so.
        self._reserve: Path | None = unfinished(self.manifest.path.with_suffix(".reserve"))
        self._reserve.write_bytes(bytes(_RESERVE_BYTES))

    def describe(self, rows: Sequence[TensorRow]) -> None:
        self._tensors.update({(row.optimizer, row.vpp_stage, row.name): row for row in rows})
        self._tensors_due += rows

    def notice_removal(self) -> bool:
        """Writes to a removed file succeed, so look. What is gone goes on record, and writing starts afresh."""
        journal_is_gone = self._part is not None and not self._part.journal.is_in_place()
        if not journal_is_gone and (
            self._part is not None or (self.manifest.path.exists() and self.manifest.is_ours())
        ):
            return False
        everything = not self.manifest.path.exists() or not self.manifest.is_ours()
        lost = [*self._unsealed, *filter(None, [self._part])]
        lost = [part for part in lost if everything or not part.journal.path.exists()]
        numbers = list(self._spans) if everything else [part.identity.number for part in lost]
        for part in lost:
            part.abandon()
        if self._part not in lost:  # only our handle of it has gone stale
            self._retire_part()
        self._part, self._unsealed = None, [part for part in self._unsealed if part not in lost]
        spans = [self._spans.pop(number, {}) for number in numbers]
        for optimizer, (first, last) in (item for span in spans for item in span.items()):
            self.manifest.gaps.add(Gap(optimizer, first, last, REMOVED))
            self._open = [(r, state) for r, state in self._open if (r.row.optimizer, r.row.step) != (optimizer, last)]
        if everything:
            self.manifest.parts.clear()
            self.manifest_is_stale = True
        if not self.manifest.is_ours():
            self._reserve = None
            self.manifest.claim_anew()
            self._encoder = Encoder(self._vocabulary, self.manifest.attempt)
        self._tensors_due = list(self._tensors.values())
        return any(spans)

    def append(self, batches: Sequence[StepBatch], last: bool = False) -> None:
        """Put the batches in the journal, all or none. `last` closes every row of `steps`."""
        if self._part is not None and (
            time.monotonic() >= self._part_ends or self._part.journal.size >= _LARGEST_JOURNAL_BYTES
        ):
            self._retire_part()
        known = [(one, stored if self._part else None) for one, stored in self._open]
        known += [(batch.open_row, None) for batch in batches if not batch.unfinished]
        # `closed` is read before the row, so that no value is logged in between and lost.
        states = [(one, stored, last or one.closed, one.row) for one, stored in known]
        closed = [row for _, _, is_closed, row in states if is_closed]
        still_open = [(one, stored, row) for one, stored, is_closed, row in states if not is_closed]
        tables = {"tensors": self._encoder.rows("tensors", self._tensors_due)} if self._tensors_due else {}
        if batches:
            names = {"stats", "signals"}.union(*(batch.details for batch in batches))
            tables |= {name: self._encoder.table(name, batches) for name in sorted(names)}
        queues: dict[str, deque[Any]] = {
            "findings": self.findings,
            "collectives": self.calls,
            "marks": self.marks,
            "audits": self.audits,
        }
        taken = {name: [queue[index] for index in range(len(queue))] for name, queue in queues.items() if queue}
        tables |= {name: self._encoder.rows(name, rows) for name, rows in taken.items()}
        if closed:
            tables["steps"] = self._encoder.rows("steps", closed)
        if changed := [row for _, stored, row in still_open if row is not stored]:
            tables[OPEN_STEPS] = self._encoder.rows("steps", changed)
        if tables:
            span = self._spans.setdefault(self._write(tables), {})
            for row in (batch.row for batch in batches):
                span[row.optimizer] = span.get(row.optimizer, (row.step,))[0], row.step
        for name, rows in taken.items():
            for _ in rows:
                queues[name].popleft()
        self._note_silence("collectives" in taken)
        self._open, self._tensors_due = [(one, row) for one, _, row in still_open], []

    def _note_silence(self, called: bool) -> None:
        """A rank that is alive and makes no more collectives has not merely lost its last rows to a kill."""
        self._last_call = time.monotonic() if called else self._last_call
        silent = self._last_call is not None and time.monotonic() - self._last_call > _SILENT_AFTER_S
        self.manifest_is_stale |= silent != self.manifest.silent
        self.manifest.silent = silent

    def _write(self, tables: Mapping[str, pa.Table]) -> int:
        if self._part is None:
            self._part = Part(self._root, PartId(self.manifest.attempt, self._rank, self._parts_begun), self._archives)
            self._parts_begun += 1
            self._part_ends = time.monotonic() + self._part_length_s
            self._part_length_s = min(4 * self._part_length_s, self._longest_part_s)
        try:
            self._part.append(tables)
        except OSError:
            self._retire_part()
            raise
        self._on_stored({name: rows for name, rows in tables.items() if name != OPEN_STEPS})
        return self._part.identity.number

    def _retire_part(self) -> None:
        part, self._part = self._part, None
        if part is not None and part.journal.size:
            self._unsealed.append(part)
        elif part is not None:
            part.abandon()
            part.journal.discard()
            self._parts_begun -= not part.journal.path.exists()

    def sync(self, is_urgent: bool) -> None:
        """An object store takes the whole file each time, so a part whose sync takes long is ended."""
        if self._part is not None and (is_urgent or time.monotonic() >= self._next_sync):
            began = time.monotonic()
            try:
                self._part.journal.sync()
            except OSError:
                self._retire_part()
                raise
            spent = time.monotonic() - began
            self._next_sync = began + max(_SYNC_EVERY_S, min(spent, _LONGEST_SYNC_S) / _SYNC_SHARE)
            if spent > _LONGEST_SYNC_S and self._part.journal.size > _LEAST_ENDED_BYTES:
                self._retire_part()

    def tidy(self) -> None:
        """Seal the parts that have ended, once a newer journal holds their open rows, and save the manifest."""
        try:
            while self._unsealed and (self._part or not self._open) and time.monotonic() >= self._next_seal:
                self._next_seal = time.monotonic() + 60  # stays if sealing fails, since a retry reads the journal
                self._unsealed[0].seal()
                part = self._unsealed.pop(0)
                self.manifest.parts[part.identity.number] = dict(part.rows)
                self.manifest_is_stale, self._next_seal = True, 0.0
        finally:
            self._save_manifest()
            self.manifest.show_life()

    def finish(self) -> None:
        self._retire_part()
        self._free_reserve()
        self._next_seal = 0.0
        self.manifest.finished = self.manifest_is_stale = True
        try:
            self.tidy()
        finally:
            for part in self._unsealed:
                part.abandon()

    def _save_manifest(self) -> None:
        notes = self.manifest.gaps.changes + len(self.manifest.changes)
        if self.manifest_is_stale or notes != self._notes_saved:
            self.manifest_is_stale, self._notes_saved = False, -1  # another thread may set it meanwhile
            try:
                self.manifest.save()
            except OSError:
                reserve = self._reserve
                self._free_reserve()
                self.manifest.save()
                self._reserve = reserve  # or the journal would take the room that the next save needs
                if reserve is not None:
                    with contextlib.suppress(OSError):
                        reserve.write_bytes(bytes(_RESERVE_BYTES))
            self._notes_saved = notes

    def _free_reserve(self) -> None:
        if self._reserve is not None:
            with contextlib.suppress(OSError):
                self._reserve.unlink()
            self._reserve = None
