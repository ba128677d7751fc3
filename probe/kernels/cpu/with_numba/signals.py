"""Kernels for what one tensor alone does not show: the update, and how gradient and state relate.

A batch of fp32 or bf16 is first worked in float32, and again in float64 only if that overflowed, underflowed
or met a NaN. A complex element counts as its two parts. Results are NaN where nothing could be measured.
"""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.jit import entry, f64, helper, i32, i64, reduction

_BATCH = 1024
_BATCH_BYTES = 16 * _BATCH
_FAR = 2.0**600


@helper
def _fetch(tensor: elements.Tensor, start: int, count: int, staging: int) -> int:
    """Return the address of `count` neighbouring elements, which are gathered into `staging` if they lie apart."""
    address, _, kind, layout = tensor
    if not layout:
        return int(address + start * t.ITEM_SIZE[kind])
    elements.gather(address, t.ITEM_SIZE[kind], layout, start, count, staging)
    return staging


@helper
def _values(tensor: elements.Tensor, start: int, count: int, target: int) -> int:
    staging = simd.scratch(_BATCH_BYTES)
    return elements.decode(_fetch(tensor, start, count, staging), tensor[2], count, target)


@helper
def _is_single(kind: int) -> bool:
    return kind == t.F32 or kind == t.BF16


@helper
def _singles(address: int, kind: int, count: int, target: int) -> Any:
    """Elements of fp32 in place, or those of bf16 widened into `target`."""
    if kind == t.BF16:
        for i in range(count):
            simd.pointer(target, np.uint32)[i] = simd.pointer(address, np.uint16)[i] << 16
    return simd.pointer(target if kind == t.BF16 else address, np.float32)


@helper
def _fetch_singles(tensor: elements.Tensor, start: int, count: int, target: int) -> Any:
    return _singles(_fetch(tensor, start, count, target + 4 * _BATCH), tensor[2], count, target)


@helper
def _is_sound(squares: float) -> bool:
    return 1e-25 < squares < 1e37


@helper
def _count_equal(first: Any, second: Any, count: int) -> int:
    equal = i32(0)
    for i in range(count):
        equal = i32(equal + (first[i] == second[i]))
    return int(equal)


@helper
def _same_bits(first: int, second: int, size: int, count: int) -> int:
    if size == 4:
        return _count_equal(simd.pointer(first, np.uint32), simd.pointer(second, np.uint32), count)
    if size == 2:
        return _count_equal(simd.pointer(first, np.uint16), simd.pointer(second, np.uint16), count)
    same = 0
    for i in range(count):
        one, other = simd.pointer(first + i * size, np.uint8), simd.pointer(second + i * size, np.uint8)
        same += _count_equal(one, other, size) == size
    return same


@reduction
def _squared_change(before: Any, after: Any, count: int, scale: float) -> tuple[float, int]:
    squares, finite = 0.0, 0
    for i in range(count):
        change = after[i] - before[i]
        usable = abs(change) < math.inf
        change = change * scale if usable else 0.0
        squares += change * change
        finite += usable
    return squares, finite


@reduction
def _single_squared_change(before: Any, after: Any, count: int) -> float:
    squares = np.float32(0)
    for i in range(count):
        change = after[i] - before[i]
        squares += change * change
    return f64(squares)


@entry
def update(tables: Any, pairs: Any, out: Any) -> None:
    """Compare weights before and after. The rows of `out` are the norm of the change, and the share that is unmoved.

    `tables` has the columns and layouts of each list, and `pairs` a row with the positions in each.
    """
    (earlier, earlier_layouts), (later, later_layouts) = tables
    staging, before, after = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    old, new = simd.pointer(before, np.float64), simd.pointer(after, np.float64)
    for index in range(pairs.shape[1]):
        copy = elements.locate(earlier, earlier_layouts, pairs[0, index])[0]
        tensor = elements.locate(later, later_layouts, pairs[1, index])
        _, numel, kind, _ = tensor
        size = t.ITEM_SIZE[kind]
        norm, single_squares, finite, unmoved = 0.0, 0.0, 0, 0
        for start in range(0, numel, _BATCH):
            count = min(_BATCH, numel - start)
            kept, now = copy + start * size, _fetch(tensor, start, count, staging)
            unmoved += _same_bits(kept, now, size, count)
            if _is_single(kind):
                was, becomes = _singles(kept, kind, count, before), _singles(now, kind, count, after)
                squares = _single_squared_change(was, becomes, count)
                if _is_sound(squares):
                    single_squares += squares
                    finite += count
                    continue
            elements.decode(kept, kind, count, before)
            parts = elements.decode(now, kind, count, after)
            scale = 1.0
            squares, usable = _squared_change(old, new, parts, scale)
            if size >= 8 and not 1e-200 < squares < 1e200:
                scale = _FAR if squares < 1 else 1 / _FAR
                squares, usable = _squared_change(old, new, parts, scale)
            norm = math.hypot(norm, math.sqrt(squares) / scale)
            finite += usable
        norm = math.hypot(norm, math.sqrt(single_squares))
        out[0, index] = norm if finite else math.nan
        out[1, index] = unmoved / numel


