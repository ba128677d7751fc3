"""Writing the manifests, which say what was recorded, with which settings, and what is missing."""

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
from trainprobe.core.frameworks import FRAMEWORKS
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
    *("trainprobe", *FRAMEWORKS, "torch_npu", "numpy", "numba", "pyarrow"),
    *("transformers", "lightning", "pytorch_lightning", "accelerate", "deepspeed", "megatron.core", "triton"),
)
_PER_RANK_KEYS = ("writer", "rank", "world_size", "job", "process")
_MOST_CHANGES = 2000


class Manifest:
    """One rank's manifest for one attempt. Creating it claims the attempt's number and writes the file."""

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
        # each sealed part's row counts, by table
        self.parts: dict[int, dict[str, int]] = {}
        self.changes: list[dict[str, Any]] = []  # changes of settings during the run
        self.starts: dict[str, Start] = {}  # by optimizer
        self.unwritten: list[Gap] = []  # steps that wait for the disk, and would be lost if the process ended
        self.finished = False
        # Entries on how the run ends. Like the environment, this dict is replaced and never changed in place.
        self.notes: dict[str, Any] = {}
        self._next_heartbeat = 0.0
        self.silent = False  # whether the rank has called collectives, but none lately
        try:
            with contextlib.suppress(OSError):
                read_manifest(root / layout.MANIFEST)
        except NewerFormat as error:
            raise SettingsError(f"setting 'out': {root} holds a run that cannot be continued: {error}") from None
        except ValueError as error:
            if not attempts_in(root):  # with attempts beside it, it is a damaged trainprobe manifest
                message = f"setting 'out': {root / layout.MANIFEST} is not a trainprobe manifest ({error})"
                raise SettingsError(message) from None
        self.attempt = claim(root, launch, self._encoded, asks_ranks=True)
        self.save()

    @property
    def path(self) -> Path:
        return layout.rank_manifest(self._root, self.attempt, self._launch.rank)

    @property
    def identity(self) -> str:
        """The random id of this writer, which tells its files from those of any other process."""
        return str(self._content["writer"])

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Merge facts into the stored environment. A dict is merged with the one of the same key."""
        current = self._content["environment"]
        merged = {
            key: current[key] | value if isinstance(current.get(key), dict) else value for key, value in facts.items()
        }
        self._content["environment"] = current | merged

    def is_ours(self) -> bool:
        """Return False if the manifest on disk is another writer's, as when a job has reused a removed folder."""
        try:
            return bool(read_manifest(self.path).get("writer") == self._content["writer"])
        except (OSError, ValueError):
            return True

    def heartbeat(self) -> None:
        """Touch the manifest every few seconds, so that readers on other machines can tell that the writer is alive."""
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + liveness.HEARTBEAT_S
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def mark_imported(self, origin: str, rules: list[str], resolution: float) -> None:
        """Mark the run as imported from the program `origin`, and save the manifest.

        `rules` are those that apply to its rows, whose numbers were rounded to `resolution`.
        """
        self._content |= {"imported": origin, "rules": rules, "resolution": resolution, "environment": {}}
        (self._root / layout.MANIFEST).unlink(missing_ok=True)
        self.save()

    def claim_new_attempt(self) -> None:
        """Claim another attempt number without asking the other ranks, after another job has taken this one."""
        self.attempt = claim(self._root, self._launch, self._encoded, asks_ranks=False)

    def _encoded(self, attempt: int) -> bytes:
        """Return the manifest's current content as JSON, with this attempt number."""
        gaps = list(map(asdict, self.gaps.snapshot() + self.unwritten))
        state = {"finished": self.finished, "parts": self.parts, "gaps": gaps}
        state["starts"] = {optimizer: start._asdict() for optimizer, start in list(self.starts.items())}
        state |= {"changes": self.changes[-_MOST_CHANGES:], "silent": self.silent} | self.notes
        return json.dumps({**self._content, "attempt": attempt, **state}, indent=1, default=float).encode()

    def save(self) -> None:
        """Replace the rank's manifest file atomically, and write the run's own `manifest.json` if there is none."""
        replace_file(self.path, self._encoded(self.attempt))
        if not (self._root / layout.MANIFEST).exists():
            run_manifest = {key: value for key, value in self._content.items() if key not in _PER_RANK_KEYS}
            replace_file(self._root / layout.MANIFEST, json.dumps(run_manifest, indent=1, default=float).encode())


def environment() -> dict[str, Any]:
    """Return the manifest's `environment`: Python, the system, the loaded packages' versions and `launch_facts`."""
    loaded = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "packages": {name: str(getattr(module, "__version__", "")) for name, module in loaded.items()},
    } | launch_facts()
