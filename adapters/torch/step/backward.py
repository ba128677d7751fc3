"""Counts backward passes, finds which of them reach the update, and detects when a step's work begins.

A Python hook on every parameter would cost as much as the rest of the probe, so only a few parameters carry hooks. They
run around the accumulation of a gradient, outside any compiled graph, and are neither pickled nor copied.
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trainprobe.adapters.common.call_stack import call_site
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.device.tensors import is_in_memory, is_wrapper, local_part
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer, gradients_of
from trainprobe.core import schema
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.grad import GradMonitor
from trainprobe.core.pause import PAUSE
from trainprobe.core.plan.record import UNSTORED_GRAD, StepRecord
from trainprobe.core.runtime.recorder import Recorder

_WATCHED_PARAMETERS = 8
_INSPECTED_PARAMETERS = 3  # of the watched ones; few, since on a device each look at a gradient is a kernel launch
# Gradient values are checked for this many steps after the start, and after a pass has found a gradient in place. In a
# loop that creates new gradients for each step, looking at their storages is enough.
_VALUE_CHECK_STEPS = 3
_SAMPLED_ELEMENTS = 32
_MAX_INSPECTED_PASSES = 10_000
_COLUMNS = "passes_kept", "passes_discarded", "grads_carried"
_nodes_made = _compat.next_sequence_number or int  # it grows by one for each operation that autograd records
_parameter, _contents = attrgetter("parameter"), attrgetter("contents")

# Whether the gradient was nonzero before a pass and after it, and where in the program the pass was started.
_Pass = tuple[Lazy[bool], Lazy[bool], object]
# One parameter's passes, whether its gradient is nonzero at the update, and whether it is still in the same storage.
_Evidence = tuple[Sequence[_Pass], Lazy[bool], bool]


def _any_nonzero(values: Callable[[], Any]) -> bool:
    """Return whether a lazily fetched array has any nonzero element."""
    return bool(values().any())


def _stored_elements(gradient: Any) -> torch.Tensor | None:
    """Return a gradient's stored elements as a plain tensor, or None if they cannot be read in place."""
    if gradient is None or is_wrapper(gradient := local_part(gradient)):
        return None
    with _compat.without_function_modes():
        if gradient.layout != torch.strided and not gradient.is_mkldnn:
            gradient = _compat.sparse_values(gradient)
        return gradient.detach() if is_in_memory(gradient) else None


def _pass_outcome(
    passes: Sequence[_Pass], has_gradient: Lazy[bool], is_same_storage: bool, has_stepped: bool
) -> tuple[Any, ...] | None:
    """Work out from one parameter's passes how many reach the update and how many were discarded.

    The third value says whether a gradient was carried over from the last step. Return `()` if the program set the
    gradient itself, and None if the passes do not show the answer.
    """
    kept = discarded = 0
    carried = filled = False
    last_site: object = None
    for index, (nonzero_before, nonzero_after, site) in enumerate(passes):
        if now(nonzero_before):
            carried |= not index and has_stepped
        elif filled or carried:
            # A pass from elsewhere in the program has a purpose of its own: SAM, a GAN, an attack on the input.
            discarded += kept if site is not None and site == last_site else 0
            kept, carried = 0, False
        kept, filled, last_site = kept + 1, now(nonzero_before) or now(nonzero_after), site
    if not filled:
        return None
    return (
        (0, kept + discarded, False) if not now(has_gradient) else (kept, discarded, carried) if is_same_storage else ()
    )


def _majority_outcome(
    evidence: list[_Evidence], has_stepped: bool, blocks: list[Any], checked_values: bool
) -> dict[str, Any]:
    """Return the columns `_COLUMNS` (passes kept, passes discarded, gradients carried) that most parameters show.

    `blocks` are the step's statistics. `checked_values` says that the evidence rests on some elements' values.
    """
    votes = [
        outcome
        for parameter_evidence in evidence
        if (outcome := _pass_outcome(*parameter_evidence, has_stepped)) is not None
    ]
    gradients = [now(stats) for _, scope, _, stats in blocks if scope in (schema.GRAD, UNSTORED_GRAD)]
    if gradients and not any((stats[schema.ZEROS] < stats[schema.NUMEL]).any() for stats in gradients):
        # All gradients are zero: they were zeroed in place, or were zero anyway.
        votes = [outcome for outcome in votes if checked_values or outcome[:1] == (0,)]
    elif gradients or any(outcome[:1] != (0,) for outcome in votes):  # if only some are zeroed, the passes still count
        votes = [outcome for outcome in votes if outcome[:1] != (0,)]
    return dict(zip(_COLUMNS, max(votes, key=votes.count, default=()), strict=False))


