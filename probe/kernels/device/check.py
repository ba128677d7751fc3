"""Checks a device back end against known values: NumPy's in float64, and the checksum by its definition."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.errors import describe, warn
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import now
from trainprobe.core.shards import WHOLE_TENSOR_POSITION, Position
from trainprobe.core.source import Sampling, Signal
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu.sampling import sampled_elements
from trainprobe.kernels.cpu.table import KINDS, TYPE_NAMES, Form
from trainprobe.kernels.cpu.with_numpy import elements, signals
from trainprobe.kernels.device.arrays import Arrays
from trainprobe.kernels.device.backend import Backend, FloatPart
from trainprobe.kernels.device.channel import Channel

TYPES = ("float32", "bfloat16", "float16")
Case = tuple[str, Any, Position]  # a name, the elements' bits, and their `Shard.position`


def cases(dtype: str, full: bool) -> list[Case]:
    """Return the test tensors that a back end is checked on. `full` adds more sizes and more edge cases."""
    random = np.random.default_rng(0)
    huge, tiny = (6e4, 1e-4) if dtype == "float16" else (3e38, 1e-30)
    special = np.append(random.standard_normal(2100), [math.nan, math.inf, -math.inf, 0.0, -0.0])
    test_cases = [
        ("ordinary values", random.standard_normal(9001) + 1, WHOLE_TENSOR_POSITION),
        ("NaN, Inf and zeros", special, WHOLE_TENSOR_POSITION),
        ("huge values", random.uniform(-huge, huge, 50), WHOLE_TENSOR_POSITION),
        ("tiny values", random.uniform(-2 * tiny, -tiny, 50), WHOLE_TENSOR_POSITION),
        ("a shard", random.standard_normal(900), (7, 301, 3001, 5)),
    ]
    if full:
        test_cases += [
            (f"{size:,} elements", random.standard_normal(size), WHOLE_TENSOR_POSITION)
            for size in (1, 4096, 4097, 5_000_001)
        ]
        test_cases += [
            ("no finite value", np.full(9, math.nan), WHOLE_TENSOR_POSITION),
            ("a constant", np.full(99_999, 0.1), WHOLE_TENSOR_POSITION),
        ]
        test_cases += [
            ("denormals", random.uniform(1, 9, 50) * (1e-7 if dtype == "float16" else 1e-39), WHOLE_TENSOR_POSITION)
        ]
    return [(name, _to_bits(values, dtype), position) for name, values, position in test_cases]


def _to_bits(values: Any, dtype: str) -> Any:
    """Convert floats to `dtype`, and return their bits as signed integers."""
    if dtype == "float16":
        return values.astype(np.float16).view(np.int16)
    words = values.astype(np.float32).view(np.int32)
    return words if dtype == "float32" else (words >> 16).astype(np.int16)


def _to_float64(bits: Any, dtype: str) -> Any:
    """Convert the bits of `dtype` elements to float64 values."""
    return elements.values(bits.view(f"u{bits.itemsize}"), KINDS[dtype])


def _expected_stats(bits: Any, dtype: str, position: Position) -> list[float]:
    """Return a test tensor's correct statistics, in the order of `schema.STAT_VALUES`, computed with NumPy."""
    values = _to_float64(bits, dtype)
    finite, (first, run, stride, skip) = values[np.isfinite(values)], position
    rows, columns = np.divmod(np.arange(len(bits)) + skip, run)
    words, within = np.divmod((first + rows * stride + columns) * bits.itemsize, 4)
    weights = checksum.KEYS[words % checksum.BLOCK_WORDS] * checksum.block_weights(words // checksum.BLOCK_WORDS)
    total = ((bits.view(f"u{bits.itemsize}").astype(np.int64) << 8 * within) * weights + checksum.PER_ELEMENT).sum()
    floats = [finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite)] if len(finite) else [math.nan] * 4
    return [len(bits), *floats, np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum(), total]


