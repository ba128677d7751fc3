"""The experiment `compiled`: each compiled module gives the same results as it does eagerly."""

from trainprobe.core.interrupts import own_faults
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.subject import Run
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.audit.witness import OUTPUT, differences, have_changed

_TIMES_THE_DROPOUT = 3
_LEAST_SIZE = 16  # the fewest elements for which one more replay shows how much dropout changes a result


def compiled_code_agrees(lab: Lab) -> str:
    """Check that the outputs and gradients of a compiled pass match those of an eager replay.

    A compiler draws other random numbers, so under dropout the limit is what other numbers do to an eager pass.
    """
    index, facts = next((pair for pair in enumerate(lab.subject.passes) if pair[1].is_compiled), (0, None))
    if facts is None:
        raise NotChecked("no module of the step is compiled")
    if facts.sightings is None or have_changed(lab.ops, facts.sightings.weights):
        raise NotChecked("the weights have changed since the compiled pass")
    compiled, eager, tolerance = facts.sightings.by_place(), lab.replay(index), 5 * lab.rounding
    dropout_errors = dict(
        differences(eager, lab.sketches(Run(index, backward=True, draws_anew=True, is_witnessed=True)))
    )
    is_random, errors = (
        any(error > lab.rounding for error in dropout_errors.values()),
        dict(differences(compiled, eager)),
    )
    if not errors:
        raise NotChecked("no result of the compiled code could be seen")
    for place, error in errors.items():
        limit = max(tolerance * (1 if place.kind == OUTPUT else 4), _TIMES_THE_DROPOUT * dropout_errors.get(place, 0.0))
        if error <= limit or (is_random and len(eager[place]) < _LEAST_SIZE):
            continue
        name, words = lab.owner_of(place)
        difference = f"{words} differs between the compiled pass and an eager one by {error:.2g} of its norm"
        if place.owner in lab.subject.modules_with_changed_state():
            raise NotChecked(f"{difference}, but that module keeps state which the step has changed")
        if lab.is_coarse and any(call.chooses for call in lab.survey.calls):
            raise NotChecked(f"{difference}, but in 16 bits rounding can change the model's discrete choices")
        try:
            innermost = None if lab.ranks.size > 1 else lab.subject.miscompiled_module(tolerance)
        except own_faults():  # the finding then names the outer module
            innermost = None
        if innermost is not None and innermost[0] is not None:
            name = innermost[0]
            difference += f". Compiled alone, {name.name} differs by {innermost[1]:.2g}"
        raise Failed(
            f"{difference}, where {'dropout' if is_random else 'rounding'} allows {limit:.2g}",
            "Keep that module from the compiler with torch.compiler.disable, or try another backend or version.",
            name,
            difference=error,
            limit=limit,
        )
    worst, rest = max(errors.values()), ", as much as other dropout does" * is_random
    return f"{len(errors)} outputs and gradients differ from those of an eager pass by at most {worst:.2g}{rest}"
