"""The experiment `isolation`: a result does not depend on later tokens, padding, other documents or other samples."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Arguments, Call, Observer
from trainprobe.replay.audit.sequences import Sequences, sequences_of, special_tokens
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.survey import OutputKey
from trainprobe.replay.audit.tensors import Array, Sketch, distance
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.trees import leaves, mapped

_DOCUMENT_IDS = re.compile("(doc|segment|seq)\\w*_?i(ds?|dx)$", re.I)
_GRAPH_LAYER = re.compile("Graph(?!Module)|GCN|GNN|GAT|SAGE")
_POINTWISE = re.compile("Linear|Dense$|Dropout|LayerNorm|RMSNorm|Identity|Conv1D")
_MIXES_ON_PURPOSE = re.compile("BatchNorm|Minibatch|MiniBatch")


@dataclass
class _Change:
    """What is changed in a run, and the part of each result that must stay."""

    kept: Callable[
        [tuple[int, ...]], Array | None
    ]  # weights that broadcast over a result of that shape, if it has that part
    inputs: Callable[[Array], Array | None] = lambda values: None  # the new values of an input, if it is changed
    embedded: tuple[Array, Array] | None = None  # tokens, and flags for those whose embeddings are changed


class _Leak(NamedTuple):
    call: Call  # the first whose result changes
    size: float


class _Comparison(Observer):
    follows_operations = True

    def __init__(self, change: _Change, is_made: bool) -> None:
        super().__init__()
        self._change, self._is_made = change, is_made
        self.results: dict[OutputKey, tuple[Call, Sketch, Sketch]] = {}  # with the part that must stay, and the whole
        self._embedding: Call | None = None
        self._takes_tokens: set[Call] = set()

    def enter(self, call: Call, arguments: Arguments) -> Arguments:
        if self._is_made and call.parent is None and not self.calls:
            changed = {id(tensor): self._changed(tensor) for tensor in leaves(arguments, self.ops.tensor_type)}
            arguments = mapped(arguments, self.ops.tensor_type, lambda tensor: changed[id(tensor)])
        if self._is_made and self._change.embedded is not None and self._embedding is None:
            tokens, given = self._change.embedded[0], leaves(arguments, self.ops.tensor_type)
            if len(given) == 1 and given[0].shape == tokens.shape and (self.ops.array(given[0]) == tokens).all():
                self._takes_tokens.add(call)
        return arguments

    def _changed(self, tensor: Any) -> Any:
        values = self._change.inputs(self.ops.array(tensor)) if self.ops.type_name(tensor) else None
        if values is not None and self.ops.has_history(tensor):  # the pass may take a gradient with respect to it
            return tensor * 0 + self.ops.tensor(values, tensor)
        return tensor if values is None else self.ops.tensor(values, tensor)

    def leave(self, call: Call, result: Any) -> Any:
        ops, is_embedding = self.ops, call in self._takes_tokens and not call.children and self._embedding is None
        if (
            is_embedding
            and self._change.embedded
            and getattr(result, "shape", ())[:-1] == self._change.embedded[1].shape
        ):
            self._embedding, values = call, ops.values(result)
            spread = math.sqrt(ops.dot(values, values) / math.prod(values.shape))
            result = result + ops.tensor(
                self._change.embedded[1][..., None] * spread * ops.array(ops.noise(values, 0)), result
            )
        for index, tensor in enumerate(ops.floats_in(result)):
            if (kept := self._change.kept(tuple(tensor.shape))) is not None:
                values = ops.values(tensor)
                self.results[call.key, index] = call, ops.sketch(values * ops.tensor(kept, values)), ops.sketch(values)
        return result


def _leak(lab: Lab, change: _Change, mode: Mode = Mode.APART) -> _Leak | None:
    """Return where the change first shows in what must stay, if it reaches the last result that the loss reads."""
    before, after = _Comparison(change, False), _Comparison(change, True)
    for observer in (before, after):
        lab.run(Run(mode=mode, observer=observer))
    both = {key: (own, after.results[key]) for key, own in before.results.items() if key in after.results}
    both = {key: pair for key, pair in both.items() if pair[0][2].numel == pair[1][2].numel}
    sizes = {key: distance(first[1].values, second[1].values) for key, (first, second) in both.items()}
    reached = {key for key, (first, second) in both.items() if distance(first[2].values, second[2].values)}
    if not reached:
        raise NotChecked("no result by position or by sample depends on what was changed")
    read = [read.key for read in lab.survey.reads if read.key in both]
    last = next(
        (key for key in read if key in reached), read[0] if read else [key for key in both if key in reached][-1]
    )
    if not sizes[last] > min(lab.rounding, 2e-3):
        return None
    first = next((key for key, size in sizes.items() if size > lab.rounding), None)
    return None if first is None else _Leak(both[first][0][0], sizes[first])


def _judge(lab: Lab, leak: _Leak | None, source: str, advice: str) -> str:
    if leak is None:
        return f"a change of {source} left the other results alone"
    where = lab.words_for(leak.call.module)
    if leak.call.is_near_a_choice or _MIXES_ON_PURPOSE.search(type(leak.call.module).__name__):
        return f"{where} lets in {source}, as expert capacity and batch statistics do on purpose"
    # A layer that works on each position alone only passes on what the code around it has mixed.
    callers = [call.module for call in leak.call.around()]
    module = next((own for own in callers if not _POINTWISE.search(type(own).__name__)), callers[-1])
    raise Failed(
        f"{lab.words_for(module)} lets in {source}: changing only that changes results that must stay, by "
        f"{leak.size:.2g} of their norm",
        advice,
        lab.name_of(module),
        change=leak.size,
    )


def _by_position(found: Sequences, weights: Array, pools: bool = False) -> Callable[[tuple[int, ...]], Array | None]:
    """Lay weights by sequence and position over a result. If the model `pools`, one for each sequence counts whole."""
    laid, (sequences, length) = found.by_sequence(weights).astype(np.float32), weights.shape

    def kept(shape: tuple[int, ...]) -> Array | None:
        if shape[:2] == laid.shape:
            return laid.reshape(laid.shape + (1,) * (len(shape) - 2))
        if len(shape) == 3 and shape[:2] == laid.shape[::-1]:
            return laid.T[..., None]
        if len(shape) == 3 and shape[::2] == (sequences, length):
            return weights.astype(np.float32)[:, None]
        if len(shape) == 2 and shape[0] == laid.size:
            return laid.reshape(-1, 1)
        return (
            np.ones((1,) * len(shape), np.float32) if pools and 0 < len(shape) <= 2 and shape[0] == sequences else None
        )

    return kept


def _counted(lab: Lab, found: Sequences) -> Array:
    """Return the positions whose results the loss reads. The prompt of a prefix model may rightly see ahead."""
    reads = [found.logits] if found.logits is not None else lab.survey.reads[:1]
    counts = (found.of_rows(read, read.counts) for read in reads)
    return next((flags for flags in counts if flags is not None), np.ones(found.values.shape[:2], bool))


def _replacing(lab: Lab, found: Sequences, changed: Array) -> Callable[[Array], Array | None]:
    """Return what gives the sequences other elements at those positions."""
    old = found.values
    if found.are_tokens:
        ordinary = np.setdiff1d(old, list(special_tokens(lab.subject.modules)))
        if len(ordinary) < 2:
            raise NotChecked("the batch has only one kind of token")
        other = ordinary[np.searchsorted(ordinary, old, "right") % len(ordinary)]
        new = np.where(changed & np.isin(old, ordinary), other, old)
    else:
        new = old + old.std() * changed.reshape(changed.shape + (1,) * (old.ndim - 2))
    given = found.input.values
    return lambda values: found.by_sequence(new) if np.array_equal(values, given) else None


def the_future_is_hidden(lab: Lab) -> str:
    if (found := sequences_of(lab)) is None or not found.is_causal:
        raise NotChecked("the model does not seem to be causal: its targets are not its input, one place on")
    counted = _counted(lab, found)
    counted = counted if (counted.sum(1) > 1).any() else np.ones_like(counted)
    kept = counted & (counted.cumsum(1) <= counted.sum(1, keepdims=True) // 2)
    last = np.where(kept.any(1), kept.cumsum(1).argmax(1), kept.shape[1])[:, None]
    positions = np.arange(kept.shape[1])
    # A mask that is off by one shows at the last kept position alone, so that weighs as much as all others.
    weights = np.where(positions == last, np.sqrt(kept.sum(1, keepdims=True)), kept)
    change = _Change(_by_position(found, weights), _replacing(lab, found, positions > last))
    advice = "Check the causal mask, a convolution's padding, and any norm or pooling over positions."
    lab.notes.sees_the_future |= (leak := _leak(lab, change)) is not None
    return _judge(lab, leak, "later tokens", advice)


def _padding(lab: Lab, found: Sequences) -> Array:
    """Return the positions that a mask marks as padding, whichever way round it is written."""
    tokens = found.input.values
    for own in (given.values for given in lab.survey.inputs if re.search("mask|pad", given.name)):
        mask = own if own.shape == tokens.shape else own.T if own.shape == tokens.shape[::-1] else None
        for flags in () if mask is None or len(np.unique(mask)) != 2 else (mask == mask.min(), mask == mask.max()):
            rows = found.by_sequence(flags)
            is_at_the_ends = (
                np.logical_and.accumulate(rows, 1) | np.logical_and.accumulate(rows[:, ::-1], 1)[:, ::-1]
            ) == rows
            if len(np.unique(tokens[flags])) == 1 and is_at_the_ends.all():
                return rows
    named = {index for module in lab.subject.modules if type(index := vars(module).get("padding_idx")) is int}
    attends = any("Attention" in type(module).__name__ for module in lab.subject.modules)
    rows = np.logical_and.accumulate(np.isin(found.values, list(named))[:, ::-1], 1)[:, ::-1]
    if not attends or rows.sum(1).max() < 2 or rows.sum() < 0.9 * np.isin(tokens, list(named)).sum():
        raise NotChecked("no mask shows padding in the batch")
    return rows


def padding_is_hidden(lab: Lab) -> str:
    if (found := sequences_of(lab)) is None or not found.are_tokens:
        raise NotChecked("the model takes no tokens")
    padding, counted = _padding(lab, found), _counted(lab, found)
    reads_padding = (counted.sum(1) == 1) & (counted & padding).any(1)
    if reads_padding.any() and counted.sum(1).max() == 1:
        raise Failed(
            f"in {reads_padding.sum()} of {len(padding)} sequences, the loss reads its one result from the padding",
            "Pool at the last real token: give the model the tokenizer's pad_token_id.",
        )
    # The model may find its padding by the tokens, so those stay and their embeddings change.
    kept = _by_position(found, ~padding, pools=True)
    change = _Change(kept, embedded=(found.input.values, found.by_sequence(padding)))
    advice = "Pass the padding mask to each attention layer, the right way round, and leave padding out of any pooling."
    return _judge(lab, _leak(lab, change), "the padding", advice)


def documents_are_apart(lab: Lab) -> str:
    if (found := sequences_of(lab)) is None or not found.are_tokens:
        raise NotChecked("the model takes no tokens")
    starts = np.zeros(found.values.shape, bool)
    for given in lab.survey.inputs:
        fits = given.values.shape == found.input.values.shape
        steps = np.diff(found.by_sequence(given.values), axis=1) if fits else None
        if steps is not None and "position" in given.name:
            starts[:, 1:-1] |= (steps[:, :-1] < 0) & (steps[:, 1:] == 1)
        elif steps is not None and _DOCUMENT_IDS.search(given.name) and found.is_causal:
            starts[:, 1:] |= steps > 0
        elif given.name.startswith("cu_seq") and given.values.ndim == 1:
            starts.reshape(-1)[given.values[(given.values % starts.shape[1]) != 0]] = True
    later = np.logical_or.accumulate(starts, 1)
    if not (kept := later & _counted(lab, found)).any():
        raise NotChecked("no positions or lengths show documents that are packed into one sequence")
    change = _Change(_by_position(found, kept), _replacing(lab, found, ~later & later.any(1, keepdims=True)))
    advice = "Give attention a mask for each document, or a kernel that takes their lengths."
    return _judge(lab, _leak(lab, change), "another packed document", advice)


def _of_other_samples(axis: int, count: int, length: int, row: int) -> _Change:
    """Put one sample in the place of all others."""

    def axis_in(shape: tuple[int, ...]) -> int | None:
        return next((own for own in (axis, 1 - axis) if shape[own : own + 1] == (count,)), None)

    def kept(shape: tuple[int, ...]) -> Array | None:
        flags: Array = (np.arange(count) == row).astype(np.float32)
        if (own := axis_in(shape)) is not None and shape != (count, count):  # that may compare the samples
            return flags.reshape([count if other == own else 1 for other in range(len(shape))])
        is_flat = len(shape) == 2 and shape[0] == count * length
        return (np.tile(flags, length) if axis else flags.repeat(length))[:, None] if is_flat else None

    return _Change(
        kept, lambda values: None if (own := axis_in(values.shape)) is None else values.take([row] * count, own)
    )


def samples_are_apart(lab: Lab) -> str:
    inputs = [given.values for given in lab.survey.inputs if given.call is lab.survey.inputs[0].call]
    found = sequences_of(lab)
    main = (
        found.input.values if found is not None and found.is_causal else max(inputs, key=np.size, default=np.zeros(()))
    )
    if main.ndim < 2:
        raise NotChecked("the model's input has no axis of samples beside others")
    known = 1 - found.axis if found is not None and found.is_causal else lab.subject.passes[0].batch_axis
    count, length = main.shape[axis := known or 0], main.shape[1 - axis]
    is_graph = any(given.ndim == 2 and given.dtype.kind == "i" and len(given) == 2 != count for given in inputs)
    is_graph |= any(_GRAPH_LAYER.search(type(module).__name__) for module in lab.subject.modules)
    is_graph |= (
        any(
            tuple(kept.shape) == (count, count) != main.shape
            for kept in lab.subject.kept_tensors(lab.survey.inputs[0].call.module)
        )
        and main.dtype.kind == "f"
    )
    if count < 2 or is_graph or any(given.shape == (count, count) != main.shape for given in inputs):
        raise NotChecked("the batch has one sample, or its rows are the nodes of a graph")
    for row in (count - 1, 0):  # a recurrence along the wrong axis leaves the first alone
        if _leak(lab, change := _of_other_samples(axis, count, length, row)) is None:
            continue
        if (leak := _leak(lab, change, Mode.EVALUATION)) is None:
            return "samples mix in training alone, as with mixup or batch statistics"
        is_sequence = main.ndim == 3 or main.dtype.kind == "i"
        may_be_time = known is None and is_sequence and any(length in read.shape[:2] for read in lab.survey.reads[:1])
        if may_be_time and _leak(lab, _of_other_samples(1, length, count, length - 1), Mode.EVALUATION) is None:
            raise NotChecked("values mix along the first axis alone, which is right if the batch is sequence-first")
        advice = "Check batch_first, each view or reshape, and the axis of each softmax, mean and norm."
        return _judge(lab, leak, "other samples of the batch", advice)
    return _judge(lab, None, "the other samples", "")
