"""Rules on copies of the weights (EMA, reference, rollout, tied and master) that do not follow the model properly."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.model import EMA, REFERENCE, ROLLOUT, TIED, CopyRow
from trainprobe.rules.block import StepBlock
from trainprobe.rules.builtin.passes import TableRule
from trainprobe.rules.rule import SYMPTOMS, Rule, and_others, first
from trainprobe.rules.view import Scope, StepView

_ROLE_NAMES = {EMA: "the EMA copy", REFERENCE: "the reference model", ROLLOUT: "the rollout copy"}
_EMBEDDING, _HEAD = re.compile(r"emb|wte"), re.compile(r"head|output|out_proj|unembed|decoder\.weight")


@dataclass
class _CopyHistory:
    """What has happened to one copy of the weights since it was first seen."""

    since: int
    rows: list[CopyRow] = field(default_factory=list)  # the first, and the latest
    travel: float = 0.0  # how far the model's weights have moved, in total
    has_moved: bool = False
    has_differed: bool = False
    steps: int = 0


class _CopyRule(TableRule):
    """A base for rules on EMA, reference and rollout copies.

    Averaging and copying may begin late on purpose, so a copy that never changes is judged late, or at the run's end.
    """

    table = "copies"
    needs = ("copies",)
    of_process = True
    sees_unfinished = False
    steps: int

    def __post_init__(self) -> None:
        self._histories: dict[str, _CopyHistory] = {}

    def judge(self, history: _CopyHistory, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        """Return a message and advice if the copy is faulty. `is_late` says that it has had enough steps to start."""
        raise NotImplementedError

    def check_row(self, step: StepView, row: Any) -> Finding | None:
        """Add a row of `copies` to that copy's history, and return a finding if the copy is faulty."""
        if row.role == TIED:
            return None
        history = self._histories.setdefault(row.name, _CopyHistory(step.step))
        history.rows, history.steps = [*history.rows[:1], row], step.step - history.since
        history.travel += row.weights_moved or 0.0
        history.has_moved |= bool(row.moved)
        history.has_differed |= row.distance > 0
        return self._finding_for(step, history, history.steps >= self.steps)

    def at_end(self, step: StepView) -> Finding | None:
        """Judge every copy once more at the run's end, when 16 steps count as enough, and return the first finding."""
        findings = (self._finding_for(step, history, history.steps >= 16) for history in self._histories.values())
        return next(filter(None, findings), None)

    def _finding_for(self, step: StepView, history: _CopyHistory, is_late: bool) -> Finding | None:
        """Judge a copy by its latest row once the weights have moved, and return the fault as a finding."""
        row = history.rows[-1]
        if not history.travel or (fault := self.judge(history, row, is_late)) is None:
            return None
        finding = self.finding(step, f"{_ROLE_NAMES[row.role]} {fault[0]}", None, "copy", distance=row.distance)
        return replace(finding, name=row.name, advice=fault[1])


