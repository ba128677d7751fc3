"""The base class of all rules, built in or custom, and helpers for writing findings."""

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

# The rules that tend to fire once training has stopped making sensible updates, whatever the cause.
SYMPTOMS = frozenset(
    {"loss_spike", "grad_spike", "stale_second_moment", "grad_vanishing", "grad_below_eps", "update_too_large"}
    | {"update_lost_to_rounding", "no_gradient", "not_updating"}
    | {"tensor_spike", "target_scale", "summed_loss", "lr_too_high", "loss_at_chance", "negative_loss"}
)
SPIKES = frozenset({"loss_spike", "grad_spike", "stale_second_moment"})


RanksWithNan = Callable[[Finding], Collection[int]]  # returns the ranks that made NaN themselves in a finding's step
Verdict = Finding | str | Mapping[str, Any] | bool | None  # a finding, its message, or its fields


class Rule:
    """A check that runs on each recorded step. Override `check` or `check_logged`.

    Each optimizer gets its own copy, which reports once unless it `repeats`. A built-in rule is a dataclass, whose
    fields are the thresholds that users may tune.
    """

    id: str = ""  # for a custom rule, its key in the setting `rules`
    order: ClassVar[int] = 9999  # lower runs first: causes before effects, and otherwise in the order of events
    advice: ClassVar[str] = ""
    severity: ClassVar[str] = "warning"
    # the data that it cannot fire without: keys of `evidence.EVIDENCE`, or monitors
    needs: ClassVar[tuple[str, ...]] = ()
    least_steps: ClassVar[int] = 1
    explains: ClassVar[frozenset[str]] = frozenset()  # rules whose later findings follow from this one's
    explains_for: ClassVar[float] = np.inf  # for how many steps the rules in `explains` stay silent
    repeats: ClassVar[bool] = False
    of_process: ClassVar[bool] = False  # its cause is shared by all optimizers, so it reports once per process
    sees_skipped: ClassVar[bool] = False
    sees_unfinished: ClassVar[bool] = False  # it also checks passes that no optimizer step has followed yet
    provisional: ClassVar[bool] = False  # later steps may prove its finding wrong
    needs_whole: ClassVar[bool] = False  # it needs whole tensors, since a shard may hold only rarely used rows
    fatal: ClassVar[bool] = False  # its finding explains all later ones; it also checks a step that never ended
    independent: bool = False  # it still reports after a fatal finding
    accumulation_steps: int | None = None  # the setting of that name
    is_done: bool = False  # it has nothing more to find, and is not run again

    def __post_init__(self) -> None:
        """Initialise the rule's state. Rules that are dataclasses override this in place of `__init__`."""

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Return the per-tensor arrays that `memory` keeps, by key."""
        return {}

    @cached_property
    def _streak_counts(self) -> dict[str, int]:
        """Return the counts that `streak` keeps, by key."""
        return {}

    def check(self, step: StepView) -> Verdict:
        """Check a step as soon as it has ended, and return a finding, a message or None."""
        return None

    def check_logged(self, step: StepView) -> Verdict:
        """Check a step once nothing more can be logged to it: when the next step or the run has ended."""
        return None

    def at_end(self, step: StepView) -> Verdict:
        """Make a final check once the run has ended, given its last step."""
        return None

    def skim(self, block: StepBlock) -> bool:
        """Return True if the rule surely finds nothing in these steps. It is then run only on the block's last step.

        That last step resets its streaks. Any other state that the earlier steps would change must be updated here.
        Skimming replaces `check`, or `check_logged` if the rule has only that.
        """
        return False

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return why a `provisional` rule's finding has proved wrong, or None. This is called after each `check`."""
        return None

    def suspect(self, finding: Finding) -> str | None:
        """Return the tensor or module that escalation should examine for a finding, or None for the whole model."""
        return finding.name

    @classmethod
    def precedence(cls, finding: Finding) -> int:
        """Return a sort key for several ranks' findings in one step. The lowest is nearest the cause."""
        return 0

    @classmethod
    def where_it_began(cls, findings: list[Finding], ranks_with_nan: RanksWithNan) -> tuple[Finding, set[int]]:
        """Return which of all ranks' findings of one cause to show, and the ranks that had the cause first."""
        return findings[0], {finding.rank for finding in findings}

    def forget_tensors(self) -> None:
        """Discard the per-tensor state, because a different set of tensors is recorded from this step on."""
        self._arrays.clear()

    def memory(self, step: StepView | StepBlock, key: str, first: Any) -> NDArray[Any]:
        """Return the per-tensor array stored under `key`, which persists across steps. New entries start as `first`."""
        stored = self._arrays.get(key)
        if stored is None or len(stored) < len(step.tensors):
            self._arrays[key] = np.full(len(step.tensors), first)
            if stored is not None:
                self._arrays[key][: len(stored)] = stored
        return self._arrays[key]

    def streaks(self, step: StepView, holds: Flags, key: str = "streaks") -> Int64s:
        """Update and return, for each tensor, the number of consecutive recorded steps in which `holds` was true."""
        streaks = self.memory(step, key, 0)
        streaks += 1
        streaks *= holds
        return streaks

    def skim_streaks(self, block: StepBlock, holds: Flags, key: str = "streaks") -> None:
        """Update the per-tensor counts of `streaks` for all steps of a block but the last."""
        streaks, backwards = self.memory(block, key, 0), holds[-2::-1]
        streaks[:] = np.where(backwards.all(axis=0), streaks + len(backwards), backwards.argmin(axis=0))

    def streak(self, holds: bool, key: str = "streak") -> int:
        """Update and return the number of consecutive calls with this `key` in which `holds` was true."""
        self._streak_counts[key] = self._streak_counts.get(key, 0) + 1 if holds else 0
        return self._streak_counts[key]

    def finding(
        self,
        step: StepView,
        message: str,
        place: int | None = None,
        scope: str | None = None,
        severity: str | None = None,
        **figures: Any,
    ) -> Finding:
        """Build a finding of this rule for the step. `place` is the index of the tensor that it is about, if any."""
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

    def finding_of(self, step: StepView, verdict: Verdict) -> Finding | None:
        """Convert what a check returned (a finding, message, dict, bool or None) into a `Finding` or None.

        In a dict, keys that are not fields of a finding become its figures, or join the message if they are not
        numbers.
        """
        verdict = bool(verdict) if isinstance(verdict, np.bool_) else verdict
        if verdict is None or verdict is False or isinstance(verdict, Finding):
            return verdict or None
        entries = (
            dict(verdict) if isinstance(verdict, Mapping) else {"message": self.id if verdict is True else verdict}
        )
        severity = entries.pop("severity", self.severity)
        if severity not in ("error", "warning", "info") or not isinstance(entries.get("message"), str):
            raise TypeError(
                f"a rule returns None, a message, or a dict with a message and a valid severity, not {verdict!r}"
            )
        texts: Any = {
            key: storable(entries.pop(key)) for key in ("message", "advice", "name", "scope") if key in entries
        }
        figures = {
            storable(key): number for key, value in entries.items() if (number := number_or_none(value)) is not None
        }
        for key in (key for key, value in entries.items() if value is not None and storable(key) not in figures):
            texts["message"] += f"; {storable(key)}: {storable(reprlib.repr(entries[key]))}"
        stage = next((row.vpp_stage for row in step.tensors.rows if row.name == texts.get("name")), None)
        return replace(Rule.finding(self, step, "", severity=severity), vpp_stage=stage, figures=figures, **texts)


