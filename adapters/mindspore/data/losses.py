"""Seeing what a PyNative program differentiates. Its loss cells show the kind and the labels."""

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

_KINDS = {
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
_OPS = {
    **dict.fromkeys(["BiasAdd", "Dense", "Conv2D", "Convolution", "Conv2DExt", "Addmm"], "linear"),
    **dict.fromkeys(["MatMul", "MatMulExt", "BatchMatMul"], "matmul"),
    **dict.fromkeys(["LogSoftmax", "LogSoftmaxExt"], "log_softmax"),
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "Log": "log",
}
_MOVES = {"Reshape", "View", "Squeeze", "ExpandDims", "ExpandDimsView", "Cast", "Contiguous", "Transpose", "Identity"}
SCALINGS = {"Mul", "Muls", "Div", "Divs", "RealDiv", "Cast"}
_DEEPEST, _MOST_NODES = 12, 96


class _CellCall(NamedTuple):
    cell: Any
    prediction: Any
    target: Any
    result: Any


class _Pending(threading.local):
    call: _CellCall | None = None  # the first of a known loss cell in the function under way
    result: Any = None
    arguments: int = 0


class LossWatch:
    def __init__(self, monitor: LossMonitor, access: MindSporeData, undo: ExitStack) -> None:
        self._monitor, self._access, self._pending = monitor, access, _Pending()
        access.patch(partial(patches.LOSS_CALL.apply, self._around_cell))
        access.patch(partial(patches.FORWARD_END.apply, self._around_end))
        undo.callback(patches.BACKWARD.apply(self._around_backward))

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(cell, *args, **kwargs)
        if (
            type(cell) in _KINDS
            and self._pending.call is None
            and self._monitor.due
            and self._access.gives_gradients(cell)
        ):
            given = [one for one in (*args, *kwargs.values())[:2] if isinstance(one, ms.Tensor)]
            if len(given) == 2 and self._access.is_real_pass():
                self._pending.call = _CellCall(cell, given[0], given[1], result)
        return result

    def _around_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _compat.in_backward():  # else it is a recomputed cell's
            self._pending.result, self._pending.arguments = args[2], len(args) - 3 + len(kwargs)
        return call(*args, **kwargs)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        pending = self._pending
        if not _compat.in_backward():
            results, cell, pending.result, pending.call = pending.result, pending.call, None, None
            _, operation, weights, has_aux, given = _compat.backward_call(args)
            losses = list(results[:1] if has_aux else results) if isinstance(results, tuple | list) else [results]
            seeds = given[-1] if getattr(operation, "sens_param", False) and len(given) > pending.arguments else None
            seeds = list(seeds) if isinstance(seeds, tuple | list) else [seeds] * len(losses)
            is_plain = len(seeds) == len(losses) and all(isinstance(loss, ms.Tensor) for loss in losses)
            if self._monitor.due and losses and is_plain and weights is not None:
                others = [one for one in given[1 : pending.arguments] if isinstance(one, ms.Tensor)]
                self._monitor.on_backward(losses, seeds, partial(_inspect, losses[0], cell), others)
        return call(*args)


def _inspect(loss: Any, call: _CellCall | None) -> LossTerm:
    if call is None:
        return _from_graph(_compat.grad_node(loss))
    cell, shape, kind = call.cell, tuple(call.prediction.shape), _KINDS[type(call.cell)]
    reduction = getattr(cell, "reduction", None) or ("sum" if not cell.average else "mean" if cell.reduce else "none")
    term = LossTerm(kind, reduction if reduction in ("mean", "sum") else None, prediction_shape=shape)
    term.averages_labels, term.target = reduction == "mean" and kind != data.KL_DIV, call.target
    term.is_weighted = bool(getattr(cell, "label_smoothing", 0)) or (
        kind not in data.REGRESSION
        and any(isinstance(vars(cell).get(key), ms.Tensor) for key in ("weight", "pos_weight"))
    )
    term.is_alone = term.reduction is not None and _only_scales(_compat.grad_node(loss), _compat.grad_node(call.result))
    term.value = call.result if term.is_alone else None
    term.averaged = math.prod(shape) if reduction == "mean" and kind == data.KL_DIV else 1
    if kind in (data.CROSS_ENTROPY, data.NLL, data.KL_DIV) and shape:
        is_last = kind == data.KL_DIV or isinstance(cell, nn.SoftmaxCrossEntropyWithLogits)
        term.classes, term.ignore_index = (
            shape[-1 if is_last else min(len(shape) - 1, 1)],
            getattr(cell, "ignore_index", None),
        )
        term.needs_distribution = tuple(call.target.shape) == shape and call.target.is_floating_point()
    elif (both := np.broadcast_shapes(shape, call.target.shape)) != shape:
        term.broadcast_shape = both
    term.last_ops = _last_ops(_compat.grad_node(call.prediction)) + ["log_softmax"] * (kind == data.CROSS_ENTROPY)
    term.kind = data.CROSS_ENTROPY if kind == data.NLL and term.last_ops[-1:] == ["log_softmax"] else kind
    return term


def _from_graph(top: Any) -> LossTerm:
    """A loss function that is no cell shows only its last operations."""
    nodes, met = [top] * (top is not None), set[int]()
    for node in nodes:
        if (name := node.name()) == "BCEWithLogitsLoss":
            return LossTerm(data.BCE_WITH_LOGITS, is_alone=False, last_ops=_last_ops(node.next_functions[0][0]))
        if name in ("Sub", "SubExt") and _is_a_log(node.next_functions[1][0]):  # less its logsumexp
            return LossTerm(is_alone=False, last_ops=[*_last_ops(node.next_functions[0][0]), "log_softmax"])
        if name in _OPS and name != "Log":
            return LossTerm(is_alone=False, last_ops=_last_ops(node))
        for before, _ in node.next_functions if len(nodes) < _MOST_NODES else ():
            if before is not None and _compat.node_id(before) not in met:
                met.add(_compat.node_id(before))
                nodes.append(before)
    return LossTerm(is_alone=False)


def _is_a_log(node: Any) -> bool:
    """Of a sum, perhaps with the largest element added back."""
    near = [node, *(before for before, _ in node.next_functions)] if node is not None else []
    logs = (one for one in near if one is not None and one.name() in ("Log", "LogSumExp"))
    return any(one.name() == "LogSumExp" or "Sum" in one.next_functions[0][0].name() for one in logs)


def _only_scales(node: Any, wanted: Any) -> bool:
    for _ in range(_DEEPEST):
        if node is None or wanted is None:
            return False
        if _compat.node_id(node) == _compat.node_id(wanted):
            return True
        before = [one for one, _ in node.next_functions if one is not None and not one.is_leaf()]
        if node.name() not in SCALINGS or len(before) != 1:
            return False
        node = before[0]
    return False


def _last_ops(node: Any) -> list[str]:
    ops: list[str] = []
    for _ in range(_DEEPEST):
        if (
            node is None
            or ((name := node.name()) not in _OPS and name not in _MOVES)
            or ops[:1] in (["linear"], ["matmul"])
        ):
            break
        ops[:0] = [_OPS[name]] if name in _OPS else []
        node = node.next_functions[0][0]
    return ops
