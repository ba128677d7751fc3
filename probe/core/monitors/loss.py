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
class _Pass:
    value: Lazy[float | None]
    term: LossTerm  # with no tensor left in it
    draw: Lazy[Draw | None]
    steps_before: int  # of all optimizers
    is_in_closure: bool
    follows_a_batch: bool  # else it may be another model's
    thread: int
    columns: list[Lazy[Columns]] = field(default_factory=list)
    target_rows: int | None = None
    drawn_row: int | None = None  # `bad_row` in the loader's order
    is_claimed: bool = False  # by some optimizer's step
    terms: Callable[[int, float], list[TermRow]] | None = None  # given the pass's number and the loss scale


@dataclass
class _Queue:
    """The passes that have reached one optimizer's parameters since its last step."""

    passes: deque[_Pass] = field(default_factory=partial(deque, maxlen=MOST_WAITING + 1))
    stored: int = 0  # more, before those
    stored_sum: list[float] = field(default_factory=partial(list, [0.0]))


class LossMonitor(FeedMonitor):
    """The tables `losses` and `terms`: each loss that is sent backward. It fills `steps.loss`, unless logged."""

    kind, order = "loss", 70

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._kernels, self._lock = context.sources()[0].reader.kernels, threading.RLock()
        self._queues: dict[str, _Queue] = defaultdict(_Queue)
        self._open: dict[int, tuple[_Pass, dict[str, int]]] = {}  # by thread, one that has yet to show what it reaches
        self._unplaced = _Queue()  # the latest passes that were seen to reach nothing, as under FSDP
        self._stepped: set[str] = set()
        self._shows_threads: set[str] = set()  # the optimizers whose passes have come from threads known as theirs
        self._count = self._steps = 0
        self._last_columns: dict[str, Columns] = {}  # of each optimizer's last step
        context.latest.wants_fields = True
        self._terms = TermWatch(self.graph(), self.watch_sums, context.sources, self.access.number)
        undo.callback(self._terms.close)

    def graph(self) -> Graph:
        raise NotImplementedError

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        """Have `sums` told of each addition of two numbers. Return what undoes that."""
        raise NotImplementedError

    def scale_without_step(self) -> Lazy[float | None]:
        """The loss scale of the program's scaler: None if it has none, and NaN if that cannot be told."""
        return None

    def undefined_operation(self, loss: Any) -> str | None:
        """Words on what has made this loss NaN or Inf, if its graph shows that."""
        return None

    def on_backward(
        self, losses: Sequence[Any], seeds: Sequence[Any], inspect: Callable[[], LossTerm], others: Sequence[Any] = ()
    ) -> None:
        """A pass is about to start from `losses`, each with a gradient or None. `others` may hold the target."""
        try:
            if self.access.is_real_pass():
                with self.access.quietly():
                    self._record(losses, seeds, inspect, others)
        except own_faults() as error:  # it becomes a gap
            self.context.loop.failed(self.kind, error)

    def _record(
        self, losses: Sequence[Any], seeds: Any, inspect: Callable[[], LossTerm], others: Sequence[Any]
    ) -> None:
        access, latest = self.access, self.context.latest
        if (thread := threading.get_ident()) in self._open:
            self._place(thread)
        for queue in (self._unplaced, *self._queues.values()):
            if queue.passes and len(queue.passes) >= MOST_WAITING and not queue.passes[0].is_claimed:
                self.context.loop.store_without_step()
        is_plain = not losses[1:] and seeds[0] is None
        value = access.number(losses[0]) if is_plain else self._value(losses, seeds)
        term = LossTerm() if value is None else inspect()
        if not is_plain:
            term.is_alone &= len(losses) == 1
            term.factors += [seed for seed in seeds if seed is not None and value is not None]
        term.factors, term.divisors = [*map(access.number, term.factors)], [*map(access.number, term.divisors)]
        term.value = None if term.value is None else access.number(term.value)
        target, term.target = None if term.target is None else access.field("", term.target), None
        in_step = self.context.loop.in_step()
        one = _Pass(value, term, latest.draw, self._steps, in_step, latest.entry is not None, thread)
        if target is not None:
            one.columns, one.target_rows = self._of_labels(term, target), (*target.shape, None)[0]
            if latest.tokens is not None:
                latest.tokens.take_target(term, target, access)
        if self._terms.is_watching or self._count >= self._terms.next_look:
            one.terms = self._terms.split(losses[0] if is_plain and value is not None else None, self._count)
        latest.tokens = None
        if type(value) is float and not math.isfinite(value):
            if target is not None:
                one.drawn_row = bad_row_as_drawn(latest.draw, math.prod(target.shape), access)
            elif not latest.has_nonfinite:
                one.columns, one.target_rows = self._nonfinite_among(others)
            one.columns.append({"undefined": self.undefined_operation(losses[0])})
        self._open[thread] = one, self.context.loop.passes_of_each()
        self._count += 1
        latest.fields, latest.wants_fields = (), self._count < _COMPARED_FIRST or not self._count % _COMPARED_EVERY

    def _of_labels(self, term: LossTerm, target: Field) -> list[Lazy[Columns]]:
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

    def _value(self, losses: Sequence[Any], seeds: Sequence[Any]) -> Lazy[float | None]:
        if any(math.prod(self.access.field("", loss).shape) != 1 for loss in losses):
            return None
        number = self.access.number
        pairs = [
            (number(loss), 1.0 if seed is None else number(seed)) for loss, seed in zip(losses, seeds, strict=True)
        ]
        return lambda: sum(_product(pair) for pair in pairs)

    def _nonfinite_among(self, others: Sequence[Any]) -> tuple[list[Lazy[Columns]], int | None]:
        """A loss of no known kind does not show its target. It is among the batch's tensors that the model lacks."""
        access, draw = self.access, self.context.latest.draw
        drawn = [reference() for reference in draw.tensors] if isinstance(draw, Draw) else []
        for one in (access.field("", tensor) for tensor in (*others, *drawn) if tensor is not None):
            if one.is_float and one.shape and access.is_on_host(one.tensor):
                stats = now(access.measure(one.tensor))
                if count := int(stats[schema.NANS] + stats[schema.INFS]):
                    return [{"nonfinite_labels": count, "bad_row": now(access.first_nonfinite_row(one))}], one.shape[0]
        return [], None

    def _place(self, thread: int, counts: dict[str, int] | None = None) -> None:
        """That thread's last pass is over: give it to the optimizers whose parameters it has reached."""
        if (found := self._open.pop(thread, None)) is None:
            return
        (ended, before), has_reached = found, False
        counts = self.context.loop.passes_of_each() if counts is None else counts
        with self._lock:
            if self._unplaced.passes and self._unplaced.passes[-1].steps_before != ended.steps_before:
                self._unplaced = _Queue()
            for label in counts:
                if label not in before or counts[label] != before[label]:
                    self._queues[label].passes += (ended,)
                    has_reached = True
            if not has_reached:
                self._unplaced.passes += (ended,)

    def _place_for(self, optimizer: str) -> None:
        """The program may run its backward passes in other threads than its steps."""
        here, counts = threading.get_ident(), self.context.loop.passes_of_each()
        if [*self._open] == [here]:
            self._place(here, counts)
            return
        own = self.context.loop.threads_of(optimizer)
        is_known = optimizer in self._shows_threads or not self._open.keys().isdisjoint(own)
        for thread, (_, before) in list(self._open.items()):
            may_have_reached = len(counts) == 1 or counts.get(optimizer) != before.get(optimizer)
            if thread == here or thread in own or (may_have_reached and not is_known):
                self._place(thread, counts)

    def _own(self, optimizer: str, passes: list[_Pass]) -> list[_Pass]:
        """While this optimizer's pass ran, another thread may have made one for another model.

        A device's gradients arrive in a thread of the framework's. There, only the thread that steps is known.
        """
        threads = self.context.loop.threads_of(optimizer)
        if own := [one for one in passes if one.thread in threads]:
            self._shows_threads |= {optimizer}
        return own if optimizer in self._shows_threads else passes

    def step_ended(self, optimizer: str) -> None:
        if self._open:
            self._place_for(optimizer)
        self._queues.pop(optimizer, None)
        self._stepped.add(optimizer)
        self._steps += 1

    def take(self, optimizer: str, step: Step | None, is_last: bool) -> Rows | None:
        if self._open:
            self._place_for(optimizer)
        with self._lock:
            queue = self._queues.get(optimizer) or self._unplaced
            passes = [*queue.passes]
            if step is not None and {*map(_thread, passes)} == {threading.get_ident()}:
                self._shows_threads |= {optimizer}
            else:
                passes = self._own(optimizer, passes)
            if (
                queue is self._unplaced
                and passes
                and self._steps - passes[-1].steps_before >= len(self.context.sources())
            ):
                return None  # each optimizer has had its turn
            if step is None and not (is_last and optimizer not in self._stepped and queue is not self._unplaced):
                passes = [one for one in passes if not one.is_claimed]
            if step is None and queue is self._unplaced and not any(one.follows_a_batch for one in passes):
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
                last, scale = self._last_columns.get(optimizer, {}), self.scale_without_step()

                def unknown() -> float:
                    return math.nan if last.get("loss_scale") else 1.0

                return partial(rows, unknown if scale is None else scale)
            columns = self._last_columns[optimizer] = step.moment.record.columns
            for one in passes:
                one.is_claimed = True
            return partial(rows, columns)


