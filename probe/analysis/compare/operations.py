"""The first operation whose inputs agree and whose output does not.

Operations are not paired by their places, since one run may fuse what the other splits. A tensor is known if the other
run has one like it anywhere in the step. One that is unknown is only an intermediate if known ones follow from it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainprobe.analysis.compare.distance import figures, gaps_between
from trainprobe.core import schema
from trainprobe.core.schema.details import BACKWARD

_NEAR = 0.02  # two tensors that are closer are the same one, gone wrong
_GROWTH = 8  # of an error, in one operation
_OTHER_ARGUMENTS = 1e-6
_MASK = 100  # times the greatest element
_AT_ONCE = 512


@dataclass(frozen=True)
class Operation:
    operation: str
    arguments: str
    node: str | None
    module: str | None
    site: str | None

    def __str__(self) -> str:
        what = f"{self.operation}({self.arguments})" if self.arguments else self.operation
        places = {"of": self.node if self.node != self.operation else None, "in": self.module, "at": self.site}
        return " ".join([what, *(f"{word} {place}" for word, place in places.items() if place)])


@dataclass(frozen=True)
class OperationDifference:
    """`a` or `b` is None if that run has nothing in its place."""

    step: int
    phase: str
    a: Operation | None
    b: Operation | None

    @property
    def message(self) -> str:
        a, b = self.a, self.b
        which = f"{a}" if a == b else " and ".join(f"{one} in {side}" for one, side in ((a, "A"), (b, "B")) if one)
        if a is None or b is None or a.operation != b.operation:
            return f"The {self.phase} operations first give other results from the same inputs at or after {which}."
        return f"The first {self.phase} operation whose inputs agree and whose output does not is {which}."


class Limits(NamedTuple):
    ordinary: float
    tight: float  # for forward operations, and those whose inputs are bit-identical
    precision: float
    is_exact: bool
    gradients_agree: bool = False  # then only a small fault can be there


@dataclass(eq=False)
class _Call:
    facts: Operation
    phase: str
    inputs: list[int] = field(default_factory=list)  # rows
    outputs: list[int] = field(default_factory=list)
    users: list["_Call"] = field(default_factory=list)


class _Trace:
    def __init__(self, rows: pd.DataFrame) -> None:
        self.figures, self.checksums = figures(rows), rows["checksum"].to_numpy()
        self.rms = np.nan_to_num(self.figures[:, 3] / np.sqrt(self.figures[:, 0].clip(min=1)))
        # Beside a mask of -1e9, no statistic shows what it was added to.
        self.is_masked = self.figures[:, 5] < -_MASK * self.figures[:, 6].clip(min=1)
        self.is_mask = (self.is_masked | (self.figures[:, 2] > 0)) & ~(self.figures[:, 6] > 0)
        calls: dict[int, _Call] = {}
        makers: dict[tuple[Any, ...], _Call] = {}
        facts = rows[["call", "phase", "scope", "operation", "arguments", "node", "name", "site"]].astype(object)
        # A transposition keeps these, and is no operation here.
        keys = zip(*np.nan_to_num(self.figures[:, [0, 5, 6]]).T.tolist(), rows["zeros"].tolist(), strict=True)
        for row, (key, one) in enumerate(zip(keys, facts.where(facts.notna(), None).to_numpy(), strict=True)):
            call = calls.setdefault(one[0], _Call(Operation(*one[3:]), one[1]))
            if one[2] == schema.OUTPUT:
                call.outputs.append(row)
                makers[key] = call
            else:
                call.inputs.append(row)
                if key in makers:
                    makers[key].users.append(call)
        self.calls = list(calls.values())
        self.ends = {one for one, after in pairwise(self.calls) if one.phase != BACKWARD == after.phase}  # of losses

    def nearest(self, others: Any) -> Any:
        """For each row, its distance from the closest of those."""
        ours, places = np.unique(np.nan_to_num(self.figures), axis=0, return_inverse=True)
        others = np.unique(np.nan_to_num(others), axis=0)
        parts = np.array_split(ours, len(ours) // _AT_ONCE + 1)
        return np.concatenate([gaps_between(part, others).min(axis=1, initial=np.inf) for part in parts])[
            places.ravel()
        ]


class _Search:
    """In one run, against the other."""

    def __init__(self, ours: _Trace, theirs: _Trace, limits: Limits) -> None:
        self.ours, self._theirs, self._limits = ours, theirs, limits
        self._is_identical = np.isin(ours.checksums, theirs.checksums)
        self._gaps = ours.nearest(theirs.figures)
        self._gaps_to_lone = ours.nearest(theirs.figures[theirs.nearest(ours.figures) > limits.tight])
        self._by_operation: dict[tuple[str, int], list[_Call]] = {}
        for call in theirs.calls:
            self._by_operation.setdefault((call.facts.operation, len(call.inputs)), []).append(call)
        if limits.is_exact:
            self._gaps = np.where(self._is_identical, 0.0, self._gaps.clip(min=1e-300))

    def first(self) -> tuple[_Call, _Call | None] | None:
        """With the other run's like operation, if it has one."""
        healed: set[_Call] = set()
        for call in self.ours.calls:
            given = self._gaps[call.inputs].max(initial=0.0)
            if call in healed or given > self._limits.ordinary or not self._gaps[call.outputs].any():
                continue
            if self.ours.is_mask[call.outputs].all():  # one may be made of -inf, and another of -1e9
                continue
            is_tight = call.phase != BACKWARD or self._is_identical[call.inputs].all()
            limit = (self._limits.tight if is_tight else self._limits.ordinary) + _GROWTH * given
            twin, apart = self._twin(call, limit)
            if twin is not None and twin.facts.arguments != call.facts.arguments and limit < 1e-4:
                limit = min(limit, _OTHER_ARGUMENTS + _GROWTH * given)
            if not self._unknown(call, limit):
                continue
            region = list(self._region(call, limit))
            if (twin is not None and apart < _NEAR and (limit < apart or not limit)) or self._lasts(region, limit):
                return call, twin
            healed.update(region)
        return None

    def _unknown(self, call: _Call, limit: float) -> list[int]:
        """Its outputs that are. A forward operation's later ones are often only kept for the backward pass."""
        sizes = self.ours.rms[call.inputs] * ~self.ours.is_masked[call.inputs]
        faint = np.sqrt(self._limits.precision) / 3 * min(filter(None, sizes), default=0.0)
        rows = (
            call.outputs
            if call.phase == BACKWARD or re.search("split|unbind", call.facts.operation, re.I)
            else call.outputs[:1]
        )
        # Terms that cancel leave only their rounding errors.
        return [row for row in rows if self._gaps[row] > limit and not (0 < self.ours.rms[row] < faint and limit)]

    def _twin(self, call: _Call, limit: float) -> tuple[_Call | None, float]:
        """The same operation on the same inputs, and how far apart the results are."""
        ours, theirs, found = self.ours.figures, self._theirs.figures, []
        if self._gaps[call.outputs].max() <= min(limit, _OTHER_ARGUMENTS):
            return None, np.inf
        for other in self._by_operation.get((call.facts.operation, len(call.inputs)), ()):
            sizes = (side[[*one.inputs, *one.outputs], 0].tolist() for side, one in ((ours, call), (theirs, other)))
            if next(sizes) == next(sizes) and other.phase == call.phase:
                given = gaps_between(ours[call.inputs], theirs[other.inputs]).diagonal().max(initial=0.0)
                rows = slice(None if call.phase == BACKWARD else 1)
                made = gaps_between(ours[call.outputs[rows]], theirs[other.outputs[rows]]).diagonal().max()
                found += [(other, float(made))] * bool(given <= self._limits.ordinary)
        return min(found, key=lambda pair: pair[1], default=(None, np.inf))

    def _region(self, start: _Call, limit: float) -> Iterator[_Call]:
        """The operations of its pass that follow from it, as far as their results are unknown."""
        waiting, met = [start], {start}
        for call in waiting:
            yield call
            users = [user for user in dict.fromkeys(call.users) if user not in met and user.phase == start.phase]
            met.update(users)
            waiting += [user for user in users if self._unknown(user, limit) or self.ours.is_masked[user.outputs[0]]]

    def _lasts(self, region: list[_Call], limit: float) -> bool:
        """Whether it runs beside the other run's, a little off, or reaches the loss or a gradient."""
        rows = [row for call in region for row in self._unknown(call, limit)]
        if sum(self._gaps_to_lone[row] < _NEAR and self.ours.figures[row, 0] > 1 for row in rows) > 2:
            return True
        if self._limits.gradients_agree:
            return False
        if region[0].phase != BACKWARD:
            return any(not self.ours.ends.isdisjoint([call, *call.users]) for call in region)
        gradients = [row for call in region if not call.users for row in self._unknown(call, limit)]
        return bool(np.isfinite(self._gaps_to_lone[gradients]).any() or self.ours.figures[gradients, 1:3].any())


def first_operation(step: int, a: pd.DataFrame, b: pd.DataFrame, limits: Limits) -> OperationDifference | None:
    """From each run's rows of `ops` in that step."""
    traces = _Trace(a), _Trace(b)
    ours, theirs = (_Search(*order, limits).first() for order in (traces, traces[::-1]))
    if ours is not None and theirs is not None and ours[0].phase != theirs[0].phase:
        ours, theirs = (None, theirs) if ours[0].phase == BACKWARD else (ours, None)
    found: tuple[_Call | None, _Call | None] = (ours and ours[0], theirs and theirs[0])
    found = ours if ours and theirs is None else theirs[::-1] if theirs and ours is None else found
    if (some := found[0] or found[1]) is None:
        return None
    return OperationDifference(step, some.phase, *(None if call is None else call.facts for call in found))
