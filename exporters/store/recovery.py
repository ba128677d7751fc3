"""Sealing the journals that a killed process has left, so that any Parquet or CSV reader sees all of its rows."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.exporters import layout
from trainprobe.exporters.archive import ArchiveExporter
from trainprobe.exporters.files import replace_file
from trainprobe.exporters.registry import archives
from trainprobe.exporters.store import journal
from trainprobe.exporters.store.attempts import attempts_in
from trainprobe.exporters.store.liveness import State, forget_last_batch, last_batch, last_sign, state_of
from trainprobe.exporters.store.part import Archives
from trainprobe.exporters.store.reader import Folder, rows_in


def seal_killed(root: Path, rank: int | None = None, progress: Callable[[], None] = lambda: None) -> None:
    """Turn the journals of killed processes, of one rank or of all, into Parquet or CSV files.

    A journal that cannot be sealed, as in a folder that is read-only or another user's, stays and loses nothing.
    `progress` is called for each frame that is read.
    """
    folder = Folder(root)
    journals = folder.journals(None if rank is None else {rank})
    for manifest in folder.manifests(journals):
        rank_parts = sorted(
            part for part in journals if (part.attempt, part.rank) == (manifest["attempt"], manifest["rank"])
        )
        # Nothing shows whether the writer is alive if its manifest names no process: such a writer has no heartbeat
        # either.
        if not rank_parts or "process" not in manifest:
            continue
        state = state_of(root, manifest)
        if state is State.KILLED or (state is State.SILENT and _has_restarted(root, rank_parts[0])):
            # The process may have written more between the first read of its manifest and its death.
            manifest = next(iter(folder.manifests(rank_parts)), manifest)
            if state is State.KILLED:  # stored first, since sealing changes the files' modification times
                manifest |= {"last_sign": last_sign(root, manifest), "batch": last_batch(manifest)}
            for part in rank_parts:
                is_last = part.number == max([rank_parts[-1].number, *manifest["parts"]])
                with contextlib.suppress(OSError, ValueError, pa.ArrowException):
                    _seal_part(root, part, manifest, state, _frames_to_seal(journals[part], is_last, progress))


def _has_restarted(root: Path, part: layout.PartId) -> bool:
    """Return whether the part's rank has a manifest in a later attempt."""
    later = (attempt for attempt in attempts_in(root, part.rank) if attempt > part.attempt)
    return any(layout.rank_manifest(root, attempt, part.rank).exists() for attempt in later)


def _seal_part(
    root: Path, part: layout.PartId, manifest: dict[str, Any], state: State, frames: Iterator[dict[str, pa.Table]]
) -> None:
    """Write a journal's frames as table files. For a killed writer, also update its manifest and delete the journal.

    Nothing is done if the journal is another user's, the part is sealed already, or an existing file has more rows.
    """
    journal_path, formats = part.path(root, layout.JOURNAL), archives(manifest["settings"].get("format", ()))
    # the run's owner could not write to folders that this user creates
    if hasattr(os, "geteuid") and journal_path.stat().st_uid != os.geteuid():
        return
    if part.number in manifest["parts"] or (state is State.SILENT and _is_sealed(root, part, formats)):
        return  # in a copied run, the journal may be older than the files that were made from it
    files = Archives(root, part, formats)
    try:
        for tables in frames:
            files.write(tables)
        paths = [(part.path(root, kind.kind, table), table) for kind in formats for table in files.rows]
        if any(path.exists() and rows_in(path, table) > files.rows[table] for path, table in paths):
            return
        files.publish()
    finally:
        files.discard()
    if state is State.SILENT:  # a writer that wakes up goes on with its journal, and replaces these files
        return
    manifest["parts"][part.number] = dict(files.rows)
    stored = manifest | {"gaps": list(map(asdict, manifest["gaps"]))}
    replace_file(layout.rank_manifest(root, part.attempt, part.rank), json.dumps(stored, indent=1).encode())
    for path, _ in paths:
        for leftover in path.parent.glob(f".{path.name}*.tmp"):
            leftover.unlink(missing_ok=True)
    journal_path.unlink(missing_ok=True)
    forget_last_batch(manifest)


def _is_sealed(root: Path, part: layout.PartId, formats: Sequence[type[ArchiveExporter]]) -> bool:
    """Return whether a part has a `steps` file that is at least as recent as its journal."""
    steps = part.path(root, formats[0].kind, "steps")
    return steps.exists() and steps.stat().st_mtime >= part.path(root, layout.JOURNAL).stat().st_mtime


def _frames_to_seal(path: Path, is_last: bool, progress: Callable[[], None]) -> Iterator[dict[str, pa.Table]]:
    """Yield a journal's frames. For a rank's last part, then yield its rows of `steps` that were never closed."""
    still_open: dict[tuple[str, int], pa.Table] = {}
    with contextlib.suppress(journal.TornJournal):
        for frame in journal.frames(path):
            for name in (name for name in (journal.OPEN_STEPS, "steps") if name in frame):
                keys = zip(frame[name]["optimizer"].to_pylist(), frame[name]["step"].to_pylist(), strict=True)
                for index, key in enumerate(keys):
                    still_open.pop(key, None)
                    if name == journal.OPEN_STEPS:
                        still_open[key] = frame[name].slice(index, 1)
            progress()
            yield frame
    if still_open and is_last:
        yield {"steps": pa.concat_tables(still_open.values())}
