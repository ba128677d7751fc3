"""Rules on a language model's batches of tokens, and on which tokens count in its loss."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from trainprobe.core.schema.data import GENERATION, REFERENCE
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.language import FROM_GRADIENT, TokenRow
from trainprobe.rules.builtin.passes import TableRule
from trainprobe.rules.logged import known_metrics
from trainprobe.rules.rule import SYMPTOMS
from trainprobe.rules.view import StepView

_COUNTS = [name for name in TokenRow._fields if name not in ("call", "vpp_stage", "field", "source", "shift")]
_LEAST_CALLS, _LEAST_SEQUENCES = 4, 16
_Totals = Counter[str]  # the sums of the columns over several calls, and their number under `calls`


class _TokenRule(TableRule):
    """A base for rules on `tokens`. They judge several model calls at a time, since one batch may be unusual."""

    table = "tokens"
    needs: ClassVar[tuple[str, ...]] = ("tokens",)
    of_process = True

    def __post_init__(self) -> None:
        self._rows: list[TokenRow] = []

    def accepts_row(self, row: TokenRow) -> bool:
        """Return whether this rule should count a row of `tokens`."""
        return True

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | tuple[str, str] | None:
        """Judge several calls' rows and their column totals. Return None, a message, or a message and its severity."""
        raise NotImplementedError

    def check_row(self, step: StepView, row: Any) -> Finding | None:
        """Collect a row of `tokens`, and once there are enough calls and sequences, judge them together."""
        if self.is_done or not self.accepts_row(row):
            return None
        (rows := self._rows).append(row)
        if len(rows) < _LEAST_CALLS or sum(collected.sequences for collected in rows) < _LEAST_SEQUENCES:
            return None
        self._rows, columns = [], dict(zip(TokenRow._fields, zip(*rows, strict=True), strict=True))
        total = Counter({name: sum(filter(None, columns[name])) for name in _COUNTS} | {"calls": len(rows)})
        if (verdict := self.judge(total, rows)) is None:
            return None
        message, severity = (verdict, None) if isinstance(verdict, str) else verdict
        figures = {key: total[key] for key in ("sequences", "seen", "counted")}
        return replace(self.finding(step, message, None, "batch", severity, **figures), name=row.field)


class _TargetRule(_TokenRule):
    """A base for rules on next-token targets."""

    needs = ("tokens", "targets")

    def accepts_row(self, row: TokenRow) -> bool:
        """Return whether the row's targets are known, and are not wrongly shifted."""
        return row.padding_counted is not None and row.shift not in (0, 2)


class _TextRule(_TargetRule):
    """A base for rules on text from a data set. Text that a policy has sampled may be cut or masked on purpose."""

    def check(self, step: StepView) -> Finding | None:
        """Check the step's rows of `tokens`, but stop for good once the run is seen to train on its own samples."""
        logged = {} if step.previous is None else known_metrics(step.previous.row.logged)
        phases = {call.first.phase for call in step.calls}
        self.is_done |= self.streak(GENERATION in phases) >= 2 or phases >= {GENERATION, REFERENCE}
        self.is_done |= not logged.keys().isdisjoint({"reward", "flat_groups", "cut"})
        return None if self.is_done else super().check(step)


def _count_text(total: _Totals, key: str) -> str:
    """Format a column's total for a message, such as "3 of 16 sequences"."""
    return f"{total[key]:,} of {total['sequences']:,} sequences"


