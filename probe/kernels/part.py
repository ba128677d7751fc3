"""A part is those tensors of a list that one set of kernels reads together. It is planned once, and read often."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy
from trainprobe.core.source import AdamConstants, Sampling, Signal

# From each list's samples, and for Adam its constants by pair and the counts that they refer to.
Compare = Callable[[Signal, Sequence[Any], Any], Lazy[Floats]]


class Part(ABC):
    """The plan for reading those tensors, which holds none of them."""

    engine: object = None  # the samples of parts that have the same one are compared where they are

    @abstractmethod
    def read(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        divisor: SupportsFloat,
        wants_stats: bool,
        sampling: Sampling,
    ) -> tuple[Any, Any]:
        """Return the statistics, which are lazy on a device, and the samples. What was not asked for is None."""

    @abstractmethod
    def on_host(self, samples: Any) -> Lazy[Any]:
        """Return a lasting copy of samples that `read` gave, as `HostSamples`."""

    def comparer(self, parts: Sequence[Any], pairs: Int64s) -> Compare:
        """Plan the signals of `parts`, which have this one's engine. `pairs` has a row of positions for each."""
        raise NotImplementedError

    def counts_of(self, adam: AdamConstants) -> Any:
        """Return Adam's counts as `comparer` takes them, or None if they cannot be had without a wait."""
        return None if callable(adam.counts) else adam.counts
