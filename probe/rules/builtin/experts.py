"""Rules on the `router` and `slices` monitors' rows: experts and attention heads that take no part in training."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.architecture import EXPERT, HEAD
from trainprobe.core.arrays import Flags, Floats
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView

Key = tuple[int, str]  # a pipeline stage and a name
_LEAST_EXPECTED = 50  # the fewest tokens per expert, on average, for a router's load to be judged


def _router_loads(step: StepView) -> dict[Key, tuple[int | None, Floats]]:
    """Return each router's `top_k`, and the number of tokens that each of its experts got in this step."""
    loads: dict[Key, tuple[int | None, Floats]] = {}
    for row in (row for row in step.batch.details.get("routers", ()) if row.load is not None):
        tokens = np.array(row.load) * row.tokens * (row.top_k or 1)
        if np.isfinite(tokens).all():
            loads[row.vpp_stage, row.name] = row.top_k, tokens + loads.get((row.vpp_stage, row.name), (0, 0))[1]
    return loads


def _format_units(unit: str, numbers: list[int]) -> str:
    """Format numbered units for a message, such as "experts 1, 4", showing at most twelve."""
    return f"{unit}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:12]))}{', ...' * (len(numbers) > 12)}"


@dataclass
class RouterCollapse(Rule):
    id = "router_collapse"
    order = 740
    advice = "Add the load-balancing loss to the loss, or raise its weight. Check the router's bias and learning rate."
    needs = ("routers",)
    least_steps = 20
    explains = frozenset({"dead_expert", "no_gradient", "not_updating"})

    share: float = 0.95
    steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._recent: dict[Key, deque[Floats]] = {}

    def check(self, step: StepView) -> Finding | None:
        """Report a router that has sent nearly all its tokens to the same `top_k` experts for `steps` steps."""
        for key, (top_k, tokens) in _router_loads(step).items():
            recent = self._recent.setdefault(key, deque(maxlen=self.steps))
            recent.append(tokens)
            total, chosen_count = np.sum(recent, 0), top_k or 1
            if len(recent) < self.steps or len(total) < 2 * chosen_count or total.sum() < _LEAST_EXPECTED * len(total):
                continue
            busiest = np.sort(np.argsort(-total, kind="stable")[:chosen_count])
            if (share := total[busiest].sum() / total.sum()) >= self.share:
                experts_text = _format_units(EXPERT, busiest.tolist())
                message = (
                    f"it has sent {share:.0%} of its load to {experts_text} of {len(total)} "
                    f"for {step.steps(self.steps)}"
                )
                finding = self.finding(step, message, share=share, experts=len(total))
                return replace(finding, vpp_stage=key[0], name=key[1])
        return None


@dataclass
class _Idleness:
    """How long each expert or head of one router or tensor has gone unused."""

    steps: Any  # since each unit was last used
    longest: Any  # each unit's longest earlier pause
    expected: Any  # the uses that each unit would have had by chance since its last use

    def add(self, used: Flags, uses: float) -> None:
        """Record one step: reset the counts of the `used` units, and extend the others'. `uses` is the step's total."""
        self.longest = np.where(used, np.maximum(self.longest, self.steps), self.longest)
        self.steps = np.where(used, 0, self.steps + 1)
        self.expected = np.where(used, 0, self.expected + uses / len(used))


@dataclass
class _DeadUnitRule(Rule):
    """A base for rules on unused experts or heads. Occasional use is healthy, so earlier pauses raise the limit."""

    least_steps = 30
    provisional = True
    unit = ""

    steps: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self._idle: dict[Key, tuple[list[int], _Idleness]] = {}

    def uses(self, step: StepView) -> dict[Key, tuple[list[int], Floats, str]]:
        """Return, for each tensor, its units' numbers, how much each was used, and a phrase that describes no use."""
        uses_by_tensor: dict[Key, dict[int, float]] = {}
        for row in step.batch.details.get("slices", ()):
            if row.scope == schema.GRAD and row.unit == self.unit:
                uses_by_tensor.setdefault((row.vpp_stage, row.name), {})[row.slice] = 2.0 * (row.zeros < row.numel)
        return {
            key: (list(unit_uses), np.array(list(unit_uses.values())), "a gradient of 0")
            for key, unit_uses in uses_by_tensor.items()
        }

    def check(self, step: StepView) -> Finding | None:
        """Report experts or heads that have long gone unused, while others of the same tensor or router are used."""
        finding = None
        for key, (numbers, uses, no_use_phrase) in self.uses(step).items():
            if not uses.any():  # the whole tensor is idle, which other rules judge
                continue
            if self._idle.get(key, ([],))[0] != numbers:
                self._idle[key] = numbers, _Idleness(*np.zeros((3, len(numbers))))
            (idle := self._idle[key][1]).add(uses > 0, uses.sum())
            dead = (idle.steps >= np.maximum(self.steps, 3 * idle.longest)) & (idle.expected >= self.steps)
            if dead.any() and finding is None:
                dead_numbers, steps = [numbers[i] for i in np.flatnonzero(dead)], int(idle.steps[dead].min())
                message = (
                    f"{_format_units(self.unit, dead_numbers)} "
                    f"{'has' if len(dead_numbers) == 1 else 'have'} had {no_use_phrase}"
                )
                finding = self.finding(
                    step, f"{message} for {step.steps(steps)}", slice=dead_numbers[0], dead=len(dead_numbers)
                )
                finding = replace(finding, vpp_stage=key[0], name=key[1])
        return finding

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once no unit of its tensor or router has been idle for long."""
        _, idle = self._idle[finding.vpp_stage or 0, finding.name or ""]
        return None if (idle.steps >= self.steps).any() else f"each {self.unit} has been used since"


@dataclass
class DeadExpert(_DeadUnitRule):
    id = "dead_expert"
    order = 750
    advice = "Check the router's weights and bias for that expert, and that the load-balancing loss is in the loss."
    needs = ("experts",)
    explains = frozenset({"no_gradient", "not_updating"})
    unit = EXPERT

    def uses(self, step: StepView) -> dict[Key, tuple[list[int], Floats, str]]:
        """Return how much each expert was used, from the routers' token counts and from the gradients' slices."""
        estimated = any(row.estimated for row in step.batch.details.get("routers", ()))
        no_use_phrase = "no place among any token's best logits" if estimated else "no token"
        routed = {
            key: (list(range(len(tokens))), tokens, no_use_phrase)
            for key, (top_k, tokens) in _router_loads(step).items()
            if top_k
        }
        return routed | super().uses(step)


@dataclass
class DeadHead(_DeadUnitRule):
    id = "dead_head"
    order = 760
    advice = "Look for a head mask, or for weights of that head that are 0 on both of its sides."
    needs = ("heads",)
    unit = HEAD
