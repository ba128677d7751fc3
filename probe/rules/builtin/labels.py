"""Rules on labels that are masked, constant, sorted, out of range, wrongly shifted, or leaked into the input."""

from collections import Counter
from dataclasses import dataclass, replace

from trainprobe.core.data.tokens import DECODER_TOKENS
from trainprobe.core.schema.data import BINARY, OVERLAP, REGRESSION, LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.language import FROM_LOSS
from trainprobe.rules.builtin.passes import LossRule, PassRule, bad_sample_suffix
from trainprobe.rules.rule import SYMPTOMS
from trainprobe.rules.view import StepView

_ACTIVATION_RANGES = {"sigmoid": (0.0, 1.0), "softmax": (0.0, 1.0), "tanh": (-1.0, 1.0)}


def _has_dataset_labels(loss: LossRow) -> bool:
    """Return whether the labels are a data set's classes, scored by a linear layer, unlike a contrastive loss's."""
    return (loss.last_ops or "").startswith("linear") and loss.top_label is not None


@dataclass
class LabelsMasked(LossRule):
    id = "labels_masked"
    order = 30
    severity = "error"
    advice = "Check what masks the labels: a length limit that cuts the answer off, or a template that never matches."
    needs = ("losses", "labels")
    explains = SYMPTOMS | {"loss_scale_collapse", "grads_discarded", "answers_masked", "constant_loss"}

    batches: int = 10

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report that all labels are masked, in a batch whose loss is then NaN or in `batches` batches in a row."""
        count = self.streak(loss.counted == 0)
        if not count or (count < self.batches and loss.value == loss.value):  # one such batch among many does no harm
            return None
        where = "this batch" if count == 1 else f"{count} batches in a row"
        symptom = f"all {loss.labels:,} labels of {where} are the ignored index"
        symptom = symptom if loss.labels else f"the mask leaves no label of {where}"
        message = f"{symptom}, so the loss is {loss.value} and nothing is learnt"
        return self.loss_finding(step, message, labels=loss.labels)


@dataclass
class LabelsOutOfRange(LossRule):
    id = "labels_out_of_range"
    order = 40
    severity = "error"
    advice = "Scale or renumber the labels where they are loaded, or take a loss and a last activation that fit them."
    needs = ("losses", "labels")
    explains = SYMPTOMS

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report labels that are no valid class, or lie outside the range of the loss or of the last activation."""
        low, high = loss.label_min, loss.label_max
        if loss.distinct is not None and loss.bad_row is not None:
            message = f"a label is not one of the {loss.classes} classes{bad_sample_suffix(loss)}"
            return self.loss_finding(step, message, label_min=low, label_max=high, sample=loss.bad_sample)
        if low is None or high is None or loss.classes:
            return None
        last_op = (loss.last_ops or "").rpartition(" ")[2]
        if loss.kind in BINARY and (low < -0.35 or high > 1.35):  # some train a GAN with noisy labels
            reason = "binary cross-entropy takes only 0 to 1"
        elif loss.kind == OVERLAP and high > 1.35:
            reason = "a Dice or IoU loss takes only 0 to 1"
        elif loss.kind in REGRESSION and last_op in _ACTIVATION_RANGES:
            least, most = _ACTIVATION_RANGES[last_op]
            if self.streak(low < least - 0.5 or high > most + 0.5) < 5:
                return None
            reason = f"the model ends in a {last_op}, which gives only {least:g} to {most:g}"
        elif loss.kind in REGRESSION and last_op == "relu" and self.streak(-low > 0.3 * abs(high)) >= 5:
            reason = "the model ends in a ReLU, which gives nothing below 0"
        else:
            return None
        return self.loss_finding(
            step, f"the targets run from {low:.3g} to {high:.3g}, but {reason}", label_min=low, label_max=high
        )


