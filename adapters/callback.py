"""What the trainer callbacks share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainprobe.api.probe import Probe, checked_settings, open_probe


class TrainerCallback:
    """Takes the settings of `attach`, and checks them at once. While training runs, `probe` is the probe."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = checked_settings(settings.pop("config", None), settings)
        self.probe: Probe | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "probe": None}

    def _start(self, model: Any, optimizer: Any, **defaults: Any) -> None:
        """`defaults` are what the trainer knows, for the settings that the user left out."""
        self._stop()
        known = {key: value for key, value in defaults.items() if value and getattr(self._settings, key) is None}
        if "out" in known:
            known["out"] = Path(known["out"]).absolute()
        self.probe = open_probe(model, optimizer, replace(self._settings, **known))

    def _report(self, trainer_step: int | None, values: Mapping[str, Any]) -> None:
        if self.probe is not None:
            self.probe._report(trainer_step, values)

    def _stop(self) -> None:
        if self.probe is not None:
            self.probe.stop()
