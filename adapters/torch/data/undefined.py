"""Finds the operation in a loss that has made it NaN or Inf, from what its nodes have saved for the backward pass."""

import contextlib
from typing import Any

import torch

from trainprobe.adapters.torch._compat import result_shape, saved_tensor
from trainprobe.core.errors import Unsupported

_LAYERS = ("Addmm", "Convolution", "Mm", "Bmm", "Linear", "Embedding")  # where the loss ends and the model begins
_MAX_NODES = 96


def undefined_operation(loss: Any) -> str | None:
    """Describe the operation that made a loss NaN or Inf, such as "the log of 0", or return None.

    It is the earliest one that was given finite values outside its domain. Only CPU tensors are looked at.
    """
    nodes, description = [loss.grad_fn], None
    for node in nodes:
        if node is not None and not (name := node.name()).startswith(_LAYERS):
            with contextlib.suppress(Unsupported):
                description = _describe_fault(node, name.partition("Backward")[0]) or description
            inputs = (
                input_node
                for input_node, _ in node.next_functions
                if input_node is not None and input_node not in nodes
            )
            nodes += inputs if len(nodes) < _MAX_NODES else ()
    return description


def _operand(node: Any, name: str) -> Any:
    """Return the tensor that a node saved under `name`, or an empty one unless it is plain, real and on the CPU."""
    tensor = saved_tensor(node, name)
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return tensor.detach() if is_plain and not tensor.is_complex() else torch.empty(0)


def _describe_fault(node: Any, name: str) -> str | None:
    """Describe how the node's operation `name` produced NaN or Inf, or return None if it shows no cause."""
    if name in ("Log", "Log2", "Log10"):
        operand = _operand(node, "self")
        return (
            "the log of a negative number" if (operand < 0).any() else "the log of 0" if (operand == 0).any() else None
        )
    if name == "Div" and (_operand(node, "other") == 0).any():
        return "a division by 0"
    if name == "Reciprocal" and _operand(node, "result").isinf().any():
        return "a division by 0"
    if name == "Exp" and _operand(node, "result").isinf().any():
        return "an exp that overflows"
    if name == "Sqrt" and _operand(node, "result").isnan().any():
        return "a square root that is NaN"
    if name == "Mean" and 0 in result_shape(*node.next_functions[0]):
        return "a mean of no elements"
    if name in ("Std", "Var") and _operand(node, "self").numel() == 1:
        return "the variance of one element"
    if name == "CtcLoss" and _operand(node, "result0").isinf().any():
        return "a CTC target that needs more frames than the input has"
    constants = ["pos_weight"] if name == "BinaryCrossEntropyWithLogits" else []
    if name in ("Mul", "Div"):
        constants = [key for key, edge in zip(("self", "other"), node.next_functions, strict=False) if edge[0] is None]
    has_nonfinite_constant = any(not _operand(node, key).isfinite().all() for key in constants)
    return "a weight or factor that is itself NaN or Inf" if has_nonfinite_constant else None
