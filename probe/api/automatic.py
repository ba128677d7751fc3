"""The probe of `trainprobe run`, which starts recording each optimizer at its first step or forward pass."""

import contextlib
import importlib
import json
import os
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.core.errors import describe, warn
from trainprobe.core.frameworks import FRAMEWORKS

if TYPE_CHECKING:
    from trainprobe.core.config.settings import Settings


class _AutomaticProbe:
    """The automatic probe of one process. It imports nothing heavy, and makes no file, until training begins."""

    def __init__(self, settings: "Settings") -> None:
        self._settings = settings
        self._lock = threading.RLock()
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._followed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._session: Any = None
        self._follow_count = 0
        # the hooks of an optimizer that is followed before its first step, and the ids of it and its model
        self._followed_early: tuple[Any, Any] | None = None

    def notice_forward_pass(self, framework_name: str, optimizers: list[Any]) -> None:
        """Start recording at the first forward pass, if the program has just one outermost optimizer so far.

        The choice of optimizer and model is checked again at the first step.
        """
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost

        # Any error here occurs again at the first step, which reports it.
        with self._lock, contextlib.suppress(Exception):
            framework = adapter_named(framework_name).framework
            objects = live_objects(framework) if optimizers and not self._follow_count else []
            outermost_by_id = {
                id(candidate): candidate
                for candidate in (outermost(framework, candidate, objects) for candidate in optimizers if objects)
            }
            if len(outermost_by_id) == 1:
                (optimizer,) = outermost_by_id.values()
                model = discover(framework, optimizer, objects)[0]
                if (hooks := self._follow(framework_name, optimizer)) is not None:
                    self._followed_early = hooks, _object_ids(optimizer, model)
                    self._seen.clear()

    def _undo_early_follow_if_changed(self, framework_name: str, optimizer: Any) -> None:
        """Stop following the optimizer chosen at the first forward pass, if that choice is wrong at the first step.

        In between, the program may have wrapped the optimizer or its model, or have made another optimizer.
        """
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost

        if self._followed_early is None:
            return
        (hooks, early_ids), self._followed_early, framework = (
            self._followed_early,
            None,
            adapter_named(framework_name).framework,
        )
        objects = live_objects(framework)
        optimizer = outermost(framework, optimizer, objects)
        model, foreign_ids = discover(framework, optimizer, objects)
        if not hooks.recorder.steps_ended and (foreign_ids or early_ids != _object_ids(optimizer, model)):
            if hooks in self._session.followed:
                self._session.remove(hooks, keeps_rows=False)
            self._followed.clear()
            self._follow_count = 0

    def notice(self, framework: str, optimizer: Any) -> None:
        """Start recording an optimizer that is about to step, if it is new. A failure only warns, unless `strict`."""
        if id(optimizer) not in self._seen:
            with self._lock:
                self._seen[id(optimizer)] = optimizer
                try:
                    self._undo_early_follow_if_changed(framework, optimizer)
                    self._follow(framework, optimizer)
                except Exception as error:
                    if self._settings.strict:
                        raise
                    warn(f"a {type(optimizer).__name__} is not recorded: {describe(error)}")

    def join(self, optimizers: Any) -> Any:
        """Start recording a trainer's optimizers, and return the session, or None if it follows no optimizer."""
        from trainprobe.adapters.torch.step.wrappers import unwrapped

        for optimizer in optimizers if isinstance(optimizers, list) else filter(None, [optimizers]):
            self.notice("torch", unwrapped(optimizer))
        return self._session if self._session is not None and self._session.followed else None

    def _follow(self, framework_name: str, optimizer: Any) -> Any:
        """Find an optimizer's model and add both to the session, which is opened for the first optimizer.

        Return the optimizer's hooks, or None if it is already followed or this process does not record.
        """
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.catalog import Catalog
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost, with_sibling_optimizers
        from trainprobe.api.recording import open_session
        from trainprobe.core.runtime.schedule import check_monitors

        adapter, settings = adapter_named(framework_name), self._settings
        framework = adapter.framework
        objects = live_objects(framework)
        optimizer = with_sibling_optimizers(framework, outermost(framework, optimizer, objects), objects)
        members = framework.members_of(optimizer)
        if any(id(member) in self._followed for member in members):
            return None  # it wraps, or was created by, an optimizer that is already recorded
        self._followed.update({id(member): member for member in members})
        self._seen.update({id(member): member for member in members})
        model, foreign_ids = discover(framework, optimizer, objects)
        sources = self._session.sources() if self._session else ()
        recorded_ids = {id(tensor) for source in sources for tensor in source.model.parameters().parameters}
        catalog = Catalog(framework, model, foreign_ids | (recorded_ids - set(map(id, framework.held_by(optimizer)))))
        (hooks,) = adapter.hooks_of(optimizer, str(self._follow_count), catalog, settings.exact)
        if not self._follow_count and self._session is None:
            self._session = open_session(settings, adapter, [], stays_open=True)
        self._follow_count += 1
        if self._session is None or not self._session.active:
            return None
        check_monitors(settings, adapter.monitors, [hooks.source], may_raise=False)
        self._session.add(hooks)
        return hooks


def _object_ids(optimizer: Any, model: Any) -> tuple[int, ...]:
    """Return the ids of an optimizer and its model or models, to tell later whether they are the same objects."""
    return id(optimizer), *map(id, model.values() if isinstance(model, dict) else [model])


_probes_by_pid: dict[int, _AutomaticProbe] = {}
_launch_settings: list[Any] = []  # the settings of `trainprobe run`, and its config file as it was read at the launch


def watch(imported: str, settings: dict[str, Any]) -> None:
    """Install the triggers that start recording, in the framework or trainer module that was just `imported`."""
    framework = imported if imported in FRAMEWORKS else "torch"
    _launch_settings[:] = settings, json.loads(os.environ.get("TRAINPROBE_RUN_CONFIG", "null"))

    def notice(optimizer: Any, is_early: bool = False) -> None:
        """Pass an optimizer that is about to step to the probe. With `is_early`, pass a list at a forward pass."""
        (_probe_of_this_process().notice_forward_pass if is_early else _probe_of_this_process().notice)(
            framework, optimizer
        )

    if imported.endswith(".trainer"):
        importlib.import_module("trainprobe.api.trainers").install(imported, _join)
    else:
        importlib.import_module(f"trainprobe.adapters.{framework}.triggers").install(imported, notice)


def _probe_of_this_process() -> _AutomaticProbe:
    """Return this process's automatic probe, creating it on first use. A forked child gets its own."""
    if os.getpid() not in _probes_by_pid:
        _probes_by_pid.setdefault(os.getpid(), _AutomaticProbe(_settings_from(*_launch_settings)))
    return _probes_by_pid[os.getpid()]


def _join(optimizers: Any) -> Any:
    """Start recording a trainer's optimizers with this process's automatic probe, and return its session or None."""
    return _probe_of_this_process().join(optimizers)


def _settings_from(setting_values: dict[str, Any], config_file: Any) -> "Settings":
    """Rebuild the `Settings` that `trainprobe run` passed as JSON, with its config file as read at the launch."""
    from trainprobe.core.config.settings import CHECKS, ConfigFile, Settings

    if not config_file:
        return Settings.of(setting_values)
    path, values, keywords = config_file
    file_values = {key: CHECKS[key](value) for key, value in values.items()}
    return replace(Settings.of(setting_values), config_file=ConfigFile(Path(path), file_values, frozenset(keywords)))
