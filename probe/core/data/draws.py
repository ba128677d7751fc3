"""The batches that loaders have handed out, and which of them a model has been given.

The program may change a batch on its way, skip it, or fetch several ahead. A batch is taken to be a draw if a thousand
of its elements are the same, or if nothing else was drawn since the model's last call and its loader has never run
ahead. Where several draws are alike, it gets sample indices only if they all have the same.
"""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.data.access import DataAccess, Field
from trainprobe.core.data.batch_note import BatchNote
from trainprobe.core.lazy import Lazy, now, then, then_all

_MOST_AHEAD = 256
_MOST_LOADERS = 256
_ELEMENTS = 1024
MOST_FINGERPRINTS = 4  # of a batch's largest tensors


class LoaderFacts(NamedTuple):
    length: int | None
    batch_size: int | None
    shuffled: bool | None
    workers: int | None


@dataclass(eq=False)
class Epoch:
    """One run through a loader."""

    loader: Hashable
    number: int
    facts: LoaderFacts
    runs_ahead: bool = False
    keeps_order: bool = False  # whether its batches are known to have the samples in the order of their indices
    indices: dict[int, Any] = field(default_factory=dict)  # of the batches that workers are making, by position


class Draw(NamedTuple):
    serial: int
    thread: int
    epoch: Epoch
    position: int
    samples: Int64s | None
    shapes: Sequence[tuple[int, ...]]  # of its tensors
    numel: int  # of the largest
    fingerprints: Collection[int]  # of the tensors of that size
    tensors: Sequence[Callable[[], Any]]  # held weakly
    wait_s: float = 0.0  # for which the loader kept its caller waiting
    is_unchanged: Lazy[bool] = False  # whether the model was given one of those as it was drawn

    def sample_in(self, row: int, drawn_row: int | None) -> int | None:
        """Return the index of the sample in that row of the model's batch, which may be known in the loader's order."""
        if self.samples is None or len(self.samples) == 1:
            return None if self.samples is None else int(self.samples[0])
        if not self.epoch.keeps_order or (drawn_row is None and not now(self.is_unchanged)):
            return None
        return int(self.samples[row if drawn_row is None else drawn_row])


def bad_row_as_drawn(draw: Lazy[Draw | None], numel: int, access: DataAccess) -> int | None:
    """The first row with NaN or Inf in a drawn tensor of that size. The program may have reordered them since."""
    for tensor in [reference() for reference in draw.tensors] if isinstance(draw, Draw) else ():
        if tensor is not None and access.is_on_host(tensor):
            one = access.field("", tensor)
            if (
                one.is_float
                and math.prod(one.shape) == numel
                and (row := now(access.first_nonfinite_row(one))) is not None
            ):
                return row
    return None


def stride_for(numel: int) -> int:
    return numel // _ELEMENTS | 1


def fingerprint(elements: Any) -> int:
    return hash(elements.tobytes())


def _tells_apart(elements: Any) -> bool:
    """Padding and masks are alike in many batches."""
    low, high = elements.min(), elements.max()
    return bool(low != high) and (elements.dtype.kind == "f" or (low, high) != (0, 1))


def _may_come_from(shapes: Sequence[tuple[int, ...]], given: Field) -> bool:
    """It may have been scaled, reshaped, cropped or shifted. A GAN's noise has only the batch size in common."""
    own = given.shape
    if own in shapes:
        return True
    kept = 2 if given.is_float else 1  # samples and channels, or samples of tokens
    return any(
        math.prod(shape) == math.prod(own) or (len(shape) == len(own) > kept and shape[:kept] == own[:kept])
        for shape in shapes
    )


