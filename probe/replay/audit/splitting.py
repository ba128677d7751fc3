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
    value: float
    elements: int  # less those that are masked
    divisor: int
    samples: int | None  # if each has many elements, as an image has


class _Weights(NamedTuple):
    elements: int
    each: float
    samples: int | None

    @property
    def total(self) -> float:
        return self.elements * self.each


class _Reductions(Observer):
    """Notes each operation that makes one number of many, and adds `nudge` to the results of those at `site`."""

    follows_operations = True

    def __init__(self, site: _Site | None = None, nudge: float = 0.0) -> None:
        super().__init__()
        self._site, self._nudge, self.found = site, nudge, defaultdict[_Site, list[_Reduction]](list)

    def see(self, operation: Operation) -> Any:
        result, kind = operation.result, operation.reduction or operation.name
        is_number = self.ops.type_name(result) in ROUNDOFF and not result.ndim
        if not is_number or kind not in ("sum", "mean", "batchmean") or not operation.inputs[0].ndim:
            return result
        if kind == "sum" and not float(abs((given := operation.inputs[0]) * (given - 1)).sum()):  # it counts a mask
            return result
        if (site := (operation.name, operation.lines())) == self._site:
            return result + self._nudge
        if self._site is None:
            self.found[site].append(self._describe(operation, kind))
        return result

    def _describe(self, operation: Operation, kind: str) -> _Reduction:
        given, labels = operation.inputs[0], operation.inputs[:2][-1]
        count = math.prod(given.shape)
        if operation.ignored is not None and self.ops.type_name(labels) not in ROUNDOFF:
            count = int((self.ops.array(labels) != operation.ignored).sum())
        elif operation.ignored is not None or kind == "batchmean":
            count = given.shape[0] if kind == "batchmean" else count // given.shape[min(1, given.ndim - 1)]
        elif operation.name == "sum":
            count = int((given != 0).sum())
        samples = given.shape[0] if given.ndim > 3 else None
        return _Reduction(float(self.ops.array(operation.result)), count, 1 if kind == "sum" else count, samples)


def _weights(lab: Lab, index: int, site: _Site | None) -> tuple[_Site, _Weights]:
    """Measure the weight of an element at `site`, or else at the one that adds most to the loss."""
    loss = lab.run(Run(index, observer=(reductions := _Reductions()))).loss
    found, measured = reductions.found, []
    sites = (
        sorted(found, key=lambda own: -sum(part.elements for part in found[own]))[:_MOST_SITES]
        if site is None
        else [site]
    )
    for own in (own for own in sites if any(part.elements for part in found[own])):
        parts = found[own]
        nudge = 16 * max(1.0, *(abs(part.value) for part in parts))
        slope = (lab.run(Run(index, observer=_Reductions(own, nudge))).loss - loss) / nudge / len(parts) / lab.scale
        count, divisor = sum(part.elements for part in parts), max(part.divisor for part in parts)
        is_uniform = all(part.divisor == divisor for part in parts)
        if slope and math.isfinite(slope) and is_uniform:
            share = abs(slope) * max(abs(sum(part.value for part in parts)), 1e-3)
            measured.append((share, own, _Weights(count, abs(slope) / divisor, parts[0].samples)))
    if not measured:
        raise NotChecked("no sum or mean of the loss's elements could be seen, as in a fused loss")
    return max(measured, key=lambda found: found[0])[1:]


def micro_batches_add_up(lab: Lab) -> str:
    passes = lab.subject.passes
    if len(passes) == 1 and lab.ranks.size == 1:
        raise NotChecked("the step has one pass" + ", and the other ranks do not take part" * lab.ranks.has_strangers)
    if any(facts.program != passes[0].program or not facts.has_one_loss for facts in passes):
        raise NotChecked("the step's passes are not micro-batches: they run different code")
    site, first = _weights(lab, 0, None)
    own = [first, *(_weights(lab, index, site)[1] for index in range(1, len(passes)))]
    ranks = [[_Weights(*weights) for weights in rank] for rank in lab.share(own)]
    everywhere, where = [weights for rank in ranks for weights in rank], f"the {site[0]}{place_of(site[1])},"
    tolerance = _ALIKE + 2 * ROUNDOFF[lab.survey.type_name]
    for parts, some in (("micro-batches", own), ("ranks", [*map(_joined, ranks)])):
        light, heavy = (choose(some, key=lambda weights: weights.each) for choose in (min, max))
        totals = [weights.total for weights in some]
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
        len(own) > 1
        and all(1 / tolerance < weights.total < tolerance for weights in own)
        and not _is_divided_later(lab)
    ):
        raise Failed(
            f"each of the {len(own)} micro-batches adds its whole mean to the gradient, which is therefore "
            f"{len(own)} times that of one large batch: nothing divides {where} by their number",
            "Divide the loss by the number of micro-batches. Under transformers' Trainer, use num_items_in_batch.",
            ratio=len(own),
        )
    counts, each = [weights.elements for weights in everywhere], [weights.each for weights in everywhere]
    if _UNEVEN * min(each) >= max(each) > tolerance * min(each):
        lab.notes.to_repeat.add("splitting")
        return f"the weights of an element in the {len(counts)} passes are only {max(each) / min(each):.3g} times apart"
    if max(each) > tolerance * min(each):
        raise NotChecked(
            f"the passes weigh their elements up to {max(each) / min(each):.3g} times apart, but not by their counts"
        )
    if min(counts) == max(counts):
        lab.notes.to_repeat.add("splitting")
    return (
        f"an element has the same weight in all {len(counts)} passes, which have {min(counts)} to {max(counts)} of them"
    )


def _joined(passes: list[_Weights]) -> _Weights:
    count = sum(weights.elements for weights in passes)
    return _Weights(count, sum(weights.total for weights in passes) / count, passes[0].samples)


def _is_divided_later(lab: Lab) -> bool:
    """Return whether the program scales the gradients down itself. Clipping by hand cannot be told from that."""
    applied, replayed = applied_and_replayed(lab)
    factor = common_factor(applied, replayed) * lab.scale
    if lab.unclipped_norm is not None and not lab.subject.is_sharded:
        squares = sum(lab.ops.dot(w.applied, w.applied) for w in lab.subject.weights if lab.ops.type_name(w.applied))
        factor *= lab.unclipped_norm / math.sqrt(squares)
    return not any(0.9 < factor / scale < 1.1 for scale in (1, lab.scale))
