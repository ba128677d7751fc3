"""Choosing a launch's attempt number and default folder. Ranks agree through their key-value store, or else files."""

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
    """Return the sorted numbers of the attempts that have left a folder of manifests, or a file of `rank`'s rows."""
    numbers = {int(path.name) for path in root.glob(f"{layout.ATTEMPTS}/*") if path.name.isdecimal()}
    for folder in ("steps", "csv/steps", layout.JOURNAL):
        parts = (layout.PartId.of(path, path.suffix[1:]) for path in root.glob(f"{folder}/rank={rank}/a*"))
        numbers.update(part.attempt for part in parts if part is not None)
    return sorted(numbers)


def claim(root: Path, launch: Launch, manifest: Callable[[int], bytes], asks_ranks: bool) -> int:
    """Return this rank's attempt number, which it claims by creating its manifest in that attempt's folder.

    The rank joins the attempt of its launch's other ranks, or else opens the next one. `manifest` returns the file's
    content for an attempt. With `asks_ranks`, the ranks first try to agree through their key-value store.
    """

    def try_create_manifest(attempt: int) -> bool:
        """Create this rank's manifest in an attempt's folder. Return False if it exists already."""
        with contextlib.suppress(FileExistsError):
            file = RawFile(layout.rank_manifest(root, attempt, launch.rank))
            file.write(manifest(attempt))
            file.close()
            return True
        return False

    (root / layout.ATTEMPTS).mkdir(parents=True, exist_ok=True)
    attempt = max(attempts_in(root, launch.rank), default=-1) + 1
    agreed = launch.agree(f"attempt/{root}", lambda: str(_create_next_attempt(root, attempt))) if asks_ranks else None
    if agreed is not None and try_create_manifest(int(agreed)):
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
        if is_joinable and try_create_manifest(attempt):
            return attempt
        attempt += 1


def _create_next_attempt(root: Path, attempt: int) -> int:
    """Create the folder of the first free attempt from `attempt` on, and return its number."""
    while True:
        with contextlib.suppress(FileExistsError):
            layout.attempt_folder(root, attempt).mkdir()
            return attempt
        attempt += 1


def _any_rank_manifest(root: Path, attempt: int) -> dict[str, Any] | None:
    """Return the first readable manifest of any rank in an attempt, or None."""
    with contextlib.suppress(OSError), os.scandir(layout.attempt_folder(root, attempt)) as entries:
        for entry in (entry for entry in entries if entry.name.startswith("rank=")):
            with contextlib.suppress(OSError, ValueError):
                return read_manifest(Path(entry.path))
    return None


def _may_join(root: Path, attempt: int, launch: Launch, is_new: bool = False) -> bool:
    """Return whether an attempt belongs to this launch and does not have this rank yet.

    `is_new` says that the attempt's folder has only just appeared, so it may be joined before it holds a manifest.
    """
    if layout.rank_manifest(root, attempt, launch.rank).exists():
        return False
    with contextlib.suppress(OSError, KeyError, TypeError):
        if (other_manifest := _any_rank_manifest(root, attempt)) is not None:
            return _is_of_this_launch(root, other_manifest, launch)
        # Another rank has made the folder, and is about to write its manifest.
        return is_new or layout.attempt_folder(root, attempt).stat().st_mtime > liveness.start_of_this_process()
    return False


def _is_of_this_launch(root: Path, manifest: dict[str, Any], launch: Launch) -> bool:
    """Return whether a manifest was written by a rank of this launch.

    Two launches may have the same job id and world size, so its process must also have lived at the same time as this.
    """
    is_alike = (manifest["job"], manifest["world_size"]) == (launch.job, launch.world_size)
    is_recent = abs(manifest["started"] - time.time()) < _JOIN_WITHIN_S
    return is_alike and is_recent and not liveness.ended_before_this_process(root, manifest)


def default_folder() -> Path:
    """Return the default `out`: a folder under `runs/` that all ranks of this launch choose, and no other launch."""

    def new_name() -> str:
        """Return a folder name made of the current time and a random suffix."""
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"

    launch = current_launch()
    if (name := new_name() if launch.alone else launch.agree("folder", new_name)) is not None:
        return Path("runs", name).absolute()
    # The ranks cannot agree on a time, so the folder is named after the job.
    folders = (Path("runs", f"job-{launch.job}" + f"-{n}" * (n > 1)).absolute() for n in itertools.count(1))
    return next(folder for folder in folders if not _is_used_by_another_launch(folder, launch))


def _is_used_by_another_launch(root: Path, launch: Launch) -> bool:
    """Return whether a run folder's first attempt belongs to another launch than this one."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        own_manifest = read_manifest(layout.rank_manifest(root, 0, launch.rank))
        return bool(own_manifest["process"] != liveness.this_process())
    with contextlib.suppress(KeyError, TypeError):
        return (other_manifest := _any_rank_manifest(root, 0)) is not None and not _is_of_this_launch(
            root, other_manifest, launch
        )
    return True
