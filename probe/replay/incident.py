"""Explaining one bad step among its ranks, and saving it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from trainprobe.core.errors import describe
from trainprobe.core.interrupts import is_interrupt, own_faults
from trainprobe.core.source import Source
from trainprobe.replay.errors import ReplayError, reason_of
from trainprobe.replay.explain import GRADIENT, Explanation, Symptom, explain, weight_without_replay
from trainprobe.replay.passes import NO_PASS, Outcome, Pass, Replayer
from trainprobe.replay.ranks import WHILE_SAVING, FailedElsewhere, Ranks
from trainprobe.replay.trace import Trace
from trainprobe.replay.trees import encoded

BATCHES, STATE = "batches", "state"  # the parts of an incident, each a file


class IncidentStore(Protocol):
    def used_bytes(self) -> int: ...
    def save(
        self, optimizer: str, step: int, about: dict[str, Any], parts: Mapping[str, Callable[[Path], None]]
    ) -> None: ...


class Runner:
    """Runs passes again. In lockstep, a rank that has finished keeps the others company until all have."""

    def __init__(self, replayer: Replayer, ranks: Ranks, sources: Sequence[Source], scale: float) -> None:
        self._replayer, self._ranks, self._sources, self._scale = replayer, ranks, sources, scale
        self.passes = replayer.passes_of(sources)
        obstacles = [one.obstacle for one in self.passes] or [NO_PASS]
        obstacle = next(filter(None, obstacles), None)
        self.obstacle = next(filter(None, ranks.share(obstacle)), None) if ranks.in_lockstep else obstacle

    def __enter__(self) -> "Runner":
        if self.obstacle is not None:
            raise ReplayError(self.obstacle)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while self._ranks.in_lockstep and (error is None or not is_interrupt(error)) and self._ranks.any(False):
            try:
                self._run(self.passes[0], None, None)
            except own_faults():  # the rank that asked for this pass has learnt of it
                continue

    def __call__(self, one: Pass, trace: Trace | None = None, rows: Sequence[int] | None = None) -> Outcome:
        if self._ranks.in_lockstep:
            self._ranks.any(True)
        return self._run(one, trace, rows)

    def _run(self, one: Pass, trace: Trace | None, rows: Sequence[int] | None) -> Outcome:
        outcome, ranks = self._replayer.run(one, self._sources, self._scale, trace, rows), self._ranks
        if not ranks.shards:
            return outcome
        return outcome._replace(norm=math.sqrt(ranks.sum([outcome.norm * outcome.norm])[0] / ranks.replicas))


@dataclass(frozen=True)
class BadStepCase:
    """Every rank of `ranks` makes the same calls."""

    symptom: Symptom
    source: Source
    step: int
    scale: float
    replayer: Replayer
    ranks: Ranks
    rank: int
    is_summed: bool  # whether the symptom is that of several ranks together

    def explained(self) -> tuple[Explanation, bool]:
        """Return the explanation nearest the cause, and whether it is this rank's."""
        place = f"rank {self.rank}, device {self.replayer.device(self.source)}"
        shared = self.ranks.share([asdict(self._own_explanation(place)), place])
        each = [Explanation(**fields) for fields, _ in shared]
        lead = max(range(len(each)), key=lambda index: math.inf if math.isnan(w := each[index].weight) else w)
        found, place = each[lead], shared[lead][1]
        is_of_gradient = self.symptom.what == GRADIENT
        if found.repeats is False:
            is_known = len(each) == 1 or not is_of_gradient
            doubts = [other.doubt for other in each if other is found or other.repeats is None or not is_known]
            if self.ranks.has_strangers and (is_of_gradient or self.is_summed):
                doubts.append(f"the {'gradient' if is_of_gradient else 'loss'} may have come from another rank")
            doubt = next(filter(None, doubts), None)
            found = replace(found, words=_not_repeated(place if is_known else None, doubt), doubt=doubt)
        elif found.repeats and self.ranks.shards and is_of_gradient and self.symptom.is_spike:
            found.words += f". A sharded gradient does not show its rank. The loss was highest on {place}"
        elif found.repeats and len(each) > 1:
            found.words += f". It began on {place}"
        return found, lead == self.ranks.index

    def _own_explanation(self, place: str) -> Explanation:
        runner = Runner(self.replayer, self.ranks, [self.source], self.scale)
        try:
            with runner:
                return explain(self.symptom, runner.passes, self.scale, runner, not self.ranks.shards)
        except own_faults() as error:  # the finding says so
            words = f"not run again{f' on {place}' * self.is_summed}: {reason_of(error)}"
            weight = weight_without_replay(self.symptom, runner.passes, self.scale, isinstance(error, FailedElsewhere))
            return Explanation(f"It was {words}", None, weight, doubt=f"it was {words}")

    def save(self, store: IncidentStore, is_lead: bool, most_bytes: float, about: dict[str, Any]) -> str:
        """Returns words on what was not saved, if anything. No rank goes on before the lead has finished."""
        files, parts, lacking = self.replayer.files, dict[str, tuple[Any, dict[str, Any]]](), ""
        try:
            parts, lacking = self._parts(most_bytes - store.used_bytes() if is_lead else math.inf)
        except own_faults() as error:  # the finding says so
            lacking = f"It could not be saved: {describe(error)}"
        was_sharded = self.ranks.shards  # the weights are then gathered by all
        if (self.ranks.any(STATE not in parts) or was_sharded != self.ranks.shards) and STATE in parts:
            del parts[STATE]
            lacking = "The weights were not saved, since another rank could not take part"
        try:
            tensors = {name: files.on_host(parts[name][1], is_lead) for name in (STATE, BATCHES) if name in parts}
            if is_lead and parts:
                about = about | {"framework": files.name} | {name: outline for name, (outline, _) in parts.items()}
                writers = {name: partial(files.write, tensors=some) for name, some in tensors.items()}
                store.save(self.source.label, self.step, about, writers)
        except own_faults() as error:  # the same
            lacking = f"It could not be saved: {describe(error)}"
        self.ranks.any(False, WHILE_SAVING)
        return lacking

    def _parts(self, room: float) -> tuple[dict[str, tuple[Any, dict[str, Any]]], str]:
        """Each that can be saved, as an outline with its tensors, and words on the others."""
        files, parts = self.replayer.files, dict[str, tuple[Any, dict[str, Any]]]()
        batches = [
            self.replayer.batch(kept) for kept in self.replayer.passes_of([self.source]) if kept.obstacle is None
        ]
        for name, what in ((BATCHES, "It was"), (STATE, "The weights were")):
            try:
                value = batches if name == BATCHES else self.replayer.state(self.source)
            except ReplayError as error:
                return parts, f"{what} not saved: {error}"
            outline, tensors = encoded(value, files.tensor_type)
            size = sum(map(files.size_of, tensors.values())) + len(json.dumps(outline))
            if (room := room - size) < 0:
                return parts, f"{what} not saved: {size / 1e9:.2g} GB more would be over bad_step's `gigabytes`"
            parts[name] = outline, tensors
        return parts, ""


def _not_repeated(place: str | None, doubt: str | None) -> str:
    on = f"on {place}" if place else "on one of the ranks, which the reduced gradient does not show"
    if doubt is not None:
        return f"It did not repeat {on}. That may be the hardware or a race, but the replay was not exact: {doubt}"
    return (
        f"It did not repeat from the same batch, weights and random state. That points at the hardware or a race {on}"
    )