@dataclass
class PaddingInLoss(_TargetRule):
    id = "padding_in_loss"
    least_steps = 4
    order = 180
    advice = "Set the labels to -100 where attention_mask is 0, or mask those positions out of the loss."
    explains = SYMPTOMS | {"class_imbalance", "end_token_not_learnt"}

    share: float = 0.05

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if at least `share` of the targets that count in the loss are pad tokens."""
        pads = total["padding_counted"]
        if pads < self.share * total["counted"] or pads <= (total["sequences"] if not total["ends_counted"] else 8):
            return None
        return f"padding is in the loss: {pads / total['counted']:.0%} of the targets that count are pad tokens"


@dataclass
class AnswersMasked(_TextRule):
    id = "answers_masked"
    least_steps = 4
    order = 210
    advice = (
        "Decode the tokens whose labels count. Check the response template, the chat template and the length limit."
    )
    explains = SYMPTOMS | {"end_token_not_learnt", "sequences_truncated", "constant_loss"}

    share: float = 0.25

    def accepts_row(self, row: TokenRow) -> bool:
        """Return whether the row's targets are usable, and come from labels rather than from the logits' gradient."""
        # in a gradient, zero advantage looks like a mask
        return super().accepts_row(row) and row.source != FROM_GRADIENT

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if, in many sequences, the answer is masked or truncated out of the loss."""
        if total["unlabelled"] >= self.share * total["sequences"]:
            is_cut = total["knows_end"] and total["cut"] >= 0.9 * total["unlabelled"]
            why = f"they are truncated at {rows[-1].length} tokens, before it" if is_cut else "the mask covers it"
            return f"in {_count_text(total, 'unlabelled')}, no token of the answer counts in the loss: {why}"
        if not total["ends_counted"] and not total["prompted"] and 2 * total["tails_masked"] > total["sequences"]:
            return f"in {_count_text(total, 'tails_masked')}, the prompt counts in the loss and the answer is masked"
        return None


@dataclass
class SequencesTruncated(_TextRule):
    id = "sequences_truncated"
    least_steps = 4
    order = 220
    advice = "Raise the length limit, or leave the long samples out."
    explains = frozenset({"end_token_not_learnt"})

    share: float = 0.5

    def accepts_row(self, row: TokenRow) -> bool:
        """Return whether the row's targets are usable and come from labels, and the end token is known."""
        return super().accepts_row(row) and row.source != FROM_GRADIENT and row.knows_end

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if at least `share` of the sequences are truncated at one length, before their end token."""
        total["cut"] = min(total["cut"], total["sequences"] - total["ends_counted"])
        has_answers = 2 * total["prompted"] > total["sequences"] and total["counted"] >= 3 * total["sequences"]
        are_samples = (has_answers and total["has_tokenizer"]) or (total["padded"] and total["ends_counted"])
        lengths = {row.length for row in rows if row.cut}
        if total["cut"] < self.share * total["sequences"] or len(lengths) != 1 or total["joins"] or not are_samples:
            return None
        return f"{_count_text(total, 'cut')} are truncated at {min(lengths)} tokens, before their end token"


@dataclass
class EndTokenNotLearnt(_TextRule):
    id = "end_token_not_learnt"
    least_steps = 4
    order = 240
    advice = "Append the end token to each sample and keep its label. Mask padding by attention_mask, not by its id."

    def accepts_row(self, row: TokenRow) -> bool:
        """Return whether the row's targets are usable, and its end tokens were counted."""
        return super().accepts_row(row) and row.ends_counted is not None

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | tuple[str, str] | None:
        """Return a message if the end token (EOS) is never a target, because it is masked or missing."""
        labelled, effect = total["sequences"] - total["unlabelled"], "so the model does not learn to stop"
        self.is_done = total["ends_counted"] > 0.1 * total["ends_masked"]
        if self.is_done or total["counted"] < 3 * labelled or labelled < _LEAST_SEQUENCES / 2:
            return None
        if 2 * total["ends_masked"] >= labelled:
            why = (
                "it is also the pad token, and is masked with the padding"
                if total["end_is_padding"]
                else "it is masked"
            )
            return f"the end token (EOS) is never a target: {why}, {effect}"
        lengths_vary = 4 * total["padded"] >= total["sequences"] or len({row.length for row in rows}) > 2
        if not total["knows_end"] or not lengths_vary or total["tails_masked"] or rows[0].source == FROM_GRADIENT:
            return None
        if 2 * total["padding_counted"] > labelled:
            return f"the end token (EOS) is never a target: the sequences close with the pad token instead, {effect}"
        may_have_other_end_token = total["closed_alike"] >= 0.9 * labelled and not total["has_tokenizer"]
        message = f"the end token (EOS) is never a target: none of {labelled:,} sequences ends with it, {effect}"
        return (message, "info") if may_have_other_end_token else message


