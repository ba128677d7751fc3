"""PyTorch's side of splitting a loss into its terms."""

from collections.abc import Hashable
from typing import Any

import torch

from trainprobe.adapters.common.additions import Additions
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.data.terms import RESHAPES, SCALINGS, flaw_of
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.core.errors import Unsupported
from trainprobe.core.patch import call_inherited
from trainprobe.core.pause import PAUSE

_PLAIN = torch.Tensor, torch.nn.Parameter
_SCALE_ONLY_NODES = RESHAPES | SCALINGS | {"NegBackward0", "MeanBackward0", "SumBackward0"}


class TorchGraph:
    """Reads PyTorch's autograd graph, so that a loss can be split into its terms."""

    def node(self, value: Any) -> Any:
        """Return the autograd node that produced `value`, or None."""
        return getattr(value, "grad_fn", None)

    def number(self, node: Any) -> Hashable:
        """Return the node's sequence number, which is unique within the thread that created it."""
        return int(_compat.sequence_number(node))

    def identity(self, node: Any) -> Hashable:
        """Return a key that tells a live node from those of all threads."""
        return id(node)

    def inputs(self, node: Any) -> list[Any]:
        """Return the nodes to which `node` passes gradients."""
        return [input_node for input_node, _ in node.next_functions if input_node is not None]

    def only_scales(self, node: Any) -> bool:
        """Return whether the node only reshapes, reduces, negates or scales its input.

        A constant divided by the input does not count, since that is no multiple of the input.
        """
        name = node.name()
        return name in _SCALE_ONLY_NODES and (name[:3] != "Div" or node.next_functions[0][0] is not None)

    def leaf(self, node: Any) -> Hashable | None:
        """Return the id of the leaf tensor whose gradient the node accumulates, or None for any other node."""
        return id(node.variable) if hasattr(node, "variable") else None

    def key(self, parameter: Any) -> Hashable:
        """Return the key by which `leaf` identifies this parameter."""
        return id(parameter)

    def hides_parameters(self, node: Any) -> bool:
        """Return whether the graph does not show which parameters the node depends on.

        That holds for a checkpoint, and for a compiled function, all of whose results share one node.
        """
        return "Checkpoint" in node.name() or "CompiledFunction" in node.name()

    def flaw(self, node: Any) -> str | None:
        """Describe a likely mistake in the node's operation, such as a softmax applied twice, or return None."""
        try:
            return flaw_of(node)
        except Unsupported:  # this version does not show its nodes' shapes
            return None

    def snapshot(self, value: Any) -> Any:
        """Return a detached copy of a tensor, and any other value unchanged."""
        if not isinstance(value, torch.Tensor):
            return value
        with _compat.without_function_modes(), _compat.without_dispatch_modes():
            return value.detach().clone()


def _is_sum_of_losses(tensor: Any, other: Any) -> bool:
    """Return whether the operands of a `+` or `-` look like terms of a loss in the program's own pass.

    Both must be scalars, at least one must have an autograd history, and neither may be a trainable leaf.
    """
    if type(tensor) not in _PLAIN or (type(other) not in _PLAIN and not isinstance(other, int | float)):
        return False
    with _compat.without_function_modes():
        if tensor.numel() != 1 or (type(other) in _PLAIN and other.numel() != 1):
            return False
        has_history = tensor.grad_fn is not None or getattr(other, "grad_fn", None) is not None
        is_leaf = (tensor.requires_grad and tensor.is_leaf) or (
            getattr(other, "requires_grad", False) and other.is_leaf
        )
    return has_history and not is_leaf and not PAUSE.is_on and _compat.is_first_run() and not capturing()


_compat.never_compile(_is_sum_of_losses)
_compat.never_compile(call_inherited)
_compat.never_compile(Additions.around)
ADDITIONS = Additions(patches.TENSOR_SUMS, _is_sum_of_losses, _compat.disable)
