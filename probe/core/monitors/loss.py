"""The monitor `loss`."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from trainprobe.core import schema
from trainprobe.core.data.access import Field
from trainprobe.core.data.draws import Draw, bad_row_as_drawn
from trainprobe.core.data.labels import Columns, beside_input, label_columns, one_hot_columns
from trainprobe.core.data.sums import Graph, Sums
from trainprobe.core.data.term import LossTerm
from trainprobe.core.data.term_watch import TermWatch
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.monitors.feed import MOST_WAITING, FeedMonitor, Rows
from trainprobe.core.monitors.step import Step
from trainprobe.core.schema.data import LossRow, TermRow

_COMPARED_FIRST, _COMPARED_EVERY = 4, 256  # passes whose labels are compared with the input
_is_claimed, _thread = attrgetter("is_claimed"), attrgetter("thread")


@dataclass(slots=True)
class _BackwardPass:
    """One backward pass and its loss, kept until a step takes it."""

    value: Lazy[float | None]
    term: LossTerm  # with no tensor left in it
    draw: Lazy[Draw | None]
    steps_before: int  # the steps that all optimizers had made
    is_in_closure: bool
    follows_a_batch: bool  # if not, the loss may be another model's
    thread: int
    columns: list[Lazy[Columns]] = field(default_factory=list)
    target_rows: int | None = None
    drawn_row: int | None = None  # `bad_row` in the loader's order
    is_claimed: bool = False  # by some optimizer's step
    terms: Callable[[int, float], list[TermRow]] | None = None  # given the pass's number and the loss scale


@dataclass
class _PassQueue:
    """The passes that have reached one optimizer's parameters since its last step."""

    passes: deque[_BackwardPass] = field(default_factory=partial(deque, maxlen=MOST_WAITING + 1))
    stored: int = 0  # the count of earlier passes that were stored without a step
    # the sum of their losses, in a list so that it can be updated later
    stored_sum: list[float] = field(default_factory=partial(list, [0.0]))