@dataclass
class CopyStale(_CopyRule):
    id = "copy_stale"
    least_steps = 16
    order = 690

    steps: int = 2000

    def judge(self, history: _CopyHistory, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        """Return a message and advice if an EMA or rollout copy never changes, or a 16-bit EMA rounds updates away."""
        is_narrow = row.role == EMA and row.dtype in ("bfloat16", "float16")
        if is_narrow and history.steps >= 16 and (row.unmoved or 0.0) > 0.8 and (history.has_moved or is_late):
            message = f"is in {row.dtype}, which rounds its updates away: {row.unmoved:.0%} of its elements stand still"
            return message, "Keep the average in fp32."
        # If another copy with the same role does change, this one is a snapshot of it.
        sibling_moves = any(other.has_moved and other.rows[-1].role == row.role for other in self._histories.values())
        if row.role == REFERENCE or sibling_moves or not is_late:
            return None
        message = f"has not changed in {history.steps} steps, while the weights have moved {row.distance:.1%} away"
        remedy = (
            "Update it after each step" if row.role == EMA else "Load the policy's weights into it before each rollout"
        )
        return message, f"{remedy}, in place, and check that the names of its weights match."


@dataclass
class CopyIsTheModel(_CopyRule):
    id = "copy_is_the_model"
    least_steps = 8
    order = 340
    explains = frozenset({"constant_loss", "changed_outside_step"})

    steps: int = 2000

    def judge(self, history: _CopyHistory, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        """Return a message and advice if an EMA or reference copy shares the weights' memory, or always equals them."""
        if row.role != ROLLOUT and row.is_shared:
            return "shares its memory with the weights, so each step changes it too", "Make it with deepcopy or clone."
        if (
            row.role == ROLLOUT
            or history.has_differed
            or not (is_late or (row.role == REFERENCE and history.steps >= 8))
        ):
            return None
        advice = "Check its decay, and its count of steps." if row.role == EMA else "Leave it frozen."
        return f"has equalled the weights for {history.steps} steps: it is overwritten with them each time", advice


@dataclass
class CopyFromOtherWeights(_CopyRule):
    id = "copy_from_other_weights"
    least_steps = 8
    order = 380

    steps: int = 8

    def judge(self, history: _CopyHistory, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        """Return a message and advice if an EMA or reference copy has been far from the weights since step 0."""
        least_distance = min(seen_row.distance for seen_row in history.rows)
        if history.since or not is_late or least_distance < 0.5 or "teacher" in row.name.lower() or row.role == ROLLOUT:
            return None
        message = f"began with other weights than the model, {history.rows[0].distance:.0%} of their norm away"
        return message, "Make the copy after the weights are loaded, or load them into it too."


@dataclass
class WeightsUntied(Rule):
    id = "weights_untied"
    order = 400
    advice = (
        "Tie them again after the model is made, moved or resized, with tie_weights() or by giving both one Parameter."
    )
    needs = ("param", "model")

    def check(self, step: StepView) -> Finding | None:
        """Report an output layer and an embedding that should be tied, but are two tensors that train apart."""
        self.is_done = step.row.lr != 0
        for row in (row for row in step.batch.details.get("copies", ()) if row.role == TIED):
            message = f"the model is set to tie it to {row.weight}, but they are two tensors, which train apart"
            return replace(self.finding(step, message, None, schema.PARAM_PRE, distance=row.distance), name=row.name)
        pre, post, names = step.pre, step.post, step.names
        matrices = np.flatnonzero(step.tensors.matrix & (pre.min < pre.max) & ~step.tensors.unnamed).tolist()
        embeddings = {int(pre.checksum[place]): place for place in matrices if _EMBEDDING.search(names[place])}
        for place in (place for place in matrices if _HEAD.search(names[place])):
            other = embeddings.get(int(pre.checksum[place]), place)
            if step.tensors.trainable[[place, other]].all() and post.checksum[place] != post.checksum[other]:
                message = f"it began as a copy of {names[other]}, but they are two tensors, which train apart"
                return self.finding(step, message, place, schema.PARAM_POST)
        return None


def _are_alike(scope: Scope, places: Any, other: Scope, other_places: Any) -> Flags:
    """Return which tensors have the same norm, minimum and maximum in both scopes, within 16-bit rounding."""
    gaps = (np.abs(a[places] - b[other_places]) for a, b in ((scope.min, other.min), (scope.max, other.max)))
    alike: Flags = np.abs(scope.norm[places] / other.norm[other_places] - 1) < 0.01
    alike &= np.maximum(*gaps) < 0.01 * other.largest[other_places]
    return alike


@dataclass
class MasterOverwrites(Rule):
    id = "master_overwrites_weights"
    order = 430
    severity = "error"
    advice = "Load the weights before the optimizer makes its fp32 copies, or load those too."
    needs = ("param", "consecutive")
    least_steps = 2
    explains = SYMPTOMS | {"changed_outside_step", "not_in_optimizer"}

    def check(self, step: StepView) -> Finding | None:
        """Report weights that the first step replaced with the optimizer's master copies, which held other values."""
        if (last := step.previous) is None:
            return None
        self.is_done, tensors = True, step.tensors
        if not step.follows_previous or last.tensors is not tensors:
            return None
        model_matrices = tensors.matrix & ~tensors.unnamed & (last.pre.norm > 0)
        jumped = model_matrices & ~_are_alike(step.pre, ..., last.pre, ...)
        copied = np.zeros(len(tensors), bool)
        for place in np.flatnonzero(jumped & ~tensors.held).tolist():
            masters = np.flatnonzero(tensors.unnamed & (last.pre.numel == last.pre.numel[place]))
            differed = ~_are_alike(last.pre, masters, last.pre, place)
            copied[place] = (differed & _are_alike(last.post, masters, step.pre, place)).any()
        # with master weights in the optimizer's state, the update itself brings their values in
        if any("master" in scope for scope in last.scope_names):
            ratios = last.signal_values[schema.UPDATE_RATIO], step.signal_values[schema.UPDATE_RATIO]
            copied |= jumped & (ratios[0] > 0.3) & (ratios[0] > 10 * ratios[1])
        if 2 * copied.sum() <= (model_matrices & tensors.trainable).sum():
            return None
        message = (
            f"the first step has replaced it with the optimizer's master copy, "
            f"which held other values{and_others(copied)}"
        )
        return self.finding(step, message, first(copied), schema.PARAM_PRE, tensors=copied.sum())


@dataclass
class MasterNotCopied(Rule):
    id = "master_not_copied"
    order = 570
    severity = "error"
    advice = "Copy the master weights into the model after each step."
    needs = ("param", "consecutive")
    least_steps = 5
    explains = SYMPTOMS | {"not_in_optimizer"}

    steps: int = 5

    def skim(self, block: StepBlock) -> bool:
        """Return True if the optimizer holds no tensor outside the model, and so no master copies."""
        return not block.tensors.unnamed.any()

    def check(self, step: StepView) -> Finding | None:
        """Report master weights that keep training while the model's own weights never change."""
        tensors, last = step.tensors, step.previous
        masters = [
            place for place, name in enumerate(step.names) if name.endswith(schema.MASTER) and tensors.matrix[place]
        ]
        places = [
            tensors.place_of(tensors.rows[master].vpp_stage, step.names[master].removesuffix(schema.MASTER))
            for master in masters
        ]
        if last is None or not masters or None in places:
            return None
        model_places, travel = np.array(places, np.int64), self.memory(step, "travel", 0.0)
        is_still = bool(
            step.pre.present[model_places].all()
            and (step.pre.checksum[model_places] == last.pre.checksum[model_places]).all()
        )
        travel[model_places] = (
            travel[model_places] + np.nan_to_num(last.signal_values[schema.UPDATE_RATIO][masters])
        ) * is_still
        if self.streak(is_still) < self.steps or not (travel[model_places] > tensors.precision[model_places]).any():
            return None
        message = f"its master copy has trained for {step.steps(self.steps)}, but the model's own weights never change"
        return self.finding(step, message, int(model_places[0]), schema.PARAM_PRE, tensors=len(model_places))
