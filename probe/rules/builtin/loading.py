"""Rules on what the DataLoader yields: repeated batches, one order for all epochs, and batches that lost samples."""

from collections import deque
from dataclasses import dataclass, replace

from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import PassRule
from trainprobe.rules.calls import ModelCall
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView

_ONE_ITERATOR_ADVICE = "Make one iterator for all epochs."


@dataclass
class DuplicateBatches(PassRule):
    id = "duplicate_batches"
    least_steps = 4
    order = 420
    advice = "Split a stream by get_worker_info(), and seed each worker's own generator in worker_init_fn."
    needs = ("batches", "loader")

    batches: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._recent: deque[tuple[object, int | None, int]] = deque(maxlen=64)  # epoch, position, checksum
        self._repeats: deque[bool] = deque(maxlen=3 * self.batches)
        self._checksums: deque[int] = deque(maxlen=64)

    def check(self, step: StepView) -> Finding | None:
        """Report training batches that repeat recent ones, as when DataLoader workers all yield the same data."""
        for call in step.calls:
            row = call.first
            if not call.trains or row.loader is None:
                continue
            epoch = row.loader, row.epoch
            if self._recent and self._recent[-1][:2] == (epoch, row.position):  # a second pass on the same draw
                continue
            duplicates = (
                [entry for entry in self._recent if entry[2] == call.checksum]
                if call.checksum in self._checksums
                else ()
            )
            self._recent.append((epoch, row.position, call.checksum))
            self._checksums.append(call.checksum)
            if not duplicates:
                self._repeats.append(False)
                self.streak(False)
            elif call.varies and (
                finding := self._check_duplicate(step, call, duplicates[-1][0] == epoch, duplicates[-1][1] or 0)
            ):
                return finding
        return None

    def _check_duplicate(
        self, step: StepView, call: ModelCall, in_one_epoch: bool, earlier_position: int
    ) -> Finding | None:
        """Judge a batch that equals the one at position `earlier_position`, and report if such repeats are frequent.

        The cause is duplicated workers, an input that ignores the drawn samples, or a loader restarted at every step.
        """
        row = call.first
        distance, workers = (row.position or 0) - earlier_position, row.workers or 0
        restarts = self.streak(not in_one_epoch and not row.position and not distance and (row.loader_length or 0) > 1)
        if restarts == 5 * self.batches:  # only `info`, since it may be a deliberate test on one batch
            message = (
                "the loader is started anew for each step, "
                f"so only the first of its {row.loader_length} batches is used"
            )
            advice = "Unless that is meant, make the iterator once, outside the loop."
            return replace(self.input_finding(step, row, message), severity="info", advice=advice)
        # A stream may cycle through a small set, and a data set may repeat one sample on purpose.
        by_workers = workers > 1 and 0 < distance < workers
        is_stale = row.samples is not None and distance == 1
        self._repeats.append(in_one_epoch and (by_workers or is_stale))
        if sum(self._repeats) < self.batches:
            return None
        share = f"{sum(self._repeats)} of the last {len(self._repeats)} batches"
        if by_workers:
            message = f"the loader's {workers} workers hand out the same batches: {share} repeat another worker's"
            return self.input_finding(step, row, message, workers=workers)
        message = f"the loader draws other samples, but the model gets the same input: {share} repeat the one before"
        advice = "Check that the data set uses its index, and that the loop passes on the new batch."
        return replace(self.input_finding(step, row, message), advice=advice)


@dataclass
class RepeatedBatches(Rule):
    """Repeated batches where no loader is seen. This is only `info`: RL and meta-learning reuse a batch on purpose."""

    id = "repeated_batches"
    least_steps = 4
    order = 410
    severity = "info"
    advice = "Unless that is meant, check that workers or threads do not each go through the same data."
    needs = ("batches",)

    batches: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._checksum, self._run_lengths = 0, [0]  # how many steps in a row each batch was used for

    def check(self, step: StepView) -> Finding | None:
        """Report that each of the first batches was used for the same number of consecutive steps."""
        call = next((call for call in step.calls if call.trains), None)
        if call is None:
            return None
        if call.checksum != self._checksum and self._run_lengths[-1]:
            self._run_lengths.append(0)
        self._checksum, self._run_lengths[-1] = call.checksum, self._run_lengths[-1] + 1
        *lengths, _ = self._run_lengths
        self.is_done = len(lengths) >= self.batches or call.first.loader is not None
        if len(lengths) < self.batches or min(lengths) < 2 or len(set(lengths)) > 1 or not call.varies:
            return None
        return self.finding(
            step, f"each batch is given to the model in {step.steps(lengths[0])} in a row", None, "batch"
        )


