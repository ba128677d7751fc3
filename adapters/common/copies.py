"""Finding the copies of a model's weights that the program holds, and its schedulers. Names show what each is for."""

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
# What has such a word in its name is a snapshot, the model itself, or an average of something else.
_OTHER_PURPOSES = re.compile(
    r"\b(ckpt|checkpoint|best|backup|collected|stored|saved|loaded|source|online|grads?|gradients?|fisher)\b"
)
_WITNESSES, _MOST_COPIES, _MOST_TENSORS = 3, 8, 100_000

_Named = list[tuple[str, Any]]


def holdings(framework: Framework, params: ParameterList, optimizer: Any) -> Holdings:
    everything = [(fqn.name, weight) for fqn, weight in zip(params.fqns, params.parameters, strict=False)]
    trained = [
        pair
        for pair, fqn in zip(everything, params.fqns, strict=False)
        if fqn.group is not None and pair[1].requires_grad
    ]
    matrices = [pair for pair in trained if len(framework.shape_of(pair[1]) or ()) > 1]
    witnesses = [
        matrices[i]
        for i in sorted({k * (len(matrices) - 1) // (_WITNESSES - 1) for k in range(_WITNESSES)})
        if matrices
    ]
    copies, taken, schedulers = list[Copy](), set[tuple[str, int]](), list[Any]()
    members = set(map(id, framework.members_of(optimizer))) if optimizer is not None else set()
    for path, value in program_objects(framework):
        if type(count := (own := attributes_of(value)).get("last_epoch")) is int and _is_for(own, members):
            schedulers.append(count)
        if framework.is_module(value) and not any(copy.role == TIED for copy in copies):
            copies += _untied(framework, value, own, {id(weight): name for name, weight in everything})
        if not witnesses or len(copies) >= _MOST_COPIES or (role := _role(path, value)) is None:
            continue
        tensors = _tensors_in(framework, value)
        pairs = [(weight, _counterpart(name, weight, tensors, (trained, everything))) for name, weight in witnesses]
        is_whole = len({id(other) for _, other in pairs if other is not None}) == len(pairs)  # and not one layer of it
        if is_whole and (role, id(pairs[0][1])) not in taken:
            taken.add((role, id(pairs[0][1])))
            is_alias = all(weight is other for weight, other in pairs)
            # With adapters switched off, a model is its own reference. A module may also have the model as a part.
            if not is_alias or (len(trained) == len(everything) and _role(path[-1:], None) == role):
                copies.append(Copy(".".join(path).removeprefix("self."), role, witnesses[0][0], pairs))
    return Holdings(copies, next(iter(schedulers), None))


def _is_for(scheduler: dict[str, Any], members: set[int]) -> bool:
    optimizer = scheduler.get("optimizer")
    return id(optimizer) in members or id(attributes_of(optimizer).get("optimizer")) in members


def _role(path: Path, value: Any) -> str | None:
    """The last two names count, as in `ema.shadow_params`, and the class of a module."""
    for text in (*reversed(path[-2:]), type(value).__name__):
        for role, pattern in _ROLES.items():
            if pattern.search(_words(text)):
                return None if _OTHER_PURPOSES.search(_words(" ".join(path))) else role
    return None


def _words(name: str) -> str:
    return re.sub(r"[^a-z]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def _tensors_in(framework: Framework, value: Any) -> _Named:
    if framework.is_module(value):
        return _weights(framework, value)
    if issubclass(type(value), dict):
        pairs = [(key if type(key) is str else "", inner) for key, inner in dict.items(value)]
    else:
        pairs = [("", inner) for inner in value[:_MOST_TENSORS]] if type(value) in (list, tuple) else []
    return [pair for pair in pairs if issubclass(type(pair[1]), framework.tensor_type)]


def _weights(framework: Framework, root: Any) -> _Named:
    found, stack, seen = dict[int, tuple[str, Any]](), [("", root)], set[int]()
    while stack:
        prefix, module = stack.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            parameters, children = framework.contents(module)
            for name, weight in parameters.items():
                found.update({} if weight is None or id(weight) in found else {id(weight): (prefix + name, weight)})
            stack += [(f"{prefix}{name}.", child) for name, child in reversed(children.items())]
    return [*found.values()]


def _counterpart(name: str, weight: Any, tensors: _Named, lists: Sequence[_Named]) -> Any:
    """Match by the end of the name, or else by the order among the tensors of that shape."""
    alike = [pair for pair in tensors if pair[1].shape == weight.shape]
    named = [other for own, other in alike if own and (f".{own}".endswith(f".{name}") or name.endswith(f".{own}"))]
    if named:
        return named[0] if len(named) == 1 else None
    for ours in ([other for _, other in listed if other.shape == weight.shape] for listed in lists):
        if len(ours) == len(alike):
            return alike[[other is weight for other in ours].index(True)][1]
    return None


def _untied(framework: Framework, module: Any, own: dict[str, Any], names: dict[int, str]) -> list[Copy]:
    """Return the output layer of a model that is set to share its embedding, and does not."""
    if attributes_of(own.get("config")).get("tie_word_embeddings") is not True:
        return []
    try:
        embedding, head = module.get_input_embeddings().weight, module.get_output_embeddings().weight
    except (AttributeError, NotImplementedError):  # it has no such layer
        return []
    if embedding is head or id(head) not in names or embedding.shape != head.shape:
        return []
    is_trained = embedding.requires_grad or head.requires_grad
    return [Copy(names[id(head)], TIED, names.get(id(embedding), ""), [(embedding, head)])] * is_trained