class LossMonitor(FeedMonitor):
    """Fills the tables `losses` and `terms` for each backward pass, and `steps.loss` unless the program logs it."""

    kind, order = "loss", 70

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._kernels, self._lock = context.sources()[0].reader.kernels, threading.RLock()
        self._queues: dict[str, _PassQueue] = defaultdict(_PassQueue)
        # by thread, its last pass if not yet assigned to an optimizer, with the counts of passes before it
        self._open_passes: dict[int, tuple[_BackwardPass, dict[str, int]]] = {}
        self._unassigned = _PassQueue()  # the latest passes that were seen to reach nothing, as under FSDP
        self._stepped: set[str] = set()
        self._has_known_threads: set[str] = set()  # the optimizers whose passes have come from threads known as theirs
        self._pass_count = self._steps = 0
        self._last_columns: dict[str, Columns] = {}  # of each optimizer's last step
        context.latest.wants_fields = True
        self._terms = TermWatch(self.graph(), self.watch_sums, context.sources, self.access.number)
        undo.callback(self._terms.close)

    def graph(self) -> Graph:
        """Return the framework's access to its autograd graph."""
        raise NotImplementedError

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        """Report each addition of two scalars to `sums`. Return a function that stops the reports."""
        raise NotImplementedError

    def scale_without_step(self) -> Lazy[float | None]:
        """Return the current loss scale of the program's scaler: None if it has none, and NaN if that is unknown."""
        return None

    def undefined_operation(self, loss: Any) -> str | None:
        """Describe the operation that has made this loss NaN or Inf, if its graph shows that. Otherwise return None."""
        return None

    def on_backward(
        self, losses: Sequence[Any], seeds: Sequence[Any], inspect: Callable[[], LossTerm], others: Sequence[Any] = ()
    ) -> None:
        """Record a backward pass that is about to start from `losses`.

        `seeds` has each loss's initial gradient or None. `inspect` finds the main term, and `others` may hold the
        target.
        """
        try:
            if self.access.is_real_pass():
                with self.access.quietly():
                    self._record_pass(losses, seeds, inspect, others)
        except own_faults() as error:  # it is reported as a gap in the record
            self.context.loop.failed(self.kind, error)

    def _record_pass(
        self, losses: Sequence[Any], seeds: Any, inspect: Callable[[], LossTerm], others: Sequence[Any]
    ) -> None:
        """Read a backward pass's loss, labels and terms, and keep them as this thread's open pass."""
        access, latest = self.access, self.context.latest
        if (thread := threading.get_ident()) in self._open_passes:
            self._assign_pass(thread)
        for queue in (self._unassigned, *self._queues.values()):
            if queue.passes and len(queue.passes) >= MOST_WAITING and not queue.passes[0].is_claimed:
                self.context.loop.store_without_step()
        is_plain = not losses[1:] and seeds[0] is None
        value = access.number(losses[0]) if is_plain else self._seeded_total(losses, seeds)
        term = LossTerm() if value is None else inspect()
        if not is_plain:
            term.is_alone &= len(losses) == 1
            term.factors += [seed for seed in seeds if seed is not None and value is not None]
        term.factors, term.divisors = [*map(access.number, term.factors)], [*map(access.number, term.divisors)]
        term.value = None if term.value is None else access.number(term.value)
        target, term.target = None if term.target is None else access.field("", term.target), None
        in_step = self.context.loop.in_step()
        backward = _BackwardPass(value, term, latest.draw, self._steps, in_step, latest.entry is not None, thread)
        if target is not None:
            backward.columns, backward.target_rows = self._label_columns(term, target), (*target.shape, None)[0]
            if latest.tokens is not None:
                latest.tokens.take_target(term, target, access)
        if self._terms.is_watching or self._pass_count >= self._terms.next_look:
            backward.terms = self._terms.split(losses[0] if is_plain and value is not None else None, self._pass_count)
        latest.tokens = None
        if type(value) is float and not math.isfinite(value):
            if target is not None:
                backward.drawn_row = bad_row_as_drawn(latest.draw, math.prod(target.shape), access)
            elif not latest.has_nonfinite:
                backward.columns, backward.target_rows = self._find_nonfinite_target(others)
            backward.columns.append({"undefined": self.undefined_operation(losses[0])})
        self._open_passes[thread] = backward, self.context.loop.passes_of_each()
        self._pass_count += 1
        latest.fields, latest.wants_fields = (
            (),
            self._pass_count < _COMPARED_FIRST or not self._pass_count % _COMPARED_EVERY,
        )

    def _label_columns(self, term: LossTerm, target: Field) -> list[Lazy[Columns]]:
        """Return the columns of `losses` that describe the target, in several lazy parts. Return none if it is
        unreadable.
        """
        access, latest = self.access, self.context.latest
        try:
            columns = [label_columns(term, target, access, self._kernels)]
            if term.needs_distribution:
                columns.append(one_hot_columns(term, target, access, self._kernels))
            if latest.entry is not None and latest.fields:
                columns.append(beside_input(term, target, latest.entry, latest.fields, access))
        except (TypeError, ValueError, RuntimeError):  # the row's `labels` is then null
            return []
        return columns

    def _seeded_total(self, losses: Sequence[Any], seeds: Sequence[Any]) -> Lazy[float | None]:
        """Return the sum of the losses, each times its initial gradient, or None if any loss is no scalar."""
        if any(math.prod(self.access.field("", loss).shape) != 1 for loss in losses):
            return None
        number = self.access.number
        pairs = [
            (number(loss), 1.0 if seed is None else number(seed)) for loss, seed in zip(losses, seeds, strict=True)
        ]
        return lambda: sum(_product(pair) for pair in pairs)

    def _find_nonfinite_target(self, others: Sequence[Any]) -> tuple[list[Lazy[Columns]], int | None]:
        """Return label columns and the row count for the first host tensor with NaN or Inf, in `others` or the drawn
        batch.

        A loss of no known kind does not show its target, which is among the batch's tensors that the model was not
        given.
        """
        access, draw = self.access, self.context.latest.draw
        drawn = [reference() for reference in draw.tensors] if isinstance(draw, Draw) else []
        for candidate in (access.field("", tensor) for tensor in (*others, *drawn) if tensor is not None):
            if candidate.is_float and candidate.shape and access.is_on_host(candidate.tensor):
                stats = now(access.measure(candidate.tensor))
                if count := int(stats[schema.NANS] + stats[schema.INFS]):
                    return [
                        {"nonfinite_labels": count, "bad_row": now(access.first_nonfinite_row(candidate))}
                    ], candidate.shape[0]
        return [], None

    def _assign_pass(self, thread: int, counts: dict[str, int] | None = None) -> None:
        """Queue a thread's finished backward pass for each optimizer whose parameters it has reached."""
        if (open_pass := self._open_passes.pop(thread, None)) is None:
            return
        (ended, counts_before), has_reached = open_pass, False
        counts = self.context.loop.passes_of_each() if counts is None else counts
        with self._lock:
            if self._unassigned.passes and self._unassigned.passes[-1].steps_before != ended.steps_before:
                self._unassigned = _PassQueue()
            for label in counts:
                if label not in counts_before or counts[label] != counts_before[label]:
                    self._queues[label].passes += (ended,)
                    has_reached = True
            if not has_reached:
                self._unassigned.passes += (ended,)

    def _assign_passes_for(self, optimizer: str) -> None:
        """Assign the open backward passes that may belong to this optimizer, which may have run in other threads."""
        this_thread, counts = threading.get_ident(), self.context.loop.passes_of_each()
        if [*self._open_passes] == [this_thread]:
            self._assign_pass(this_thread, counts)
            return
        own_threads = self.context.loop.threads_of(optimizer)
        is_known = optimizer in self._has_known_threads or not self._open_passes.keys().isdisjoint(own_threads)
        for thread, (_, counts_before) in list(self._open_passes.items()):
            may_have_reached = len(counts) == 1 or counts.get(optimizer) != counts_before.get(optimizer)
            if thread == this_thread or thread in own_threads or (may_have_reached and not is_known):
                self._assign_pass(thread, counts)

    def _passes_of_own_threads(self, optimizer: str, passes: list[_BackwardPass]) -> list[_BackwardPass]:
        """Return the passes that ran in this optimizer's threads, or all passes if none has ever been seen to.

        While this optimizer's pass ran, another thread may have made one for another model. A device's gradients arrive
        in a thread of the framework's, so there only the thread that steps is known.
        """
        threads = self.context.loop.threads_of(optimizer)
        if own_passes := [backward for backward in passes if backward.thread in threads]:
            self._has_known_threads |= {optimizer}
        return own_passes if optimizer in self._has_known_threads else passes

    def step_ended(self, optimizer: str) -> None:
        if self._open_passes:
            self._assign_passes_for(optimizer)
        self._queues.pop(optimizer, None)
        self._stepped.add(optimizer)
        self._steps += 1

    def take(self, optimizer: str, step: Step | None, is_last: bool) -> Rows | None:
        """Return a function that builds the rows of the backward passes that wait for this optimizer, or None.

        With a step, mark the passes as claimed by it. Without one, remove them from the queue.
        """
        if self._open_passes:
            self._assign_passes_for(optimizer)
        with self._lock:
            queue = self._queues.get(optimizer) or self._unassigned
            passes = [*queue.passes]
            if step is not None and {*map(_thread, passes)} == {threading.get_ident()}:
                self._has_known_threads |= {optimizer}
            else:
                passes = self._passes_of_own_threads(optimizer, passes)
            if (
                queue is self._unassigned
                and passes
                and self._steps - passes[-1].steps_before >= len(self.context.sources())
            ):
                return None  # each optimizer has had its turn
            if step is None and not (is_last and optimizer not in self._stepped and queue is not self._unassigned):
                passes = [backward for backward in passes if not backward.is_claimed]
            if step is None and queue is self._unassigned and not any(backward.follows_a_batch for backward in passes):
                queue.passes.clear()
                return None
            if not passes:
                if step is None:
                    queue.passes.clear()
                return None
            rows = partial(_rows, passes, [*map(_is_claimed, passes)], queue.stored, queue.stored_sum)
            if step is None:
                queue.passes.clear()
                queue.stored += len(passes)
                last_columns, scale = self._last_columns.get(optimizer, {}), self.scale_without_step()

                def fallback_scale() -> float:
                    """Return NaN (unknown) if the last step had a loss scale, and otherwise 1."""
                    return math.nan if last_columns.get("loss_scale") else 1.0

                return partial(rows, fallback_scale if scale is None else scale)
            columns = self._last_columns[optimizer] = step.moment.record.columns
            for backward in passes:
                backward.is_claimed = True
            return partial(rows, columns)


