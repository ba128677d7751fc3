"""The experiment `isolation`: a result does not depend on later tokens, padding, other documents or other samples."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Arguments, ObservedCall, Observer
from trainprobe.replay.audit.sequences import Sequences, sequences_of, special_tokens
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.survey import OutputKey
from trainprobe.replay.audit.tensors import Array, Sketch, distance
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.trees import leaves, map_leaves

_DOCUMENT_IDS = re.compile("(doc|segment|seq)\\w*_?i(ds?|dx)$", re.I)
_GRAPH_LAYER = re.compile("Graph(?!Module)|GCN|GNN|GAT|SAGE")
_POINTWISE = re.compile("Linear|Dense$|Dropout|LayerNorm|RMSNorm|Identity|Conv1D")
_MIXES_ON_PURPOSE = re.compile("BatchNorm|Minibatch|MiniBatch")


@dataclass
class _Change:
    """A change to a run's inputs or embeddings, and the part of each result that must not be affected by it."""

    kept: Callable[
        [tuple[int, ...]], Array | None
    ]  # weights that broadcast over a result of that shape, if it has that part
    inputs: Callable[[Array], Array | None] = lambda values: None  # the new values of an input, if it is changed
    embedded: tuple[Array, Array] | None = None  # tokens, and flags for those whose embeddings are changed


class _Leak(NamedTuple):
    """A change in results that should have stayed the same."""

    call: ObservedCall  # the first whose result changes
    size: float


class _Comparison(Observer):
    """Sketches each module's results, whole and in the part that must stay, in a run with or without the change."""

    follows_operations = True

    def __init__(self, change: _Change, applies_change: bool) -> None:
        super().__init__()
        self._change, self._applies_change = change, applies_change
        # Each result has a sketch of the part that must stay, and one of the whole.
        self.results: dict[OutputKey, tuple[ObservedCall, Sketch, Sketch]] = {}
        self._embedding: ObservedCall | None = None
        self._takes_tokens: set[ObservedCall] = set()

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Apply the change to the model's inputs, and note the calls that take the tokens whose embeddings change."""
        if self._applies_change and call.parent is None and not self.calls:
            changed = {id(tensor): self._changed_input(tensor) for tensor in leaves(arguments, self.ops.tensor_type)}
            arguments = map_leaves(arguments, self.ops.tensor_type, lambda tensor: changed[id(tensor)])
        if self._applies_change and self._change.embedded is not None and self._embedding is None:
            tokens, tensors = self._change.embedded[0], leaves(arguments, self.ops.tensor_type)
            if len(tensors) == 1 and tensors[0].shape == tokens.shape and (self.ops.array(tensors[0]) == tokens).all():
                self._takes_tokens.add(call)
        return arguments

    def _changed_input(self, tensor: Any) -> Any:
        """Return the input with the change applied, or the same tensor if the change does not concern it."""
        values = self._change.inputs(self.ops.array(tensor)) if self.ops.type_name(tensor) else None
        if values is not None and self.ops.has_history(tensor):  # the pass may take a gradient with respect to it
            return tensor * 0 + self.ops.tensor(values, tensor)
        return tensor if values is None else self.ops.tensor(values, tensor)

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Add noise to the flagged token embeddings if this call makes them, and sketch the call's results."""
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
            if (weights := self._change.kept(tuple(tensor.shape))) is not None:
                values = ops.values(tensor)
                self.results[call.key, index] = (
                    call,
                    ops.sketch(values * ops.tensor(weights, values)),
                    ops.sketch(values),
                )
        return result


def _find_leak(lab: Lab, change: _Change, mode: Mode = Mode.APART) -> _Leak | None:
    """Run the pass with and without the change, and return the first call in which the part that must stay differs.

    Return None unless the difference reaches the last result that the loss reads.
    """
    before, after = _Comparison(change, False), _Comparison(change, True)
    for observer in (before, after):
        lab.run(Run(mode=mode, observer=observer))
    both = {key: (result, after.results[key]) for key, result in before.results.items() if key in after.results}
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


