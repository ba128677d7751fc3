"""Computes the signals, which compare tensors: the weight update, and how gradient and optimizer state relate.

A batch of fp32 or bf16 is first computed in float32, and again in float64 only if that overflowed, underflowed or met a
NaN. A complex element counts as its two parts. Results are NaN where nothing could be measured.
"""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.jit import entry, f64, helper, i32, i64, reduction

_BATCH = 1024
_BATCH_BYTES = 16 * _BATCH
_RESCALE = 2.0**600


@helper
def _contiguous_address(tensor: elements.Tensor, start: int, count: int, staging: int) -> int:
    """Return the address of `count` of a tensor's elements from `start`, gathered into `staging` unless contiguous."""
    address, _, kind, layout = tensor
    if not layout:
        return int(address + start * t.ITEM_SIZE[kind])
    elements.gather(address, t.ITEM_SIZE[kind], layout, start, count, staging)
    return staging


@helper
def _fetch_float64(tensor: elements.Tensor, start: int, count: int, target: int) -> int:
    """Write `count` of a tensor's elements to `target` as float64, and return the number of values written."""
    staging = simd.scratch(_BATCH_BYTES)
    return elements.decode(_contiguous_address(tensor, start, count, staging), tensor[2], count, target)


@helper
def _fits_float32(kind: int) -> bool:
    """Return whether the dtype is fp32 or bf16, which take the fast float32 path."""
    return kind == t.F32 or kind == t.BF16


@helper
def _as_float32(address: int, kind: int, count: int, target: int) -> Any:
    """Return a float32 pointer to the elements: fp32 in place, and bf16 after widening it into `target`."""
    if kind == t.BF16:
        for i in range(count):
            simd.pointer(target, np.uint32)[i] = simd.pointer(address, np.uint16)[i] << 16
    return simd.pointer(target if kind == t.BF16 else address, np.float32)


@helper
def _fetch_float32(tensor: elements.Tensor, start: int, count: int, target: int) -> Any:
    """Return a float32 pointer to `count` elements of an fp32 or bf16 tensor. `target` is scratch memory."""
    return _as_float32(_contiguous_address(tensor, start, count, target + 4 * _BATCH), tensor[2], count, target)


@helper
def _is_safe_in_float32(squares: float) -> bool:
    """Return whether a float32 sum of squares is far enough from underflow and overflow to be trusted."""
    return 1e-25 < squares < 1e37


@helper
def _count_equal(first: Any, second: Any, count: int) -> int:
    """Return at how many of the first `count` indices the two arrays are equal."""
    equal = i32(0)
    for i in range(count):
        equal = i32(equal + (first[i] == second[i]))
    return int(equal)


@helper
def _count_identical(first: int, second: int, size: int, count: int) -> int:
    """Return how many of `count` elements, each of `size` bytes, have the same bits at the two addresses."""
    if size == 4:
        return _count_equal(simd.pointer(first, np.uint32), simd.pointer(second, np.uint32), count)
    if size == 2:
        return _count_equal(simd.pointer(first, np.uint16), simd.pointer(second, np.uint16), count)
    same = 0
    for i in range(count):
        first_bytes, second_bytes = simd.pointer(first + i * size, np.uint8), simd.pointer(second + i * size, np.uint8)
        same += _count_equal(first_bytes, second_bytes, size) == size
    return same


@reduction
def _squared_change(before: Any, after: Any, count: int, scale: float) -> tuple[float, int]:
    """Return the sum of the squares of `(after - before) * scale` over the finite differences, and their count."""
    squares, finite = 0.0, 0
    for i in range(count):
        change = after[i] - before[i]
        usable = abs(change) < math.inf
        change = change * scale if usable else 0.0
        squares += change * change
        finite += usable
    return squares, finite


@reduction
def _squared_change_float32(before: Any, after: Any, count: int) -> float:
    """Return the sum of the squares of `after - before`, accumulated in float32 with no check for NaN or Inf."""
    squares = np.float32(0)
    for i in range(count):
        change = after[i] - before[i]
        squares += change * change
    return f64(squares)


