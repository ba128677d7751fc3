"""The experiment `slope`: a small move of the weights changes the loss as the gradient predicts, block by block."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.interrupts import own_faults
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.moves import LossSurface, Move, Slope
from trainprobe.replay.audit.slope_causes import Cause, causes_of
from trainprobe.replay.audit.tensors import Array, distance, norm
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.audit.witness import WEIGHT_GRADIENT, Place

_MOST_BLOCKS, _MOST_MISMATCHES = 12, 3
_TIMES_THE_NOISE, _LEAST_SIGNAL = 4, 12


class _Mismatch(NamedTuple):
    """A move of the weights whose measured change of the loss differs from the gradient's prediction."""

    move: Move
    slope: Slope
    is_solid: bool = True  # whether the loss has clearly moved, at both sizes and by far from the prediction

    @property
    def share(self) -> float:
        """The error as a share of the size of the loss's change."""
        return abs(self.slope.error) / max(
            abs(self.slope.predicted), abs(self.slope.measured), self.slope.typical, 1e-300
        )


def the_gradient_is_the_slope(lab: Lab) -> str:
    """Check the gradient against finite differences of the loss, for one block of weights at a time."""
    if not lab.subject.passes[0].has_one_loss:
        raise NotChecked("a part of the way to the loss cannot run again, as in compiled code outside the modules")
    _fail_on_recomputation(lab)
    surface = LossSurface(lab)
    moves, agreed, mismatches = _try_moves(lab, surface)
    if surface.is_coarse and (mismatches or not agreed):  # 16 bits swallow a small change of a large value
        try:
            wide = LossSurface(lab, in_float32=True)
            _, more, mismatches = _try_moves(
                lab, wide, [mismatch.move for mismatch in mismatches] or _plan_moves(wide)[-2:]
            )
            surface, agreed = wide, agreed + more
        except own_faults():  # a kernel takes only 16 bits
            mismatches = [mismatch for mismatch in mismatches if mismatch.is_solid]
    if any(
        not has_gradient and not unreached
        for has_gradient, unreached in zip(surface.has_gradient, surface.is_unreached, strict=True)
    ):
        lab.notes.to_repeat |= {"slope", "precision", "isolation"}  # a layer that starts at 0 hides those before it
    changed = lab.subject.modules_with_changed_state()
    for module in (module for module in lab.subject.modules if id(module) in changed and lab.is_first):
        # A replay of the first step may build a cache that later steps only read.
        if cache_sketches := _sketch_held_tensors(lab, module):
            lab.notes.kept[lab.words_for(module)] = cache_sketches
            lab.notes.to_repeat.add("slope")
    factors = (lab.ranks.size, 1 / lab.ranks.size) if surface.is_shared and mismatches and not agreed else ()
    if any(all(_is_off_by_factor(mismatch.slope, factor) for mismatch in mismatches) for factor in factors):
        return "the gradient has the right direction, and differs from the slope in size by the number of ranks"
    if intended := _intended_causes(lab, surface, mismatches):
        return f"the gradient departs from the slope only where that seems meant: {'; '.join(intended[:3])}"
    if not agreed:
        raise NotChecked(
            f"no move of the weights changed the loss smoothly, beyond its noise of {surface.noise / lab.scale:.2g}"
        )
    return f"in {agreed} of {len(moves)} moves the loss changed as predicted" + "; in the rest, too little to tell" * (
        agreed < len(moves)
    )


def _try_moves(lab: Lab, surface: LossSurface, chosen: Sequence[Move] = ()) -> tuple[list[Move], int, list[_Mismatch]]:
    """Test all planned moves, or only those `chosen`.

    Return the moves, how many were as predicted, and a few mismatches.
    """
    moves, agreed, mismatches = list(chosen) or _plan_moves(surface), 0, list[_Mismatch]()
    for move in moves:
        verdict = _test_move(lab, surface, move)
        agreed += verdict is True
        mismatches += [verdict] if isinstance(verdict, _Mismatch) else []
        if len(mismatches) >= _MOST_MISMATCHES:
            break
    return moves, agreed, mismatches


