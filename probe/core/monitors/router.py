"""The monitor `router`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.core.architecture import Router
from trainprobe.core.arrays import Floats
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.base import PassMonitor
from trainprobe.core.monitors.slices import architectures
from trainprobe.core.passes.frames import Coverage, Frame
from trainprobe.core.passes.rows import ModuleCall
from trainprobe.core.schema.details import RouterRow
from trainprobe.core.selection import Selection
from trainprobe.core.source import Source

_MOST_SCORES = 1 << 20  # of one call that go to the host


@dataclass
class _Routing:
    """The scores and choices of one call of a router."""

    router: Router
    tokens: int
    scores: list[Lazy[Any]] = field(default_factory=list)  # logits or probabilities, of some tokens
    choices: Any = None  # each token's experts, or a mask over them


class RouterMonitor(PassMonitor):
    """Fills the table `routers`: how each router of a mixture of experts distributes its tokens."""

    kind, table = "router", "routers"
    tables = (table,)

    def choose(self, selection: Selection, sources: Sequence[Source]) -> None:
        """Choose the selected modules that are routers of a mixture of experts."""
        super().choose(selection, sources)
        routers = [
            router
            for source in sources
            for _, architecture in architectures(source)
            for router in architecture.routers()
        ]
        self._routers = {id(router.module.module()): router for router in routers}
        self.modules = {module for module in self.modules if id(module.module()) in self._routers}
        self._latest: _Routing | None = None

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take the latest router's choices from this call's arguments, if this module holds its experts."""
        latest = self._latest
        if latest is not None and latest.router.holder and latest.router.holder.module() is frame.module.module():
            self._latest = None
            self._take_choices(latest, [tensor for _, tensor in self.tracker.autograd.tensors_in((args, kwargs))])

    def after_call(self, frame: Frame, result: Any) -> None:
        """Log the scores and the chosen experts in a router's result."""
        if frame.module not in self.modules or frame.again or result is None:
            return
        router, autograd = self._routers[id(frame.module.module())], self.tracker.autograd
        tensors = [tensor for _, tensor in autograd.tensors_in(result)]
        scores = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.shape[-1:] == (router.experts,)]
        routing = self._latest = _Routing(router, math.prod(scores[0].shape[:-1]) if scores else 0)
        with autograd.quietly():
            for values in (autograd.array(tensor).reshape(-1, router.experts) for tensor in scores[:2]):
                sampled = values[:: len(values) * router.experts // _MOST_SCORES | 1]
                routing.scores.append(autograd.fetch(autograd.xp.asarray(sampled, dtype=autograd.xp.float32) + 0))
        self._take_choices(routing, tensors)
        self.tracker.log.add_detail(self.table, _rows, frame.call, routing)

    def _take_choices(self, routing: _Routing, tensors: list[Any]) -> None:
        """Copy the tokens' chosen experts into `routing`, unless it has them, from the first tensor that fits."""
        autograd, experts = self.tracker.autograd, routing.router.experts
        for tensor in (tensor for tensor in tensors if not tensor.is_floating_point() and len(tensor.shape) > 1):
            tokens = math.prod(tensor.shape[:-1])
            if routing.choices is None and 0 < tensor.shape[-1] <= experts and routing.tokens in (0, tokens):
                with autograd.quietly():
                    routing.choices = autograd.fetch(autograd.array(tensor).reshape(-1, tensor.shape[-1]) + 0)
                routing.tokens = tokens

    def check_seen(self, coverage: Coverage) -> None:
        coverage.report_uncalled(self.kind, self.modules)


def _probabilities(routing: _Routing) -> Floats | None:
    """Return each token's probabilities over the experts, or None. Of logits and sparse weights, prefer the logits."""
    candidates = [np.asarray(now(values), np.float64) for values in routing.scores]
    scores = next(
        (values for values in candidates if (values < 0).any() or (values > 1).any()), next(iter(candidates), None)
    )
    if scores is None or not len(scores):
        return None
    is_logits = (scores < 0).any() or (scores > 1).any() or not scores.any(1).all()
    weights: Floats = np.exp(scores - scores.max(1, keepdims=True)) if is_logits else scores
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float64)


def _expert_load(routing: _Routing, probabilities: Floats | None) -> tuple[int | None, Any]:
    """Return the number of experts per token, if that is known, and the load that each expert gets."""
    experts, top_k = routing.router.experts, routing.router.top_k
    if (choices := now(routing.choices)) is not None:
        if choices.shape[1] == experts and choices.max(initial=0) <= 1 and top_k != experts:
            return top_k or int(choices.sum(1).max(initial=1)), choices.sum(0)
        return choices.shape[1], np.bincount(
            choices[(choices >= 0) & (choices < experts)].astype(int), minlength=experts
        )
    if probabilities is None:
        return None, None
    if top_k is None or top_k > experts:
        return None, probabilities.sum(0)
    return top_k, np.bincount(np.argsort(-probabilities, 1, kind="stable")[:, :top_k].ravel(), minlength=experts)


def _entropy(shares: Floats) -> Any:
    return -(shares * np.log(np.where(shares == 0, 1, shares))).sum(-1) + 0.0


def _rows(entries: list[tuple[Any, ...]]) -> list[RouterRow]:
    with np.errstate(all="ignore"):
        return [_row(call, routing) for call, routing in entries]


def _row(call: ModuleCall, routing: _Routing) -> RouterRow:
    """Return the row of `routers` for one call of a router."""
    probabilities = _probabilities(routing)
    top_k, amounts = _expert_load(routing, probabilities)
    load = None if amounts is None or not amounts.sum() else amounts / amounts.sum()
    tokens = routing.tokens if routing.choices is not None or probabilities is None else len(probabilities)
    return RouterRow(
        call.forward.micro_step,
        call.fqn.vpp_stage,
        call.fqn.name,
        call.index,
        routing.router.experts,
        tokens,
        top_k,
        None if load is None else load.tolist(),
        None if load is None else float(_entropy(load)),
        None if probabilities is None else float(_entropy(probabilities).mean()),
        routing.choices is None,
    )
