"""Records the batches that `DataLoader`s yield. The sampler is never asked twice, so the order stays as it is."""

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
_INDEX_DTYPES = torch.int64, torch.int32
_PLAIN = {torch.Tensor}
_RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_epochs: "weakref.WeakKeyDictionary[Any, Epoch]" = weakref.WeakKeyDictionary()  # by iterator
_OnFailure = Callable[[Exception], None]


def watch_loaders(failed: _OnFailure) -> Undo:
    """Record every DataLoader's batches in `LOG`, and return a function that stops this. Errors go to `failed`."""
    return _subscribers.add(failed)


def _shuffles(sampler: Any) -> bool | None:
    """Return whether a sampler shuffles, or None if its class is not known."""
    for _ in range(3):  # through batch samplers, and the wrappers that trainers put around them
        if isinstance(sampler, _RANDOM_SAMPLERS):
            return True
        if isinstance(sampler, data.SequentialSampler | data.DistributedSampler):
            return bool(getattr(sampler, "shuffle", False))
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("sampler", attributes.get("batch_sampler"))
    return None


def _sampler_length(sampler: Any) -> int | None:
    """Return the length of one of PyTorch's own samplers, and None for any other.

    Another sampler is not asked, since it may count its batches by drawing them.
    """
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return len(sampler) if type(inner) in (*_RANDOM_SAMPLERS, data.SequentialSampler, data.DistributedSampler) else None


def _collate_keeps_order(collate: Any) -> bool:
    """Return whether a collate function is known to keep the samples in order.

    A program's own function may sort them, as by length, and its input cannot be seen.
    """
    if type(collate).__name__ == "RemoveColumnsCollator":  # transformers puts it around any other
        collate = collate.data_collator
    definition = collate if isinstance(collate, types.FunctionType) else type(collate)
    return collate is data.default_collate or definition.__module__ == "transformers.data.data_collator"


def _begin_epoch(iterator: Any, position: int) -> Epoch:
    """Start a new epoch in the log for a DataLoader iterator, with its loader's settings, and return the epoch."""
    dataset, sampler, has_batches, workers = _compat.loader_parts(iterator)
    size = getattr(sampler, "batch_size", None) if has_batches else None
    facts = _sampler_length(sampler), size if type(size) is int else None, _shuffles(sampler)
    epoch = _epochs[iterator] = LOG.begin((id(dataset), *facts), position, LoaderFacts(*facts, workers))
    epoch.keeps_order = bool(has_batches) and _collate_keeps_order(_compat.collate_function(iterator))
    return epoch


def _note_indices(iterator: Any, indices: Any, _: float) -> None:
    """Keep the sample indices that a DataLoader iterator has just drawn, until their batch is yielded."""
    position, epoch = _compat.batch_being_asked_for(iterator), _epochs.get(iterator)
    if epoch is None or not position:  # persistent workers keep their iterator for the next epoch
        epoch = _begin_epoch(iterator, position)
    if _compat.is_in_order(iterator) and (samples := _sample_indices(indices)) is not None:
        epoch.indices[position] = samples


def _sample_indices(indices: Any) -> Int64s | None:
    """Return a batch's sample indices as an array, or None if they are not integers.

    An iterable dataset has no indices, and a map-style dataset may have keys of any kind.
    """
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
    """Log a batch that a DataLoader has yielded: its sample indices, shapes, fingerprints and waiting time."""
    position = _compat.batches_yielded(iterator) - 1
    epoch = _epochs.get(iterator) or _begin_epoch(iterator, position + 1)
    candidates = (
        batch
        if type(batch) is list and set(map(type, batch)) == _PLAIN
        else (tensor for _, tensor in tensors_in(batch, torch.Tensor))
    )
    with _compat.without_function_modes():
        tensors = [tensor for tensor in candidates if type(tensor) in _PLAIN and not tensor.is_nested]
        shapes = [tuple(tensor.shape) for tensor in tensors]
        sizes = list(map(math.prod, shapes))
        numel = max(sizes, default=0)
        largest = [tensor for tensor, size in zip(tensors, sizes, strict=True) if size == numel][:MOST_FINGERPRINTS]
        fingerprints = [fingerprint(view[:: stride_for(numel)]) for view in map(flat_view, largest) if view is not None]
        integers = [
            flat_view(tensor) if tensor.dtype in _INDEX_DTYPES and tensor.numel() else None for tensor in tensors[:8]
        ]
    for note in LOG.notes:
        note.of_loader(shapes[:8], integers)
    samples = epoch.indices.pop(position, None)
    LOG.add(epoch, position, samples, shapes, numel, fingerprints, list(map(weakref.ref, tensors[:8])), wait_s)


def _wrapper_calling(note: Callable[[Any, Any, float], None]) -> Callable[..., Any]:
    """Return a wrapper for an iterator's method, which times it and then calls `note(iterator, result, seconds)`."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_safely(iterator: Any, result: Any, seconds: float) -> None:
        """Call `note`, and report any error to the subscribers instead of raising it."""
        try:
            note(iterator, result, seconds)
        except own_faults() as error:  # it is recorded as a gap in the data
            for failed in _subscribers.all:
                failed(error)

    def around(call: Callable[..., Any], iterator: Any) -> Any:
        """Call the iterator's method, and note its result and duration."""
        began = time.perf_counter()
        note_safely(iterator, result := call(iterator), time.perf_counter() - began)
        return result

    _compat.never_compile(around)
    return around


def _install(undo: ExitStack) -> None:
    """Patch DataLoader iterators so that their indices and batches are logged, until `undo` is closed."""
    undo.callback(_epochs.clear)
    undo.callback(LOG.clear)
    undo.callback(patches.LOADER_INDICES.apply(_wrapper_calling(_note_indices)))
    undo.callback(patches.LOADER_NEXT.apply(_wrapper_calling(_note_batch)))


_subscribers = Subscribers[_OnFailure](_install)