def _fail_on_recomputation(lab: Lab) -> None:
    """Raise Failed if activation checkpointing recomputes a module's result differently in the backward pass."""
    errors = [(lab.words_for(call.module), call, error) for call, error in lab.survey.recomputation_errors()]
    for words, call, error in errors:
        if error > 10 * lab.rounding:
            raise Failed(
                f"when its checkpoint runs it again in the backward pass, {words} gives another result, by {error:.2g} "
                "of its norm. So the gradient is not that of the loss",
                "Keep preserve_rng_state on, and keep counters and other state out of the checkpointed code.",
                lab.name_of(call.module),
                difference=error,
            )


def _plan_moves(surface: LossSurface) -> list[Move]:
    """Return the moves to test: one along the gradient for each block of weights, and some random ones.

    A block is a module or, in a large model, the modules that have one role in all layers: they share their code.
    """
    learning = [place for place, has_gradient in enumerate(surface.has_gradient) if has_gradient]
    blocks: dict[str, list[int]] = defaultdict(list)
    modules = {place: surface.weights[place].name.name.rpartition(".")[0] for place in learning}
    by_role = len(set(modules.values())) > _MOST_BLOCKS
    for place, module in modules.items():
        blocks[re.sub(r"(?<![^.])\d+(?![^.])", "", module) if by_role else module].append(place)
    listed = list(blocks.values())
    moves = [Move([*chain(*listed[start::_MOST_BLOCKS])]) for start in range(min(len(listed), _MOST_BLOCKS))]
    if unreached := [
        place for place, flag in enumerate(surface.is_unreached) if flag and not surface.has_gradient[place]
    ]:
        moves.insert(0, Move(unreached, seed=0, size=4.0))
    if idle := [
        place for place, has_gradient in enumerate(surface.has_gradient) if not has_gradient and place not in unreached
    ]:
        moves.append(Move(idle, seed=0))
    # A move along the gradient is blind to a missing part that stands at a right angle to it.
    return moves + [Move(learning, seed) for seed in (1, 2) if learning and not surface.is_coarse]


def _test_move(lab: Lab, surface: LossSurface, move: Move) -> bool | _Mismatch:
    """Return True if the loss changes as predicted over the move, a mismatch if not, and False if that is unclear.

    A mismatch must hold at two sizes of the move, which an error from curvature or a kink does not.
    """
    noise, share = surface.noise, 0.1 if surface.is_coarse else 0.03 if lab.is_coarse else max(0.005, 5 * lab.rounding)

    def size_of(slope: Slope) -> float:
        return max(abs(slope.predicted), abs(slope.measured), slope.typical)

    def agrees(slope: Slope) -> bool:
        """Return whether the measured change of the loss matches the prediction, within noise and tolerance."""
        return abs(slope.error) <= _TIMES_THE_NOISE * noise + share * size_of(slope)

    first = surface.slope(move)
    if all(surface.is_unreached[place] for place in move.places):  # then any change of the loss is too much
        return _Mismatch(move, first) if abs(first.measured) + abs(first.bend) > noise / 10 else True
    if agrees(first) or not np.isfinite(first.error):
        return bool(size_of(first) > _LEAST_SIGNAL * noise and np.isfinite(first.error))
    factor = 0.3 if abs(first.error) > 10 * _TIMES_THE_NOISE * noise else 2.5
    second = surface.slope(move._replace(size=factor))
    if agrees(second):
        return size_of(second) > _LEAST_SIGNAL * noise

    def is_steady(other: Slope, factor: float) -> bool:
        """Return whether the error at another size of the move is in proportion to the first error."""
        expected = first.error * (other.typical / first.typical if first.typical > noise else factor)
        return abs(other.error - expected) < 0.3 * abs(expected) + 2 * noise

    if not is_steady(second, factor):
        return False
    if abs(first.error) < 0.1 * size_of(first) and not is_steady(
        surface.slope(move._replace(size=factor**2)), factor**2
    ):
        return False  # a few kinks can add a small error that holds at two sizes
    is_solid = all(
        abs(slope.measured) > _LEAST_SIGNAL * noise and abs(slope.error) > 0.3 * size_of(slope)
        for slope in (first, second)
    )
    return _Mismatch(move, first, is_solid)


