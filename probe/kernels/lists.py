"""A list of tensors as the kernels take it, in parts by device and type, and the signals that compare such lists."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.source import AdamConstants, Sampling, Signal
from trainprobe.kernels.cpu import host
from trainprobe.kernels.cpu.table import Form, is_complex
from trainprobe.kernels.part import Part


class PartedList:
    """Implements `core.source.TensorList`. Several parts give a tuple of their samples."""

    def __init__(self, forms: Sequence[Form], parts: Sequence[tuple[list[int], Part]]) -> None:
        """Each part comes with the positions of its tensors in the list."""
        self._positions, self.parts = [positions for positions, _ in parts], [part for _, part in parts]
        self.read = self.parts[0].read if len(parts) == 1 else self._read_parts
        self.kinds, self.numel = np.array([form[1:3] for form in forms], np.int64).reshape(-1, 2).T
        self.part_numbers, self.places_in_part = np.zeros((2, len(forms)), np.int64)
        for number, positions in enumerate(self._positions):
            self.part_numbers[positions], self.places_in_part[positions] = number, np.arange(len(positions))

    def _read_parts(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, tuple[Any, ...]]:
        results = [
            part.read(
                [*map(tensors.__getitem__, at)], [*map(addresses.__getitem__, at)], divisor, wants_stats, sampling
            )
            for at, part in zip(self._positions, self.parts, strict=True)
        ]
        of_parts, samples = zip(*results, strict=True) if results else ((), ())

        def joined() -> Int64s:
            out = np.empty((len(schema.STAT_VALUES), len(self.numel)), np.int64)
            for positions, stats in zip(self._positions, of_parts, strict=True):
                out[:, positions] = now(stats)
            return out

        return None if not wants_stats else joined if any(map(callable, of_parts)) else joined(), samples

    def comparisons(
        self, signal: Signal, lists: Sequence[Any], positions: Int64s, places: Int64s
    ) -> list["PartComparison"]:
        numel, kinds, numbers, in_part = (
            np.array([getattr(tensors, name)[at] for tensors, at in zip(lists, positions, strict=True)])
            for name in ("numel", "kinds", "part_numbers", "places_in_part")
        )
        traits = kinds if signal is Signal.UPDATE else is_complex(kinds)
        alike = (numel == numel[0]).all(axis=0) & (traits == traits[0]).all(axis=0) & (numel[0] > 0)
        comparisons = []
        for combination in dict.fromkeys(zip(*numbers[:, alike].tolist(), strict=True)):
            chosen = alike & np.equal(numbers.T, combination).all(axis=1)
            parts = [tensors.parts[number] for tensors, number in zip(lists, combination, strict=True)]
            picks = [itemgetter(at) if own.parts[1:] else None for own, at in zip(lists, combination, strict=True)]
            comparisons.append(PartComparison(signal, parts, picks, in_part[:, chosen], places[chosen]))
        return comparisons


class PartComparison:
    """One signal of the tensors that lie in the same part of each list.

    It is worked out where the samples are. If they lie apart, or Adam's constants do, they go to the host first.
    """

    def __init__(
        self, signal: Signal, parts: Sequence[Part], picks: Sequence[Any], pairs: Int64s, places: Int64s
    ) -> None:
        self.signal, self.places = signal, places
        self.key: object = signal, places.tobytes()
        self._parts, self._picks, self._pairs = parts, picks if any(picks) else None, np.ascontiguousarray(pairs)
        is_together = parts[0].engine is not None and all(part.engine is parts[0].engine for part in parts)
        self._compare = parts[0].comparer(parts, self._pairs) if is_together else None
        self._by_place: Floats | None = None
        self._constants = np.empty((4, 0))

    def __call__(self, samples: Sequence[Any], adam: AdamConstants | None) -> Lazy[Floats]:
        if self._picks is not None:
            samples = [own if pick is None else pick(own) for pick, own in zip(self._picks, samples, strict=True)]
        if self._compare is not None and adam is None:
            return self._compare(self.signal, samples, None)
        if self._compare is not None and adam is not None and type(by_place := adam.by_place) is np.ndarray:
            if by_place is not self._by_place:
                self._by_place, self._constants = by_place, by_place.take(self.places, axis=1)
            if (counts := self._parts[0].counts_of(adam)) is not None:
                return self._compare(self.signal, samples, (self._constants, counts))
        copies = [part.on_host(own) for part, own in zip(self._parts, samples, strict=True)]

        def on_the_host() -> Floats:
            known = adam and (now(adam.by_place).take(self.places, axis=1), now(adam.counts))
            arrived: list[Any] = [now(copy) for copy in copies]
            return host.compare(self._pairs, self.signal, arrived, known)

        return on_the_host
