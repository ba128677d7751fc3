"""Reads a list of tensors in parts, by device and dtype, and computes the signals that compare such lists."""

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
    """A plan for reading a list of tensors as one or more parts. It implements `core.source.TensorList`.

    With several parts, the samples that `read` returns are a tuple with one entry for each part.
    """

    def __init__(self, forms: Sequence[Form], parts: Sequence[tuple[list[int], Part]]) -> None:
        """Join `parts` into one plan. Each part is given with the indices of its tensors in the list."""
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
        """Read each part, and return the statistics merged in the list's order and a tuple of the parts' samples."""
        results = [
            part.read(
                [*map(tensors.__getitem__, indices)],
                [*map(addresses.__getitem__, indices)],
                divisor,
                wants_stats,
                sampling,
            )
            for indices, part in zip(self._positions, self.parts, strict=True)
        ]
        stats_by_part, samples = zip(*results, strict=True) if results else ((), ())

        def merged_stats() -> Int64s:
            """Evaluate each part's statistics, and put their columns in the list's order."""
            out = np.empty((len(schema.STAT_VALUES), len(self.numel)), np.int64)
            for positions, stats in zip(self._positions, stats_by_part, strict=True):
                out[:, positions] = now(stats)
            return out

        return None if not wants_stats else merged_stats if any(
            map(callable, stats_by_part)
        ) else merged_stats(), samples

    def comparisons(
        self, signal: Signal, lists: Sequence[Any], positions: Int64s, places: Int64s
    ) -> list["PartComparison"]:
        """Plan a signal over matching tensors of `lists`, as one comparison for each combination of their parts.

        For each parameter in `places`, `positions` has a column with its index in each list. Tensors that are empty, or
        whose sizes or dtypes do not match, are left out.
        """
        numel, kinds, part_numbers, indices_in_part = (
            np.array([getattr(tensors, name)[indices] for tensors, indices in zip(lists, positions, strict=True)])
            for name in ("numel", "kinds", "part_numbers", "places_in_part")
        )
        traits = kinds if signal is Signal.UPDATE else is_complex(kinds)
        is_comparable = (numel == numel[0]).all(axis=0) & (traits == traits[0]).all(axis=0) & (numel[0] > 0)
        comparisons = []
        for combination in dict.fromkeys(zip(*part_numbers[:, is_comparable].tolist(), strict=True)):
            chosen = is_comparable & np.equal(part_numbers.T, combination).all(axis=1)
            parts = [tensors.parts[number] for tensors, number in zip(lists, combination, strict=True)]
            sample_getters = [
                itemgetter(number) if tensors.parts[1:] else None
                for tensors, number in zip(lists, combination, strict=True)
            ]
            comparisons.append(
                PartComparison(signal, parts, sample_getters, indices_in_part[:, chosen], places[chosen])
            )
        return comparisons


class PartComparison:
    """Computes one signal for the tensors that lie in the same part of each list.

    The signal is computed where the samples are. If the samples, or Adam's constants, are not all in one place, the
    samples are copied to the host first.
    """

    def __init__(
        self, signal: Signal, parts: Sequence[Part], sample_getters: Sequence[Any], pairs: Int64s, places: Int64s
    ) -> None:
        self.signal, self.places = signal, places
        self.key: object = signal, places.tobytes()
        self._parts, self._sample_getters, self._pairs = (
            parts,
            sample_getters if any(sample_getters) else None,
            np.ascontiguousarray(pairs),
        )
        share_engine = parts[0].engine is not None and all(part.engine is parts[0].engine for part in parts)
        self._compare = parts[0].comparer(parts, self._pairs) if share_engine else None
        self._by_place: Floats | None = None
        self._constants = np.empty((4, 0))

    def __call__(self, samples: Sequence[Any], adam: AdamConstants | None) -> Lazy[Floats]:
        """Compute the signal from each list's samples, and return a column of values for each of `places`."""
        if self._sample_getters is not None:
            samples = [
                list_samples if getter is None else getter(list_samples)
                for getter, list_samples in zip(self._sample_getters, samples, strict=True)
            ]
        if self._compare is not None and adam is None:
            return self._compare(self.signal, samples, None)
        if self._compare is not None and adam is not None and type(by_place := adam.by_place) is np.ndarray:
            if by_place is not self._by_place:
                self._by_place, self._constants = by_place, by_place.take(self.places, axis=1)
            if (counts := self._parts[0].counts_of(adam)) is not None:
                return self._compare(self.signal, samples, (self._constants, counts))
        copies = [part.on_host(part_samples) for part, part_samples in zip(self._parts, samples, strict=True)]

        def compare_on_host() -> Floats:
            """Compute the signal with the CPU kernels, from the host's copies of the samples."""
            adam_values = adam and (now(adam.by_place).take(self.places, axis=1), now(adam.counts))
            host_samples: list[Any] = [now(copy) for copy in copies]
            return host.compare(self._pairs, self.signal, host_samples, adam_values)

        return compare_on_host
