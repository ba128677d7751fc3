"""The callback for Lightning's `Trainer`, under either of the names that Lightning is installed by."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainprobe.adapters.callback import TrainerCallback

__all__ = ["ProbeCallback"]


def _bases() -> tuple[type, ...]:
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        names = ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
    return tuple(importlib.import_module(name).Callback for name in names)


class ProbeCallback(TrainerCallback, *_bases()):  # type: ignore[misc]
    """Records into `default_root_dir/trainprobe` unless `out` is given. A step's loss is its batches' mean."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._losses: list[Any] = []
        self._global_step = trainer.global_step
        self._start(
            module,
            list(trainer.optimizers) or None,
            out=Path(trainer.default_root_dir, "trainprobe"),
            # With several optimizers, `global_step` counts the steps of them all.
            first_step=trainer.global_step if len(trainer.optimizers) == 1 else None,
        )

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.append(loss.detach() if hasattr(loss, "detach") else loss)
        if trainer.global_step != self._global_step:
            self._global_step, losses, self._losses = trainer.global_step, self._losses, []
            # Lightning has divided each loss by the length of a full window.
            scale = trainer.accumulate_grad_batches / len(losses) if losses else 0
            self._report(trainer.global_step, {"loss": sum(losses) * scale} if losses else {})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop()
