"""Finds a language model's special tokens, in its config and in the program's tokenizer."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainprobe.adapters.common._compat import ATTENTION_SETTING
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.variables import attributes_of, program_objects
from trainprobe.core.data.language import Language
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, then

_MAX_WRAPPER_DEPTH = 4
_TOKEN_ID_ATTRIBUTES = {
    "start": ("bos_token_id", "bos_id"),
    "ends": ("eos_token_id", "eos_id"),
    "padding": ("pad_token_id", "pad_id"),
}
_END_OF_TURN_WORDS = "end", "eot", "eos", "eom", "stop", "return", "</"
_TOKENIZER_LIBRARIES = "transformers", "torchtune", "torchtitan", "megatron", "mindformers", "mindnlp", "litgpt"
_UNTRAINED_BELOW = 0.3  # as a fraction of the median distance from the mean row


def language_of(framework: Framework, module: Any, row_distances: Callable[[Any], Lazy[Any]]) -> Language:
    """Describe a language model: its special tokens, its handling of labels and masks, and its untrained rows."""
    layers = list(_module_and_wrapped(framework, module))
    configs = [
        attributes[key]
        for attributes in map(attributes_of, layers)
        for key in ("config", "generation_config")
        if key in attributes
    ]
    settings = [attributes_of(config) for config in configs]
    settings += [attributes_of(attributes["text_config"]) for attributes in settings if "text_config" in attributes]
    vocab_size = next(
        (attributes["vocab_size"] for attributes in settings if type(attributes.get("vocab_size")) is int), None
    )
    tokenizer = _find_tokenizer(framework, vocab_size)
    ids = {
        key: _valid_token_ids(
            [
                *(_tokenizer_attribute(tokenizer, name) for name in names),
                *(attributes.get(names[0]) for attributes in settings),
            ]
        )
        for key, names in _TOKEN_ID_ATTRIBUTES.items()
    }
    end_of_turn_ids = [token_id for text, token_id in _added_tokens(tokenizer).items() if _closes_a_turn(text)]
    is_causal = any(
        cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for layer in layers for cls in type(layer).__mro__
    )
    has_decoder = any(attributes.get("is_encoder_decoder") is True for attributes in settings)
    is_from_transformers = any(type(config).__module__.startswith("transformers.") for config in configs)
    attention = " ".join(str(attributes.get(ATTENTION_SETTING)) for attributes in settings)
    head = _frozen_output_matrix(framework, module, vocab_size)
    return Language(
        start=next(iter(ids["start"]), None),
        ends=tuple(
            dict.fromkeys([*ids["ends"], *(token for token in end_of_turn_ids if token not in ids["padding"][:1])])
        ),
        padding=next(iter(ids["padding"]), None),
        unknown=next(iter(_valid_token_ids([_tokenizer_attribute(tokenizer, "unk_token_id")])), None),
        has_tokenizer=bool(
            _valid_token_ids(_tokenizer_attribute(tokenizer, name) for name in _TOKEN_ID_ATTRIBUTES["ends"])
        ),
        shifts_labels=is_causal and is_from_transformers and not has_decoder,
        has_decoder=has_decoder,
        mask_joins_documents=is_from_transformers and "flash" not in attention,
        untrained=None if head is None else then(row_distances(head), _untrained_rows),
    )


def _module_and_wrapped(framework: Framework, module: Any) -> Iterator[Any]:
    """Yield the module and those it wraps, as a peft or value-head model does, down to one with a `config`."""
    level = [module]
    for _ in range(_MAX_WRAPPER_DEPTH):
        yield from level
        if any("config" in attributes_of(layer) for layer in level):
            return
        level = [
            child for layer in level for child in [*framework.contents(layer)[1].values()][:2] if child is not None
        ]


def _valid_token_ids(values: Any) -> list[int]:
    """Flatten values that may be lists, and return those that are non-negative integers."""
    flat = [token for value in values for token in (value if isinstance(value, list | tuple) else [value])]
    return [token for token in flat if type(token) is int and token >= 0]


def _find_tokenizer(framework: Framework, vocab_size: int | None) -> Any:
    """Return the nearest tokenizer in the program's variables that has an end token and fits the model's vocabulary."""
    for _, value in program_objects(framework):
        if any("Tokenizer" in cls.__name__ for cls in type(value).__mro__):
            tokenizer_size = _tokenizer_attribute(value, "vocab_size")
            fits = (
                vocab_size is None or type(tokenizer_size) is not int or vocab_size // 2 <= tokenizer_size <= vocab_size
            )
            if fits and _valid_token_ids(_tokenizer_attribute(value, name) for name in _TOKEN_ID_ATTRIBUTES["ends"]):
                return value
    return None


def _added_tokens(tokenizer: Any) -> dict[str, int]:
    """Map the text of each token added to the tokenizer to its id. Only a known library's tokenizer is asked."""
    try:
        return dict(tokenizer.get_added_vocab()) if _is_library_tokenizer(tokenizer) else {}
    except own_faults():  # it has no such method
        return {}


def _is_library_tokenizer(tokenizer: Any) -> bool:
    """Return whether the tokenizer's class is, or derives from, a class of a known library such as transformers."""
    return any(str(cls.__module__).partition(".")[0] in _TOKENIZER_LIBRARIES for cls in type(tokenizer).__mro__)


def _tokenizer_attribute(tokenizer: Any, name: str) -> Any:
    """Return an attribute of the tokenizer, or None if it is missing.

    Only the properties of a known library's tokenizer are run, since those are known to have no side effects.
    """
    try:
        return getattr(tokenizer, name) if _is_library_tokenizer(tokenizer) else inspect.getattr_static(tokenizer, name)
    except own_faults():  # it has no such attribute
        return None


def _closes_a_turn(text: str) -> bool:
    """Return whether a special token's text, such as `<|im_end|>`, suggests that it ends a chat turn."""
    word = text.lower()
    marks_part_of_turn = any(
        part in word for part in ("header", "think", "tool", "vision", "image", "box", "ref", "quad")
    )
    return not marks_part_of_turn and any(ending in word for ending in _END_OF_TURN_WORDS)


def _frozen_output_matrix(framework: Framework, module: Any, vocab_size: int | None) -> Any:
    """Return the model's last matrix with a row for each token, if it is frozen and no adapter trains single tokens."""
    matrix, stack, seen = None, [module], set[int]()
    while stack and vocab_size is not None:
        if id(layer := stack.pop()) in seen or layer is None:
            continue
        seen.add(id(layer))
        parameters, children = framework.contents(layer)
        if "token" in "".join(key for key in children if "adapter" in key or "trainable" in key):
            return None
        for weight in (weight for weight in parameters.values() if weight is not None):
            if len(shape := framework.shape_of(weight) or ()) == 2 and shape[0] == vocab_size:
                matrix = weight
        stack += reversed(children.values())
    return None if matrix is None or matrix.requires_grad else matrix


def _untrained_rows(distances: Any) -> Any:
    """Flag the output rows that were never trained, given each row's distance from the mean row and from zero.

    The rows of tokens that were added later start as the mean of the others, or as zeros.
    """
    if distances is None:
        return None
    from_mean, from_zero = np.asarray(distances, np.float64).reshape(2, -1)
    return np.minimum(from_mean, from_zero) < _UNTRAINED_BELOW * np.median(from_mean)
