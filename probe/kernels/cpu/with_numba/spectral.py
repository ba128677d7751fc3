"""Multiplies a vector by WᵀW, reading the matrix W once and in place."""

from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.histogram import values_of
from trainprobe.kernels.cpu.with_numba.jit import entry, f64, i64, reduction

_BATCH = 512


@reduction
def _add_row(row: Any, scale: float, vector: Any, out: Any) -> None:
    """Add one matrix row's term of scale² WᵀW `vector` to `out`: the row, times scale² and its dot product with
    `vector`.
    """
    product = 0.0
    for i in range(len(vector)):
        product += f64(row[i]) * vector[i]
    product = product * scale * scale
    for i in range(len(vector)):
        out[i] += product * f64(row[i])


@entry
def gram_product(columns: Any, layouts: Any, index: int, scale: float, vector: Any, row: Any, out: Any) -> None:
    """Add scale² WᵀW `vector` to `out`, where W is the table's tensor `index`. `row` is a buffer for one row of W."""
    tensor = elements.locate(columns, layouts, index)
    address, numel, kind, layout = tensor
    width, target = len(vector), i64(row.ctypes.data)
    for origin in range(0, numel, width):
        if kind == t.F32 and not layout:
            _add_row(simd.pointer(address + 4 * origin, np.float32), scale, vector, out)
        else:
            for start in range(0, width, _BATCH):
                values_of(tensor, 1.0, origin + start, min(_BATCH, width - start), target + 8 * start)
            _add_row(simd.pointer(target, np.float64), scale, vector, out)
