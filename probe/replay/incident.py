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
    """Where incidents are saved, and how many bytes they take so far."""

    def used_bytes(self) -> int: ...
    def save(
        self, optimizer: str, step: int, about: dict[str, Any], parts: Mapping[str, Callable[[Path], None]]
    ) -> None: ...


class ReplayRunner:
    """A context manager that replays a step's passes when called.

    If the ranks run in lockstep, one that has finished goes on replaying at the exit until all have finished.
    """

    def __init__(self, replayer: Replayer, ranks: Ranks, sources: Sequence[Source], scale: float) -> None:
        self._replayer, self._ranks, self._sources, self._scale = replayer, ranks, sources, scale
        self.passes = replayer.passes_of(sources)
        obstacles = [step_pass.obstacle for step_pass in self.passes] or [NO_PASS]
        obstacle = next(filter(None, obstacles), None)
        self.obstacle = next(filter(None, ranks.share(obstacle)), None) if ranks.in_lockstep else obstacle

    def __enter__(self) -> "ReplayRunner":
        """Raise ReplayError if the passes cannot be replayed."""
        if self.obstacle is not None:
            raise ReplayError(self.obstacle)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Keep replaying the first pass while other ranks in lockstep still ask for replays."""
        while self._ranks.in_lockstep and (error is None or not is_interrupt(error)) and self._ranks.any(False):
            try:
                self._run(self.passes[0], None, None)
            except own_faults():  # the rank that asked for this replay sees the failure too
                continue

    def __call__(self, step_pass: Pass, trace: Trace | None = None, rows: Sequence[int] | None = None) -> Outcome:
        """Replay one pass and return its outcome. In lockstep, first ask the other ranks to replay too."""
        if self._ranks.in_lockstep:
            self._ranks.any(True)
        return self._run(step_pass, trace, rows)

    def _run(self, step_pass: Pass, trace: Trace | None, rows: Sequence[int] | None) -> Outcome:
        """Replay one pass. If gradients are sharded, the outcome has their norm over all ranks."""
        outcome, ranks = self._replayer.run(step_pass, self._sources, self._scale, trace, rows), self._ranks
        if not ranks.shards:
            return outcome
        return outcome._replace(norm=math.sqrt(ranks.sum([outcome.norm * outcome.norm])[0] / ranks.replicas))


@dataclass(frozen=True)
class BadStepCase:
    """One bad step, to be explained and saved. Every rank of `ranks` must make the same calls."""

    symptom: Symptom
    source: Source
    step: int
    scale: float
    replayer: Replayer
    ranks: Ranks
    rank: int
    is_summed: bool  # whether the symptom is that of several ranks together

    def explained(self) -> tuple[Explanation, bool]:
        """Share the ranks' explanations, and return the one nearest the cause and whether it is this rank's."""
        place = f"rank {self.rank}, device {self.replayer.device(self.source)}"
        shared = self.ranks.share([asdict(self._own_explanation(place)), place])
        explanations = [Explanation(**fields) for fields, _ in shared]
        lead = max(
            range(len(explanations)), key=lambda index: math.inf if math.isnan(w := explanations[index].weight) else w
        )
        explanation, place = explanations[lead], shared[lead][1]
        is_of_gradient = self.symptom.what == GRADIENT
        if explanation.repeats is False:
            is_known = len(explanations) == 1 or not is_of_gradient
            doubts = [
                other.doubt for other in explanations if other is explanation or other.repeats is None or not is_known
            ]
            if self.ranks.has_strangers and (is_of_gradient or self.is_summed):
                doubts.append(f"the {'gradient' if is_of_gradient else 'loss'} may have come from another rank")
            doubt = next(filter(None, doubts), None)
            explanation = replace(
                explanation, words=_describe_no_repeat(place if is_known else None, doubt), doubt=doubt
            )
        elif explanation.repeats and self.ranks.shards and is_of_gradient and self.symptom.is_spike:
            explanation.words += f". A sharded gradient does not show its rank. The loss was highest on {place}"
        elif explanation.repeats and len(explanations) > 1:
            explanation.words += f". It began on {place}"
        return explanation, lead == self.ranks.index

    def _own_explanation(self, place: str) -> Explanation:
        """Explain the step by replaying this rank's passes, or say why they could not be replayed."""
        runner = ReplayRunner(self.replayer, self.ranks, [self.source], self.scale)
        try:
            with runner:
                return explain(self.symptom, runner.passes, self.scale, runner, not self.ranks.shards)
        except own_faults() as error:  # the error is reported in the finding
            words = f"not run again{f' on {place}' * self.is_summed}: {reason_of(error)}"
            weight = weight_without_replay(self.symptom, runner.passes, self.scale, isinstance(error, FailedElsewhere))
            return Explanation(f"It was {words}", None, weight, doubt=f"it was {words}")

    def save(self, store: IncidentStore, is_lead: bool, most_bytes: float, about: dict[str, Any]) -> str:
        """Save the step's batches and state as an incident, and return a sentence on what was not saved, or "".

        Only the lead rank writes. No rank goes on before the lead has finished.
        """
        files, parts, unsaved_note = self.replayer.files, dict[str, tuple[Any, dict[str, Any]]](), ""
        try:
            parts, unsaved_note = self._encode_parts(most_bytes - store.used_bytes() if is_lead else math.inf)
        except own_faults() as error:  # the error is reported in the finding
            unsaved_note = f"It could not be saved: {describe(error)}"
        was_sharded = self.ranks.shards  # sharded weights are gathered by all ranks together
        if (self.ranks.any(STATE not in parts) or was_sharded != self.ranks.shards) and STATE in parts:
            del parts[STATE]
            unsaved_note = "The weights were not saved, since another rank could not take part"
        try:
            tensors = {name: files.on_host(parts[name][1], is_lead) for name in (STATE, BATCHES) if name in parts}
            if is_lead and parts:
                about = about | {"framework": files.name} | {name: outline for name, (outline, _) in parts.items()}
                writers = {name: partial(files.write, tensors=part_tensors) for name, part_tensors in tensors.items()}
                store.save(self.source.label, self.step, about, writers)
        except own_faults() as error:  # the error is reported in the finding
            unsaved_note = f"It could not be saved: {describe(error)}"
        self.ranks.any(False, WHILE_SAVING)
        return unsaved_note

    def _encode_parts(self, room: float) -> tuple[dict[str, tuple[Any, dict[str, Any]]], str]:
        """Encode the batches and the state as far as they fit in `room` bytes, each as an outline with its tensors.

        Also return a sentence on what was left out, or "".
        """
        files, parts = self.replayer.files, dict[str, tuple[Any, dict[str, Any]]]()
        batches = [
            self.replayer.batch(step_pass)
            for step_pass in self.replayer.passes_of([self.source])
            if step_pass.obstacle is None
        ]
        for name, subject in ((BATCHES, "It was"), (STATE, "The weights were")):
            try:
                value = batches if name == BATCHES else self.replayer.state(self.source)
            except ReplayError as error:
                return parts, f"{subject} not saved: {error}"
            outline, tensors = encoded(value, files.tensor_type)
            size = sum(map(files.size_of, tensors.values())) + len(json.dumps(outline))
            if (room := room - size) < 0:
                return parts, f"{subject} not saved: {size / 1e9:.2g} GB more would be over bad_step's `gigabytes`"
            parts[name] = outline, tensors
        return parts, ""


def _describe_no_repeat(place: str | None, doubt: str | None) -> str:
    """Return the words for a fault that a replay did not show: hardware or a race, unless the replay was inexact."""
    on = f"on {place}" if place else "on one of the ranks, which the reduced gradient does not show"
    if doubt is not None:
        return f"It did not repeat {on}. That may be the hardware or a race, but the replay was not exact: {doubt}"
    return (
        f"It did not repeat from the same batch, weights and random state. That points at the hardware or a race {on}"
    )
