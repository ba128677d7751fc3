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
_OF_ONE_NUMBER = RESHAPES | SCALINGS | {"NegBackward0", "MeanBackward0", "SumBackward0"}


class TorchGraph:
    def node(self, value: Any) -> Any:
        return getattr(value, "grad_fn", None)

    def number(self, node: Any) -> Hashable:
        return int(_compat.sequence_number(node))

    def identity(self, node: Any) -> Hashable:
        return id(node)

    def inputs(self, node: Any) -> list[Any]:
        return [before for before, _ in node.next_functions if before is not None]

    def only_scales(self, node: Any) -> bool:
        """A number over the sum is no multiple of it."""
        name = node.name()
        return name in _OF_ONE_NUMBER and (name[:3] != "Div" or node.next_functions[0][0] is not None)

    def leaf(self, node: Any) -> Hashable | None:
        return id(node.variable) if hasattr(node, "variable") else None

    def key(self, parameter: Any) -> Hashable:
        return id(parameter)

    def hides_parameters(self, node: Any) -> bool:
        """All results of a compiled function share one node, whatever each depends on."""
        return "Checkpoint" in node.name() or "CompiledFunction" in node.name()

    def flaw(self, node: Any) -> str | None:
        try:
            return flaw_of(node)
        except Unsupported:  # this version does not show its nodes' shapes
            return None

    def snapshot(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        with _compat.without_function_modes(), _compat.without_dispatch_modes():
            return value.detach().clone()


def _is_loss_like(tensor: Any, other: Any) -> bool:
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


_compat.never_compile(_is_loss_like)
_compat.never_compile(call_inherited)
_compat.never_compile(Additions.around)
ADDITIONS = Additions(patches.TENSOR_SUMS, _is_loss_like, _compat.disable)
