"""Pairs the gradients that a PyNative backward pass returns with their parameters."""

from typing import Any


def paired(weights: Any, result: Any) -> list[tuple[Any, Any]]:
    """Return the (weight, gradient) pairs in the result of a backward pass.

    The result may start with the gradients of inputs, and with `return_ids` each gradient has a name before it.
    """
    if not isinstance(weights, tuple | list):
        weights, result = [weights], result[-1:] if isinstance(result, tuple) else [result]
    elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], tuple) and not _is_named(result[1]):
        result = result[1]
    gradients = (gradient[1] if _is_named(gradient) else gradient for gradient in result)
    return list(zip(weights, gradients, strict=True)) if len(weights) else []


def _is_named(gradient: Any) -> bool:
    """Return whether `gradient` is a (name, gradient) pair, as `return_ids` gives."""
    return isinstance(gradient, tuple) and len(gradient) == 2 and isinstance(gradient[0], str)
