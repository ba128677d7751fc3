"""Rules on the model's inputs: NaN, their scale, and the mode that validation runs in."""

import math
from collections import deque
from dataclasses import dataclass, replace

from trainprobe.core.schema.data import COMPILED, TRAINING, BatchRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import PassRule, nonfinite_cause
from trainprobe.rules.calls import ModelCall, Moments
from trainprobe.rules.rule import SYMPTOMS
from trainprobe.rules.view import StepView


@dataclass
class NonfiniteData(PassRule):
    """NaN or Inf in the data that has not spoilt an update. Where it has, `nonfinite` names the same cause."""

    id = "nonfinite_data"
    order = 60
    advice = "Mend or drop that sample where the data is prepared."
    needs = ("batches",)
    explains = frozenset({"loss_scale_collapse"})

    def check(self, step: StepView) -> Finding | None:
        """Report NaN or Inf in an input or target, unless it has spoilt this step's update."""
        is_harmed = not step.row.skipped and not math.isfinite(step.row.loss or 0.0)
        if is_harmed or (cause := nonfinite_cause(step)) is None:
            return None
        return replace(self.finding(step, cause.message, None, "batch", **cause.figures), name=cause.field)


@dataclass
class InputScale(PassRule):
    id = "input_scale"
    least_steps = 5
    order = 290
    advice = "Standardise it to a mean near 0 and a standard deviation near 1, and only once."
    needs = ("batches", "layers")
    explains = SYMPTOMS | {"dead_units", "activation_growth"}

    largest: float = 30.0
    smallest: float = 0.02
    steps: int = 5

    def check(self, step: StepView) -> Finding | None:
        """Report a main float input that is far from unit scale, or constant, in the run's first steps."""
        # A later change of scale is not due to preprocessing, and shows as a spike.
        self.is_done = not step.batch.unfinished and self.streak(True, "steps") >= 3 * self.steps
        for call in step.calls:
            rows = [row for row in call.fields if row.layer and "float" in row.dtype] if call.trains else ()
            # Only the largest input is judged: a time step or a condition may have any scale.
            row = max(rows, key=lambda row: row.numel or 0) if len(rows) > 1 else rows[0] if rows else None
            if row is not None and (finding := self._check_scale(step, row, len(call.fields) == 1)) is not None:
                return finding
        return None

    def _has_distinct_samples(self, step: StepView) -> bool:
        """Return whether the losses suggest that samples differ. A program may fit one output to a constant input."""
        return any(
            loss.label_min != loss.label_max
            or (loss.kind and loss.labels is None and step.batches[0].loader is not None)
            for loss in step.losses
        )

    def _check_scale(self, step: StepView, row: BatchRow, is_only_input: bool) -> Finding | None:
        """Update one input field's streaks, and report it if it stays too large, too small or constant."""
        if row.norm is None or row.min is None or row.max is None or (row.numel or 0) < 8:
            return None
        rms, extreme = row.norm / math.sqrt(row.numel or 1), max(row.max, -row.min)
        large = self.streak(rms > self.largest, f"large {row.field}")
        small = self.streak(0 < extreme < self.smallest and row.min != row.max, f"small {row.field}")
        constant = self.streak(
            is_only_input and row.min == row.max and self._has_distinct_samples(step), f"constant {row.field}"
        )
        is_first = self.streak(True, row.field) == 1  # a first batch may be all that there is before a NaN
        if constant >= self.steps:
            message = f"every element has been {row.min:g} for {constant} batches, so the model has nothing to go by"
            advice = "Check its preprocessing, as for a division within an integer type."
            return replace(self.input_finding(step, row, message, value=row.min), advice=advice)
        if max(large, small) < self.steps and not (large and is_first):
            return None
        size = "far above" if large else "far below"
        message = (
            f"this input runs from {row.min:.3g} to {row.max:.3g}, {size} unit scale, "
            f"and layer {row.layer!r} takes it as it is"
        )
        return self.input_finding(step, row, message, rms=rms, min=row.min, max=row.max)


