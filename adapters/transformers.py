"""The callback for transformers' `Trainer`."""

import numbers
from pathlib import Path
from typing import Any

import transformers

from trainprobe.adapters.callback import TrainerCallback

__all__ = ["ProbeCallback"]


class ProbeCallback(TrainerCallback, transformers.TrainerCallback):  # type: ignore[misc]
    """Records into `output_dir/trainprobe` unless `out` is given. The loss comes every `logging_steps`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(
            kwargs["model"],
            kwargs["optimizer"],
            out=Path(args.output_dir, "trainprobe"),
            first_step=state.global_step,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._report(state.global_step, {})

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self._report(None, {key: value for key, value in (logs or {}).items() if isinstance(value, numbers.Real)})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
