"""Loading a saved bad step: its batches, and the state of the model and optimizer before it."""

import importlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from trainprobe.core.errors import RunError, describe, warn
from trainprobe.core.frameworks import FRAMEWORKS
from trainprobe.exporters.store.incidents import ABOUT, incident_folders, part_path
from trainprobe.replay.incident import BATCHES, STATE
from trainprobe.replay.passes import TensorFiles
from trainprobe.replay.trees import decoded


class _BatchParts:
    """The attributes of every saved batch: the model's arguments, its keyword arguments, and the loss's targets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: list[Any]


class _TupleBatch(_BatchParts, tuple[Any, ...]):
    """A batch as a tuple of the model's arguments and then the targets, so that `inputs, labels = batch` works."""


class _DictBatch(_BatchParts, dict[str, Any]):
    """A batch as a dict, for a model that was given only keyword arguments, so that `model(**batch)` works."""


def _make_batch(args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Any]) -> Any:
    """Return a batch as a dict if the model took only keyword arguments, and otherwise as a tuple."""
    batch = _DictBatch(kwargs) if kwargs and not args else _TupleBatch((*args, *kwargs.values(), *targets))
    batch.args, batch.kwargs, batch.targets = args, kwargs, targets
    return batch


class Incident:
    """A bad step that the setting `bad_step` saved, as it was before its update. `Run.incidents` returns these.

    `step`, `rank`, `attempt` and `optimizer` (a label) say where it happened, `message` says what was wrong, and `path`
    is the incident's folder. `repeats` says whether a replay showed the fault too, and is None if that is unknown.

    `batches` and `restore` need the framework that the run was trained with.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata = metadata = json.loads((path / ABOUT).read_bytes())
        self.attempt, self.rank, self.step = (int(metadata[key]) for key in ("attempt", "rank", "step"))
        self.optimizer, self.message = str(metadata["optimizer"]), str(metadata["message"])
        self.repeats: bool | None = metadata["repeats"]
        if metadata["framework"] not in FRAMEWORKS:
            raise ValueError(f"it is of an unknown framework, {metadata['framework']!r}")

    def __repr__(self) -> str:
        return f"<trainprobe.Incident at step {self.step}: {self.message!r}>"

    @cached_property
    def batches(self) -> list[Any]:
        """The step's batches on the CPU, one for each backward pass of the rank where the fault began.

        A batch is a tuple of the model's arguments and then the other tensors that the loss took, or a dict if the
        model was given only keyword arguments. Its attributes `args`, `kwargs` and `targets` have the parts. On
        MindSpore, it has the arguments of the function that was differentiated.
        """
        return [_make_batch(*parts) for parts in self._read_part(BATCHES)]

    def restore(self, model: Any, optimizer: Any = None) -> None:
        """Put the model, the optimizer and the random generators back into the state that they had before the step.

        This sets the weights, buffers, training mode and optimizer state. Pass `model` and `optimizer` as to `attach`;
        of a list or dict of optimizers, only the incident's own is restored. Raises `RunError` if the weights were too
        large to be saved, cannot be read, or do not fit the model.
        """
        if STATE not in self._metadata:
            raise RunError(f"{self.path} has only batches: the weights were over bad_step's `gigabytes`")
        if isinstance(optimizer, dict | list | tuple):
            pairs = optimizer.items() if isinstance(optimizer, dict) else enumerate(optimizer)
            if (optimizer := {str(label): candidate for label, candidate in pairs}.get(self.optimizer)) is None:
                raise RunError(f"the incident is of optimizer {self.optimizer!r}, which was not given")
        state = self._read_part(STATE)
        try:
            self._tensor_files.restore(state, model, optimizer)
        except ValueError as error:
            raise RunError(f"{self.path} cannot be restored: {error}") from error

    @property
    def _tensor_files(self) -> TensorFiles:
        """The reader of saved tensors for the incident's framework. Getting it imports that framework."""
        files: TensorFiles = importlib.import_module(
            f"trainprobe.adapters.{self._metadata['framework']}.replay.files"
        ).FILES
        return files

    def _read_part(self, part: str) -> Any:
        """Load the incident's batches or state, and warn of any values in them that could not be saved."""
        files, unsaved = self._tensor_files, list[str]()
        try:
            value = decoded(self._metadata[part], files.read(part_path(self.path, part)), unsaved)
        except Exception as error:
            raise RunError(f"{part_path(self.path, part)} cannot be read: {describe(error)}") from error
        if unsaved:
            warn(f"{self.path}: None stands for what could not be saved: {', '.join(unsaved[:5])}")
        return value


def incidents_in(root: Path) -> Iterator[Incident]:
    """Yield the incidents saved in a run's folder. Skip those that cannot be read, with a warning."""
    for folder in incident_folders(root):
        try:
            yield Incident(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            warn(f"{folder} is left out: {describe(error)}")