def _intended_causes(lab: Lab, surface: LossSurface, mismatches: list[_Mismatch]) -> list[str]:
    """Return the causes of mismatches that seem intended, and raise Failed with the first that does not.

    A mismatch at a kink of the loss, such as a ReLU's, says nothing about the gradient, and is left out.
    """
    intended = []
    for mismatch in sorted(mismatches, key=lambda mismatch: -mismatch.share):
        slope, weights = mismatch.slope, [surface.weights[place] for place in mismatch.move.places]
        more = f" and {len(weights) - 1} more" * (len(weights) > 1)
        observation = (
            f"a small move of {weights[0].name.name}{more} changes the loss by {slope.measured / lab.scale:.3g}, "
            f"where the gradient predicts {slope.predicted / lab.scale:.3g}"
        )
        if any(weight.has_hook for weight in weights):
            intended.append("a hook of the program changes the gradient")
        else:
            for cause in causes_of(lab, surface, mismatch.move, slope):
                _raise_if_weights_are_cached(lab, surface, mismatch.move, cause)
                is_kink = (
                    not cause.is_named
                    and bool(slope.typical)
                    and (abs(slope.bend) > 0.5 * abs(slope.error) or mismatch.share < 0.1)
                )
                if is_kink:
                    continue
                if not cause.is_meant:
                    figures = {"measured": slope.measured / lab.scale, "predicted": slope.predicted / lab.scale}
                    raise Failed(f"{cause.words}: {observation}", cause.advice, cause.name, **figures)
                intended.append(cause.words)
    return list(dict.fromkeys(intended))


def _is_off_by_factor(slope: Slope, factor: float) -> bool:
    """Return whether the measured change of the loss is `factor` times the predicted one, within 2%."""
    return abs(slope.measured - factor * slope.predicted) < 0.02 * factor * max(abs(slope.predicted), slope.typical)


def _sketch_held_tensors(lab: Lab, module: Any) -> list[Array]:
    """Return sketches of the tensors that the module holds besides its parameters."""
    return [lab.ops.sketch(tensor).values for tensor in lab.subject.held_tensors(module)]


def _raise_if_weights_are_cached(lab: Lab, surface: LossSurface, move: Move, cause: Cause) -> None:
    """Raise if moving the module's weight matrices leaves the loss unchanged, since it computes from a cached copy.

    A stale cache raises Failed. One that is refreshed, or that later steps must show to be, raises NotChecked.
    """
    weight_ids = set() if cause.module is None else lab.subject.weights_within(cause.module)
    matrices = [
        place for place in move.places if id(tensor := surface.weights[place].tensor) in weight_ids and tensor.ndim > 1
    ]
    cache_sketches, key = _sketch_held_tensors(lab, cause.module), lab.words_for(cause.module)
    chooses = any(call.is_near_a_choice for call in lab.survey.calls if call.module is cause.module)
    if not matrices or chooses or (cause.is_named and not cache_sketches):
        return
    slope = surface.slope(Move(matrices))
    if abs(slope.measured) > surface.noise or abs(slope.predicted) < _LEAST_SIGNAL * surface.noise:
        return
    earlier, lab.notes.kept[key] = None if lab.is_first else lab.notes.kept.get(key), cache_sketches
    if earlier is None and cache_sketches:
        lab.notes.to_repeat.add("slope")
        lab.notes.awaits_a_refresh = True
        raise NotChecked(f"{key} computes from a cache of its weights. Later steps will show whether that is refreshed")
    if earlier is not None and (len(earlier) != len(cache_sketches) or any(map(distance, earlier, cache_sketches))):
        raise NotChecked(f"{key} computes from a cache of its weights, which the program refreshes between the steps")
    raise Failed(
        f"{key} computes from a stale cache of its weights, so training does not change it: a small move of them "
        f"leaves the loss as it is, where the gradient predicts a change of {slope.predicted / lab.scale:.3g}",
        "Make the cast, merged or transposed copy anew in each forward pass, or after each update.",
        cause.name,
    )


