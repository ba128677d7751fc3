"""Reading a run folder: every undamaged row is returned, and each problem is described in a sentence."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.core.errors import RunError, describe
from trainprobe.core.schema.batch import Gap
from trainprobe.core.schema.tables import SCHEMAS, conform, with_rank
from trainprobe.core.text import TextError
from trainprobe.exporters import layout
from trainprobe.exporters.layout import JOURNAL, PartId
from trainprobe.exporters.registry import ARCHIVES
from trainprobe.exporters.store import journal, parquet_reader, pushdown
from trainprobe.exporters.store.csv_reader import read_csv
from trainprobe.exporters.store.journal import NewerFormat
from trainprobe.exporters.store.manifest_file import read_manifest

_READ_ERRORS = (OSError, ValueError, pa.ArrowException)
_ARCHIVE_FORMATS = tuple(ARCHIVES)
_JOURNAL_CHUNK_BYTES, _JOURNAL_CHUNK_FRAMES = 4 << 20, 256


@dataclass
class Bookmark:
    """How far a reader has come in one table of one part. A sealed file has the journal's rows in the same order."""

    journal_offset: int = 0
    rows: int = 0
    is_done: bool = False


Bookmarks = dict[tuple[str, PartId], Bookmark]  # by table and part


def _journal_chunks(
    journal_path: Path, table: str, columns: Collection[str] | None, bookmark: Bookmark
) -> Iterator[pa.Table]:
    """Yield a table's rows in a journal from the bookmark on, and advance the bookmark.

    Frames are joined into larger chunks, since each chunk has an overhead for its reader.
    """
    names = [table, journal.OPEN_STEPS] if table == "steps" else [table]
    buffered, size = list[pa.Table](), 0

    def drain_buffer() -> Iterator[pa.Table]:
        """Yield the buffered rows, joined into one table for each run of equal schemas, and empty the buffer."""
        for _, same_schema in groupby(buffered, lambda rows: rows.schema):
            yield conform(pa.concat_tables(same_schema), table, columns).combine_chunks()
        buffered.clear()

    try:
        for frame, end in journal.frames_from(journal_path, bookmark.journal_offset, set(names)):
            bookmark.journal_offset = end
            bookmark.rows += frame[table].num_rows if table in frame else 0
            buffered += (frame[name] for name in names if name in frame)
            size += sum(rows.get_total_buffer_size() for rows in frame.values())
            if size >= _JOURNAL_CHUNK_BYTES or len(buffered) >= _JOURNAL_CHUNK_FRAMES:
                size = 0
                yield from drain_buffer()
    except _READ_ERRORS:
        yield from drain_buffer()
        raise
    yield from drain_buffer()


def is_behind(path: Path, table: str, journal_path: Path) -> bool:
    """Return whether a part's journal has more of a table's rows than the file at `path` has.

    Each holds a prefix of the same rows. In a run that was copied twice to one place, either may be the older.
    """
    journal_rows, steps = 0, set[tuple[str, int]]()
    with contextlib.suppress(*_READ_ERRORS):
        for frame in journal.frames(journal_path, {table, journal.OPEN_STEPS} if table == "steps" else {table}):
            for rows in frame.values():
                if table == "steps":
                    steps.update(zip(rows["optimizer"].to_pylist(), rows["step"].to_pylist(), strict=True))
                journal_rows = len(steps) or journal_rows + rows.num_rows
    return journal_rows > rows_in(path, table)


def rows_in(path: Path, table: str) -> int:
    """Return how many rows a table's file holds, or 0 if it is damaged."""
    with contextlib.suppress(*_READ_ERRORS):
        return (
            parquet_reader.count_rows(path)
            if path.suffix == ".parquet"
            else read_csv(path, table, layout.rank_of(path.parent.name) or 0, []).num_rows
        )
    return 0