def _verdict_on_leak(lab: Lab, leak: _Leak | None, source: str, advice: str) -> str:
    """Raise Failed naming the module through which `source` leaks. Return words if there is no unintended leak."""
    if leak is None:
        return f"a change of {source} left the other results alone"
    where = lab.words_for(leak.call.module)
    if leak.call.is_near_a_choice or _MIXES_ON_PURPOSE.search(type(leak.call.module).__name__):
        return f"{where} lets in {source}, as expert capacity and batch statistics do on purpose"
    # A layer that works on each position alone only passes on what the code around it has mixed.
    callers = [call.module for call in leak.call.with_callers()]
    module = next((caller for caller in callers if not _POINTWISE.search(type(caller).__name__)), callers[-1])
    raise Failed(
        f"{lab.words_for(module)} lets in {source}: changing only that changes results that must stay, by "
        f"{leak.size:.2g} of their norm",
        advice,
        lab.name_of(module),
        change=leak.size,
    )


def _position_weights(
    sequences: Sequences, weights: Array, pools: bool = False
) -> Callable[[tuple[int, ...]], Array | None]:
    """Return a function that lays `weights`, given by sequence and position, out for a result of a given shape.

    If the model `pools`, a result with one row for each sequence counts whole.
    """
    laid, (sequence_count, length) = sequences.by_sequence(weights).astype(np.float32), weights.shape

    def weights_for(shape: tuple[int, ...]) -> Array | None:
        """Return weights that broadcast over a result of this shape, or None if it has no axis of positions."""
        if shape[:2] == laid.shape:
            return laid.reshape(laid.shape + (1,) * (len(shape) - 2))
        if len(shape) == 3 and shape[:2] == laid.shape[::-1]:
            return laid.T[..., None]
        if len(shape) == 3 and shape[::2] == (sequence_count, length):
            return weights.astype(np.float32)[:, None]
        if len(shape) == 2 and shape[0] == laid.size:
            return laid.reshape(-1, 1)
        return (
            np.ones((1,) * len(shape), np.float32)
            if pools and 0 < len(shape) <= 2 and shape[0] == sequence_count
            else None
        )

    return weights_for


def _positions_in_loss(lab: Lab, sequences: Sequences) -> Array:
    """Return flags for the positions whose results the loss reads. The prompt of a prefix LM may rightly see ahead."""
    reads = [sequences.logits] if sequences.logits is not None else lab.survey.reads[:1]
    counts = (sequences.of_rows(read, read.counts) for read in reads)
    return next((flags for flags in counts if flags is not None), np.ones(sequences.values.shape[:2], bool))


def _token_replacer(lab: Lab, sequences: Sequences, changed: Array) -> Callable[[Array], Array | None]:
    """Return a function that gives the sequence input other tokens or values at the `changed` positions."""
    old = sequences.values
    if sequences.are_tokens:
        ordinary = np.setdiff1d(old, list(special_tokens(lab.subject.modules)))
        if len(ordinary) < 2:
            raise NotChecked("the batch has only one kind of token")
        other = ordinary[np.searchsorted(ordinary, old, "right") % len(ordinary)]
        new = np.where(changed & np.isin(old, ordinary), other, old)
    else:
        new = old + old.std() * changed.reshape(changed.shape + (1,) * (old.ndim - 2))
    original = sequences.input.values
    return lambda values: sequences.by_sequence(new) if np.array_equal(values, original) else None


