"""Telling from a pass which input holds sequences, which of their positions count, and whether the model is causal."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.survey import Input, Read
from trainprobe.replay.audit.tensors import Array

_IS_CAUSAL = re.compile("ForCausalLM|LMHeadModel|Causal|GPT")
_NOT_TOKENS = re.compile("label|target|mask|position|pos$|type|segment|seq|doc|len|index", re.I)
_LEAST_COMPARED = 8


@dataclass
class Sequences:
    """Arrays here have a row for each sequence, whichever axis the input has them on."""

    input: Input
    axis: int  # of the positions in the input
    is_causal: bool
    logits: Read | None  # the result whose gradient shows the next token as the target

    @property
    def values(self) -> Array:
        return self.by_sequence(self.input.values)

    @property
    def are_tokens(self) -> bool:
        return self.input.values.dtype.kind in "iu"

    def by_sequence(self, array: Array) -> Array:
        """Turn an array from the input's layout into rows of sequences, or back."""
        return array if self.axis == 1 else array.swapaxes(0, 1)

    def of_rows(self, read: Read, array: Array) -> Array | None:
        """Return what a result has for each row by sequence and position, if the rows are positions."""
        shape = self.input.values.shape[:2]
        if read.shape[:-1] in (shape, (shape[0] * shape[1],)):
            return self.by_sequence(array.reshape(shape))
        return self.by_sequence(array.reshape(shape[::-1]).T) if read.shape[:-1] == shape[::-1] else None


def sequences_of(lab: Lab) -> Sequences | None:
    inputs = [given for given in lab.survey.inputs if given.values.ndim >= 2 and not _NOT_TOKENS.search(given.name)]
    tokens = [given for given in inputs if given.values.dtype.kind in "iu" and given.values.ndim == 2]
    tokens = [given for given in tokens if given.values.max() > 1]
    for given, axis, read in ((g, axis, read) for g in tokens for axis in (1, 0) for read in lab.survey.reads):
        found = Sequences(given, axis, True, read)
        if (targets := found.of_rows(read, read.pulled)) is not None:
            counts = np.asarray(found.of_rows(read, read.counts))
            if _follow(found.values, targets[:, :-1], counts[:, :-1]):
                return found
    for given, axis in ((given, axis) for given in inputs for axis in (1, 0)):
        found = Sequences(given, axis, True, None)
        if any(_are_next(found, labels) for labels in lab.subject.labels()):
            return found
    if not tokens:
        return None
    return Sequences(
        tokens[0],
        1 if tokens[0].name == "input_ids" else 1 - (lab.subject.passes[0].batch_axis or 0),
        _is_causal_by_name(lab),
        None,
    )


def _follow(values: Array, targets: Array, counts: Array) -> bool:
    """Return whether the targets are the next elements, and not merely the same ones in long runs."""
    if values.shape[1] < 3 or counts.sum() < _LEAST_COMPARED:
        return False
    return bool((targets == values[:, 1:])[counts].mean() > 0.9 and (targets == values[:, :-1])[counts].mean() < 0.7)


def _are_next(found: Sequences, labels: Array) -> bool:
    given, ahead = found.input.values, found.values[:, 1:]
    if labels.size not in (given.size, ahead.size) or not ahead.size:
        return False
    shape = [-1 if axis == found.axis else size for axis, size in enumerate(given.shape)]
    aligned = found.by_sequence(labels.reshape(shape))[:, : ahead.shape[1]]
    return _follow(found.values, aligned, aligned >= 0 if aligned.dtype.kind == "i" else np.isfinite(aligned))


def _is_causal_by_name(lab: Lab) -> bool:
    """A model of a causal family may be made to see both ways, for embeddings or masked diffusion."""
    configs = [
        vars(config) for module in lab.subject.modules if hasattr(config := vars(module).get("config"), "__dict__")
    ]
    if any(config.get("is_encoder_decoder") is True or config.get("is_causal") is False for config in configs):
        return False
    flags = [flag for module in lab.subject.modules if isinstance(flag := vars(module).get("is_causal"), bool)]
    has_own_mask = any(given.values.ndim > 2 and "mask" in given.name for given in lab.survey.inputs)
    named = any(_IS_CAUSAL.search(type(module).__name__) for module in lab.subject.modules)
    return not has_own_mask and (all(flags) if flags else named and not _restores_its_input(lab))


def _restores_its_input(lab: Lab) -> bool:
    """Return whether few positions are taught tokens that no shift of the input gives, as behind a mask."""
    return any(len(read.shape) == 3 and read.counts.mean() < 0.9 for read in lab.survey.reads[:1])


def special_tokens(modules: list[Any]) -> set[int]:
    """Return the ids that the model's configuration names, from which it may work out masks or the places of images."""
    holders = [*modules, *(vars(module).get("config") for module in modules)]
    settings = (pair for holder in holders for pair in getattr(holder, "__dict__", {}).items())
    named = (value for key, value in settings if re.search("token_(id|index)$|pad(ding)?_(idx|id)$", key))
    return {token for value in named for token in (value if isinstance(value, list) else [value]) if type(token) is int}
