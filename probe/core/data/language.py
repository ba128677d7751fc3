"""Facts about a language model that its batches do not show."""

from dataclasses import dataclass
from typing import Any

from trainprobe.core.lazy import Lazy


@dataclass(frozen=True)
class Language:
    """A language model's special tokens and conventions. The ids come from its configuration and the tokenizer."""

    start: int | None = None
    ends: tuple[int, ...] = ()  # with the special tokens that may close a turn
    padding: int | None = None
    unknown: int | None = None
    has_tokenizer: bool = False
    shifts_labels: bool = False  # as the causal models of transformers do
    has_decoder: bool = False  # whose labels are no part of the input
    mask_joins_documents: bool = False  # whether a plain attention mask overrides positions that begin again
    untrained: Lazy[Any] = None  # by token, whether its row of the output layer is frozen and was never trained
