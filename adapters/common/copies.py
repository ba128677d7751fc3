"""Finds the program's copies of a model's weights (EMA, reference and rollout models) and its learning-rate scheduler.

The names of the variables that hold a copy show what it is for.
"""

import re
from collections.abc import Sequence
from typing import Any

from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.variables import Path, attributes_of, program_objects
from trainprobe.core.monitors.copies import Copy, Holdings
from trainprobe.core.parameters import ParameterList
from trainprobe.core.schema.model import EMA, REFERENCE, ROLLOUT, TIED

_ROLES = {
    EMA: re.compile(r"\b(ema|shadow|polyak|average|momentum (encoder|model|net))\b"),
    REFERENCE: re.compile(r"\b(ref|reference|teacher)\b"),
    ROLLOUT: re.compile(
        r"\b(rollout|sampler|sampling|behaviou?r|inference|vllm|engine|old (policy|model|actor)|(policy|pi) old)\b"
    ),
}
# An object with such a word in its name is a snapshot, the model itself, or an average of something other than weights.
_OTHER_PURPOSES = re.compile(
    r"\b(ckpt|checkpoint|best|backup|collected|stored|saved|loaded|source|online|grads?|gradients?|fisher)\b"
)
_COMPARED_WEIGHTS, _MAX_COPIES, _MAX_TENSORS = 3, 8, 100_000

_NamedTensors = list[tuple[str, Any]]


