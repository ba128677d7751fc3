"""Under `trainprobe run`, each trainer gets a callback that reports its metrics, unless it has a `ProbeCallback`."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from trainprobe.adapters.torch import patches


def install(imported: str, join: Callable[[Any], Any]) -> None:
    """Patch `Trainer.train` or `Trainer.fit` to add a `ProbeCallback` that reports to the session that `join` returns.

    `imported` is the name of the module that defines the `Trainer` of transformers or of Lightning.
    """
    library, method = ("transformers", "train") if imported.startswith("transformers") else ("lightning", "fit")

    def around(call: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's method with a `ProbeCallback` added for its duration, unless the trainer has one."""
        callback_class = importlib.import_module(f"trainprobe.adapters.{library}").ProbeCallback
        callbacks = getattr(trainer, "callback_handler", trainer).callbacks
        if any(isinstance(callback, callback_class) for callback in callbacks):
            return call(trainer, *args, **kwargs)
        callbacks.insert(0, added_callback := callback_class.joining(join))
        try:
            return call(trainer, *args, **kwargs)
        finally:
            callbacks = getattr(trainer, "callback_handler", trainer).callbacks  # Lightning makes the list anew
            callbacks[:] = [callback for callback in callbacks if callback is not added_callback]

    patches.TRAINER_START.apply(around, sys.modules[imported].Trainer, method)
