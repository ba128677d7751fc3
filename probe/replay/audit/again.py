"""The experiment `again`: the same weights, batch and random state give the same result."""

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.subject import Run
from trainprobe.replay.audit.tensors import Array
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.audit.witness import OUTPUT, Place, differences, have_changed

Sketches = dict[Place, Array]
_TIMES_THE_NOISE = 10
_TIMES_THE_ROUNDING = 5  # replays may differ by this many times the rounding, as when a kernel adds in no fixed order
_NEGLIGIBLE = 1e-6
_FEW_BUCKETS, _LEAST_BUCKETS = 4, 64


def a_step_repeats(lab: Lab) -> str:
    """Check that replays of each pass match each other and the program's own pass, and return the verdict's words."""
    if lab.notes.is_noisy:
        raise NotChecked("replays have already been seen to differ from each other")
    notes, compared, noise, doubts = lab.notes, 0, 0.0, list[str]()
    earlier_failure, notes.deviation = notes.deviation, None
    for index in range(len(lab.subject.passes)):
        replay, facts = lab.replay(index), lab.subject.passes[index]  # the replay may show that it cannot be exact
        run = Run(index, backward=True, compiled=facts.is_compiled, is_witnessed=True)
        if facts.sightings is None or have_changed(lab.ops, facts.sightings.weights):
            doubts.append("the step's own pass had other weights or noise than a replay can have")
            noise = max(
                noise, *_replay_noise(lab, replay, lab.sketches(Run(index, backward=True, is_witnessed=True))).values()
            )
            continue
        original, first = facts.sightings.by_place(), lab.sketches(run) if facts.is_compiled else replay
        compared += len(original.keys() & first.keys())
        if any(error for _, error in differences(original, first)):
            own_noise = _replay_noise(lab, first, lab.sketches(run))
            noise = max(noise, *own_noise.values())
            if (deviation := _first_deviation(lab, original, first, own_noise)) is not None:
                _raise_for_deviation(lab, *deviation, is_second=earlier_failure is not None)
            doubts.append("the pass differs from its replay only by rounding")
    if earlier_failure is not None and compared:
        raise earlier_failure
    notes.replays_exactly |= bool(compared) and not doubts
    if not doubts:
        return f"a replay gave the same bits in all {compared} outputs and gradients"
    return f"two replays {f'differ by at most {noise:.2g}' if noise else 'gave the same bits'}, and {doubts[0]}"


def _replay_noise(lab: Lab, first: Sketches, second: Sketches) -> dict[Place | None, float]:
    """Return by how much two replays differ at each place. Raise Failed where rounding cannot explain that."""
    noise: dict[Place | None, float] = {None: 0.0, **dict(differences(first, second))}
    for place, error in noise.items():
        if (
            place is not None
            and error
            and error > _TIMES_THE_ROUNDING * lab.rounding * (1 if place.kind == OUTPUT else 4)
        ):
            name, words = lab.owner_of(place)
            lab.notes.is_noisy = True
            raise Failed(
                f"two replays from the same weights, batch and random state differ, first in {words}, by {error:.2g} "
                f"of its norm, {_rank_and_device(lab)}",
                "Look there for a random generator that no seed reaches, for state that each call changes, for "
                "uninitialised memory, or for a race in a kernel.",
                name,
                difference=error,
            )
    return noise


def _first_deviation(
    lab: Lab, original: Sketches, replay: Sketches, noise: dict[Place | None, float]
) -> tuple[Place, float] | None:
    """Return the first place where the program's pass differs from its replay by more than rounding, with the error."""
    usual, is_first = 0.0, True  # the largest noise so far, and whether all was equal until here
    for place, error in differences(original, replay):
        usual = max(usual, noise.get(place, 0.0))
        if error > max(_TIMES_THE_NOISE * usual, _NEGLIGIBLE):
            limit = _TIMES_THE_ROUNDING * lab.rounding * (1 if place.kind == OUTPUT else 4)
            if error > limit or (is_first and _is_in_few_elements(original[place], replay[place])):
                return place, error
        is_first &= not error
    return None


def _is_in_few_elements(first: Array, second: Array) -> bool:
    """Return whether two sketches differ clearly in only a few sums.

    Corruption changes few elements, and by much. Another kernel rounds many elements differently.
    """
    gaps = np.abs(first - second)
    is_few = len(gaps) >= _LEAST_BUCKETS and (gaps > 0.05 * gaps.max()).sum() <= _FEW_BUCKETS
    return bool(is_few and gaps.max() > 1e-4 * np.abs(first).mean())


def _raise_for_deviation(lab: Lab, place: Place, error: float, is_second: bool) -> None:
    """Raise Failed for a pass that differs from its replays, or NotChecked if the replays cannot be trusted.

    A replay may lack something of the program's pass, so replays are trusted only once one has been exact.
    """
    notes, (name, words) = lab.notes, lab.owner_of(place)
    difference = f"differs from two replays that agree with each other, first in {words}, by {error:.2g} of its norm"
    if place.owner in lab.subject.modules_with_changed_state():
        raise NotChecked(f"the pass {difference}, but that module keeps state which the step has changed")
    failure = Failed(
        f"step {lab.step} {difference}, {_rank_and_device(lab)}. That points at silent corruption or a race",
        "Unless the program itself does something else in that step, test or replace the device.",
        name,
        difference=error,
    )
    if notes.replays_exactly:
        raise failure
    notes.is_inexact |= is_second
    if notes.is_inexact:
        raise NotChecked(f"each pass {difference}, so it reads something that a replay lacks, such as a global setting")
    notes.deviation = failure
    raise NotChecked(f"the pass {difference}. The next step will show whether a replay can be exact")


def _rank_and_device(lab: Lab) -> str:
    return f"on rank {lab.rank}, device {lab.subject.device}"
