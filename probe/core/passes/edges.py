"""Captures the gradients of a module's inputs and outputs, with hooks on autograd nodes that already exist.

A framework's own backward hook on a module adds nodes, which changes the order of sums and so the gradients' last bits.
Here `grad_output` is what arrives at the node that made an output. `grad_input` is what the module's own nodes pass on
to an input, without the shares of the input's other users.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from trainprobe.core import schema
from trainprobe.core.passes.autograd import LEAF, Autograd, Base, Edge
from trainprobe.core.passes.log import PassLog
from trainprobe.core.passes.rows import ModuleCall, RowTarget

Input = tuple[str, Edge, Base | None]
Record = Callable[[list[RowTarget], Any], None]


class _GradientShares:
    """The running sum of the parts of one input's gradient. It is held only until the last part has come."""

    __slots__ = ("expected", "left", "target", "total")

    def __init__(self, target: RowTarget) -> None:
        self.target = target
        self.expected = self.left = 0
        self.total: Any = None


class EdgeGradients:
    """Hooks autograd nodes to get the `grad_input` and `grad_output` of module calls, and passes them to `record`."""

    def __init__(self, autograd: Autograd, log: PassLog, record: Record) -> None:
        self._autograd, self._log, self._record = autograd, log, record
        self._pre_hook, self._post_hook = (
            autograd.hook(self._on_gradient_arrival),
            autograd.hook(self._on_input_gradients),
        )
        # A module and its last layer have the same output, and share one hook.
        self._targets_by_edge: dict[tuple[int, int], list[RowTarget]] = {}
        self._unfinished: dict[_GradientShares, None] = {}
        self._leaf_hooks: list[tuple[Any, Any]] = []  # a leaf's node outlasts the pass, so its hook must be removed

    def inputs(self, tensors: list[tuple[str, Any]]) -> list[Input]:
        """Return the autograd edge and view base of each input that gets a gradient.

        Call this before the module runs, since the module may change a tensor in place.
        """
        autograd = self._autograd
        return [
            (item, edge, autograd.base(tensor, False))
            for item, tensor in tensors
            if (edge := autograd.edge(tensor)) is not None
        ]

    def follow(self, call: ModuleCall, inputs: list[Input], outputs: list[tuple[str, Any]], since: int) -> None:
        """Add the hooks that will record the gradients of a finished module call's inputs and outputs.

        `since` is the least sequence number of the nodes that the call has made.
        """
        autograd, key = self._autograd, self._autograd.key
        output_edges = [(item, tensor, edge) for item, tensor in outputs if (edge := autograd.edge(tensor)) is not None]
        input_shares: dict[tuple[Hashable, int], list[tuple[_GradientShares, Any]]] = {}
        returned = {(key(node), number): tensor for _, tensor, (node, number) in output_edges}
        for item, (node, number), base in inputs:
            target = call, schema.GRAD_INPUT, item
            if (key(node), number) in returned:  # the module has returned this input unchanged
                self._watch_tensor(returned[key(node), number], (node, number), target)
                continue
            shares = _GradientShares(target)
            input_shares.setdefault((key(node), number), []).append((shares, None))
            if base is not None and base.changed():
                input_shares.setdefault((key(base.edge[0]), base.edge[1]), []).append((shares, base.cut))
            elif len(output_edges) == 1 and (view := autograd.base(output_edges[0][1], True)) is not None:
                self._watch_through_view(view, (node, number) if base is None else base.edge, base and base.cut, target)
        if input_shares:
            self._hook_input_users(input_shares, [edge[0] for _, _, edge in output_edges], since)
        for item, tensor, edge in output_edges:
            target = call, schema.GRAD_OUTPUT, item
            if len(output_edges) == 1 and (base_edge := autograd.fresh_base(tensor, since)) is not None:
                self._watch_edge(base_edge, target)
            else:
                self._watch_tensor(tensor, edge, target)

    def _watch_tensor(self, tensor: Any, edge: Edge, target: RowTarget) -> None:
        """Record the tensor's gradient for `target`. For a view that is changed in place, take it from the base."""
        if (base := self._autograd.base(tensor, True)) is None:
            self._watch_edge(edge, target)
        else:
            for (node, number), cut in ((edge, None), (base.edge, base.cut)):
                self._add_pre_hook(node, partial(self._pre_hook, number, [target], base.changed, cut))

    def _watch_through_view(self, view: Base, origin: Edge, cut: Any, target: RowTarget) -> None:
        """Record an input's gradient at the input's own node, if the output is a view of it and is changed in place.

        In that case the call's own nodes never run.
        """
        if view.edge[0] is origin[0] and view.edge[1] == origin[1]:
            part = view.alone if cut is None else lambda gradient: cut(view.alone(gradient))
            self._add_pre_hook(origin[0], partial(self._pre_hook, origin[1], [target], view.changed, part))

    def _watch_edge(self, edge: Edge, target: RowTarget) -> None:
        """Record the gradient that arrives at an edge for `target`. Targets of one edge share a hook."""
        node, number = edge
        edge_key = self._autograd.number(node), number
        targets = None if edge_key[0] == LEAF else self._targets_by_edge.get(edge_key)
        if targets is None:
            targets = self._targets_by_edge[edge_key] = []
            self._add_pre_hook(node, partial(self._pre_hook, number, targets, None, None))
        targets.insert(0, target)  # the backward pass meets them in reverse

    def _add_pre_hook(self, node: Any, hook: Callable[..., None]) -> None:
        """Add a hook that runs before the node. If the node is a leaf's, remember to remove the hook."""
        remove = self._autograd.hook_node(node, hook, before=True)
        if self._autograd.number(node) == LEAF:
            self._leaf_hooks.append((node, remove))

    def _hook_input_users(
        self, input_shares: dict[tuple[Hashable, int], Any], output_nodes: list[Any], since: int
    ) -> None:
        """Hook each node of a module call that passes a gradient to one of the inputs in `input_shares`.

        The search goes back from the outputs' nodes, through the nodes whose sequence number is at least `since`.
        """
        key = self._autograd.key
        seen = {key(node): node for node in output_nodes}
        inside = [node for node in seen.values() if since <= self._autograd.number(node) < LEAF]
        for node in inside:
            uses = []
            for position, (input_node, number) in enumerate(node.next_functions):
                if input_node is None:
                    continue
                node_key = key(input_node)
                if (node_key, number) in input_shares:
                    for shares, cut in input_shares[node_key, number]:
                        shares.left = shares.expected = shares.expected + 1
                        uses.append((position, shares, cut))
                elif node_key not in seen:
                    seen[node_key] = input_node
                    if since <= self._autograd.number(input_node) < LEAF:
                        inside.append(input_node)
            if uses:
                self._autograd.hook_node(node, partial(self._post_hook, uses), before=False)

    def _on_gradient_arrival(
        self, number: int, targets: list[RowTarget], changed: Any, cut: Any, gradients: Any
    ) -> None:
        """Record the gradient of a node's output `number`, just before the node runs.

        A view is hooked at its own node and at its base's. `changed` decides which of the two hooks records.
        """
        with self._log:
            gradient = gradients[number]
            if gradient is not None and (changed is None or changed() == (cut is not None)):
                self._record(targets, gradient if cut is None else cut(gradient))

    def _on_input_gradients(self, uses: list[tuple[int, _GradientShares, Any]], gradients: Any, _: Any) -> None:
        """Add the gradients that a node passes to a module's inputs to their sums, and record each complete sum."""
        with self._log:
            for position, shares, cut in uses:
                part = gradients[position]
                if part is not None and cut is not None:
                    part = cut(part)
                if part is not None and shares.total is not None:
                    with self._autograd.quietly():
                        part = shares.total + part
                shares.total, shares.left = shares.total if part is None else part, shares.left - 1
                if shares.left:
                    self._unfinished[shares] = None
                else:
                    self._record_total(shares)

    def _record_total(self, shares: _GradientShares) -> None:
        """Record the summed gradient of an input, and reset the sum for another backward pass."""
        total, shares.total, shares.left = shares.total, None, shares.expected
        self._unfinished.pop(shares, None)
        if total is not None:
            self._record([shares.target], total)

    def end_forward(self) -> None:
        """Forget which edges the finished forward pass has hooked."""
        self._targets_by_edge.clear()

    def end_pass(self) -> None:
        """Record the input gradients that are still incomplete, and remove the hooks on leaves.

        The shares that have not come belong to outputs that the loss did not use.
        """
        for shares in list(self._unfinished):
            self._record_total(shares)
        while self._leaf_hooks:
            self._leaf_hooks.pop()[1]()
