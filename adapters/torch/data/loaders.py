"""Seeing the batches that `DataLoader`s hand out. The sampler is never asked twice, so the order stays as it is."""

import math
import time
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainprobe.adapters.common.patch import Subscribers, Undo
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.device.tensors import flat_view
from trainprobe.core.arrays import Int64s
from trainprobe.core.data.draws import MOST_FINGERPRINTS, DrawLog, Epoch, LoaderFacts, fingerprint, stride_for
from trainprobe.core.interrupts import own_faults
from trainprobe.core.passes.autograd import tensors_in

LOG = DrawLog()
_INDICES = torch.int64, torch.int32
_PLAIN = {torch.Tensor}
_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_epochs: "weakref.WeakKeyDictionary[Any, Epoch]" = weakref.WeakKeyDictionary()  # by iterator
_Failed = Callable[[Exception], None]


def watch_loaders(failed: _Failed) -> Undo:
    return _watching.add(failed)


def _shuffles(sampler: Any) -> bool | None:
    for _ in range(3):  # through batch samplers, and the wrappers that trainers put around them
        if isinstance(sampler, _RANDOM):
            return True
        if isinstance(sampler, data.SequentialSampler | data.DistributedSampler):
            return bool(getattr(sampler, "shuffle", False))
        inner = getattr(sampler, "__dict__", {})
        sampler = inner.get("sampler", inner.get("batch_sampler"))
    return None


def _length(sampler: Any) -> int | None:
    """Only PyTorch's own samplers are asked: another may count its batches by drawing them."""
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return len(sampler) if type(inner) in (*_RANDOM, data.SequentialSampler, data.DistributedSampler) else None


def _keeps_order(collate: Any) -> bool:
    """A program's own function may sort the samples, as by length, and what it was given cannot be seen."""
    if type(collate).__name__ == "RemoveColumnsCollator":  # transformers puts it around any other
        collate = collate.data_collator
    maker = collate if isinstance(collate, types.FunctionType) else type(collate)
    return collate is data.default_collate or maker.__module__ == "transformers.data.data_collator"


def _begin(iterator: Any, position: int) -> Epoch:
    dataset, sampler, has_batches, workers = _compat.loader_parts(iterator)
    size = getattr(sampler, "batch_size", None) if has_batches else None
    facts = _length(sampler), size if type(size) is int else None, _shuffles(sampler)
    epoch = _epochs[iterator] = LOG.begin((id(dataset), *facts), position, LoaderFacts(*facts, workers))
    epoch.keeps_order = bool(has_batches) and _keeps_order(_compat.collate_function(iterator))
    return epoch


def _note_indices(iterator: Any, indices: Any, _: float) -> None:
    position, epoch = _compat.batch_being_asked_for(iterator), _epochs.get(iterator)
    if epoch is None or not position:  # persistent workers keep their iterator for the next epoch
        epoch = _begin(iterator, position)
    if _compat.is_in_order(iterator) and (samples := _samples(indices)) is not None:
        epoch.indices[position] = samples


def _samples(indices: Any) -> Int64s | None:
    """A stream has none, and a data set may have keys of any kind."""
    if isinstance(indices, int | np.integer):
        indices = [indices]
    if type(indices) is not list or not indices:
        return None
    if isinstance(indices[0], int | np.integer) or (type(indices[0]) is torch.Tensor and indices[0].is_cpu):
        try:
            return np.fromiter(indices, np.int64, len(indices))
        except (TypeError, ValueError, OverflowError):
            return None
    return None


def _note_batch(iterator: Any, batch: Any, wait_s: float) -> None:
    position = _compat.batches_yielded(iterator) - 1
    epoch = _epochs.get(iterator) or _begin(iterator, position + 1)
    inside = (
        batch
        if type(batch) is list and set(map(type, batch)) == _PLAIN
        else (one for _, one in tensors_in(batch, torch.Tensor))
    )
    with _compat.without_function_modes():
        tensors = [one for one in inside if type(one) in _PLAIN and not one.is_nested]
        shapes = [tuple(one.shape) for one in tensors]
        sizes = list(map(math.prod, shapes))
        numel = max(sizes, default=0)
        largest = [tensor for tensor, size in zip(tensors, sizes, strict=True) if size == numel][:MOST_FINGERPRINTS]
        prints = [fingerprint(view[:: stride_for(numel)]) for view in map(flat_view, largest) if view is not None]
        integers = [
            flat_view(tensor) if tensor.dtype in _INDICES and tensor.numel() else None for tensor in tensors[:8]
        ]
    for note in LOG.notes:
        note.of_loader(shapes[:8], integers)
    samples = epoch.indices.pop(position, None)
    LOG.add(epoch, position, samples, shapes, numel, prints, list(map(weakref.ref, tensors[:8])), wait_s)


def _then(note: Callable[[Any, Any, float], None]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def noted(iterator: Any, result: Any, seconds: float) -> None:
        try:
            note(iterator, result, seconds)
        except own_faults() as error:  # it becomes a gap
            for failed in _watching.all:
                failed(error)

    def around(call: Callable[..., Any], iterator: Any) -> Any:
        began = time.perf_counter()
        noted(iterator, result := call(iterator), time.perf_counter() - began)
        return result

    _compat.never_compile(around)
    return around


def _install(undo: ExitStack) -> None:
    undo.callback(_epochs.clear)
    undo.callback(LOG.clear)
    undo.callback(patches.LOADER_INDICES.apply(_then(_note_indices)))
    undo.callback(patches.LOADER_NEXT.apply(_then(_note_batch)))


_watching = Subscribers[_Failed](_install)
