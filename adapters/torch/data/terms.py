"""Reading a loss's kind and labels from the last few nodes of its autograd graph."""

import math
from typing import Any

from trainprobe.adapters.torch._compat import result_shape, saved_option, saved_tensor
from trainprobe.core.data.term import LossTerm
from trainprobe.core.schema import data

Edge = tuple[Any, int]

_LOSS_KINDS = {
    **dict.fromkeys(["NllLossBackward0", "NllLoss2DBackward0"], data.NLL),
    "BinaryCrossEntropyBackward0": data.BCE,
    "BinaryCrossEntropyWithLogitsBackward0": data.BCE_WITH_LOGITS,
    "MseLossBackward0": data.MSE,
    "SmoothL1LossBackward0": "smooth_l1",
    "HuberLossBackward0": "huber",
}
_OP_LABELS = {
    **dict.fromkeys(["AddmmBackward0", "ConvolutionBackward0", "LinearBackward0", "AddmvBackward0"], "linear"),
    **dict.fromkeys(["MmBackward0", "BmmBackward0", "MvBackward0"], "matmul"),
    "SoftmaxBackward0": "softmax",
    "LogSoftmaxBackward0": "log_softmax",
    "SigmoidBackward0": "sigmoid",
    "TanhBackward0": "tanh",
    "ReluBackward0": "relu",
    "LogBackward0": "log",
}
RESHAPES = frozenset(
    f"{name}Backward{overload}"
    for name in ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")
    for overload in range(3)
)
_REARRANGEMENTS = RESHAPES | {f"{name}Backward0" for name in ("Transpose", "T", "Permute", "Slice", "Select", "Index")}
_REDUCTIONS = {"MeanBackward0": "mean", "MeanBackward1": "mean", "SumBackward0": "sum", "SumBackward1": "sum"}
SCALINGS = frozenset({"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1"})
_ERROR_LOSS_KINDS = {"PowBackward0": data.MSE, "AbsBackward0": data.L1, "MulBackward0": data.MSE}
_PAIRWISE_OPS = (
    "Min",
    "Amin",
    "Topk",
    "Exp",
    "Logsumexp",
    "Where",
)  # as in nearest-neighbour, kernel and quantile losses
_ELEMENTWISE = "AddB", "SubB", "Rsub", "MulB", "DivB", "Neg", "LogSigmoid", "Softplus", "Relu", "Clamp"
_MAX_DEPTH, _MAX_NODES, _MIN_SUMMED_ELEMENTS = 12, 24, 8


def inspect(loss: Any) -> LossTerm:
    """Return a loss's kind, reduction, scaling and labels, as read from the last nodes of its autograd graph."""
    term, node = LossTerm(), loss.grad_fn
    for _ in range(_MAX_DEPTH):
        if node is None:
            return term
        name, edges = node.name(), node.next_functions
        if name in _LOSS_KINDS:
            _read_builtin_loss(term, node, name)
            return term
        if name == "CompiledFunctionBackward":
            return LossTerm(data.COMPILED)
        if not _note_scaling_or_reduction(term, node, name, edges):
            break
        node = edges[0][0] or edges[-1][0]
    if not _read_handwritten_loss(term, node):
        _search_for_known_loss(term, node)
    return term


def _note_scaling_or_reduction(term: LossTerm, node: Any, name: str, edges: tuple[Edge, ...]) -> bool:
    """Return whether the node only scales, reshapes, sums or averages its input, and note its effect in `term`."""
    if name in _REDUCTIONS:
        count = math.prod(result_shape(*edges[0])) // max(math.prod(result_shape(node)), 1)
        if _REDUCTIONS[name] == "mean" and count > 1:
            term.reduction, term.averaged = "mean", term.averaged * count
        elif count >= _MIN_SUMMED_ELEMENTS:
            term.reduction = term.reduction or "sum"
        return True
    if name in SCALINGS and (len(edges) == 1 or edges[1][0] is None or (edges[0][0] is None and name[0] == "M")):
        other = (
            saved_option(node, "other") if len(edges) == 1 else saved_tensor(node, "other" if edges[0][0] else "self")
        )
        if other is None or (len(edges) > 1 and other.numel() != 1):
            return False
        (term.factors if name[0] == "M" else term.divisors).append(other)
        return True
    if name == "NegBackward0":
        term.factors.append(-1.0)
    return name == "NegBackward0" or name in RESHAPES


