"""The MindSpore part of splitting a loss into its terms."""

from collections.abc import Hashable
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.additions import Additions
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.data.losses import SCALINGS
from trainprobe.core.passes.autograd import LEAF
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.data import SOFTMAX_TWICE


class MindSporeGraph:
    """Implements `Graph` on MindSpore's autograd nodes, for splitting a loss into its terms."""

    def node(self, value: Any) -> Any:
        """Return the autograd node that made a tensor, or None for a leaf or a value with no history."""
        node = _compat.grad_node(value) if isinstance(value, ms.Tensor) else None
        return node if node is not None and _compat.sequence_number(node) < LEAF else None

    def number(self, node: Any) -> Hashable:
        """Return an autograd node's sequence number."""
        return int(_compat.sequence_number(node))

    identity = number

    def inputs(self, node: Any) -> list[Any]:
        """Return the nodes that `node` passes gradients to.

        The differentiated function's own arguments are leaves too, but get no gradient, so they are left out.
        """
        nodes = (input_node for input_node, _ in node.next_functions if input_node is not None)
        return [
            input_node for input_node in nodes if not (input_node.is_leaf() and input_node.name().startswith("input_"))
        ]

    def only_scales(self, node: Any) -> bool:
        """Return whether the node's operation only scales, negates or casts its input."""
        return node.name() in ("Mul", "Neg") or (node.name() in SCALINGS and node.next_functions[0][0] is not None)

    def leaf(self, node: Any) -> Hashable | None:
        """Return the id of a leaf node, and None for any other node."""
        return _compat.node_id(node) if node.is_leaf() else None

    def key(self, parameter: Any) -> Hashable:
        """Return the id of the parameter's autograd node, or None if it has none."""
        return None if (node := _compat.grad_node(parameter)) is None else _compat.node_id(node)

    def hides_parameters(self, node: Any) -> bool:
        """Return whether the node is a recomputed cell's, whose parameters get gradients without being its inputs."""
        return "recompute" in node.name().lower()

    def flaw(self, node: Any) -> str | None:
        """Return a message if the node applies a softmax to the result of another softmax, and otherwise None."""
        is_softmax = node.name() in ("Softmax", "LogSoftmax", "LogSoftmaxExt")
        return (
            SOFTMAX_TWICE
            if is_softmax and [input_node.name() for input_node in self.inputs(node)] == ["Softmax"]
            else None
        )

    def snapshot(self, value: Any) -> Any:
        """Return a copy of a tensor without its autograd history, or any other value as it is."""
        with _compat.no_grad():
            return value.copy() if isinstance(value, ms.Tensor) else value


def _is_loss_like(tensor: Any, other: Any) -> bool:
    """Return whether both operands of an addition are single numbers, in an eager, differentiated forward pass."""
    is_number = isinstance(other, int | float) or (type(other) is ms.Tensor and other.size == 1)
    if not is_number or type(tensor) is not ms.Tensor or tensor.size != 1 or not _compat.executor.grad_flag():
        return False
    return not (PAUSE.is_on or _compat.is_tracing() or _compat.in_backward())


ADDITIONS = Additions(patches.TENSOR_SUMS, _is_loss_like, lambda function: function)
