"""Rules on preference and reinforcement learning, which read the metrics that TRL, verl and hand-written loops log."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainprobe.core.schema.data import GENERATION, REFERENCE
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.logged import MEANINGS, known_metrics
from trainprobe.rules.rule import SYMPTOMS, Rule
from trainprobe.rules.view import StepView

_SCORING_METRICS = "ratio", "drift", "clipped", "kl", "sequence_kl"
_WINDOW = 5  # how many logged values a median is taken over


class _MetricHistory:
    """The first and the latest few values of one logged metric, and its running mean."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.latest = deque[float](maxlen=_WINDOW)
        self.count, self.total = 0, 0.0

    def add(self, value: float) -> None:
        self.first += [value] * (self.count < _WINDOW)
        self.latest.append(value)
        self.count, self.total = self.count + 1, self.total + value

    @property
    def start(self) -> float:
        """Return the median of the first few values."""
        return statistics.median(self.first)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def now(self) -> float:
        """Return the median of the latest few values."""
        return statistics.median(self.latest)

    @property
    def has_two_windows(self) -> bool:
        """Return whether there are enough values that the first few and the latest few do not overlap."""
        return self.count >= 2 * _WINDOW


class _LoggedRule(Rule):
    """A base for rules on logged RL metrics. It keeps a history of each metric in `series`."""

    needs = ("rl",)
    of_process = True

    def __post_init__(self) -> None:
        self.series = {meaning: _MetricHistory() for meaning in MEANINGS}

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Check a step's logged RL metrics, which are already in `series`, and return a finding or None."""
        raise NotImplementedError

    def skim(self, block: StepBlock) -> bool:
        """Return True if no known RL metric was logged in the block or in the step before it."""
        return not any(map(known_metrics, (row.logged for row in (block.previous.row, *block.rows))))

    def check_logged(self, step: StepView) -> Finding | None:
        """Add the step's logged RL metrics to their histories, and check them if there are any."""
        if not (values := known_metrics(step.row.logged)):
            return None
        for meaning, value in values.items():
            self.series[meaning].add(value)
        return self.check_metrics(step, values)

    def loss_finding(self, step: StepView, message: str, severity: str | None = None, **figures: Any) -> Finding:
        """Build a finding about the loss."""
        return self.finding(step, message, None, "loss", severity, **figures)

    def reward_has_risen(self) -> bool:
        """Return whether the median of the latest rewards is above all of the first few."""
        reward = self.series["reward"]
        return reward.count > _WINDOW and reward.now > max(reward.first)


@dataclass
class NoAdvantage(_LoggedRule):
    id = "no_advantage"
    least_steps = 10
    order = 500
    advice = (
        "Check that the reward function tells completions apart, that sampling is random, and that groups have several."
    )
    explains = SYMPTOMS | {"constant_loss", "grads_discarded", "completions_cut", "entropy_collapse"}

    share: float = 0.95
    mean_share: float = 0.75
    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flat_since: int | None = None
        self._has_had_advantage = False

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report that the completions within each group get equal rewards, so that none has an advantage."""
        if "flat_groups" in values:
            is_flat = values["flat_groups"] >= self.share
        elif (spread := values.get("advantage_spread", values.get("reward_spread"))) is not None:
            is_flat = spread == 0
        else:
            return None
        self._has_had_advantage |= not is_flat
        groups = self.series["flat_groups"]
        if groups.count == 2 * self.steps and groups.mean >= self.mean_share and not self.reward_has_risen():
            message = f"{groups.mean:.0%} of the groups so far have had equal rewards, and so no advantage"
            return self.loss_finding(step, message, share=groups.mean)
        self._flat_since = None if not is_flat else step.step if self._flat_since is None else self._flat_since
        span = 0 if self._flat_since is None else step.step - self._flat_since + 1
        if self.streak(is_flat) < 3 or span < self.steps * (3 if self._has_had_advantage else 1):
            return None
        message = f"for {span} steps, the completions of each group have had the same reward, so none has an advantage"
        if self._has_had_advantage and self.reward_has_risen():
            return self.loss_finding(step, f"{message}: the task may be solved", "info", steps=span)
        if values.get("cut", 0) >= 0.95:
            message += "; all are cut at the length limit"
        return self.loss_finding(step, message, steps=span, reward=values.get("reward"))


@dataclass
class CompletionsCut(_LoggedRule):
    id = "completions_cut"
    least_steps = 10
    order = 520
    advice = "Raise the limit on new tokens, and check that generation stops at the token that the template ends with."
    explains = SYMPTOMS | {"constant_loss", "no_advantage"}

    share: float = 0.9

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report that nearly all completions are cut off at the length limit."""
        cut = self.series["cut"]
        if "cut" not in values or not cut.has_two_windows or min(cut.latest) < self.share:
            return None
        has_grown = max(cut.first) < 0.5
        message = f"{cut.now:.0%} of the completions are cut at the length limit, before they end"
        message += f", after {cut.start:.0%} at first" * has_grown
        if self.reward_has_risen() or not (has_grown or cut.mean >= 0.97):
            return self.loss_finding(step, message, "info", share=cut.now)
        return self.loss_finding(step, message, share=cut.now)


