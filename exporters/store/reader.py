"""Reading a run folder: all that is sound, and a sentence for each thing that is not."""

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

_DAMAGE = (OSError, ValueError, pa.ArrowException)
_KINDS = tuple(ARCHIVES)
_JOURNAL_CHUNK_BYTES, _JOURNAL_CHUNK_FRAMES = 4 << 20, 256


@dataclass
class Bookmark:
    """How far a reader has come in one table of one part. A sealed file has the journal's rows in the same order."""

    journal_offset: int = 0
    rows: int = 0
    is_done: bool = False


Bookmarks = dict[tuple[str, PartId], Bookmark]  # by table and part


def _journal_chunks(log: Path, table: str, columns: Collection[str] | None, bookmark: Bookmark) -> Iterator[pa.Table]:
    """Yield a table's rows from the bookmark on. Frames are joined, since each chunk costs its reader time."""
    names = [table, journal.OPEN_STEPS] if table == "steps" else [table]
    waiting, size = list[pa.Table](), 0

    def joined() -> Iterator[pa.Table]:
        for _, alike in groupby(waiting, lambda rows: rows.schema):
            yield conform(pa.concat_tables(alike), table, columns).combine_chunks()
        waiting.clear()

    try:
        for frame, end in journal.frames_from(log, bookmark.journal_offset, set(names)):
            bookmark.journal_offset = end
            bookmark.rows += frame[table].num_rows if table in frame else 0
            waiting += (frame[name] for name in names if name in frame)
            size += sum(rows.get_total_buffer_size() for rows in frame.values())
            if size >= _JOURNAL_CHUNK_BYTES or len(waiting) >= _JOURNAL_CHUNK_FRAMES:
                size = 0
                yield from joined()
    except _DAMAGE:
        yield from joined()
        raise
    yield from joined()


def is_behind(path: Path, table: str, log: Path) -> bool:
    """Return whether a part's journal has more of a table's rows than its file has.

    Both hold a start of the same rows. In a copy that was made twice, either may be the older.
    """
    logged, steps = 0, set[tuple[str, int]]()
    with contextlib.suppress(*_DAMAGE):
        for frame in journal.frames(log, {table, journal.OPEN_STEPS} if table == "steps" else {table}):
            for rows in frame.values():
                if table == "steps":
                    steps.update(zip(rows["optimizer"].to_pylist(), rows["step"].to_pylist(), strict=True))
                logged = len(steps) or logged + rows.num_rows
    return logged > rows_in(path, table)


def rows_in(path: Path, table: str) -> int:
    """Return how many rows a table's file holds, or 0 if it is damaged."""
    with contextlib.suppress(*_DAMAGE):
        return parquet_reader.count_rows(path) if path.suffix == ".parquet" else read_csv(path, table, 0, []).num_rows
    return 0