def _product(values: Sequence[Lazy[float | None]]) -> float:
    """Return the product of lazy values, or NaN if any is None."""
    product = 1.0
    for value in values:
        product *= math.nan if (number := now(value)) is None else number
    return product


def _rows(
    passes: list[_BackwardPass],
    claimed: list[bool],
    stored: int,
    stored_sum: list[float],
    step: Columns | Lazy[float | None],
) -> dict[str, list[Any]]:
    """Return the passes' rows of `losses` and `terms`, and set the `loss` column of their step.

    `claimed` says which passes another optimizer's step has listed. `step` is the step's columns, or the loss scale if
    there is no step.
    """
    if not isinstance(step, dict):
        scale = now(step) or 1.0
        stored_sum[0] += sum(now(backward.value) or 0.0 for backward in passes)
        return _tables(
            [(backward, _loss_row(backward, number, None, scale)) for number, backward in enumerate(passes, stored)],
            scale,
        )
    kept_count, scale, rows = step.get("passes_kept"), step.get("loss_scale") or 1.0, list[LossRow]()
    listed: list[_BackwardPass] = []
    for index, (backward, is_claimed) in enumerate(zip(passes, claimed, strict=True)):
        is_latest = backward.steps_before == passes[-1].steps_before
        is_kept = (is_latest or not is_claimed) if kept_count is None else len(passes) - index <= kept_count
        if is_kept or not is_claimed:
            rows.append(_loss_row(backward, stored + len(rows), is_kept, scale))
            listed.append(backward)
    # If the gradients of every pass were discarded, the step's loss still adds them all up.
    values = [row.value for row in rows if (row.kept or not kept_count) and row.value is not None]
    # use the loss that `step` returns, from before the weights moved
    if kept_count and passes[-1].is_in_closure and len(values) < len(rows):
        values = [row.value for row in rows[:kept_count] if row.value is not None]
    if values:  # a loss that the program logs replaces this one
        earlier = stored_sum[0] / scale if kept_count is None or kept_count > len(passes) else 0.0
        step.update(loss=earlier + sum(values), loss_logged=False)
    return _tables([*zip(listed, rows, strict=True)], scale)


