"""Splits a loss into the terms that it is the sum of.

An autograd graph does not keep the operands of an addition, so the adapters report each sum of two scalars as it is
made. Nothing is read until the backward pass shows which of those sums make up the loss.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from itertools import starmap
from typing import Any, NamedTuple, Protocol

from trainprobe.core.data.source_names import Place, operand_name
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.schema.data import TermRow

_MOST_SUMS, _MOST_TERMS, _MOST_SCALINGS = 1024, 16, 12
_LONGEST_CHAIN = 8  # a longer sum from one place in the program, as over layers or time, is one term


class Graph(Protocol):
    """The operations on a framework's autograd graph that are needed to split a loss."""

    def node(self, value: Any) -> Any:
        """Return the node that made a tensor, or None if the value has no history."""

    def number(self, node: Any) -> Hashable:
        """Return a key that distinguishes a node from all others that this thread has made."""

    def identity(self, node: Any) -> Hashable:
        """Return a key that distinguishes a node from those of all threads, for as long as the node is held."""

    def inputs(self, node: Any) -> list[Any]:
        """Return the node's input nodes through which a gradient flows."""

    def only_scales(self, node: Any) -> bool: ...

    def leaf(self, node: Any) -> Hashable | None:
        """Return the key of the tensor that a leaf node stands for, and None for any other node."""

    def key(self, parameter: Any) -> Hashable: ...

    def hides_parameters(self, node: Any) -> bool:
        """Return whether the node may give gradients to tensors other than its inputs, as a checkpoint does."""

    def flaw(self, node: Any) -> str | None:
        """Describe the node's operation if it is surely a mistake, such as a second softmax. Otherwise return None."""

    def snapshot(self, value: Any) -> Any:
        """Return the value without its history, safe from later changes."""


class _Operand(NamedTuple):
    value: Any
    node: Hashable | None  # the node's `Graph.number`
    sign: int


class _Sum(NamedTuple):
    operands: tuple[_Operand, _Operand]  # as the program has written them
    place: Place
    chain: int  # how many sums in a row were made at this place


class Term(NamedTuple):
    """One term of a loss."""

    value: Lazy[float | None]  # as it was added
    scales: tuple[tuple[Lazy[float | None], ...], ...]  # for each scaled sum above it: its result, and its operands
    places: tuple[tuple[Place, int], ...]  # where it was added and on which side, and then the same of those sums
    node: Any


