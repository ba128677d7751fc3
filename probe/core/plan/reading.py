"""Reading lists of tensors by recipes, which are made once and checked on each step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.parameters import ParameterList, TensorGroup
from trainprobe.core.source import Comparison, Located, Sampling, Signal, TensorReader

_LISTS_KEPT, _SPARE_TENSORS = 12, 4096  # recipes hold memory for samples, so those of so many tensors are kept


class Recipe:
    """How one list of tensors is read. It holds none of them, and is used again until its check fails."""

    __slots__ = ("check", "forms", "is_plain", "key", "list", "places", "unreadable")

    def __init__(self, located: Located, places: Int64s, is_plain: bool) -> None:
        self.list, self.check, self.forms, self.is_plain = located.plan, located.check, located.forms, is_plain
        self.places = np.delete(places, list(located.unreadable))
        self.unreadable = {int(places[position]): why for position, why in located.unreadable.items()}
        self.key = self.places.tobytes() + self.list.numel.tobytes()  # equal for recipes that give the same rows


class Reading:
    """What one step has read of a list of tensors. `stats` is lazy, with a column for each of the recipe's places."""

    __slots__ = ("recipe", "samples", "sampling", "stats")

    def __init__(self, recipe: Recipe, stats: Any, samples: Any, sampling: Sampling) -> None:
        self.recipe, self.stats, self.samples, self.sampling = recipe, stats, samples, sampling


class Recipes:
    """The recipes of one parameter list, by scope and places."""

    def __init__(self, params: ParameterList, reader: TensorReader) -> None:
        self._params, self._reader = params, reader
        self._recipes: dict[tuple[str, bytes], Recipe] = {}
        self._latest_keys: dict[str, tuple[Any, Any]] = defaultdict(lambda: (None, None))  # by scope, with the places
        self._comparisons: dict[tuple[Any, ...], Sequence[Comparison]] = {}
        self._tensors = 0  # that have been planned since the recipes were last dropped

    def read(self, group: TensorGroup, wants_stats: bool = True, sampling: Sampling = Sampling.NONE) -> Reading:
        """Monitors that ask for the same group share one reading, if that has all they need."""
        known: Reading | None = group.reading
        if known is not None and known.sampling >= sampling and (known.stats is not None or not wants_stats):
            return known
        scope, tensors, addresses = group.scope, group.tensors, None
        places, key = self._latest_keys[scope]
        if places is not group.places:
            _, key = self._latest_keys[scope] = group.places, (scope, group.places.tobytes())
        recipe = self._recipes[key] if key in self._recipes else None  # noqa: SIM401 - it takes half the time
        if recipe is not None and recipe.is_plain and group.divisor == 1:
            addresses = recipe.check and recipe.check(tensors)
        if addresses is None:
            tensors = self._reader.plain(tensors, group.divisor)
            if recipe is not None and recipe.check is not None:
                addresses = recipe.check(tensors)
        if recipe is None or addresses is None:
            shards = self._params.shards_at(group.places) if group.is_by_place else None
            located = self._reader.locate(tensors, shards, are_weights=group.scope == TensorGroup.WEIGHTS)
            recipe = self._keep(key, Recipe(located, group.places, tensors is group.tensors))
            tensors, addresses = located.tensors, located.addresses
        stats, samples = recipe.list.read(tensors, addresses, group.divisor, wants_stats, sampling)
        group.reading = reading = Reading(recipe, stats, samples, sampling)
        return reading

    def _keep(self, key: tuple[str, bytes], recipe: Recipe) -> Recipe:
        self._tensors += len(recipe.places) + 1
        if self._tensors > _LISTS_KEPT * len(self._params.parameters) + _SPARE_TENSORS:
            self._recipes, self._comparisons, self._tensors = {}, {}, 0
        elif (stale := self._recipes.get(key)) is not None:
            self._comparisons = {key: planned for key, planned in self._comparisons.items() if stale not in key}
        self._recipes[key] = recipe
        return recipe

    def comparisons(self, key: tuple[Any, ...]) -> Sequence[Comparison]:
        """`key` is a signal and then the recipes of its lists. It is worked out for the places that all have."""
        if key not in self._comparisons:
            self._comparisons[key] = _compare(key[0], key[1:])
        return self._comparisons[key]


def _compare(signal: Signal, recipes: Sequence[Recipe]) -> Sequence[Comparison]:
    places, positions = recipes[0].places, []
    for recipe in recipes[1:]:
        places = places[np.isin(places, recipe.places)]
    for recipe in recipes:
        order = np.argsort(recipe.places)
        positions.append(order[np.searchsorted(recipe.places, places, sorter=order)])
    return recipes[0].list.comparisons(signal, [recipe.list for recipe in recipes], np.array(positions), places)
