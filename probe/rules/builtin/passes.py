"""What the rules on batches and losses share."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from trainprobe.core.schema.data import TRAINING, BatchRow, LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView


class PassRule(Rule):
    """It takes the rows one by one, so that it finds the same however they are split among its calls."""

    sees_skipped = sees_unfinished = True

    def about(self, step: StepView, row: BatchRow, message: str, **figures: Any) -> Finding:
        return replace(self.finding(step, message, None, "batch", **figures), name=row.field, vpp_stage=row.vpp_stage)


class TableRule(PassRule):
    """Such a rule looks at the rows of one table, which most runs do not have."""

    table: ClassVar[str]

    def look(self, step: StepView, row: Any) -> Finding | None:
        raise NotImplementedError

    def skim(self, block: StepBlock) -> bool:
        return not any(self.table in batch.details for batch in block.batches)

    def check(self, step: StepView) -> Finding | None:
        found = None
        for row in step.batch.details.get(self.table, ()):
            found = found or self.look(step, row)
        return found


class LossRule(PassRule):
    def look(self, step: StepView, loss: LossRow) -> Finding | None:
        raise NotImplementedError

    def check(self, step: StepView) -> Finding | None:
        for loss in step.losses:
            if (found := self.look(step, loss)) is not None:
                return found
        return None

    def of_loss(self, step: StepView, message: str, **figures: Any) -> Finding:
        return self.finding(step, message, None, "loss", **figures)


class Cause(NamedTuple):
    field: str | None
    message: str
    figures: dict[str, Any]


def which_sample(row: BatchRow | LossRow) -> str:
    if row.bad_sample is not None:
        return f", first in sample {row.bad_sample} of the loader's data set"
    return "" if row.bad_row is None else f", first in row {row.bad_row} of the batch"


def nonfinite_cause(step: StepView, has_harmed: bool = False) -> Cause | None:
    """NaN or Inf in the data. A model may mask them out, so they count only where they are seen to get through."""
    spoilt = [loss for loss in step.losses if loss.value is not None and not math.isfinite(loss.value)]
    for row in step.batches:
        if (row.nans or row.infs) and (row.layer or (row.nans and (spoilt or has_harmed) and row.phase == TRAINING)):
            what = " and ".join(f"{count:,} {kind}" for count, kind in ((row.nans, "NaN"), (row.infs, "Inf")) if count)
            message = f"the input {row.field!r} has {what}{which_sample(row)}" + ", in validation" * (
                row.phase != TRAINING
            )
            if not has_harmed or row.phase == TRAINING:
                return Cause(row.field, message, {"sample": row.bad_sample, "row": row.bad_row})
    for loss in step.losses if has_harmed else spoilt:
        if loss.nonfinite_labels:
            message = f"the target has {loss.nonfinite_labels:,} NaN or Inf{which_sample(loss)}"
            return Cause(None, message, {"sample": loss.bad_sample, "row": loss.bad_row})
    return None


def is_all_masked(step: StepView) -> bool:
    return any(loss.counted == 0 for loss in step.losses)


def words_on_the_batch(step: StepView) -> str:
    """The end of a sentence on a jump, if the batch explains it."""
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
    """The program may have divided a sum itself."""
    return loss.reduction == "sum" and (loss.weight is None or abs(loss.weight) * (loss.counted or 8) >= 8)


def words_on_large_steps(step: StepView) -> str:
    """The end of a sentence on too high a rate: what else makes the steps long."""
    words = ", and the loss is a sum over the batch, not a mean" * any(map(sums_over_batch, step.losses))
    for row in step.batches:
        if row.layer and "float" in row.dtype and (rms := _rms(row)) > 5:
            return f"{words}, and the input {row.field!r} is not standardised: its RMS is {rms:.3g}"
    return words
