"""Records the batches that DataLoaders yield ("draws"), and matches each input of a model to one of them.

The program may change a batch on its way, skip it, or prefetch several. An input is taken to be a draw if a thousand of
its elements are the same, or if nothing else was drawn since the model's last call and its loader has never run ahead.
Where several draws are alike, the input gets sample indices only if they all have the same.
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

_MOST_RECENT_DRAWS = 256
_MOST_LOADERS = 256
_FINGERPRINT_ELEMENTS = 1024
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
    # whether the program has fetched batches ahead of the one that the model is given
    runs_ahead: bool = False
    keeps_order: bool = False  # whether its batches are known to have the samples in the order of their indices
    indices: dict[int, Any] = field(default_factory=dict)  # of the batches that workers are making, by position


class Draw(NamedTuple):
    """One batch that a DataLoader has yielded."""

    serial: int
    thread: int
    epoch: Epoch
    position: int
    samples: Int64s | None
    shapes: Sequence[tuple[int, ...]]  # of its tensors
    numel: int  # of the largest
    fingerprints: Collection[int]  # of the tensors with that many elements
    tensors: Sequence[Callable[[], Any]]  # held weakly
    wait_s: float = 0.0  # how long the loader kept its caller waiting
    is_unchanged: Lazy[bool] = False  # whether the model was given one of its tensors exactly as it was drawn

    def sample_in(self, row: int, drawn_row: int | None) -> int | None:
        """Return the data set's index of the sample in `row` of the model's batch, or None if that is not certain.

        `drawn_row` is the same sample's row in the loader's order, if that is known.
        """
        if self.samples is None or len(self.samples) == 1:
            return None if self.samples is None else int(self.samples[0])
        if not self.epoch.keeps_order or (drawn_row is None and not now(self.is_unchanged)):
            return None
        return int(self.samples[row if drawn_row is None else drawn_row])


def bad_row_as_drawn(draw: Lazy[Draw | None], numel: int, access: DataAccess) -> int | None:
    """Return the first row with NaN or Inf in a tensor of `numel` elements, as the DataLoader yielded it.

    The program may have reordered the rows since.
    """
    for tensor in [reference() for reference in draw.tensors] if isinstance(draw, Draw) else ():
        if tensor is not None and access.is_on_host(tensor):
            drawn = access.field("", tensor)
            if (
                drawn.is_float
                and math.prod(drawn.shape) == numel
                and (row := now(access.first_nonfinite_row(drawn))) is not None
            ):
                return row
    return None


def stride_for(numel: int) -> int:
    """Return the odd stride that samples about 1,024 of a tensor's `numel` elements for its fingerprint."""
    return numel // _FINGERPRINT_ELEMENTS | 1


def fingerprint(elements: Any) -> int:
    return hash(elements.tobytes())


def _is_distinctive(elements: Any) -> bool:
    """Return whether the elements can identify a batch. Padding and masks cannot: many batches have the same."""
    low, high = elements.min(), elements.max()
    return bool(low != high) and (elements.dtype.kind == "f" or (low, high) != (0, 1))


def _may_come_from(shapes: Sequence[tuple[int, ...]], given: Field) -> bool:
    """Return whether a model's input could have been made from a drawn tensor with one of these shapes.

    It may have been scaled, reshaped, cropped or shifted. A GAN's noise has only the batch size in common.
    """
    given_shape = given.shape
    if given_shape in shapes:
        return True
    fixed_axes = 2 if given.is_float else 1  # samples and channels, or samples of tokens
    return any(
        math.prod(shape) == math.prod(given_shape)
        or (len(shape) == len(given_shape) > fixed_axes and shape[:fixed_axes] == given_shape[:fixed_axes])
        for shape in shapes
    )


class DrawLog:
    """The most recent draws of all DataLoaders. There is one log for each framework, and it keeps no tensor alive."""

    def __init__(self) -> None:
        self.recent: deque[Draw] = deque(maxlen=_MOST_RECENT_DRAWS)
        self._serials = itertools.count(1)
        self.notes: list[BatchNote] = []  # of the sessions that watch the loaders
        self._epoch_numbers: dict[Hashable, int] = {}

    def begin(self, loader: Hashable, position: int, facts: LoaderFacts) -> Epoch:
        """Return a new epoch of a loader. `position` is that of the first batch that is seen."""
        number = self._epoch_numbers[loader] = self._epoch_numbers.pop(loader, -1) + 1
        if len(self._epoch_numbers) > _MOST_LOADERS:
            del self._epoch_numbers[next(iter(self._epoch_numbers))]
        epoch = Epoch(loader, number, facts)
        epoch.runs_ahead = position > 0  # the batches before may still be on their way
        return epoch

    def add(self, *fields: Any) -> None:
        """Append a draw made in this thread. `fields` are those of `Draw`, from `epoch` on."""
        self.recent.append(Draw(next(self._serials), threading.get_ident(), *fields))

    def clear(self) -> None:
        self.recent.clear()
        self._epoch_numbers.clear()


