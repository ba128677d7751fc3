"""Defines the two Triton kernels. Each takes tables in device memory, so one launch handles any number of tensors.

Every argument that is not a `constexpr` is an int64, and all but `first` and `chunk_count` are addresses.
"""

import triton
import triton.language as tl

from trainprobe.core import schema
from trainprobe.core.source import Signal
from trainprobe.kernels.cpu import sampling
from trainprobe.kernels.device import backend
from trainprobe.kernels.device.fused import narrow_scan, wide_scan
from trainprobe.kernels.device.fused.elements import (
    CHUNK_WORDS,
    RESULT_WORDS,
    TENSOR_WORDS,
    load_bits,
    pointer,
    strided_offsets,
    unscaled,
    value,
)

SIGNAL_LANES = 1024  # elements of a sample that one program compares
_LANES, _SIGNAL_WORDS = tl.constexpr(SIGNAL_LANES), tl.constexpr(backend.SIGNAL_WORDS)
_SAMPLE, _RUN = tl.constexpr(schema.SAMPLE), tl.constexpr(sampling.RUN)
_UPDATE, _AGREEMENT = tl.constexpr(int(Signal.UPDATE)), tl.constexpr(int(Signal.AGREEMENT))
_MIN_MAGNITUDE, _MAX_MAGNITUDE = tl.constexpr(2.0**-126), tl.constexpr(2.0**126)