@dataclass
class ValidationShift(PassRule):
    id = "validation_shift"
    order = 370
    advice = "Give validation the same normalisation as training."
    needs = ("batches",)

    factor: float = 1.9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._training_rows: dict[tuple[str, str], deque[BatchRow]] = {}
        self._validation_moments: dict[tuple[str, str], Moments] = {}

    def check(self, step: StepView) -> Finding | None:
        """Report a float input whose mean or standard deviation in validation is far from that in training."""
        for row in step.batches:
            if "float" not in row.dtype or step.run.has_several_optimizers:
                continue
            key = row.name, row.field
            if row.phase == TRAINING:
                if key not in self._training_rows:
                    self._training_rows[key] = deque(maxlen=50)
                self._training_rows[key].append(row)
                self._validation_moments.pop(key, None)
            elif not row.training_mode and (
                finding := self._compare_with_training(step, row, self._training_rows.get(key, deque()))
            ):
                return finding
        return None

    def _compare_with_training(self, step: StepView, row: BatchRow, trained: deque[BatchRow]) -> Finding | None:
        """Add a validation batch to its field's statistics, and report if they differ from the training batches'.

        Only a real validation set is compared: sampling, rollouts and plots have different inputs on purpose.
        """
        if len(trained) < 5 or list(row.shape[1:]) != list(trained[-1].shape[1:]) or len(row.shape) < 2:
            return None
        if row.loader is None and (
            trained[-1].loader is not None or row.shape[0] < 32 or (row.numel or 0) < 4 * row.shape[0]
        ):
            return None
        validation = self._validation_moments.setdefault((row.name, row.field), Moments())
        was_enough = validation.count >= 512
        validation.add(row)
        if was_enough or validation.count < 512 or not validation.differs_from(usual := Moments(trained), self.factor):
            return None
        if not all(validation.differs_from(Moments([training_row]), (1 + self.factor) / 2) for training_row in trained):
            return None
        message = f"in validation this input has {validation}, and in training {usual}"
        return self.input_finding(
            step, row, message, mean=validation.mean, deviation=validation.deviation, usual_deviation=usual.deviation
        )


@dataclass
class ValidationInTrainingMode(PassRule):
    """Validation without `model.eval()`.

    Teachers, rollouts and pseudo-labelling also run without gradients, but at every step and always on new data.
    """

    id = "validation_in_training_mode"
    least_steps = 5
    order = 390
    advice = "Call model.eval() before validation and model.train() after it; on MindSpore, set_train."
    needs = ("batches",)

    steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._trained_on: deque[int] = deque(maxlen=1024)
        self._loaders: deque[int | None] = deque(maxlen=16)
        self._times_seen: dict[int, int] = {}  # by batch checksum, how often it was seen outside training
        self._training_calls_since = 0  # since the last call in training mode without gradients
        self._is_supervised = False
        self._suspect: str | None = None  # the module to report, once training goes on without another such call

    def check(self, step: StepView) -> Finding | None:
        """Report a model with dropout or batch norm that is given validation data while in training mode."""
        calls = step.calls
        for index, call in enumerate(calls):
            row = call.first
            if call.trains:
                self._training_calls_since += 1
                self._trained_on.append(call.checksum)
                self._loaders.append(row.loader)
            elif row.training_mode and row.mode_matters:
                training_calls, self._training_calls_since = self._training_calls_since, 0
                # Monte Carlo dropout gives the model one batch many times.
                is_mc_dropout = any(other.checksum == call.checksum for other in calls[index + 1 : index + 2])
                if training_calls:
                    is_suspect = (
                        not is_mc_dropout
                        and not step.run.has_several_optimizers
                        and self._looks_like_validation(call, training_calls)
                    )
                    self._suspect = row.name if is_suspect else None
            if self._suspect is not None and (
                self._training_calls_since >= 3 or self._times_seen.get(call.checksum, 0) >= 3
            ):
                return self._finding_for_suspect(step)
        if self._suspect is not None and step.batch.is_last:
            return self._finding_for_suspect(step)
        for loss in step.losses[-1:]:
            self._is_supervised = loss.kind not in (None, COMPILED) and bool(loss.last_ops)
        return None

    def _finding_for_suspect(self, step: StepView) -> Finding:
        """Build the finding that the suspected module was validated in training mode."""
        message = "validation runs in training mode, where dropout is on and batch norm learns from each batch"
        return replace(self.finding(step, message, None, "batch"), name=self._suspect)

    def _looks_like_validation(self, call: ModelCall, training_calls: int) -> bool:
        """Count a call without gradients, and return whether it looks like validation.

        Its data is not trained on, and it follows enough `training_calls` or its batch keeps recurring.
        """
        row = call.first
        if call.checksum in self._trained_on or (row.loader is not None and row.loader in self._loaders):
            return False
        if len(self._times_seen) < 64 or call.checksum in self._times_seen:
            self._times_seen[call.checksum] = self._times_seen.get(call.checksum, 0) + 1
        if row.loader is not None:
            return training_calls >= self.steps or self._times_seen.get(call.checksum, 0) >= 3
        is_batch = self._is_supervised and call.varies and row.shape[0] > 1
        return is_batch and (training_calls >= self.steps or self._times_seen.get(call.checksum, 0) >= 3)
