"""What the experiments of one audit share: the subject, the other ranks, and what a first run has shown."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainprobe.core.interrupts import is_interrupt, own_faults
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.runtime.signals import handlers_held
from trainprobe.replay.audit.subject import Result, Run, Subject
from trainprobe.replay.audit.survey import Survey
from trainprobe.replay.audit.tensors import HALVES, Array
from trainprobe.replay.audit.verdicts import NotChecked
from trainprobe.replay.audit.witness import WEIGHT_GRADIENT, Place
from trainprobe.replay.ranks import CollectiveGate, Ranks

_FORWARD, _BACKWARD, _VALUES, _DONE = "forward", "backward", "values", "done"


@dataclass
class Notes:
    """What one audit of an optimizer leaves for the later ones."""

    to_repeat: set[str] = field(default_factory=set)  # the experiments that the first step could not settle
    start: object = None  # a snapshot of the model and the optimizer before their first update
    kept: dict[str, list[Array]] = field(default_factory=dict)  # sketches of what may be a cache of weights
    awaits_a_refresh: bool = False  # whether a later step must show if such a cache is refreshed
    # whether later tokens leak into earlier ones, which decoding with a cache cannot match
    sees_the_future: bool = False
    is_noisy: bool = False  # whether replays differ by more than rounding
    replays_exactly: bool = False
    deviation: Exception | None = None  # the failure for a pass that differed from its replay, held until one is exact
    # whether passes keep differing from their replays
    is_inexact: bool = False


class Lab:
    """What one step's experiments work with: it replays the subject's passes in turn with the other ranks."""

    def __init__(self, subject: Subject, ranks: Ranks, rank: int, step: int, scale: float, notes: Notes) -> None:
        self.subject, self.ops, self.ranks, self.notes = subject, subject.ops, ranks, notes
        self.rank, self.step, self.scale = rank, step, scale
        self.unclipped_norm: float | None = None
        self.is_first = True  # whether this is the first audit
        self.is_finite = True  # whether the step's loss and gradient are finite
        self.may_leave_traces = False  # as under `trainprobe check`, where the training is thrown away
        self._replays: dict[int, dict[Place, Array]] = {}

    def run(self, run: Run) -> Result:
        """Replay a pass as `run` describes. The other ranks replay one at the same time, in case it has collectives."""
        self._take_turn(_BACKWARD if run.backward else _FORWARD)
        return self.run_at_once(run)

    def run_at_once(self, run: Run) -> Result:
        """Replay a pass without first taking turns, since all ranks have already agreed on it."""
        with handlers_held(), CollectiveGate(self.ranks, self.ranks.size > 1) as gate:
            return self.subject.run(run, gate if self.ranks.size > 1 else None)

    def share(self, value: Any) -> list[Any]:
        """All-gather a JSON-serialisable value, and return each rank's."""
        return self._take_turn(_VALUES, value)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wrap one part of an experiment. A rank that has finished it joins the others' replays until all have."""
        try:
            yield
        except Exception as error:
            if not is_interrupt(error):
                self._take_turn(_DONE)
            raise
        self._take_turn(_DONE)

    def _take_turn(self, request: str, value: Any = None) -> list[Any]:
        """Wait until this rank's request is granted, replaying the passes that other ranks ask for meanwhile.

        Return the value that each rank sent in the last round.
        """
        while True:
            requests, values = zip(*self.ranks.share([request, value]), strict=True)
            granted = next((kind for kind in (_FORWARD, _BACKWARD) if kind in requests), None)
            if request == granted or len(set(requests)) == 1:
                return list(values)
            if granted is not None:
                try:
                    self.run_at_once(Run(backward=granted == _BACKWARD))
                except own_faults():  # the rank that asked for this replay sees the failure too
                    continue
            elif request == _VALUES:
                raise NotChecked("another rank could not take part")

    @cached_property
    def survey(self) -> Survey:
        """The inputs, types and gradients that one observed replay of the step's first pass shows."""
        self.run(Run(observer=(survey := Survey()), backward=True))
        return survey

    @property
    def is_coarse(self) -> bool:
        """Whether the model computes in 16 bits."""
        return self.survey.type_name in HALVES

    @property
    def rounding(self) -> float:
        """The relative error that rounding can explain. A device may multiply float32 with fewer bits, as in TF32."""
        return 2e-2 if self.is_coarse else 1e-4 if self.subject.device.lower() == "cpu" else 2e-3

    def sketches(self, run: Run) -> dict[Place, Array]:
        """Replay a pass with `is_witnessed` set, and return the sketches of its outputs and gradients."""
        sightings = self.run(run).sightings
        assert sightings is not None
        return sightings.by_place()

    def replay(self, index: int) -> dict[Place, Array]:
        """Return the sketches of an eager replay of the pass at `index`, which is run only once."""
        if index not in self._replays:
            self._replays[index] = self.sketches(Run(index, backward=True, is_witnessed=True))
        return self._replays[index]

    def name_of(self, module: Any) -> QualifiedName | None:
        return None if module is None else self.subject.names.get(id(module))

    def words_for(self, module: Any) -> str:
        """Return a module's name for a message, else its class, or "the code outside the model" for None."""
        name = self.name_of(module)
        return "the code outside the model" if module is None else type(module).__name__ if name is None else name.name

    def owner_of(self, place: Place) -> tuple[QualifiedName | None, str]:
        """Return the name of the module or weight at that place, and words for the place."""
        weights = (weight.name for weight in self.subject.weights if id(weight.tensor) == place.owner)
        name = next(weights, None) if place.kind == WEIGHT_GRADIENT else self.subject.names.get(place.owner)
        return name, f"the {place.kind} of {'a module outside the model' if name is None else name.name}"
