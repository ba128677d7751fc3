"""The interfaces that an adapter implements for one optimizer: access to its tensors, and kernels to measure them."""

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
# The guard of a cached plan. It returns the tensors' addresses if all else about them is as planned, otherwise None.
LayoutCheck = Callable[[Sequence[Any]], list[int] | None]


class Sampling(IntEnum):
    """Whether reading a tensor also takes a sample of its elements. With `exact`, the sample is the whole tensor."""

    NONE = 0
    FOR_NOW = 1  # the sample may be the tensor itself, and is stale once the program runs on
    KEPT = 2  # the sample is a copy, which lasts for the step


class Signal(IntEnum):
    """A measure computed from the samples of several tensor lists. Each gives up to two rows, with NaN for null."""

    UPDATE = 0  # from weights before and after: the norm of the samples' change, and the share that is unmoved
    AGREEMENT = 1  # from gradients and momenta: the share of equal signs
    ADAM = 2  # from gradients and both moments: the RMS of the update, and of the gradient over its root second moment


class AdamConstants(NamedTuple):
    """The hyperparameters and update counts that are needed, beside the moments, to compute Adam's update."""

    # A column for each parameter: both betas, epsilon, and its index in `counts`. A beta is 0 where the optimizer makes
    # no bias correction, and NaN where it is not Adam. The array stays the same object while its values are valid.
    by_place: Lazy[Floats]
    counts: Lazy[Floats]  # the numbers of updates made
    counts_on_device: Any = None  # the same as a float32 tensor, if they are kept on a device


class Comparison(Protocol):
    """A planned computation of one signal, for the parameters at `places`."""

    signal: Signal
    places: Int64s
    key: object  # equal for the same signal of the same places

    def __call__(self, samples: Sequence[Any], adam: AdamConstants | None) -> Lazy[Floats]:
        """Compute the signal from the samples of each tensor list. The result has a column for each parameter."""


class TensorList(Protocol):
    """The kernels' plan for reading a list of tensors. It holds none of them."""

    numel: Int64s

    @property
    def read(self) -> Callable[[Sequence[Any], list[int], SupportsFloat, bool, Sampling], tuple[Any, Any]]:
        """The function that reads the tensors, and returns their statistics and samples.

        It takes the tensors, their addresses, a divisor, whether statistics are wanted, and the sampling. The
        statistics have a column for each tensor, and NaN for null.
        """

    def comparisons(
        self, signal: Signal, lists: Sequence[Any], positions: Int64s, places: Int64s
    ) -> Sequence[Comparison]:
        """Plan the computation of a signal from several tensor lists.

        For each parameter in `places`, `positions` has a column with that parameter's index in each of `lists`.
        """


class Kernels(Protocol):
    """The routines that reduce tensors to numbers.

    A result from a device is lazy. It can be read without waiting once the transfers of the next `seal` are done.
    """

    exact: bool

    @property
    def is_compiling(self) -> bool:
        """Whether slower kernels are in use while the fast ones compile."""

    def close(self) -> None: ...
    def seal(self) -> list[Transfer]:
        """Start copying all pending results from the devices to the host, and return the transfers."""

    def number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or else None."""

    def numbers(self, values: Sequence[Any]) -> Lazy[list[float | None]]:
        """Return the one real number that each value is or holds, or None for a value that has none."""

    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor as a NumPy array."""

    def count_labels(self, labels: Any, ignored: int | None, classes: int) -> tuple[float, ...]:
        """Summarise a flat NumPy array of class labels.

        Return the number of labels that are not ignored, the number of distinct classes, the commonest class and its
        count, the entropy, the lowest and highest label, and the index of the first label that is not a valid class.
        """

    # These take the tables of `TensorReader.on_host`.
    def histograms(self, table: Any, divisor: float) -> Iterator[tuple[Any, ...]]:
        """Yield the histogram of each tensor in the table, after division by `divisor`."""

    def adam_histograms(self, firsts: Any, seconds: Any, constants: Floats) -> Iterator[tuple[Any, ...]]:
        """Yield histograms of Adam's update and ratio, from tables of its first and second moments."""

    def spectra(self, table: Any, widths: Sequence[int]) -> Iterator[tuple[float | None, float | None]]:
        """Yield the top singular value and the stable rank of each matrix in the table."""


class Located(NamedTuple):
    """The readable tensors of a list, with their memory addresses and the kernels' plan for reading them."""

    plan: TensorList
    forms: Sequence[object]  # equal for tensors of the same device, type, size and layout
    tensors: Sequence[Any]  # they keep the memory at `addresses` alive
    addresses: list[int]
    unreadable: dict[int, str]  # the reason why each tensor that was left out cannot be read, by its index
    check: LayoutCheck | None  # None if the plan cannot be used again


