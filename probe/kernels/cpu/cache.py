"""Where the compiled kernels are kept."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path


def _usual_folders() -> list[Path]:
    if given := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(given, "trainprobe")]
    users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "trainprobe", Path(users_cache, "trainprobe")]


def _is_writable(path: Path, mode: int = 0o777) -> bool:
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        return False
    return True


@functools.cache
def folder() -> Path | None:
    """Return the first usual folder that can be written, or else a private one among the temporary files."""
    if (usual := next(filter(_is_writable, _usual_folders()), None)) is not None:
        return usual
    with contextlib.suppress(OSError, AttributeError):  # there is no temporary folder, or Windows has no `getuid`
        private = Path(tempfile.gettempdir(), f"trainprobe-{os.getuid()}")
        # The cache holds code, so nobody else may have made the folder, or be able to write there.
        if _is_writable(private, 0o700) and private.lstat().st_uid == os.getuid() and not private.stat().st_mode & 0o22:
            return private
    return None


def take_over_read_only(target: Path) -> None:
    """Copy what a read-only image was built with. Numba uses no cache that it cannot write."""
    for usual in _usual_folders():
        if usual == target:
            return
        with contextlib.suppress(OSError):
            for path in usual.glob("*/*.nb?"):
                (target / path.parent.name).mkdir(exist_ok=True)
                if not (copy := target / path.relative_to(usual)).exists():
                    shutil.copyfile(path, copy)