@helper
def _count_signs(first: Any, second: Any, count: int, zero: Any, infinity: Any) -> tuple[int, int]:
    signed = agreeing = i32(0)
    for i in range(count):
        one, other = abs(first[i]), abs(second[i])
        usable = (one > zero) & (one < infinity) & (other > zero) & (other < infinity)
        signed = i32(signed + usable)
        agreeing = i32(agreeing + (usable & ((first[i] > zero) == (second[i] > zero))))
    return i64(signed), i64(agreeing)


@entry
def agreement(tables: Any, pairs: Any, out: Any) -> None:
    """Give each gradient and momentum the share of equal signs, among the elements where both have one."""
    (gradients, gradient_layouts), (momenta, momentum_layouts) = tables
    first, second = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    for index in range(pairs.shape[1]):
        gradient = elements.locate(gradients, gradient_layouts, pairs[0, index])
        momentum = elements.locate(momenta, momentum_layouts, pairs[1, index])
        signed = agreeing = 0
        for start in range(0, gradient[1], _BATCH):
            count = min(_BATCH, gradient[1] - start)
            if _is_single(gradient[2]) and _is_single(momentum[2]):
                ours = _fetch_singles(gradient, start, count, first)
                theirs = _fetch_singles(momentum, start, count, second)
                counts = _count_signs(ours, theirs, count, np.float32(0), np.float32(math.inf))
            else:
                _values(gradient, start, count, first)
                parts = _values(momentum, start, count, second)
                counts = _count_signs(
                    simd.pointer(first, np.float64), simd.pointer(second, np.float64), parts, 0.0, math.inf
                )
            signed += counts[0]
            agreeing += counts[1]
        out[0, index] = agreeing / signed


@reduction
def _adam_sums(
    g: Any, m: Any, v: Any, count: int, g_scale: float, m_scale: float, v_scale: float, eps: float
) -> tuple[float, int, float, int]:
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
def _single_adam_sums(g: Any, m: Any, v: Any, count: int, v_scale: Any, eps: Any) -> tuple[float, float]:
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
    """Fill the rows of `out` with the RMS of Adam's update, and of the gradient over its root second moment.

    The lists are the gradients and the two moments. `constants` and `counts` are as in `AdamConstants`.
    """
    (gradients, gradient_layouts), (firsts, first_layouts), (seconds, second_layouts) = tables
    g, m, v = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    for index in range(pairs.shape[1]):
        gradient = elements.locate(gradients, gradient_layouts, pairs[0, index])
        first = elements.locate(firsts, first_layouts, pairs[1, index])
        second = elements.locate(seconds, second_layouts, pairs[2, index])
        g_scale = 1 / divisor if gradient[2] == t.F32 or gradient[2] == t.F64 else 1.0
        updates, eps = counts[i64(constants[3, index])], constants[2, index]
        m_scale, v_scale = 1 / (1 - constants[0, index] ** updates), 1 / (1 - constants[1, index] ** updates)
        # With a smaller epsilon, a second moment that float32 flushes to zero would matter.
        single = _is_single(gradient[2]) and _is_single(first[2]) and _is_single(second[2]) and eps >= 1e-12
        update_squares = gradient_squares = 0.0
        update_count = gradient_count = 0
        for start in range(0, gradient[1], _BATCH):
            count = min(_BATCH, gradient[1] - start)
            quick = math.nan, math.nan
            if single:
                quick = _single_adam_sums(
                    _fetch_singles(gradient, start, count, g),
                    _fetch_singles(first, start, count, m),
                    _fetch_singles(second, start, count, v),
                    count,
                    np.float32(v_scale),
                    np.float32(eps),
                )
            if _is_sound(quick[0]) and _is_sound(quick[1]):
                sums = quick[0] * m_scale * m_scale, count, quick[1] * g_scale * g_scale, count
            else:
                _values(gradient, start, count, g)
                _values(first, start, count, m)
                parts = _values(second, start, count, v)
                gs, ms, vs = simd.pointer(g, np.float64), simd.pointer(m, np.float64), simd.pointer(v, np.float64)
                sums = _adam_sums(gs, ms, vs, parts, g_scale, m_scale, v_scale, eps)
            update_squares += sums[0]
            update_count += sums[1]
            gradient_squares += sums[2]
            gradient_count += sums[3]
        out[0, index] = math.sqrt(update_squares / update_count)
        out[1, index] = math.sqrt(gradient_squares / gradient_count)
