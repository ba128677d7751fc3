"""Sketches of what a pass computes, taken alike in the program's own pass and in its replays."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainprobe.replay.audit.tensors import BUCKETS, Array, Sketch, TensorOps, distance, norm

OUTPUT, OUTPUT_GRADIENT, WEIGHT_GRADIENT = "output", "output's gradient", "gradient"
_WEIGHTS_SAMPLED = 16
_NEGLIGIBLE = 0.01  # as a share of the usual gradient. A true gradient of 0, as of a key's bias, is all rounding


class Place(NamedTuple):
    """Identifies one sketch of a pass: a module's output, that output's gradient, or a weight's gradient."""

    kind: str
    owner: int  # the id of the module or the weight
    number: int = 0  # which of the module's outputs, counted over all its calls


class Draws(NamedTuple):
    """One draw of a token for each sequence of a rollout, with the likeliest tokens and their probabilities."""

    tokens: Any
    candidates: Any
    probabilities: Any
    own_probabilities: Any  # of the drawn tokens, or 0 where top-k or top-p has cut the others


@dataclass(eq=False)
class Output:
    """The sketch of one output of the module with this id."""

    module: int
    sketch: Sketch


@dataclass
class Sightings:
    """The sketches of one pass's module outputs and gradients."""

    outputs: list[Output] = field(default_factory=list)
    gradients: Mapping[Output | int, list[Sketch]] = field(default_factory=dict)  # by output, or by a weight's id
    weights: Sequence[tuple[Any, Sketch]] = ()  # some weights, with their first elements at the time of the pass

    def by_place(self) -> dict[Place, Array]:
        """Return the values of all sketches by their place, in the order in which they were made."""
        counts, places = Counter[int](), dict[Output, Place]()
        for output in self.outputs:
            places[output] = Place(OUTPUT, output.module, counts[output.module])
            counts[output.module] += 1
        values = {place: output.sketch.values for output, place in places.items()}
        for owner, sketches in self.gradients.items():
            if isinstance(owner, int):
                values[Place(WEIGHT_GRADIENT, owner)] = np.sum([sketch.values for sketch in sketches], axis=0)
            elif owner in places and len(sketches) == 1:
                values[places[owner]._replace(kind=OUTPUT_GRADIENT)] = sketches[0].values
        return values


def differences(first: Mapping[Place, Array], second: Mapping[Place, Array]) -> Iterator[tuple[Place, float]]:
    """Yield each place that both passes have, with the relative distance between their sketches there."""
    usual = {
        kind: float(np.median([norm(values) for place, values in first.items() if place.kind == kind]))
        for kind in {place.kind for place in first} - {OUTPUT}
    }
    for place in (place for place in first if place in second):
        yield place, distance(first[place], second[place], _NEGLIGIBLE * usual.get(place.kind, 0.0))


class Witness:
    """Sketches the module results and the gradients that a framework's hooks hand to it."""

    def __init__(self, ops: TensorOps, follows_gradients: bool = True) -> None:
        self._ops, self._follows_gradients = ops, follows_gradients
        self._gradients: dict[Output | int, list[Sketch]] = {}

    def outputs(self, module: Any, result: Any) -> list[Output]:
        """Return sketches of the float tensors in a module's result, and hook their gradients if those are followed."""
        with self._ops.quietly():
            tensors = self._ops.floats_in(result)
            outputs = [Output(id(module), self._ops.sketch(tensor)) for tensor in tensors]
            for output, tensor in zip(outputs, tensors, strict=True) if self._follows_gradients else ():
                self._ops.on_gradient(tensor, partial(self.gradient, output))
        return outputs

    def gradient(self, owner: Output | int, gradient: Any) -> None:
        """Keep a sketch of the gradient of an output, or of the weight with the id `owner`."""
        with self._ops.quietly():
            if self._ops.type_name(gradient):
                self._gradients.setdefault(owner, []).append(self._ops.sketch(gradient))

    def take_gradients(self) -> dict[Output | int, list[Sketch]]:
        """Return and forget the gradient sketches that have come since the last call."""
        gradients, self._gradients = self._gradients, {}
        return gradients


def first_elements(ops: TensorOps, weights: Sequence[Any]) -> list[tuple[Any, Sketch]]:
    """Return up to 16 of the weights, each with a sketch of its first elements, for `have_changed`."""
    with ops.quietly():
        sampled = [weight for weight in weights[:: len(weights) // _WEIGHTS_SAMPLED + 1] if ops.type_name(weight)]
        return [(weight, ops.sketch(ops.local(weight).reshape(-1)[:BUCKETS])) for weight in sampled]


def have_changed(ops: TensorOps, weights: Sequence[tuple[Any, Sketch]]) -> bool:
    """Return whether any weight's first elements differ from the sketch that `first_elements` took."""
    pairs = ((sketch, now) for weight, sketch in weights for _, now in first_elements(ops, [weight]))
    return any(distance(then.values, now.values) for then, now in pairs)