def _read_builtin_loss(term: LossTerm, node: Any, name: str) -> None:
    """Fill in `term` from the node of a built-in PyTorch loss: kind, target, reduction and prediction."""
    kind, reduction, edge = _LOSS_KINDS[name], saved_option(node, "reduction"), node.next_functions[0]
    term.kind, term.target, term.averages_labels = kind, saved_tensor(node, "target"), reduction == 1
    term.reduction = "mean" if reduction == 1 else term.reduction or ("sum" if reduction == 2 else None)
    if edge[0] is None:  # the program has swapped the prediction and the target
        term.target, edge = saved_tensor(node, "self"), node.next_functions[-1]
    elif node.next_functions[1:] and node.next_functions[1][0] is not None:
        term.target = None  # the target has a gradient, so it is a prediction too
    if kind not in data.REGRESSION:
        term.is_weighted = saved_tensor(node, "weight") is not None or (
            kind == data.BCE_WITH_LOGITS and saved_tensor(node, "pos_weight") is not None
        )
    if edge[0] is not None and edge[0].name() == "ExpandBackward0":
        term.broadcast_shape, edge = result_shape(*edge), edge[0].next_functions[0]
    if edge[0] is None:
        return
    term.prediction_shape = result_shape(*edge)
    if kind == data.NLL:
        class_axis = int(term.prediction_shape[1:] != ())
        term.ignore_index, term.classes = saved_option(node, "ignore_index"), term.prediction_shape[class_axis]
        _note_last_ops(term, edge[0], class_axis)
        term.kind = data.CROSS_ENTROPY if term.last_ops[-1:] == ["log_softmax"] else kind
    else:
        _note_last_ops(term, edge[0], None)


def _note_last_ops(term: LossTerm, node: Any, class_axis: int | None) -> None:
    """Walk back from the prediction to the last layer, and note it and its activations in `term.last_ops`."""
    for _ in range(_MAX_DEPTH):
        if node is None:
            return
        if (name := node.name()) not in _REARRANGEMENTS and not (
            name == "DivBackward0" and _is_a_tempered_softmax(node)
        ):
            if (op := _OP_LABELS.get(name) or _linear_if_bias_add(node, name)) is None:
                return
            if op == "linear" and (term.classes or 0) > 1 and result_shape(node)[-1:] == (1,) and name[0] == "A":
                op = "score"  # one output scores each candidate separately, as in ranking
            term.last_ops[:0] = [op]
            if op in ("linear", "matmul", "score"):
                return
            if op in ("softmax", "log_softmax"):
                term.note_softmax(result_shape(node), saved_option(node, "dim"), class_axis)
        node = node.next_functions[0][0]


def _is_a_tempered_softmax(node: Any) -> bool:
    """Return whether a division node divides a softmax's output by a constant."""
    return (
        (edge := _sole_gradient_edge(node)) is not None
        and edge == node.next_functions[0]
        and edge[0].name() == "SoftmaxBackward0"
    )


def _linear_if_bias_add(node: Any, name: str) -> str | None:
    """Return "linear" if the node adds a bias to a matrix product, and otherwise None.

    A linear layer whose input has more than two axes may add its bias as a separate operation.
    """
    product = node.next_functions[0][0] if name == "AddBackward0" else None
    product = product.next_functions[0][0] if product is not None and product.name() in RESHAPES else product
    is_product = product is not None and _OP_LABELS.get(product.name()) == "matmul"
    return (
        "linear"
        if is_product and (bias := node.next_functions[1])[0] is not None and len(result_shape(*bias)) == 1
        else None
    )