class FunctionRule(Rule):
    """Wraps a user's function as a rule."""

    sees_skipped = True

    def __init__(self, function: Callable[[RecordedStep], Any]) -> None:
        # In a closure, so that a copy of the rule shares the user's object.
        self._call_function: Callable[[StepView], Any] = lambda step: function(RecordedStep(step))
        self._has_reported = False

    def check_logged(self, step: StepView) -> Verdict:
        """Call the user's function on the step and return its verdict, until it has reported once."""
        verdict: Verdict = None if self._has_reported else self._call_function(step)
        self._has_reported |= verdict not in (None, False)
        return verdict if verdict not in (None, False) else None


def first(among: Flags) -> int:
    """Return the index of the first true flag."""
    return int(among.argmax())


def highest(values: Floats | Int64s, among: Flags) -> int:
    """Return the index of the highest value among the flagged ones, ignoring NaN."""
    return int(np.where(among & ~np.isnan(values), values, -np.inf).argmax())


def and_others(among: Flags) -> str:
    """Return a suffix such as " (and so for 2 more tensors)" for a message about one of the flagged tensors."""
    count = int(among.sum()) - 1
    return f" (and so for {count} more tensor{'s' * (count > 1)})" if count > 0 else ""


def has_restarted_adapters(step: StepView, last: StepView) -> bool:
    """Return whether a trained LoRA factor has gone back to zero since the last step, as in ReLoRA."""
    zeroed = step.tensors.matrix & step.pre.present & ~step.pre.nonzero & last.post.nonzero
    return any(
        re.search(r"(?i)lora|adapter|(^|[._])(b|up)(\.weight)?$", step.names[place]) for place in np.flatnonzero(zeroed)
    )
