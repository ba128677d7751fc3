"""What a rule is. The built-in ones and users' own have the same base."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from trainprobe.core.arrays import Flags, Floats, Int64s
from trainprobe.core.scalars import number_or_none
from trainprobe.core.schema.findings import Finding
from trainprobe.core.text import storable
from trainprobe.rules.block import StepBlock
from trainprobe.rules.view import RecordedStep, StepView

# What goes wrong once training has stopped making sensible updates, for whatever reason.
SYMPTOMS = frozenset(
    {"loss_spike", "grad_spike", "stale_second_moment", "grad_vanishing", "grad_below_eps", "update_too_large"}
    | {"update_lost_to_rounding", "no_gradient", "not_updating"}
    | {"tensor_spike", "target_scale", "summed_loss", "lr_too_high", "loss_at_chance", "negative_loss"}
)
SPIKES = frozenset({"loss_spike", "grad_spike", "stale_second_moment"})


RanksWithNan = Callable[[Finding], Collection[int]]  # those that had NaN of their own in a finding's step
Verdict = Finding | str | Mapping[str, Any] | bool | None  # a finding, its message, or its fields


class Rule:
    """Override `check` or `check_logged`. Each optimizer gets its own copy, which reports once unless it `repeats`.

    A built-in rule is a dataclass, whose fields are the thresholds that users may tune.
    """

    id: str = ""  # that of a user's rule is its key in the setting `rules`
    order: ClassVar[int] = 9999  # causes are asked before their effects, and else in the order in which things happen
    advice: ClassVar[str] = ""
    severity: ClassVar[str] = "warning"
    needs: ClassVar[tuple[str, ...]] = ()  # without which it is blind: keys of `evidence.EVIDENCE`, or monitors
    least_steps: ClassVar[int] = 1
    explains: ClassVar[frozenset[str]] = frozenset()  # rules whose later findings follow from this one's
    explains_for: ClassVar[float] = np.inf  # steps
    repeats: ClassVar[bool] = False
    of_process: ClassVar[bool] = False  # its cause is one for all optimizers
    sees_skipped: ClassVar[bool] = False
    sees_unfinished: ClassVar[bool] = False  # it is asked about passes that no step has followed yet
    provisional: ClassVar[bool] = False  # later steps may prove its finding wrong
    needs_whole: ClassVar[bool] = False  # a shard may be just the rows that are seldom used
    fatal: ClassVar[bool] = False  # all that follows comes from its finding; it also sees a step that never ended
    independent: bool = False  # it is heard even after a fatal finding
    accumulation_steps: int | None = None  # the setting
    is_done: bool = False  # it has nothing more to find, and is asked no more

    def __post_init__(self) -> None:
        """A dataclass makes its state here."""

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {}

    @cached_property
    def _runs(self) -> dict[str, int]:
        return {}

    def check(self, step: StepView) -> Verdict:
        """Asked as soon as the step has ended."""
        return None

    def check_logged(self, step: StepView) -> Verdict:
        """Asked once nothing more can be logged to the step: when the next has ended, or the run."""
        return None

    def at_end(self, step: StepView) -> Verdict:
        """Asked about the last step, once the run has ended."""
        return None

    def skim(self, block: StepBlock) -> bool:
        """Whether it has surely nothing to say about any of these steps. It is then asked only about the last.

        That one ends its streaks. What else it would remember of the steps before, it takes in here. This holds for
        `check`, or for `check_logged` if it has only that.
        """
        return False

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Asked of a `provisional` rule after each `check` while its finding stands: why that was wrong, if it was."""
        return None

    def suspect(self, finding: Finding) -> str | None:
        """The name near which escalation looks deeper, or None for the whole model."""
        return finding.name

    @classmethod
    def precedence(cls, finding: Finding) -> int:
        """Of several ranks' findings in one step, the one with the lowest is nearest the cause."""
        return 0

    @classmethod
    def where_it_began(cls, findings: list[Finding], ranks_with_nan: RanksWithNan) -> tuple[Finding, set[int]]:
        """From all ranks' findings of one cause, the one to show, and the ranks that had the cause first."""
        return findings[0], {finding.rank for finding in findings}

    def forget_tensors(self) -> None:
        """Other tensors are recorded from here on."""
        self._arrays.clear()

    def memory(self, step: StepView | StepBlock, key: str, first: Any) -> NDArray[Any]:
        """An array that lasts from step to step, with a place for each tensor."""
        known = self._arrays.get(key)
        if known is None or len(known) < len(step.tensors):
            self._arrays[key] = np.full(len(step.tensors), first)
            if known is not None:
                self._arrays[key][: len(known)] = known
        return self._arrays[key]

    def streaks(self, step: StepView, holds: Flags, key: str = "streaks") -> Int64s:
        """For how many recorded steps in a row `holds` has been true of each tensor."""
        streaks = self.memory(step, key, 0)
        streaks += 1
        streaks *= holds
        return streaks

    def skim_streaks(self, block: StepBlock, holds: Flags, key: str = "streaks") -> None:
        """`streaks`, for all steps but the last."""
        streaks, backwards = self.memory(block, key, 0), holds[-2::-1]
        streaks[:] = np.where(backwards.all(axis=0), streaks + len(backwards), backwards.argmin(axis=0))

    def streak(self, holds: bool, key: str = "streak") -> int:
        self._runs[key] = self._runs.get(key, 0) + 1 if holds else 0
        return self._runs[key]

    def finding(
        self,
        step: StepView,
        message: str,
        place: int | None = None,
        scope: str | None = None,
        severity: str | None = None,
        **figures: Any,
    ) -> Finding:
        tensor = None if place is None else step.tensors.rows[place]
        return Finding(
            optimizer=step.row.optimizer,
            step=step.row.step,
            vpp_stage=None if tensor is None else tensor.vpp_stage,
            name=None if tensor is None else tensor.name,
            scope=scope,
            rule=self.id,
            severity=severity or self.severity,
            message=message,
            advice=self.advice,
            figures={key: float(value) for key, value in figures.items() if value is not None},
        )

    def finding_of(self, step: StepView, said: Verdict) -> Finding | None:
        """In a dict, the keys that are no field of a finding are its figures, or go into the message if no numbers."""
        if said is None or said is False or isinstance(said, Finding):
            return said or None
        given = dict(said) if isinstance(said, Mapping) else {"message": self.id if said is True else said}
        severity = given.pop("severity", self.severity)
        if severity not in ("error", "warning", "info") or not isinstance(given.get("message"), str):
            raise TypeError(
                f"a rule returns None, a message, or a dict with a message and a valid severity, not {said!r}"
            )
        texts: Any = {key: storable(given.pop(key)) for key in ("message", "advice", "name", "scope") if key in given}
        figures = {
            storable(key): number for key, value in given.items() if (number := number_or_none(value)) is not None
        }
        for key in (key for key, value in given.items() if value is not None and storable(key) not in figures):
            texts["message"] += f"; {storable(key)}: {storable(reprlib.repr(given[key]))}"
        stage = next((row.vpp_stage for row in step.tensors.rows if row.name == texts.get("name")), None)
        return replace(Rule.finding(self, step, "", severity=severity), vpp_stage=stage, figures=figures, **texts)


