"""Chooses the folder in which Numba caches the compiled kernels."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path


def _candidate_folders() -> list[Path]:
    """Return the cache folders to try: the one in NUMBA_CACHE_DIR, or else the package's and then the user's."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "trainprobe")]
    users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "trainprobe", Path(users_cache, "trainprobe")]


def _is_writable(path: Path, mode: int = 0o777) -> bool:
    """Create the folder if it is missing, and return whether a file can be written in it."""
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        return False
    return True


@functools.cache
def folder() -> Path | None:
    """Return the cache folder: the first writable candidate, or else a private temporary folder, or else None."""
    if (candidate := next(filter(_is_writable, _candidate_folders()), None)) is not None:
        return candidate
    with contextlib.suppress(OSError, AttributeError):  # there is no temporary folder, or Windows has no `getuid`
        private = Path(tempfile.gettempdir(), f"trainprobe-{os.getuid()}")
        # The cache holds code that is run, so only this user may own the folder or be able to write to it.
        if _is_writable(private, 0o700) and private.lstat().st_uid == os.getuid() and not private.stat().st_mode & 0o22:
            return private
    return None


def take_over_read_only(target: Path) -> None:
    """Copy compiled kernels from read-only cache folders, such as a container image's, into the folder `target`.

    Numba does not use a cache that it cannot write to.
    """
    for candidate in _candidate_folders():
        if candidate == target:
            return
        with contextlib.suppress(OSError):
            for path in candidate.glob("*/*.nb?"):
                (target / path.parent.name).mkdir(exist_ok=True)
                if not (copy := target / path.relative_to(candidate)).exists():
                    shutil.copyfile(path, copy)
