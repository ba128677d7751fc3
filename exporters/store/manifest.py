"""Claiming an attempt, and the manifests that say what was recorded, how, and what is missing."""

import contextlib
import json
import os
import platform
import socket
import sys
import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError
from trainprobe.core.launch import Launch
from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.core.text import decode
from trainprobe.exporters import layout
from trainprobe.exporters.files import RawFile, replace_file
from trainprobe.exporters.store import liveness
from trainprobe.exporters.store.gaps import GapList
from trainprobe.exporters.store.journal import NewerFormat

_PACKAGES = (
    *("trainprobe", "torch", "torch_npu", "mindspore", "numpy", "numba", "pyarrow"),
    *("transformers", "lightning", "pytorch_lightning", "accelerate", "deepspeed", "megatron.core", "triton"),
)
_OF_ONE_RANK = ("writer", "rank", "world_size", "job", "process")
_JOIN_WITHIN_S = 1800
_MOST_BYTES = 16 << 20
_MOST_CHANGES = 2000


def read_manifest(path: Path) -> dict[str, Any]:
    """Raises OSError or ValueError if it is missing or damaged, and `NewerFormat` if that is what it is."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES)
    try:
        content = json.loads(decode(data))
    except RecursionError:
        content = None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise NewerFormat(version)
    return dict(content)


def attempts_in(root: Path) -> list[int]:
    """Every attempt that has left a manifest or a file of rows."""
    numbers = {int(path.name) for path in root.glob(f"{layout.ATTEMPTS}/*") if path.name.isdecimal()}
    for pattern in ("steps/rank=*/a*", "csv/steps/rank=*/a*", f"{layout.JOURNAL}/rank=*/a*"):
        parts = (layout.PartId.of(path, path.suffix[1:]) for path in root.glob(pattern))
        numbers.update(part.attempt for part in parts if part is not None)
    return sorted(numbers)


class Manifest:
    """One rank's manifest for one attempt. Making it claims the attempt."""

    def __init__(self, root: Path, settings: Settings, launch: Launch) -> None:
        self._root, self._launch = root, launch
        self._content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "writer": uuid.uuid4().hex,
            "rank": launch.rank,
            "world_size": launch.world_size,
            "job": launch.job,
            "process": liveness.this_process(),
            "started": time.time(),
            "settings": settings.as_json(),
            "monitor_settings": settings.monitor_settings(),
            "environment": environment(),
        }
        self.gaps = GapList(settings.selection.spacing)
        self.parts: dict[int, dict[str, int]] = {}
        self.changes: list[dict[str, Any]] = []  # of settings
        self.finished = False
        self._next_beat = 0.0
        self.silent = False  # whether it has made collectives, and none lately
        try:
            with contextlib.suppress(OSError):
                read_manifest(root / layout.MANIFEST)
        except NewerFormat as error:
            raise SettingsError(f"setting 'out': {root} holds a run that cannot be continued: {error}") from None
        except ValueError as error:
            if not attempts_in(root):  # else it is ours, and damaged
                message = f"setting 'out': {root / layout.MANIFEST} is not a trainprobe manifest ({error})"
                raise SettingsError(message) from None
        self.attempt = self._claim()
        self.save()

    @property
    def path(self) -> Path:
        return layout.rank_manifest(self._root, self.attempt, self._launch.rank)

    def _claim(self) -> int:
        """Join the launch's attempt or open the next. The file system settles races: no rank waits for another."""
        (self._root / layout.ATTEMPTS).mkdir(parents=True, exist_ok=True)
        earlier = attempts_in(self._root)
        attempt = earlier[-1] + 1 if earlier else 0
        if not self._launch.alone:  # a launch may have several probes, and so several attempts
            while attempt and self._may_join(attempt - 1):
                attempt -= 1
        while True:
            try:
                layout.attempt_folder(self._root, attempt).mkdir()
                joinable = True
            except FileExistsError:
                joinable = not self._launch.alone and self._may_join(attempt, new=True)
            with contextlib.suppress(FileExistsError):
                if joinable:
                    file = RawFile(layout.rank_manifest(self._root, attempt, self._launch.rank))
                    file.write(self._encoded(attempt))
                    file.close()
                    return attempt
            attempt += 1

    def _may_join(self, attempt: int, new: bool = False) -> bool:
        if layout.rank_manifest(self._root, attempt, self._launch.rank).exists():
            return False
        for path in layout.attempt_folder(self._root, attempt).glob("rank=*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                other = read_manifest(path)
                same = (other["job"], other["world_size"]) == (self._launch.job, self._launch.world_size)
                return same and abs(other["started"] - self._content["started"]) < _JOIN_WITHIN_S
        # Its first rank has made the folder and is about to write its manifest.
        with contextlib.suppress(OSError):
            return new or time.time() - layout.attempt_folder(self._root, attempt).stat().st_mtime < 10
        return False

    def is_ours(self) -> bool:
        """False if the folder was removed, and another job has since claimed the same attempt."""
        try:
            return bool(read_manifest(self.path).get("writer") == self._content["writer"])
        except (FileNotFoundError, ValueError):
            return True

    def show_life(self) -> None:
        """For readers on other machines, who cannot ask for the process."""
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + liveness.HEARTBEAT_S
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def mark_imported(self, origin: str, rules: list[str], resolution: float) -> None:
        """Another program recorded it: `rules` apply to its rows, whose numbers were rounded to `resolution`."""
        self._content |= {"imported": origin, "rules": rules, "resolution": resolution, "environment": {}}
        (self._root / layout.MANIFEST).unlink(missing_ok=True)
        self.save()

    def claim_anew(self) -> None:
        self.attempt = self._claim()

    def _encoded(self, attempt: int) -> bytes:
        state = {"finished": self.finished, "parts": self.parts, "gaps": [asdict(gap) for gap in self.gaps.snapshot()]}
        state |= {"changes": self.changes[-_MOST_CHANGES:], "silent": self.silent}
        return json.dumps({**self._content, "attempt": attempt, **state}, indent=1, default=float).encode()

    def save(self) -> None:
        replace_file(self.path, self._encoded(self.attempt))
        if not (self._root / layout.MANIFEST).exists():
            first = {key: value for key, value in self._content.items() if key not in _OF_ONE_RANK}
            replace_file(self._root / layout.MANIFEST, json.dumps(first, indent=1, default=float).encode())


def environment() -> dict[str, Any]:
    """A fixed list of facts. Environment variables and arguments may hold secrets, so none is stored."""
    loaded = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "packages": {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()},
    }