def wrong_values(case: Case, dtype: str, column: Any) -> Iterator[str]:
    """Yield a message for each statistic in `column` that differs from the correct one for the test case."""
    expected = _expected_stats(case[1], dtype, case[2])
    error_scales = {schema.MEAN: expected[schema.NORM] / math.sqrt(expected[0]), schema.NORM: expected[schema.NORM]}
    for row, (key, correct) in enumerate(zip(schema.STAT_VALUES, expected, strict=True)):
        actual = column.view(np.float64)[row] if schema.MIN <= row <= schema.NORM else column[row]
        if not (
            actual == correct
            or (actual != actual and correct != correct)
            or (row in error_scales and abs(actual - correct) <= 1e-5 * error_scales[row])
        ):
            yield f"the {key} of {case[0]} in {dtype} is {actual}, not {correct}"


class Uploaded:
    """Test cases that have been uploaded to a device, with the back end's plan for reading them."""

    def __init__(
        self, backend: Backend, test_cases: Sequence[Case], dtype: str, channel: Channel, layout: Any = ()
    ) -> None:
        arrays = backend.arrays
        with arrays.quietly():
            self._tensors = [arrays.view(arrays.upload(bits), dtype) for _, bits, _ in test_cases]
            self._addresses = list(map(arrays.address, self._tensors))
            forms = [Form(None, KINDS[dtype], len(bits), layout) for _, bits, _ in test_cases]
            self.part: FloatPart = backend.part(forms, np.array([case[2] for case in test_cases]).T, channel)

    def read(self, sampling: Sampling = Sampling.KEPT, divisor: float = 1.0) -> tuple[Any, Any]:
        """Read the uploaded tensors with the back end, and return their lazy statistics and their samples."""
        return self.part.read(self._tensors, self._addresses, divisor, True, sampling)


def faults(backend: Backend, dtype: str, full: bool = False) -> list[str]:
    """Test a back end's statistics, samples and signals for one dtype, and return a message for each wrong result.

    This waits for the device.
    """
    test_cases, channel = cases(dtype, full), Channel(backend.arrays)
    ordinary, bits = test_cases[:1], test_cases[0][1]
    try:
        messages = list(_reading_faults(Uploaded(backend, test_cases, dtype, channel), test_cases, dtype))
        messages += _signal_faults(backend, dtype, channel)
        if dtype == "float32":
            unscaled = [("unscaled values", _to_bits(bits.view(np.float32) / 1024, dtype), WHOLE_TENSOR_POSITION)]
            messages += _reading_faults(Uploaded(backend, ordinary, dtype, channel), unscaled, dtype, 1024.0)
    except own_faults() as error:  # a device may lack any operation
        return [f"in {dtype} it raised {describe(error)}"]
    return messages


def strided_faults(backend: Backend, dtype: str) -> list[str]:
    """Test a back end on a channels-last tensor, which takes separate code. Return a message for each error."""
    (_, bits, position), layout = cases(dtype, False)[0], (3, 9, 100, 100, 1, 10, 900)
    in_order = [("strided values", bits[:9000].reshape(10, 9, 100).transpose(0, 2, 1).ravel(), position)]
    try:
        uploaded = Uploaded(backend, [("", bits[:9000], position)], dtype, Channel(backend.arrays), layout)
        return list(_reading_faults(uploaded, in_order, dtype))
    except own_faults() as error:  # a device may lack any operation
        return [f"on strided {dtype} it raised {describe(error)}"]


def _reading_faults(uploaded: Uploaded, expected: Sequence[Case], dtype: str, divisor: float = 1.0) -> Iterator[str]:
    """Read the uploaded tensors, and yield a message for each statistic or sample that differs from `expected`."""
    stats, samples = uploaded.read(divisor=divisor)
    on_host = now(uploaded.part.on_host(samples))
    for case, column, copy in zip(expected, stats().T, elements.tensors_of(on_host[0]), strict=True):
        yield from wrong_values(case, dtype, column.copy())
        sample = _to_float64(case[1][sampled_elements(len(case[1]))], dtype)
        if not np.array_equal(elements.values(copy.between(0, copy.numel), copy.kind), sample, equal_nan=True):
            yield f"the sample of {case[0]} in {dtype} has other elements"


