"""What the loader hands out: repeated batches, one order for all epochs, and batches that have lost samples."""

from collections import deque
from dataclasses import dataclass, replace

from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import PassRule
from trainprobe.rules.calls import ModelCall
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView

_ONE_ITERATOR = "Make one iterator for all epochs."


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
        for call in step.calls:
            row = call.first
            if not call.trains or row.loader is None:
                continue
            epoch = row.loader, row.epoch
            if self._recent and self._recent[-1][:2] == (epoch, row.position):  # a second pass on the same draw
                continue
            twins = [one for one in self._recent if one[2] == call.checksum] if call.checksum in self._checksums else ()
            self._recent.append((epoch, row.position, call.checksum))
            self._checksums.append(call.checksum)
            if not twins:
                self._repeats.append(False)
                self.streak(False)
            elif call.varies and (found := self._look(step, call, twins[-1][0] == epoch, twins[-1][1] or 0)):
                return found
        return None

    def _look(self, step: StepView, call: ModelCall, in_one_epoch: bool, earlier: int) -> Finding | None:
        row = call.first
        distance, workers = (row.position or 0) - earlier, row.workers or 0
        restarts = self.streak(not in_one_epoch and not row.position and not distance and (row.loader_length or 0) > 1)
        if restarts == 5 * self.batches:  # as likely a test on one batch
            message = (
                "the loader is started anew for each step, "
                f"so only the first of its {row.loader_length} batches is used"
            )
            advice = "Unless that is meant, make the iterator once, outside the loop."
            return replace(self.about(step, row, message), severity="info", advice=advice)
        # A stream may go round a small set, and a data set may repeat one sample on purpose.
        by_workers = workers > 1 and 0 < distance < workers
        is_stale = row.samples is not None and distance == 1
        self._repeats.append(in_one_epoch and (by_workers or is_stale))
        if sum(self._repeats) < self.batches:
            return None
        share = f"{sum(self._repeats)} of the last {len(self._repeats)} batches"
        if by_workers:
            message = f"the loader's {workers} workers hand out the same batches: {share} repeat another worker's"
            return self.about(step, row, message, workers=workers)
        message = f"the loader draws other samples, but the model gets the same input: {share} repeat the one before"
        advice = "Check that the data set uses its index, and that the loop passes on the new batch."
        return replace(self.about(step, row, message), advice=advice)


@dataclass
class RepeatedBatches(Rule):
    """With no loader to be seen. Reinforcement learning and meta-learning take several steps on a batch on purpose."""

    id = "repeated_batches"
    least_steps = 4
    order = 410
    severity = "info"
    advice = "Unless that is meant, check that workers or threads do not each go through the same data."
    needs = ("batches",)

    batches: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._checksum, self._lengths = 0, [0]  # of the runs of one batch

    def check(self, step: StepView) -> Finding | None:
        call = next((call for call in step.calls if call.trains), None)
        if call is None:
            return None
        if call.checksum != self._checksum and self._lengths[-1]:
            self._lengths.append(0)
        self._checksum, self._lengths[-1] = call.checksum, self._lengths[-1] + 1
        *lengths, _ = self._lengths
        self.is_done = len(lengths) >= self.batches or call.first.loader is not None
        if len(lengths) < self.batches or min(lengths) < 2 or len(set(lengths)) > 1 or not call.varies:
            return None
        return self.finding(
            step, f"each batch is given to the model in {step.steps(lengths[0])} in a row", None, "batch"
        )


@dataclass
class OneBatchOnly(PassRule):
    """Training on all the data at once looks the same, but then the validation set is the smaller."""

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
        self._times = self._validated = 0

    def check(self, step: StepView) -> Finding | None:
        for call in step.calls:
            size = call.first.shape[0] if call.first.shape else 0
            if call.trains:
                self._batch, self._times, self._validated = self._batch or call, self._times + 1, 0
                if self._batch.checksum != call.checksum:
                    self.is_done = True
            elif self._batch is not None and self._batch.varies and self._times >= self.steps and not self.is_done:
                self._validated += size
                if self._validated > 2 * (own := self._batch.first.shape[0]):
                    self.is_done, message = (
                        True,
                        f"all {self._times} training passes had the same batch of {own} samples",
                    )
                    return self.about(step, self._batch.first, message)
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
        self._opening: list[object] | None = None  # the first batches of this epoch, until there are enough
        self._samples = 0
        self._earlier: list[object] = []

    def check(self, step: StepView) -> Finding | None:
        for call in step.calls:
            row = call.first
            if not call.trains or not row.shuffled:
                continue
            if row.position == 0:
                self._opening, self._samples = [], 0
            if self._opening is None or row.position != len(self._opening):
                continue
            self._opening.append(call.identity)
            self._samples += 8 * call.varies if row.samples is None else len(row.samples)
            if row.position and self._samples >= 8:
                is_same, self._earlier, self._opening = self._opening == self._earlier, self._opening, None
                if is_same:
                    message = "the sampler shuffles, but this epoch has the same order of samples as the one before"
                    found = self.about(step, row, message, epoch=row.epoch)
                    # With a global seed, each new iterator of MindSpore's does so, which its own tutorials accept.
                    return found if row.samples is not None else replace(found, severity="info", advice=_ONE_ITERATOR)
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
        for call in step.calls:
            row = call.first
            if not call.trains or row.samples is None or not row.shape:
                continue
            drawn, given, size = len(row.samples), row.shape[0], row.loader_batch_size or 0
            if drawn <= 2 and size >= 16 and row.mode_matters:
                message = f"the epoch's last batch has {drawn} of the loader's {size} samples, and makes a whole step"
                return replace(self.about(step, row, message, samples=drawn), severity="info", advice="Set drop_last.")
            if self.streak(2 * given <= drawn and self._lacks_samples(step, call, drawn)) >= self.batches:
                message = f"the loader draws {drawn} samples for each batch, but the model is given {given}"
                return self.about(step, row, message, samples=given, drawn=drawn)
        return None

    def _lacks_samples(self, step: StepView, call: ModelCall, drawn: int) -> bool:
        """The samples may lie along another axis, or be packed into one sequence, or be graphs."""
        if sum(one.trains for one in step.calls) > max(len(step.losses), 1):  # it takes them one by one
            return False
        if labels := max((loss.labels or 0 for loss in step.losses), default=0):
            return labels < drawn or (
                len(call.first.shape) > 2 and drawn not in call.first.shape and "float" in call.first.dtype
            )
        return all("float" in row.dtype and drawn not in row.shape for row in call.fields)
