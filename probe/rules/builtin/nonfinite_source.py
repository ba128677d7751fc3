"""Finds the module call in a step's forward or backward pass where NaN or Inf first appeared."""

from dataclasses import dataclass

import numpy as np

from trainprobe.core import schema
from trainprobe.rules.view import StepView

_FORWARD_SCOPES = (schema.INPUT, schema.OUTPUT)
_TRACE_HINT = "trainprobe.trace_nonfinite() finds the operation."
_FORWARD_ADVICE = f"Look in this module for log(0), 0/0, a fully masked row or an overflow. {_TRACE_HINT}"
_BACKWARD_ADVICE = f"Look in this module for sqrt, norm or pow at 0, or a where() that hides NaN. {_TRACE_HINT}"

ModuleCallKey = tuple[int, str, int, int]  # vpp_stage, name, micro_step, call


@dataclass(frozen=True)
class NonfiniteSource:
    """The module where NaN or Inf began, with the text and figures for a finding."""

    vpp_stage: int
    name: str
    scope: str
    message: str
    advice: str
    figures: dict[str, int]


class _PassRows:
    """A step's per-call statistics with their names decoded, which is done only once something has gone wrong."""

    def __init__(self, step: StepView) -> None:
        vocabulary, (self.keys, self.stats) = (
            step.tensors.vocabulary,
            (step.batch.pass_stats.keys, step.batch.pass_stats.stats),
        )
        rows = self.keys.T.tolist()
        self.calls: list[ModuleCallKey] = [
            (stage, vocabulary.names.texts[name], micro, call) for stage, name, _, micro, call, _ in rows
        ]
        self.scopes: list[str] = [vocabulary.scopes.texts[row[2]] for row in rows]
        self.items: list[str] = [vocabulary.items.texts[row[5]] if row[5] >= 0 else "" for row in rows]
        self.nans, self.infs = self.stats[schema.NANS], self.stats[schema.INFS]
        self.bad = self.nans + self.infs > 0
        self.spans: dict[ModuleCallKey, tuple[int, int]] = {}  # the first and last row of each call's forward pass
        for row, call in enumerate(self.calls):
            if self.scopes[row] in _FORWARD_SCOPES:
                self.spans[call] = self.spans.get(call, (row,))[0], row

    def enclosing_calls(self, call: ModuleCallKey) -> list[ModuleCallKey]:
        """Return the module calls that `call` ran inside, innermost first."""
        first, last = self.spans.get(call, (-1, -1))
        return [other for other, (start, end) in reversed(self.spans.items()) if start < first and last < end]

    def rows_of(self, call: ModuleCallKey, scope: str) -> list[int]:
        """Return the indices of a module call's rows in one scope, such as its outputs."""
        return [row for row, other in enumerate(self.calls) if other == call and self.scopes[row] == scope]


class NonfiniteTracker:
    """Locates the origin of NaN or Inf, ignoring places where a healthy step also had them.

    Inf may be a mask, and NaN a missing label.
    """

    def __init__(self) -> None:
        self._harmless: set[tuple[int, ...]] = set()

    def note_healthy_step(self, step: StepView) -> None:
        """Remember where a healthy step had NaN or Inf in its passes, so that those places are not blamed later."""
        if len(step.batch.pass_stats) and len(self._harmless) < 100_000:
            stats = step.batch.pass_stats.stats
            self._harmless.update(
                self._location_key(step, row)
                for row in np.flatnonzero(stats[schema.NANS] + stats[schema.INFS]).tolist()
            )

    def _location_key(self, step: StepView, row: int) -> tuple[int, ...]:
        """Return a row's key, stable across steps: its stage, module, scope and item, and whether it has NaN."""
        pass_stats = step.batch.pass_stats
        return (*pass_stats.keys[[0, 1, 2, 5], row].tolist(), bool(pass_stats.stats[schema.NANS, row]))

    def shows_harm(self, step: StepView) -> bool:
        """Return whether the passes have harmful NaN or Inf that the parameters' gradients cannot show.

        That is so if the step has no parameter gradients, or if the program ran no backward pass for the spoilt output.
        """
        stats = step.batch.pass_stats.stats
        if not len(step.batch.pass_stats) or not (stats[schema.NANS].any() or stats[schema.INFS, -1]):
            return False
        rows = _PassRows(step)
        backward = [row for row, scope in enumerate(rows.scopes) if scope not in _FORWARD_SCOPES]
        if backward and not step.grad.present.any():
            local = [row for row in backward if rows.scopes[row] == schema.LOCAL_GRAD]
            if rows.bad[local or backward[-1:]].any():
                return True
        reached = {rows.calls[row] for row in backward}
        return any(
            rows.scopes[row] == schema.OUTPUT
            and (rows.nans[row] or (step.batch.unfinished and row == len(rows.calls) - 1))
            and rows.calls[row] not in reached
            and self._location_key(step, row) not in self._harmless
            and not rows.enclosing_calls(rows.calls[row])
            for row in np.flatnonzero(rows.bad).tolist()
        )

    def origin(self, step: StepView, forward_only: bool = False) -> NonfiniteSource | None:
        """Return the module where NaN or Inf first appeared in the step, ignoring masks and harmless places."""
        if not len(step.batch.pass_stats):
            return None
        rows = _PassRows(step)
        suspects = (r for r in np.flatnonzero(rows.bad).tolist() if self._location_key(step, r) not in self._harmless)
        row = next((row for row in suspects if not _is_mask(rows, row)), None)
        if row is None or (forward_only and rows.scopes[row] not in _FORWARD_SCOPES):
            return None
        call, scope = rows.calls[row], rows.scopes[row]
        nans, infs, numel = (int(rows.stats[key, row]) for key in (schema.NANS, schema.INFS, schema.NUMEL))
        item = "" if rows.items[row] in ("", "0") else f" {rows.items[row]!r}"
        counts = f"{nans:,} NaN and {infs:,} Inf among {numel:,} elements"
        counts += f", in micro-step {call[2]}" * (call[2] > 0) + f", in call {call[3]}" * (call[3] > 0)
        blamed, blamed_scope, message, advice = _blame(rows, row, f"{scope}{item}", counts)
        figures = {"nans": nans, "infs": infs, "numel": numel, "micro_step": call[2], "call": blamed[3]}
        return NonfiniteSource(blamed[0], blamed[1], blamed_scope, message, advice, figures)