def _signal_faults(backend: Backend, dtype: str, channel: Channel) -> Iterator[str]:
    """Yield a message for each signal that the device computes differently from NumPy, on the same samples."""
    random, lists = np.random.default_rng(1), []
    for change in (np.negative, np.sign, np.square):
        values = [
            change(np.append(random.standard_normal(size).round(1), [math.nan, math.inf])) for size in (5000, 300)
        ]
        lists.append(
            Uploaded(backend, [("", _to_bits(array, dtype), WHOLE_TENSOR_POSITION) for array in values], dtype, channel)
        )
    parts, samples = [uploaded.part for uploaded in lists], [uploaded.read()[1] for uploaded in lists]
    copies = [now(part.on_host(part_samples)) for part, part_samples in zip(parts, samples, strict=True)]
    constants, counts = np.array([[0.9, 0.0], [0.999, 0.5], [1e-8, 0.1], [1, 0]]), np.array([700.0, 3.0])
    for signal in Signal:
        pairs = np.array([[1, 0]] * (3 if signal is Signal.ADAM else 2))
        with backend.arrays.quietly():
            compare = parts[0].comparer(parts[: len(pairs)], pairs)
            adam = (constants, backend.arrays.upload(counts.astype(np.float32))) if signal is Signal.ADAM else None
        tables = tuple(copy[0] for copy in copies[: len(pairs)])
        expected = signals.compare(signal, tables, pairs, 1.0, (constants, counts))
        if not np.allclose(actual := now(compare(signal, samples[: len(pairs)], adam)), expected, 1e-5, 0):
            yield f"the {signal.name.lower()} signals in {dtype} are {actual.tolist()}, not {expected.tolist()}"


class Choice:
    """Chooses for each dtype the first of a device's back ends to pass its check. With none, the host measures."""

    def __init__(self, arrays: Arrays, makers: Sequence[Callable[[Arrays], Backend]]) -> None:
        self.arrays, self.makers = arrays, makers
        self._backends: dict[int, Backend] = {}
        self._chosen: dict[str, Backend | None] = {}
        self._reads_strided: dict[str, bool] = {}

    def made(self, index: int) -> Backend:
        """Return the back end that `makers[index]` builds, without checking it. It is built once."""
        if index not in self._backends:
            with self.arrays.quietly():
                self._backends[index] = self.makers[index](self.arrays)
        return self._backends[index]

    def backend(self, dtype: str) -> Backend | None:
        """Return the first back end that passes its check for `dtype`, or None. Other dtypes use float32's back end."""
        dtype = dtype if dtype in TYPES else TYPES[0]
        if dtype not in self._chosen:
            self._chosen[dtype] = next(
                filter(None, (self._checked_backend(i, dtype) for i in range(len(self.makers)))), None
            )
        return self._chosen[dtype]

    def reads_in_place(self, form: Form) -> bool:
        """Return whether the back end can read a strided tensor without a contiguous copy.

        The code for strided tensors is compiled and checked only when it is first needed.
        """
        if (backend := self.backend(dtype := TYPE_NAMES[form.kind])) is None or not backend.reads_in_place(form):
            return False
        if dtype not in self._reads_strided:
            self._reads_strided[dtype] = not (messages := strided_faults(backend, dtype))
            for fault in messages[:1]:
                warn(f"a back end for {self.arrays.name} failed its check ({fault}), so strided tensors are copied")
        return self._reads_strided[dtype]

    def _checked_backend(self, index: int, dtype: str) -> Backend | None:
        """Return back end number `index` if it gives correct results for `dtype`. Otherwise warn and return None."""
        try:
            messages = faults(self.made(index), dtype)
        except own_faults() as error:  # a device may lack any operation
            messages = [f"it raised {describe(error)}"]
        if not messages:
            return self.made(index)
        instead = (
            "the next one is used" if index + 1 < len(self.makers) else "tensors are copied to the host, which is slow"
        )
        warn(
            f"a back end for {self.arrays.name} failed its check ({messages[0]}), so {instead}. Run trainprobe selftest"
        )
        return None
