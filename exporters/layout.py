"""Where each file of a run is. docs/format.md describes the same for users."""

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
    """A span of one rank's steps. It is a journal at first, and then one file for each table and format."""

    attempt: int
    rank: int
    number: int

    def path(self, root: Path, kind: str, table: str = "") -> Path:
        return folder(root, kind, table) / f"rank={self.rank}" / f"a{self.attempt:04d}-p{self.number:05d}.{kind}"

    @staticmethod
    def of(path: Path, kind: str) -> "PartId | None":
        name, rank = _PART.fullmatch(path.stem), rank_of(path.parent.name)
        if name is None or rank is None or path.suffix.lower() != f".{kind}":
            return None
        return PartId(int(name[1]), rank, int(name[2]))


def folder(root: Path, kind: str, table: str = "") -> Path:
    """CSV files have a tree of their own, since Parquet readers take every file in a table's folder."""
    return root / table if kind == "parquet" else root / kind / table


def attempt_folder(root: Path, attempt: int) -> Path:
    return root / ATTEMPTS / f"{attempt:04d}"


def rank_manifest(root: Path, attempt: int, rank: int) -> Path:
    return attempt_folder(root, attempt) / f"rank={rank}.json"


def stacks(root: Path, attempt: int, rank: int) -> Path:
    return root / "stacks" / f"a{attempt:04d}-rank{rank}.txt"


def rank_of(name: str) -> int | None:
    found = _RANK.fullmatch(name)
    return None if found is None else int(found[1])


def unfinished(path: Path) -> Path:
    """The name of a file until it is whole. Globs and Parquet readers pass over it."""
    return path.with_name(f".{path.name}.tmp")


def unwritable(root: Path, error: OSError) -> SettingsError:
    return SettingsError(f"setting 'out': {root} cannot be written: {error.strerror or error}")


def require_writable(root: Path) -> None:
    """Check a folder that is to be made later, and leave nothing behind."""
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (root, *root.parents) if path.exists())):
            pass
    except OSError as error:
        raise unwritable(root, error) from error
