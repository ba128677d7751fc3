"""Reading a loss's kind and labels from the last few nodes of its autograd graph."""

import math
from typing import Any

from trainprobe.adapters.torch._compat import result_shape, saved_option, saved_tensor
from trainprobe.core.data.term import LossTerm
from trainprobe.core.schema import data

Edge = tuple[Any, int]

_KINDS = {
    **dict.fromkeys(["NllLossBackward0", "NllLoss2DBackward0"], data.NLL),
    "BinaryCrossEntropyBackward0": data.BCE,
    "BinaryCrossEntropyWithLogitsBackward0": data.BCE_WITH_LOGITS,
    "MseLossBackward0": data.MSE,
    "SmoothL1LossBackward0": "smooth_l1",
    "HuberLossBackward0": "huber",
}
_OPS = {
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
_MOVES = RESHAPES | {f"{name}Backward0" for name in ("Transpose", "T", "Permute", "Slice", "Select", "Index")}
_REDUCTIONS = {"MeanBackward0": "mean", "MeanBackward1": "mean", "SumBackward0": "sum", "SumBackward1": "sum"}
SCALINGS = frozenset({"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1"})
_ERRORS = {"PowBackward0": data.MSE, "AbsBackward0": data.L1, "MulBackward0": data.MSE}
_ON_PAIRS = ("Min", "Amin", "Topk", "Exp", "Logsumexp", "Where")  # as in nearest-neighbour, kernel and quantile losses
_ELEMENTWISE = "AddB", "SubB", "Rsub", "MulB", "DivB", "Neg", "LogSigmoid", "Softplus", "Relu", "Clamp"
_DEEPEST, _MOST_NODES, _LEAST_SUMMED = 12, 24, 8


def inspect(loss: Any) -> LossTerm:
    term, node = LossTerm(), loss.grad_fn
    for _ in range(_DEEPEST):
        if node is None:
            return term
        name, edges = node.name(), node.next_functions
        if name in _KINDS:
            _known(term, node, name)
            return term
        if name == "CompiledFunctionBackward":
            return LossTerm(data.COMPILED)
        if not _passes_over(term, node, name, edges):
            break
        node = edges[0][0] or edges[-1][0]
    if not _by_hand(term, node):
        _search(term, node)
    return term


def _passes_over(term: LossTerm, node: Any, name: str, edges: tuple[Edge, ...]) -> bool:
    """Whether it only scales, sums or averages what comes before it."""
    if name in _REDUCTIONS:
        count = math.prod(result_shape(*edges[0])) // max(math.prod(result_shape(node)), 1)
        if _REDUCTIONS[name] == "mean" and count > 1:
            term.reduction, term.averaged = "mean", term.averaged * count
        elif count >= _LEAST_SUMMED:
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


def _known(term: LossTerm, node: Any, name: str) -> None:
    kind, reduction, edge = _KINDS[name], saved_option(node, "reduction"), node.next_functions[0]
    term.kind, term.target, term.averages_labels = kind, saved_tensor(node, "target"), reduction == 1
    term.reduction = "mean" if reduction == 1 else term.reduction or ("sum" if reduction == 2 else None)
    if edge[0] is None:  # the program has swapped the prediction and the target
        term.target, edge = saved_tensor(node, "self"), node.next_functions[-1]
    elif node.next_functions[1:] and node.next_functions[1][0] is not None:
        term.target = None  # it is a prediction too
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
        _follow(term, edge[0], class_axis)
        term.kind = data.CROSS_ENTROPY if term.last_ops[-1:] == ["log_softmax"] else kind
    else:
        _follow(term, edge[0], None)


def _follow(term: LossTerm, node: Any, class_axis: int | None) -> None:
    """Back from the prediction, through its activations, to the last layer."""
    for _ in range(_DEEPEST):
        if node is None:
            return
        if (name := node.name()) not in _MOVES and not (name == "DivBackward0" and _is_a_tempered_softmax(node)):
            if (op := _OPS.get(name) or _biased(node, name)) is None:
                return
            if op == "linear" and (term.classes or 0) > 1 and result_shape(node)[-1:] == (1,) and name[0] == "A":
                op = "score"  # of each candidate by itself, as in ranking
            term.last_ops[:0] = [op]
            if op in ("linear", "matmul", "score"):
                return
            if op in ("softmax", "log_softmax"):
                term.note_softmax(result_shape(node), saved_option(node, "dim"), class_axis)
        node = node.next_functions[0][0]


def _is_a_tempered_softmax(node: Any) -> bool:
    return (
        (edge := _one_of_two(node)) is not None
        and edge == node.next_functions[0]
        and edge[0].name() == "SoftmaxBackward0"
    )


def _biased(node: Any, name: str) -> str | None:
    """A linear layer on more than two axes may add its bias afterwards."""
    product = node.next_functions[0][0] if name == "AddBackward0" else None
    product = product.next_functions[0][0] if product is not None and product.name() in RESHAPES else product
    is_product = product is not None and _OPS.get(product.name()) == "matmul"
    return (
        "linear"
        if is_product and (bias := node.next_functions[1])[0] is not None and len(result_shape(*bias)) == 1
        else None
    )


def _one_of_two(node: Any) -> Edge | None:
    """The only operand that has a gradient."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return edges[0] if len(edges) == 1 and len(node.next_functions) == 2 else None


def _by_hand(term: LossTerm, node: Any) -> bool:
    """Losses that PyTorch or the program puts together from plain operations."""
    name, before = node.name(), [edge[0] for edge in node.next_functions]
    is_square = saved_option(node, "exponent") == 2 if name == "PowBackward0" else before[:1] == before[-1:]
    if name in _ERRORS and is_square and before[0] is not None and before[0].name() == "SubBackward0":
        if (edge := _one_of_two(before[0])) is None:
            return False
        shape = result_shape(before[0])
        edge = edge[0].next_functions[0] if edge[0].name() == "ExpandBackward0" else edge
        if not term.is_alone and shape == result_shape(*edge):  # as likely a penalty as the main term
            return False
        term.kind, term.prediction_shape = _ERRORS[name], result_shape(*edge)
        term.broadcast_shape = None if shape == term.prediction_shape else shape
        _follow(term, edge[0], None)
        return True
    if name == "SubBackward0" and before[0] is None and before[-1] is not None and before[-1].name() == "MulBackward0":
        return _with_distribution(term, before[-1], data.KL_DIV)
    return name == "MulBackward0" and _with_distribution(term, node, data.CROSS_ENTROPY)


def _with_distribution(term: LossTerm, node: Any, kind: str) -> bool:
    """The product of a prediction and a target whose rows may add up to 1."""
    edge = _one_of_two(node)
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
    _follow(term, edge[0], axis)
    return True


def _search(term: LossTerm, top: Any) -> None:
    """The loss has several terms, or one of no known kind. Take the nearest that is known."""
    term.is_alone = False
    if term.reduction is not None and _is_broadcast(term, top):
        return
    nodes, others = [top], list[Any]()
    for node in nodes:
        if (name := node.name()) in _KINDS:
            term.reduction = None
            _known(term, node, name)
            if term.kind == data.NLL and _normalises(top):  # a cross-entropy, written out
                term.kind = None
            return
        if name == "SubBackward0" and not others and _is_log_softmax(node):
            term.last_ops = ["log_softmax"]
            _follow(term, node.next_functions[0][0], None)
            return
        if name in _OPS and name != "LogBackward0":
            others.append(node)
        elif len(nodes) < _MOST_NODES and name != "CompiledFunctionBackward":
            nodes += [before for before, _ in node.next_functions if before is not None and before not in nodes]
    is_pairwise = any(node.name().startswith(_ON_PAIRS) for node in nodes)
    candidates = (
        one for one in nodes[1:] if (one.name() in _ERRORS and not is_pairwise) or one.name() == "SubBackward0"
    )
    if not any(_by_hand(term, node) for node in candidates) and len(others) == 1:
        _follow(term, others[0], None)
        _overlap(term, nodes)


def _is_broadcast(term: LossTerm, node: Any) -> bool:
    """Return whether a value for each sample meets a constant for each sample crosswise, just before the reduction."""
    for _ in range(_DEEPEST):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if len(edges) != 1 or not node.name().startswith(_ELEMENTWISE):
            break
        shape, given = result_shape(node), result_shape(*edges[0])
        if len(shape) == 2 and shape[0] == shape[1] == math.prod(given) > 1:
            term.prediction_shape, term.broadcast_shape = given, shape
            return True
        node = edges[0][0]
    return False


def _normalises(top: Any, depth: int = 4) -> bool:
    before = (one for one, _ in top.next_functions if one is not None and depth)
    return top.name() == "LogsumexpBackward0" or any(_normalises(one, depth - 1) for one in before)


def _is_log_softmax(difference: Any) -> bool:
    """Written out, as in `Categorical(logits=...)`."""
    (logits, _), (total, _) = difference.next_functions
    return total is not None and total.name() == "LogsumexpBackward0" and total.next_functions[0][0] is logits


def _overlap(term: LossTerm, nodes: list[Any]) -> None:
    """A ratio of two sums of the prediction, one of them over its product with the target."""
    is_ratio = any(one.name() == "DivBackward0" and all(edge[0] for edge in one.next_functions) for one in nodes)
    for node in nodes if is_ratio and term.last_ops[-1:] in (["sigmoid"], ["softmax"]) else ():
        if node.name() == "MulBackward0" and (edge := _one_of_two(node)) is not None:
            target = saved_tensor(node, "other" if node.next_functions[0][0] else "self")
            if target is not None and target.numel() == math.prod(shape := result_shape(*edge)) > 1:
                term.kind, term.target, term.prediction_shape, term.reduction = data.OVERLAP, target, shape, None
                return


def flaw_of(node: Any) -> str | None:
    """Return words on an operation that cannot be what the program means."""
    name, inputs = node.name(), [before for before, _ in node.next_functions]
    if name in ("SoftmaxBackward0", "LogSoftmaxBackward0"):
        if (shape := result_shape(node)) and shape[saved_option(node, "dim") % len(shape)] == 1 < math.prod(
            shape[1:] or shape
        ):
            return None if len(shape) > 3 else data.NORMALISED_ALONE  # attention may have a single key
        source = _before_moves(inputs[0])
        return data.SOFTMAX_TWICE if source is not None and source.name() == "SoftmaxBackward0" else None
    if name != "DivBackward0" or None in inputs:
        return None
    total = inputs[1]
    if total.name().startswith(("Add", "Clamp")) and sum(edge[0] is not None for edge in total.next_functions) == 1:
        total = total.next_functions[0][0] or total  # with an epsilon
    if total.name() != "SumBackward1" or total.next_functions[0][0] is not inputs[0]:
        return None
    is_chosen = _before_moves(inputs[0]).name().startswith(("Topk", "Gather", "Max"))
    return data.NORMALISED_ALONE if is_chosen and result_shape(total) == result_shape(node) else None


def _before_moves(node: Any) -> Any:
    for _ in range(_DEEPEST):
        if node is None or (node.name() not in _MOVES and node.name() not in ("CatBackward0", "StackBackward0")):
            break
        node = node.next_functions[0][0]
    return node
