"""The tables `steps` and `marks`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from trainprobe.core.schema.table import table

_PerGroup = Sequence[float | None]


@table("steps")
class StepRow(NamedTuple):
    optimizer: str
    step: int
    time: Annotated[float, "Unix time at the step's end."] = 0.0
    duration_s: Annotated[float, "Seconds since the step before it ended, or since `attach`."] = 0.0
    loss: Annotated[
        float | None, "As logged, or else the sum of the [losses](data.md#the-loss) that the update used."
    ] = None
    lr: Annotated[float | None, "The learning rate of the first group."] = None
    group_lrs: Annotated[_PerGroup, "The learning rate of each group."] = ()
    grad_norm: Annotated[
        float | None, "The L2 norm of all gradients that the optimizer takes on this rank. NaN or Inf if one is."
    ] = None
    grad_norm_before_clip: Annotated[
        float | None,
        "The same before clipping, unscaled. "
        "Null if [no clipping was seen](recipes.md#loss-scaling-accumulation-and-clipping).",
    ] = None
    loss_scale: Annotated[float | None, "The loss scale in use."] = None
    skipped: Annotated[bool, "Whether the update was left out, by the loss scaler or by `bad_step`."] = False
    backward_passes: Annotated[
        int | None, "How many reached the optimizer's parameters since its last step. Null if none was seen."
    ] = None
    optimizer_steps: Annotated[int | None, "The optimizer's own count of updates after the step."] = None
    trainer_step: Annotated[int | None, "The step that a trainer reports, with `ProbeCallback`."] = None
    host_memory_bytes: Annotated[int | None, "The process's resident memory."] = None
    device_memory_bytes: Annotated[int | None, "What PyTorch has allocated on the parameters' devices."] = None
    checksum_pre: Annotated[
        int | None,
        "The sum of the parameters' checksums before the update. Frozen ones count as last read.",
    ] = None
    checksum_post: Annotated[int | None, "The same after the update."] = None
    optimizer_class: Annotated[str | None, "The optimizer's module and class."] = None
    group_beta2s: Annotated[_PerGroup | None, "Each group's second beta."] = None
    group_epsilons: Annotated[_PerGroup | None, "Each group's epsilon."] = None
    group_weight_decays: Annotated[_PerGroup | None, "Each group's weight decay."] = None
    passes_kept: Annotated[int | None, "How many backward passes are in the gradient, if that can be told."] = None
    passes_discarded: Annotated[
        int | None, "How many were wiped and then followed by one from the same place in the program, or by none."
    ] = None
    grads_carried: Annotated[bool | None, "Whether the gradient also holds the one that the last step used."] = None
    clipped_while_scaled: Annotated[bool | None, "Whether clipping came before unscaling."] = None
    eval_mode: Annotated[
        bool | None, "Whether all modules that the optimizer trains were in eval mode. Null if none depends on it."
    ] = None
    concurrent: Annotated[bool, "Whether another thread stepped the same parameters meanwhile."] = False
    resumed: Annotated[bool, "Whether this is an optimizer's first update, and continues earlier training."] = False
    logged: Annotated[
        Mapping[str, float],
        "The other logged values. A DataFrame has a column for each, with `logged.` in front if the name is taken.",
    ] = {}
    monitors: Annotated[Sequence[str] | None, "The monitors that recorded this step."] = None
    reconfigured: Annotated[bool | None, "Whether the filters or default monitors changed at this step."] = False
    compute_s: Annotated[
        float | None,
        "The part of `duration_s` until the last gradient was made, before any wait for its reduction. "
        "On a device, until it was queued.",
    ] = None
    nonfinite_before_clip: Annotated[int | None, "How many gradients had NaN or Inf before clipping."] = None
    first_nonfinite_before_clip: Annotated[
        str | None, "The last of those in the model's order, which the backward pass reached first."
    ] = None
    custom_scopes: Annotated[
        Sequence[str] | None, "The scopes that [your own monitors](extending.md#a-monitor) measured in this step."
    ] = None
    loss_logged: Annotated[bool | None, "False if `loss` was taken from the backward passes."] = None
    left_out: Annotated[bool | None, "True if [`bad_step`](bad_steps.md) left the update out."] = None
    scheduler_steps: Annotated[int | None, "The count of the optimizer's scheduler, where `copies` has looked."] = None
    clipped_between_passes: Annotated[bool | None, "True if a backward pass has followed a clipping."] = None
    data_wait_s: Annotated[
        float | None, "The part of `duration_s` spent waiting for a loader's training batches. Null without a loader."
    ] = None
    samples: Annotated[int | None, "How many this rank has trained on in the step."] = None
    tokens: Annotated[int | None, "Their tokens, without padding. Null unless the model takes tokens."] = None
    device_s: Annotated[
        float | None, "A device's own time from the first call of the model to the last gradient. Null on the CPU."
    ] = None

    @property
    def raw_grad_norm(self) -> float | None:
        """The gradient norm before clipping if clipping was seen, and otherwise `grad_norm`."""
        return self.grad_norm if self.grad_norm_before_clip is None else self.grad_norm_before_clip


@table("marks")
class MarkRow(NamedTuple):
    optimizer: str
    step: int
    checksum: Annotated[int | None, "The sum of the checksums of one or two small weights after the update."]
    is_checkpoint: Annotated[bool, "Whether the program asked for the optimizer's state after this step."] = False
    optimizer_steps: Annotated[int | None, "The optimizer's own count at that checkpoint."] = None


class OpenRow:
    """A mutable holder of a step's row. Values may be logged to it, decoded or not, until the next step ends."""

    _lock = threading.RLock()
    row: StepRow  # set once it is decoded. It is replaced, never changed: the writer's thread reads it
    is_decoded = is_written = closed = False
    # for an unrecorded step, stores the row when its first value is logged
    store: "Callable[[OpenRow], None] | None" = None
    reported = False  # whether a trainer has given its own number for the step
    _pending_columns: Mapping[str, Any] = {}  # the columns that were set before the row was decoded

    @staticmethod
    def of(row: StepRow) -> "OpenRow":
        """Return a holder of a row that is already decoded."""
        open_row = OpenRow()
        open_row.open(row)
        return open_row

    def open(self, row: StepRow) -> None:
        """Take the decoded row, and apply the columns that were set before. A second call does nothing."""
        with self._lock:
            if not self.is_decoded:  # after an interrupt, a step may be decoded twice
                self.row, self.is_decoded = (
                    row._replace(**self._pending_columns) if self._pending_columns else row,
                    True,
                )

    def set(self, **columns: Any) -> None:
        """Set columns of the row, or keep them for later if it is not decoded yet."""
        with self._lock:
            if self.is_decoded:
                self.row = self.row._replace(**columns)
            else:
                self._pending_columns = {**self._pending_columns, **columns}

    @property
    def logged(self) -> Mapping[str, float]:
        """The values logged to this step so far, other than the loss."""
        logged: Mapping[str, float] = self.row.logged if self.is_decoded else self._pending_columns.get("logged", {})
        return logged

    def log(self, values: Mapping[str, float]) -> None:
        """Add logged values to the row. The key `loss` goes to its own column."""
        columns: dict[str, Any] = {"loss": values["loss"], "loss_logged": True} if "loss" in values else {}
        with self._lock:
            columns["logged"] = {**self.logged, **values}
            columns["logged"].pop("loss", None)
            self.set(**columns)

    def close(self) -> None:
        """Mark the row as final: no more values will be logged to it."""
        self.closed = True
