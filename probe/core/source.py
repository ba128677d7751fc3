"""What an adapter shows of one optimizer: its tensors, and how they are turned into numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, SupportsFloat

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy, Transfer, now
from trainprobe.core.parameters import ParameterList, QualifiedName, TensorGroup
from trainprobe.core.schema.model import ModuleRow
from trainprobe.core.unseen import Count

Groups = Sequence[Sequence[Any]]
# Returns the tensors' addresses if all else about them is as planned, and otherwise None.
LayoutCheck = Callable[[Sequence[Any]], list[int] | None]


class Sampling(IntEnum):
    """Whether a read also takes each tensor's sample, which with `exact` is all of it."""

    NONE = 0
    FOR_NOW = 1  # it may be the tensor itself, and is stale once the program runs on
    KEPT = 2  # it is a copy, which lasts for the step


class Signal(IntEnum):
    """What is worked out from the samples of several lists. Each gives up to two rows, with NaN for null."""

    UPDATE = 0  # from weights before and after: the norm of the samples' change, and the share that is unmoved
    AGREEMENT = 1  # from gradients and momenta: the share of equal signs
    ADAM = 2  # from gradients and both moments: the RMS of the update, and of the gradient over its root second moment


class AdamConstants(NamedTuple):
    """What Adam's update rests on, other than its moments."""

    # For each parameter a column: both betas, epsilon, and the place of its count. A beta is 0 where the optimizer
    # makes no bias correction, and NaN where it is not Adam. The array is the same object for as long as it holds.
    by_place: Lazy[Floats]
    counts: Lazy[Floats]  # of updates
    counts_on_device: Any = None  # the same as a float32 tensor, if they are kept on a device


class Comparison(Protocol):
    signal: Signal
    places: Int64s
    key: object  # equal for the same signal of the same places

    def __call__(self, samples: Sequence[Any], adam: AdamConstants | None) -> Lazy[Floats]: ...


class TensorList(Protocol):
    """The kernels' plan for reading a list of tensors. It holds none of them."""

    numel: Int64s

    @property
    def read(self) -> Callable[[Sequence[Any], list[int], SupportsFloat, bool, Sampling], tuple[Any, Any]]:
        """Given the tensors, their addresses, a divisor and what is wanted, it returns the statistics and samples.

        The statistics have a column for each tensor, and NaN for null.
        """

    def comparisons(
        self, signal: Signal, lists: Sequence[Any], positions: Int64s, places: Int64s
    ) -> Sequence[Comparison]:
        """Plan a signal of `lists`. For each of the `places`, `positions` has a column with its index in each."""


class Kernels(Protocol):
    """A result from a device is lazy. It can be had without waiting once the transfers of the next `seal` are done."""

    exact: bool

    @property
    def is_compiling(self) -> bool:
        """Whether slower kernels stand in for the time being."""

    def close(self) -> None: ...
    def seal(self) -> list[Transfer]: ...

    def number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or else None."""

    def numbers(self, values: Sequence[Any]) -> Lazy[list[float | None]]: ...

    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor as a NumPy array."""

    def count_labels(self, labels: Any, ignored: int | None, classes: int) -> tuple[float, ...]:
        """Count a flat NumPy array of classes.

        Return how many count, how many differ, the commonest and its count, their entropy, their extremes, and the
        position of the first that is no class.
        """

    # These take the tables of `TensorReader.on_host`.
    def histograms(self, table: Any, divisor: float) -> Iterator[tuple[Any, ...]]: ...
    def adam_histograms(self, firsts: Any, seconds: Any, constants: Floats) -> Iterator[tuple[Any, ...]]: ...
    def spectra(self, table: Any, widths: Sequence[int]) -> Iterator[tuple[float | None, float | None]]: ...


class Located(NamedTuple):
    """A list of tensors, less those that cannot be read."""

    plan: TensorList
    forms: Sequence[object]  # equal for tensors of the same device, type, size and layout
    tensors: Sequence[Any]  # they keep the memory at `addresses` alive
    addresses: list[int]
    unreadable: dict[int, str]  # by position, why
    check: LayoutCheck | None  # None if the plan cannot be used again


