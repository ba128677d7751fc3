"""Tells the generation and reference passes of preference and reinforcement learning from validation.

None of the three gives gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.core.schema.data import GENERATION, REFERENCE, TRAINING, VALIDATION

_CACHE_WORDS = frozenset({"cache", "caches", "past", "kv"})


class CallFacts(NamedTuple):
    """The facts about one call of a model that decide its phase."""

    trains: bool
    has_cache: bool
    shape: tuple[int, ...] | None  # of its first field, if that holds tokens
    checksum: int | None  # of that field


def has_cache(arguments: Mapping[str, Any]) -> bool:
    """Return whether a call's keyword arguments include a key-value cache.

    A switch such as `use_cache` does not count: it is on in validation too.
    """
    given = (name for name, value in arguments.items() if value is not None and not isinstance(value, bool))
    return any(not _CACHE_WORDS.isdisjoint(name.split("_")) for name in given)


def phases(calls: Sequence[CallFacts]) -> list[str]:
    """Return the phase of each call of a model: training, validation, generation or reference.

    Generation has a cache, or sequences that grow token by token. A reference pass scores what is trained on.
    """
    trained = {call.checksum for call in calls if call.trains} - {None}
    call_phases = [TRAINING if call.trains else VALIDATION for call in calls]
    for index, call in enumerate(calls):
        if call.trains or call.shape is None:
            continue
        grows = index > 1 and all(
            _is_one_token_longer(calls[index - back - 1], calls[index - back]) for back in range(2)
        )
        if grows:
            call_phases[index - 2 : index + 1] = [GENERATION] * 3
        elif index and _is_decoding_step(calls[index - 1], call, call_phases[index - 1]):
            call_phases[index - 1 : index + 1] = [GENERATION] * 2
        elif call.has_cache:
            call_phases[index] = GENERATION
    for index, call in enumerate(calls):
        is_after_sampling = index and call_phases[index - 1] in (GENERATION, REFERENCE) and calls[-1].trains
        if call_phases[index] != TRAINING and call.shape is not None and not call.has_cache:
            fits = is_after_sampling and call_phases[index] == VALIDATION and GENERATION in call_phases[:index]
            call_phases[index] = REFERENCE if call.checksum in trained or fits else call_phases[index]
    return call_phases


def _is_one_token_longer(earlier: CallFacts, later: CallFacts) -> bool:
    """Return whether `earlier` is no training call, and `later` has as many sequences, each one token longer."""
    if earlier.trains or earlier.shape is None or later.shape is None:
        return False
    return later.shape == (earlier.shape[0], earlier.shape[1] + 1)


def _is_decoding_step(earlier: CallFacts, later: CallFacts, earlier_phase: str) -> bool:
    """Return whether `later` gives one token per sequence after a prompt or another such step.

    That shows generation with a cache that the model keeps itself.
    """
    if earlier.trains or earlier.shape is None or later.shape != (earlier.shape[0], 1):
        return False
    return earlier.shape[1] > 1 or earlier_phase == GENERATION