def the_future_is_hidden(lab: Lab) -> str:
    """Check that changing later tokens leaves a causal model's results at earlier positions the same."""
    if (sequences := sequences_of(lab)) is None or not sequences.is_causal:
        raise NotChecked("the model does not seem to be causal: its targets are not its input, one place on")
    counted = _positions_in_loss(lab, sequences)
    counted = counted if (counted.sum(1) > 1).any() else np.ones_like(counted)
    must_stay = counted & (counted.cumsum(1) <= counted.sum(1, keepdims=True) // 2)
    last = np.where(must_stay.any(1), must_stay.cumsum(1).argmax(1), must_stay.shape[1])[:, None]
    positions = np.arange(must_stay.shape[1])
    # A mask that is off by one shows at the last kept position alone, so that weighs as much as all others.
    weights = np.where(positions == last, np.sqrt(must_stay.sum(1, keepdims=True)), must_stay)
    change = _Change(_position_weights(sequences, weights), _token_replacer(lab, sequences, positions > last))
    advice = "Check the causal mask, a convolution's padding, and any norm or pooling over positions."
    lab.notes.sees_the_future |= (leak := _find_leak(lab, change)) is not None
    return _verdict_on_leak(lab, leak, "later tokens", advice)


def _padding_positions(lab: Lab, sequences: Sequences) -> Array:
    """Return flags for the padded positions, from a mask of either polarity or else from a module's `padding_idx`."""
    tokens = sequences.input.values
    for values in (model_input.values for model_input in lab.survey.inputs if re.search("mask|pad", model_input.name)):
        mask = values if values.shape == tokens.shape else values.T if values.shape == tokens.shape[::-1] else None
        for flags in () if mask is None or len(np.unique(mask)) != 2 else (mask == mask.min(), mask == mask.max()):
            rows = sequences.by_sequence(flags)
            is_at_the_ends = (
                np.logical_and.accumulate(rows, 1) | np.logical_and.accumulate(rows[:, ::-1], 1)[:, ::-1]
            ) == rows
            if len(np.unique(tokens[flags])) == 1 and is_at_the_ends.all():
                return rows
    padding_ids = {index for module in lab.subject.modules if type(index := vars(module).get("padding_idx")) is int}
    attends = any("Attention" in type(module).__name__ for module in lab.subject.modules)
    rows = np.logical_and.accumulate(np.isin(sequences.values, list(padding_ids))[:, ::-1], 1)[:, ::-1]
    if not attends or rows.sum(1).max() < 2 or rows.sum() < 0.9 * np.isin(tokens, list(padding_ids)).sum():
        raise NotChecked("no mask shows padding in the batch")
    return rows


def padding_is_hidden(lab: Lab) -> str:
    """Check that changing the embeddings of padding leaves the results at real positions the same."""
    if (sequences := sequences_of(lab)) is None or not sequences.are_tokens:
        raise NotChecked("the model takes no tokens")
    padding, counted = _padding_positions(lab, sequences), _positions_in_loss(lab, sequences)
    reads_padding = (counted.sum(1) == 1) & (counted & padding).any(1)
    if reads_padding.any() and counted.sum(1).max() == 1:
        raise Failed(
            f"in {reads_padding.sum()} of {len(padding)} sequences, the loss reads its one result from the padding",
            "Pool at the last real token: give the model the tokenizer's pad_token_id.",
        )
    # The model may find its padding by the tokens, so those stay and their embeddings change.
    must_stay = _position_weights(sequences, ~padding, pools=True)
    change = _Change(must_stay, embedded=(sequences.input.values, sequences.by_sequence(padding)))
    advice = "Pass the padding mask to each attention layer, the right way round, and leave padding out of any pooling."
    return _verdict_on_leak(lab, _find_leak(lab, change), "the padding", advice)


def documents_are_apart(lab: Lab) -> str:
    """Check that changing the first document of a packed sequence leaves the results of later documents the same."""
    if (sequences := sequences_of(lab)) is None or not sequences.are_tokens:
        raise NotChecked("the model takes no tokens")
    starts = np.zeros(sequences.values.shape, bool)
    for model_input in lab.survey.inputs:
        fits = model_input.values.shape == sequences.input.values.shape
        steps = np.diff(sequences.by_sequence(model_input.values), axis=1) if fits else None
        if steps is not None and "position" in model_input.name:
            starts[:, 1:-1] |= (steps[:, :-1] < 0) & (steps[:, 1:] == 1)
        elif steps is not None and _DOCUMENT_IDS.search(model_input.name) and sequences.is_causal:
            starts[:, 1:] |= steps > 0
        elif model_input.name.startswith("cu_seq") and model_input.values.ndim == 1:
            starts.reshape(-1)[model_input.values[(model_input.values % starts.shape[1]) != 0]] = True
    later = np.logical_or.accumulate(starts, 1)
    if not (must_stay := later & _positions_in_loss(lab, sequences)).any():
        raise NotChecked("no positions or lengths show documents that are packed into one sequence")
    change = _Change(
        _position_weights(sequences, must_stay), _token_replacer(lab, sequences, ~later & later.any(1, keepdims=True))
    )
    advice = "Give attention a mask for each document, or a kernel that takes their lengths."
    return _verdict_on_leak(lab, _find_leak(lab, change), "another packed document", advice)


def _replace_other_samples(axis: int, count: int, length: int, row: int) -> _Change:
    """Return the change that replaces every sample of the batch by the one in `row`, whose results must stay."""

    def axis_in(shape: tuple[int, ...]) -> int | None:
        """Return which of the first two axes has the batch's size, or None."""
        return next(
            (sample_axis for sample_axis in (axis, 1 - axis) if shape[sample_axis : sample_axis + 1] == (count,)), None
        )

    def weights_for(shape: tuple[int, ...]) -> Array | None:
        """Return weights that select the row's part of a result of this shape, or None if it has no such part."""
        flags: Array = (np.arange(count) == row).astype(np.float32)
        # a square result may compare the samples
        if (sample_axis := axis_in(shape)) is not None and shape != (count, count):
            return flags.reshape([count if other == sample_axis else 1 for other in range(len(shape))])
        is_flat = len(shape) == 2 and shape[0] == count * length
        return (np.tile(flags, length) if axis else flags.repeat(length))[:, None] if is_flat else None

    return _Change(
        weights_for,
        lambda values: (
            None if (sample_axis := axis_in(values.shape)) is None else values.take([row] * count, sample_axis)
        ),
    )


def samples_are_apart(lab: Lab) -> str:
    """Check that changing the other samples of a batch leaves a sample's own results the same."""
    inputs = [model_input.values for model_input in lab.survey.inputs if model_input.call is lab.survey.inputs[0].call]
    sequences = sequences_of(lab)
    main_input = (
        sequences.input.values
        if sequences is not None and sequences.is_causal
        else max(inputs, key=np.size, default=np.zeros(()))
    )
    if main_input.ndim < 2:
        raise NotChecked("the model's input has no axis of samples beside others")
    known_axis = (
        1 - sequences.axis if sequences is not None and sequences.is_causal else lab.subject.passes[0].batch_axis
    )
    count, length = main_input.shape[axis := known_axis or 0], main_input.shape[1 - axis]
    is_graph = any(values.ndim == 2 and values.dtype.kind == "i" and len(values) == 2 != count for values in inputs)
    is_graph |= any(_GRAPH_LAYER.search(type(module).__name__) for module in lab.subject.modules)
    is_graph |= (
        any(
            tuple(tensor.shape) == (count, count) != main_input.shape
            for tensor in lab.subject.held_tensors(lab.survey.inputs[0].call.module)
        )
        and main_input.dtype.kind == "f"
    )
    if count < 2 or is_graph or any(values.shape == (count, count) != main_input.shape for values in inputs):
        raise NotChecked("the batch has one sample, or its rows are the nodes of a graph")
    for row in (count - 1, 0):  # a recurrence along the wrong axis leaves the first alone
        if _find_leak(lab, change := _replace_other_samples(axis, count, length, row)) is None:
            continue
        if (leak := _find_leak(lab, change, Mode.EVALUATION)) is None:
            return "samples mix in training alone, as with mixup or batch statistics"
        is_sequence = main_input.ndim == 3 or main_input.dtype.kind == "i"
        may_be_time = (
            known_axis is None and is_sequence and any(length in read.shape[:2] for read in lab.survey.reads[:1])
        )
        if (
            may_be_time
            and _find_leak(lab, _replace_other_samples(1, length, count, length - 1), Mode.EVALUATION) is None
        ):
            raise NotChecked("values mix along the first axis alone, which is right if the batch is sequence-first")
        advice = "Check batch_first, each view or reshape, and the axis of each softmax, mean and norm."
        return _verdict_on_leak(lab, leak, "other samples of the batch", advice)
    return _verdict_on_leak(lab, None, "the other samples", "")
