"""`attach`, and the probe that it returns."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from trainprobe.api.keywords import Keywords, LiveKeywords
from trainprobe.api.recording import start_recording
from trainprobe.api.settings import checked_settings
from trainprobe.core.config.settings import Config, Settings
from trainprobe.core.runtime.session import Session


class Probe:
    """A recording in progress, as `attach` returns it. Its attribute `out` is the run's folder.

    Recording goes on until `stop`, the end of a `with` block on the probe, or the end of the process. Dropping this
    object does not stop it. On a rank that the setting `ranks` leaves out, the methods can be called and record
    nothing.
    """

    def __init__(self, session: Session | None, out: Path) -> None:
        self._session = session  # None on a rank that does not record
        self.out = out

    def __repr__(self) -> str:
        state = "recording to" if self._session is not None and self._session.active else "not recording to"
        return f"<trainprobe.Probe {state} {str(self.out)!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a probe that does not record, so that a model or trainer that holds one can be copied."""
        return Probe, (None, self.out)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Store numbers in the `steps` table, as in `log(loss=loss)` or `log({"val/loss": x})`.

        A value is a Python or NumPy number, or a tensor of one element; anything else gives a warning. It belongs to
        the step under way once that step's forward or backward pass has run, and otherwise to the step just ended, so
        it can be logged before or after `optimizer.step()`. The last value for a key in a step holds.
        """
        if self._session is not None:
            self._session.log(values, named)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Count a `with probe.step():` block as one step. Put it around an update that no optimizer object makes."""
        with contextlib.nullcontext() if self._session is None else self._session.by_hand():
            yield

    def configure(self, **settings: Unpack[LiveKeywords]) -> None:
        """Change settings on a live run, from the next step on.

        The settings that can change are `monitors`, `include`, `exclude`, `start`, `stop`, `every` and `escalate`. None
        restores a setting's default. A wrong value raises `SettingsError` and changes nothing.
        """
        if self._session is None or not self._session.active:
            Settings.of(None, settings)
        else:
            self._session.configure(settings)

    def flush(self) -> None:
        """Wait until `load` can see every finished step. Without a flush, that takes up to about a second.

        This waits for the device's pending results, and up to 3 seconds for the file system and the exporters.
        """
        if self._session is not None:
            self._session.flush()

    def stop(self) -> None:
        """Stop recording: remove every hook and patch, and finish the run's files. It is safe to call twice."""
        if self._session is not None:
            self._session.stop()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def attach(model: Any = None, optimizer: Any = None, *, config: Config = None, **settings: Unpack[Keywords]) -> Probe:
    """Start recording every step of `optimizer`, and return the `Probe` that controls the recording.

    `model` gives the parameters their names. It is a module or cell, a list of them (pipeline chunks), a dict of them,
    named tensors, or None. `optimizer` is an optimizer, a wrapper around some, a list or dict of them, or None. Where
    no optimizer object makes the update, mark each step with `Probe.step`.

    The other keywords are settings, such as `out` for the run's folder; docs/settings.md lists them. `config` holds
    settings too, as a dict or as the path of a TOML, JSON or YAML file, and keywords win over it. A wrong setting
    raises `SettingsError` before anything is installed.

    Attaching again with the same optimizer and `out`, as a notebook cell does, stops the earlier probe.
    """
    return Probe(*start_recording(model, optimizer, checked_settings(config, settings)))