def the_gradient_is_applied(lab: Lab) -> str:
    """Check that the gradient the optimizer takes is the same on all ranks, and a multiple of the replays' sum."""
    applied, replayed = applied_and_replayed(lab)
    if lab.ranks.size > 1 and not lab.subject.is_sharded:
        per_rank = lab.share({name: values[:16].tolist() for name, values in applied.items()})
        for name in applied:
            first, *others = (np.array(rank.get(name, [])) for rank in per_rank)
            if (gap := max(distance(first, other) for other in others)) > 0.1:
                raise Failed(
                    f"the ranks apply different gradients to {name}, which are {gap:.2g} of their norm apart",
                    "Call the DDP wrapper and not the module inside it, and leave no_sync() before the last pass.",
                    next(weight.name for weight in lab.subject.weights if weight.name.name == name),
                    difference=gap,
                )
    factor = common_factor(applied, replayed)
    least = 0.01 * float(np.median([norm(values) for values in applied.values()]))
    error, name = max((distance(applied[name], factor * replayed[name], least), name) for name in applied)
    if not factor > 0 or error > 20 * lab.rounding:
        raise NotChecked(
            f"the gradient of {name} is {error:.2g} of its norm from the sum of the passes' gradients. The program may "
            "change it on purpose, or keep it from an earlier pass"
        )
    return f"the applied gradient is {factor * lab.scale:.3g} times the sum of the passes' own"


def applied_and_replayed(lab: Lab) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return, by weight name, sketches of the gradient the optimizer takes and of the replays' gradients.

    The replays' gradients are summed over the passes and averaged over the ranks.
    """
    if lab.ranks.has_strangers:
        raise NotChecked("the gradient may come from other ranks, which do not take part")
    weights = [weight for weight in lab.subject.weights if lab.ops.type_name(weight.applied)]
    applied = {weight.name.name: lab.ops.sketch(weight.applied).values for weight in weights}
    replays = [lab.replay(index) for index in range(len(lab.subject.passes))]
    replayed: dict[str, Any] = {
        name: sum((replay.get(Place(WEIGHT_GRADIENT, id(weight.tensor)), 0.0) for replay in replays), 0 * applied[name])
        for weight in weights
        for name in [weight.name.name]
    }
    if lab.ranks.size > 1 and not lab.subject.is_sharded:
        applied = {name: values[:16] for name, values in applied.items()}
        per_rank = lab.share({name: values[:16].tolist() for name, values in replayed.items()})
        replayed = {name: np.mean([rank.get(name, 0 * applied[name]) for rank in per_rank], axis=0) for name in applied}
    if not any(map(norm, applied.values())) or not all(np.isfinite(values).all() for values in applied.values()):
        raise NotChecked("the optimizer takes no finite gradient of the model's own weights")
    return applied, replayed


def common_factor(applied: dict[str, Array], replayed: dict[str, Array]) -> float:
    """Return the least-squares factor that turns the replayed gradients into the applied ones."""
    all_applied, all_replayed = (
        np.concatenate([sketches[name] for name in applied]) for sketches in (applied, replayed)
    )
    return float(all_applied @ all_replayed / max(all_replayed @ all_replayed, 1e-300))
