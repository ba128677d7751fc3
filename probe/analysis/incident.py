"""A bad step that was saved, and how it is brought back."""

import importlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from trainprobe.core.errors import RunError, describe, warn
from trainprobe.exporters.store.incidents import ABOUT, incident_folders, part_path
from trainprobe.replay.incident import BATCHES, STATE
from trainprobe.replay.passes import TensorFiles
from trainprobe.replay.trees import decoded

_FRAMEWORKS = ("torch", "mindspore")


class _Parts:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: list[Any]


class _Positional(_Parts, tuple[Any, ...]):
    """The model's arguments and then the targets, so that `inputs, labels = batch` works."""


class _Keywords(_Parts, dict[str, Any]):
    """The keywords of a model that was given nothing else, so that `model(**batch)` works."""


def _batch(args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Any]) -> Any:
    batch = _Keywords(kwargs) if kwargs and not args else _Positional((*args, *kwargs.values(), *targets))
    batch.args, batch.kwargs, batch.targets = args, kwargs, targets
    return batch


class Incident:
    """One bad step, as it was before its update. Its tensors need the framework that it was trained with."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._about = about = json.loads((path / ABOUT).read_bytes())
        self.attempt, self.rank, self.step = (int(about[key]) for key in ("attempt", "rank", "step"))
        self.optimizer, self.message = str(about["optimizer"]), str(about["message"])
        self.repeats: bool | None = about["repeats"]
        if about["framework"] not in _FRAMEWORKS:
            raise ValueError(f"it is of an unknown framework, {about['framework']!r}")

    def __repr__(self) -> str:
        return f"<trainprobe.Incident at step {self.step}: {self.message!r}>"

    @cached_property
    def batches(self) -> list[Any]:
        """One for each backward pass, on the host. Each has `args`, `kwargs` and `targets`."""
        return [_batch(*parts) for parts in self._read(BATCHES)]

    def restore(self, model: Any, optimizer: Any = None) -> None:
        """Give them, and the random generators, the state that they had before the step. They are as for `attach`."""
        if STATE not in self._about:
            raise RunError(f"{self.path} has only batches: the weights were over bad_step's `gigabytes`")
        if isinstance(optimizer, dict | list | tuple):
            pairs = optimizer.items() if isinstance(optimizer, dict) else enumerate(optimizer)
            if (optimizer := {str(label): one for label, one in pairs}.get(self.optimizer)) is None:
                raise RunError(f"the incident is of optimizer {self.optimizer!r}, which was not given")
        state = self._read(STATE)
        try:
            self._files.restore(state, model, optimizer)
        except ValueError as error:
            raise RunError(f"{self.path} cannot be restored: {error}") from error

    @property
    def _files(self) -> TensorFiles:
        files: TensorFiles = importlib.import_module(
            f"trainprobe.adapters.{self._about['framework']}.replay.files"
        ).FILES
        return files

    def _read(self, part: str) -> Any:
        files, unsaved = self._files, list[str]()
        try:
            value = decoded(self._about[part], files.read(part_path(self.path, part)), unsaved)
        except Exception as error:
            raise RunError(f"{part_path(self.path, part)} cannot be read: {describe(error)}") from error
        if unsaved:
            warn(f"{self.path}: None stands for what could not be saved: {', '.join(unsaved[:5])}")
        return value


def incidents_in(root: Path) -> Iterator[Incident]:
    for folder in incident_folders(root):
        try:
            yield Incident(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            warn(f"{folder} is left out: {describe(error)}")