@dataclass
class SortedByClass(LossRule):
    id = "sorted_by_class"
    least_steps = 5
    order = 480
    advice = "Shuffle the training set as a whole: shuffle=True, or a buffer larger than a class."
    needs = ("losses", "labels")
    explains = SYMPTOMS | {"labels_all_alike"}

    batches: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        # For each run of single-class batches: the class, its counts of labels and batches, and whether just one mixed
        # batch came before it.
        self._single_class_runs: list[list[int]] = []
        self._rising_batches: list[LossRow] | None = []  # all batches so far, while each begins where the last ended
        self._mixed_batches = 0

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report training data that arrives sorted by class, unless the sampler shuffles."""
        if self.is_done or not _has_dataset_labels(loss) or loss.label_min is None:
            return None
        if any(row.shuffled for row in step.batches):
            self.is_done = True
            return None
        evidence = self._describe_class_runs(loss) or self._describe_rising_labels(loss)
        return (
            self.loss_finding(step, f"the data comes sorted by class: {evidence}")
            if evidence and not self.is_done
            else None
        )

    def _describe_class_runs(self, loss: LossRow) -> str | None:
        """Track runs of single-class batches, and describe the last two if they show that the data is sorted.

        A class that comes back ends the rule: bags that share a label, and a GAN's real and fake batches, soon repeat
        one.
        """
        runs = self._single_class_runs
        if loss.distinct != 1:
            self._mixed_batches += 1
            self.is_done = self._mixed_batches > 2 and self._rising_batches is None
            return None
        mixed, self._mixed_batches = self._mixed_batches, 0
        if not runs or runs[-1][0] != loss.top_label:
            self.is_done = any(run[0] == loss.top_label for run in runs)
            runs.append([loss.top_label or 0, 0, 0, mixed == 1])
        runs[-1][1:3] = runs[-1][1] + (loss.counted or 0), runs[-1][2] + 1
        if len(runs) < 2 or min(runs[-2][1], runs[-1][1]) < 16:
            return None
        changes_within_a_batch = runs[-1][3] and len(loss.prediction_shape or ()) <= 2
        if not changes_within_a_batch and min(runs[-2][2], runs[-1][2]) < self.batches - 1:
            return None
        return ", then ".join(f"{run[1]:,} of class {run[0]}" for run in runs[-2:])

    def _describe_rising_labels(self, loss: LossRow) -> str | None:
        """Track whether labels only rise from batch to batch, and describe the rise once enough batches show it."""
        rising = self._rising_batches
        if rising is None or (rising and (loss.label_min or 0) < (rising[-1].label_max or 0)) or len(rising) > 200:
            self._rising_batches = None
            return None
        rising.append(loss)
        first, last = rising[0].label_min or 0, loss.label_max or 0
        is_enough = len(rising) >= self.batches or (len(rising) >= 3 and any(row.distinct != 1 for row in rising))
        if not is_enough or len({row.label_max for row in rising}) < 3 or (loss.counted or 0) < 8:
            return None
        return f"the labels rise from {first:g} to {last:g} over the first {len(rising)} batches"


@dataclass
class LabelsAllAlike(LossRule):
    id = "labels_all_alike"
    least_steps = 30
    order = 490
    advice = "Check where the labels are made: a cast after a division, or a lookup that never matches. Or shuffle."
    needs = ("losses", "labels")
    explains = SYMPTOMS
    provisional = True

    batches: int = 30
    most_batches: int = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        self._label: float | None = None
        self._labels = self._batches = 0
        self._first_value = 0.0
        self._has_varied = False

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report that every label so far has been the same class or number."""
        if loss.label_min is None:
            return None
        self._has_varied |= loss.label_min != loss.label_max or self._label not in (None, loss.label_min)
        self._label, self._first_value = loss.label_min, self._first_value or loss.value or 0.0
        self._labels, self._batches = self._labels + (loss.counted or 0), self._batches + 1
        self.is_done = self._has_varied
        if self._has_varied or self._batches < self.batches or step.run.has_several_optimizers:
            return None
        # Sorted data and rare classes show within an epoch. A generator's labels are all 1, but its loss stays up.
        row = next((call.first for call in step.calls if call.trains), None)
        is_early = row is not None and row.epoch == 0 and self._batches < min(row.loader_length or 0, self.most_batches)
        is_regression = (
            loss.kind in REGRESSION and loss.weight is not None and row is not None and row.loader is not None
        )
        if row is None or is_early or not (_has_dataset_labels(loss) or (is_regression and loss.last_ops)):
            return None
        if not loss.classes and loss.label_min and not (loss.value or 0) < 0.05 * self._first_value:
            return None
        label = f"{'class ' * (not is_regression)}{self._label:g}"
        message = f"all {self._labels:,} labels so far, in {self._batches} batches, are {label}"
        return self.loss_finding(step, message, label=self._label, labels=self._labels)

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once a different label has appeared."""
        return "another class has come" if self._has_varied else None


@dataclass
class ClassImbalance(LossRule):
    id = "class_imbalance"
    least_steps = 100
    order = 510
    severity = "info"
    advice = "If the model predicts only that class, weight the classes or sample the rare ones more often."
    needs = ("losses", "labels")

    share: float = 0.99
    batches: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts, self._labels, self._batches = Counter[int](), 0, 0

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Count the commonest class of the first `batches` batches, and report one with over `share` of the labels."""
        if self.is_done or not _has_dataset_labels(loss):
            return None
        self._counts[loss.top_label or 0] += round((loss.top_share or 0) * (loss.counted or 0))
        self._labels, self._batches = self._labels + (loss.counted or 0), self._batches + 1
        self.is_done = self._batches >= self.batches
        ((label, count),) = self._counts.most_common(1) if self.is_done else [(0, 0)]
        if not self.share * self._labels < count < self._labels:
            return None
        return self.loss_finding(step, f"{count / self._labels:.1%} of the labels are class {label}", label=label)


@dataclass
class LabelShift(PassRule):
    id = "label_shift"
    least_steps = 2
    order = 170
    severity = "error"
    advice = "Shift the labels by one exactly once. A transformers model does that itself: give it labels=input_ids."
    needs = ("batches", "compared")
    explains = SYMPTOMS | {"end_token_not_learnt", "padding_in_loss", "answers_masked"}

    def check(self, step: StepView) -> Finding | None:
        """Report next-token labels that are not shifted against the input, or are shifted twice."""
        shifts = [(loss.input_field, loss.shift) for loss in step.losses if loss.input_field is not None]
        rows = step.batch.details.get("tokens", ())
        rows_with_targets = [
            row for row in rows if row.counted and (row.source != FROM_LOSS or row.field == DECODER_TOKENS)
        ]
        shifts = [(row.field, row.shift) for row in rows_with_targets] or shifts
        for field, shift in shifts:
            if self.streak(shift in (0, 2)) >= 2:
                message = (
                    "the labels are shifted twice: each position is taught the token after the next"
                    if shift
                    else "the labels are not shifted: each position is taught to repeat the token that it is given"
                )
                return replace(self.finding(step, message, None, "loss", shift=shift), name=field)
        return None


@dataclass
class LabelLeak(LossRule):
    id = "label_leak"
    least_steps = 3
    order = 200
    advice = "Take that column out of the features."
    needs = ("losses", "compared")

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report an input column that has matched the target in three passes in a row."""
        if loss.input_field is None:
            return None
        if loss.leak_column is None:
            self._streak_counts.clear()
        elif self.streak(True, str(loss.leak_column)) >= 3:
            message = f"column {loss.leak_column} of this input is the target, so the label leaks into the input"
            return replace(self.loss_finding(step, message, column=loss.leak_column), name=loss.input_field)
        return None