class DrawMatcher:
    """Works out which draw each call of a model was given."""

    def __init__(self, log: DrawLog, access: DataAccess) -> None:
        self._log, self._access = log, access
        self._last_seen_serial = self._last_matched_serial = 0
        self._loader_ids: dict[Hashable, int] = {}
        self._new_loader_ids = itertools.count()
        # time spent waiting for the draws since the model's last call. None until there is a loader
        self.waited_s: float | None = None

    def skip(self) -> None:
        """Pass over the new draws, because the model has been called with a batch that is not recorded."""
        self._take_new_draws()

    def match(self, fields: Sequence[Field]) -> Lazy[Draw | None]:
        """Return the draw that the model's input fields came from, or None if there is no match."""
        if not (recent := self._log.recent):
            return None
        new_draws = self._take_new_draws()
        sole_draw = new_draws[0] if len(new_draws) == 1 and not new_draws[0].epoch.runs_ahead else None
        sole_draw = (
            sole_draw if sole_draw is not None and any(map(partial(_may_come_from, sole_draw.shapes), fields)) else None
        )
        sizes = {draw.numel for draw in list(recent)} if sole_draw is None else {sole_draw.numel}
        fitting = [(numel, given) for given in fields if (numel := math.prod(given.shape)) in sizes and numel]
        numels, elements = list[int](), list[Any]()
        for numel, given in fitting[: MOST_FINGERPRINTS if sole_draw is None else 1]:
            with contextlib.suppress(TypeError, ValueError):
                elements.append(self._access.values(given.tensor, stride_for(numel)))
                numels.append(numel)
        if sole_draw is None:
            return then_all(partial(self._match_by_fingerprint, list(recent), numels), *elements)
        is_unchanged = (
            then(elements[0], lambda known: fingerprint(known) in sole_draw.fingerprints) if elements else False
        )
        if (
            is_unchanged is False
            and elements
            and (earlier := self._match_by_fingerprint(list(recent), numels, *elements))
        ):
            return earlier  # the program gives an earlier batch again
        self._last_matched_serial = sole_draw.serial
        return sole_draw._replace(is_unchanged=is_unchanged)

    def number(self, epoch: Epoch) -> int:
        """Return the id of this epoch's loader. Loaders are numbered as they first appear."""
        if epoch.loader not in self._loader_ids:
            if len(self._loader_ids) >= _MOST_LOADERS:
                del self._loader_ids[next(iter(self._loader_ids))]
            self._loader_ids[epoch.loader] = next(self._new_loader_ids)
        return self._loader_ids[epoch.loader]

    def _take_new_draws(self) -> list[Draw]:
        """Return the draws made since the model's last call.

        Also set `waited_s`, and mark the epochs whose batches are fetched ahead.
        """
        recent, thread = self._log.recent, threading.get_ident()
        self.waited_s = 0.0 if recent else None
        if not recent or recent[-1].serial <= self._last_seen_serial:
            return []
        last = recent[-1]
        new_draws = (
            [last]
            if last.serial == self._last_seen_serial + 1
            else [draw for draw in list(recent) if draw.serial > self._last_seen_serial]
        )
        self._last_seen_serial, self.waited_s = (
            last.serial,
            sum([draw.wait_s for draw in new_draws if draw.thread == thread]),
        )
        for earlier, later in itertools.pairwise(new_draws):
            later.epoch.runs_ahead |= earlier.epoch is later.epoch
        last.epoch.runs_ahead |= last.thread != thread
        return new_draws

    def _match_by_fingerprint(self, draws: list[Draw], numels: list[int], *fields: Any) -> Draw | None:
        """Return the draw whose tensors have the sampled elements in `fields`, or None.

        Workers may yield equal batches. Then return the first that has not been matched yet.
        """
        candidates: list[Draw] | None = None
        for numel, elements in zip(numels, fields, strict=True):
            wanted = fingerprint(elements)
            matching = [draw for draw in draws if wanted in draw.fingerprints and draw.numel == numel]
            if matching and _is_distinctive(elements):
                candidates = (
                    matching if candidates is None else [draw for draw in candidates if wanted in draw.fingerprints]
                )
        if not candidates:
            return None
        chosen = next((draw for draw in candidates if draw.serial > self._last_matched_serial), candidates[-1])
        self._last_matched_serial = max(self._last_matched_serial, chosen.serial)
        has_own_samples = chosen.samples is not None and all(
            draw.samples is not None and np.array_equal(draw.samples, chosen.samples) for draw in candidates
        )
        return chosen._replace(samples=chosen.samples if has_own_samples else None, is_unchanged=True)
