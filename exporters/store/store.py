"""Writing one rank's files in a run folder. Everything here may block or fail, and runs in the writer's thread."""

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
_LEAST_BYTES_TO_END_A_SLOW_PART = 64 << 20  # if a smaller journal is slow to sync, its size is not the reason
_RESERVE_BYTES = 64 << 10
_SILENT_AFTER_S = 3.0
CALLS_LOST = "collectives are missing: the file system did not keep up"
REMOVED = "the run's files were removed while it was recorded"


class Store:
    """One rank's files in a run folder: its manifest, the part that is being written, and those that await sealing."""

    def __init__(
        self,
        root: Path,
        settings: Settings,
        launch: Launch,
        vocabulary: Vocabulary,
        on_stored: Callable[[Mapping[str, pa.Table]], None] = lambda _: None,
    ) -> None:
        """Claim an attempt in the run folder. `on_stored` is called with the rows once they are safe in the journal."""
        self._root, self._rank, self._vocabulary = root, launch.rank, vocabulary
        self._archives, self._on_stored = archives(settings.format), on_stored
        self.manifest = Manifest(root, settings, launch)
        self._encoder = Encoder(vocabulary, self.manifest.attempt)
        self.manifest_is_stale, self._changes_saved = False, 0
        self._part: Part | None = None
        self._unsealed: list[Part] = []
        self._parts_begun = 0
        rank_factor = max(len(settings.ranks or range(launch.world_size or 1)) / _RANKS_WITH_SHORT_PARTS, 1)
        self._longest_part_s = LONGEST_PART_S * rank_factor
        self._part_length_s = min(FIRST_PART_S * rank_factor**2, self._longest_part_s)
        self._part_deadline = self._next_seal = self._next_sync = 0.0
        # the rows of `steps` that may still get logged values, each with its copy in the current journal, if any
        self._open_rows: list[tuple[OpenRow, StepRow | None]] = []
        self._tensors: dict[tuple[str, int, str], TensorRow] = {}
        self._tensors_due: list[TensorRow] = []
        self.findings: deque[Finding] = deque()  # any thread may append to these four queues
        self.calls: deque[CollectiveRow] = deque()
        self.marks: deque[MarkRow] = deque()
        self.audits: deque[AuditRow] = deque()
        self._last_collective_time: float | None = None
        # the first and last step in each part, by optimizer
        self._step_spans: dict[int, dict[str, tuple[int, int]]] = {}
        # This file is deleted when the disk is full, so that the manifest has room to say so.
        self._reserve: Path | None = unfinished(self.manifest.path.with_suffix(".reserve"))
        self._reserve.write_bytes(bytes(_RESERVE_BYTES))

    def add_tensor_rows(self, rows: Sequence[TensorRow]) -> None:
        """Queue rows of the `tensors` table for the next frame, and keep them in case the run's files are removed."""
        self._tensors.update({(row.optimizer, row.vpp_stage, row.name): row for row in rows})
        self._tensors_due += rows

    def recover_from_removal(self) -> bool:
        """Check whether the run's files were deleted. If so, record the lost steps as gaps, and start a new part.

        Return whether any steps were lost. The check is needed because writes to a deleted file succeed.
        """
        journal_is_gone = self._part is not None and not self._part.journal.is_in_place()
        if not journal_is_gone and (
            self._part is not None or (self.manifest.path.exists() and self.manifest.is_ours())
        ):
            return False
        is_all_lost = not self.manifest.path.exists() or not self.manifest.is_ours()
        lost = [*self._unsealed, *filter(None, [self._part])]
        lost = [part for part in lost if is_all_lost or not part.journal.path.exists()]
        numbers = list(self._step_spans) if is_all_lost else [part.identity.number for part in lost]
        for part in lost:
            part.abandon()
        if self._part not in lost:  # the journal still exists, and only its file handle is stale
            self._retire_part()
        self._part, self._unsealed = None, [part for part in self._unsealed if part not in lost]
        spans = [self._step_spans.pop(number, {}) for number in numbers]
        for optimizer, (first, last) in (item for span in spans for item in span.items()):
            self.manifest.gaps.add(Gap(optimizer, first, last, REMOVED))
            self._open_rows = [
                (open_row, stored)
                for open_row, stored in self._open_rows
                if (open_row.row.optimizer, open_row.row.step) != (optimizer, last)
            ]
        if is_all_lost:
            self.manifest.parts.clear()
            self.manifest_is_stale = True
        if not self.manifest.is_ours():
            self._reserve = None
            self.manifest.claim_new_attempt()
            self._encoder = Encoder(self._vocabulary, self.manifest.attempt)
        self._tensors_due = list(self._tensors.values())
        return any(spans)

    def append(self, batches: Sequence[StepBatch], last: bool = False) -> None:
        """Write the batches and all queued rows to the journal as one frame, all or none.

        A part that is old or large enough is ended first. `last` closes every row of `steps` that is still open.
        """
        if self._part is not None and (
            time.monotonic() >= self._part_deadline or self._part.journal.size >= _LARGEST_JOURNAL_BYTES
        ):
            self._retire_part()
        open_rows = [(open_row, stored if self._part else None) for open_row, stored in self._open_rows]
        open_rows += [(batch.open_row, None) for batch in batches if not batch.unfinished]
        # `closed` is read before the row, so that no value is logged in between and lost.
        states = [(open_row, stored, last or open_row.closed, open_row.row) for open_row, stored in open_rows]
        closed = [row for _, _, is_closed, row in states if is_closed]
        still_open = [(open_row, stored, row) for open_row, stored, is_closed, row in states if not is_closed]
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
        queued_rows = {name: [queue[index] for index in range(len(queue))] for name, queue in queues.items() if queue}
        tables |= {name: self._encoder.rows(name, rows) for name, rows in queued_rows.items()}
        if closed:
            tables["steps"] = self._encoder.rows("steps", closed)
        if changed := [row for _, stored, row in still_open if row is not stored]:
            tables[OPEN_STEPS] = self._encoder.rows("steps", changed)
        if tables:
            span = self._step_spans.setdefault(self._write_frame(tables), {})
            for row in (batch.row for batch in batches):
                span[row.optimizer] = span.get(row.optimizer, (row.step,))[0], row.step
        for name, rows in queued_rows.items():
            for _ in rows:
                queues[name].popleft()
        self._track_collective_silence("collectives" in queued_rows)
        self._open_rows, self._tensors_due = [(open_row, row) for open_row, _, row in still_open], []

    def _track_collective_silence(self, called: bool) -> None:
        """Note in the manifest whether this rank has called no collective for a few seconds, after calling some.

        That tells a rank that is alive but has stopped calling from one whose last rows were lost to a kill.
        """
        self._last_collective_time = time.monotonic() if called else self._last_collective_time
        silent = (
            self._last_collective_time is not None and time.monotonic() - self._last_collective_time > _SILENT_AFTER_S
        )
        self.manifest_is_stale |= silent != self.manifest.silent
        self.manifest.silent = silent

    def _write_frame(self, tables: Mapping[str, pa.Table]) -> int:
        """Append the tables to the current part, starting one if needed, and call `on_stored`. Return the part's
        number.
        """
        if self._part is None:
            self._part = Part(self._root, PartId(self.manifest.attempt, self._rank, self._parts_begun), self._archives)
            self._parts_begun += 1
            self._part_deadline = time.monotonic() + self._part_length_s
            self._part_length_s = min(4 * self._part_length_s, self._longest_part_s)
        try:
            self._part.append(tables)
        except OSError:
            self._retire_part()
            raise
        self._on_stored({name: rows for name, rows in tables.items() if name != OPEN_STEPS})
        return self._part.identity.number

    def _retire_part(self) -> None:
        """End the current part: queue it for sealing, or delete it if its journal is empty."""
        part, self._part = self._part, None
        if part is not None and part.journal.size:
            self._unsealed.append(part)
        elif part is not None:
            part.abandon()
            part.journal.discard()
            self._parts_begun -= not part.journal.path.exists()

    def sync(self, is_urgent: bool) -> None:
        """Call `fsync` on the journal if that is due or urgent.

        An object store uploads the whole file at each sync, so a large part whose sync is slow is ended.
        """
        if self._part is not None and (is_urgent or time.monotonic() >= self._next_sync):
            began = time.monotonic()
            try:
                self._part.journal.sync()
            except OSError:
                self._retire_part()
                raise
            spent = time.monotonic() - began
            self._next_sync = began + max(_SYNC_EVERY_S, min(spent, _LONGEST_SYNC_S) / _SYNC_SHARE)
            if spent > _LONGEST_SYNC_S and self._part.journal.size > _LEAST_BYTES_TO_END_A_SLOW_PART:
                self._retire_part()

    def seal_parts_and_save_manifest(self) -> None:
        """Seal the ended parts once a newer journal holds their open rows, and save or touch the manifest."""
        try:
            while self._unsealed and (self._part or not self._open_rows) and time.monotonic() >= self._next_seal:
                self._next_seal = time.monotonic() + 60  # stays if sealing fails, since a retry reads the journal
                self._unsealed[0].seal()
                part = self._unsealed.pop(0)
                self.manifest.parts[part.identity.number] = dict(part.rows)
                self.manifest_is_stale, self._next_seal = True, 0.0
        finally:
            self._save_manifest_if_changed()
            self.manifest.heartbeat()

    def finish(self) -> None:
        """Seal every part, and save the manifest as finished. A part that cannot be sealed keeps its journal."""
        self._retire_part()
        self._free_reserve()
        self._next_seal = 0.0
        self.manifest.finished = self.manifest_is_stale = True
        try:
            self.seal_parts_and_save_manifest()
        finally:
            for part in self._unsealed:
                part.abandon()

    def _save_manifest_if_changed(self) -> None:
        """Save the manifest if it has changed. If that fails, as on a full disk, free the reserve file and retry."""
        change_count = self.manifest.gaps.changes + len(self.manifest.changes)
        if self.manifest_is_stale or change_count != self._changes_saved:
            self.manifest_is_stale, self._changes_saved = False, -1  # another thread may set it meanwhile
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
            self._changes_saved = change_count

    def _free_reserve(self) -> None:
        """Delete the file that reserves disk space for the manifest."""
        if self._reserve is not None:
            with contextlib.suppress(OSError):
                self._reserve.unlink()
            self._reserve = None