def _product(values: Sequence[Lazy[float | None]]) -> float:
    product = 1.0
    for value in values:
        product *= math.nan if (number := now(value)) is None else number
    return product


def _rows(
    passes: list[_Pass], claimed: list[bool], stored: int, stored_sum: list[float], step: Columns | Lazy[float | None]
) -> dict[str, list[Any]]:
    """`claimed` says which of them another optimizer's step has listed. Without a step, `step` is the loss scale."""
    if not isinstance(step, dict):
        scale = now(step) or 1.0
        stored_sum[0] += sum(now(one.value) or 0.0 for one in passes)
        return _tables([(one, _row(one, number, None, scale)) for number, one in enumerate(passes, stored)], scale)
    count, scale, rows = step.get("passes_kept"), step.get("loss_scale") or 1.0, list[LossRow]()
    listed: list[_Pass] = []
    for index, (one, is_claimed) in enumerate(zip(passes, claimed, strict=True)):
        is_latest = one.steps_before == passes[-1].steps_before
        kept = (is_latest or not is_claimed) if count is None else len(passes) - index <= count
        if kept or not is_claimed:
            rows.append(_row(one, stored + len(rows), kept, scale))
            listed.append(one)
    # Where every pass was wiped, the curve shows them all the same.
    values = [row.value for row in rows if (row.kept or not count) and row.value is not None]
    if count and passes[-1].is_in_closure and len(values) < len(rows):  # as `step` returns: before the weights moved
        values = [row.value for row in rows[:count] if row.value is not None]
    if values:  # one that is logged takes its place
        earlier = stored_sum[0] / scale if count is None or count > len(passes) else 0.0
        step.update(loss=earlier + sum(values), loss_logged=False)
    return _tables([*zip(listed, rows, strict=True)], scale)


