"""Observes the loss that a PyNative program differentiates. Its loss cells show the kind of loss and the labels."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import nn

from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.data.access import MindSporeData
from trainprobe.core.data.term import LossTerm
from trainprobe.core.monitors.loss import LossMonitor
from trainprobe.core.schema import data

_LOSS_KINDS = {
    nn.CrossEntropyLoss: data.CROSS_ENTROPY,
    nn.SoftmaxCrossEntropyWithLogits: data.CROSS_ENTROPY,
    nn.NLLLoss: data.NLL,
    nn.KLDivLoss: data.KL_DIV,
    nn.BCELoss: data.BCE,
    nn.BCEWithLogitsLoss: data.BCE_WITH_LOGITS,
    nn.MSELoss: data.MSE,
    nn.L1Loss: data.L1,
    nn.MAELoss: data.L1,
    nn.SmoothL1Loss: "smooth_l1",
    nn.HuberLoss: "huber",
}
_OPERATION_NAMES = {
    **dict.fromkeys(["BiasAdd", "Dense", "Conv2D", "Convolution", "Conv2DExt", "Addmm"], "linear"),
    **dict.fromkeys(["MatMul", "MatMulExt", "BatchMatMul"], "matmul"),
    **dict.fromkeys(["LogSoftmax", "LogSoftmaxExt"], "log_softmax"),
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "Log": "log",
}
_PASS_THROUGH_OPS = {
    "Reshape",
    "View",
    "Squeeze",
    "ExpandDims",
    "ExpandDimsView",
    "Cast",
    "Contiguous",
    "Transpose",
    "Identity",
}
SCALINGS = {"Mul", "Muls", "Div", "Divs", "RealDiv", "Cast"}
_MAX_DEPTH, _MAX_NODES = 12, 96


class _LossCellCall(NamedTuple):
    """One call of a loss cell, with its inputs and its result."""

    cell: Any
    prediction: Any
    target: Any
    result: Any


class _PendingForward(threading.local):
    """What this thread's latest forward pass has left for its backward pass to report."""

    call: _LossCellCall | None = None  # the first call of a known loss cell in the differentiated function
    result: Any = None
    argument_count: int = 0


class LossWatch:
    """Reports each loss that is differentiated to the `loss` monitor."""

    def __init__(self, monitor: LossMonitor, access: MindSporeData, undo: ExitStack) -> None:
        self._monitor, self._access, self._pending = monitor, access, _PendingForward()
        access.patch(partial(patches.LOSS_CALL.apply, self._around_loss_cell))
        access.patch(partial(patches.FORWARD_END.apply, self._around_forward_end))
        undo.callback(patches.BACKWARD.apply(self._around_backward))

    def _around_loss_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted loss cell, and keep its inputs and result if it is the first of a training pass."""
        result = call(cell, *args, **kwargs)
        if (
            type(cell) in _LOSS_KINDS
            and self._pending.call is None
            and self._monitor.due
            and self._access.gives_gradients(cell)
        ):
            tensors = [argument for argument in (*args, *kwargs.values())[:2] if isinstance(argument, ms.Tensor)]
            if len(tensors) == 2 and self._access.is_real_pass():
                self._pending.call = _LossCellCall(cell, tensors[0], tensors[1], result)
        return result

    def _around_forward_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keep the result and the argument count of the differentiated function, as its forward pass ends."""
        if not _compat.in_backward():  # otherwise this is the forward pass of a recomputed cell
            self._pending.result, self._pending.argument_count = args[2], len(args) - 3 + len(kwargs)
        return call(*args, **kwargs)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Report the losses and their initial gradients to the monitor, and then run the intercepted backward pass."""
        pending = self._pending
        if not _compat.in_backward():
            results, loss_call, pending.result, pending.call = pending.result, pending.call, None, None
            _, operation, weights, has_aux, call_args = _compat.backward_call(args)
            losses = list(results[:1] if has_aux else results) if isinstance(results, tuple | list) else [results]
            seeds = (
                call_args[-1]
                if getattr(operation, "sens_param", False) and len(call_args) > pending.argument_count
                else None
            )
            seeds = list(seeds) if isinstance(seeds, tuple | list) else [seeds] * len(losses)
            is_plain = len(seeds) == len(losses) and all(isinstance(loss, ms.Tensor) for loss in losses)
            if self._monitor.due and losses and is_plain and weights is not None:
                other_inputs = [
                    argument for argument in call_args[1 : pending.argument_count] if isinstance(argument, ms.Tensor)
                ]
                self._monitor.on_backward(losses, seeds, partial(_describe_loss, losses[0], loss_call), other_inputs)
        return call(*args)


def _describe_loss(loss: Any, call: _LossCellCall | None) -> LossTerm:
    """Describe a loss's kind, reduction, labels and last operations, from its loss cell or its autograd graph."""
    if call is None:
        return _describe_loss_from_graph(_compat.grad_node(loss))
    cell, shape, kind = call.cell, tuple(call.prediction.shape), _LOSS_KINDS[type(call.cell)]
    reduction = getattr(cell, "reduction", None) or ("sum" if not cell.average else "mean" if cell.reduce else "none")
    term = LossTerm(kind, reduction if reduction in ("mean", "sum") else None, prediction_shape=shape)
    term.averages_labels, term.target = reduction == "mean" and kind != data.KL_DIV, call.target
    term.is_weighted = bool(getattr(cell, "label_smoothing", 0)) or (
        kind not in data.REGRESSION
        and any(isinstance(vars(cell).get(key), ms.Tensor) for key in ("weight", "pos_weight"))
    )
    term.is_alone = term.reduction is not None and _is_scaled_copy_of(
        _compat.grad_node(loss), _compat.grad_node(call.result)
    )
    term.value = call.result if term.is_alone else None
    term.averaged = math.prod(shape) if reduction == "mean" and kind == data.KL_DIV else 1
    if kind in (data.CROSS_ENTROPY, data.NLL, data.KL_DIV) and shape:
        classes_are_last = kind == data.KL_DIV or isinstance(cell, nn.SoftmaxCrossEntropyWithLogits)
        term.classes, term.ignore_index = (
            shape[-1 if classes_are_last else min(len(shape) - 1, 1)],
            getattr(cell, "ignore_index", None),
        )
        term.needs_distribution = tuple(call.target.shape) == shape and call.target.is_floating_point()
    elif (broadcast_shape := np.broadcast_shapes(shape, call.target.shape)) != shape:
        term.broadcast_shape = broadcast_shape
    term.last_ops = _last_ops(_compat.grad_node(call.prediction)) + ["log_softmax"] * (kind == data.CROSS_ENTROPY)
    term.kind = data.CROSS_ENTROPY if kind == data.NLL and term.last_ops[-1:] == ["log_softmax"] else kind
    return term


