"""Finds the first operation whose inputs agree between two runs and whose output does not.

Operations are not paired by position, since one run may fuse what the other splits. A tensor is "matched" if the other
run has one like it anywhere in the step. An unmatched tensor is only an intermediate if matched ones follow from it.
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
_GROWTH = 8  # the factor by which one operation may grow an error
_LIMIT_IF_ARGUMENTS_DIFFER = 1e-6
_MASK_FACTOR = 100  # a tensor is masked if its minimum is below minus this many times its maximum
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Operation:
    """An operation, and where in the model and the source it ran."""

    operation: str
    arguments: str
    node: str | None
    module: str | None
    site: str | None

    def __str__(self) -> str:
        call_text = f"{self.operation}({self.arguments})" if self.arguments else self.operation
        places = {"of": self.node if self.node != self.operation else None, "in": self.module, "at": self.site}
        return " ".join([call_text, *(f"{word} {place}" for word, place in places.items() if place)])


@dataclass(frozen=True)
class OperationDifference:
    """The first operation that differs between two runs. `a` or `b` is None if that run has no counterpart."""

    step: int
    phase: str
    a: Operation | None
    b: Operation | None

    @property
    def message(self) -> str:
        a, b = self.a, self.b
        which = (
            f"{a}"
            if a == b
            else " and ".join(f"{operation} in {side}" for operation, side in ((a, "A"), (b, "B")) if operation)
        )
        if a is None or b is None or a.operation != b.operation:
            return f"The {self.phase} operations first give other results from the same inputs at or after {which}."
        return f"The first {self.phase} operation whose inputs agree and whose output does not is {which}."


class Limits(NamedTuple):
    """The relative distances within which two runs' operations agree."""

    ordinary: float
    tight: float  # for forward operations, and those whose inputs are bit-identical
    precision: float
    is_exact: bool
    gradients_agree: bool = False  # if so, only a small fault is possible


@dataclass(eq=False)
class _OperationCall:
    """One call of an operation. `inputs` and `outputs` index the trace's rows, and `users` take its outputs."""

    facts: Operation
    phase: str
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    users: list["_OperationCall"] = field(default_factory=list)


