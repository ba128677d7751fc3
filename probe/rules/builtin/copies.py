"""Copies of the weights that do not follow the model as they should."""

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
from trainprobe.rules.rule import SYMPTOMS, Rule, first, others
from trainprobe.rules.view import Scope, StepView

_WORDS = {EMA: "the EMA copy", REFERENCE: "the reference model", ROLLOUT: "the rollout copy"}
_EMBEDDING, _HEAD = re.compile(r"emb|wte"), re.compile(r"head|output|out_proj|unembed|decoder\.weight")


@dataclass
class _Course:
    """How one copy has fared since it was first seen."""

    since: int
    rows: list[CopyRow] = field(default_factory=list)  # the first, and the latest
    travel: float = 0.0  # of the weights
    has_moved: bool = False
    has_differed: bool = False
    steps: int = 0


class _CopyRule(TableRule):
    """Averaging and copying may begin late on purpose, so what has never happened is judged late, or at the end."""

    table = "copies"
    needs = ("copies",)
    of_process = True
    sees_unfinished = False
    steps: int

    def __post_init__(self) -> None:
        self._courses: dict[str, _Course] = {}

    def judge(self, course: _Course, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        """Return what is wrong with it, and the advice."""
        raise NotImplementedError

    def look(self, step: StepView, row: Any) -> Finding | None:
        if row.role == TIED:
            return None
        course = self._courses.setdefault(row.name, _Course(step.step))
        course.rows, course.steps = [*course.rows[:1], row], step.step - course.since
        course.travel += row.weights_moved or 0.0
        course.has_moved |= bool(row.moved)
        course.has_differed |= row.distance > 0
        return self._verdict(step, course, course.steps >= self.steps)

    def at_end(self, step: StepView) -> Finding | None:
        found = (self._verdict(step, course, course.steps >= 16) for course in self._courses.values())
        return next(filter(None, found), None)

    def _verdict(self, step: StepView, course: _Course, is_late: bool) -> Finding | None:
        row = course.rows[-1]
        if not course.travel or (said := self.judge(course, row, is_late)) is None:
            return None
        found = self.finding(step, f"{_WORDS[row.role]} {said[0]}", None, "copy", distance=row.distance)
        return replace(found, name=row.name, advice=said[1])


@dataclass
class CopyStale(_CopyRule):
    id = "copy_stale"
    least_steps = 16
    order = 690

    steps: int = 2000

    def judge(self, course: _Course, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        is_narrow = row.role == EMA and row.dtype in ("bfloat16", "float16")
        if is_narrow and course.steps >= 16 and (row.unmoved or 0.0) > 0.8 and (course.has_moved or is_late):
            message = f"is in {row.dtype}, which rounds its updates away: {row.unmoved:.0%} of its elements stand still"
            return message, "Keep the average in fp32."
        # Beside a copy that does follow, this one is a snapshot of it.
        follows = any(other.has_moved and other.rows[-1].role == row.role for other in self._courses.values())
        if row.role == REFERENCE or follows or not is_late:
            return None
        message = f"has not changed in {course.steps} steps, while the weights have moved {row.distance:.1%} away"
        what = (
            "Update it after each step" if row.role == EMA else "Load the policy's weights into it before each rollout"
        )
        return message, f"{what}, in place, and check that the names of its weights match."


@dataclass
class CopyIsTheModel(_CopyRule):
    id = "copy_is_the_model"
    least_steps = 8
    order = 340
    explains = frozenset({"constant_loss", "changed_outside_step"})

    steps: int = 2000

    def judge(self, course: _Course, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        if row.role != ROLLOUT and row.is_shared:
            return "shares its memory with the weights, so each step changes it too", "Make it with deepcopy or clone."
        if row.role == ROLLOUT or course.has_differed or not (is_late or (row.role == REFERENCE and course.steps >= 8)):
            return None
        advice = "Check its decay, and its count of steps." if row.role == EMA else "Leave it frozen."
        return f"has equalled the weights for {course.steps} steps: it is overwritten with them each time", advice


@dataclass
class CopyFromOtherWeights(_CopyRule):
    id = "copy_from_other_weights"
    least_steps = 8
    order = 380

    steps: int = 8

    def judge(self, course: _Course, row: CopyRow, is_late: bool) -> tuple[str, str] | None:
        least = min(known.distance for known in course.rows)
        if course.since or not is_late or least < 0.5 or "teacher" in row.name.lower() or row.role == ROLLOUT:
            return None
        message = f"began with other weights than the model, {course.rows[0].distance:.0%} of their norm away"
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


def _are_alike(one: Scope, places: Any, other: Scope, other_places: Any) -> Flags:
    """Return whether tensors have the same statistics, as far as 16 bits would keep them."""
    gaps = (np.abs(a[places] - b[other_places]) for a, b in ((one.min, other.min), (one.max, other.max)))
    alike: Flags = np.abs(one.norm[places] / other.norm[other_places] - 1) < 0.01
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
        if (last := step.previous) is None:
            return None
        self.is_done, tensors = True, step.tensors
        if not step.follows_previous or last.tensors is not tensors:
            return None
        own = tensors.matrix & ~tensors.unnamed & (last.pre.norm > 0)
        jumped = own & ~_are_alike(step.pre, ..., last.pre, ...)
        copied = np.zeros(len(tensors), bool)
        for place in np.flatnonzero(jumped & ~tensors.held).tolist():
            masters = np.flatnonzero(tensors.unnamed & (last.pre.numel == last.pre.numel[place]))
            differed = ~_are_alike(last.pre, masters, last.pre, place)
            copied[place] = (differed & _are_alike(last.post, masters, step.pre, place)).any()
        if any("master" in scope for scope in last.scope_names):  # there the update itself brings them
            ratios = last.signal_values[schema.UPDATE_RATIO], step.signal_values[schema.UPDATE_RATIO]
            copied |= jumped & (ratios[0] > 0.3) & (ratios[0] > 10 * ratios[1])
        if 2 * copied.sum() <= (own & tensors.trainable).sum():
            return None
        message = (
            f"the first step has replaced it with the optimizer's master copy, which held other values{others(copied)}"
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
        return not block.tensors.unnamed.any()

    def check(self, step: StepView) -> Finding | None:
        tensors, last = step.tensors, step.previous
        masters = [
            place for place, name in enumerate(step.names) if name.endswith(schema.MASTER) and tensors.matrix[place]
        ]
        places = [
            tensors.place_of(tensors.rows[at].vpp_stage, step.names[at].removesuffix(schema.MASTER)) for at in masters
        ]
        if last is None or not masters or None in places:
            return None
        own, travel = np.array(places, np.int64), self.memory(step, "travel", 0.0)
        is_still = bool(step.pre.present[own].all() and (step.pre.checksum[own] == last.pre.checksum[own]).all())
        travel[own] = (travel[own] + np.nan_to_num(last.signal_values[schema.UPDATE_RATIO][masters])) * is_still
        if self.streak(is_still) < self.steps or not (travel[own] > tensors.precision[own]).any():
            return None
        message = f"its master copy has trained for {step.steps(self.steps)}, but the model's own weights never change"
        return self.finding(step, message, int(own[0]), schema.PARAM_PRE, tensors=len(own))
