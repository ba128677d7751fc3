"""The experiment `splitting`: micro-batches and ranks give the gradient of one large batch.

They do if each element of the loss has the same weight in all of them. A weight is measured by adding to the sum or
mean of the elements, in a replay, and reading the change of the loss.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Observer, Operation
from trainprobe.replay.audit.slope import applied_and_replayed, common_factor
from trainprobe.replay.audit.subject import Run
from trainprobe.replay.audit.tensors import ROUNDOFF
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.trace import Lines, place_of

_Site = tuple[str, Lines]
_MOST_SITES = 4
_ALIKE = 1.02
_UNEVEN = 1.3  # below this ratio of weights, the gradient moves by less than it does from batch to batch


class _Reduction(NamedTuple):
    """One sum or mean that reduces a tensor to a scalar."""

    value: float
    elements: int  # less those that are masked
    divisor: int
    samples: int | None  # if each has many elements, as an image has


class _ElementWeights(NamedTuple):
    """The weight that `each` of a pass's `elements` has in the loss."""

    elements: int
    each: float
    samples: int | None

    @property
    def total(self) -> float:
        return self.elements * self.each


class _Reductions(Observer):
    """Notes each sum or mean that gives a scalar or, with `site`, adds `nudge` to the results of those at that site."""

    follows_operations = True

    def __init__(self, site: _Site | None = None, nudge: float = 0.0) -> None:
        super().__init__()
        self._site, self._nudge, self.by_site = site, nudge, defaultdict[_Site, list[_Reduction]](list)

    def see(self, operation: Operation) -> Any:
        """Record a reduction to a scalar, or nudge its result if it is at the chosen site."""
        result, kind = operation.result, operation.reduction or operation.name
        is_number = self.ops.type_name(result) in ROUNDOFF and not result.ndim
        if not is_number or kind not in ("sum", "mean", "batchmean") or not operation.inputs[0].ndim:
            return result
        if kind == "sum" and not int(((summed := operation.inputs[0]) * (summed - 1) != 0).sum()):  # it counts a mask
            return result
        if (site := (operation.name, operation.lines())) == self._site:
            return result + self._nudge
        if self._site is None:
            self.by_site[site].append(self._describe(operation, kind))
        return result

    def _describe(self, operation: Operation, kind: str) -> _Reduction:
        """Return a reduction's value, its count of unmasked elements and its divisor."""
        reduced, labels = operation.inputs[0], operation.inputs[:2][-1]
        count = math.prod(reduced.shape)
        if operation.ignored is not None and self.ops.type_name(labels) not in ROUNDOFF:
            count = int((self.ops.array(labels) != operation.ignored).sum())
        elif operation.ignored is not None or kind == "batchmean":
            count = reduced.shape[0] if kind == "batchmean" else count // reduced.shape[min(1, reduced.ndim - 1)]
        elif operation.name == "sum":
            count = int((reduced != 0).sum())
        samples = reduced.shape[0] if reduced.ndim > 3 else None
        return _Reduction(float(self.ops.array(operation.result)), count, 1 if kind == "sum" else count, samples)


def _measure_weights(lab: Lab, index: int, site: _Site | None) -> tuple[_Site, _ElementWeights]:
    """Measure the weight of one element in the loss of pass `index`, and return it with the reduction's site.

    The reduction is that at `site`, or else the one that adds most to the loss.
    """
    loss = lab.run(Run(index, observer=(reductions := _Reductions()))).loss
    by_site, measured = reductions.by_site, []
    sites = (
        sorted(by_site, key=lambda candidate: -sum(part.elements for part in by_site[candidate]))[:_MOST_SITES]
        if site is None
        else [site]
    )
    for candidate in (candidate for candidate in sites if any(part.elements for part in by_site[candidate])):
        parts = by_site[candidate]
        nudge = 16 * max(1.0, *(abs(part.value) for part in parts))
        slope = (
            (lab.run(Run(index, observer=_Reductions(candidate, nudge))).loss - loss) / nudge / len(parts) / lab.scale
        )
        count, divisor = sum(part.elements for part in parts), max(part.divisor for part in parts)
        is_uniform = all(part.divisor == divisor for part in parts)
        if slope and math.isfinite(slope) and is_uniform:
            share = abs(slope) * max(abs(sum(part.value for part in parts)), 1e-3)
            measured.append((share, candidate, _ElementWeights(count, abs(slope) / divisor, parts[0].samples)))
    if not measured:
        raise NotChecked("no sum or mean of the loss's elements could be seen, as in a fused loss")
    return max(measured, key=lambda measurement: measurement[0])[1:]