def holdings(framework: Framework, params: ParameterList, optimizer: Any) -> Holdings:
    """Search the program's variables for copies of the weights, and for the learning-rate scheduler's step count."""
    all_weights = [(fqn.name, weight) for fqn, weight in zip(params.fqns, params.parameters, strict=False)]
    trained = [
        pair
        for pair, fqn in zip(all_weights, params.fqns, strict=False)
        if fqn.group is not None and pair[1].requires_grad
    ]
    matrices = [pair for pair in trained if len(framework.shape_of(pair[1]) or ()) > 1]
    compared = [
        matrices[i]
        for i in sorted({k * (len(matrices) - 1) // (_COMPARED_WEIGHTS - 1) for k in range(_COMPARED_WEIGHTS)})
        if matrices
    ]
    copies, seen, scheduler_steps = list[Copy](), set[tuple[str, int]](), list[Any]()
    optimizer_ids = set(map(id, framework.members_of(optimizer))) if optimizer is not None else set()
    for path, value in program_objects(framework):
        if type(count := (attributes := attributes_of(value)).get("last_epoch")) is int and _schedules_one_of(
            attributes, optimizer_ids
        ):
            scheduler_steps.append(count)
        if framework.is_module(value) and not any(copy.role == TIED for copy in copies):
            copies += _untied_output_layer(
                framework, value, attributes, {id(weight): name for name, weight in all_weights}
            )
        if not compared or len(copies) >= _MAX_COPIES or (role := _role_from_names(path, value)) is None:
            continue
        tensors = _named_tensors_in(framework, value)
        pairs = [(weight, _counterpart(name, weight, tensors, (trained, all_weights))) for name, weight in compared]
        # a whole model, and not just one layer of it
        is_whole = len({id(counterpart) for _, counterpart in pairs if counterpart is not None}) == len(pairs)
        if is_whole and (role, id(pairs[0][1])) not in seen:
            seen.add((role, id(pairs[0][1])))
            is_alias = all(weight is counterpart for weight, counterpart in pairs)
            # With its adapters (LoRA) switched off, a model is its own reference. A module may also hold the model as a
            # child.
            if not is_alias or (len(trained) == len(all_weights) and _role_from_names(path[-1:], None) == role):
                copies.append(Copy(".".join(path).removeprefix("self."), role, compared[0][0], pairs))
    return Holdings(copies, next(iter(scheduler_steps), None))


def _schedules_one_of(scheduler_attributes: dict[str, Any], optimizer_ids: set[int]) -> bool:
    """Return whether a scheduler, given by its attributes, drives one of these optimizers or a wrapper of one."""
    optimizer = scheduler_attributes.get("optimizer")
    return id(optimizer) in optimizer_ids or id(attributes_of(optimizer).get("optimizer")) in optimizer_ids


def _role_from_names(path: Path, value: Any) -> str | None:
    """Return the role (EMA, reference or rollout) that an object's names suggest, or None.

    The last two names of its path count, as in `ema.shadow_params`, and so does the name of its class.
    """
    for text in (*reversed(path[-2:]), type(value).__name__):
        for role, pattern in _ROLES.items():
            if pattern.search(_split_into_words(text)):
                return None if _OTHER_PURPOSES.search(_split_into_words(" ".join(path))) else role
    return None


def _split_into_words(name: str) -> str:
    """Turn a snake_case or CamelCase name into lowercase words with spaces between them."""
    return re.sub(r"[^a-z]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def _named_tensors_in(framework: Framework, value: Any) -> _NamedTensors:
    """Return the (name, tensor) pairs of a module, dict, list or tuple. A tensor without a name gets ""."""
    if framework.is_module(value):
        return _named_weights(framework, value)
    if issubclass(type(value), dict):
        pairs = [(key if type(key) is str else "", inner) for key, inner in dict.items(value)]
    else:
        pairs = [("", inner) for inner in value[:_MAX_TENSORS]] if type(value) in (list, tuple) else []
    return [pair for pair in pairs if issubclass(type(pair[1]), framework.tensor_type)]


def _named_weights(framework: Framework, root: Any) -> _NamedTensors:
    """Return each parameter of `root` and its descendants once, with its dotted name."""
    weights_by_id, stack, seen = dict[int, tuple[str, Any]](), [("", root)], set[int]()
    while stack:
        prefix, module = stack.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            parameters, children = framework.contents(module)
            for name, weight in parameters.items():
                weights_by_id.update(
                    {} if weight is None or id(weight) in weights_by_id else {id(weight): (prefix + name, weight)}
                )
            stack += [(f"{prefix}{name}.", child) for name, child in reversed(children.items())]
    return [*weights_by_id.values()]


def _counterpart(name: str, weight: Any, candidates: _NamedTensors, weight_lists: Sequence[_NamedTensors]) -> Any:
    """Return the tensor among `candidates` that is the copy of `weight`, or None.

    Match by the end of the name, or else by the order among the tensors of the same shape.
    """
    same_shape = [pair for pair in candidates if pair[1].shape == weight.shape]
    same_name = [
        tensor
        for candidate_name, tensor in same_shape
        if candidate_name and (f".{candidate_name}".endswith(f".{name}") or name.endswith(f".{candidate_name}"))
    ]
    if same_name:
        return same_name[0] if len(same_name) == 1 else None
    for weights in ([tensor for _, tensor in listed if tensor.shape == weight.shape] for listed in weight_lists):
        if len(weights) == len(same_shape):
            return same_shape[[tensor is weight for tensor in weights].index(True)][1]
    return None


def _untied_output_layer(
    framework: Framework, module: Any, attributes: dict[str, Any], names_by_id: dict[int, str]
) -> list[Copy]:
    """Return the output layer as a `Copy` of the embedding, if the config says to tie them and they are not tied."""
    if attributes_of(attributes.get("config")).get("tie_word_embeddings") is not True:
        return []
    try:
        embedding, head = module.get_input_embeddings().weight, module.get_output_embeddings().weight
    except (AttributeError, NotImplementedError):  # it has no such layer
        return []
    if embedding is head or id(head) not in names_by_id or embedding.shape != head.shape:
        return []
    is_trained = embedding.requires_grad or head.requires_grad
    return [Copy(names_by_id[id(head)], TIED, names_by_id.get(id(embedding), ""), [(embedding, head)])] * is_trained
