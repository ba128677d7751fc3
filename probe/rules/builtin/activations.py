"""Rules on the activation and attention monitors' rows: dead units, and activations or logits that keep growing."""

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
class _ModuleRule(Rule):
    """A base for rules that follow modules over time, by keys that start with the pipeline stage and module name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._early_values: dict[Key, list[float]] = {}
        self._streak_lengths: dict[Key, int] = {}

    def early_peak(self, key: Key, value: float) -> float:
        """Record the value if it is among the first few for `key`, and return the highest of those first values."""
        values = self._early_values.setdefault(key, [])
        if len(values) < _EARLY_STEPS:
            values.append(value)
        return max(values)

    def update_streaks(self, keys: list[Key], steps: int) -> list[Key]:
        """Extend the given keys' streaks, reset all others, and return the keys whose streak has reached `steps`."""
        self._streak_lengths = {key: self._streak_lengths.get(key, 0) + 1 for key in keys}
        return [key for key in keys if self._streak_lengths[key] >= steps]

    def module_finding(
        self, step: StepView, flagged: list[Key], message: str, scope: str | None, **figures: Any
    ) -> Finding:
        """Build a finding that names the first flagged module, and counts the others in its message."""
        other_count = len({key[:2] for key in flagged}) - 1
        finding = self.finding(
            step,
            message + f" (and so for {other_count} more module{'s' * (other_count > 1)})" * (other_count > 0),
            None,
            scope,
            **figures,
        )
        return replace(finding, vpp_stage=flagged[0][0], name=flagged[0][1])


@dataclass
class DeadUnits(_ModuleRule):
    id = "dead_units"
    order = 870
    advice = "Lower the learning rate or warm up, check the biases before this layer, or use a leaky rectifier."
    needs = ("units",)
    least_steps = DEAD_AFTER + 4
    explains = frozenset({"no_gradient", "grad_vanishing", "grad_below_eps", "not_updating"})

    share: float = 0.75
    steps: int = 5

    def check(self, step: StepView) -> Finding | None:
        """Report a module in which most units have not fired for many steps."""
        rows = {row[:5]: row for row in step.batch.details.get("units", ()) if row.dead >= self.share * row.units >= 3}
        if not (flagged := self.update_streaks(list(rows), self.steps)):
            return None
        row = rows[flagged[0]]
        message = (
            f"{row.dead:,} of the {row.units:,} units of its {row.scope} have not fired for {step.steps(DEAD_AFTER)}"
        )
        return self.module_finding(step, flagged, message, row.scope, dead=row.dead, units=row.units)


@dataclass
class ActivationGrowth(_ModuleRule):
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
        """Report a module whose output RMS has stayed `factor` times above its early size."""
        vocabulary, keys, stats = step.tensors.vocabulary, step.batch.pass_stats.keys, step.batch.pass_stats.stats
        rms = stats[schema.NORM].view(np.float64) / np.sqrt(stats[schema.NUMEL])
        # A mask may be as large as its type allows, and gets no gradient.
        output_ids = keys[1].astype(np.int64) << 32 | keys[0].astype(np.int64) << 20 | keys[5] & 0xFFFFF
        has_gradient = np.isin(output_ids, output_ids[keys[2] == vocabulary.scopes.code(schema.GRAD_OUTPUT)])
        rows = np.flatnonzero((keys[2] == vocabulary.scopes.code(schema.OUTPUT)) & has_gradient & (rms < 1e30))
        sizes: dict[Key, float] = {}
        for stage, name, item, size in zip(*keys[[0, 1, 5]][:, rows].tolist(), rms[rows].tolist(), strict=True):
            key = stage, vocabulary.names.texts[name], item
            sizes[key] = max(size, sizes.get(key, 0.0))
        growth = {key: size / max(self.early_peak(key, size), 1.0) for key, size in sizes.items()}
        loss = step.previous.row.loss if step.previous else None
        self._first_loss = self._first_loss or loss
        if growth and loss is not None and loss < (self._first_loss or 0) and next(reversed(growth.values())) > 10:
            growth = {}  # the model's own output grows and the loss falls: the targets are that large
        if not (
            flagged := self.update_streaks([key for key, ratio in growth.items() if ratio >= self.factor], self.steps)
        ):
            return None
        size, early = sizes[flagged[0]], max(self._early_values[flagged[0]])
        message = f"the RMS of its output has grown from {early:.3g} to {size:.3g}"
        return self.module_finding(step, flagged, message, schema.OUTPUT, rms=size, early_rms=early)


@dataclass
class AttentionLogitGrowth(_ModuleRule):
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
        """Report an attention module whose largest logit stays huge, and has grown or saturated the softmax."""
        top_rows: dict[Key, Any] = {}
        for row in step.batch.details.get("attention", ()):
            top: Any = top_rows.get((row.vpp_stage, row.name), row)
            if row.max_logit is not None and row.max_logit >= top.max_logit:
                top_rows[row.vpp_stage, row.name] = row
        # Some pretrained models have large logits from the start, in an offset that the softmax cancels.
        too_large = [
            key
            for key, row in top_rows.items()
            if row.max_logit > max(self.limit, self.factor * self.early_peak(key, row.max_logit))
            or (row.max_logit > 10 * self.limit and row.entropy < 0.02 * math.log(row.keys))
        ]
        if not (flagged := self.update_streaks(too_large, self.steps)):
            return None
        row, early = top_rows[flagged[0]], max(self._early_values[flagged[0]])
        message = f"its largest logit is {row.max_logit:.3g}, from {early:.3g}, and the entropy is {row.entropy:.2g}"
        return self.module_finding(
            step, flagged, message, None, max_logit=row.max_logit, early_logit=early, entropy=row.entropy
        )
