"""The batches that loaders have handed out, and which of them a model has been given.

The program may change a batch on its way, skip it, or fetch several ahead. A batch is taken to be a draw if a few of
its elements are the same, or if nothing else was drawn since the model's last call and its loader has never run ahead.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from trainprobe.core.arrays import Int64s
from trainprobe.core.data.access import DataAccess, Field
from trainprobe.core.lazy import Lazy, now, then

_MOST_AHEAD = 256
_MOST_LOADERS = 256
_ELEMENTS = 16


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
    indices: dict[int, Any] = field(default_factory=dict)  # of the batches that workers are making, by position


class Draw(NamedTuple):
    serial: int
    thread: int
    epoch: Epoch
    position: int
    samples: Int64s | None
    shapes: Sequence[tuple[int, ...]]  # of its tensors
    numel: int  # of the largest
    elements: bytes  # a few of that tensor's
    tensors: Sequence[Callable[[], Any]]  # held weakly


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

    def skip(self) -> None:
        """The model has been called with a batch that is not recorded."""
        self._fresh()

    def match(self, fields: Sequence[Field]) -> Lazy[Draw | None]:
        if not (recent := self._log.recent):
            return None
        fresh = self._fresh()
        only = fresh[0] if len(fresh) == 1 and not fresh[0].epoch.runs_ahead else None
        only = only if only is not None and any(map(partial(_may_come_from, only.shapes), fields)) else None
        for one in fields:
            numel = math.prod(one.shape)
            if only is not None and (numel != only.numel or not self._access.is_on_host(one.tensor)):
                continue
            if numel and (only is not None or any(draw.numel == numel for draw in list(recent))):
                try:
                    elements = self._access.values(one.tensor, stride_for(numel))
                except (TypeError, ValueError):
                    continue
                if only is None:
                    return then(elements, partial(self._alike, list(recent), numel))
                known: Any = now(elements)
                if known.tobytes() != only.elements and (earlier := self._alike(list(recent), numel, known)):
                    return earlier  # the program replays it
                break
        self._matched = self._matched if only is None else only.serial
        return only

    def number(self, epoch: Epoch) -> int:
        """Of its loader."""
        if epoch.loader not in self._numbers:
            if len(self._numbers) >= _MOST_LOADERS:
                del self._numbers[next(iter(self._numbers))]
            self._numbers[epoch.loader] = next(self._count)
        return self._numbers[epoch.loader]

    def _fresh(self) -> list[Draw]:
        recent, thread = self._log.recent, threading.get_ident()
        if not recent or recent[-1].serial <= self._seen:
            return []
        last = recent[-1]
        fresh = [last] if last.serial == self._seen + 1 else [d for d in list(recent) if d.serial > self._seen]
        self._seen = last.serial
        for earlier, later in itertools.pairwise(fresh):
            later.epoch.runs_ahead |= earlier.epoch is later.epoch
        last.epoch.runs_ahead |= last.thread != thread
        return fresh

    def _alike(self, draws: list[Draw], numel: int, elements: Any) -> Draw | None:
        """Of several, the first that has not been used: workers may hand out equal batches."""
        wanted = elements.tobytes()
        alike = [draw for draw in draws if draw.elements == wanted and draw.numel == numel]
        found = next((draw for draw in alike if draw.serial > self._matched), alike[-1] if alike else None)
        if found is None or (len(alike) > 1 and (elements == elements[0]).all()):  # padding tells nothing apart
            return None
        self._matched = max(self._matched, found.serial)
        return found