class FunctionRule(Rule):
    """A user's function as a rule."""

    sees_skipped = True

    def __init__(self, function: Callable[[RecordedStep], Any]) -> None:
        # In a closure, so that a copy of the rule shares the user's object.
        self._ask: Callable[[StepView], Any] = lambda step: function(RecordedStep(step))
        self._has_reported = False

    def check_logged(self, step: StepView) -> Verdict:
        said: Verdict = None if self._has_reported else self._ask(step)
        self._has_reported |= said not in (None, False)
        return said if said not in (None, False) else None


def first(among: Flags) -> int:
    return int(among.argmax())


def highest(values: Floats | Int64s, among: Flags) -> int:
    return int(np.where(among & ~np.isnan(values), values, -np.inf).argmax())


def others(among: Flags) -> str:
    """The end of a sentence about one tensor, which counts the rest."""
    count = int(among.sum()) - 1
    return f" (and so for {count} more tensor{'s' * (count > 1)})" if count > 0 else ""


def has_restarted_adapters(step: StepView, last: StepView) -> bool:
    """Return whether a trained LoRA factor has gone back to zero since the last step, as in ReLoRA."""
    zeroed = step.tensors.matrix & step.pre.present & ~step.pre.nonzero & last.post.nonzero
    return any(
        re.search(r"(?i)lora|adapter|(^|[._])(b|up)(\.weight)?$", step.names[place]) for place in np.flatnonzero(zeroed)
    )