class Folder:
    """A reader of a run's files. Each call lists the folder again, so a live run shows its latest rows."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems: dict[str, None] = {}  # an ordered set

    def manifests(self, of: Iterable[PartId] | None = None) -> list[dict[str, Any]]:
        """Return the valid manifests, sorted by attempt and rank: all, or only those that the parts `of` belong to."""
        manifests = []
        part_manifests = {layout.rank_manifest(self.root, part.attempt, part.rank) for part in of or ()}
        paths = (
            self.root.glob(f"{layout.ATTEMPTS}/*/rank=*.json") if of is None else filter(Path.exists, part_manifests)
        )
        for path in sorted(paths):
            with self._reporting_errors(path):
                content = read_manifest(path)
                for key, kind in (("attempt", int), ("rank", int), ("parts", dict), ("gaps", list), ("settings", dict)):
                    if not isinstance(content.get(key), kind):
                        raise ValueError(f"it lacks {key!r}")
                try:
                    content["gaps"] = [Gap(**gap) for gap in content["gaps"]]
                    content["parts"] = {int(number): dict(rows) for number, rows in content["parts"].items()}
                except TypeError as error:
                    raise ValueError(error) from None
                manifests.append(content)
        return sorted(manifests, key=lambda content: (content["attempt"], content["rank"]))

    def journals(self, ranks: Container[int] | None = None) -> dict[PartId, Path]:
        """Return the path of each part's journal, for these ranks or for all."""
        return self._list_files(JOURNAL, "", ranks)

    def parts(self, ranks: Container[int] | None = None) -> set[PartId]:
        """Return the parts that have a journal or a table file, for these ranks or for all."""
        listings = (
            self._list_files(kind, table, ranks)
            for kind in _ARCHIVE_FORMATS
            for table in ("steps", "findings", "collectives")
        )
        return set(self.journals(ranks)).union(*listings)

    def inspect(self) -> dict[str, Any]:
        """Check the manifests, file lists and Parquet footers, and add what is wrong to `problems`. No rows are read.

        Return the run's own manifest, or {} if it is unreadable. Raise `RunError` if the folder is not a run.
        """
        if not self.root.is_dir():
            raise RunError(f"{self.root} is not a folder" if self.root.exists() else f"{self.root} does not exist")
        manifest: dict[str, Any] = {}
        with self._reporting_errors(self.root / layout.MANIFEST):
            manifest = read_manifest(self.root / layout.MANIFEST)
        manifests = self.manifests()
        journals = self.journals()
        files = {(kind, table): self._list_files(kind, table) for kind in _ARCHIVE_FORMATS for table in SCHEMAS}
        present = {(part.attempt, part.rank) for listing in (journals, *files.values()) for part in listing}
        if not manifest and not manifests and not present:
            inside = [path.parent.name for path in sorted(self.root.glob(f"*/{layout.MANIFEST}"))[:3]]
            hint = f"; these folders in it may be: {', '.join(inside)}" if inside else ""
            raise RunError(f"{self.root} is not a trainprobe run: it has no manifest and no tables{hint}")
        for (kind, _), listing in files.items():
            for path in listing.values() if kind == "parquet" else ():
                with self._reporting_errors(path):
                    parquet_reader.count_rows(path)
        for attempt, rank in sorted(present - {(content["attempt"], content["rank"]) for content in manifests}):
            self.report(f"attempt {attempt}, rank {rank} has no manifest, so any gaps in it are unknown")
        for content in manifests:
            self._report_missing_files_and_gaps(content, files)
        self._report_missing_ranks(manifests, present)
        return manifest

    def _report_missing_files_and_gaps(
        self, manifest: dict[str, Any], files: dict[tuple[str, str], dict[PartId, Path]]
    ) -> None:
        """Report the table files that a rank's manifest lists but that do not exist, and the manifest's first gaps."""
        attempt, rank = manifest["attempt"], manifest["rank"]
        for number, rows in manifest["parts"].items():
            part = PartId(attempt, rank, number)
            for table, count in rows.items():
                if table in SCHEMAS and not any(part in files[kind, table] for kind in _ARCHIVE_FORMATS):
                    kind = (
                        "csv"
                        if {*manifest["settings"].get("format", ())} & {*_ARCHIVE_FORMATS} == {"csv"}
                        else "parquet"
                    )
                    self.report(
                        f"{self._relative_name(part.path(self.root, kind, table))} is missing, with {count} rows"
                    )
        for gap in manifest["gaps"][:5]:
            steps = f"steps {gap.first_step} to {gap.last_step}" + ("" if gap.name is None else f" of {gap.name}")
            self.report(f"attempt {attempt}, rank {rank}: {steps} are missing: {gap.reason}")
        if len(manifest["gaps"]) > 5:
            self.report(f"attempt {attempt}, rank {rank} has {len(manifest['gaps']) - 5} more gaps: see run.gaps()")

    def _report_missing_ranks(self, manifests: list[dict[str, Any]], present: set[tuple[int, int]]) -> None:
        """Report the ranks that an attempt lacks, and the attempts that mix the ranks of several launches."""
        known = present | {(content["attempt"], content["rank"]) for content in manifests}
        launches = {(content["attempt"], content.get("job"), content.get("world_size")) for content in manifests}
        for attempt, count in Counter(attempt for attempt, *_ in launches).items():
            if count > 1:
                self.report(f"attempt {attempt} has ranks of {count} launches: give each launch a folder of its own")
        for attempt, content in {content["attempt"]: content for content in manifests}.items():
            chosen = content["settings"].get("ranks")
            expected = (rank for rank in range(content.get("world_size") or 0) if chosen is None or rank in chosen)
            if missing := [str(rank) for rank in expected if (attempt, rank) not in known]:
                listed = ", ".join(missing[:16]) + (f" and {len(missing) - 16} more" if len(missing) > 16 else "")
                self.report(f"attempt {attempt}: rank {listed} of {content['world_size']} is missing")

    def scan(
        self,
        table: str,
        wanted: Callable[[PartId], bool] = lambda _: True,
        steps: tuple[int, int] | None = None,
        columns: Collection[str] | None = None,
        ranks: Container[int] | None = None,
        globs: pushdown.Globs | None = None,
        newest_first: bool = False,
        bookmarks: Bookmarks | None = None,
    ) -> Iterator[pa.Table]:
        """Yield the rows of `table` in chunks, from the files or journal of each `wanted` part, in the order written.

        `steps` and `globs` are hints: other rows may come too. A row of the table `steps` can come more than once, and
        then the last one holds. Strings may be dictionary-encoded. With `bookmarks`, only rows that no earlier scan
        with those bookmarks has yielded are read.
        """
        # Journals are listed first: a part that is sealed between the two listings is then in both, not in neither.
        journals = self._list_files(JOURNAL, "", ranks)
        files = {kind: self._list_files(kind, table, ranks) for kind in _ARCHIVE_FORMATS}
        counts = {
            PartId(content["attempt"], content["rank"], number): rows.get(table)
            for content in self.manifests(filter(wanted, files["csv"].keys() - files["parquet"].keys()))
            for number, rows in content["parts"].items()
        }
        parts = sorted(filter(wanted, {*journals, *files["parquet"], *files["csv"]}), reverse=newest_first)
        part_bookmarks = {
            part: ({} if bookmarks is None else bookmarks).setdefault((table, part), Bookmark()) for part in parts
        }
        parts = [part for part in parts if not part_bookmarks[part].is_done]
        for part in parts:
            for kind in _ARCHIVE_FORMATS if part in journals else ():
                if part in files[kind] and is_behind(files[kind][part], table, journals[part]):
                    del files[kind][part]
        sealed = [
            files["parquet"][part] for part in parts if part in files["parquet"] and not part_bookmarks[part].rows
        ]
        picked = (
            pushdown.pick(sealed, globs, columns)
            if sealed and globs and table in ("stats", "signals") and not steps
            else {}
        )
        for part in parts:
            paths = {kind: files[kind][part] for kind in _ARCHIVE_FORMATS if part in files[kind]}
            if paths.get("parquet") in picked:
                part_bookmarks[part].is_done = True
                yield with_rank(conform(picked[paths["parquet"]], table, columns), part.rank)
                continue
            chunks = self._scan_part(
                part, table, paths, journals.get(part), (steps, columns), counts.get(part), part_bookmarks[part]
            )
            for rows in reversed(list(chunks)) if newest_first else chunks:
                yield with_rank(rows, part.rank)

    def sealed(self, table: str) -> dict[PartId, Path]:
        """Return a table's Parquet files that are undamaged and not behind their journal, by part.

        These are safe for another reader, such as DuckDB, which might not notice damage.
        """
        sound_files, journals = {}, self.journals()
        for part, path in sorted(self._list_files("parquet", table).items()):
            with self._reporting_errors(path):
                if parquet_reader.is_sound(path) and not (part in journals and is_behind(path, table, journals[part])):
                    sound_files[part] = path
        return sound_files

    def _scan_part(
        self,
        part: PartId,
        table: str,
        paths: dict[str, Path],
        journal_path: Path | None,
        hints: tuple[tuple[int, int] | None, Collection[str] | None],
        count: int | None,
        bookmark: Bookmark,
    ) -> Iterator[pa.Table]:
        """Yield one part's rows of a table from the first of `paths` that can be read, or else from its journal.

        `hints` are the span of steps and the columns to read. `count` is the number of rows that a CSV file should
        have.
        """
        for kind, path in paths.items():
            faults: list[str] = []
            opened = False
            with self._reporting_errors(path):
                if kind == "parquet":
                    chunks = parquet_reader.read_groups(path, hints[0], faults, hints[1], bookmark.rows)
                else:
                    rows = read_csv(path, table, part.rank, faults)
                    if count is not None and rows.num_rows != count:
                        faults.append(f"it has {rows.num_rows} rows where {count} were written")
                    chunks = iter([rows.slice(bookmark.rows)])
                for chunk in chunks:
                    opened = True
                    yield conform(chunk, table, hints[1])
                opened = True
            for fault in faults:
                self.report(f"{self._relative_name(path)}: {fault}")
            if opened:
                bookmark.is_done = True
                return
        if journal_path is not None:
            # A torn last frame is a write in progress, or the one that a kill cut short.
            with self._reporting_errors(journal_path), contextlib.suppress(journal.TornJournal):
                try:
                    yield from _journal_chunks(journal_path, table, hints[1], bookmark)
                except FileNotFoundError:  # sealed since it was listed
                    sealed = {kind: part.path(self.root, kind, table) for kind in _ARCHIVE_FORMATS}
                    sealed = {kind: path for kind, path in sealed.items() if path.exists()}
                    yield from self._scan_part(part, table, sealed, None, hints, count, bookmark)

    def _list_files(self, kind: str, table: str = "", ranks: Container[int] | None = None) -> dict[PartId, Path]:
        """Return each part's journal, or its file of `table` in the format `kind`. Report files that do not belong."""
        parts: dict[PartId, Path] = {}
        top = layout.folder(self.root, kind, table)

        def report_listing_error(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                self.report(f"{self._relative_name(Path(error.filename))} cannot be listed: {error.strerror}")

        for directory, folders, names in os.walk(top, onerror=report_listing_error, followlinks=True):
            nested = Path(directory) != top
            for path in (Path(directory, name) for name in sorted(names + folders * nested)):
                part = PartId.of(path, kind)
                if part is not None and part not in parts and path.is_file():
                    parts[part] = path
                elif not path.name.startswith((".", "_")):
                    self.report(f"{self._relative_name(path)} is not a file of this run and is ignored")
            if nested:
                folders.clear()
            elif ranks is not None:
                folders[:] = [name for name in folders if (rank := layout.rank_of(name)) is None or rank in ranks]
        return parts

    @contextlib.contextmanager
    def _reporting_errors(self, path: Path) -> Iterator[None]:
        """Turn an error from reading `path` in the block into an entry of `problems`.

        A newer format, or a CSV file that cannot be understood, raises `RunError` instead.
        """
        try:
            yield
        except NewerFormat as error:
            raise RunError(f"{path} cannot be read: {error}") from None
        except TextError as error:
            if path.suffix.lower() == ".csv":
                raise RunError(f"{path}, {error}") from None
            self.report(f"{self._relative_name(path)}, {error}")
        except FileNotFoundError:
            self.report(f"{self._relative_name(path)} is missing")
        except _READ_ERRORS as error:
            self.report(
                f"{self._relative_name(path)} is damaged and is left out ({describe(error).partition(': ')[2]})"
            )

    def _relative_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def report(self, problem: str) -> None:
        """Add a sentence to `problems`, unless it is there already."""
        self.problems[problem] = None