def micro_batches_add_up(lab: Lab) -> str:
    """Check that an element of the loss has the same weight in all micro-batches and ranks, as in one large batch."""
    passes = lab.subject.passes
    if len(passes) == 1 and lab.ranks.size == 1:
        raise NotChecked("the step has one pass" + ", and the other ranks do not take part" * lab.ranks.has_strangers)
    if any(facts.program != passes[0].program or not facts.has_one_loss for facts in passes):
        raise NotChecked("the step's passes are not micro-batches: they run different code")
    site, first = _measure_weights(lab, 0, None)
    own_weights = [first, *(_measure_weights(lab, index, site)[1] for index in range(1, len(passes)))]
    ranks = [[_ElementWeights(*weights) for weights in rank] for rank in lab.share(own_weights)]
    everywhere, where = [weights for rank in ranks for weights in rank], f"the {site[0]}{place_of(site[1])},"
    tolerance = _ALIKE + 2 * ROUNDOFF[lab.survey.type_name]
    for parts, part_weights in (("micro-batches", own_weights), ("ranks", [*map(_combined_weights, ranks)])):
        light, heavy = (choose(part_weights, key=lambda weights: weights.each) for choose in (min, max))
        totals = [weights.total for weights in part_weights]
        images_weigh_alike = light.samples is not None and light.samples == heavy.samples
        if heavy.each > _UNEVEN * light.each and max(totals) < tolerance * min(totals) and not images_weigh_alike:
            raise Failed(
                f"the {parts} do not give the gradient of one large batch: an element weighs "
                f"{heavy.each / light.each:.3g} times as much among {heavy.elements} as among {light.elements}, since "
                f"{where} is divided by each one's own count",
                "Sum the loss, and divide by the count of the whole step, over all micro-batches and ranks.",
                ratio=heavy.each / light.each,
            )
    if (
        len(own_weights) > 1
        and all(1 / tolerance < weights.total < tolerance for weights in own_weights)
        and not _is_divided_later(lab)
    ):
        raise Failed(
            f"each of the {len(own_weights)} micro-batches adds its whole mean to the gradient, which is therefore "
            f"{len(own_weights)} times that of one large batch: nothing divides {where} by their number",
            "Divide the loss by the number of micro-batches. Under transformers' Trainer, use num_items_in_batch.",
            ratio=len(own_weights),
        )
    counts, element_weights = [weights.elements for weights in everywhere], [weights.each for weights in everywhere]
    if _UNEVEN * min(element_weights) >= max(element_weights) > tolerance * min(element_weights):
        lab.notes.to_repeat.add("splitting")
        return (
            f"the weights of an element in the {len(counts)} passes are only "
            f"{max(element_weights) / min(element_weights):.3g} times apart"
        )
    if max(element_weights) > tolerance * min(element_weights):
        raise NotChecked(
            f"the passes weigh their elements up to {max(element_weights) / min(element_weights):.3g} times apart, "
            "but not by their counts"
        )
    if min(counts) == max(counts):
        lab.notes.to_repeat.add("splitting")
    return (
        f"an element has the same weight in all {len(counts)} passes, which have {min(counts)} to {max(counts)} of them"
    )


def _combined_weights(passes: list[_ElementWeights]) -> _ElementWeights:
    """Combine the passes of one rank into their total count of elements and their mean weight."""
    count = sum(weights.elements for weights in passes)
    return _ElementWeights(count, sum(weights.total for weights in passes) / count, passes[0].samples)


def _is_divided_later(lab: Lab) -> bool:
    """Return whether the program scales the gradients down itself. Clipping by hand cannot be told from that."""
    applied, replayed = applied_and_replayed(lab)
    factor = common_factor(applied, replayed) * lab.scale
    if lab.unclipped_norm is not None and not lab.subject.is_sharded:
        squares = sum(
            lab.ops.dot(weight.applied, weight.applied)
            for weight in lab.subject.weights
            if lab.ops.type_name(weight.applied)
        )
        factor *= lab.unclipped_norm / math.sqrt(squares)
    return not any(0.9 < factor / scale < 1.1 for scale in (1, lab.scale))
