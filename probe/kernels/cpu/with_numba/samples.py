"""Copies the sample of a tensor, as `sampling` defines it."""

from typing import Any

from trainprobe.core.schema import SAMPLE
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.sampling import RUN, RUN_OFFSETS, RUNS
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.jit import entry, helper, i64


@helper
def _run_start(numel: int, run: int) -> int:
    """Return the index of the first element of the sampled run number `run`, in a tensor of `numel` elements."""
    runs = numel // RUN
    low, high = run * runs // RUNS, (run + 1) * runs // RUNS
    return int(low + (RUN_OFFSETS[run] * (high - low) >> 24)) * RUN


@helper
def first_run(numel: int, start: int) -> int:
    """Return the number of the first sampled run that begins at or after the element `start`."""
    run = i64(0)
    while run < RUNS and _run_start(numel, run) < start:
        run += 1
    return run


@helper
def copy_part(tensor: elements.Tensor, exact: bool, start: int, stop: int, run: int, target: int) -> int:
    """Copy the sampled runs that begin in the elements `start:stop` to their places in the sample at `target`.

    `run` is the number of the first such run. Return the number of the next run to copy. With `exact`, or for a small
    tensor, copy all of `start:stop`.
    """
    address, numel, kind, layout = tensor
    size = t.ITEM_SIZE[kind]
    if exact or numel <= SAMPLE:
        elements.gather(address, size, layout, start, stop - start, target + start * size)
        return run
    while run < RUNS:
        first = _run_start(numel, run)
        if first >= stop:
            break
        if layout or (size != 4 and size != 2):
            elements.gather(address, size, layout, first, RUN, target + run * RUN * size)
        elif size == 4:  # with a constant size the copy is one move, and the cache misses overlap
            simd.copy(target + run * RUN * 4, address + first * 4, RUN * 4)
        else:
            simd.copy(target + run * RUN * 2, address + first * 2, RUN * 2)
        run += 1
    return run


@entry
def copy(columns: Any, layouts: Any, targets: Any, exact: bool) -> None:
    """Copy each tensor's sample to its address in `targets`, unless that is 0."""
    for index in range(columns.shape[1]):
        if targets[index]:
            tensor = elements.locate(columns, layouts, index)
            copy_part(tensor, exact, i64(0), tensor[1], i64(0), targets[index])