def _tables(pairs: list[tuple[_Pass, LossRow]], scale: float) -> dict[str, list[Any]]:
    split = [(made.terms, row) for made, row in pairs if made.terms is not None and not math.isnan(scale)]
    terms = [term for rows_of, row in split for term in rows_of(row.micro_step, scale)]
    return {"losses": [row for _, row in pairs], "terms": terms}


def _row(one: _Pass, number: int, kept: bool | None, scale: float) -> LossRow:
    """`scale` is NaN if it is unknown."""
    term, value = one.term, None if math.isnan(scale) else now(one.value)
    columns: Columns = {"kind": term.kind, "classes": term.classes, "softmax_over_classes": term.softmax_over_classes}
    for some in one.columns:
        columns.update(now(some))
    if (row := columns.get("bad_row")) is not None:
        draw = now(one.draw)
        if draw is not None and draw.samples is not None and len(draw.samples) == one.target_rows:
            columns["bad_sample"] = draw.sample_in(row, one.drawn_row)
    if value is not None:
        columns.update(_of_the_term(term, value, columns.get("counted"), scale))
    return LossRow(
        number,
        None if value is None else value / scale,
        kept,
        last_ops=" ".join(term.last_ops) or None,
        prediction_shape=term.prediction_shape,
        broadcast_shape=term.broadcast_shape,
        softmax_size=term.softmax_size,
        **columns,
    )


def _of_the_term(term: LossTerm, value: float, counted: int | None, scale: float) -> Columns:
    if not term.is_alone or term.reduction is None:
        return {"reduction": term.reduction}
    if (own := now(term.value)) is not None:
        weight = value / own if own else math.nan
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
