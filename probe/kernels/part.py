"""Defines a part: the tensors of a list that one set of kernels reads together. It is planned once, and read often."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy
from trainprobe.core.source import AdamConstants, Sampling, Signal

# Computes a signal from each list's samples. The last argument is None, or Adam's constants by pair and its step
# counts.
Compare = Callable[[Signal, Sequence[Any], Any], Lazy[Floats]]


class Part(ABC):
    """A reusable plan for reading some of a list's tensors together. It holds no reference to the tensors."""

    engine: object = None  # parts with the same engine can compare their samples without a copy to the host

    @abstractmethod
    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        """Measure and sample the tensors, and return `(statistics, samples)`. What was not asked for may be None.

        `divisor` is the loss scale to divide out. On a device the statistics are lazy.
        """

    @abstractmethod
    def on_host(self, samples: Any) -> Lazy[Any]:
        """Copy the samples that `read` returned to the host, as `HostSamples` that later reads do not overwrite."""

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        """Return a function that computes a signal from the samples of `parts`, which all have this part's engine.

        `pairs` has a row for each part, with the indices of the tensors to compare.
        """
        raise NotImplementedError

    def counts_of(self, adam: AdamConstants) -> Any:
        """Return Adam's step counts as `comparer`'s function takes them, or None if that means waiting for a device."""
        return None if callable(adam.counts) else adam.counts
