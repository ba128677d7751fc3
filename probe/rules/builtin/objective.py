"""A loss, or a term of it, that teaches nothing."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

from trainprobe.core import schema
from trainprobe.core.schema.data import SOFTMAX_TWICE, TermRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.builtin.passes import TableRule
from trainprobe.rules.rule import SYMPTOMS, Rule
from trainprobe.rules.view import StepView

_OF_A_BASELINE = re.compile(r"(?i)(\b|_)(ref|reference|base|baseline|best|old)(\b|_)")
_OF_WEIGHTS = re.compile(r"(?i)l1|l2|reg|decay|norm|penal")  # such a term changes as slowly as the weights do
_NOISE = 1e-5  # a gradient norm that only rounding has made


@dataclass
class TermWithoutGradient(TableRule):
    id = "term_without_gradient"
    least_steps = 8
    order = 130
    table = "terms"
    advice = "Keep it in the graph: look for detach(), item(), no_grad or torch.tensor(...) where it is made."
    needs = ("losses",)
    explains = frozenset({"no_gradient", "router_collapse", "dead_expert"})

    passes: int = 8

    def __post_init__(self) -> None:
        self._values: dict[tuple[str | None, str], list[float]] = defaultdict(list)  # in passes without a gradient
        self._reach_nothing: set[tuple[str | None, str]] = set()
        self._have_trained: set[tuple[str | None, str]] = set()

    def check(self, step: StepView) -> Finding | None:
        for _, rows in groupby(step.batch.details.get("terms", ()), attrgetter("micro_step")):
            terms: list[TermRow] = [*rows]
            for term in terms if terms[1:] else ():
                key = term.line, term.name or str(term.term)
                if term.reaches is not None:
                    (self._reach_nothing.discard if term.reaches else self._reach_nothing.add)(key)
                if term.has_gradient and key not in self._reach_nothing:
                    self._have_trained.add(key)
                elif term.value and key not in self._have_trained and not _is_meant(step, term, terms):
                    values = self._values[key] = [*self._values[key][-self.passes :], term.value]
                    # A constant that only changes with the count of micro-batches has few values.
                    if len(values) >= self.passes and len({f"{value:.5g}" for value in values}) > self.passes // 2:
                        return self._found(step, term)
        return None

    def _found(self, step: StepView, term: TermRow) -> Finding:
        message = f"{_words(term)} changes the loss's value but reaches no parameter: it has no gradient"
        return replace(self.finding(step, message, None, "loss", value=term.value), name=term.name)


def _words(term: TermRow) -> str:
    return f"the loss's term {term.name or term.term}, added at {term.line},"


def _is_meant(step: StepView, term: TermRow, terms: list[TermRow]) -> bool:
    """A surrogate takes its own value off again, and a KL divergence its target's entropy. A baseline is a constant."""
    if (term.value or 0.0) < 0 and _OF_A_BASELINE.search(term.name or ""):
        return True
    values = [(other.value or 0.0, other.has_gradient) for other in terms]
    dead = [value for value, has_gradient in values if not has_gradient]
    if any(math.isclose(-own, value, rel_tol=1e-4) for value, is_live in values if is_live for own in dead):
        return True
    is_below_a_term = any(0 < -(term.value or 0.0) <= value for value, is_live in values if is_live)
    return (
        is_below_a_term
        and len(terms) == 2
        and "entropy" not in (term.name or "")
        and not any(loss.labels and loss.distinct for loss in step.losses)
    )


@dataclass
class TermConstant(TableRule):
    id = "term_constant"
    order = 160
    table = "terms"
    advice = "Check its formula, and the axes that it sums over."
    needs = ("losses",)
    least_steps = 20
    sees_unfinished = False

    steps: int = 20

    def __post_init__(self) -> None:
        self._since: dict[tuple[str | None, int], tuple[float, int]] = {}  # each term's value, and its count of steps
        self._varies = False  # whether any term has

    def look(self, step: StepView, row: TermRow) -> Finding | None:
        if row.micro_step or not (row.has_gradient and row.value and row.line) or _OF_WEIGHTS.search(row.name or ""):
            return None
        first, count = self._since.get(key := (row.line, row.term), (row.value, 0))
        is_same = math.isclose(row.value, first, rel_tol=1e-6)
        self._since[key], self._varies = (first, count + 1) if is_same else (math.nan, 0), self._varies or not is_same
        if not is_same or count + 1 < self.steps or not self._varies or _is_coin_toss(row.value):
            return None
        message = (
            f"{_words(row)} has been {row.value:.6g} for {step.steps(count + 1)}, whatever the batch and the weights"
        )
        return replace(
            self.finding(step, f"{message}, so it trains nothing", None, "loss", value=row.value), name=row.name
        )


