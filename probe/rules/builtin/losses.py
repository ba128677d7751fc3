"""A loss that is given the wrong thing."""

import math
from dataclasses import dataclass

from trainprobe.core.schema import data
from trainprobe.core.schema.data import LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import LossRule
from trainprobe.rules.rule import SYMPTOMS, Rule
from trainprobe.rules.view import StepView

_NEVER_NEGATIVE = frozenset({data.CROSS_ENTROPY, data.NLL, data.KL_DIV, *data.BINARY})


class _OfForm(LossRule):
    """What it looks at seldom changes from one pass to the next."""

    severity = "error"
    needs = ("losses", "kind")
    explains = SYMPTOMS
    _form: object = None

    def check(self, step: StepView) -> Finding | None:
        for loss in step.losses:
            if (form := (loss.kind, loss.last_ops, loss.softmax_over_classes, loss.broadcast_shape)) != self._form:
                self._form = form
                if (found := self.look(step, loss)) is not None:
                    return found
        return None


@dataclass
class ActivationTwice(_OfForm):
    id = "activation_twice"
    order = 100
    advice = "Give the loss the raw logits. Apply the softmax or sigmoid only where you want probabilities."

    def look(self, step: StepView, loss: LossRow) -> Finding | None:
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
        what = f"{first} is applied twice" if first == second else f"a {second} is applied on top of a {first}"
        name = loss.kind or "the loss"
        return self.of_loss(step, f"{what}: {name} takes logits, and is given values that are already between 0 and 1")


@dataclass
class NotLogProbabilities(_OfForm):
    id = "not_log_probabilities"
    order = 110
    advice = "End the model in log_softmax, or give raw logits to cross_entropy."

    def look(self, step: StepView, loss: LossRow) -> Finding | None:
        last = (loss.last_ops or "").rpartition(" ")[2]
        if loss.kind not in (data.NLL, data.KL_DIV) or last in ("", "log", "log_softmax"):
            return None
        if loss.reduction is None or (loss.weight or 1) < 0:  # the program only uses it to pick the labels' scores
            return None
        given = (
            f"the probabilities of a {last}" if last in ("softmax", "sigmoid") else "raw logits, with no log_softmax"
        )
        name = "nll_loss" if loss.kind == data.NLL else "kl_div"
        return self.of_loss(step, f"{name} takes log-probabilities, and is given {given}", value=loss.value)


@dataclass
class SoftmaxAxis(_OfForm):
    id = "softmax_axis"
    order = 90
    advice = "Take the softmax over the axis of the classes. One output needs a sigmoid and binary cross-entropy."

    def look(self, step: StepView, loss: LossRow) -> Finding | None:
        if loss.softmax_size == 1 and (loss.softmax_over_classes is False or loss.classes == 1):
            message = "the softmax is over an axis of length 1, so the prediction is always 1 and has no gradient"
        elif loss.softmax_over_classes is False:
            message = (
                f"the softmax is over an axis of length {loss.softmax_size}, and not over the {loss.classes} classes"
            )
        else:
            return None
        return self.of_loss(step, message, softmax_size=loss.softmax_size, classes=loss.classes)


@dataclass
class LossBroadcast(_OfForm):
    id = "loss_broadcast"
    order = 120
    advice = "Give the prediction and the target the same shape, as with squeeze(-1)."

    def look(self, step: StepView, loss: LossRow) -> Finding | None:
        given, wide = tuple(loss.prediction_shape or ()), tuple(loss.broadcast_shape or ())
        if len(wide) < 2 or wide[0] != wide[1] or wide[0] < 2 or math.prod(wide) != wide[0] * math.prod(given):
            return None
        if loss.weight is None and len(wide) > 2 and (loss.labels is None or loss.reduction is None):  # used further
            return None
        message = (
            f"a prediction of shape {given} is broadcast against the target to {wide}, "
            "so each sample is compared with every other's target"
        )
        return self.of_loss(step, message, batch_size=wide[0])


@dataclass
class NegativeLoss(LossRule):
    id = "negative_loss"
    order = 230
    severity = "error"
    advice = "Check that the loss gets log-probabilities or logits as it expects, and targets between 0 and 1."
    needs = ("losses", "kind")
    explains = SYMPTOMS

    def look(self, step: StepView, loss: LossRow) -> Finding | None:
        if loss.per_label is None or not loss.per_label < -0.01 or loss.kind not in _NEVER_NEGATIVE:
            return None
        if (loss.weight or 0) <= 0 or (loss.kind in data.BINARY and (loss.label_max or 0) > 1):
            return None
        return self.of_loss(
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
        self._uneven = 0

    def check(self, step: StepView) -> Finding | None:
        if len(step.losses) < 2 or len({(loss.kind, loss.weight, loss.reduction) for loss in step.losses}) > 1:
            return None
        counts = sorted(loss.counted or 0 for loss in step.losses)
        if (
            step.losses[0].reduction != "mean"
            or not step.losses[0].classes
            or not 0 < self.factor * counts[0] <= counts[-1]
        ):
            return None
        self._uneven += 1
        self.is_done = self._uneven >= self.steps
        message = (
            f"the step averages the means of passes with {counts[0]:,} to {counts[-1]:,} labels, "
            "so those of short ones weigh more"
        )
        return self.finding(step, message, None, "loss") if self.is_done else None
