"""Telling from a pass which input holds sequences, which of their positions count, and whether the model is causal."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.survey import Input, ReadOutput
from trainprobe.replay.audit.tensors import Array

_IS_CAUSAL = re.compile("ForCausalLM|LMHeadModel|Causal|GPT")
_NOT_TOKENS = re.compile("label|target|mask|position|pos$|type|segment|seq|doc|len|index", re.I)
_LEAST_COMPARED = 8


@dataclass
class Sequences:
    """The model input that holds sequences. Its arrays have a row for each sequence, whatever the input's layout."""

    input: Input
    axis: int  # of the positions in the input
    is_causal: bool
    logits: ReadOutput | None  # the result whose gradient shows the next token as the target

    @property
    def values(self) -> Array:
        return self.by_sequence(self.input.values)

    @property
    def are_tokens(self) -> bool:
        return self.input.values.dtype.kind in "iu"

    def by_sequence(self, array: Array) -> Array:
        """Turn an array from the input's layout into rows of sequences, or back."""
        return array if self.axis == 1 else array.swapaxes(0, 1)

    def of_rows(self, read: ReadOutput, array: Array) -> Array | None:
        """Reshape an array with a value for each row of `read` to (sequence, position), or return
        None if it does not fit.
        """
        shape = self.input.values.shape[:2]
        if read.shape[:-1] in (shape, (shape[0] * shape[1],)):
            return self.by_sequence(array.reshape(shape))
        return self.by_sequence(array.reshape(shape[::-1]).T) if read.shape[:-1] == shape[::-1] else None


def sequences_of(lab: Lab) -> Sequences | None:
    """Find the input that holds sequences and whether the model is causal, or return None if there is no such input."""
    inputs = [
        model_input
        for model_input in lab.survey.inputs
        if model_input.values.ndim >= 2 and not _NOT_TOKENS.search(model_input.name)
    ]
    tokens = [
        model_input for model_input in inputs if model_input.values.dtype.kind in "iu" and model_input.values.ndim == 2
    ]
    tokens = [model_input for model_input in tokens if model_input.values.max() > 1]
    for model_input, axis, read in (
        (token_input, axis, read) for token_input in tokens for axis in (1, 0) for read in lab.survey.reads
    ):
        sequences = Sequences(model_input, axis, True, read)
        if (targets := sequences.of_rows(read, read.pulled)) is not None:
            counts = np.asarray(sequences.of_rows(read, read.counts))
            if _targets_are_next(sequences.values, targets[:, :-1], counts[:, :-1]):
                return sequences
    for model_input, axis in ((model_input, axis) for model_input in inputs for axis in (1, 0)):
        sequences = Sequences(model_input, axis, True, None)
        if any(_labels_are_next(sequences, labels) for labels in lab.subject.labels()):
            return sequences
    if not tokens:
        return None
    return Sequences(
        tokens[0],
        1 if tokens[0].name == "input_ids" else 1 - (lab.subject.passes[0].batch_axis or 0),
        _is_causal_by_name(lab),
        None,
    )


def _targets_are_next(values: Array, targets: Array, counts: Array) -> bool:
    """Return whether the targets are the values shifted by one position, and not merely equal ones in long runs."""
    if values.shape[1] < 3 or counts.sum() < _LEAST_COMPARED:
        return False
    return bool((targets == values[:, 1:])[counts].mean() > 0.9 and (targets == values[:, :-1])[counts].mean() < 0.7)


def _labels_are_next(sequences: Sequences, labels: Array) -> bool:
    """Return whether `labels` are the input sequences shifted by one position."""
    values, ahead = sequences.input.values, sequences.values[:, 1:]
    if labels.size not in (values.size, ahead.size) or not ahead.size:
        return False
    shape = [-1 if axis == sequences.axis else size for axis, size in enumerate(values.shape)]
    aligned = sequences.by_sequence(labels.reshape(shape))[:, : ahead.shape[1]]
    return _targets_are_next(
        sequences.values, aligned, aligned >= 0 if aligned.dtype.kind == "i" else np.isfinite(aligned)
    )


def _is_causal_by_name(lab: Lab) -> bool:
    """Guess whether the model is causal from its configs, its `is_causal` flags and its class names.

    A model of a causal family may be made bidirectional, for embeddings or masked diffusion.
    """
    configs = [
        vars(config) for module in lab.subject.modules if hasattr(config := vars(module).get("config"), "__dict__")
    ]
    if any(config.get("is_encoder_decoder") is True or config.get("is_causal") is False for config in configs):
        return False
    flags = [flag for module in lab.subject.modules if isinstance(flag := vars(module).get("is_causal"), bool)]
    has_own_mask = any(model_input.values.ndim > 2 and "mask" in model_input.name for model_input in lab.survey.inputs)
    has_causal_name = any(_IS_CAUSAL.search(type(module).__name__) for module in lab.subject.modules)
    return not has_own_mask and (all(flags) if flags else has_causal_name and not _looks_like_masked_lm(lab))


def _looks_like_masked_lm(lab: Lab) -> bool:
    """Return whether the loss reads under 90% of the positions, as that of a masked language model does."""
    return any(len(read.shape) == 3 and read.counts.mean() < 0.9 for read in lab.survey.reads[:1])


def special_tokens(modules: list[Any]) -> set[int]:
    """Return the special token ids in the model's configuration, from which it may derive masks or image positions."""
    holders = [*modules, *(vars(module).get("config") for module in modules)]
    settings = (pair for holder in holders for pair in getattr(holder, "__dict__", {}).items())
    named = (value for key, value in settings if re.search("token_(id|index)$|pad(ding)?_(idx|id)$", key))
    return {token for value in named for token in (value if isinstance(value, list) else [value]) if type(token) is int}