@entry
def update(tables: Any, pairs: Any, out: Any) -> None:
    """Compare weights before and after a step. Fill `out` with the norm of each change and the fraction unchanged.

    `tables` has the columns and layouts of each list, and `pairs` has a row of tensor indices for each list.
    """
    (earlier, earlier_layouts), (later, later_layouts) = tables
    staging, before, after = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    old, new = simd.pointer(before, np.float64), simd.pointer(after, np.float64)
    for index in range(pairs.shape[1]):
        old_copy = elements.locate(earlier, earlier_layouts, pairs[0, index])[0]
        tensor = elements.locate(later, later_layouts, pairs[1, index])
        _, numel, kind, _ = tensor
        size = t.ITEM_SIZE[kind]
        norm, float32_squares, finite, unmoved = 0.0, 0.0, 0, 0
        for start in range(0, numel, _BATCH):
            count = min(_BATCH, numel - start)
            old_address, new_address = old_copy + start * size, _contiguous_address(tensor, start, count, staging)
            unmoved += _count_identical(old_address, new_address, size, count)
            if _fits_float32(kind):
                old_floats, new_floats = (
                    _as_float32(old_address, kind, count, before),
                    _as_float32(new_address, kind, count, after),
                )
                squares = _squared_change_float32(old_floats, new_floats, count)
                if _is_safe_in_float32(squares):
                    float32_squares += squares
                    finite += count
                    continue
            elements.decode(old_address, kind, count, before)
            value_count = elements.decode(new_address, kind, count, after)
            scale = 1.0
            squares, usable = _squared_change(old, new, value_count, scale)
            if size >= 8 and not 1e-200 < squares < 1e200:
                scale = _RESCALE if squares < 1 else 1 / _RESCALE
                squares, usable = _squared_change(old, new, value_count, scale)
            norm = math.hypot(norm, math.sqrt(squares) / scale)
            finite += usable
        norm = math.hypot(norm, math.sqrt(float32_squares))
        out[0, index] = norm if finite else math.nan
        out[1, index] = unmoved / numel


@helper
def _count_signs(first: Any, second: Any, count: int, zero: Any, infinity: Any) -> tuple[int, int]:
    """Return how many pairs of elements are both finite and nonzero, and how many of those have the same sign."""
    signed = agreeing = i32(0)
    for i in range(count):
        first_abs, second_abs = abs(first[i]), abs(second[i])
        usable = (first_abs > zero) & (first_abs < infinity) & (second_abs > zero) & (second_abs < infinity)
        signed = i32(signed + usable)
        agreeing = i32(agreeing + (usable & ((first[i] > zero) == (second[i] > zero))))
    return i64(signed), i64(agreeing)


@entry
def agreement(tables: Any, pairs: Any, out: Any) -> None:
    """Fill `out` with the fraction of elements at which each gradient and its momentum have the same sign.

    Only elements that are finite and nonzero in both are counted.
    """
    (gradients, gradient_layouts), (momenta, momentum_layouts) = tables
    g_buffer, m_buffer = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    for index in range(pairs.shape[1]):
        gradient = elements.locate(gradients, gradient_layouts, pairs[0, index])
        momentum = elements.locate(momenta, momentum_layouts, pairs[1, index])
        signed = agreeing = 0
        for start in range(0, gradient[1], _BATCH):
            count = min(_BATCH, gradient[1] - start)
            if _fits_float32(gradient[2]) and _fits_float32(momentum[2]):
                gradient_floats = _fetch_float32(gradient, start, count, g_buffer)
                momentum_floats = _fetch_float32(momentum, start, count, m_buffer)
                counts = _count_signs(gradient_floats, momentum_floats, count, np.float32(0), np.float32(math.inf))
            else:
                _fetch_float64(gradient, start, count, g_buffer)
                value_count = _fetch_float64(momentum, start, count, m_buffer)
                counts = _count_signs(
                    simd.pointer(g_buffer, np.float64), simd.pointer(m_buffer, np.float64), value_count, 0.0, math.inf
                )
            signed += counts[0]
            agreeing += counts[1]
        out[0, index] = agreeing / signed


