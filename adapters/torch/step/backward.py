"""Following backward passes: how many there are, which of them reach the step, and when a step's work begins.

A Python hook on every parameter would cost as much as the rest of the probe, so a few carry hooks. They run
around the accumulation of a gradient, outside any compiled graph, and are neither pickled nor copied.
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

_WATCHED = 8
_INSPECTED = 3  # of those, since on a device each look at a gradient is a launch
# Values are looked at for so many steps after the start, and after a pass has found a gradient in place. A loop that
# makes its gradients anew for each step shows enough in their storages.
_CAREFUL_STEPS = 3
_ELEMENTS = 32
_MOST_PASSES = 10_000
_COLUMNS = "passes_kept", "passes_discarded", "grads_carried"
_nodes_made = _compat.next_sequence_number or int  # it grows by one for each operation that autograd records
_parameter, _contents = attrgetter("parameter"), attrgetter("contents")

# Whether the gradient held something before a pass and after it, and where the pass came from.
_Pass = tuple[Lazy[bool], Lazy[bool], object]
# One parameter's passes, whether its gradient holds something at the update, and whether that is in the same memory.
_Evidence = tuple[Sequence[_Pass], Lazy[bool], bool]


def _any(values: Callable[[], Any]) -> bool:
    return bool(values().any())


def _elements(gradient: Any) -> torch.Tensor | None:
    """The stored elements of a gradient, as a plain tensor. None if it has none that can be looked at in place."""
    if gradient is None or is_wrapper(gradient := local_part(gradient)):
        return None
    with _compat.without_function_modes():
        if gradient.layout != torch.strided and not gradient.is_mkldnn:
            gradient = _compat.sparse_values(gradient)
        return gradient.detach() if is_in_memory(gradient) else None


def _outcome(passes: Sequence[_Pass], holds: Lazy[bool], is_same: bool, has_stepped: bool) -> tuple[Any, ...] | None:
    """Return the values of `_COLUMNS`, or none if the program set the gradient. None says that it cannot be told."""
    kept = discarded = 0
    carried = filled = False
    last_site: object = None
    for index, (adds, fills, site) in enumerate(passes):
        if now(adds):
            carried |= not index and has_stepped
        elif filled or carried:
            # A pass from elsewhere in the program has a purpose of its own: SAM, a GAN, an attack on the input.
            discarded += kept if site is not None and site == last_site else 0
            kept, carried = 0, False
        kept, filled, last_site = kept + 1, now(adds) or now(fills), site
    if not filled:
        return None
    return (0, kept + discarded, False) if not now(holds) else (kept, discarded, carried) if is_same else ()


def _commonest(evidence: list[_Evidence], has_stepped: bool, blocks: list[Any], has_looked: bool) -> dict[str, Any]:
    """`blocks` are the step's statistics. `has_looked` says that the evidence rests on some elements' values."""
    votes = [outcome for own in evidence if (outcome := _outcome(*own, has_stepped)) is not None]
    gradients = [now(stats) for _, scope, _, stats in blocks if scope in (schema.GRAD, UNSTORED_GRAD)]
    if gradients and not any((stats[schema.ZEROS] < stats[schema.NUMEL]).any() for stats in gradients):
        # They were wiped in place, or zero anyway.
        votes = [outcome for outcome in votes if has_looked or outcome[:1] == (0,)]
    elif gradients or any(outcome[:1] != (0,) for outcome in votes):  # a program that wipes only some holds them still
        votes = [outcome for outcome in votes if outcome[:1] != (0,)]
    return dict(zip(_COLUMNS, max(votes, key=votes.count, default=()), strict=False))


def _spread(length: int, most: int) -> list[int]:
    """Return evenly spaced indices, with the first and the last."""
    count = min(length, most)
    return [number * (length - 1) // max(count - 1, 1) for number in range(count)]


class _Nodes(threading.local):
    at_mark = 0
    per_pass = 0.0


class _Sentinel:
    """Counts one parameter's passes since the last step. The first few in `rank` also follow its gradient."""

    seen: tuple[_Pass, ...] = ()
    _adds: Lazy[bool] = False
    # Not the gradient itself: a weak reference to a tensor makes `swap_tensors`, and so `Module.to`, raise.
    # Python's own weak reference to a storage crashes PyTorch 2.1.
    _storage: StorageWeakRef | None = None

    def __init__(self, watch: "BackwardWatch", parameter: torch.Tensor, rank: int) -> None:
        self._watch, self.parameter, self.rank, self.passes = watch, parameter, rank, watch.passes
        self.contents = _compat.contents_id(parameter)  # `swap_tensors` leaves the hooks with the old ones
        before = partial(_Sentinel._before, self) if rank < _INSPECTED else None
        self.close = patches.BACKWARD_HOOKS.apply(parameter, before, self._after)

    def _look(self, at_values: bool) -> tuple[Lazy[bool], torch.UntypedStorage | None]:
        """Return whether the gradient holds something, and its storage.

        That is judged by a few elements. A parameter whose gradient is zero in those has no say.
        """
        gradient: Any = self.parameter.grad
        if not at_values and type(gradient) is torch.Tensor and gradient.layout == torch.strided:
            return True, gradient.untyped_storage()
        if (gradient := _elements(gradient)) is None:
            return False, None
        with _compat.without_function_modes():
            if not at_values:
                return True, gradient.untyped_storage()
            few = gradient.reshape(-1)[:: gradient.numel() // _ELEMENTS | 1]
            fetch = self._watch.reader.kernels.fetcher(few)
            return any(few.tolist()) if fetch is None else partial(_any, fetch(few)), gradient.untyped_storage()

    def _before(self, _: torch.Tensor) -> None:
        self._adds, watch = False, self._watch
        # Compiled autograd traces hooks, and its passes go unseen.
        if self.parameter.grad is not None and not _compat.is_compiling() and not PAUSE.is_on:
            watch.careful_steps = _CAREFUL_STEPS
            with watch.recorder:
                self._adds = watch.can_inspect() and self._look(True)[0]

    def _after(self, parameter: torch.Tensor) -> None:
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
            if watch.inspects_pass and self.rank < (_INSPECTED if watch.careful_steps else 1):
                fills, storage = self._look(watch.careful_steps > 0 and self._adds is not True)
                self.seen += ((self._adds, fills, watch.site),)
                self._storage = None if storage is None else StorageWeakRef(storage)
        except own_faults() as error:
            watch.recorder.failed(error)

    def evidence(self, is_careful: bool) -> _Evidence:
        holds, storage = self._look(is_careful)
        is_same = storage is not None and getattr(self._storage, "cdata", None) == _compat.contents_id(storage)
        return self.seen, holds, is_same


class BackwardWatch:
    def __init__(self, view: TorchOptimizer, recorder: Recorder, on_pass: Callable[[], bool]) -> None:
        """`on_pass` is called as each begins, and says whether it comes from a closure of the optimizer's."""
        self._view, self.reader, self.recorder, self._on_pass = view, view.reader, recorder, on_pass
        self._sentinels: list[_Sentinel] = []
        self.passes = 0  # since the last step
        self.site: object = None  # where the latest pass came from
        self.has_stepped = False
        self.inspects_pass = False  # the latest
        self.careful_steps = _CAREFUL_STEPS
        self._evidence: list[_Evidence] = []
        self._marks = self._passes_at_mark = 0
        self._nodes = _Nodes()
        self._nodes.at_mark = _nodes_made()
        self._watched = view.model.parameters()
        self._watch(view.held())

    def can_inspect(self) -> bool:
        return self._view.follows_passes and self.recorder.due and not self.reader.capturing()

    def _is_blinded(self) -> bool:
        return [*map(_compat.contents_id, map(_parameter, self._sentinels))] != [*map(_contents, self._sentinels)]

    def _watch(self, parameters: Sequence[Any]) -> None:
        self.close()
        able = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
        watched = [able[index] for index in _spread(len(able), _WATCHED)]
        # The first is often an embedding, whose gradient is mostly zeros.
        inspected = [
            len(watched) - 1 - index for index in _spread(len(watched) - (len(watched) > _INSPECTED), _INSPECTED)
        ]
        self._sentinels = [
            _Sentinel(self, parameter, inspected.index(index) if index in inspected else _INSPECTED)
            for index, parameter in enumerate(watched)
        ]

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.close()
        self._sentinels = []

    def begin_pass(self, passes: int) -> None:
        recorder = self.recorder
        recorder.pass_begins()
        self.passes, self.inspects_pass = passes, passes <= _MOST_PASSES and self.can_inspect()
        # A closure's passes are the optimizer's own affair. One before another optimizer's step was for that step.
        self.site = None if self._on_pass() else (self._marks, call_site(recorder.thread))

    def before_update(self) -> None:
        """Ask the parameters that saw every pass. Most must agree, since one gradient can be zero by chance."""
        self._evidence, record = [], self.recorder.record
        if record and self.passes and self._view.follows_passes and not self._view.decouples_gradients:
            is_careful = self.careful_steps > 0 or GradMonitor.kind not in record.columns["monitors"]
            for sentinel in self._sentinels:
                if sentinel.seen and len(sentinel.seen) == self.passes:
                    self._evidence += (sentinel.evidence(is_careful),)

    def describe(self, record: StepRecord) -> None:
        is_blinded = self._is_blinded()
        record.columns["backward_passes"] = (self._view.follows_passes and not is_blinded and self.passes) or None
        if self._evidence and not is_blinded:
            record.later += ((_commonest, self._evidence, self.has_stepped, record.stats, self.careful_steps > 0),)

    def reset(self) -> None:
        missed, latest = True, self._view.model.latest
        for sentinel in self._sentinels:
            missed &= not (sentinel.rank == 0 and sentinel.passes)
            sentinel.passes, sentinel.seen = 0, ()
        missed = missed or self._is_blinded()
        self.careful_steps = _CAREFUL_STEPS if missed else self.careful_steps - (self.careful_steps > 0)
        self.passes, self._passes_at_mark, self._evidence, self.has_stepped = 0, 0, [], True
        if latest is not None and (missed or latest is not self._watched):  # watch parameters that are in use
            self._watched, held = latest, self._view.held()
            self._watch([p for p, grad in zip(held, gradients_of(held), strict=True) if grad is not None] or held)

    def mark(self) -> None:
        nodes = _nodes_made()
        if nodes > self._nodes.at_mark:
            latest = (nodes - self._nodes.at_mark) / (self.passes - self._passes_at_mark or 1)
            self._nodes.per_pass = min(latest, self._nodes.per_pass or latest)
        self._nodes.at_mark, self._passes_at_mark = nodes, self.passes
        self._marks += 1

    def busy(self) -> bool | None:
        """A forward pass shows in the operations recorded. A few may as well be a `loss.mean()` after the step."""
        if self.passes > self._passes_at_mark:
            return True
        made = _nodes_made() - self._nodes.at_mark
        return True if 0 < 0.75 * self._nodes.per_pass <= made else None if made else False

    def doubt_of_forward_pass(self) -> Callable[[], bool] | None:
        """It was none of the step's if each of the step's backward passes has had a forward pass since."""
        if self.passes > self._passes_at_mark:
            return None
        nodes, passes, per_pass = _nodes_made(), self.passes, self._nodes.per_pass
        return lambda: _nodes_made() - nodes >= per_pass * max(self.passes - passes - 0.25, 0.75)