class _Trace:
    """One run's operations in a step, linked into a data-flow graph by the statistics of their tensors."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.figures, self.checksums = figures(rows), rows["checksum"].to_numpy()
        self.rms = np.nan_to_num(self.figures[:, 3] / np.sqrt(self.figures[:, 0].clip(min=1)))
        # Beside a mask of -1e9, no statistic shows what it was added to.
        self.is_masked = self.figures[:, 5] < -_MASK_FACTOR * self.figures[:, 6].clip(min=1)
        self.is_mask = (self.is_masked | (self.figures[:, 2] > 0)) & ~(self.figures[:, 6] > 0)
        calls: dict[int, _OperationCall] = {}
        producers: dict[tuple[Any, ...], _OperationCall] = {}
        facts = rows[["call", "phase", "scope", "operation", "arguments", "node", "name", "site"]].astype(object)
        # A transposition is not recorded as an operation, so tensors are keyed by statistics that it leaves unchanged.
        keys = zip(*np.nan_to_num(self.figures[:, [0, 5, 6]]).T.tolist(), rows["zeros"].tolist(), strict=True)
        for row, (key, fields) in enumerate(zip(keys, facts.where(facts.notna(), None).to_numpy(), strict=True)):
            call = calls.setdefault(fields[0], _OperationCall(Operation(*fields[3:]), fields[1]))
            if fields[2] == schema.OUTPUT:
                call.outputs.append(row)
                producers[key] = call
            else:
                call.inputs.append(row)
                if key in producers:
                    producers[key].users.append(call)
        self.calls = list(calls.values())
        # the last calls of forward passes, which give the losses
        self.ends = {earlier for earlier, later in pairwise(self.calls) if earlier.phase != BACKWARD == later.phase}

    def nearest(self, others: Any) -> Any:
        """Return each row's relative distance from the closest of the tensors in `others`."""
        distinct, places = np.unique(np.nan_to_num(self.figures), axis=0, return_inverse=True)
        others = np.unique(np.nan_to_num(others), axis=0)
        parts = np.array_split(distinct, len(distinct) // _ROWS_AT_ONCE + 1)
        return np.concatenate([gaps_between(part, others).min(axis=1, initial=np.inf) for part in parts])[
            places.ravel()
        ]


class _Search:
    """Searches one run's operations for the first that the other run does not reproduce."""

    def __init__(self, trace: _Trace, other_trace: _Trace, limits: Limits) -> None:
        self.trace, self._other_trace, self._limits = trace, other_trace, limits
        self._is_identical = np.isin(trace.checksums, other_trace.checksums)
        self._gaps = trace.nearest(other_trace.figures)
        self._gaps_to_unmatched = trace.nearest(other_trace.figures[other_trace.nearest(trace.figures) > limits.tight])
        self._by_operation: dict[tuple[str, int], list[_OperationCall]] = {}
        for call in other_trace.calls:
            self._by_operation.setdefault((call.facts.operation, len(call.inputs)), []).append(call)
        if limits.is_exact:
            self._gaps = np.where(self._is_identical, 0.0, self._gaps.clip(min=1e-300))

    def first(self) -> tuple[_OperationCall, _OperationCall | None] | None:
        """Return the first call whose inputs are matched and whose output is really off, with its counterpart or None.

        Return None if there is no such call.
        """
        intermediates: set[_OperationCall] = set()
        for call in self.trace.calls:
            input_gap = self._gaps[call.inputs].max(initial=0.0)
            if call in intermediates or input_gap > self._limits.ordinary or not self._gaps[call.outputs].any():
                continue
            if self.trace.is_mask[call.outputs].all():  # one may be made of -inf, and another of -1e9
                continue
            is_tight = call.phase != BACKWARD or self._is_identical[call.inputs].all()
            limit = (self._limits.tight if is_tight else self._limits.ordinary) + _GROWTH * input_gap
            counterpart, output_gap = self._find_counterpart(call, limit)
            if counterpart is not None and counterpart.facts.arguments != call.facts.arguments and limit < 1e-4:
                limit = min(limit, _LIMIT_IF_ARGUMENTS_DIFFER + _GROWTH * input_gap)
            if not self._unmatched_outputs(call, limit):
                continue
            region = list(self._unmatched_downstream(call, limit))
            if (
                counterpart is not None and output_gap < _NEAR and (limit < output_gap or not limit)
            ) or self._is_lasting(region, limit):
                return call, counterpart
            intermediates.update(region)
        return None

    def _unmatched_outputs(self, call: _OperationCall, limit: float) -> list[int]:
        """Return the rows of the call's outputs that no tensor of the other run matches within `limit`.

        Most forward operations are judged by their first output, since later ones are often only kept for the backward
        pass.
        """
        sizes = self.trace.rms[call.inputs] * ~self.trace.is_masked[call.inputs]
        faint = np.sqrt(self._limits.precision) / 3 * min(filter(None, sizes), default=0.0)
        rows = (
            call.outputs
            if call.phase == BACKWARD or re.search("split|unbind", call.facts.operation, re.I)
            else call.outputs[:1]
        )
        # Terms that cancel leave only their rounding errors.
        return [row for row in rows if self._gaps[row] > limit and not (0 < self.trace.rms[row] < faint and limit)]

    def _find_counterpart(self, call: _OperationCall, limit: float) -> tuple[_OperationCall | None, float]:
        """Return the other run's call of the same operation on the same inputs, and the distance between the outputs.

        Return None and infinity if there is no such call, or if the outputs are matched already.
        """
        own_figures, other_figures, candidates = self.trace.figures, self._other_trace.figures, []
        if self._gaps[call.outputs].max() <= min(limit, _LIMIT_IF_ARGUMENTS_DIFFER):
            return None, np.inf
        for other in self._by_operation.get((call.facts.operation, len(call.inputs)), ()):
            sizes = (
                side[[*side_call.inputs, *side_call.outputs], 0].tolist()
                for side, side_call in ((own_figures, call), (other_figures, other))
            )
            if next(sizes) == next(sizes) and other.phase == call.phase:
                input_gap = (
                    gaps_between(own_figures[call.inputs], other_figures[other.inputs]).diagonal().max(initial=0.0)
                )
                rows = slice(None if call.phase == BACKWARD else 1)
                output_gap = (
                    gaps_between(own_figures[call.outputs[rows]], other_figures[other.outputs[rows]]).diagonal().max()
                )
                candidates += [(other, float(output_gap))] * bool(input_gap <= self._limits.ordinary)
        return min(candidates, key=lambda pair: pair[1], default=(None, np.inf))

    def _unmatched_downstream(self, start: _OperationCall, limit: float) -> Iterator[_OperationCall]:
        """Yield the call, and the calls of its pass that depend on it, for as long as their results are unmatched."""
        waiting, seen = [start], {start}
        for call in waiting:
            yield call
            users = [user for user in dict.fromkeys(call.users) if user not in seen and user.phase == start.phase]
            seen.update(users)
            waiting += [
                user for user in users if self._unmatched_outputs(user, limit) or self.trace.is_masked[user.outputs[0]]
            ]

    def _is_lasting(self, region: list[_OperationCall], limit: float) -> bool:
        """Return whether the difference in these calls is real, and not just other intermediates.

        It is if several results are a little off from unmatched ones of the other run, or if it reaches the loss or a
        gradient.
        """
        rows = [row for call in region for row in self._unmatched_outputs(call, limit)]
        if sum(self._gaps_to_unmatched[row] < _NEAR and self.trace.figures[row, 0] > 1 for row in rows) > 2:
            return True
        if self._limits.gradients_agree:
            return False
        if region[0].phase != BACKWARD:
            return any(not self.trace.ends.isdisjoint([call, *call.users]) for call in region)
        gradients = [row for call in region if not call.users for row in self._unmatched_outputs(call, limit)]
        return bool(np.isfinite(self._gaps_to_unmatched[gradients]).any() or self.trace.figures[gradients, 1:3].any())


def first_operation(step: int, a: pd.DataFrame, b: pd.DataFrame, limits: Limits) -> OperationDifference | None:
    """Return the first operation that differs between two runs, from their rows of `ops` in a step, or None."""
    traces = _Trace(a), _Trace(b)
    in_a, in_b = (_Search(*order, limits).first() for order in (traces, traces[::-1]))
    if in_a is not None and in_b is not None and in_a[0].phase != in_b[0].phase:
        in_a, in_b = (None, in_b) if in_a[0].phase == BACKWARD else (in_a, None)
    calls: tuple[_OperationCall | None, _OperationCall | None] = (in_a and in_a[0], in_b and in_b[0])
    calls = in_a if in_a and in_b is None else in_b[::-1] if in_b and in_a is None else calls
    if (either := calls[0] or calls[1]) is None:
        return None
    return OperationDifference(step, either.phase, *(None if call is None else call.facts for call in calls))