def _tables(pairs: list[tuple[_BackwardPass, LossRow]], scale: float) -> dict[str, list[Any]]:
    """Return the rows of `losses`, and the rows of `terms` for the passes whose loss was split, by table."""
    split = [(backward.terms, row) for backward, row in pairs if backward.terms is not None and not math.isnan(scale)]
    terms = [term for make_term_rows, row in split for term in make_term_rows(row.micro_step, scale)]
    return {"losses": [row for _, row in pairs], "terms": terms}


def _loss_row(backward: _BackwardPass, number: int, is_kept: bool | None, scale: float) -> LossRow:
    """Return a backward pass's row of `losses`. `scale` is the loss scale, or NaN if that is unknown."""
    term, value = backward.term, None if math.isnan(scale) else now(backward.value)
    columns: Columns = {"kind": term.kind, "classes": term.classes, "softmax_over_classes": term.softmax_over_classes}
    for label_part in backward.columns:
        columns.update(now(label_part))
    if (row := columns.get("bad_row")) is not None:
        draw = now(backward.draw)
        if draw is not None and draw.samples is not None and len(draw.samples) == backward.target_rows:
            columns["bad_sample"] = draw.sample_in(row, backward.drawn_row)
    if value is not None:
        columns.update(_reduction_columns(term, value, columns.get("counted"), scale))
    return LossRow(
        number,
        None if value is None else value / scale,
        is_kept,
        last_ops=" ".join(term.last_ops) or None,
        prediction_shape=term.prediction_shape,
        broadcast_shape=term.broadcast_shape,
        softmax_size=term.softmax_size,
        **columns,
    )


def _reduction_columns(term: LossTerm, value: float, counted: int | None, scale: float) -> Columns:
    """Return the columns `reduction`, `weight` and `per_label` of a loss's main term, as far as they are known."""
    if not term.is_alone or term.reduction is None:
        return {"reduction": term.reduction}
    if (term_value := now(term.value)) is not None:
        weight = value / term_value if term_value else math.nan
    else:
        weight = _product(term.factors) / (_product(term.divisors) or math.nan)
    if not weight or not math.isfinite(weight):
        return {"reduction": term.reduction}
    reduction, per_label = term.reduction, value / weight
    if not term.averages_labels:
        per_label = per_label * term.averaged / counted if counted else math.nan
    if reduction == "sum" and counted and counted > 1 and counted in map(now, term.divisors):
        reduction, weight = "mean", weight * counted
    is_known = not term.is_weighted and (term.averages_labels or counted)
    return {"reduction": reduction, "weight": weight / scale, "per_label": per_label if is_known else None}
