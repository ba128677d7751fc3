"""The callback for transformers' `Trainer`."""

import numbers
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from trainprobe.adapters.torch import patches
from trainprobe.api.callback import TrainerCallback

__all__ = ["ProbeCallback"]
_RUN_SPECIFIC_ARGUMENT = re.compile("^_|_dir$|^run_name$|^local_rank$|^hub_|^push_to")


class ProbeCallback(TrainerCallback, transformers.TrainerCallback):  # type: ignore[misc]
    """A `Trainer` callback that records training, into `output_dir/trainprobe` unless `out` is given."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start recording, store the training arguments, and intercept `training_step` to see each batch's loss."""
        session = self._start(
            kwargs["model"],
            kwargs["optimizer"],
            out=Path(args.output_dir, "trainprobe"),
            first_step=state.global_step,
        )

        # The loss that callbacks get is a mean over `logging_steps`, with any NaN filtered out.
        losses: list[Any] = []
        self._losses, self._sees_loss = losses, False

        def around_training_step(call: Callable[..., Any], trainer: Any, /, *step_args: Any, **step_kwargs: Any) -> Any:
            """Run `training_step`, and keep its loss if the trainer is the one being recorded."""
            loss = call(trainer, *step_args, **step_kwargs)
            if trainer.state is state:
                losses.append(loss)
            return loss

        if session is not None:
            session.describe_trainer(
                {key: value for key, value in vars(args).items() if not _RUN_SPECIFIC_ARGUMENT.search(key)}
            )
            self._until_stop(session, patches.TRANSFORMERS_STEP.apply(around_training_step, transformers.Trainer))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Report the step's loss, summed over its accumulated batches."""
        self._sees_loss |= bool(self._losses)
        self._report(state.global_step, {"loss": sum(self._losses)} if self._losses else {})
        self._losses.clear()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """Report the numbers that the trainer logs. Its `loss` becomes `trainer_loss` if each step's loss is seen."""
        values = {key: value for key, value in (logs or {}).items() if isinstance(value, numbers.Real)}
        if "loss" in values and getattr(self, "_sees_loss", False):
            values["trainer_loss"] = values.pop("loss")
        self._report(None, values)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Stop recording."""
        self._stop()