@dataclass
class OneBatchOnly(PassRule):
    """Training on one batch only. Full-batch training looks the same, but then the validation set is the smaller."""

    id = "one_batch_only"
    least_steps = 20
    order = 440
    severity = "info"
    advice = "Unless that is meant, check that the loop or generator moves on through the data."
    needs = ("batches",)

    steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batch: ModelCall | None = None
        self._training_calls = self._validation_samples = 0

    def check(self, step: StepView) -> Finding | None:
        """Report that all training passes had the same batch, while validation has over twice as many samples."""
        for call in step.calls:
            size = call.first.shape[0] if call.first.shape else 0
            if call.trains:
                self._batch, self._training_calls, self._validation_samples = (
                    self._batch or call,
                    self._training_calls + 1,
                    0,
                )
                if self._batch.checksum != call.checksum:
                    self.is_done = True
            elif (
                self._batch is not None
                and self._batch.varies
                and self._training_calls >= self.steps
                and not self.is_done
            ):
                self._validation_samples += size
                if self._validation_samples > 2 * (batch_size := self._batch.first.shape[0]):
                    self.is_done, message = (
                        True,
                        f"all {self._training_calls} training passes had the same batch of {batch_size} samples",
                    )
                    return self.input_finding(step, self._batch.first, message)
        return None


@dataclass
class SameOrderEachEpoch(PassRule):
    id = "same_order_each_epoch"
    least_steps = 2
    order = 450
    advice = "Call sampler.set_epoch(epoch) before each epoch, and do not set the seed inside the loop."
    needs = ("batches", "loader")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_batches: list[object] | None = None  # the first batches of this epoch, until there are enough
        self._samples = 0
        self._last_epochs_batches: list[object] = []

    def check(self, step: StepView) -> Finding | None:
        """Report a shuffling sampler that begins two consecutive epochs with the same samples."""
        for call in step.calls:
            row = call.first
            if not call.trains or not row.shuffled:
                continue
            if row.position == 0:
                self._first_batches, self._samples = [], 0
            if self._first_batches is None or row.position != len(self._first_batches):
                continue
            self._first_batches.append(call.identity)
            self._samples += 8 * call.varies if row.samples is None else len(row.samples)
            if row.position and self._samples >= 8:
                is_same, self._last_epochs_batches, self._first_batches = (
                    self._first_batches == self._last_epochs_batches,
                    self._first_batches,
                    None,
                )
                if is_same:
                    message = "the sampler shuffles, but this epoch has the same order of samples as the one before"
                    finding = self.input_finding(step, row, message, epoch=row.epoch)
                    # With a global seed, each new MindSpore iterator repeats the order, which its tutorials accept.
                    return (
                        finding
                        if row.samples is not None
                        else replace(finding, severity="info", advice=_ONE_ITERATOR_ADVICE)
                    )
        return None


@dataclass
class SmallBatch(PassRule):
    id = "small_batch"
    least_steps = 5
    order = 460
    advice = "Check that the collate function keeps every sample."
    needs = ("batches", "loader")

    batches: int = 5

    def check(self, step: StepView) -> Finding | None:
        """Report a model that gets at most half of the samples that the loader draws, or a tiny last batch."""
        for call in step.calls:
            row = call.first
            if not call.trains or row.samples is None or not row.shape:
                continue
            drawn, given, size = len(row.samples), row.shape[0], row.loader_batch_size or 0
            if drawn <= 2 and size >= 16 and row.mode_matters:
                message = f"the epoch's last batch has {drawn} of the loader's {size} samples, and makes a whole step"
                return replace(
                    self.input_finding(step, row, message, samples=drawn), severity="info", advice="Set drop_last."
                )
            if self.streak(2 * given <= drawn and self._lacks_samples(step, call, drawn)) >= self.batches:
                message = f"the loader draws {drawn} samples for each batch, but the model is given {given}"
                return self.input_finding(step, row, message, samples=given, drawn=drawn)
        return None

    def _lacks_samples(self, step: StepView, call: ModelCall, drawn: int) -> bool:
        """Return whether the model's input really has fewer samples than were `drawn`.

        A short first axis is no proof: the samples may lie along another axis, be packed into one sequence, or be
        graphs.
        """
        # the model is called on each sample in turn
        if sum(other.trains for other in step.calls) > max(len(step.losses), 1):
            return False
        if labels := max((loss.labels or 0 for loss in step.losses), default=0):
            return labels < drawn or (
                len(call.first.shape) > 2 and drawn not in call.first.shape and "float" in call.first.dtype
            )
        return all("float" in row.dtype and drawn not in row.shape for row in call.fields)
