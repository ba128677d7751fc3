"""The manifests, which say what was recorded, how, and what is missing."""

import contextlib
import json
import os
import platform
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError
from trainprobe.core.launch import Launch
from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.core.schema.batch import Gap
from trainprobe.core.sink import Start
from trainprobe.endings.provenance import launch_facts
from trainprobe.exporters import layout
from trainprobe.exporters.files import replace_file
from trainprobe.exporters.store import liveness
from trainprobe.exporters.store.attempts import attempts_in, claim
from trainprobe.exporters.store.gaps import GapList
from trainprobe.exporters.store.journal import NewerFormat
from trainprobe.exporters.store.manifest_file import read_manifest

_PACKAGES = (
    *("trainprobe", "torch", "torch_npu", "mindspore", "numpy", "numba", "pyarrow"),
    *("transformers", "lightning", "pytorch_lightning", "accelerate", "deepspeed", "megatron.core", "triton"),
)
_OF_ONE_RANK = ("writer", "rank", "world_size", "job", "process")
_MOST_CHANGES = 2000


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
        self.starts: dict[str, Start] = {}  # by optimizer
        self.unwritten: list[Gap] = []  # steps that wait for the disk, and would go with the process
        self.finished = False
        self.notes: dict[str, Any] = {}  # on how the run ends. It is replaced, never changed, as is the environment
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
        self.attempt = claim(root, launch, self._encoded, asks_ranks=True)
        self.save()

    @property
    def path(self) -> Path:
        return layout.rank_manifest(self._root, self.attempt, self._launch.rank)

    @property
    def identity(self) -> str:
        return str(self._content["writer"])

    def describe(self, facts: Mapping[str, Any]) -> None:
        known = self._content["environment"]
        merged = {
            key: known[key] | value if isinstance(known.get(key), dict) else value for key, value in facts.items()
        }
        self._content["environment"] = known | merged

    def is_ours(self) -> bool:
        """False if the folder was removed, and another job has since claimed the same attempt."""
        try:
            return bool(read_manifest(self.path).get("writer") == self._content["writer"])
        except (OSError, ValueError):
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
        self.attempt = claim(self._root, self._launch, self._encoded, asks_ranks=False)

    def _encoded(self, attempt: int) -> bytes:
        gaps = list(map(asdict, self.gaps.snapshot() + self.unwritten))
        state = {"finished": self.finished, "parts": self.parts, "gaps": gaps}
        state["starts"] = {optimizer: start._asdict() for optimizer, start in list(self.starts.items())}
        state |= {"changes": self.changes[-_MOST_CHANGES:], "silent": self.silent} | self.notes
        return json.dumps({**self._content, "attempt": attempt, **state}, indent=1, default=float).encode()

    def save(self) -> None:
        replace_file(self.path, self._encoded(self.attempt))
        if not (self._root / layout.MANIFEST).exists():
            first = {key: value for key, value in self._content.items() if key not in _OF_ONE_RANK}
            replace_file(self._root / layout.MANIFEST, json.dumps(first, indent=1, default=float).encode())


def environment() -> dict[str, Any]:
    loaded = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "packages": {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()},
    } | launch_facts()