class DrawLog:
    """One for each framework. It holds no tensor."""

    def __init__(self) -> None:
        self.recent: deque[Draw] = deque(maxlen=_MOST_AHEAD)
        self._serials = itertools.count(1)
        self.notes: list[BatchNote] = []  # of the sessions that watch the loaders
        self._starts: dict[Hashable, int] = {}

    def begin(self, loader: Hashable, position: int, facts: LoaderFacts) -> Epoch:
        """`position` is that of the first batch that is seen."""
        number = self._starts[loader] = self._starts.pop(loader, -1) + 1
        if len(self._starts) > _MOST_LOADERS:
            del self._starts[next(iter(self._starts))]
        epoch = Epoch(loader, number, facts)
        epoch.runs_ahead = position > 0  # the batches before may still be on their way
        return epoch

    def add(self, *fields: Any) -> None:
        """Those of a `Draw`, from `epoch` on."""
        self.recent.append(Draw(next(self._serials), threading.get_ident(), *fields))

    def clear(self) -> None:
        self.recent.clear()
        self._starts.clear()


class DrawMatcher:
    def __init__(self, log: DrawLog, access: DataAccess) -> None:
        self._log, self._access = log, access
        self._seen = self._matched = 0  # serials
        self._numbers: dict[Hashable, int] = {}
        self._count = itertools.count()
        self.waited_s: float | None = None  # for the draws since the model's last call. None until there is a loader

    def skip(self) -> None:
        """The model has been called with a batch that is not recorded."""
        self._fresh()

    def match(self, fields: Sequence[Field]) -> Lazy[Draw | None]:
        if not (recent := self._log.recent):
            return None
        fresh = self._fresh()
        only = fresh[0] if len(fresh) == 1 and not fresh[0].epoch.runs_ahead else None
        only = only if only is not None and any(map(partial(_may_come_from, only.shapes), fields)) else None
        sizes = {draw.numel for draw in list(recent)} if only is None else {only.numel}
        fitting = [(numel, one) for one in fields if (numel := math.prod(one.shape)) in sizes and numel]
        numels, elements = list[int](), list[Any]()
        for numel, one in fitting[: MOST_FINGERPRINTS if only is None else 1]:
            with contextlib.suppress(TypeError, ValueError):
                elements.append(self._access.values(one.tensor, stride_for(numel)))
                numels.append(numel)
        if only is None:
            return then_all(partial(self._alike, list(recent), numels), *elements)
        is_unchanged = then(elements[0], lambda known: fingerprint(known) in only.fingerprints) if elements else False
        if is_unchanged is False and elements and (earlier := self._alike(list(recent), numels, *elements)):
            return earlier  # the program replays it
        self._matched = only.serial
        return only._replace(is_unchanged=is_unchanged)

    def number(self, epoch: Epoch) -> int:
        """Of its loader."""
        if epoch.loader not in self._numbers:
            if len(self._numbers) >= _MOST_LOADERS:
                del self._numbers[next(iter(self._numbers))]
            self._numbers[epoch.loader] = next(self._count)
        return self._numbers[epoch.loader]

    def _fresh(self) -> list[Draw]:
        recent, thread = self._log.recent, threading.get_ident()
        self.waited_s = 0.0 if recent else None
        if not recent or recent[-1].serial <= self._seen:
            return []
        last = recent[-1]
        fresh = [last] if last.serial == self._seen + 1 else [d for d in list(recent) if d.serial > self._seen]
        self._seen, self.waited_s = last.serial, sum([draw.wait_s for draw in fresh if draw.thread == thread])
        for earlier, later in itertools.pairwise(fresh):
            later.epoch.runs_ahead |= earlier.epoch is later.epoch
        last.epoch.runs_ahead |= last.thread != thread
        return fresh

    def _alike(self, draws: list[Draw], numels: list[int], *fields: Any) -> Draw | None:
        """Return the draw that has those elements. Workers may hand out equal ones: then the first unused."""
        alike: list[Draw] | None = None
        for numel, elements in zip(numels, fields, strict=True):
            wanted = fingerprint(elements)
            own = [draw for draw in draws if wanted in draw.fingerprints and draw.numel == numel]
            if own and _tells_apart(elements):
                alike = own if alike is None else [draw for draw in alike if wanted in draw.fingerprints]
        if not alike:
            return None
        found = next((draw for draw in alike if draw.serial > self._matched), alike[-1])
        self._matched = max(self._matched, found.serial)
        has_own_samples = found.samples is not None and all(
            draw.samples is not None and np.array_equal(draw.samples, found.samples) for draw in alike
        )
        return found._replace(samples=found.samples if has_own_samples else None, is_unchanged=True)
