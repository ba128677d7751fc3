"""The experiments on the model as a whole: `evaluation`, `registration` and `state_dict`."""

import re

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.verdicts import Failed, NotChecked
from trainprobe.replay.audit.witness import differences

_DRAWS_NOISE = re.compile(
    "vae|variational|diffus|bayes|posterior|reparam|log_?(var|std|sigma)|fc_?mu|mae|mask_ratio|nois|timestep|sampl|gumbel"
    "|polic|actor|agent|generator|latent",
    re.I,
)


def evaluation_is_deterministic(lab: Lab) -> str:
    """Check that two passes in eval mode with different random numbers give the same outputs."""
    first, second = (
        lab.sketches(Run(mode=Mode.EVALUATION, draws_anew=anew, is_witnessed=True)) for anew in (False, True)
    )
    if not first:
        raise NotChecked("no module returns floats")
    place, change = next((pair for pair in differences(first, second) if pair[1] > 5 * lab.rounding), (None, 0.0))
    if place is None:
        return "two calls in eval mode gave the same result"
    calls = [call for call in lab.survey.calls if id(call.module) == place.owner]
    modules = [outer.module for call in calls[:1] for outer in call.with_callers()]
    names = [type(module).__name__ for module in lab.subject.modules]
    names += [name.name for name in lab.subject.names.values()] + [name for module in modules for name in vars(module)]
    if _DRAWS_NOISE.search(" ".join(names)):
        raise NotChecked("its results differ, but the model's names say that it draws samples on purpose")
    name, words = lab.owner_of(place)
    raise Failed(
        f"two calls in eval mode with one batch differ, first in {words}, by {change:.2g} of its norm",
        "Look for a functional dropout without training=self.training, or for noise.",
        name,
        difference=change,
    )


def layers_are_registered(lab: Lab) -> str:
    """Check that no layer with gradients is hidden from the model and the optimizer in a plain list or dict."""
    if hidden := lab.subject.unregistered_layers():
        raise Failed(
            f"{', '.join(hidden[:4])} gets gradients and is in no optimizer, since a plain container hides it",
            "Use nn.ModuleList or nn.ModuleDict.",
        )
    return "no layer with gradients is hidden in a plain list or dict"


def state_dicts_restore_the_step(lab: Lab) -> str:
    """Check that loading the model's and optimizer's state_dicts reproduces the next step.

    The first call only takes a snapshot, and asks for the experiment to be repeated.
    """
    if lab.notes.start is None:
        lab.notes.start = lab.subject.remember_start(lab.may_leave_traces)
        lab.notes.to_repeat.add("state_dict")
        raise NotChecked("it is made three steps later, when the optimizer has state")
    start, lab.notes.start = lab.notes.start, None
    if (lost := lab.subject.lost_by_state_dicts(start)) is not None:
        raise Failed(
            f"after loading the state_dicts of the model and the optimizer, the next step gives other weights"
            f"{'; they lack ' * bool(lost)}{', '.join(lost[:4])}",
            "Keep what training changes in a buffer, or in the optimizer's `state`.",
        )
    return "after loading both into the objects as they began, the next step gave the same weights"
