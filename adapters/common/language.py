"""Finding a language model's special tokens, in its configuration and in the program's tokenizer."""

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

_WRAPPERS_DEEP = 4
_NAMES = {
    "start": ("bos_token_id", "bos_id"),
    "ends": ("eos_token_id", "eos_id"),
    "padding": ("pad_token_id", "pad_id"),
}
_CLOSERS = "end", "eot", "eos", "eom", "stop", "return", "</"
_TOKENIZER_LIBRARIES = "transformers", "torchtune", "torchtitan", "megatron", "mindformers", "mindnlp", "litgpt"
_UNTRAINED_BELOW = 0.3  # of the usual distance from the mean row


def language_of(framework: Framework, module: Any, row_distances: Callable[[Any], Lazy[Any]]) -> Language:
    layers = list(_wrapped(framework, module))
    configs = [own[key] for own in map(attributes_of, layers) for key in ("config", "generation_config") if key in own]
    settings = [attributes_of(config) for config in configs]
    settings += [attributes_of(own["text_config"]) for own in settings if "text_config" in own]
    size = next((own["vocab_size"] for own in settings if type(own.get("vocab_size")) is int), None)
    tokenizer = _tokenizer(framework, size)
    ids = {
        key: _ids([*(_setting(tokenizer, name) for name in names), *(own.get(names[0]) for own in settings)])
        for key, names in _NAMES.items()
    }
    closers = [token_id for text, token_id in _added_tokens(tokenizer).items() if _closes_a_turn(text)]
    is_causal = any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for m in layers for kind in type(m).__mro__)
    has_decoder = any(own.get("is_encoder_decoder") is True for own in settings)
    of_transformers = any(type(config).__module__.startswith("transformers.") for config in configs)
    attention = " ".join(str(own.get(ATTENTION_SETTING)) for own in settings)
    head = _frozen_output_rows(framework, module, size)
    return Language(
        start=next(iter(ids["start"]), None),
        ends=tuple(dict.fromkeys([*ids["ends"], *(token for token in closers if token not in ids["padding"][:1])])),
        padding=next(iter(ids["padding"]), None),
        unknown=next(iter(_ids([_setting(tokenizer, "unk_token_id")])), None),
        has_tokenizer=bool(_ids(_setting(tokenizer, name) for name in _NAMES["ends"])),
        shifts_labels=is_causal and of_transformers and not has_decoder,
        has_decoder=has_decoder,
        mask_joins_documents=of_transformers and "flash" not in attention,
        untrained=None if head is None else then(row_distances(head), _untrained),
    )


def _wrapped(framework: Framework, module: Any) -> Iterator[Any]:
    """Yield the module and those that it wraps, as peft's and a value head's do."""
    level = [module]
    for _ in range(_WRAPPERS_DEEP):
        yield from level
        if any("config" in attributes_of(layer) for layer in level):
            return
        level = [
            child for layer in level for child in [*framework.contents(layer)[1].values()][:2] if child is not None
        ]


def _ids(values: Any) -> list[int]:
    listed = [token for value in values for token in (value if isinstance(value, list | tuple) else [value])]
    return [token for token in listed if type(token) is int and token >= 0]


def _tokenizer(framework: Framework, size: int | None) -> Any:
    """Return the nearest whose tokens fit into the model's vocabulary."""
    for _, value in program_objects(framework):
        if any("Tokenizer" in kind.__name__ for kind in type(value).__mro__):
            own_size = _setting(value, "vocab_size")
            fits = size is None or type(own_size) is not int or size // 2 <= own_size <= size
            if fits and _ids(_setting(value, name) for name in _NAMES["ends"]):
                return value
    return None


def _added_tokens(tokenizer: Any) -> dict[str, int]:
    try:
        return dict(tokenizer.get_added_vocab()) if _is_of_a_library(tokenizer) else {}
    except own_faults():  # it has no such method
        return {}


def _is_of_a_library(tokenizer: Any) -> bool:
    return any(str(kind.__module__).partition(".")[0] in _TOKENIZER_LIBRARIES for kind in type(tokenizer).__mro__)


def _setting(tokenizer: Any, name: str) -> Any:
    """Only a library's properties are run. They are known to change nothing."""
    try:
        return getattr(tokenizer, name) if _is_of_a_library(tokenizer) else inspect.getattr_static(tokenizer, name)
    except own_faults():  # it has no such setting
        return None


def _closes_a_turn(text: str) -> bool:
    word = text.lower()
    is_of_a_part = any(part in word for part in ("header", "think", "tool", "vision", "image", "box", "ref", "quad"))
    return not is_of_a_part and any(closer in word for closer in _CLOSERS)


def _frozen_output_rows(framework: Framework, module: Any, size: int | None) -> Any:
    """Return the last matrix with a row for each token, if nothing that belongs to its layer trains."""
    found, stack, seen = None, [module], set[int]()
    while stack and size is not None:
        if id(layer := stack.pop()) in seen or layer is None:
            continue
        seen.add(id(layer))
        parameters, children = framework.contents(layer)
        if "token" in "".join(key for key in children if "adapter" in key or "trainable" in key):
            return None
        for weight in (weight for weight in parameters.values() if weight is not None):
            if len(shape := framework.shape_of(weight) or ()) == 2 and shape[0] == size:
                found = weight
        stack += reversed(children.values())
    return None if found is None or found.requires_grad else found


def _untrained(distances: Any) -> Any:
    """Rows that were added later are the mean of the others, or zeros."""
    if distances is None:
        return None
    from_mean, from_zero = np.asarray(distances, np.float64).reshape(2, -1)
    return np.minimum(from_mean, from_zero) < _UNTRAINED_BELOW * np.median(from_mean)
