"""The saved bad steps (incidents) of a run. Each is a folder, whose `incident.json` is written last."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainprobe.exporters.files import replace_file
from trainprobe.exporters.layout import INCIDENTS

ABOUT = "incident.json"


def part_path(folder: Path, part: str) -> Path:
    """Return the path of the safetensors file that holds one part of an incident."""
    return folder / f"{part}.safetensors"


def incident_folders(root: Path) -> Iterator[Path]:
    """Return the folders of a run's completely saved incidents, sorted by name."""
    return (path for path in sorted((root / INCIDENTS).glob("[!.]*")) if (path / ABOUT).exists())


class IncidentFolder:
    """Saves one rank's incidents in the run's folder."""

    def __init__(self, root: Path, attempt: int, rank: int) -> None:
        self._root, self._attempt, self._rank, self._count = root, attempt, rank, 0

    def used_bytes(self) -> int:
        """Return the total size of the run's saved incidents, of all ranks and attempts."""
        return sum(path.stat().st_size for folder in incident_folders(self._root) for path in folder.iterdir())

    def save(
        self, optimizer: str, step: int, about: dict[str, Any], parts: Mapping[str, Callable[[Path], None]]
    ) -> None:
        """Save an incident in a new folder, which is removed again if that fails.

        Each function in `parts` writes one safetensors file, and `about` then goes into `incident.json`.
        """
        self._count += 1
        folder = self._root / INCIDENTS / f"a{self._attempt:04d}-step{step}-rank{self._rank}-{self._count}"
        keys = {"attempt": self._attempt, "rank": self._rank, "optimizer": optimizer, "step": step}
        folder.mkdir(parents=True)  # under its final name, since a mounted object store cannot rename a folder
        try:
            for part, write in parts.items():
                write(part_path(folder, part))
            replace_file(folder / ABOUT, json.dumps(keys | about).encode())
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