@reduction
def _adam_sums(
    g: Any, m: Any, v: Any, count: int, g_scale: float, m_scale: float, v_scale: float, eps: float
) -> tuple[float, int, float, int]:
    """Return the sum of squares and the count of the finite values of Adam's update, and then of g/sqrt(v)."""
    update_squares = gradient_squares = 0.0
    updates = gradients = 0
    for i in range(count):
        root = math.sqrt(v[i] * v_scale)
        step, ratio = m[i] * m_scale / (root + eps), g[i] * g_scale / (eps if root < eps else root)
        step_usable = (abs(step) < math.inf) & (root < math.inf)
        ratio_usable = (abs(ratio) < math.inf) & (root < math.inf)
        update_squares += step * step if step_usable else 0.0
        gradient_squares += ratio * ratio if ratio_usable else 0.0
        updates += step_usable
        gradients += ratio_usable
    return update_squares, updates, gradient_squares, gradients


@reduction
def _adam_sums_float32(g: Any, m: Any, v: Any, count: int, v_scale: Any, eps: Any) -> tuple[float, float]:
    """Return the sums of squares of m/(sqrt(v)+eps) and g/sqrt(v) in float32, or NaN if a sqrt(v) is not finite."""
    update_squares = gradient_squares = roots = np.float32(0)
    for i in range(count):
        root = np.sqrt(v[i] * v_scale)
        step, ratio = m[i] / (root + eps), g[i] / (eps if root < eps else root)
        update_squares += step * step
        gradient_squares += ratio * ratio
        roots += root
    return (f64(update_squares), f64(gradient_squares)) if roots < math.inf else (math.nan, math.nan)


@entry
def adam(tables: Any, pairs: Any, divisor: float, constants: Any, counts: Any, out: Any) -> None:
    """Fill the rows of `out` with the RMS of Adam's update, and of the gradient over the root of its second moment.

    `tables` has the gradients and the two moments. `constants` and `counts` are as in `AdamConstants`.
    """
    (gradients, gradient_layouts), (firsts, first_layouts), (seconds, second_layouts) = tables
    g, m, v = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    for index in range(pairs.shape[1]):
        gradient = elements.locate(gradients, gradient_layouts, pairs[0, index])
        first = elements.locate(firsts, first_layouts, pairs[1, index])
        second = elements.locate(seconds, second_layouts, pairs[2, index])
        g_scale = 1 / divisor if gradient[2] == t.F32 or gradient[2] == t.F64 else 1.0
        step_count, eps = counts[i64(constants[3, index])], constants[2, index]
        m_scale, v_scale = 1 / (1 - constants[0, index] ** step_count), 1 / (1 - constants[1, index] ** step_count)
        # With a smaller epsilon, a second moment that float32 flushes to zero would matter.
        tries_float32 = (
            _fits_float32(gradient[2]) and _fits_float32(first[2]) and _fits_float32(second[2]) and eps >= 1e-12
        )
        update_squares = gradient_squares = 0.0
        update_count = gradient_count = 0
        for start in range(0, gradient[1], _BATCH):
            count = min(_BATCH, gradient[1] - start)
            fast_sums = math.nan, math.nan
            if tries_float32:
                fast_sums = _adam_sums_float32(
                    _fetch_float32(gradient, start, count, g),
                    _fetch_float32(first, start, count, m),
                    _fetch_float32(second, start, count, v),
                    count,
                    np.float32(v_scale),
                    np.float32(eps),
                )
            if _is_safe_in_float32(fast_sums[0]) and _is_safe_in_float32(fast_sums[1]):
                sums = fast_sums[0] * m_scale * m_scale, count, fast_sums[1] * g_scale * g_scale, count
            else:
                _fetch_float64(gradient, start, count, g)
                _fetch_float64(first, start, count, m)
                value_count = _fetch_float64(second, start, count, v)
                gs, ms, vs = simd.pointer(g, np.float64), simd.pointer(m, np.float64), simd.pointer(v, np.float64)
                sums = _adam_sums(gs, ms, vs, value_count, g_scale, m_scale, v_scale, eps)
            update_squares += sums[0]
            update_count += sums[1]
            gradient_squares += sums[2]
            gradient_count += sums[3]
        out[0, index] = math.sqrt(update_squares / update_count)
        out[1, index] = math.sqrt(gradient_squares / gradient_count)