def _sole_gradient_edge(node: Any) -> Edge | None:
    """Return the edge of the only operand of a binary operation that has a gradient, or else None."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return edges[0] if len(edges) == 1 and len(node.next_functions) == 2 else None


def _read_handwritten_loss(term: LossTerm, node: Any) -> bool:
    """Recognise an MSE, L1, KL or soft cross-entropy loss that is built from plain operations.

    Fill in `term`, and return whether the node is such a loss.
    """
    name, inputs = node.name(), [edge[0] for edge in node.next_functions]
    is_square = saved_option(node, "exponent") == 2 if name == "PowBackward0" else inputs[:1] == inputs[-1:]
    if name in _ERROR_LOSS_KINDS and is_square and inputs[0] is not None and inputs[0].name() == "SubBackward0":
        if (edge := _sole_gradient_edge(inputs[0])) is None:
            return False
        shape = result_shape(inputs[0])
        edge = edge[0].next_functions[0] if edge[0].name() == "ExpandBackward0" else edge
        if not term.is_alone and shape == result_shape(*edge):  # as likely a penalty as the main term
            return False
        term.kind, term.prediction_shape = _ERROR_LOSS_KINDS[name], result_shape(*edge)
        term.broadcast_shape = None if shape == term.prediction_shape else shape
        _note_last_ops(term, edge[0], None)
        return True
    if name == "SubBackward0" and inputs[0] is None and inputs[-1] is not None and inputs[-1].name() == "MulBackward0":
        return _read_soft_target_loss(term, inputs[-1], data.KL_DIV)
    return name == "MulBackward0" and _read_soft_target_loss(term, node, data.CROSS_ENTROPY)


def _read_soft_target_loss(term: LossTerm, node: Any, kind: str) -> bool:
    """Recognise the product of a prediction and a target distribution as a loss of the given `kind`.

    Fill in `term`, and return whether the node is such a product. Whether the target's rows sum to 1 is checked later.
    """
    edge = _sole_gradient_edge(node)
    if edge is None or (kind == data.CROSS_ENTROPY and edge[0].name() != "LogSoftmaxBackward0"):
        return False
    target, shape = saved_tensor(node, "other" if node.next_functions[0][0] else "self"), result_shape(*edge)
    if target is None or tuple(target.shape) != shape or len(shape) < 2:
        return False
    axis = saved_option(edge[0], "dim") if edge[0].name().endswith("oftmaxBackward0") else -1
    axis = axis if axis % len(shape) else -1  # the classes are not on the batch's axis
    term.kind, term.target, term.needs_distribution = kind, target, True
    term.prediction_shape, term.classes = shape, shape[axis]
    term.factors += [-1.0] * (kind == data.CROSS_ENTROPY)
    _note_last_ops(term, edge[0], axis)
    return True


def _search_for_known_loss(term: LossTerm, top: Any) -> None:
    """Fill in `term` from the known loss nearest to `top`, for a loss of several terms or of no known kind."""
    term.is_alone = False
    if term.reduction is not None and _note_accidental_broadcast(term, top):
        return
    nodes, op_nodes = [top], list[Any]()
    for node in nodes:
        if (name := node.name()) in _LOSS_KINDS:
            term.reduction = None
            _read_builtin_loss(term, node, name)
            if term.kind == data.NLL and _has_logsumexp(top):  # a cross-entropy, written out
                term.kind = None
            return
        if name == "SubBackward0" and not op_nodes and _is_log_softmax(node):
            term.last_ops = ["log_softmax"]
            _note_last_ops(term, node.next_functions[0][0], None)
            return
        if name in _OP_LABELS and name != "LogBackward0":
            op_nodes.append(node)
        elif len(nodes) < _MAX_NODES and name != "CompiledFunctionBackward":
            nodes += [
                input_node
                for input_node, _ in node.next_functions
                if input_node is not None and input_node not in nodes
            ]
    is_pairwise = any(node.name().startswith(_PAIRWISE_OPS) for node in nodes)
    candidates = (
        candidate
        for candidate in nodes[1:]
        if (candidate.name() in _ERROR_LOSS_KINDS and not is_pairwise) or candidate.name() == "SubBackward0"
    )
    if not any(_read_handwritten_loss(term, node) for node in candidates) and len(op_nodes) == 1:
        _note_last_ops(term, op_nodes[0], None)
        _read_overlap_loss(term, nodes)


def _note_accidental_broadcast(term: LossTerm, node: Any) -> bool:
    """Return whether per-sample values were broadcast against per-sample constants into an N x N matrix.

    Only the elementwise operations just before the reduction are searched. If so, note both shapes in `term`.
    """
    for _ in range(_MAX_DEPTH):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if len(edges) != 1 or not node.name().startswith(_ELEMENTWISE):
            break
        shape, input_shape = result_shape(node), result_shape(*edges[0])
        if len(shape) == 2 and shape[0] == shape[1] == math.prod(input_shape) > 1:
            term.prediction_shape, term.broadcast_shape = input_shape, shape
            return True
        node = edges[0][0]
    return False


def _has_logsumexp(top: Any, depth: int = 4) -> bool:
    """Return whether a `logsumexp` lies within `depth` nodes of `top` in the autograd graph."""
    inputs = (node for node, _ in top.next_functions if node is not None and depth)
    return top.name() == "LogsumexpBackward0" or any(_has_logsumexp(node, depth - 1) for node in inputs)


def _is_log_softmax(difference: Any) -> bool:
    """Return whether a subtraction node is `logits - logsumexp(logits)`, as in `Categorical(logits=...)`."""
    (logits, _), (total, _) = difference.next_functions
    return total is not None and total.name() == "LogsumexpBackward0" and total.next_functions[0][0] is logits


def _read_overlap_loss(term: LossTerm, nodes: list[Any]) -> None:
    """Fill in `term` if `nodes` form an overlap loss, such as Dice.

    That is a ratio of two sums of the prediction, one of them over its product with the target.
    """
    is_ratio = any(
        candidate.name() == "DivBackward0" and all(edge[0] for edge in candidate.next_functions) for candidate in nodes
    )
    for node in nodes if is_ratio and term.last_ops[-1:] in (["sigmoid"], ["softmax"]) else ():
        if node.name() == "MulBackward0" and (edge := _sole_gradient_edge(node)) is not None:
            target = saved_tensor(node, "other" if node.next_functions[0][0] else "self")
            if target is not None and target.numel() == math.prod(shape := result_shape(*edge)) > 1:
                term.kind, term.target, term.prediction_shape, term.reduction = data.OVERLAP, target, shape, None
                return


def flaw_of(node: Any) -> str | None:
    """Describe a likely mistake in an autograd node's operation, or return None.

    The mistakes are a softmax applied twice, and a softmax or normalisation over a single element.
    """
    name, inputs = node.name(), [input_node for input_node, _ in node.next_functions]
    if name in ("SoftmaxBackward0", "LogSoftmaxBackward0"):
        if (shape := result_shape(node)) and shape[saved_option(node, "dim") % len(shape)] == 1 < math.prod(
            shape[1:] or shape
        ):
            return None if len(shape) > 3 else data.NORMALISED_ALONE  # attention may have a single key
        source = _skip_rearrangements(inputs[0])
        return data.SOFTMAX_TWICE if source is not None and source.name() == "SoftmaxBackward0" else None
    if name != "DivBackward0" or None in inputs:
        return None
    total = inputs[1]
    if total.name().startswith(("Add", "Clamp")) and sum(edge[0] is not None for edge in total.next_functions) == 1:
        total = total.next_functions[0][0] or total  # with an epsilon
    if total.name() != "SumBackward1" or total.next_functions[0][0] is not inputs[0]:
        return None
    is_selection = _skip_rearrangements(inputs[0]).name().startswith(("Topk", "Gather", "Max"))
    return data.NORMALISED_ALONE if is_selection and result_shape(total) == result_shape(node) else None


def _skip_rearrangements(node: Any) -> Any:
    """Return the nearest node, from `node` backwards, that does more than reshape, index or concatenate."""
    for _ in range(_MAX_DEPTH):
        if node is None or (
            node.name() not in _REARRANGEMENTS and node.name() not in ("CatBackward0", "StackBackward0")
        ):
            break
        node = node.next_functions[0][0]
    return node
