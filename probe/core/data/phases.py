"""Telling the passes of preference and reinforcement learning from validation. None of them gives gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.core.schema.data import GENERATION, REFERENCE, TRAINING, VALIDATION

_CACHE_WORDS = frozenset({"cache", "caches", "past", "kv"})


class CallFacts(NamedTuple):
    trains: bool
    has_cache: bool
    shape: tuple[int, ...] | None  # of its first field, if that holds tokens
    checksum: int | None  # of that field


def has_cache(arguments: Mapping[str, Any]) -> bool:
    """A switch such as `use_cache` is no cache: it is on in validation too."""
    given = (name for name, value in arguments.items() if value is not None and not isinstance(value, bool))
    return any(not _CACHE_WORDS.isdisjoint(name.split("_")) for name in given)


def phases(calls: Sequence[CallFacts]) -> list[str]:
    """Generation has a cache, or sequences that grow token by token. A reference pass scores what is trained on."""
    trained = {call.checksum for call in calls if call.trains} - {None}
    found = [TRAINING if call.trains else VALIDATION for call in calls]
    for index, call in enumerate(calls):
        if call.trains or call.shape is None:
            continue
        grows = index > 1 and all(_follows(calls[index - back - 1], calls[index - back]) for back in range(2))
        if grows:
            found[index - 2 : index + 1] = [GENERATION] * 3
        elif index and _decodes(calls[index - 1], call, found[index - 1]):
            found[index - 1 : index + 1] = [GENERATION] * 2
        elif call.has_cache:
            found[index] = GENERATION
    for index, call in enumerate(calls):
        is_after_sampling = index and found[index - 1] in (GENERATION, REFERENCE) and calls[-1].trains
        if found[index] != TRAINING and call.shape is not None and not call.has_cache:
            fits = is_after_sampling and found[index] == VALIDATION and GENERATION in found[:index]
            found[index] = REFERENCE if call.checksum in trained or fits else found[index]
    return found


def _follows(earlier: CallFacts, later: CallFacts) -> bool:
    if earlier.trains or earlier.shape is None or later.shape is None:
        return False
    return later.shape == (earlier.shape[0], earlier.shape[1] + 1)


def _decodes(earlier: CallFacts, later: CallFacts, earlier_phase: str) -> bool:
    """Single tokens after a prompt show a cache that the model keeps itself."""
    if earlier.trains or earlier.shape is None or later.shape != (earlier.shape[0], 1):
        return False
    return earlier.shape[1] > 1 or earlier_phase == GENERATION
