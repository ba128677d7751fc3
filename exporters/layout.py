"""The path of each file in a run folder. docs/format.md describes the same layout for users."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from trainprobe.core.errors import SettingsError

MANIFEST = "manifest.json"
ATTEMPTS = "attempts"
JOURNAL = "journal"
INCIDENTS = "incidents"

_PART = re.compile(r"a(\d{1,9})-p(\d{1,9})")
_RANK = re.compile(r"rank=(\d{1,9})")


@dataclass(frozen=True, order=True)
class PartId:
    """The id of a part: a span of one rank's steps, first in a journal, then in a file for each table and format."""

    attempt: int
    rank: int
    number: int

    def path(self, root: Path, kind: str, table: str = "") -> Path:
        """Return the path of this part's journal, or of its file for `table` in the format `kind`."""
        return folder(root, kind, table) / f"rank={self.rank}" / f"a{self.attempt:04d}-p{self.number:05d}.{kind}"

    @staticmethod
    def of(path: Path, kind: str) -> "PartId | None":
        """Return the part that a file of the format `kind` belongs to, or None if its path is not that of a part."""
        name, rank = _PART.fullmatch(path.stem), rank_of(path.parent.name)
        if name is None or rank is None or path.suffix.lower() != f".{kind}":
            return None
        return PartId(int(name[1]), rank, int(name[2]))


def folder(root: Path, kind: str, table: str = "") -> Path:
    """Return the folder of the journals, or of a table's files in the format `kind`.

    CSV files have a tree of their own, since Parquet readers take every file in a table's folder.
    """
    return root / table if kind == "parquet" else root / kind / table


def attempt_folder(root: Path, attempt: int) -> Path:
    return root / ATTEMPTS / f"{attempt:04d}"


def rank_manifest(root: Path, attempt: int, rank: int) -> Path:
    """Return the path of one rank's manifest for one attempt."""
    return attempt_folder(root, attempt) / f"rank={rank}.json"


def stacks(root: Path, attempt: int, rank: int) -> Path:
    """Return the path of the file for one rank's stack dumps in one attempt."""
    return root / "stacks" / f"a{attempt:04d}-rank{rank}.txt"


def rank_of(name: str) -> int | None:
    """Return the rank in a name such as `rank=3`, or None for any other name."""
    match = _RANK.fullmatch(name)
    return None if match is None else int(match[1])


def unfinished(path: Path) -> Path:
    """Return the hidden path that a file has while it is written. Globs and Parquet readers skip such names."""
    return path.with_name(f".{path.name}.tmp")


def unwritable(root: Path, error: OSError) -> SettingsError:
    """Return the `SettingsError` that says why the run folder cannot be written."""
    return SettingsError(f"setting 'out': {root} cannot be written: {error.strerror or error}")


def require_writable(root: Path) -> None:
    """Raise `SettingsError` if the folder, or its nearest existing parent, cannot be written. Leave no file behind."""
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (root, *root.parents) if path.exists())):
            pass
    except OSError as error:
        raise unwritable(root, error) from error
