"""What the `router` and `slices` monitors show: experts and heads that take no part in the training."""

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

Key = tuple[int, str]  # a stage and a name
_LEAST_EXPECTED = 50  # uses that an expert would have had by chance


def _loads(step: StepView) -> dict[Key, tuple[int | None, Floats]]:
    """Each router's `top_k`, and the tokens that each of its experts got in this step."""
    found: dict[Key, tuple[int | None, Floats]] = {}
    for row in (row for row in step.batch.details.get("routers", ()) if row.load is not None):
        tokens = np.array(row.load) * row.tokens * (row.top_k or 1)
        if np.isfinite(tokens).all():
            found[row.vpp_stage, row.name] = row.top_k, tokens + found.get((row.vpp_stage, row.name), (0, 0))[1]
    return found


def _listed(unit: str, numbers: list[int]) -> str:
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
        for key, (top_k, tokens) in _loads(step).items():
            recent = self._recent.setdefault(key, deque(maxlen=self.steps))
            recent.append(tokens)
            total, few = np.sum(recent, 0), top_k or 1
            if len(recent) < self.steps or len(total) < 2 * few or total.sum() < _LEAST_EXPECTED * len(total):
                continue
            busiest = np.sort(np.argsort(-total, kind="stable")[:few])
            if (share := total[busiest].sum() / total.sum()) >= self.share:
                who = _listed(EXPERT, busiest.tolist())
                message = f"it has sent {share:.0%} of its load to {who} of {len(total)} for {step.steps(self.steps)}"
                found = self.finding(step, message, share=share, experts=len(total))
                return replace(found, vpp_stage=key[0], name=key[1])
        return None


@dataclass
class _Idleness:
    """Of the units of one router or tensor."""

    steps: Any  # since each was last used
    longest: Any  # of its earlier pauses
    expected: Any  # the uses that it would have had meanwhile, by chance

    def add(self, used: Flags, uses: float) -> None:
        self.longest = np.where(used, np.maximum(self.longest, self.steps), self.longest)
        self.steps = np.where(used, 0, self.steps + 1)
        self.expected = np.where(used, 0, self.expected + uses / len(used))


@dataclass
class _Dead(Rule):
    """A unit that is used only now and then is healthy, so its own earlier pauses count in its favour."""

    least_steps = 30
    provisional = True
    unit = ""

    steps: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self._idle: dict[Key, tuple[list[int], _Idleness]] = {}

    def uses(self, step: StepView) -> dict[Key, tuple[list[int], Floats, str]]:
        """For each tensor, the numbers of its units, how much each was used, and words for no use."""
        found: dict[Key, dict[int, float]] = {}
        for row in step.batch.details.get("slices", ()):
            if row.scope == schema.GRAD and row.unit == self.unit:
                found.setdefault((row.vpp_stage, row.name), {})[row.slice] = 2.0 * (row.zeros < row.numel)
        return {key: (list(one), np.array(list(one.values())), "a gradient of 0") for key, one in found.items()}

    def check(self, step: StepView) -> Finding | None:
        found = None
        for key, (numbers, uses, words) in self.uses(step).items():
            if not uses.any():  # the whole tensor is idle, which other rules judge
                continue
            if self._idle.get(key, ([],))[0] != numbers:
                self._idle[key] = numbers, _Idleness(*np.zeros((3, len(numbers))))
            (idle := self._idle[key][1]).add(uses > 0, uses.sum())
            dead = (idle.steps >= np.maximum(self.steps, 3 * idle.longest)) & (idle.expected >= self.steps)
            if dead.any() and found is None:
                which, steps = [numbers[i] for i in np.flatnonzero(dead)], int(idle.steps[dead].min())
                message = f"{_listed(self.unit, which)} {'has' if len(which) == 1 else 'have'} had {words}"
                found = self.finding(step, f"{message} for {step.steps(steps)}", slice=which[0], dead=len(which))
                found = replace(found, vpp_stage=key[0], name=key[1])
        return found

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        _, idle = self._idle[finding.vpp_stage or 0, finding.name or ""]
        return None if (idle.steps >= self.steps).any() else f"each {self.unit} has been used since"


@dataclass
class DeadExpert(_Dead):
    id = "dead_expert"
    order = 750
    advice = "Check the router's weights and bias for that expert, and that the load-balancing loss is in the loss."
    needs = ("experts",)
    explains = frozenset({"no_gradient", "not_updating"})
    unit = EXPERT

    def uses(self, step: StepView) -> dict[Key, tuple[list[int], Floats, str]]:
        estimated = any(row.estimated for row in step.batch.details.get("routers", ()))
        words = "no place among any token's best logits" if estimated else "no token"
        routed = {key: (list(range(len(n))), n, words) for key, (top_k, n) in _loads(step).items() if top_k}
        return routed | super().uses(step)


@dataclass
class DeadHead(_Dead):
    id = "dead_head"
    order = 760
    advice = "Look for a head mask, or for weights of that head that are 0 on both of its sides."
    needs = ("heads",)
    unit = HEAD