@triton.jit
def _copy_sample(
    address: tl.tensor, tensor: tl.tensor, runs: tl.tensor, divisor: tl.tensor, samples: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr,
) -> None:  # fmt: skip
    """Copy a tensor's sampled elements to its slot in `samples`, as unscaled float32."""
    numel, target = tl.load(tensor), pointer(samples, tl.float32) + tl.load(tensor + 1)
    if numel <= _SAMPLE:
        for start in range(0, numel.to(tl.int32), _LANES):
            index = start + tl.arange(0, _LANES)
            used = index < numel.to(tl.int32)
            bits = load_bits(address, strided_offsets(tensor, index) if STRIDED else index, used, DTYPE)
            tl.store(target + index, value(unscaled(bits, divisor, DIVIDES), DTYPE), used)
    else:
        starts = pointer(runs, tl.int64) + tl.load(tensor + 2)
        for first_run in range(0, _SAMPLE // _RUN, _LANES // _RUN):
            run, within = first_run + tl.arange(0, _LANES // _RUN), tl.arange(0, _RUN)[None, :]
            indices = tl.load(starts + run)[:, None] + within
            offsets = strided_offsets(tensor, indices.to(tl.int32)) if STRIDED else indices
            if DTYPE == "float32":
                taken = tl.load(pointer(address, tl.int32) + offsets)
            else:
                taken = tl.load(pointer(address, tl.int16) + offsets).to(tl.int32)
            tl.store(target + run[:, None] * _RUN + within, value(unscaled(taken, divisor, DIVIDES), DTYPE))


@triton.jit(do_not_specialize=range(11))
def read(
    first: tl.int64, chunk_count: tl.int64, chunks: tl.int64, tensors: tl.int64, runs: tl.int64, keys: tl.int64,
    offsets: tl.int64, base: tl.int64, divisor: tl.int64, out: tl.int64, samples: tl.int64,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """Measure and sample a list of tensors. The first `chunk_count` programs each measure a chunk; the rest each sample
    a tensor.

    A tensor's address is `base` plus its entry in `offsets`. The launch's first program has the number `first`.
    """
    program = first + tl.program_id(0).to(tl.int64)
    if program < chunk_count:
        chunk, result = (
            pointer(chunks, tl.int64) + program * CHUNK_WORDS,
            pointer(out, tl.int64) + program * RESULT_WORDS,
        )
        index, key_pointer = tl.load(chunk), pointer(keys, tl.int32)
        address = base + tl.load(pointer(offsets, tl.int64) + index)
        if NARROW:
            narrow_scan.scan(address, chunk, key_pointer, divisor, result, DTYPE, DIVIDES)
        else:
            tensor, aligned_keys = pointer(tensors, tl.int64) + index * TENSOR_WORDS, tl.multiple_of(key_pointer, 16)
            wide_scan.scan(address, tensor, chunk, aligned_keys, divisor, result, DTYPE, DIVIDES, STRIDED)
    else:
        sampled = program - chunk_count
        source = base + tl.load(pointer(offsets, tl.int64) + sampled)
        _copy_sample(
            source, pointer(tensors, tl.int64) + sampled * TENSOR_WORDS, runs, divisor, samples, DTYPE, DIVIDES, STRIDED
        )


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    """Return the number of true flags, as a float32."""
    return tl.sum(tl.where(flags, 1.0, 0.0))


@triton.jit
def _store_series(result: tl.tensor, values: tl.tensor) -> None:
    """Store three floats at `result`: a scale, the sum of squares of the scaled finite values, and their count."""
    is_finite = tl.abs(values) < float("inf")
    magnitudes = tl.where(is_finite, tl.abs(values), 0.0)
    scale = 1.0 / tl.minimum(tl.maximum(tl.max(magnitudes), _MIN_MAGNITUDE), _MAX_MAGNITUDE)
    tl.store(result, scale)
    tl.store(result + 1, tl.sum((magnitudes * scale) * (magnitudes * scale)))
    tl.store(result + 2, _count(is_finite))


@triton.jit
def _store_count(result: tl.tensor, count: tl.tensor) -> None:
    """Store a bare count at `result` in the layout of `_store_series`, with a scale of 1 and a sum of 0."""
    tl.store(result, 1.0)
    tl.store(result + 1, 0.0)
    tl.store(result + 2, count)


@triton.jit
def _bias_correction(exponent: tl.tensor) -> tl.tensor:
    """Return Adam's bias correction, 1 - exp(exponent), where `exponent` is the step count times log(beta).

    Near 0 it uses a Taylor series, since the subtraction would lose most of its digits.
    """
    x = tl.zeros([8], tl.float32) + exponent  # Ascend has `exp` only for vectors
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.sum(tl.where(x > -0.25, series, 1 - tl.exp(x))) / 8


@triton.jit(do_not_specialize=range(8))
def compare(
    first: tl.int64, rows: tl.int64, out: tl.int64, samples: tl.int64, second_samples: tl.int64,
    third_samples: tl.int64, constants: tl.int64, counts: tl.int64, SIGNAL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a signal's partial sums from two or three lists' samples. Each program handles one row of `rows`.

    A row has a count of elements, its pair's index, and where the elements start in each list's samples.
    """
    program, lanes = first + tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    row, result = pointer(rows, tl.int64) + program * 5, pointer(out, tl.float32) + program * _SIGNAL_WORDS
    count = tl.load(row).to(tl.int32)
    used = lanes < count
    first_values = tl.load(pointer(samples, tl.float32) + tl.load(row + 2) + lanes, used, float("nan"))
    second_values = tl.load(pointer(second_samples, tl.float32) + tl.load(row + 3) + lanes, used, float("nan"))
    if SIGNAL == _UPDATE:
        _store_series(result, second_values - first_values)
        differing = first_values.to(tl.int32, bitcast=True) ^ second_values.to(tl.int32, bitcast=True)
        moved = tl.minimum(differing & 0x7FFFFFFF | differing >> 31 & 1, 1)
        _store_count(result + 3, (count - tl.sum(moved)).to(tl.float32))
    elif SIGNAL == _AGREEMENT:
        signed = (
            (tl.abs(first_values) > 0)
            & (tl.abs(first_values) < float("inf"))
            & (tl.abs(second_values) > 0)
            & (tl.abs(second_values) < float("inf"))
        )
        _store_count(result, _count(signed))
        _store_count(
            result + 3,
            _count(signed & (((first_values > 0) & (second_values > 0)) | ((first_values < 0) & (second_values < 0)))),
        )
    else:
        second_moment = tl.load(pointer(third_samples, tl.float32) + tl.load(row + 4) + lanes, used, float("nan"))
        adam_row = pointer(constants, tl.float32) + tl.load(row + 1) * 4
        step_count = tl.maximum(tl.load(pointer(counts, tl.float32) + tl.load(adam_row + 3).to(tl.int32)), 1.0)
        root = tl.sqrt_rn(second_moment) / tl.sqrt_rn(
            tl.zeros([_LANES], tl.float32) + _bias_correction(step_count * tl.load(adam_row + 1))
        )
        root, eps = tl.where(root < float("inf"), root, float("nan")), tl.load(adam_row + 2)
        _store_series(result, second_values / _bias_correction(step_count * tl.load(adam_row)) / (root + eps))
        _store_series(result + 3, first_values / tl.where(root < eps, eps, root))