class Sums(threading.local):
    """The additions of scalars that this thread has made since a loss was last split."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made: dict[Hashable, _Sum] = {}

    def operand(self, value: Any, sign: int = 1) -> _Operand:
        """Return a snapshot of an addition's operand, with its autograd node's number. `sign` is -1 if it is
        subtracted.
        """
        node = self.graph.node(value)
        return _Operand(self.graph.snapshot(value), None if node is None else self.graph.number(node), sign)

    def note(self, result: Any, operands: tuple[_Operand, _Operand], place: Place) -> None:
        """Remember an addition under the autograd node of its result, if that has one."""
        if (node := self.graph.node(result)) is not None:
            if len(self.made) >= _MOST_SUMS:
                del self.made[next(iter(self.made))]
            earlier = (self.made.get(operand.node) for operand in operands)
            chain = max((known.chain for known in earlier if known is not None and known.place == place), default=0)
            self.made[self.graph.number(node)] = _Sum(operands, place, chain + 1)

    def terms(self, loss: Any, number: Callable[[Any], Lazy[float | None]]) -> list[Term]:
        """Split the loss into its terms, in the order in which they were written, and forget all additions."""
        sums, self.made = self.made, {}
        terms = [Term(number(loss), (), (), self.graph.node(loss))]
        index = 0
        while index < len(terms) < _MOST_TERMS:
            term = terms[index]
            node = self._sum_under(term.node, sums)
            if node is None:
                index += 1
                continue
            (operands, place, _), inputs = sums.pop(self.graph.number(node)), self.graph.inputs(node)
            nodes = {self.graph.number(input_node): input_node for input_node in inputs}
            values = [_signed(number(operand.value), operand.sign) for operand in operands]
            scales = term.scales if node is term.node else (*term.scales, (term.value, *values))
            terms[index : index + 1] = [
                Term(values[side], scales, ((place, side), *term.places), nodes.get(operand.node))
                for side, operand in enumerate(operands)
                if operand.node is not None or not isinstance(operand.value, int)  # drops the 0 that `sum` begins with
            ]
        return terms

    def _sum_under(self, node: Any, sums: Mapping[Hashable, _Sum]) -> Any:
        """Return the node of the recorded addition that `node` is, or is only a scaling of. Otherwise return None."""
        for _ in range(_MOST_SCALINGS):
            if node is None:
                break
            if (known := sums.get(self.graph.number(node))) is not None:
                return node if known.chain <= _LONGEST_CHAIN else None
            inputs = self.graph.inputs(node)
            node = inputs[0] if len(inputs) == 1 and self.graph.only_scales(node) else None
        return None


class Reach(NamedTuple):
    """The parameters that a term depends on, and any flaw on the way. These are the last columns of `terms`."""

    reaches: int | None = None
    parameters: list[str] | None = None  # None if the graph does not show them all
    flaw: str | None = None
    flaw_after: str | None = None


def reach_of(graph: Graph, node: Any, names: Mapping[Hashable, str]) -> Reach:
    """Return the parameters that an autograd node depends on, and the nearest flawed operation before it."""
    nodes, leaves = _ancestors(graph, node)
    reached = [name for key, name in names.items() if key in leaves]
    # Sharded weights, and a graph that the program has cut, have other leaves.
    is_whole = bool(reached or not leaves) and not any(map(graph.hides_parameters, nodes))
    reach = Reach(len(reached), reached) if is_whole else Reach()
    for flawed, flaw in ((current, graph.flaw(current)) for current in nodes):
        if flaw is not None:
            nearest = (names[key] for key in _ancestors(graph, flawed)[1] if key in names)
            return reach._replace(flaw=flaw, flaw_after=next(nearest, None))
    return reach


def _ancestors(graph: Graph, node: Any) -> tuple[list[Any], dict[Hashable, None]]:
    """Return the nodes and the leaves that a node depends on, nearest first."""
    nodes, leaves, seen = [node], dict[Hashable, None](), {graph.identity(node)}
    for current in nodes:
        for input_node in graph.inputs(current):
            if (leaf := graph.leaf(input_node)) is not None:
                leaves[leaf] = None
            elif (identity := graph.identity(input_node)) not in seen:
                seen.add(identity)
                nodes.append(input_node)
    return nodes, leaves


def _signed(value: Lazy[float | None], sign: int) -> Lazy[float | None]:
    """Return the value, negated if `sign` is negative."""
    return value if sign > 0 else lambda: None if (known := now(value)) is None else -known


def term_rows(terms: list[Term], reaches: list[Reach], micro_step: int, scale: float) -> list[TermRow]:
    """Return the rows of `terms` for one backward pass, with each value scaled to its part of the loss.

    Each term's `node` has been replaced by whether it had one. A single term gets a row only if its reach or a flaw is
    known.
    """
    rows = list[TermRow]()
    for term, reach in zip(terms, reaches, strict=True):
        value = now(term.value)
        for scaled_sum, *operands in reversed(term.scales):
            total, result = sum(now(operand) or 0.0 for operand in operands), now(scaled_sum)
            if value is not None and result is not None and total and total - total == 0:
                value *= result / total
            elif value and value - value == 0:  # the factor cannot be worked out
                value = None
        if term.node or value != 0:
            name = next(filter(None, starmap(operand_name, term.places)), None)
            line = str(term.places[0][0]) if term.places else None
            rows.append(TermRow(micro_step, len(rows), name, line, value and value / scale, bool(term.node), *reach))
    return rows if rows[1:] or any(row.reaches is not None or row.flaw for row in rows) else []
