"""What the activation and attention monitors show: units that never fire, and values that run away."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.passes.units import DEAD_AFTER
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.rule import SYMPTOMS, Rule
from trainprobe.rules.view import StepView

_EARLY_STEPS = 3

Key = tuple[Any, ...]


@dataclass
class _OfModules(Rule):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._early: dict[Key, list[float]] = {}
        self._lengths: dict[Key, int] = {}

    def early(self, key: Key, value: float) -> float:
        """The highest of the first values."""
        values = self._early.setdefault(key, [])
        if len(values) < _EARLY_STEPS:
            values.append(value)
        return max(values)

    def lasting(self, holding: list[Key], steps: int) -> list[Key]:
        self._lengths = {key: self._lengths.get(key, 0) + 1 for key in holding}
        return [key for key in holding if self._lengths[key] >= steps]

    def about(self, step: StepView, due: list[Key], message: str, scope: str | None, **figures: Any) -> Finding:
        more = len({key[:2] for key in due}) - 1
        found = self.finding(
            step, message + f" (and so for {more} more module{'s' * (more > 1)})" * (more > 0), None, scope, **figures
        )
        return replace(found, vpp_stage=due[0][0], name=due[0][1])


@dataclass
class DeadUnits(_OfModules):
    id = "dead_units"
    order = 870
    advice = "Lower the learning rate or warm up, check the biases before this layer, or use a leaky rectifier."
    needs = ("units",)
    least_steps = DEAD_AFTER + 4
    explains = frozenset({"no_gradient", "grad_vanishing", "grad_below_eps", "not_updating"})

    share: float = 0.75
    steps: int = 5

    def check(self, step: StepView) -> Finding | None:
        rows = {row[:5]: row for row in step.batch.details.get("units", ()) if row.dead >= self.share * row.units >= 3}
        if not (due := self.lasting(list(rows), self.steps)):
            return None
        row = rows[due[0]]
        message = (
            f"{row.dead:,} of the {row.units:,} units of its {row.scope} have not fired for {step.steps(DEAD_AFTER)}"
        )
        return self.about(step, due, message, row.scope, dead=row.dead, units=row.units)


@dataclass
class ActivationGrowth(_OfModules):
    id = "activation_growth"
    order = 860
    advice = "Normalise this module's input or output, add weight decay, or lower the learning rate."
    needs = ("activation",)
    least_steps = _EARLY_STEPS + 3
    explains = SYMPTOMS | {"attention_logit_growth", "dead_units"}

    factor: float = 100.0
    steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_loss: float | None = None

    def check(self, step: StepView) -> Finding | None:
        words, keys, stats = step.tensors.vocabulary, step.batch.pass_stats.keys, step.batch.pass_stats.stats
        rms = stats[schema.NORM].view(np.float64) / np.sqrt(stats[schema.NUMEL])
        # A mask may be as large as its type allows, and gets no gradient.
        places = keys[1].astype(np.int64) << 32 | keys[0].astype(np.int64) << 20 | keys[5] & 0xFFFFF
        learns = np.isin(places, places[keys[2] == words.scopes.code(schema.GRAD_OUTPUT)])
        rows = np.flatnonzero((keys[2] == words.scopes.code(schema.OUTPUT)) & learns & (rms < 1e30))
        sizes: dict[Key, float] = {}
        for stage, name, item, size in zip(*keys[[0, 1, 5]][:, rows].tolist(), rms[rows].tolist(), strict=True):
            key = stage, words.names.texts[name], item
            sizes[key] = max(size, sizes.get(key, 0.0))
        growth = {key: size / max(self.early(key, size), 1.0) for key, size in sizes.items()}
        loss = step.previous.row.loss if step.previous else None
        self._first_loss = self._first_loss or loss
        if growth and loss is not None and loss < (self._first_loss or 0) and next(reversed(growth.values())) > 10:
            growth = {}  # the model's own output grows and the loss falls: the targets are that large
        if not (due := self.lasting([key for key, times in growth.items() if times >= self.factor], self.steps)):
            return None
        size, early = sizes[due[0]], max(self._early[due[0]])
        message = f"the RMS of its output has grown from {early:.3g} to {size:.3g}"
        return self.about(step, due, message, schema.OUTPUT, rms=size, early_rms=early)


@dataclass
class AttentionLogitGrowth(_OfModules):
    id = "attention_logit_growth"
    order = 850
    advice = "Normalise queries and keys (QK layer norm), check the 1/sqrt(d) factor, or lower the learning rate."
    needs = ("attention",)
    least_steps = 3
    explains = SYMPTOMS | {"activation_growth"}

    limit: float = 1000.0
    factor: float = 4.0
    steps: int = 3

    def check(self, step: StepView) -> Finding | None:
        tops: dict[Key, Any] = {}
        for row in step.batch.details.get("attention", ()):
            top: Any = tops.get((row.vpp_stage, row.name), row)
            if row.max_logit is not None and row.max_logit >= top.max_logit:
                tops[row.vpp_stage, row.name] = row
        # Some pretrained models have large logits from the start, in an offset that the softmax cancels.
        holding = [
            key
            for key, row in tops.items()
            if row.max_logit > max(self.limit, self.factor * self.early(key, row.max_logit))
            or (row.max_logit > 10 * self.limit and row.entropy < 0.02 * math.log(row.keys))
        ]
        if not (due := self.lasting(holding, self.steps)):
            return None
        row, early = tops[due[0]], max(self._early[due[0]])
        message = f"its largest logit is {row.max_logit:.3g}, from {early:.3g}, and the entropy is {row.entropy:.2g}"
        return self.about(step, due, message, None, max_logit=row.max_logit, early_logit=early, entropy=row.entropy)
