"""The terms that a loss is the sum of.

An autograd graph does not keep the operands of an addition, so the adapters tell of each sum of two numbers as it is
made. Nothing is read until the backward pass shows which of those sums are the loss.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from itertools import starmap
from typing import Any, NamedTuple, Protocol

from trainprobe.core.data.source_names import Place, operand_name
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.schema.data import TermRow

_MOST_SUMS, _MOST_TERMS, _DEEPEST = 1024, 16, 12
_LONGEST_CHAIN = 8  # a longer sum from one place in the program, as over layers or time, is one term


class Graph(Protocol):
    """What splitting a loss needs of a framework's autograd."""

    def node(self, value: Any) -> Any:
        """Return the node that made a tensor, or None if the value has no history."""

    def number(self, node: Any) -> Hashable:
        """Return what tells a node from all others that this thread has made."""

    def identity(self, node: Any) -> Hashable:
        """Return what tells a node that is held from those of all threads."""

    def inputs(self, node: Any) -> list[Any]:
        """Return the nodes before it through which a gradient flows."""

    def only_scales(self, node: Any) -> bool: ...

    def leaf(self, node: Any) -> Hashable | None:
        """Return the key of the tensor that a last node stands for, and None for any other node."""

    def key(self, parameter: Any) -> Hashable: ...

    def hides_parameters(self, node: Any) -> bool:
        """Return whether it may give gradients to tensors that are not among its inputs, as a checkpoint does."""

    def flaw(self, node: Any) -> str | None:
        """Return words on an operation that cannot be what the program means."""

    def snapshot(self, value: Any) -> Any:
        """Return the value without its history, safe from later changes."""


class _Operand(NamedTuple):
    value: Any
    node: Hashable | None  # its number
    sign: int


class _Sum(NamedTuple):
    operands: tuple[_Operand, _Operand]  # as the program has written them
    place: Place
    chain: int  # the sums in a row that were made at this place


class Term(NamedTuple):
    value: Lazy[float | None]  # as it was added
    scales: tuple[tuple[Lazy[float | None], ...], ...]  # for each scaled sum above it: its result, and its operands
    places: tuple[tuple[Place, int], ...]  # where it was added and on which side, and then the same of those sums
    node: Any


class Sums(threading.local):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made: dict[Hashable, _Sum] = {}

    def operand(self, value: Any, sign: int = 1) -> _Operand:
        node = self.graph.node(value)
        return _Operand(self.graph.snapshot(value), None if node is None else self.graph.number(node), sign)

    def note(self, result: Any, operands: tuple[_Operand, _Operand], place: Place) -> None:
        if (node := self.graph.node(result)) is not None:
            if len(self.made) >= _MOST_SUMS:
                del self.made[next(iter(self.made))]
            earlier = (self.made.get(operand.node) for operand in operands)
            chain = max((known.chain for known in earlier if known is not None and known.place == place), default=0)
            self.made[self.graph.number(node)] = _Sum(operands, place, chain + 1)

    def terms(self, loss: Any, number: Callable[[Any], Lazy[float | None]]) -> list[Term]:
        """Return them in the order in which they were written."""
        made, self.made = self.made, {}
        terms = [Term(number(loss), (), (), self.graph.node(loss))]
        index = 0
        while index < len(terms) < _MOST_TERMS:
            term = terms[index]
            node = self._sum_under(term.node, made)
            if node is None:
                index += 1
                continue
            (operands, place, _), inputs = made.pop(self.graph.number(node)), self.graph.inputs(node)
            nodes = {self.graph.number(before): before for before in inputs}
            values = [_signed(number(operand.value), operand.sign) for operand in operands]
            scales = term.scales if node is term.node else (*term.scales, (term.value, *values))
            terms[index : index + 1] = [
                Term(values[side], scales, ((place, side), *term.places), nodes.get(operand.node))
                for side, operand in enumerate(operands)
                if operand.node is not None or not isinstance(operand.value, int)  # as `sum` begins with
            ]
        return terms

    def _sum_under(self, node: Any, made: Mapping[Hashable, _Sum]) -> Any:
        for _ in range(_DEEPEST):
            if node is None:
                break
            if (known := made.get(self.graph.number(node))) is not None:
                return node if known.chain <= _LONGEST_CHAIN else None
            inputs = self.graph.inputs(node)
            node = inputs[0] if len(inputs) == 1 and self.graph.only_scales(node) else None
        return None


class Reach(NamedTuple):
    """The last columns of `terms`."""

    reaches: int | None = None
    parameters: list[str] | None = None  # None if the graph does not show them all
    flaw: str | None = None
    flaw_after: str | None = None


def reach_of(graph: Graph, node: Any, names: Mapping[Hashable, str]) -> Reach:
    nodes, leaves = _before(graph, node)
    found = [name for key, name in names.items() if key in leaves]
    # Sharded weights, and a graph that the program has cut, have other leaves.
    is_whole = bool(found or not leaves) and not any(map(graph.hides_parameters, nodes))
    reach = Reach(len(found), found) if is_whole else Reach()
    for flawed, flaw in ((current, graph.flaw(current)) for current in nodes):
        if flaw is not None:
            nearest = (names[key] for key in _before(graph, flawed)[1] if key in names)
            return reach._replace(flaw=flaw, flaw_after=next(nearest, None))
    return reach


def _before(graph: Graph, node: Any) -> tuple[list[Any], dict[Hashable, None]]:
    """Return the nodes and the leaves that a node rests on, nearest first."""
    nodes, leaves, met = [node], dict[Hashable, None](), {graph.identity(node)}
    for current in nodes:
        for before in graph.inputs(current):
            if (leaf := graph.leaf(before)) is not None:
                leaves[leaf] = None
            elif (identity := graph.identity(before)) not in met:
                met.add(identity)
                nodes.append(before)
    return nodes, leaves


def _signed(value: Lazy[float | None], sign: int) -> Lazy[float | None]:
    return value if sign > 0 else lambda: None if (known := now(value)) is None else -known


def term_rows(terms: list[Term], reaches: list[Reach], micro_step: int, scale: float) -> list[TermRow]:
    """The terms come with the nodes taken out, and in their place whether they had one."""
    rows = list[TermRow]()
    for term, reach in zip(terms, reaches, strict=True):
        value = now(term.value)
        for after, *operands in reversed(term.scales):
            total, result = sum(now(operand) or 0.0 for operand in operands), now(after)
            if value is not None and result is not None and total and total - total == 0:
                value *= result / total
            elif value and value - value == 0:  # the factor cannot be told
                value = None
        if term.node or value != 0:
            name = next(filter(None, starmap(operand_name, term.places)), None)
            line = str(term.places[0][0]) if term.places else None
            rows.append(TermRow(micro_step, len(rows), name, line, value and value / scale, bool(term.node), *reach))
    return rows if rows[1:] or any(row.reaches is not None or row.flaw for row in rows) else []