@dataclass
class EntropyCollapse(_LoggedRule):
    id = "entropy_collapse"
    least_steps = 10
    order = 840
    advice = "Lower the learning rate, or add an entropy bonus or a KL penalty."
    explains = frozenset({"no_advantage", "no_gradient", "grad_below_eps", "grad_vanishing"})

    share: float = 0.1

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report a policy whose entropy has fallen to a small fraction of its first values."""
        entropy = self.series["entropy"]
        is_of_a_policy = any(self.series[key].count for key in ("reward", "kl", "drift", "flat_groups", "clipped"))
        if "entropy" not in values or not is_of_a_policy or not entropy.has_two_windows:
            return None
        if not 0 <= entropy.now < min(self.share * max(entropy.first), 0.2):
            return None
        message = f"the policy's entropy has collapsed from {max(entropy.first):.3g} to {entropy.now:.3g}"
        if self.reward_has_risen():
            return self.loss_finding(step, f"{message}, while the reward rose", "info", entropy=entropy.now)
        return self.loss_finding(step, f"{message}, so it no longer explores", entropy=entropy.now)


@dataclass
class KlRunaway(_LoggedRule):
    id = "kl_runaway"
    least_steps = 10
    order = 800
    advice = "Raise the KL coefficient or lower the learning rate, and check the penalty's sign."
    explains = SYMPTOMS | {"entropy_collapse"}

    limit: float = 25.0

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report a KL divergence from the reference model that has grown past `limit`, or stays negative."""
        key = next((key for key in ("kl", "sequence_kl") if key in values), None)
        if key is None or not (kl := self.series[key]).has_two_windows:
            return None
        limit = self.limit * (4 if key == "sequence_kl" else 1)
        if max(kl.latest) < -1:
            message = f"the KL divergence from the reference is negative, at {kl.now:.3g}"
            advice = "Sample from the whole distribution: no top_k, top_p, minimum length or other temperature."
            return replace(self.loss_finding(step, message, kl=kl.now), advice=advice)
        if kl.now < limit or kl.now < 5 * abs(kl.start):
            return None
        return self.loss_finding(
            step, f"the KL divergence from the reference has run from {kl.start:.3g} to {kl.now:.3g}", kl=kl.now
        )


@dataclass
class LikelihoodsFall(_LoggedRule):
    id = "likelihoods_fall"
    least_steps = 10
    order = 830
    advice = "Lower the learning rate, raise beta, or add the chosen answer's own likelihood to the loss."

    factor: float = 1.5

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report that the log-probabilities of both the chosen and the rejected answers have fallen by `factor`."""
        chosen, rejected = self.series["chosen"], self.series["rejected"]
        if not (chosen.has_two_windows and rejected.has_two_windows) or max(chosen.start, rejected.start) >= 0:
            return None
        if max(chosen.latest) > self.factor * chosen.start or rejected.now > self.factor * rejected.start:
            return None
        message = (
            f"both answers' log-probabilities are falling: the chosen from {chosen.start:.3g} to {chosen.now:.3g}, "
            f"and the rejected from {rejected.start:.3g} to {rejected.now:.3g}"
        )
        return self.loss_finding(step, message, chosen=chosen.now, rejected=rejected.now)


@dataclass
class PolicyMismatch(_LoggedRule):
    id = "policy_mismatch"
    least_steps = 3
    order = 360
    advice = "Sample and train alike: the same weights, temperature, precision, mask and positions, and no dropout."
    needs = ("sampling",)
    explains = SYMPTOMS | {"kl_runaway"}

    gap: float = 0.1  # between log-probabilities

    def __post_init__(self) -> None:
        super().__post_init__()
        self._generation_steps = 0

    def skim(self, block: StepBlock) -> bool:
        """Return True if the block is past the early steps that are checked for dropout, and logs no RL metric."""
        return block.rows[0].step > 64 and super().skim(block)

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a policy that scores its own samples with dropout on, or a mismatch that the logged metrics show."""
        phases = {call.first.phase for call in step.calls}
        self._generation_steps += GENERATION in phases
        finding = super().check_logged(step)
        is_scored = REFERENCE in phases or any(self.series[key].count for key in _SCORING_METRICS)
        has_dropout = any(call.trains and call.first.training_mode and call.first.mode_matters for call in step.calls)
        if (
            has_dropout
            and is_scored
            and self._generation_steps >= 3
            and self.series["reward"].count
            and step.step <= 64
        ):
            return self.loss_finding(
                step, "the policy trains with dropout on, so it scores its samples unlike when it drew them"
            )
        return finding

    def check_metrics(self, step: StepView, values: Mapping[str, float]) -> Finding | None:
        """Report a policy whose log-probabilities differ from its sampler's, persistently or before any update."""
        gap = self.series["sampler_gap"]
        if "sampler_gap" in values and gap.count >= 3 and min(gap.latest) > self.gap:
            message = f"the policy and its sampler give the same tokens log-probabilities that are {gap.now:.3g} apart"
            return self.loss_finding(step, message, gap=gap.now)
        limits = {"ratio": self.gap / 5, "drift": self.gap**2 / 2, "clipped": 0.02}
        for key in limits if step.step == 0 else ():
            if key in values and abs(values[key] - (key == "ratio")) > limits[key]:
                metric = {"ratio": "probability ratio", "drift": "KL divergence from it", "clipped": "clipped share"}[
                    key
                ]
                message = "before any update, the policy differs from the one that sampled"
                return self.loss_finding(
                    step, f"{message}: the {metric} is {values[key]:.3g}, not {int(key == 'ratio')}"
                )
        return None
