"""Under `trainprobe run`, each trainer gets a callback that reports its metrics, unless it has one of ours."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from trainprobe.adapters.torch import patches


def install(imported: str, join: Callable[[Any], Any]) -> None:
    """`imported` is the module that defines the `Trainer` of transformers or of Lightning."""
    library, method = ("transformers", "train") if imported.startswith("transformers") else ("lightning", "fit")

    def around(call: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = importlib.import_module(f"trainprobe.adapters.{library}").ProbeCallback
        callbacks = getattr(trainer, "callback_handler", trainer).callbacks
        if any(isinstance(callback, kind) for callback in callbacks):
            return call(trainer, *args, **kwargs)
        callbacks.insert(0, ours := kind.joining(join))
        try:
            return call(trainer, *args, **kwargs)
        finally:
            callbacks = getattr(trainer, "callback_handler", trainer).callbacks  # Lightning makes the list anew
            callbacks[:] = [callback for callback in callbacks if callback is not ours]

    patches.TRAINER_START.apply(around, sys.modules[imported].Trainer, method)
