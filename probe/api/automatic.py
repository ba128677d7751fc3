"""The probe of `trainprobe run`: each optimizer joins it when it is first about to step, or sooner."""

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

if TYPE_CHECKING:
    from trainprobe.core.config.settings import Settings


class _Automatic:
    """One for each process. Nothing heavy is imported, and no file is made, until training begins."""

    def __init__(self, settings: "Settings") -> None:
        self._settings = settings
        self._lock = threading.RLock()
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._followed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._session: Any = None
        self._count = 0
        self._early: tuple[Any, Any] | None = None  # the hooks of one that has joined before its step, and its model

    def notice_early(self, name: str, optimizers: list[Any]) -> None:
        """At the first forward pass. What is settled now is checked again at the first step."""
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost

        # It fails again at the first step, which then says why.
        with self._lock, contextlib.suppress(Exception):
            framework = adapter_named(name).framework
            objects = live_objects(framework) if optimizers and not self._count else []
            found = {id(one): one for one in (outermost(framework, one, objects) for one in optimizers if objects)}
            if len(found) == 1:
                (optimizer,) = found.values()
                model = discover(framework, optimizer, objects)[0]
                if (hooks := self._follow(name, optimizer)) is not None:
                    self._early = hooks, _identity(optimizer, model)
                    self._seen.clear()

    def _confirm(self, name: str, optimizer: Any) -> None:
        """Since it joined, the program may have wrapped the optimizer or its model, or have made another."""
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost

        if self._early is None:
            return
        (hooks, identity), self._early, framework = self._early, None, adapter_named(name).framework
        objects = live_objects(framework)
        optimizer = outermost(framework, optimizer, objects)
        model, elsewhere = discover(framework, optimizer, objects)
        if not hooks.recorder.steps_ended and (elsewhere or identity != _identity(optimizer, model)):
            if hooks in self._session.followed:
                self._session.remove(hooks, keeps_rows=False)
            self._followed.clear()
            self._count = 0

    def notice(self, framework: str, optimizer: Any) -> None:
        if id(optimizer) not in self._seen:
            with self._lock:
                self._seen[id(optimizer)] = optimizer
                try:
                    self._confirm(framework, optimizer)
                    self._follow(framework, optimizer)
                except Exception as error:
                    if self._settings.strict:
                        raise
                    warn(f"a {type(optimizer).__name__} is not recorded: {describe(error)}")

    def join(self, optimizers: Any) -> Any:
        """Return the session, for a trainer that is about to train with these optimizers."""
        from trainprobe.adapters.torch.step.wrappers import unwrapped

        for optimizer in optimizers if isinstance(optimizers, list) else filter(None, [optimizers]):
            self.notice("torch", unwrapped(optimizer))
        return self._session if self._session is not None and self._session.followed else None

    def _follow(self, name: str, optimizer: Any) -> Any:
        """Returns its hooks, if it has joined."""
        from trainprobe.adapters.common.adapter import adapter_named
        from trainprobe.adapters.common.catalog import Catalog
        from trainprobe.adapters.common.discovery import discover, live_objects, outermost, with_sibling_optimizers
        from trainprobe.api.recording import open_session
        from trainprobe.core.runtime.schedule import check_monitors

        adapter, settings = adapter_named(name), self._settings
        framework = adapter.framework
        objects = live_objects(framework)
        optimizer = with_sibling_optimizers(framework, outermost(framework, optimizer, objects), objects)
        members = framework.members_of(optimizer)
        if any(id(one) in self._followed for one in members):
            return None  # it wraps, or has been made by, one that is being recorded
        self._followed.update({id(one): one for one in members})
        self._seen.update({id(one): one for one in members})
        model, elsewhere = discover(framework, optimizer, objects)
        sources = self._session.sources() if self._session else ()
        recorded = {id(tensor) for source in sources for tensor in source.model.parameters().parameters}
        catalog = Catalog(framework, model, elsewhere | (recorded - set(map(id, framework.held_by(optimizer)))))
        (hooks,) = adapter.hooks_of(optimizer, str(self._count), catalog, settings.exact)
        if not self._count and self._session is None:
            self._session = open_session(settings, adapter, [], stays_open=True)
        self._count += 1
        if self._session is None or not self._session.active:
            return None
        check_monitors(settings, adapter.monitors, [hooks.source], may_raise=False)
        self._session.add(hooks)
        return hooks


def _identity(optimizer: Any, model: Any) -> tuple[int, ...]:
    return id(optimizer), *map(id, model.values() if isinstance(model, dict) else [model])


_by_process: dict[int, _Automatic] = {}
_started_with: list[Any] = []  # the settings, and the config file as it was read


def watch(imported: str, given: dict[str, Any]) -> None:
    """The program has imported this module of a framework or a trainer."""
    framework = "mindspore" if imported == "mindspore" else "torch"
    _started_with[:] = given, json.loads(os.environ.get("TRAINPROBE_RUN_CONFIG", "null"))

    def notice(optimizer: Any, is_early: bool = False) -> None:
        (_automatic().notice_early if is_early else _automatic().notice)(framework, optimizer)

    if imported.endswith(".trainer"):
        importlib.import_module("trainprobe.api.trainers").install(imported, _join)
    else:
        importlib.import_module(f"trainprobe.adapters.{framework}.triggers").install(imported, notice)


def _automatic() -> _Automatic:
    if os.getpid() not in _by_process:
        _by_process.setdefault(os.getpid(), _Automatic(_settings(*_started_with)))
    return _by_process[os.getpid()]


def _join(optimizers: Any) -> Any:
    return _automatic().join(optimizers)


def _settings(given: dict[str, Any], file: Any) -> "Settings":
    from trainprobe.core.config.settings import CHECKS, ConfigFile, Settings

    if not file:
        return Settings.of(given)
    path, values, keywords = file
    as_read = {key: CHECKS[key](value) for key, value in values.items()}
    return replace(Settings.of(given), config_file=ConfigFile(Path(path), as_read, frozenset(keywords)))
