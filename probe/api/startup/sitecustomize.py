"""Python runs this at the start of each process under `trainprobe run`, child processes too.

It imports nothing heavy. trainprobe itself is loaded only when the program imports a framework or a trainer.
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


class _ImportHook:
    def __init__(self, settings: dict[str, Any]) -> None:
        """A finder on `sys.meta_path` that tells trainprobe when a framework or a trainer has been imported."""
        self._settings = settings
        self._finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Return the usual spec of a framework or trainer module, with a loader that has it watched once it has run."""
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
                """Run the module with its own loader, and then have trainprobe watch it."""
                del loader.exec_module
                loader.exec_module(module)
                self._watch(name)

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def _watch(self, module_name: str) -> None:
        """Have trainprobe install its triggers in a module that was just imported. Print any failure, and go on."""
        try:
            importlib.import_module("trainprobe.api.automatic").watch(module_name, self._settings)
        except Exception as error:  # noqa: BLE001 - such as a child interpreter that lacks trainprobe
            print(f"trainprobe: process {os.getpid()} is not recorded: {error!r}", file=sys.stderr)


def _attempt_names(out: str) -> set[str]:
    """Return the names of the attempt folders in the run folder `out`."""
    try:
        return set(os.listdir(os.path.join(out, "attempts")))
    except OSError:
        return set()


def _warn_if_nothing_recorded(settings: dict[str, Any], attempts_before: set[str], pid: int) -> None:
    """Print a notice at the launched process's exit if the run folder has gained no attempt."""
    if os.getpid() == pid and settings["ranks"] is None and _attempt_names(settings["out"]) <= attempts_before:
        print("trainprobe: no optimizer step was seen, so nothing was recorded", file=sys.stderr)


def _start() -> None:
    """Install the import hook under `trainprobe run`, and then run the `sitecustomize` that this file hides."""
    if "TRAINPROBE_RUN" in os.environ:
        settings = json.loads(os.environ["TRAINPROBE_RUN"])
        sys.meta_path.insert(0, _ImportHook(settings))
        if os.environ.pop("TRAINPROBE_RUN_PID", None) == str(os.getpid()):
            atexit.register(_warn_if_nothing_recorded, settings, _attempt_names(settings["out"]), os.getpid())
    # Step aside for the sitecustomize that the user's installation may have.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    hidden_spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden_spec is not None and hidden_spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden_spec)
        hidden_spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
