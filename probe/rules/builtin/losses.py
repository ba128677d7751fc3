"""Rules on a loss function that is given the wrong inputs, or is averaged wrongly."""

import math
from dataclasses import dataclass

from trainprobe.core.schema import data
from trainprobe.core.schema.data import LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import LossRule
from trainprobe.rules.rule import SYMPTOMS, Rule
from trainprobe.rules.view import StepView

_NEVER_NEGATIVE = frozenset({data.CROSS_ENTROPY, data.NLL, data.KL_DIV, *data.BINARY})


class _LossStructureRule(LossRule):
    """A base for rules on how the loss is built, which seldom changes from one pass to the next."""

    severity = "error"
    needs = ("losses", "kind")
    explains = SYMPTOMS
    _structure: object = None

    def check(self, step: StepView) -> Finding | None:
        """Check each loss whose kind, last operations, softmax axis or broadcast shape differ from the last one's."""
        for loss in step.losses:
            if (
                structure := (loss.kind, loss.last_ops, loss.softmax_over_classes, loss.broadcast_shape)
            ) != self._structure:
                self._structure = structure
                if (finding := self.check_loss(step, loss)) is not None:
                    return finding
        return None


@dataclass
class ActivationTwice(_LossStructureRule):
    id = "activation_twice"
    order = 100
    explains = SYMPTOMS | {"softmax_misapplied"}
    advice = "Give the loss the raw logits. Apply the softmax or sigmoid only where you want probabilities."

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report a softmax or sigmoid whose output goes into another, such as the one inside the loss."""
        ops = [*(loss.last_ops or "").split(), *["sigmoid"] * (loss.kind == data.BCE_WITH_LOGITS)]
        ops = (
            [op for op, later in zip(ops, [*ops[1:], None], strict=True) if not op == later == "log_softmax"]
            if ops
            else ops
        )
        if (
            len(ops) < 2
            or ops[-2] not in ("softmax", "sigmoid")
            or ops[-1] not in ("softmax", "log_softmax", "sigmoid")
        ):
            return None
        first, second = ops[-2], ops[-1].removeprefix("log_")
        symptom = f"{first} is applied twice" if first == second else f"a {second} is applied on top of a {first}"
        name = loss.kind or "the loss"
        return self.loss_finding(
            step, f"{symptom}: {name} takes logits, and is given values that are already between 0 and 1"
        )


@dataclass
class NotLogProbabilities(_LossStructureRule):
    id = "not_log_probabilities"
    order = 110
    advice = "End the model in log_softmax, or give raw logits to cross_entropy."

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report an NLL or KL-divergence loss that is given logits or probabilities in place of log-probabilities."""
        last_op = (loss.last_ops or "").rpartition(" ")[2]
        if loss.kind not in (data.NLL, data.KL_DIV) or last_op in ("", "log", "log_softmax"):
            return None
        if loss.reduction is None or (loss.weight or 1) < 0:  # the program only uses it to pick the labels' scores
            return None
        given = (
            f"the probabilities of a {last_op}"
            if last_op in ("softmax", "sigmoid")
            else "raw logits, with no log_softmax"
        )
        name = "nll_loss" if loss.kind == data.NLL else "kl_div"
        return self.loss_finding(step, f"{name} takes log-probabilities, and is given {given}", value=loss.value)


@dataclass
class SoftmaxAxis(_LossStructureRule):
    id = "softmax_axis"
    order = 90
    advice = "Take the softmax over the axis of the classes. One output needs a sigmoid and binary cross-entropy."

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report a softmax over an axis of length 1, or over an axis other than the classes'."""
        if loss.softmax_size == 1 and (loss.softmax_over_classes is False or loss.classes == 1):
            message = "the softmax is over an axis of length 1, so the prediction is always 1 and has no gradient"
        elif loss.softmax_over_classes is False:
            message = (
                f"the softmax is over an axis of length {loss.softmax_size}, and not over the {loss.classes} classes"
            )
        else:
            return None
        return self.loss_finding(step, message, softmax_size=loss.softmax_size, classes=loss.classes)


@dataclass
class LossBroadcast(_LossStructureRule):
    id = "loss_broadcast"
    order = 120
    advice = "Give the prediction and the target the same shape, as with squeeze(-1)."

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report a prediction that is broadcast against the target, so that each sample meets every sample's target."""
        shape, broadcast = tuple(loss.prediction_shape or ()), tuple(loss.broadcast_shape or ())
        if (
            len(broadcast) < 2
            or broadcast[0] != broadcast[1]
            or broadcast[0] < 2
            or math.prod(broadcast) != broadcast[0] * math.prod(shape)
        ):
            return None
        # The pairwise result is used further, so it may be meant.
        if loss.weight is None and len(broadcast) > 2 and (loss.labels is None or loss.reduction is None):
            return None
        message = (
            f"a prediction of shape {shape} is broadcast against the target to {broadcast}, "
            "so each sample is compared with every other's target"
        )
        return self.loss_finding(step, message, batch_size=broadcast[0])


@dataclass
class NegativeLoss(LossRule):
    id = "negative_loss"
    order = 230
    severity = "error"
    advice = "Check that the loss gets log-probabilities or logits as it expects, and targets between 0 and 1."
    needs = ("losses", "kind")
    explains = SYMPTOMS

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report a negative value of a loss that cannot be negative, such as cross-entropy."""
        if loss.per_label is None or not loss.per_label < -0.01 or loss.kind not in _NEVER_NEGATIVE:
            return None
        if (loss.weight or 0) <= 0 or (loss.kind in data.BINARY and (loss.label_max or 0) > 1):
            return None
        return self.loss_finding(
            step,
            f"the loss is {loss.value:.3g}, but {loss.kind} cannot be negative"
            + ": it is not given log-probabilities" * (loss.kind in (data.NLL, data.KL_DIV)),
            value=loss.value,
        )


@dataclass
class UnevenAccumulation(Rule):
    id = "uneven_accumulation"
    least_steps = 10
    order = 980
    severity = "info"
    advice = "Sum each pass's loss, and divide by the labels of the whole step."
    needs = ("losses", "labels")

    factor: float = 2.0
    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._uneven_steps = 0

    def check(self, step: StepView) -> Finding | None:
        """Report gradient accumulation that averages the mean losses of micro-batches with unequal label counts."""
        if len(step.losses) < 2 or len({(loss.kind, loss.weight, loss.reduction) for loss in step.losses}) > 1:
            return None
        counts = sorted(loss.counted or 0 for loss in step.losses)
        if (
            step.losses[0].reduction != "mean"
            or not step.losses[0].classes
            or not 0 < self.factor * counts[0] <= counts[-1]
        ):
            return None
        self._uneven_steps += 1
        self.is_done = self._uneven_steps >= self.steps
        message = (
            f"the step averages the means of passes with {counts[0]:,} to {counts[-1]:,} labels, "
            "so those of short ones weigh more"
        )
        return self.finding(step, message, None, "loss") if self.is_done else None