def _spread_indices(length: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `length`, with the first and the last."""
    count = min(length, most)
    return [number * (length - 1) // max(count - 1, 1) for number in range(count)]


class _NodeCounts(threading.local):
    """Holds a thread's count of autograd nodes at the last step, and its estimate of the nodes in one pass."""

    at_mark = 0
    per_pass = 0.0


class _ParameterWatch:
    """Counts one parameter's backward passes since the last step.

    The few with the lowest `priority` numbers also inspect the gradient around each pass.
    """

    observed_passes: tuple[_Pass, ...] = ()
    _had_gradient: Lazy[bool] = False
    # This refers to the gradient's storage, since a weak reference to a tensor makes `swap_tensors`, and so
    # `Module.to`, raise. Python's own weak reference to a storage crashes PyTorch 2.1.
    _storage: StorageWeakRef | None = None

    def __init__(self, watch: "BackwardWatch", parameter: torch.Tensor, priority: int) -> None:
        self._watch, self.parameter, self.priority, self.passes = watch, parameter, priority, watch.passes
        self.contents = _compat.contents_id(parameter)  # `swap_tensors` leaves the hooks on the old contents
        before = partial(_ParameterWatch._before_accumulation, self) if priority < _INSPECTED_PARAMETERS else None
        self.close = patches.BACKWARD_HOOKS.apply(parameter, before, self._after_accumulation)

    def _inspect_gradient(self, at_values: bool) -> tuple[Lazy[bool], torch.UntypedStorage | None]:
        """Return whether the parameter has a gradient, and the gradient's storage.

        With `at_values`, one of a few sampled elements must also be nonzero. A parameter whose gradient is zero in all
        of those has no vote.
        """
        gradient: Any = self.parameter.grad
        if not at_values and type(gradient) is torch.Tensor and gradient.layout == torch.strided:
            return True, gradient.untyped_storage()
        if (gradient := _stored_elements(gradient)) is None:
            return False, None
        with _compat.without_function_modes():
            if not at_values:
                return True, gradient.untyped_storage()
            sample = gradient.reshape(-1)[:: gradient.numel() // _SAMPLED_ELEMENTS | 1]
            fetch = self._watch.reader.kernels.fetcher(sample)
            return any(sample.tolist()) if fetch is None else partial(
                _any_nonzero, fetch(sample)
            ), gradient.untyped_storage()

    def _before_accumulation(self, _: torch.Tensor) -> None:
        """Note whether the parameter already has a nonzero gradient, just before a pass adds to it."""
        self._had_gradient, watch = False, self._watch
        # Compiled autograd traces hooks, and its passes go unseen.
        if self.parameter.grad is not None and not _compat.is_compiling() and not PAUSE.is_on:
            watch.value_check_steps = _VALUE_CHECK_STEPS
            with watch.recorder:
                self._had_gradient = watch.can_inspect() and self._inspect_gradient(True)[0]

    def _after_accumulation(self, parameter: torch.Tensor) -> None:
        """Count a backward pass that has reached this parameter, and inspect the gradient if that is due."""
        if _compat.is_traced_by_dynamo() or PAUSE.is_on:
            return
        watch = self._watch
        try:
            self.passes += 1
            if self.passes > watch.passes:
                watch.begin_pass(self.passes)
            watch.recorder.last_gradient = time.perf_counter()
            if watch.recorder.clock is not None:
                watch.recorder.clock.gradient_made()
            if watch.inspects_pass and self.priority < (_INSPECTED_PARAMETERS if watch.value_check_steps else 1):
                nonzero_after, storage = self._inspect_gradient(
                    watch.value_check_steps > 0 and self._had_gradient is not True
                )
                self.observed_passes += ((self._had_gradient, nonzero_after, watch.site),)
                self._storage = None if storage is None else StorageWeakRef(storage)
        except own_faults() as error:
            watch.recorder.failed(error)

    def evidence(self, checks_values: bool) -> _Evidence:
        """Return the passes seen, whether there is a gradient, and whether it is in the storage the last pass left."""
        has_gradient, storage = self._inspect_gradient(checks_values)
        is_same_storage = storage is not None and getattr(self._storage, "cdata", None) == _compat.contents_id(storage)
        return self.observed_passes, has_gradient, is_same_storage


class BackwardWatch:
    """Follows one optimizer's backward passes, through gradient hooks on a few of its parameters."""

    def __init__(self, view: TorchOptimizer, recorder: Recorder, on_pass: Callable[[], bool]) -> None:
        """Hook the parameters. `on_pass` is called as each pass begins, and returns whether a closure runs it."""
        self._view, self.reader, self.recorder, self._on_pass = view, view.reader, recorder, on_pass
        self._watched_params: list[_ParameterWatch] = []
        self.passes = 0  # since the last step
        self.site: object = None  # where the latest pass came from
        self.has_stepped = False
        self.inspects_pass = False  # whether the latest pass is inspected
        self.value_check_steps = _VALUE_CHECK_STEPS
        self._evidence: list[_Evidence] = []
        self._marks = self._passes_at_mark = 0
        self._nodes = _NodeCounts()
        self._nodes.at_mark = _nodes_made()
        self._watched = view.model.parameters()
        self._hook_parameters(view.held())

    def can_inspect(self) -> bool:
        """Return whether gradients may be inspected: they add up in `grad`, the step is due, and no capture runs."""
        return self._view.follows_passes and self.recorder.due and not self.reader.capturing()

    def _has_lost_hooks(self) -> bool:
        """Return whether `swap_tensors` has replaced a watched parameter's contents, which leaves its hooks behind."""
        return [*map(_compat.contents_id, map(_parameter, self._watched_params))] != [
            *map(_contents, self._watched_params)
        ]

    def _hook_parameters(self, parameters: Sequence[Any]) -> None:
        """Move the gradient hooks to a few evenly spaced trainable ones among `parameters`."""
        self.close()
        trainable = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
        watched = [trainable[index] for index in _spread_indices(len(trainable), _WATCHED_PARAMETERS)]
        # The first is often an embedding, whose gradient is mostly zeros.
        inspected = [
            len(watched) - 1 - index
            for index in _spread_indices(len(watched) - (len(watched) > _INSPECTED_PARAMETERS), _INSPECTED_PARAMETERS)
        ]
        self._watched_params = [
            _ParameterWatch(self, parameter, inspected.index(index) if index in inspected else _INSPECTED_PARAMETERS)
            for index, parameter in enumerate(watched)
        ]

    def close(self) -> None:
        """Remove the gradient hooks."""
        for parameter_watch in self._watched_params:
            parameter_watch.close()
        self._watched_params = []

    def begin_pass(self, passes: int) -> None:
        """Note that backward pass number `passes` of this step has begun, and where the program started it."""
        recorder = self.recorder
        recorder.pass_begins()
        self.passes, self.inspects_pass = passes, passes <= _MAX_INSPECTED_PASSES and self.can_inspect()
        # A closure's passes get no site, since the optimizer asked for them. The count of marks is part of the site,
        # since a pass before another optimizer's step was for that step.
        self.site = None if self._on_pass() else (self._marks, call_site(recorder.thread))

    def before_update(self) -> None:
        """Collect the state of the gradients just before the update, from the parameters that saw every pass.

        They vote later, since one gradient can be zero by chance.
        """
        self._evidence, record = [], self.recorder.record
        if record and self.passes and self._view.follows_passes and not self._view.decouples_gradients:
            checks_values = self.value_check_steps > 0 or GradMonitor.kind not in record.columns["monitors"]
            for parameter_watch in self._watched_params:
                if parameter_watch.observed_passes and len(parameter_watch.observed_passes) == self.passes:
                    self._evidence += (parameter_watch.evidence(checks_values),)

    def describe(self, record: StepRecord) -> None:
        """Add to the step's record how many backward passes it had, and how many were kept or discarded."""
        has_lost_hooks = self._has_lost_hooks()
        record.columns["backward_passes"] = (self._view.follows_passes and not has_lost_hooks and self.passes) or None
        if self._evidence and not has_lost_hooks:
            record.later += (
                (_majority_outcome, self._evidence, self.has_stepped, record.stats, self.value_check_steps > 0),
            )

    def reset(self) -> None:
        """Clear the counts for the next step, and move the hooks if the watched parameters are out of use."""
        missed, latest = True, self._view.model.latest
        for parameter_watch in self._watched_params:
            missed &= not (parameter_watch.priority == 0 and parameter_watch.passes)
            parameter_watch.passes, parameter_watch.observed_passes = 0, ()
        missed = missed or self._has_lost_hooks()
        self.value_check_steps = _VALUE_CHECK_STEPS if missed else self.value_check_steps - (self.value_check_steps > 0)
        self.passes, self._passes_at_mark, self._evidence, self.has_stepped = 0, 0, [], True
        if latest is not None and (missed or latest is not self._watched):  # watch parameters that are in use
            self._watched, held = latest, self._view.held()
            self._hook_parameters(
                [p for p, grad in zip(held, gradients_of(held), strict=True) if grad is not None] or held
            )

    def mark(self) -> None:
        """Note that a step has ended in this thread, and update the estimate of autograd nodes in a forward pass."""
        nodes = _nodes_made()
        if nodes > self._nodes.at_mark:
            nodes_per_pass = (nodes - self._nodes.at_mark) / (self.passes - self._passes_at_mark or 1)
            self._nodes.per_pass = min(nodes_per_pass, self._nodes.per_pass or nodes_per_pass)
        self._nodes.at_mark, self._passes_at_mark = nodes, self.passes
        self._marks += 1

    def busy(self) -> bool | None:
        """Return whether a forward or backward pass has run since the last step, or None if that is unclear.

        A forward pass shows in the number of new autograd nodes. A few may as well be a `loss.mean()` after the step.
        """
        if self.passes > self._passes_at_mark:
            return True
        new_nodes = _nodes_made() - self._nodes.at_mark
        return True if 0 < 0.75 * self._nodes.per_pass <= new_nodes else None if new_nodes else False

    def validation_pass_test(self) -> Callable[[], bool] | None:
        """Return a test, for the step's end, of whether the forward pass seen so far was no part of the step.

        It was not if each of the step's backward passes has had a forward pass since. Return None if a backward pass
        has already run.
        """
        if self.passes > self._passes_at_mark:
            return None
        nodes, passes, per_pass = _nodes_made(), self.passes, self._nodes.per_pass
        return lambda: _nodes_made() - nodes >= per_pass * max(self.passes - passes - 0.25, 0.75)
