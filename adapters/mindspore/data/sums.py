"""MindSpore's side of splitting a loss into its terms."""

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
    def node(self, value: Any) -> Any:
        node = _compat.grad_node(value) if isinstance(value, ms.Tensor) else None
        return node if node is not None and _compat.sequence_number(node) < LEAF else None

    def number(self, node: Any) -> Hashable:
        return int(_compat.sequence_number(node))

    identity = number

    def inputs(self, node: Any) -> list[Any]:
        """The function's own arguments are leaves too, but get no gradient."""
        nodes = (before for before, _ in node.next_functions if before is not None)
        return [before for before in nodes if not (before.is_leaf() and before.name().startswith("input_"))]

    def only_scales(self, node: Any) -> bool:
        return node.name() in ("Mul", "Neg") or (node.name() in SCALINGS and node.next_functions[0][0] is not None)

    def leaf(self, node: Any) -> Hashable | None:
        return _compat.node_id(node) if node.is_leaf() else None

    def key(self, parameter: Any) -> Hashable:
        return None if (node := _compat.grad_node(parameter)) is None else _compat.node_id(node)

    def hides_parameters(self, node: Any) -> bool:
        return "recompute" in node.name().lower()

    def flaw(self, node: Any) -> str | None:
        is_softmax = node.name() in ("Softmax", "LogSoftmax", "LogSoftmaxExt")
        return SOFTMAX_TWICE if is_softmax and [before.name() for before in self.inputs(node)] == ["Softmax"] else None

    def snapshot(self, value: Any) -> Any:
        with _compat.no_grad():
            return value.copy() if isinstance(value, ms.Tensor) else value


def _is_loss_like(tensor: Any, other: Any) -> bool:
    is_number = isinstance(other, int | float) or (type(other) is ms.Tensor and other.size == 1)
    if not is_number or type(tensor) is not ms.Tensor or tensor.size != 1 or not _compat.executor.grad_flag():
        return False
    return not (PAUSE.is_on or _compat.is_tracing() or _compat.in_backward())


ADDITIONS = Additions(patches.TENSOR_SUMS, _is_loss_like, lambda function: function)
