"""Seeing the batches that data set iterators hand out. MindSpore samples in C++, and shows no indices."""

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
_epochs: "weakref.WeakKeyDictionary[Any, tuple[Epoch, int]]" = weakref.WeakKeyDictionary()  # with the next position
_Failed = Callable[[Exception], None]


def watch_loaders(failed: _Failed) -> Undo:
    return _watching.add(failed)


def _begin(iterator: Any) -> Epoch:
    """Its length is not asked for, since that may read the whole data set."""
    dataset = _compat.original_dataset(iterator)
    size = getattr(dataset, "batch_size", None)
    return LOG.begin(
        id(dataset), 0, LoaderFacts(None, size if type(size) is int else None, bool(dataset.is_shuffled()), None)
    )


def _note(iterator: Any, batch: Any, wait_s: float) -> None:
    epoch, position = _epochs.get(iterator) or (_begin(iterator), 0)
    _epochs[iterator] = epoch, position + 1
    tensors = [one for _, one in tensors_in(batch, ms.Tensor)]
    largest = max(tensors, key=lambda one: one.size, default=None)
    integers = [
        own.asnumpy() if own.dtype in (ms.int64, ms.int32) and own.size and device_of(own) == "CPU" else None
        for own in tensors
    ]
    for note in LOG.notes:
        note.of_loader([tensor.shape for tensor in tensors], integers)
    if largest is not None:
        is_readable = device_of(largest) == "CPU" and largest.dtype != ms.bfloat16
        prints = [fingerprint(largest.asnumpy().flat[:: stride_for(largest.size)])] if is_readable else []
        LOG.add(epoch, position, None, [one.shape for one in tensors], largest.size, prints, (), wait_s)


def _around(call: Callable[..., Any], iterator: Any) -> Any:
    began = time.perf_counter()
    try:
        batch = call(iterator)
    except StopIteration:
        _epochs.pop(iterator, None)
        raise
    try:
        _note(iterator, batch, time.perf_counter() - began)
    except own_faults() as error:  # it becomes a gap
        for failed in _watching.all:
            failed(error)
    return batch


def _install(undo: ExitStack) -> None:
    undo.callback(_epochs.clear)
    undo.callback(LOG.clear)
    undo.callback(patches.LOADER_NEXT.apply(_around))


_watching = Subscribers[_Failed](_install)