@dataclass
class StartTokenDoubled(_TokenRule):
    id = "start_token_doubled"
    least_steps = 4
    order = 250
    advice = "Tokenize text that a chat template has made with add_special_tokens=False."

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if at least half of the sequences begin with two start tokens (BOS)."""
        is_doubled = 2 * total["doubled_starts"] >= total["sequences"]
        return f"{_count_text(total, 'doubled_starts')} begin with two start tokens (BOS)" if is_doubled else None


@dataclass
class PaddingAttended(_TokenRule):
    id = "padding_attended"
    least_steps = 4
    order = 260
    advice = "Give the model the attention_mask, or pad on the right."

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if many sequences, but not all, have left padding that no attention mask hides."""
        if 4 * total["padding_in_view"] < total["sequences"] or total["padding_in_view"] == total["sequences"]:
            return None
        return f"{_count_text(total, 'padding_in_view')} have padding in front, and no attention mask hides it"


@dataclass
class PackedDocumentsAttend(_TokenRule):
    id = "packed_documents_attend"
    least_steps = 4
    order = 330
    advice = (
        "To keep them apart, restart position_ids at each, and give no plain attention_mask or a block-diagonal one."
    )

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | tuple[str, str] | None:
        """Return a message if documents that are packed into one sequence can attend to each other."""
        if 2 * total["joins_attended"] < total["sequences"]:
            return None
        if total["positions_restart"]:
            return (
                "packed documents attend to each other: their position_ids restart, but attention_mask overrides that"
            )
        return "packed documents attend to each other: neither position_ids nor a mask separates them", "info"


@dataclass
class UnknownTokens(_TokenRule):
    id = "unknown_tokens"
    least_steps = 4
    order = 270
    advice = "Use the model's own tokenizer, or add the missing tokens to it."

    share: float = 0.15

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if at least `share` of the tokens are the tokenizer's unknown token."""
        share = total["unknown"] / max(total["seen"], 1)
        return f"{share:.0%} of the tokens are the tokenizer's unknown token" if share >= self.share else None


@dataclass
class TargetsFrozen(_TextRule):
    id = "targets_frozen"
    least_steps = 4
    order = 190
    advice = "Train those rows too: with peft, through modules_to_save or trainable_token_indices."
    explains = SYMPTOMS

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if some targets are tokens whose output-layer rows are frozen and were never trained."""
        if total["untrained_targets"] < _LEAST_CALLS:
            return None
        count = f"{total['untrained_targets']:,} of {total['counted']:,} targets"
        return f"{count} are tokens whose rows of the output layer were never trained and are frozen, as new tokens are"


@dataclass
class PromptMaskMisplaced(_TargetRule):
    id = "prompt_mask_misplaced"
    least_steps = 4
    order = 280
    advice = "Mask just the prompt, in the chosen and the rejected sequence alike, and shift the mask with the labels."

    def judge(self, total: _Totals, rows: list[TokenRow]) -> str | None:
        """Return a message if preference pairs mask their prompt unevenly, or also mask the answers' first token."""
        least = 0.35 * total["sequences"]
        if total["uneven_pairs"] >= least:
            return f"in {total['uneven_pairs']:,} pairs, the shared prompt counts in the loss of only one sequence"
        if total["late_pairs"] >= least:
            return f"in {total['late_pairs']:,} pairs, the first token of the answers is left out of the loss"
        return None