@dataclass
class SoftmaxMisapplied(TableRule):
    id = "softmax_misapplied"
    order = 140
    table = "terms"
    needs = ("losses",)
    explains = frozenset({"no_gradient", "grad_vanishing", "grad_below_eps", "router_collapse"})

    def look(self, step: StepView, row: TermRow) -> Finding | None:
        if row.flaw is None:
            return None
        where = f"the loss's term {row.name}" if row.name else "the loss"
        found = self.finding(step, f"on the way from this weight to {where}, {row.flaw}", None, "loss")
        advice = "Hand on the logits." if row.flaw == SOFTMAX_TWICE else "With one expert chosen, keep its probability."
        return replace(found, name=row.flaw_after, advice=advice)


@dataclass
class ConstantLoss(Rule):
    id = "constant_loss"
    order = 530
    needs = ("loss", "grad")
    least_steps = 12
    explains = SYMPTOMS | {"grads_discarded", "no_advantage", "completions_cut"}
    provisional = sees_skipped = True

    steps: int = 12

    def __post_init__(self) -> None:
        self._first: float | None = None
        self._has_learnt = False  # whether any step has had a gradient
        self._travel = 0.0  # of the weights, since the loss has stood still
        self._pairs = [0, 0]  # those that are equal, and all

    def skim(self, block: StepBlock) -> bool:
        return self._has_learnt and not any(_is_coin_toss(row.loss) for row in block.rows)

    def check(self, step: StepView) -> Finding | None:
        """Judge the step before, whose loss may have been logged late."""
        if step.row.skipped or (last := step.previous) is None or last.row.skipped:
            return None
        loss, norm = last.row.loss, last.raw_grad_norm
        is_flat = (norm or 0.0) < (_NOISE if _is_coin_toss(loss) else 1e-30)
        self._has_learnt |= not is_flat or last.row.resumed
        is_same = loss is not None and self._first is not None and math.isclose(loss, self._first, rel_tol=2e-6)
        if not is_same:
            self._first, self._travel = loss, 0.0
        ratios = last.signal_values[schema.UPDATE_RATIO][last.tensors.matrix]
        self._travel += float(ratios[ratios > 0].mean()) if (ratios > 0).any() else 0.0
        for row in last.batch.details.get("tokens", ()):
            self._pairs = [self._pairs[0] + row.equal_pairs, self._pairs[1] + row.sequences // 2]
        flat = self.streak(not self._has_learnt and bool(last.losses or loss is not None), "flat")
        still = self.streak(is_same and _is_coin_toss(loss), "still") + 1
        if flat >= self.steps and not step.tensors.holds_only_frozen and (said := self._when_flat(step, last, still)):
            return replace(self.finding(step, said[0], None, "loss", loss=loss, steps=flat), advice=said[1])
        if still >= self.steps and not is_flat and self._travel > 3e-3:
            message = (
                f"the loss has been ln 2 for {step.steps(still)} while the weights move: the policy always scores "
                "as its reference does, so the reference is the policy itself"
            )
            advice = "Give the loss a frozen copy as its reference, or switch the adapters off for the reference pass."
            return replace(self.finding(step, message, None, "loss", loss=loss, steps=still), advice=advice)
        return None

    def _when_flat(self, step: StepView, last: StepView, still: int) -> tuple[str, str] | None:
        """Return the message and the advice. Zeros from a loss that is not constant are the model's doing."""
        span, loss = f"for {step.steps(self.steps)}", last.row.loss
        if not last.grad.present.any():
            if last.row.backward_passes or not last.losses:
                return None
            advice = (
                "Look for detach(), item(), argmax or no_grad on the way to the loss, and for requires_grad_() on it."
            )
            return f"the loss reaches none of the optimizer's parameters: {span}, it has given them no gradient", advice
        if still >= self.steps:
            message, (equal, pairs) = f"the loss has been ln 2 {span}, with no gradient", self._pairs
            if equal >= 0.9 * pairs > 0:
                advice = "Check the data's two answers, and that truncation leaves them in."
                return f"{message}: the chosen and the rejected sequence of each pair are identical", advice
            advice = "Check beta, and that the score depends on the tokens in which the two differ."
            return f"{message}: each pair's margin is 0, as its chosen and rejected answer score the same", advice
        if loss == 0:
            advice = (
                "Look at what weighs the loss: rewards that are all equal give no advantage, and a mask may be empty."
            )
            return (
                f"the loss has been exactly 0 {span}, and so has every gradient: there is nothing to learn from",
                advice,
            )
        return None

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        loss = step.previous.row.loss if step.previous else None
        has_moved = loss is not None and not math.isclose(loss, finding.figures.get("loss", loss), abs_tol=1e-4)
        is_alive = (step.raw_grad_norm or 0.0) > _NOISE and (has_moved or not _is_coin_toss(loss))
        return "the loss gives gradients now" if self.streak(is_alive, "alive") >= 3 else None


def _is_coin_toss(loss: float | None) -> bool:
    """Return whether it is ln 2, as a pairwise loss is with no margin. In bf16 that is 0.6914."""
    return loss is not None and (abs(loss - math.log(2)) < 2e-6 or loss == 0.69140625)
