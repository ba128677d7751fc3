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
_MOST_SEARCHES = 3  # repeated searches for the modules that take batches, after steps in which no batch was seen
_MOST_CALLS_OF_A_PASS = 4  # if more calls come before a backward pass, they are not all part of it
_passes_before = attrgetter("passes_before")


@dataclass(slots=True)
class _ModelCall:
    """One call of a model with a batch, kept until a step takes it."""

    entry: Entry
    gives_gradients: bool
    training_mode: bool
    draw: Lazy[Draw | None]
    fields: list[tuple[str, tuple[int, ...], str, Lazy[Int64s] | None, Lazy[int | None]]]
    drawn_rows: dict[str, int | None] | None = None  # by field, `bad_row` in the loader's order
    # backward passes so far, by optimizer. Set only if the input is another model's output
    passes_before: dict[str, int] | None = None
    tokens: TokenCall | None = None
    wait_s: float | None = None  # the time spent waiting for the DataLoader before this call
    has_cache: bool = False
    # whether a backward pass seems to have been for this call
    is_near_a_pass: bool = False
    # whether the call marks its DataLoader as one for training
    shows_a_training_loader: bool = False


@dataclass
class _EntrySearch:
    """The state of the search for the modules that take batches."""

    undo: Callable[[], None]
    steps_left: int = 0  # in which every module is watched
    searches_left: int = _MOST_SEARCHES
    optimizers: list[str] = field(default_factory=list)


class _ThreadState(threading.local):
    entry: Entry | None = None  # the entry whose call this thread is inside
    # that call's fields by their memory, during a search
    given: dict[Hashable, Field] | None = None
    looked_at: TokenCall | None = None  # the call under way, if the gradient of its logits is wanted
    has_outlasted_a_step = False  # happens if an interrupt has cut `leave` short


