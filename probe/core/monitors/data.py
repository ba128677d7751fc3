"""The monitor `data`."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from operator import attrgetter
from typing import Any

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.data.access import MOST_FETCHED, Field
from trainprobe.core.data.draws import Draw, DrawLog, DrawMatcher, bad_row_as_drawn
from trainprobe.core.data.entries import Entries, Entry, ModuleAccess
from trainprobe.core.data.phases import CallFacts, has_cache, phases
from trainprobe.core.data.token_counts import token_row
from trainprobe.core.data.tokens import TokenCall, TokenReader, is_like_tokens
from trainprobe.core.data.values import batch_values
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.monitors.feed import MOST_WAITING, FeedMonitor, Rows
from trainprobe.core.monitors.step import Step
from trainprobe.core.passes.autograd import tensors_in
from trainprobe.core.schema.data import TRAINING, BatchRow
from trainprobe.core.selection import Selection, matches

_MOST_FIELDS = 256
_SEARCHES = 3  # for the modules that take batches, after steps that had none
_CALLS_OF_A_PASS = 4  # more than these before a backward pass are not all part of it
_passes_before = attrgetter("passes_before")


@dataclass(slots=True)
class _Call:
    entry: Entry
    gives_gradients: bool
    training_mode: bool
    draw: Lazy[Draw | None]
    fields: list[tuple[str, tuple[int, ...], str, Lazy[Int64s] | None, Lazy[int | None]]]
    drawn_rows: dict[str, int | None] | None = None  # by field, `bad_row` in the loader's order
    passes_before: dict[str, int] | None = None  # by optimizer, if it is given what another model has made
    tokens: TokenCall | None = None
    wait_s: float | None = None  # for the loader, before it
    has_cache: bool = False
    is_near_a_pass: bool = False
    shows_a_training_loader: bool = False


@dataclass
class _Search:
    undo: Callable[[], None]
    steps_left: int = 0  # in which every module is watched
    searches_left: int = _SEARCHES
    optimizers: list[str] = field(default_factory=list)


class _Thread(threading.local):
    entry: Entry | None = None  # that it is in
    given: dict[Hashable, Field] | None = None
    looked_at: TokenCall | None = None  # the call under way, if the gradient of its logits is wanted
    has_outlasted_a_step = False  # as it does if an interrupt has cut `leave` short


class DataMonitor(FeedMonitor):
    """The tables `batches` and `tokens`: what the model is given. Its own `include` and `exclude` choose fields."""

    kind, order = "data", 60

    def module_access(self) -> ModuleAccess:
        raise NotImplementedError

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._modules = self.module_access()
        self._entries, self._search = Entries(self._modules, self.access), _Search(lambda: None)
        self._draws = DrawMatcher(log := self.watch_loaders(undo), self.access)
        log.notes.append(context.batch_note)
        undo.callback(log.notes.remove, context.batch_note)
        self._amounts: dict[str, dict[str, Any]] = {}  # by optimizer, the columns of `steps` that its calls add up to
        self._thread, self._lock = _Thread(), threading.RLock()
        self._waiting: list[_Call] = []
        self._since_pass: list[_Call] = []
        self._passes = self._passes_at_start = context.loop.passes()
        self._stored: dict[str, int] = {}  # by optimizer, the calls of its coming step that have their rows
        self._kept_passes: dict[str, int | None] = {}  # by optimizer, of a last step that has not kept them all
        self._training_loaders: dict[int, None] = {}
        self._has_trained = False  # since the last step
        undo.callback(context.latest.clear)
        undo.callback(lambda: self._search.undo())

    def arm(self, selection: Selection, due: bool) -> None:
        super().arm(selection, due)
        search, sources = self._search, self.context.sources()
        if due and search.optimizers != (labels := [source.label for source in sources]):
            search.optimizers = labels
            self._watch_all()

    def step_ended(self, optimizer: str) -> None:
        self._stored.pop(optimizer, None)
        if self._waiting:  # the step was not recorded, or they are another optimizer's
            with self._lock:
                self._waiting = [call for call in self._waiting if optimizer not in call.entry.optimizers]
        search, has_trained, self._has_trained = self._search, self._has_trained, False
        self.context.latest.clear()
        self._thread.has_outlasted_a_step = self._thread.entry is not None
        if search.steps_left:
            search.steps_left -= 1
            if not search.steps_left:
                self._watch(self._entries.close())
        elif self.due and not has_trained and search.searches_left:
            search.searches_left -= 1
            self._watch_all()

    def _watch_all(self) -> None:
        self._entries.open(sources := self.context.sources())
        self._search.steps_left = 2 * len(sources)
        self._watch(None)

    def _watch(self, kinds: set[type] | None) -> None:
        earlier, self._search.undo = self._search.undo, self._modules.watch(kinds)
        earlier()

    def watched(self, module: Any) -> Any:
        """What stands for the module in `enter`, or None if its calls do not matter."""
        found, key = self._entries.found, id(module)
        if key in found and found[key][0]() is module:
            return module
        return module if self._entries.known and self._entries.named(module) is not None else None

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Unless it returns None, `leave` must follow."""
        thread, entries = self._thread, self._entries
        self.context.batch_note.calls += 1
        try:
            if thread.has_outlasted_a_step and entries.found.get(id(module), (None, None))[1] is thread.entry:
                thread.entry, thread.given, thread.has_outlasted_a_step = None, None, False
            if thread.entry is not None and thread.given is None:
                return None
            if not self.access.is_real_pass():
                if self.due and thread.entry is None and self.access.is_transformed() and entries.takes_batches(module):
                    self.context.loop.omit("*", "a batch cannot be read: it is given under a torch.func transform")
                return None
            with self.access.quietly():
                if thread.entry is not None:
                    self._trace(module, args, kwargs)
                    return None
                found = entries.found.get(id(module))
                entry = found[1] if found is not None and found[0]() is module else self._admit(module, args, kwargs)
                if entry is not None and self.due:
                    self._record(entry, module, args, kwargs)
                elif entry is not None:
                    self._draws.skip()
        except own_faults() as error:  # it becomes a gap
            self.context.loop.failed(self.kind, error)
            return None
        thread.entry = entry
        return entry

    def leave(self, frame: Any, result: Any) -> None:
        thread = self._thread
        tokens, thread.entry, thread.given, thread.looked_at = thread.looked_at, None, None, None
        if tokens is not None:
            self.watch_logits(tokens, result)

    def watch_logits(self, tokens: TokenCall, result: Any) -> None:
        try:
            with self.access.quietly():
                self.access.watch_pulls(result, lambda *pulls: setattr(tokens, "pulls", pulls))
        except own_faults() as error:  # it becomes a gap
            self.context.loop.failed(self.kind, error)

    def _first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return next((tensor for _, tensor in tensors_in([args, kwargs], self.access.tensor_type)), None)

    def _admit(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        named = self._entries.named(module)
        return None if named is None else self._entries.admit(module, named, self._first(args, kwargs))

    def _trace(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread, named, first = self._thread, self._entries.named(module), self._first(args, kwargs)
        if named is not None and first is not None and thread.entry is not None and thread.given:
            self._entries.trace(thread.entry, thread.given, named, first)

    def _fields(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Field]:
        access, names, fields = self.access, entry.arguments, list[Field]()
        named = zip(chain(names, map(str, count(len(names)))), args, strict=False)
        for name, value in chain(named, kwargs.items()) if kwargs else named:
            if isinstance(value, access.tensor_type):
                fields += (access.field(name, value),)
            elif value is not None:
                fields += [
                    access.field(f"{name}.{path}", inner) for path, inner in tensors_in(value, access.tensor_type)
                ]
        include, exclude = self.selection[:2]
        if include or exclude:
            fields = [
                f for f in fields if (not include or matches([f.name], include)) and not matches([f.name], exclude)
            ]
        if fields[_MOST_FIELDS:]:
            self.context.loop.omit(
                entry.named.fqn.name, f"a batch has over {_MOST_FIELDS} tensors: the rest are left out"
            )
        return fields[:_MOST_FIELDS]

    def _record(self, entry: Entry, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        access, fields = self.access, self._fields(entry, args, kwargs)
        if not fields or ((is_made := access.has_history(fields[0].tensor)) and not entry.is_root):
            return
        if self._waiting and len(self._waiting) >= MOST_WAITING:
            self.context.loop.store_without_step()
        mode = getattr(entry.named.module(), "training", True)
        call = _Call(entry, access.gives_gradients(module), bool(mode), None, [self._measure(fields[0])])
        for given in fields[1:]:  # labels are often the input itself
            is_again = given.tensor is fields[0].tensor
            call.fields += ((given.name, *call.fields[0][1:]) if is_again else self._measure(given),)
        call.passes_before = self.context.loop.passes_of_each() if is_made else None
        if not call.gives_gradients:
            call.has_cache = has_cache(kwargs)
        elif entry.tokens is not None or True in map(is_like_tokens, fields):
            self._read_tokens(call, fields)
        if call.fields[0][3] is not None:
            call.draw = self._draws.match(fields)
            call.wait_s = self._draws.waited_s
        self.context.batch_note.of_model(call.fields)
        for clock in self.context.loop.clocks if call.gives_gradients else ():
            clock.model_called()
        for name, shape, _, _, bad_row in call.fields:
            if type(bad_row) is int:
                call.drawn_rows = {
                    name: bad_row_as_drawn(call.draw, math.prod(shape), access),
                    **(call.drawn_rows or {}),
                }
        with self._lock:
            self._waiting += (call,)
            if call.gives_gradients:
                self._notice_pass()
                self._since_pass = [*self._since_pass[-_CALLS_OF_A_PASS:], call]
                self._has_trained = True
        if call.gives_gradients:
            held = [*filter(self._is_small_input, fields)] if self.context.latest.wants_fields else []
            self.context.latest.set(entry, held, call.draw, call.drawn_rows is not None)
        if self._entries.known and call.gives_gradients:
            readable = (one for one, measured in zip(fields, call.fields, strict=True) if measured[3] is not None)
            self._thread.given = {access.memory_of(f.tensor): f for f in readable if not access.has_history(f.tensor)}
            if self._thread.given:
                self._entries.trace(entry, self._thread.given, entry.named, fields[0].tensor)

    def _read_tokens(self, call: _Call, fields: list[Field]) -> None:
        entry = call.entry
        if entry.tokens is None:
            entry.tokens = TokenReader(self._modules.language_of(entry.named.module(), self.access), entry.vocabularies)
        try:
            call.tokens = entry.tokens.read(fields, self.access)
        except (TypeError, ValueError):  # a field has no values, as its row in `batches` says
            call.tokens = None
        self.context.latest.tokens = call.tokens
        if call.tokens is not None and call.tokens.is_close_look:
            self._thread.looked_at = call.tokens

    def _is_small_input(self, given: Field) -> bool:
        return math.prod(given.shape) <= MOST_FETCHED and not self.access.has_history(given.tensor)

    def _measure(self, one: Field) -> tuple[str, tuple[int, ...], str, Lazy[Int64s] | None, Lazy[int | None]]:
        try:
            stats = self.access.measure(one.tensor)
            is_suspect = one.is_float and (callable(stats) or stats[schema.NANS] or stats[schema.INFS])
            return one.name, one.shape, one.dtype, stats, self.access.first_nonfinite_row(one) if is_suspect else None
        except (TypeError, ValueError, RuntimeError):  # its row says so
            return one.name, one.shape, one.dtype, None, None

    def _notice_pass(self, has_stepped: bool = False) -> None:
        """If a backward pass has run, mark the calls that it was for."""
        passes, calls = self.context.loop.passes(), self._since_pass
        if calls and (passes != self._passes or has_stepped):
            calls[-1].is_near_a_pass = calls[-1].shows_a_training_loader = True
            for call in calls[:-1] if len(calls) <= _CALLS_OF_A_PASS else ():
                call.is_near_a_pass = call.training_mode == calls[-1].training_mode
                call.shows_a_training_loader = call.is_near_a_pass and passes <= self._passes_at_start + 3
            self._since_pass = []
        self._passes = passes

    def take(self, optimizer: str, step: Step | None, is_last: bool) -> Rows | None:
        with self._lock:
            self._notice_pass(has_stepped=step is not None)
            if self._search.optimizers[1:]:
                calls = self._take_own(optimizer)
            else:
                calls, self._waiting = self._waiting, []
        first = self._stored.get(optimizer, 0)
        self._stored[optimizer] = first + len(calls)
        columns = None if step is None else step.moment.record.columns
        if not calls or not any(map(_passes_before, calls)):
            return partial(self._rows, calls, first, optimizer, columns) if calls or first else None
        passes = self.context.loop.passes_of_each().get(optimizer, 0)
        return lambda: self._rows(self._without_others(calls, optimizer, passes, columns), first, optimizer, columns)

    def _without_others(
        self, calls: list[_Call], optimizer: str, passes: int, columns: Mapping[str, Any] | None
    ) -> list[_Call]:
        """Drop the calls by which another model was trained through this one, as a GAN's generator is.

        Their gradients are no part of the update. `columns` are the step's, if there is one.
        """
        if columns is not None:
            kept = columns.get("passes_kept") if columns.get("passes_discarded") == 0 else None
            self._kept_passes[optimizer] = kept if kept != columns.get("backward_passes") else None
        if (kept := self._kept_passes.get(optimizer)) is None:
            return calls
        last = passes if columns is None else passes - kept
        return [call for call in calls if call.passes_before is None or call.passes_before.get(optimizer, 0) >= last]

    def _take_own(self, optimizer: str) -> list[_Call]:
        if len(self._search.optimizers) > len(sources := self.context.sources()):  # the program has dropped one
            self._entries.keep_optimizers([source.label for source in sources])
        calls = [call for call in self._waiting if optimizer in call.entry.optimizers]
        self._waiting = [call for call in self._waiting if optimizer not in call.entry.optimizers]
        return calls

    def _rows(
        self, calls: list[_Call], first: int, optimizer: str, columns: dict[str, Any] | None
    ) -> dict[str, list[Any]]:
        """Return the calls' rows, and fill in the `columns` of their step, if one has followed them."""
        draws, trained = [now(call.draw) for call in calls], self._training_loaders
        for call, draw in zip(calls, draws, strict=True):
            if draw is not None and call.shows_a_training_loader:
                trained[self._draws.number(draw.epoch)] = None
                if len(trained) > MOST_WAITING:
                    del trained[next(iter(trained))]
        kinds = phases([_facts(call, self._trains(calls, draws, index)) for index, call in enumerate(calls)])
        rows, tokens = list[BatchRow](), list[Any]()
        for number, (call, draw, phase) in enumerate(zip(calls, draws, kinds, strict=True), first):
            entry, samples = call.entry, None if draw is None else draw.samples
            drawn: tuple[Any, ...] = (None,) * 7
            if draw is not None:
                drawn = self._draws.number(draw.epoch), draw.epoch.number, draw.position, *draw.epoch.facts
            fqn, mode = entry.named.fqn, (phase, call.training_mode, entry.mode_matters)
            for index, (name, shape, dtype, stats, bad_row) in enumerate(call.fields):
                what = number, fqn.vpp_stage, fqn.name, name, *mode, shape, dtype, entry.layers.get(name)
                own = draw if samples is not None and shape[:1] == samples.shape else None
                values = batch_values(now(stats), now(bad_row), (call.drawn_rows or {}).get(name), own)
                rows.append(BatchRow._make((*what, *values, *drawn, None if index else samples)))
            if phase == TRAINING and call.tokens is not None and call.tokens.reader.are_tokens(call.tokens.name):
                tokens.append(token_row(number, fqn.vpp_stage, call.tokens, entry.pools))
        amounts = self._amounts[optimizer] = self._amounts.get(optimizer, {}) if first else {}
        _add_amounts(amounts, [own for own in zip(calls, draws, kinds, count(first)) if own[2] == TRAINING], tokens)
        if columns is not None:
            columns |= amounts
        return {"batches": rows, "tokens": tokens}

    def _trains(self, calls: list[_Call], draws: list[Draw | None], index: int) -> bool:
        call, draw, trained = calls[index], draws[index], self._training_loaders
        if draw is None or not trained or not call.gives_gradients:
            return call.gives_gradients and (call.training_mode or call.is_near_a_pass)
        # A second loader may join the training. Several of its batches in a row before one pass are not that.
        beside = *draws[max(index - 1, 0) : index], *draws[index + 1 : index + 2]
        is_alone = all(other is None or other.epoch is not draw.epoch or other is draw for other in beside)
        return self._draws.number(draw.epoch) in trained or (call.is_near_a_pass and is_alone)


def _add_amounts(amounts: dict[str, Any], calls: list[tuple[_Call, Draw | None, str, int]], tokens: list[Any]) -> None:
    """Add up the waits, samples and tokens of training calls. A batch that is given twice has its samples once."""
    sequences, counted = {row.call: row.sequences for row in tokens}, set[object]()
    for call, draw, _, number in calls:
        if call.wait_s is not None:
            amounts["data_wait_s"] = amounts.get("data_wait_s", 0.0) + call.wait_s
        batch = number if draw is None else (draw.serial,)
        if batch not in counted and (shape := call.fields[0][1]) and call.passes_before is None:
            counted.add(batch)
            drawn = None if draw is None or draw.samples is None else len(draw.samples)
            size = drawn if drawn is not None and drawn > 1 else sequences.get(number, shape[0])
            amounts["samples"] = amounts.get("samples", 0) + size
    if tokens:
        amounts["tokens"] = amounts.get("tokens", 0) + sum(row.seen for row in tokens)


def _facts(call: _Call, trains: bool) -> CallFacts:
    _, shape, dtype, stats, _ = next((own for own in call.fields if own[0] == "input_ids"), call.fields[0])
    if stats is None or len(shape) != 2 or dtype not in ("int64", "int32"):
        return CallFacts(trains, False, None, None)
    return CallFacts(trains, call.has_cache, shape, int(now(stats)[schema.CHECKSUM]))
