"""Rules on a loss, or a term of it, that teaches the model nothing."""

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

_BASELINE_NAME = re.compile(r"(?i)(\b|_)(ref|reference|base|baseline|best|old)(\b|_)")
_REGULARISER_NAME = re.compile(r"(?i)l1|l2|reg|decay|norm|penal")  # such a term changes as slowly as the weights do
_ROUNDING_NOISE = 1e-5  # a gradient norm that only rounding has made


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
        """Report a term of the loss whose value varies, but which gives no parameter a gradient."""
        for _, rows in groupby(step.batch.details.get("terms", ()), attrgetter("micro_step")):
            terms: list[TermRow] = [*rows]
            for term in terms if terms[1:] else ():
                key = term.line, term.name or str(term.term)
                if term.reaches is not None:
                    (self._reach_nothing.discard if term.reaches else self._reach_nothing.add)(key)
                if term.has_gradient and key not in self._reach_nothing:
                    self._have_trained.add(key)
                elif term.value and key not in self._have_trained and not _is_detached_on_purpose(step, term, terms):
                    values = self._values[key] = [*self._values[key][-self.passes :], term.value]
                    # A constant that only changes with the count of micro-batches has few values.
                    if len(values) >= self.passes and len({f"{value:.5g}" for value in values}) > self.passes // 2:
                        return self._term_finding(step, term)
        return None

    def _term_finding(self, step: StepView, term: TermRow) -> Finding:
        """Build the finding that a term of the loss has no gradient."""
        message = f"{_describe_term(term)} changes the loss's value but reaches no parameter: it has no gradient"
        return replace(self.finding(step, message, None, "loss", value=term.value), name=term.name)


def _describe_term(term: TermRow) -> str:
    """Return the start of a message that names a term of the loss, and the source line that adds it."""
    return f"the loss's term {term.name or term.term}, added at {term.line},"


