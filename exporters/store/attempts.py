"""Which attempt, and which default folder, a launch gets. Its ranks agree through their store, or else the files."""

import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainprobe.core.launch import Launch, current_launch
from trainprobe.exporters import layout
from trainprobe.exporters.files import RawFile
from trainprobe.exporters.store import liveness
from trainprobe.exporters.store.manifest_file import read_manifest

_JOIN_WITHIN_S = 1800


def attempts_in(root: Path, rank: int | str = "*") -> list[int]:
    """Return every attempt that has left a folder of manifests, or a file of that rank's rows."""
    numbers = {int(path.name) for path in root.glob(f"{layout.ATTEMPTS}/*") if path.name.isdecimal()}
    for folder in ("steps", "csv/steps", layout.JOURNAL):
        parts = (layout.PartId.of(path, path.suffix[1:]) for path in root.glob(f"{folder}/rank={rank}/a*"))
        numbers.update(part.attempt for part in parts if part is not None)
    return sorted(numbers)


def claim(root: Path, launch: Launch, manifest: Callable[[int], bytes], asks_ranks: bool) -> int:
    """Join the launch's attempt or open the next, by making this rank's manifest in it."""

    def take(attempt: int) -> bool:
        with contextlib.suppress(FileExistsError):
            file = RawFile(layout.rank_manifest(root, attempt, launch.rank))
            file.write(manifest(attempt))
            file.close()
            return True
        return False

    (root / layout.ATTEMPTS).mkdir(parents=True, exist_ok=True)
    attempt = max(attempts_in(root, launch.rank), default=-1) + 1
    agreed = launch.agree(f"attempt/{root}", lambda: str(_open(root, attempt))) if asks_ranks else None
    if agreed is not None and take(int(agreed)):
        return int(agreed)
    # A launch may have several probes, and so several attempts. The file system settles races.
    while attempt and not launch.alone and _may_join(root, attempt - 1, launch):
        attempt -= 1
    while True:
        try:
            layout.attempt_folder(root, attempt).mkdir()
            is_joinable = True
        except FileExistsError:
            is_joinable = not launch.alone and _may_join(root, attempt, launch, is_new=True)
        if is_joinable and take(attempt):
            return attempt
        attempt += 1


def _open(root: Path, attempt: int) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            layout.attempt_folder(root, attempt).mkdir()
            return attempt
        attempt += 1


def _some_manifest(root: Path, attempt: int) -> dict[str, Any] | None:
    with contextlib.suppress(OSError), os.scandir(layout.attempt_folder(root, attempt)) as entries:
        for entry in (entry for entry in entries if entry.name.startswith("rank=")):
            with contextlib.suppress(OSError, ValueError):
                return read_manifest(Path(entry.path))
    return None


def _may_join(root: Path, attempt: int, launch: Launch, is_new: bool = False) -> bool:
    if layout.rank_manifest(root, attempt, launch.rank).exists():
        return False
    with contextlib.suppress(OSError, KeyError, TypeError):
        if (other := _some_manifest(root, attempt)) is not None:
            return _is_of_this_launch(root, other, launch)
        # Its first rank has made the folder and is about to write its manifest.
        return is_new or layout.attempt_folder(root, attempt).stat().st_mtime > liveness.start_of_this_process()
    return False


def _is_of_this_launch(root: Path, manifest: dict[str, Any], launch: Launch) -> bool:
    """Launches may share all their variables. But the ranks of one live at the same time."""
    is_alike = (manifest["job"], manifest["world_size"]) == (launch.job, launch.world_size)
    is_recent = abs(manifest["started"] - time.time()) < _JOIN_WITHIN_S
    return is_alike and is_recent and not liveness.ended_before_this_process(root, manifest)


def default_folder() -> Path:
    """Return a folder that all ranks of this launch choose, and no other launch does."""

    def new_name() -> str:
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"

    launch = current_launch()
    if (name := new_name() if launch.alone else launch.agree("folder", new_name)) is not None:
        return Path("runs", name).absolute()
    # Ranks have no clock in common, so theirs is named after the job.
    folders = (Path("runs", f"job-{launch.job}" + f"-{n}" * (n > 1)).absolute() for n in itertools.count(1))
    return next(folder for folder in folders if not _is_taken(folder, launch))


def _is_taken(root: Path, launch: Launch) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError):
        own = read_manifest(layout.rank_manifest(root, 0, launch.rank))
        return bool(own["process"] != liveness.this_process())
    with contextlib.suppress(KeyError, TypeError):
        return (other := _some_manifest(root, 0)) is not None and not _is_of_this_launch(root, other, launch)
    return True
