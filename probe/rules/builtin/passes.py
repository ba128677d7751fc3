"""Base classes and helpers for the rules on batches and losses."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from trainprobe.core.schema.data import TRAINING, BatchRow, LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView


class PassRule(Rule):
    """A base for rules on forward and backward passes, which also see skipped and unfinished steps.

    They take rows one by one, so that their findings do not depend on how the rows are split among calls of `check`.
    """

    sees_skipped = sees_unfinished = True

    def input_finding(self, step: StepView, row: BatchRow, message: str, **figures: Any) -> Finding:
        """Build a finding about the input field that a row of `batches` describes."""
        return replace(self.finding(step, message, None, "batch", **figures), name=row.field, vpp_stage=row.vpp_stage)


class TableRule(PassRule):
    """A base for rules that check the rows of one table, which most runs do not have."""

    table: ClassVar[str]

    def check_row(self, step: StepView, row: Any) -> Finding | None:
        """Check one row of the rule's `table`, and return a finding or None."""
        raise NotImplementedError

    def skim(self, block: StepBlock) -> bool:
        """Return True if no step in the block has rows of the rule's `table`."""
        return not any(self.table in batch.details for batch in block.batches)

    def check(self, step: StepView) -> Finding | None:
        """Check the step's rows of the rule's `table` in order, and return the first finding."""
        finding = None
        for row in step.batch.details.get(self.table, ()):
            finding = finding or self.check_row(step, row)
        return finding


class LossRule(PassRule):
    """A base for rules that check each row of `losses`."""

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Check the loss of one backward pass, and return a finding or None."""
        raise NotImplementedError

    def check(self, step: StepView) -> Finding | None:
        """Check the step's losses in order, and return the first finding."""
        for loss in step.losses:
            if (finding := self.check_loss(step, loss)) is not None:
                return finding
        return None

    def loss_finding(self, step: StepView, message: str, **figures: Any) -> Finding:
        """Build a finding about the loss."""
        return self.finding(step, message, None, "loss", **figures)


class NonfiniteCause(NamedTuple):
    """The input field (None for the target) that brought NaN or Inf into a step, described for a finding."""

    field: str | None
    message: str
    figures: dict[str, Any]


def bad_sample_suffix(row: BatchRow | LossRow) -> str:
    """Return a message suffix that names the first bad sample or batch row, or "" if neither is known."""
    if row.bad_sample is not None:
        return f", first in sample {row.bad_sample} of the loader's data set"
    return "" if row.bad_row is None else f", first in row {row.bad_row} of the batch"


def nonfinite_cause(step: StepView, has_harmed: bool = False) -> NonfiniteCause | None:
    """Return the input or target that brought NaN or Inf into the step, if any.

    A model may mask them out, so they count only if they are seen to get through, or if the step `has_harmed` training.
    """
    spoilt = [loss for loss in step.losses if loss.value is not None and not math.isfinite(loss.value)]
    for row in step.batches:
        if (row.nans or row.infs) and (row.layer or (row.nans and (spoilt or has_harmed) and row.phase == TRAINING)):
            counts = " and ".join(
                f"{count:,} {kind}" for count, kind in ((row.nans, "NaN"), (row.infs, "Inf")) if count
            )
            message = f"the input {row.field!r} has {counts}{bad_sample_suffix(row)}" + ", in validation" * (
                row.phase != TRAINING
            )
            if not has_harmed or row.phase == TRAINING:
                return NonfiniteCause(row.field, message, {"sample": row.bad_sample, "row": row.bad_row})
    for loss in step.losses if has_harmed else spoilt:
        if loss.nonfinite_labels:
            message = f"the target has {loss.nonfinite_labels:,} NaN or Inf{bad_sample_suffix(loss)}"
            return NonfiniteCause(None, message, {"sample": loss.bad_sample, "row": loss.bad_row})
    return None


def is_all_masked(step: StepView) -> bool:
    """Return whether any of the step's losses had all of its labels masked."""
    return any(loss.counted == 0 for loss in step.losses)


def batch_cause_suffix(step: StepView) -> str:
    """Return a message suffix if the batch explains a spike, by being very small or having a far larger input RMS."""
    for row in (call.first for call in step.calls if call.trains):
        if row.samples is not None and 4 * len(row.samples) <= (row.loader_batch_size or 0):
            return f"; the batch has only {len(row.samples)} of {row.loader_batch_size} samples: set drop_last"
    usual = {
        (row.name, row.field): _rms(row)
        for row in (step.previous.batches if step.previous else ())
        if row.phase == TRAINING
    }
    for row in (row for row in step.batches if row.phase == TRAINING and "float" in row.dtype):
        if _rms(row) > 5 * (before := usual.get((row.name, row.field), 0.0)) > 0:
            return f"; the input {row.field!r} has an RMS of {_rms(row):.3g}, after {before:.3g} in the step before"
    return ""


def _rms(row: BatchRow) -> float:
    return (row.norm or 0.0) / math.sqrt(row.numel or 1)


def sums_over_batch(loss: LossRow) -> bool:
    """Return whether the loss is a sum over the batch that the program has not divided down itself."""
    return loss.reduction == "sum" and (loss.weight is None or abs(loss.weight) * (loss.counted or 8) >= 8)


def large_update_suffix(step: StepView) -> str:
    """Return a message suffix on other causes of large updates: a summed loss, or an input that is not standardised."""
    suffix = ", and the loss is a sum over the batch, not a mean" * any(map(sums_over_batch, step.losses))
    for row in step.batches:
        if row.layer and "float" in row.dtype and (rms := _rms(row)) > 5:
            return f"{suffix}, and the input {row.field!r} is not standardised: its RMS is {rms:.3g}"
    return suffix
