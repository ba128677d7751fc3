"""The base class of the `ProbeCallback` of transformers, Lightning and MindSpore."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Self, Unpack

from trainprobe.api.keywords import Keywords
from trainprobe.api.probe import Probe
from trainprobe.api.recording import start_recording
from trainprobe.api.settings import checked_settings
from trainprobe.core.config.settings import Config
from trainprobe.core.runtime.session import Session
from trainprobe.exporters.mlflow import MlflowExporter, MlflowRun


class TrainerCallback:
    """A trainer callback that records from the start of training to its end, as `attach` does for a plain loop.

    It takes `config` and the settings of `attach`, and raises `SettingsError` at once for a wrong one. While training
    runs, its attribute `probe` is the `Probe`; before the first training, that is None.
    """

    def __init__(self, *, config: Config = None, **settings: Unpack[Keywords]) -> None:
        super().__init__()
        self._settings = checked_settings(config, settings)
        self.probe: Probe | None = None
        self._session: Session | None = None  # None also on a rank that does not record
        self._join: Callable[[Any], Session | None] | None = None
        self._undo: ExitStack | None = None
        self._mlflow_run: MlflowRun | None = None

    @classmethod
    def joining(cls, join: Callable[[Any], Session | None]) -> Self:
        """Return a callback for `trainprobe run`, which starts no probe of its own. This is for internal use.

        The callback only reports the trainer's metrics, to the session that `join` returns for the trainer's optimizer.
        """
        callback = cls()
        callback._join = join
        return callback

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for pickling, without the live recording."""
        return {**vars(self), "probe": None, "_session": None, "_undo": None, "_mlflow_run": None}

    def _start(self, model: Any, optimizer: Any, **defaults: Any) -> Session | None:
        """Start recording, or join the session of `trainprobe run`. Return the session, or None if this rank has none.

        `defaults` are the trainer's values for the settings that the user left out.
        """
        self._stop()
        if self._join is not None:
            self._session = self._join(optimizer)
            return self._session
        trainer_settings = {
            key: value for key, value in defaults.items() if value and getattr(self._settings, key) is None
        }
        if "out" in trainer_settings:
            trainer_settings["out"] = Path(trainer_settings["out"]).absolute()
        self._session, out = start_recording(model, optimizer, replace(self._settings, **trainer_settings))
        self.probe = Probe(self._session, out)
        return self._session

    def _until_stop(self, session: Session, undo: Callable[[], None]) -> None:
        """Call `undo` when training or the session stops, whichever is first. A joined session outlasts training."""
        if self._undo is None:
            self._undo = ExitStack()
            session.undo_at_stop(self._undo.close)
        self._undo.callback(undo)

    def _use_mlflow_run(self, run_id: str, client: Any) -> None:
        """Have `format="mlflow"` send to the run of the trainer's logger, until training stops."""
        MlflowExporter.trainer_run = self._mlflow_run = MlflowRun(run_id, client)

    def _report(self, trainer_step: int | None, values: Mapping[str, Any]) -> None:
        """Store the trainer's step number and metrics with the steps that have ended since its last report."""
        if self._session is not None:
            self._session.report(trainer_step, values)

    def _stop(self) -> None:
        """End this training's recording: stop the callback's own probe or flush a joined session, and undo patches."""
        if self.probe is not None:
            self.probe.stop()
        if (undo := self._undo) is not None:
            self._undo = None
            undo.close()
        if self._join is not None and self._session is not None:
            self._session.flush()
            self._session = None
        if MlflowExporter.trainer_run is self._mlflow_run:
            MlflowExporter.trainer_run = self._mlflow_run = None