class TensorReader(ABC):
    """The adapter's bridge between a framework's tensors and the kernels."""

    kernels: Kernels
    tensor_type: type
    capturing: Callable[[], bool] = bool  # whether a graph capture is under way, in which operations do not run

    @abstractmethod
    def plain(self, tensors: Sequence[Any], divisor: SupportsFloat) -> Sequence[Any]:
        """Unwrap each tensor to a plain one with this rank's values, where possible. Return `tensors` if none needs it.

        The kernels apply `divisor` only to float32 and float64, so tensors of other types are divided here.
        """

    @abstractmethod
    def locate(self, tensors: Sequence[Any], shards: Int64s | None = None, are_weights: bool = False) -> Located:
        """Find the addresses of tensors that `plain` returned, and plan their reading.

        `shards` has the same form as `ParameterList.shards`.
        """

    @abstractmethod
    def on_host(self, *lists: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
        """Bring equally long lists of readable tensors to the host, a slice at a time. This waits for a device.

        Yield each slice, with the kernels' table of that slice for each list.
        """

    @abstractmethod
    def stats_of(self, tensor: Any) -> Lazy[Int64s]:
        """Return one tensor's column of statistics. Raises ValueError if it cannot be read."""

    @abstractmethod
    def layout(self, parameter: Any) -> dict[str, Any]:
        """Return a parameter's shape, dtype, device and other `tensors` columns, as far as the framework knows."""

    @abstractmethod
    def value(self, tensor: Any, divisor: SupportsFloat) -> Any:
        """Return a member of a `TensorGroup` as a plain, unscaled tensor, for a user's monitor."""

    @abstractmethod
    def has_values(self, tensor: Any) -> bool:
        """Return whether a tensor is safe to compute with: it is initialised, and in memory on this rank."""

    @abstractmethod
    def trainable(self, parameters: Sequence[Any]) -> bytes:
        """Return a byte for each parameter: 1 if it requires a gradient, and otherwise 0."""

    @abstractmethod
    def changes(self, tensors: Sequence[Any]) -> list[Any]:
        """Return a cheap version token for each tensor, which changes with most writes and with new storage."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[Any]:
        """Return a context manager that keeps a monitor's own operations out of the program's autograd graph."""

    def timer(self) -> "DeviceTimer | None":
        """Return a timer for the device that this reader has used, or None if it has used no device."""
        return None


class DeviceTimer(Protocol):
    """Times spans of work on a device with events, without waiting for the device."""

    def mark(self) -> None:
        """Record an event in the device's queue that begins a timed span, or ends the open one."""

    def mark_end(self) -> None:
        """Record the end of the timer's only span, replacing any end that was recorded before."""

    def seconds(self) -> float | None:
        """Return the total length of the spans, or None if the device has not reached the end of the last."""


class ModelView(ABC):
    """The names of the parameters and modules that go with one optimizer."""

    @abstractmethod
    def parameters(self) -> ParameterList:
        """Return the model's parameters and their names, however much of each this rank holds."""

    @abstractmethod
    def modules(self) -> list["NamedModule"]:
        """Return the model's modules and their names, outermost first."""

    @abstractmethod
    def module_rows(self) -> list[ModuleRow]:
        """Return the `modules` rows of the models whose untrained tensors are recorded with this optimizer."""

    @abstractmethod
    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        """Return the names and tensors of the buffers that are recorded with this optimizer.

        A large buffer, such as a mask, is left out if it has not changed since the last call.
        """


class OptimizerView(ABC):
    """Access to an optimizer's tensors, hyperparameters and update count. There may be no optimizer behind it."""

    unscales_in_place = False  # whether the update under way removes the loss scale from the gradients

    @property
    @abstractmethod
    def instance(self) -> Any:
        """The framework's optimizer object. None if there is none, or if the program has dropped it."""

    @abstractmethod
    def recorded_parameters(self) -> ParameterList:
        """Return the parameters to record: the model's, or this rank's shards of them."""

    @abstractmethod
    def groups(self) -> Groups:
        """Return the parameters in each of the optimizer's current parameter groups."""

    @abstractmethod
    def weights(self, params: ParameterList) -> list[Any]:
        """Return the tensor that holds the weights of each of `params`, in order."""

    @abstractmethod
    def gradients(self, params: ParameterList) -> TensorGroup:
        """Return the gradients that exist now. The group's divisor is the loss scale that they still carry."""

    @abstractmethod
    def state(self, params: ParameterList) -> list[TensorGroup]:
        """Return the optimizer's state tensors, as one group for each key, such as `exp_avg`."""

    @abstractmethod
    def momentum(self, params: ParameterList) -> TensorGroup:
        """Return the running average of each gradient."""

    @abstractmethod
    def maximising_groups(self) -> tuple[int, ...]:
        """Return the indices of the parameter groups that maximise, whose momentum follows the negated gradient."""

    @abstractmethod
    def adam_constants(self, params: ParameterList) -> AdamConstants:
        """Return the betas, epsilon and update counts of the Adam update that has just been made."""

    @abstractmethod
    def learning_rates(self) -> Lazy[list[float | None]]:
        """Return each parameter group's learning rate for the update that is about to be made."""

    @abstractmethod
    def count(self) -> Lazy[int | None]:
        """Return how many updates the optimizer itself says that it has made."""

    def counter(self) -> int | None:
        """Return the optimizer's own count of updates, waiting for the device if the count is kept there."""
        return now(self.count())

    def will_count(self) -> bool:
        """Return whether the optimizer lacks a count of updates only because it has yet to make one."""
        return False

    @abstractmethod
    def quick_count(self) -> Count:
        """Return a count that moves with the optimizer's own count of updates, and is cheap to read at every step."""


@dataclass(frozen=True)
class NamedModule:
    """A weak reference to a module, with its name. Modules that only wrap another module get none."""

    fqn: QualifiedName
    module: Callable[[], Any]
    root: Callable[[], Any]
    parameter_names: tuple[str, ...]  # without those of its children
    parameter_ids: tuple[int, ...]
    prefix: str = ""  # the start of the names of its parameters and children


@dataclass(frozen=True, eq=False)
class Source:
    """Everything that monitors can read of one optimizer and its model."""

    label: str
    model: ModelView
    optimizer: OptimizerView
    reader: TensorReader
