"""The callback for MindSpore's `Model.train`."""

from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.mindspore.step.families import OPTIMIZERS
from trainprobe.api.callback import TrainerCallback
from trainprobe.core.errors import SettingsError


class ProbeCallback(TrainerCallback, ms.train.Callback):  # type: ignore[misc]
    """A `Model.train` callback that attaches a probe for the length of the training."""

    _depth = 0  # `Model.fit` enters its callbacks once more for each validation

    def on_train_begin(self, run_context: Any) -> None:
        """Find the network and its optimizer, and start recording. Raise in dataset sink mode, which hides steps."""
        arguments = run_context.original_args()
        if arguments.get("dataset_sink_mode"):
            raise SettingsError(
                "steps cannot be seen in dataset sink mode: call Model.train with dataset_sink_mode=False"
            )
        optimizer = arguments.get("optimizer")
        if optimizer is None:  # the network is a training cell that holds its own
            cells = (cell for _, cell in arguments.train_network.cells_and_names())
            optimizer = next((cell for cell in cells if isinstance(cell, OPTIMIZERS)), None)
        if optimizer is None:
            raise SettingsError("optimizer: neither the Model nor its network has one")
        if (session := self._start(arguments.get("network") or arguments.train_network, optimizer)) is not None:
            session.describe_trainer(
                {name: arguments.get(name) for name in ("epoch_num", "batch_num", "parallel_mode")}
            )

    def on_train_step_end(self, run_context: Any) -> None:
        """Log the step's loss."""
        arguments = run_context.original_args()
        outputs = arguments.net_outputs
        self._report(arguments.cur_step_num, {"loss": outputs[0] if isinstance(outputs, tuple | list) else outputs})

    def on_train_end(self, run_context: Any) -> None:
        """Stop recording."""
        self._stop()

    def on_eval_end(self, run_context: Any) -> None:
        """Log each scalar evaluation metric, with `eval_` before its name."""
        metrics = run_context.original_args().get("metrics") or {}
        self._report(None, {f"eval_{key}": value for key, value in metrics.items() if np.size(value) == 1})

    def __enter__(self) -> "ProbeCallback":
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        """Stop recording when the outermost `with` block ends. MindSpore calls this even if training raises."""
        self._depth -= 1
        if self._depth <= 0:
            self._stop()