def _describe_loss_from_graph(loss_node: Any) -> LossTerm:
    """Describe a loss that no loss cell computed, from the last operations that its autograd graph shows."""
    nodes, seen_ids = [loss_node] * (loss_node is not None), set[int]()
    for node in nodes:
        if (name := node.name()) == "BCEWithLogitsLoss":
            return LossTerm(data.BCE_WITH_LOGITS, is_alone=False, last_ops=_last_ops(node.next_functions[0][0]))
        if name in ("Sub", "SubExt") and _is_logsumexp(node.next_functions[1][0]):  # logits minus their logsumexp
            return LossTerm(is_alone=False, last_ops=[*_last_ops(node.next_functions[0][0]), "log_softmax"])
        if name in _OPERATION_NAMES and name != "Log":
            return LossTerm(is_alone=False, last_ops=_last_ops(node))
        for input_node, _ in node.next_functions if len(nodes) < _MAX_NODES else ():
            if input_node is not None and _compat.node_id(input_node) not in seen_ids:
                seen_ids.add(_compat.node_id(input_node))
                nodes.append(input_node)
    return LossTerm(is_alone=False)


def _is_logsumexp(node: Any) -> bool:
    """Return whether an autograd node computes the log of a sum, perhaps with the largest element added back."""
    nearby = [node, *(input_node for input_node, _ in node.next_functions)] if node is not None else []
    logs = (candidate for candidate in nearby if candidate is not None and candidate.name() in ("Log", "LogSumExp"))
    return any(candidate.name() == "LogSumExp" or "Sum" in candidate.next_functions[0][0].name() for candidate in logs)


def _is_scaled_copy_of(node: Any, source: Any) -> bool:
    """Return whether the autograd node `node` is `source`, or follows from it only by scaling and casts."""
    for _ in range(_MAX_DEPTH):
        if node is None or source is None:
            return False
        if _compat.node_id(node) == _compat.node_id(source):
            return True
        inputs = [
            input_node for input_node, _ in node.next_functions if input_node is not None and not input_node.is_leaf()
        ]
        if node.name() not in SCALINGS or len(inputs) != 1:
            return False
        node = inputs[0]
    return False


def _last_ops(node: Any) -> list[str]:
    """Return the names of the operations that led to an autograd node, from the last linear layer or matmul on."""
    ops: list[str] = []
    for _ in range(_MAX_DEPTH):
        if (
            node is None
            or ((name := node.name()) not in _OPERATION_NAMES and name not in _PASS_THROUGH_OPS)
            or ops[:1] in (["linear"], ["matmul"])
        ):
            break
        ops[:0] = [_OPERATION_NAMES[name]] if name in _OPERATION_NAMES else []
        node = node.next_functions[0][0]
    return ops