class DataMonitor(FeedMonitor):
    """Fills the tables `batches` and `tokens` with the model's inputs. Its `include` and `exclude` choose fields."""

    kind, order = "data", 60

    def module_access(self) -> ModuleAccess:
        raise NotImplementedError

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        """Start recording the batches that the framework's DataLoaders yield, and return their log."""
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._modules = self.module_access()
        self._entries, self._search = Entries(self._modules, self.access), _EntrySearch(lambda: None)
        self._draws = DrawMatcher(log := self.watch_loaders(undo), self.access)
        log.notes.append(context.batch_note)
        undo.callback(log.notes.remove, context.batch_note)
        self._totals: dict[str, dict[str, Any]] = {}  # by optimizer, the columns of `steps` that its calls add up to
        self._thread, self._lock = _ThreadState(), threading.RLock()
        self._waiting_calls: list[_ModelCall] = []
        self._calls_since_pass: list[_ModelCall] = []
        self._passes = self._passes_at_start = context.loop.passes()
        self._stored_counts: dict[str, int] = {}  # by optimizer, the calls of its coming step that have their rows
        # by optimizer, how many passes its last step kept, if it did not keep all
        self._kept_passes: dict[str, int | None] = {}
        self._training_loaders: dict[int, None] = {}
        self._has_trained = False  # since the last step
        undo.callback(context.latest.clear)
        undo.callback(lambda: self._search.undo())

    def arm(self, selection: Selection, due: bool) -> None:
        super().arm(selection, due)
        search, sources = self._search, self.context.sources()
        if due and search.optimizers != (labels := [source.label for source in sources]):
            search.optimizers = labels
            self._start_entry_search()

    def step_ended(self, optimizer: str) -> None:
        """Drop the optimizer's untaken calls, and advance or restart the search for the modules that take batches."""
        self._stored_counts.pop(optimizer, None)
        if self._waiting_calls:  # the step was not recorded, or the calls are another optimizer's
            with self._lock:
                self._waiting_calls = [call for call in self._waiting_calls if optimizer not in call.entry.optimizers]
        search, has_trained, self._has_trained = self._search, self._has_trained, False
        self.context.latest.clear()
        self._thread.has_outlasted_a_step = self._thread.entry is not None
        if search.steps_left:
            search.steps_left -= 1
            if not search.steps_left:
                self._watch_classes(self._entries.close())
        elif self.due and not has_trained and search.searches_left:
            search.searches_left -= 1
            self._start_entry_search()

    def _start_entry_search(self) -> None:
        """Watch every module for two steps of each optimizer, to find the modules that take batches."""
        self._entries.open(sources := self.context.sources())
        self._search.steps_left = 2 * len(sources)
        self._watch_classes(None)

    def _watch_classes(self, kinds: set[type] | None) -> None:
        """Watch the calls of modules of these classes, or of all if None, in place of those watched so far."""
        undo_earlier, self._search.undo = self._search.undo, self._modules.watch(kinds)
        undo_earlier()

    def watched(self, module: Any) -> Any:
        """Return the module if its calls should be passed to `enter`, and otherwise None."""
        entries, key = self._entries.found, id(module)
        if key in entries and entries[key][0]() is module:
            return module
        return module if self._entries.known and self._entries.named(module) is not None else None

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Begin a module's call, and record its batch if the module is an entry of the model.

        Return the entry, in which case `leave` must follow, or None.
        """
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
                    self._trace_inner_call(module, args, kwargs)
                    return None
                registered = entries.found.get(id(module))
                entry = (
                    registered[1]
                    if registered is not None and registered[0]() is module
                    else self._admit_as_entry(module, args, kwargs)
                )
                if entry is not None and self.due:
                    self._record_call(entry, module, args, kwargs)
                elif entry is not None:
                    self._draws.skip()
        except own_faults() as error:  # it is reported as a gap in the record
            self.context.loop.failed(self.kind, error)
            return None
        thread.entry = entry
        return entry

    def leave(self, frame: Any, result: Any) -> None:
        """End an entry's call, and hook the logits in its result if their gradient is wanted."""
        thread = self._thread
        tokens, thread.entry, thread.given, thread.looked_at = thread.looked_at, None, None, None
        if tokens is not None:
            self.watch_logits(tokens, result)

    def watch_logits(self, tokens: TokenCall, result: Any) -> None:
        """Have the backward pass store a summary of the logits' gradient in `tokens.pulls`."""
        try:
            with self.access.quietly():
                self.access.watch_pulls(result, lambda *pulls: setattr(tokens, "pulls", pulls))
        except own_faults() as error:  # it is reported as a gap in the record
            self.context.loop.failed(self.kind, error)

    def _first_tensor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return next((tensor for _, tensor in tensors_in([args, kwargs], self.access.tensor_type)), None)

    def _admit_as_entry(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        """Return a new entry for a module that the program calls directly, or None if it seems to take no batches."""
        named = self._entries.named(module)
        return None if named is None else self._entries.admit(module, named, self._first_tensor(args, kwargs))

    def _trace_inner_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Learn from a module call inside an entry which layers the batch's fields reach."""
        thread, named, first = self._thread, self._entries.named(module), self._first_tensor(args, kwargs)
        if named is not None and first is not None and thread.entry is not None and thread.given:
            self._entries.trace(thread.entry, thread.given, named, first)

    def _fields_of_call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Field]:
        """Return the tensors in a call's arguments that pass the filters, each named after its argument."""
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
                given
                for given in fields
                if (not include or matches([given.name], include)) and not matches([given.name], exclude)
            ]
        if fields[_MOST_FIELDS:]:
            self.context.loop.omit(
                entry.named.fqn.name, f"a batch has over {_MOST_FIELDS} tensors: the rest are left out"
            )
        return fields[:_MOST_FIELDS]

    def _record_call(self, entry: Entry, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Measure a call's batch, match it to a DataLoader's draw, and queue it for the next step."""
        access, fields = self.access, self._fields_of_call(entry, args, kwargs)
        if not fields or ((is_model_output := access.has_history(fields[0].tensor)) and not entry.is_root):
            return
        if self._waiting_calls and len(self._waiting_calls) >= MOST_WAITING:
            self.context.loop.store_without_step()
        mode = getattr(entry.named.module(), "training", True)
        call = _ModelCall(entry, access.gives_gradients(module), bool(mode), None, [self._measure(fields[0])])
        for given in fields[1:]:  # labels are often the input itself
            is_first_tensor = given.tensor is fields[0].tensor
            call.fields += ((given.name, *call.fields[0][1:]) if is_first_tensor else self._measure(given),)
        call.passes_before = self.context.loop.passes_of_each() if is_model_output else None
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
            self._waiting_calls += (call,)
            if call.gives_gradients:
                self._mark_calls_before_backward()
                self._calls_since_pass = [*self._calls_since_pass[-_MOST_CALLS_OF_A_PASS:], call]
                self._has_trained = True
        if call.gives_gradients:
            small_fields = [*filter(self._is_small_input, fields)] if self.context.latest.wants_fields else []
            self.context.latest.set(entry, small_fields, call.draw, call.drawn_rows is not None)
        if self._entries.known and call.gives_gradients:
            readable = (
                candidate for candidate, measured in zip(fields, call.fields, strict=True) if measured[3] is not None
            )
            self._thread.given = {
                access.memory_of(source.tensor): source for source in readable if not access.has_history(source.tensor)
            }
            if self._thread.given:
                self._entries.trace(entry, self._thread.given, entry.named, fields[0].tensor)

    def _read_tokens(self, call: _ModelCall, fields: list[Field]) -> None:
        """Copy a call's token arguments into `call.tokens`, and share them with the `loss` monitor."""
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
        """Return whether a field is small enough to copy to the host, and has no autograd history."""
        return math.prod(given.shape) <= MOST_FETCHED and not self.access.has_history(given.tensor)

    def _measure(self, given: Field) -> tuple[str, tuple[int, ...], str, Lazy[Int64s] | None, Lazy[int | None]]:
        """Return a field's name, shape, dtype, statistics and first row with NaN or Inf. The last two may be None."""
        try:
            stats = self.access.measure(given.tensor)
            is_suspect = given.is_float and (callable(stats) or stats[schema.NANS] or stats[schema.INFS])
            return (
                given.name,
                given.shape,
                given.dtype,
                stats,
                self.access.first_nonfinite_row(given) if is_suspect else None,
            )
        except (TypeError, ValueError, RuntimeError):  # the field's row gets null statistics
            return given.name, given.shape, given.dtype, None, None

    def _mark_calls_before_backward(self, has_stepped: bool = False) -> None:
        """Mark the latest calls with gradients as belonging to a backward pass, if one or a step has run since."""
        passes, calls = self.context.loop.passes(), self._calls_since_pass
        if calls and (passes != self._passes or has_stepped):
            calls[-1].is_near_a_pass = calls[-1].shows_a_training_loader = True
            for call in calls[:-1] if len(calls) <= _MOST_CALLS_OF_A_PASS else ():
                call.is_near_a_pass = call.training_mode == calls[-1].training_mode
                call.shows_a_training_loader = call.is_near_a_pass and passes <= self._passes_at_start + 3
            self._calls_since_pass = []
        self._passes = passes

    def take(self, optimizer: str, step: Step | None, is_last: bool) -> Rows | None:
        with self._lock:
            self._mark_calls_before_backward(has_stepped=step is not None)
            if self._search.optimizers[1:]:
                calls = self._take_calls_of(optimizer)
            else:
                calls, self._waiting_calls = self._waiting_calls, []
        first = self._stored_counts.get(optimizer, 0)
        self._stored_counts[optimizer] = first + len(calls)
        columns = None if step is None else step.moment.record.columns
        if not calls or not any(map(_passes_before, calls)):
            return partial(self._rows, calls, first, optimizer, columns) if calls or first else None
        passes = self.context.loop.passes_of_each().get(optimizer, 0)
        return lambda: self._rows(
            self._drop_calls_for_other_models(calls, optimizer, passes, columns), first, optimizer, columns
        )

    def _drop_calls_for_other_models(
        self, calls: list[_ModelCall], optimizer: str, passes: int, columns: Mapping[str, Any] | None
    ) -> list[_ModelCall]:
        """Return the calls without those that trained another model through this one, as a GAN trains its generator.

        Their gradients are no part of the update. `columns` are the step's, if there is one.
        """
        if columns is not None:
            kept_count = columns.get("passes_kept") if columns.get("passes_discarded") == 0 else None
            self._kept_passes[optimizer] = kept_count if kept_count != columns.get("backward_passes") else None
        if (kept_count := self._kept_passes.get(optimizer)) is None:
            return calls
        last = passes if columns is None else passes - kept_count
        return [call for call in calls if call.passes_before is None or call.passes_before.get(optimizer, 0) >= last]

    def _take_calls_of(self, optimizer: str) -> list[_ModelCall]:
        """Remove and return the waiting calls of the modules that this optimizer trains."""
        if len(self._search.optimizers) > len(sources := self.context.sources()):  # the program has dropped one
            self._entries.keep_optimizers([source.label for source in sources])
        calls = [call for call in self._waiting_calls if optimizer in call.entry.optimizers]
        self._waiting_calls = [call for call in self._waiting_calls if optimizer not in call.entry.optimizers]
        return calls

    def _rows(
        self, calls: list[_ModelCall], first: int, optimizer: str, columns: dict[str, Any] | None
    ) -> dict[str, list[Any]]:
        """Return the calls' rows of `batches` and `tokens`, numbered from `first`.

        If a step has followed the calls, add their samples, tokens and DataLoader waits to its `columns`.
        """
        draws, training_loaders = [now(call.draw) for call in calls], self._training_loaders
        for call, draw in zip(calls, draws, strict=True):
            if draw is not None and call.shows_a_training_loader:
                training_loaders[self._draws.number(draw.epoch)] = None
                if len(training_loaders) > MOST_WAITING:
                    del training_loaders[next(iter(training_loaders))]
        call_phases = phases(
            [_call_facts(call, self._is_training_call(calls, draws, index)) for index, call in enumerate(calls)]
        )
        rows, tokens = list[BatchRow](), list[Any]()
        for number, (call, draw, phase) in enumerate(zip(calls, draws, call_phases, strict=True), first):
            entry, samples = call.entry, None if draw is None else draw.samples
            loader_columns: tuple[Any, ...] = (None,) * 7
            if draw is not None:
                loader_columns = self._draws.number(draw.epoch), draw.epoch.number, draw.position, *draw.epoch.facts
            fqn, mode = entry.named.fqn, (phase, call.training_mode, entry.mode_matters)
            for index, (name, shape, dtype, stats, bad_row) in enumerate(call.fields):
                field_columns = number, fqn.vpp_stage, fqn.name, name, *mode, shape, dtype, entry.layers.get(name)
                field_draw = draw if samples is not None and shape[:1] == samples.shape else None
                values = batch_values(now(stats), now(bad_row), (call.drawn_rows or {}).get(name), field_draw)
                rows.append(BatchRow._make((*field_columns, *values, *loader_columns, None if index else samples)))
            if phase == TRAINING and call.tokens is not None and call.tokens.reader.are_tokens(call.tokens.name):
                tokens.append(token_row(number, fqn.vpp_stage, call.tokens, entry.pools))
        totals = self._totals[optimizer] = self._totals.get(optimizer, {}) if first else {}
        _add_to_totals(
            totals,
            [details for details in zip(calls, draws, call_phases, count(first)) if details[2] == TRAINING],
            tokens,
        )
        if columns is not None:
            columns |= totals
        return {"batches": rows, "tokens": tokens}

    def _is_training_call(self, calls: list[_ModelCall], draws: list[Draw | None], index: int) -> bool:
        """Return whether the call at `index` is training, judged by its gradients, its mode and its DataLoader."""
        call, draw, training_loaders = calls[index], draws[index], self._training_loaders
        if draw is None or not training_loaders or not call.gives_gradients:
            return call.gives_gradients and (call.training_mode or call.is_near_a_pass)
        # A second loader may join the training, but not with several batches in a row before one backward pass.
        neighbours = *draws[max(index - 1, 0) : index], *draws[index + 1 : index + 2]
        is_alone = all(other is None or other.epoch is not draw.epoch or other is draw for other in neighbours)
        return self._draws.number(draw.epoch) in training_loaders or (call.is_near_a_pass and is_alone)


def _add_to_totals(
    totals: dict[str, Any], calls: list[tuple[_ModelCall, Draw | None, str, int]], tokens: list[Any]
) -> None:
    """Add the DataLoader waits, samples and tokens of training calls to `totals`. A repeated batch counts its samples
    once.
    """
    sequences, counted = {row.call: row.sequences for row in tokens}, set[object]()
    for call, draw, _, number in calls:
        if call.wait_s is not None:
            totals["data_wait_s"] = totals.get("data_wait_s", 0.0) + call.wait_s
        batch = number if draw is None else (draw.serial,)
        if batch not in counted and (shape := call.fields[0][1]) and call.passes_before is None:
            counted.add(batch)
            drawn = None if draw is None or draw.samples is None else len(draw.samples)
            size = drawn if drawn is not None and drawn > 1 else sequences.get(number, shape[0])
            totals["samples"] = totals.get("samples", 0) + size
    if tokens:
        totals["tokens"] = totals.get("tokens", 0) + sum(row.seen for row in tokens)


def _call_facts(call: _ModelCall, trains: bool) -> CallFacts:
    """Return the facts that decide a call's phase, from its `input_ids` or else its first field."""
    _, shape, dtype, stats, _ = next(
        (measured for measured in call.fields if measured[0] == "input_ids"), call.fields[0]
    )
    if stats is None or len(shape) != 2 or dtype not in ("int64", "int32"):
        return CallFacts(trains, False, None, None)
    return CallFacts(trains, call.has_cache, shape, int(now(stats)[schema.CHECKSUM]))
