"""Reads lists of tensors with recipes: cached plans that are made once and checked on each step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.parameters import ParameterList, TensorGroup
from trainprobe.core.source import Comparison, Located, Sampling, Signal, TensorReader

# these limit the tensors that cached recipes cover, since recipes hold memory for samples
_LISTS_KEPT, _SPARE_TENSORS = 12, 4096


class Recipe:
    """A cached plan for reading one list of tensors. It holds no tensor, and is reused while its guard passes."""

    __slots__ = ("check", "forms", "is_plain", "key", "list", "places", "unreadable")

    def __init__(self, located: Located, places: Int64s, is_plain: bool) -> None:
        self.list, self.check, self.forms, self.is_plain = located.plan, located.check, located.forms, is_plain
        self.places = np.delete(places, list(located.unreadable))
        self.unreadable = {int(places[position]): reason for position, reason in located.unreadable.items()}
        self.key = self.places.tobytes() + self.list.numel.tobytes()  # equal for recipes that give the same rows


class Reading:
    """The statistics and samples that one step has read of a list of tensors.

    `stats` is lazy, and has a column for each of the recipe's places.
    """

    __slots__ = ("recipe", "samples", "sampling", "stats")

    def __init__(self, recipe: Recipe, stats: Any, samples: Any, sampling: Sampling) -> None:
        self.recipe, self.stats, self.samples, self.sampling = recipe, stats, samples, sampling


class Recipes:
    """The cache of one parameter list's recipes, by scope and places."""

    def __init__(self, params: ParameterList, reader: TensorReader) -> None:
        self._params, self._reader = params, reader
        self._recipes: dict[tuple[str, bytes], Recipe] = {}
        # by scope, the latest places and their cache key
        self._latest_keys: dict[str, tuple[Any, Any]] = defaultdict(lambda: (None, None))
        self._comparisons: dict[tuple[Any, ...], Sequence[Comparison]] = {}
        self._planned_tensors = 0  # counted since the cache was last cleared

    def read(self, group: TensorGroup, wants_stats: bool = True, sampling: Sampling = Sampling.NONE) -> Reading:
        """Compute the statistics and samples of a group of tensors, making a new recipe if the cached one is stale.

        Monitors that ask for the same group share one reading, if it has all that they need.
        """
        earlier: Reading | None = group.reading
        if earlier is not None and earlier.sampling >= sampling and (earlier.stats is not None or not wants_stats):
            return earlier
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
            recipe = self._cache_recipe(key, Recipe(located, group.places, tensors is group.tensors))
            tensors, addresses = located.tensors, located.addresses
        stats, samples = recipe.list.read(tensors, addresses, group.divisor, wants_stats, sampling)
        group.reading = reading = Reading(recipe, stats, samples, sampling)
        return reading

    def _cache_recipe(self, key: tuple[str, bytes], recipe: Recipe) -> Recipe:
        """Cache a recipe and return it. Drop the comparisons of the recipe it replaces, or everything if the cache is
        full.
        """
        self._planned_tensors += len(recipe.places) + 1
        if self._planned_tensors > _LISTS_KEPT * len(self._params.parameters) + _SPARE_TENSORS:
            self._recipes, self._comparisons, self._planned_tensors = {}, {}, 0
        elif (stale := self._recipes.get(key)) is not None:
            self._comparisons = {key: planned for key, planned in self._comparisons.items() if stale not in key}
        self._recipes[key] = recipe
        return recipe

    def comparisons(self, key: tuple[Any, ...]) -> Sequence[Comparison]:
        """Return the cached plans for computing a signal. `key` is the signal, followed by the recipes of its lists."""
        if key not in self._comparisons:
            self._comparisons[key] = _plan_comparisons(key[0], key[1:])
        return self._comparisons[key]


def _plan_comparisons(signal: Signal, recipes: Sequence[Recipe]) -> Sequence[Comparison]:
    """Plan the computation of a signal for the parameters that all the recipes have in common."""
    places, positions = recipes[0].places, []
    for recipe in recipes[1:]:
        places = places[np.isin(places, recipe.places)]
    for recipe in recipes:
        order = np.argsort(recipe.places)
        positions.append(order[np.searchsorted(recipe.places, places, sorter=order)])
    return recipes[0].list.comparisons(signal, [recipe.list for recipe in recipes], np.array(positions), places)