def _is_detached_on_purpose(step: StepView, term: TermRow, terms: list[TermRow]) -> bool:
    """Return whether a term of the loss seems to lack a gradient by design.

    A surrogate loss subtracts its own value, a KL divergence subtracts its target's entropy, and a baseline is a
    constant.
    """
    if (term.value or 0.0) < 0 and _BASELINE_NAME.search(term.name or ""):
        return True
    values = [(other.value or 0.0, other.has_gradient) for other in terms]
    detached_values = [value for value, has_gradient in values if not has_gradient]
    if any(
        math.isclose(-detached, value, rel_tol=1e-4)
        for value, is_live in values
        if is_live
        for detached in detached_values
    ):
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
        # by term: its value, and for how many steps it has had it
        self._value_and_steps: dict[tuple[str | None, int], tuple[float, int]] = {}
        self._varies = False  # whether any term has changed its value

    def check_row(self, step: StepView, row: TermRow) -> Finding | None:
        """Report a term of the loss that has a gradient but keeps one value for `steps` steps, while another varies."""
        if (
            row.micro_step
            or not (row.has_gradient and row.value and row.line)
            or _REGULARISER_NAME.search(row.name or "")
        ):
            return None
        first, count = self._value_and_steps.get(key := (row.line, row.term), (row.value, 0))
        is_same = math.isclose(row.value, first, rel_tol=1e-6)
        self._value_and_steps[key], self._varies = (
            (first, count + 1) if is_same else (math.nan, 0),
            self._varies or not is_same,
        )
        if not is_same or count + 1 < self.steps or not self._varies or _is_ln2(row.value):
            return None
        message = (
            f"{_describe_term(row)} has been {row.value:.6g} for {step.steps(count + 1)}, "
            f"whatever the batch and the weights"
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

    def check_row(self, step: StepView, row: TermRow) -> Finding | None:
        """Report a flaw on the way to a term of the loss: a softmax of probabilities, or one over a single value."""
        if row.flaw is None:
            return None
        where = f"the loss's term {row.name}" if row.name else "the loss"
        finding = self.finding(step, f"on the way from this weight to {where}, {row.flaw}", None, "loss")
        advice = "Hand on the logits." if row.flaw == SOFTMAX_TWICE else "With one expert chosen, keep its probability."
        return replace(finding, name=row.flaw_after, advice=advice)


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
        self._plateau_loss: float | None = None
        self._has_learnt = False  # whether any step has had a gradient
        self._weights_moved = 0.0  # since the loss last changed
        self._pairs = [0, 0]  # how many preference pairs have two equal sequences, and how many there are in all

    def skim(self, block: StepBlock) -> bool:
        """Return True if the run has had a gradient, and no loss in the block is ln 2."""
        return self._has_learnt and not any(_is_ln2(row.loss) for row in block.rows)

    def check(self, step: StepView) -> Finding | None:
        """Report a loss that has never given a gradient, or that stays at ln 2 while the weights move.

        The previous step is the one judged, since its loss may have been logged late.
        """
        if step.row.skipped or (last := step.previous) is None or last.row.skipped:
            return None
        loss, norm = last.row.loss, last.raw_grad_norm
        is_flat = (norm or 0.0) < (_ROUNDING_NOISE if _is_ln2(loss) else 1e-30)
        self._has_learnt |= not is_flat or last.row.resumed
        is_same = (
            loss is not None and self._plateau_loss is not None and math.isclose(loss, self._plateau_loss, rel_tol=2e-6)
        )
        if not is_same:
            self._plateau_loss, self._weights_moved = loss, 0.0
        ratios = last.signal_values[schema.UPDATE_RATIO][last.tensors.matrix]
        self._weights_moved += float(ratios[ratios > 0].mean()) if (ratios > 0).any() else 0.0
        for row in last.batch.details.get("tokens", ()):
            self._pairs = [self._pairs[0] + row.equal_pairs, self._pairs[1] + row.sequences // 2]
        flat_steps = self.streak(not self._has_learnt and bool(last.losses or loss is not None), "flat")
        ln2_steps = self.streak(is_same and _is_ln2(loss), "still") + 1
        if (
            flat_steps >= self.steps
            and not step.tensors.holds_only_frozen
            and (explanation := self._explain_zero_gradient(step, last, ln2_steps))
        ):
            return replace(
                self.finding(step, explanation[0], None, "loss", loss=loss, steps=flat_steps), advice=explanation[1]
            )
        if ln2_steps >= self.steps and not is_flat and self._weights_moved > 3e-3:
            message = (
                f"the loss has been ln 2 for {step.steps(ln2_steps)} while the weights move: the policy always scores "
                "as its reference does, so the reference is the policy itself"
            )
            advice = "Give the loss a frozen copy as its reference, or switch the adapters off for the reference pass."
            return replace(self.finding(step, message, None, "loss", loss=loss, steps=ln2_steps), advice=advice)
        return None

    def _explain_zero_gradient(self, step: StepView, last: StepView, ln2_steps: int) -> tuple[str, str] | None:
        """Return a message and advice on why the loss gives no gradient, or None if the model seems to be the cause."""
        span, loss = f"for {step.steps(self.steps)}", last.row.loss
        if not last.grad.present.any():
            if last.row.backward_passes or not last.losses:
                return None
            advice = (
                "Look for detach(), item(), argmax or no_grad on the way to the loss, and for requires_grad_() on it."
            )
            return f"the loss reaches none of the optimizer's parameters: {span}, it has given them no gradient", advice
        if ln2_steps >= self.steps:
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
        """Return a reason to withdraw the finding once the loss has given real gradients for three steps in a row."""
        loss = step.previous.row.loss if step.previous else None
        has_moved = loss is not None and not math.isclose(loss, finding.figures.get("loss", loss), abs_tol=1e-4)
        is_alive = (step.raw_grad_norm or 0.0) > _ROUNDING_NOISE and (has_moved or not _is_ln2(loss))
        return "the loss gives gradients now" if self.streak(is_alive, "alive") >= 3 else None


def _is_ln2(loss: float | None) -> bool:
    """Return whether the loss is ln 2, as a pairwise loss is with no margin. In bf16 that is 0.6914."""
    return loss is not None and (abs(loss - math.log(2)) < 2e-6 or loss == 0.69140625)
