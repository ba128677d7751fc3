"""Takes the tokens from a model's arguments, so that a fused, chunked or compiled loss hides nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainprobe.core.data.access import MOST_FETCHED, DataAccess, Field
from trainprobe.core.data.language import Language
from trainprobe.core.data.term import LossTerm
from trainprobe.core.lazy import Lazy

TOKENS, LABELS, SHIFTED, MASK = "tokens", "labels", "shifted labels", "attention mask"
LOSS_MASK, POSITIONS, DOCUMENTS = "loss mask", "positions", "documents"
DECODER_TOKENS, _OTHER_MASK = "decoder_input_ids", "other mask"
_ROLES = {
    **dict.fromkeys(["input_ids", "tokens", "token_ids", "idx", "ids"], TOKENS),
    **dict.fromkeys(["labels", "label_ids", "targets", "target_ids"], LABELS),
    "shift_labels": SHIFTED,
    DECODER_TOKENS: DECODER_TOKENS,
    **dict.fromkeys(["attention_mask", "input_mask"], MASK),
    **dict.fromkeys(["loss_mask", "completion_mask", "response_mask", "label_mask"], LOSS_MASK),
    **dict.fromkeys(["position_ids", "input_pos"], POSITIONS),
    **dict.fromkeys(["cu_seqlens", "cu_seq_lens_q", "seq_idx", "segment_ids", "actual_seq_len"], DOCUMENTS),
}
# In a "close look", the loss's target and the logits' gradient are read too. A model that is given no labels gets more
# close looks.
_CLOSE_LOOKS, _CLOSE_LOOKS_WITHOUT_LABELS, _CLOSE_LOOK_EVERY = 6, 32, 64


@dataclass(slots=True)
class TokenCall:
    """The token arguments of one call that gives gradients, by role. Arrays are flat, and may still be on a device."""

    reader: "TokenReader"
    name: str
    shape: tuple[int, ...]
    is_close_look: bool
    arrays: dict[str, tuple[tuple[int, ...], Lazy[Any]]] = field(default_factory=dict)
    separates: bool = False  # whether an argument tells the model where documents begin
    has_unread_mask: bool = False  # whether an argument of another name or form may hide the padding
    loss_target: tuple[Lazy[Any], int | None] | None = None  # with the ignored index
    # the logits' shape, and what `DataAccess.watch_pulls` gives
    pulls: tuple[tuple[int, ...], Sequence[Lazy[Any]]] | None = None

    def take_target(self, term: LossTerm, target: Field, access: DataAccess) -> None:
        """Copy the loss's target into this call, if it is needed and shows which tokens count.

        An unreduced loss may be masked afterwards, so its target does not show that.
        """
        is_wanted = self.is_close_look or (LABELS not in self.arrays and SHIFTED not in self.arrays)
        is_whole = term.is_alone or term.averages_labels
        if is_wanted and is_whole and term.classes and not (term.is_weighted or target.is_float):
            rows, length = self.arrays[DECODER_TOKENS][0] if DECODER_TOKENS in self.arrays else self.shape
            columns, rest = divmod(math.prod(target.shape), rows)
            if not rest and length - 2 <= columns <= length and columns > 1:
                self.loss_target = access.copy(target.tensor), term.ignore_index


class TokenReader:
    """Reads the token arguments of one module's calls.

    `vocabularies` fills as the module's first calls show which fields it embeds.
    """

    def __init__(self, language: Language, vocabularies: dict[str | None, int]) -> None:
        self.language, self.vocabularies = language, vocabularies
        self.trusts_labels = True  # until a close look shows that the loss counts other tokens
        self.is_time_first = False  # once a batch has shown that its sequences are its columns
        self._calls = 0
        self._roles: dict[str, str | None] = {}

    def read(self, fields: Sequence[Field], access: DataAccess) -> TokenCall | None:
        """Copy a call's tokens, labels, masks and positions. Return None if no field looks like tokens."""
        roles, by_role = self._roles, dict[str | None, Field]()
        for given in fields:
            if given.name not in roles:
                name = given.name.rpartition(".")[2]
                roles[given.name] = _ROLES.get(name, _OTHER_MASK if "mask" in name or "len" in name else None)
            by_role[roles[given.name]] = given
        tokens = by_role[TOKENS] if TOKENS in by_role else next(filter(is_like_tokens, fields), None)
        if tokens is None or not is_like_tokens(tokens):
            return None
        first_close_looks = _CLOSE_LOOKS if LABELS in by_role or SHIFTED in by_role else _CLOSE_LOOKS_WITHOUT_LABELS
        is_close_look = self._calls < first_close_looks or not self._calls % _CLOSE_LOOK_EVERY
        self._calls += 1
        call, values = TokenCall(self, tokens.name, tokens.shape, is_close_look), access.copy(tokens.tensor)
        call.arrays[TOKENS] = tokens.shape, values
        for role in by_role:
            if role is None or role == TOKENS:
                continue
            given = by_role[role]
            if role in (DOCUMENTS, _OTHER_MASK) or given.shape[2:]:
                call.separates |= role == DOCUMENTS or given.shape[2:] != ()
                call.has_unread_mask = True
            elif given.shape[1:] and given.shape[0] * given.shape[1] <= MOST_FETCHED:
                call.arrays[role] = given.shape, values if given.tensor is tokens.tensor else access.copy(given.tensor)
        return call

    def are_tokens(self, name: str) -> bool:
        """Return whether the field has a name for tokens, or has been seen to be embedded as it is."""
        return (
            name.endswith("input_ids")
            or name in self.vocabularies
            or (self._roles.get(name) == TOKENS and None in self.vocabularies)
        )


def is_like_tokens(given: Field) -> bool:
    """Return whether a field could hold token ids: an integer matrix of over two columns, small enough to copy."""
    shape = given.shape
    is_table = shape[1:] != () and shape[2:] == () and shape[1] > 2
    return is_table and given.dtype in ("int64", "int32") and 0 < shape[0] * shape[1] <= MOST_FETCHED