class Folder:
    """A run's files. Each call looks at the folder anew, so a live run shows its latest rows."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems: dict[str, None] = {}  # an ordered set

    def manifests(self, of: Iterable[PartId] | None = None) -> list[dict[str, Any]]:
        """Return the sound manifest of each attempt and rank, or of those parts, in that order."""
        found = []
        own = {layout.rank_manifest(self.root, part.attempt, part.rank) for part in of or ()}
        paths = self.root.glob(f"{layout.ATTEMPTS}/*/rank=*.json") if of is None else filter(Path.exists, own)
        for path in sorted(paths):
            with self._reading(path):
                content = read_manifest(path)
                for key, kind in (("attempt", int), ("rank", int), ("parts", dict), ("gaps", list), ("settings", dict)):
                    if not isinstance(content.get(key), kind):
                        raise ValueError(f"it lacks {key!r}")
                try:
                    content["gaps"] = [Gap(**gap) for gap in content["gaps"]]
                    content["parts"] = {int(number): dict(rows) for number, rows in content["parts"].items()}
                except TypeError as error:
                    raise ValueError(error) from None
                found.append(content)
        return sorted(found, key=lambda content: (content["attempt"], content["rank"]))

    def journals(self, ranks: Container[int] | None = None) -> dict[PartId, Path]:
        return self._list(JOURNAL, "", ranks)

    def parts(self, ranks: Container[int] | None = None) -> set[PartId]:
        listings = (self._list(kind, table, ranks) for kind in _KINDS for table in ("steps", "findings", "collectives"))
        return set(self.journals(ranks)).union(*listings)

    def inspect(self) -> dict[str, Any]:
        """Check what can be checked without reading rows. Returns the run's own manifest, if it is sound."""
        if not self.root.is_dir():
            raise RunError(f"{self.root} is not a folder" if self.root.exists() else f"{self.root} does not exist")
        manifest: dict[str, Any] = {}
        with self._reading(self.root / layout.MANIFEST):
            manifest = read_manifest(self.root / layout.MANIFEST)
        manifests = self.manifests()
        journals = self.journals()
        files = {(kind, table): self._list(kind, table) for kind in _KINDS for table in SCHEMAS}
        present = {(part.attempt, part.rank) for listing in (journals, *files.values()) for part in listing}
        if not manifest and not manifests and not present:
            inside = [path.parent.name for path in sorted(self.root.glob(f"*/{layout.MANIFEST}"))[:3]]
            hint = f"; these folders in it may be: {', '.join(inside)}" if inside else ""
            raise RunError(f"{self.root} is not a trainprobe run: it has no manifest and no tables{hint}")
        for (kind, _), listing in files.items():
            for path in listing.values() if kind == "parquet" else ():
                with self._reading(path):
                    parquet_reader.count_rows(path)
        for attempt, rank in sorted(present - {(content["attempt"], content["rank"]) for content in manifests}):
            self.report(f"attempt {attempt}, rank {rank} has no manifest, so any gaps in it are unknown")
        for content in manifests:
            self._check_against(content, files)
        self._check_ranks(manifests, present)
        return manifest

    def _check_against(self, manifest: dict[str, Any], files: dict[tuple[str, str], dict[PartId, Path]]) -> None:
        attempt, rank = manifest["attempt"], manifest["rank"]
        for number, rows in manifest["parts"].items():
            part = PartId(attempt, rank, number)
            for table, count in rows.items():
                if table in SCHEMAS and not any(part in files[kind, table] for kind in _KINDS):
                    kind = "csv" if {*manifest["settings"].get("format", ())} & {*_KINDS} == {"csv"} else "parquet"
                    self.report(f"{self._name(part.path(self.root, kind, table))} is missing, with {count} rows")
        for gap in manifest["gaps"][:5]:
            steps = f"steps {gap.first_step} to {gap.last_step}" + ("" if gap.name is None else f" of {gap.name}")
            self.report(f"attempt {attempt}, rank {rank}: {steps} are missing: {gap.reason}")
        if len(manifest["gaps"]) > 5:
            self.report(f"attempt {attempt}, rank {rank} has {len(manifest['gaps']) - 5} more gaps: see run.gaps()")

    def _check_ranks(self, manifests: list[dict[str, Any]], present: set[tuple[int, int]]) -> None:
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
        """The rows of `table` in chunks, in the order written. `steps` and `globs` are hints: other rows may come too.

        A row of `steps` can come more than once, and then the last one holds. Strings may be coded. With
        `bookmarks`, only the rows come that no earlier scan with them has given.
        """
        # Journals are listed first: a part that is sealed between the two listings is then in both, not in neither.
        journals = self._list(JOURNAL, "", ranks)
        files = {kind: self._list(kind, table, ranks) for kind in _KINDS}
        counts = {
            PartId(content["attempt"], content["rank"], number): rows.get(table)
            for content in self.manifests(filter(wanted, files["csv"].keys() - files["parquet"].keys()))
            for number, rows in content["parts"].items()
        }
        parts = sorted(filter(wanted, {*journals, *files["parquet"], *files["csv"]}), reverse=newest_first)
        marks = {part: ({} if bookmarks is None else bookmarks).setdefault((table, part), Bookmark()) for part in parts}
        parts = [part for part in parts if not marks[part].is_done]
        for part in parts:
            for kind in _KINDS if part in journals else ():
                if part in files[kind] and is_behind(files[kind][part], table, journals[part]):
                    del files[kind][part]
        sealed = [files["parquet"][part] for part in parts if part in files["parquet"] and not marks[part].rows]
        picked = (
            pushdown.pick(sealed, globs, columns)
            if sealed and globs and table in ("stats", "signals") and not steps
            else {}
        )
        for part in parts:
            paths = {kind: files[kind][part] for kind in _KINDS if part in files[kind]}
            if paths.get("parquet") in picked:
                marks[part].is_done = True
                yield with_rank(conform(picked[paths["parquet"]], table, columns), part.rank)
                continue
            chunks = self._scan_part(
                part, table, paths, journals.get(part), (steps, columns), counts.get(part), marks[part]
            )
            for rows in reversed(list(chunks)) if newest_first else chunks:
                yield with_rank(rows, part.rank)

    def sealed(self, table: str) -> dict[PartId, Path]:
        """The Parquet files of a table that have no damage, which another reader might not notice."""
        found, journals = {}, self.journals()
        for part, path in sorted(self._list("parquet", table).items()):
            with self._reading(path):
                if parquet_reader.is_sound(path) and not (part in journals and is_behind(path, table, journals[part])):
                    found[part] = path
        return found

    def _scan_part(
        self,
        part: PartId,
        table: str,
        paths: dict[str, Path],
        log: Path | None,
        hints: tuple[tuple[int, int] | None, Collection[str] | None],
        count: int | None,
        bookmark: Bookmark,
    ) -> Iterator[pa.Table]:
        for kind, path in paths.items():
            faults: list[str] = []
            opened = False
            with self._reading(path):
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
                self.report(f"{self._name(path)}: {fault}")
            if opened:
                bookmark.is_done = True
                return
        if log is not None:
            # A torn last frame is a write in progress, or the one that a kill cut short.
            with self._reading(log), contextlib.suppress(journal.TornJournal):
                try:
                    yield from _journal_chunks(log, table, hints[1], bookmark)
                except FileNotFoundError:  # sealed since it was listed
                    sealed = {kind: part.path(self.root, kind, table) for kind in _KINDS}
                    sealed = {kind: path for kind, path in sealed.items() if path.exists()}
                    yield from self._scan_part(part, table, sealed, None, hints, count, bookmark)

    def _list(self, kind: str, table: str = "", ranks: Container[int] | None = None) -> dict[PartId, Path]:
        parts: dict[PartId, Path] = {}
        top = layout.folder(self.root, kind, table)

        def unlisted(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                self.report(f"{self._name(Path(error.filename))} cannot be listed: {error.strerror}")

        for directory, folders, names in os.walk(top, onerror=unlisted, followlinks=True):
            nested = Path(directory) != top
            for path in (Path(directory, name) for name in sorted(names + folders * nested)):
                part = PartId.of(path, kind)
                if part is not None and part not in parts and path.is_file():
                    parts[part] = path
                elif not path.name.startswith((".", "_")):
                    self.report(f"{self._name(path)} is not a file of this run and is ignored")
            if nested:
                folders.clear()
            elif ranks is not None:
                folders[:] = [name for name in folders if (rank := layout.rank_of(name)) is None or rank in ranks]
        return parts

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except NewerFormat as error:
            raise RunError(f"{path} cannot be read: {error}") from None
        except TextError as error:
            if path.suffix.lower() == ".csv":
                raise RunError(f"{path}, {error}") from None
            self.report(f"{self._name(path)}, {error}")
        except FileNotFoundError:
            self.report(f"{self._name(path)} is missing")
        except _DAMAGE as error:
            self.report(f"{self._name(path)} is damaged and is left out ({describe(error).partition(': ')[2]})")

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def report(self, problem: str) -> None:
        self.problems[problem] = None
