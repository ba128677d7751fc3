"""Observes the batches that dataset iterators return. MindSpore samples in C++, and shows no sample indices."""

import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.patch import Subscribers, Undo
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.core.data.draws import DrawLog, Epoch, LoaderFacts, fingerprint, stride_for
from trainprobe.core.interrupts import own_faults
from trainprobe.core.passes.autograd import tensors_in

LOG = DrawLog()
# By iterator: its epoch, and the position of its next batch.
_epochs: "weakref.WeakKeyDictionary[Any, tuple[Epoch, int]]" = weakref.WeakKeyDictionary()
_ErrorHandler = Callable[[Exception], None]


def watch_loaders(on_error: _ErrorHandler) -> Undo:
    """Start logging the batches of all dataset iterators, and return a function that stops it.

    `on_error` is called with any error in the logging.
    """
    return _error_handlers.add(on_error)


def _begin_epoch(iterator: Any) -> Epoch:
    """Log the start of an epoch of the iterator's dataset, and return the epoch.

    The dataset's length is not asked for, since that may read the whole dataset.
    """
    dataset = _compat.original_dataset(iterator)
    size = getattr(dataset, "batch_size", None)
    return LOG.begin(
        id(dataset), 0, LoaderFacts(None, size if type(size) is int else None, bool(dataset.is_shuffled()), None)
    )


def _log_batch(iterator: Any, batch: Any, wait_s: float) -> None:
    """Log a batch from an iterator: its shapes, a fingerprint of its largest tensor, and the time spent waiting."""
    epoch, position = _epochs.get(iterator) or (_begin_epoch(iterator), 0)
    _epochs[iterator] = epoch, position + 1
    tensors = [tensor for _, tensor in tensors_in(batch, ms.Tensor)]
    largest = max(tensors, key=lambda tensor: tensor.size, default=None)
    integers = [
        tensor.asnumpy()
        if tensor.dtype in (ms.int64, ms.int32) and tensor.size and device_of(tensor) == "CPU"
        else None
        for tensor in tensors
    ]
    for note in LOG.notes:
        note.of_loader([tensor.shape for tensor in tensors], integers)
    if largest is not None:
        is_readable = device_of(largest) == "CPU" and largest.dtype != ms.bfloat16
        fingerprints = [fingerprint(largest.asnumpy().flat[:: stride_for(largest.size)])] if is_readable else []
        LOG.add(epoch, position, None, [tensor.shape for tensor in tensors], largest.size, fingerprints, (), wait_s)


def _around_next(call: Callable[..., Any], iterator: Any) -> Any:
    """Run an intercepted `__next__` of a dataset iterator, timing it and logging the batch."""
    began = time.perf_counter()
    try:
        batch = call(iterator)
    except StopIteration:
        _epochs.pop(iterator, None)
        raise
    try:
        _log_batch(iterator, batch, time.perf_counter() - began)
    except own_faults() as error:  # the error is recorded as a gap
        for on_error in _error_handlers.all:
            on_error(error)
    return batch


def _install(undo: ExitStack) -> None:
    """Patch the dataset iterators' `__next__`, and have `undo` remove the patch and clear the log."""
    undo.callback(_epochs.clear)
    undo.callback(LOG.clear)
    undo.callback(patches.LOADER_NEXT.apply(_around_next))


_error_handlers = Subscribers[_ErrorHandler](_install)