class TensorReader(ABC):
    """Hands a framework's tensors to the kernels."""

    kernels: Kernels
    tensor_type: type
    capturing: Callable[[], bool] = bool  # whether operations are being put into a graph, and do not run

    @abstractmethod
    def plain(self, tensors: Sequence[Any], divisor: SupportsFloat) -> Sequence[Any]:
        """Return this rank's values of each, in a plain tensor where they can be, or else `tensors` itself.

        The kernels divide only fp32 and float64, so the other types are divided here.
        """

    @abstractmethod
    def locate(self, tensors: Sequence[Any], shards: Int64s | None = None, are_weights: bool = False) -> Located:
        """Plan the reading of tensors that `plain` has given. `shards` is as in `ParameterList`."""

    @abstractmethod
    def on_host(self, *lists: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
        """Yield spans of readable lists of one length, with a host table for each. This waits for a device."""

    @abstractmethod
    def stats_of(self, tensor: Any) -> Lazy[Int64s]:
        """Return one tensor's column of statistics. Raises ValueError if it cannot be read."""

    @abstractmethod
    def layout(self, parameter: Any) -> dict[str, Any]:
        """Return its columns in `tensors`, from `shape` on, as far as the framework knows them."""

    @abstractmethod
    def value(self, tensor: Any, divisor: SupportsFloat) -> Any:
        """Return a member of a `TensorGroup` as a plain, unscaled tensor, for a user's monitor."""

    @abstractmethod
    def has_values(self, tensor: Any) -> bool:
        """Return whether it is safe to compute with: it is initialised, and in memory on this rank."""

    @abstractmethod
    def trainable(self, parameters: Sequence[Any]) -> bytes:
        """Return 1 for each that requires a gradient, and 0 for the others."""

    @abstractmethod
    def changes(self, tensors: Sequence[Any]) -> list[Any]:
        """Return for each something cheap that moves when most operations change it, or give it other memory."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[Any]:
        """Keep a monitor's own operations out of the program's autograd graph."""

    def timer(self) -> "DeviceTimer | None":
        """Return what times the work on the device that this reader has used, if it has used one."""
        return None


class DeviceTimer(Protocol):
    def mark(self) -> None:
        """Note that a span of our work begins or ends here in the device's queue."""

    def mark_end(self) -> None:
        """Note that the one span ends here, unless it is marked again later."""

    def seconds(self) -> float | None:
        """Return the length of all spans, or None if the device has not come to the end of the last."""


class ModelView(ABC):
    """The names of the parameters and modules that go with one optimizer."""

    @abstractmethod
    def parameters(self) -> ParameterList:
        """As the model has them, whatever part of them this rank holds."""

    @abstractmethod
    def modules(self) -> list["NamedModule"]:
        """Outermost first."""

    @abstractmethod
    def module_rows(self) -> list[ModuleRow]:
        """Of the models whose untrained tensors go with this optimizer."""

    @abstractmethod
    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        """The same models' buffers. A large one, such as a mask, is left out if it is as it was at the last call."""


class OptimizerView(ABC):
    """One optimizer, or none: where its tensors are, and what it has counted."""

    unscales_in_place = False  # whether the update under way leaves its gradients without their loss scale

    @property
    @abstractmethod
    def instance(self) -> Any:
        """The framework's own object. None if there is none, or if the program has dropped it."""

    @abstractmethod
    def recorded_parameters(self) -> ParameterList:
        """The model's parameters, or this rank's shards of them."""

    @abstractmethod
    def groups(self) -> Groups:
        """The parameters that the optimizer holds now."""

    @abstractmethod
    def weights(self, params: ParameterList) -> list[Any]: ...

    @abstractmethod
    def gradients(self, params: ParameterList) -> TensorGroup:
        """Those that exist now, with the loss scale that is still in them as the divisor."""

    @abstractmethod
    def state(self, params: ParameterList) -> list[TensorGroup]: ...

    @abstractmethod
    def momentum(self, params: ParameterList) -> TensorGroup:
        """Return the running average of each gradient."""

    @abstractmethod
    def maximising_groups(self) -> tuple[int, ...]:
        """Return the groups whose momentum is that of the negated gradient."""

    @abstractmethod
    def adam_constants(self, params: ParameterList) -> AdamConstants:
        """Return those of the update that has just been made."""

    @abstractmethod
    def learning_rates(self) -> Lazy[list[float | None]]:
        """Each group's, for the update that is about to be made."""

    @abstractmethod
    def count(self) -> Lazy[int | None]:
        """Return how many updates the optimizer itself says that it has made."""

    def counter(self) -> int | None:
        """Return the same at once. This waits for a count that is on a device."""
        return now(self.count())

    def will_count(self) -> bool:
        """Return whether it has no count only because it has yet to make an update."""
        return False

    @abstractmethod
    def quick_count(self) -> Count:
        """A count that moves with that one, and is cheap enough to read around every step."""


@dataclass(frozen=True)
class NamedModule:
    """A module that is more than a wrapper around another. It is held weakly."""

    fqn: QualifiedName
    module: Callable[[], Any]
    root: Callable[[], Any]
    parameter_names: tuple[str, ...]  # its own
    parameter_ids: tuple[int, ...]
    prefix: str = ""  # of the names of what it holds


@dataclass(frozen=True, eq=False)
class Source:
    """Everything that monitors read of one optimizer."""

    label: str
    model: ModelView
    optimizer: OptimizerView
    reader: TensorReader
