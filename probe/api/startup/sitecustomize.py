"""Runs at the start of each Python process under `trainprobe run`, child processes too.

It imports nothing heavy. Only when the program imports a framework is trainprobe told to watch that one.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_FRAMEWORKS = ("torch", "mindspore", "deepspeed", "megatron.core.optimizer")
_TRAINERS = ("transformers.trainer", "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class _AfterImport:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _FRAMEWORKS + _TRAINERS or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            loader = spec.loader

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._watch(name)

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def _watch(self, framework: str) -> None:
        try:
            importlib.import_module("trainprobe.api.automatic").watch(framework, self._settings)
        except Exception as error:  # noqa: BLE001 - such as a child interpreter that lacks trainprobe
            print(f"trainprobe: process {os.getpid()} is not recorded: {error!r}", file=sys.stderr)


def _attempts(out: str) -> set[str]:
    try:
        return set(os.listdir(os.path.join(out, "attempts")))
    except OSError:
        return set()


def _say_if_empty(settings: dict[str, Any], before: set[str], pid: int) -> None:
    if os.getpid() == pid and settings["ranks"] is None and _attempts(settings["out"]) <= before:
        print("trainprobe: no optimizer step was seen, so nothing was recorded", file=sys.stderr)


def _start() -> None:
    if "TRAINPROBE_RUN" in os.environ:
        settings = json.loads(os.environ["TRAINPROBE_RUN"])
        sys.meta_path.insert(0, _AfterImport(settings))
        if os.environ.pop("TRAINPROBE_RUN_PID", None) == str(os.getpid()):
            atexit.register(_say_if_empty, settings, _attempts(settings["out"]), os.getpid())
    # Step aside for the sitecustomize that the user's installation may have.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    other = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if other is not None and other.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(other)
        other.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