def _is_mask(rows: _PassRows, row: int) -> bool:
    """Return whether a forward row's Inf looks like a mask: it has no NaN, and gets no gradient or does not spread."""
    if rows.nans[row] or rows.scopes[row] not in _FORWARD_SCOPES:
        return False
    gradients = rows.rows_of(
        rows.calls[row], schema.GRAD_INPUT if rows.scopes[row] == schema.INPUT else schema.GRAD_OUTPUT
    )
    if all(rows.items[other] != rows.items[row] for other in gradients):
        zeros = rows.stats[schema.ZEROS, row]
        beside_data = rows.scopes[row] == schema.INPUT and rows.items[row] != "0" and bool(gradients)
        if beside_data or (zeros and zeros + rows.infs[row] == rows.stats[schema.NUMEL, row]):
            return True
    is_input = rows.scopes[row] == schema.INPUT
    for later in range(row if is_input else row + 1, len(rows.calls)):
        same = rows.stats[schema.CHECKSUM, later] == rows.stats[schema.CHECKSUM, row]
        if same and rows.scopes[later] == schema.INPUT:
            outputs = rows.rows_of(rows.calls[later], schema.OUTPUT)
            if (outputs and not rows.bad[outputs].any()) or "mask" in rows.items[later].lower():
                return True
    return False


def _blame(rows: _PassRows, row: int, tensor_label: str, counts: str) -> tuple[ModuleCallKey, str, str, str]:
    """Return the call to blame for the first non-finite row, with the scope, message and advice for the finding.

    All earlier rows are sound, so a bad result is its module's fault, and a bad argument is its caller's.
    """
    call, scope = rows.calls[row], rows.scopes[row]
    if scope == schema.OUTPUT:
        return call, scope, f"its inputs were finite, and its {tensor_label} has {counts}", _FORWARD_ADVICE
    if scope == schema.GRAD_INPUT:
        return call, scope, f"its grad_output was finite, and its {tensor_label} has {counts}", _BACKWARD_ADVICE
    if scope == schema.LOCAL_GRAD:
        return (
            call,
            scope,
            f"{tensor_label} has {counts}",
            f"Check this micro-batch, and the module's backward pass. {_TRACE_HINT}",
        )
    for outer in rows.enclosing_calls(call):
        if scope == schema.INPUT:
            return (
                outer,
                schema.OUTPUT,
                f"its inputs were finite, and its own code gave {call[1]} an {tensor_label} with {counts}",
                _FORWARD_ADVICE,
            )
        if (
            (grad_outputs := rows.rows_of(outer, schema.GRAD_OUTPUT))
            and grad_outputs[0] < row
            and not rows.bad[[r for r in grad_outputs if r < row]].any()
        ):
            return (
                outer,
                schema.GRAD_INPUT,
                f"its grad_output was finite, and its own code gave {call[1]} a {tensor_label} with {counts}",
                _BACKWARD_ADVICE,
            )
    if scope == schema.INPUT:
        return (
            call,
            scope,
            f"its {tensor_label} came with {counts}",
            f"Check this batch, and the code before this module. {_TRACE_HINT}",
        )
    return (
        call,
        scope,
        f"its output was finite, and its {tensor_label} came with {counts}",
        f"Check the loss and its targets. {_TRACE_HINT}",
    )
