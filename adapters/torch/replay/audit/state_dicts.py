"""Trying whether the state_dicts of a model and its optimizer hold all that the next step rests on."""

import copy
from typing import Any, cast

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.replay import named_modules
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.audit.ops import versions_kept
from trainprobe.adapters.torch.replay.audit.snapshot import Snapshot
from trainprobe.adapters.torch.replay.model_state import ModelState, gradients_aside
from trainprobe.adapters.torch.replay.operations import ReplayMode
from trainprobe.adapters.torch.replay.run import PassRun
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.core.runtime.signals import handlers_held
from trainprobe.core.source import Source
from trainprobe.replay.audit.verdicts import NotChecked

_MOST_WEIGHTS, _MOST_WEIGHTS_IN_A_TRIAL = 50_000_000, 500_000_000  # of which several copies go to the host


class StateDictTrial:
    def __init__(self, source: Source, run: PassRun) -> None:
        self._source, self._run = source, run

    def _objects(self) -> tuple[dict[str, Any], dict[str, Any]]:
        optimizers = cast(TorchOptimizer, self._source.optimizer).optimizers()
        modules = named_modules(cast(CatalogView, self._source.model))
        named = {f"model.{prefix}".rstrip("."): module for prefix, module in modules.items()}
        return named, {"optimizer" + "'" * index: one for index, one in enumerate(reversed(optimizers))}

    def remember_start(self, may_leave_traces: bool) -> object:
        """The experiment makes real updates, so it needs an optimizer that changes nothing but its own state."""
        most = _MOST_WEIGHTS_IN_A_TRIAL if may_leave_traces else _MOST_WEIGHTS
        if sum(weight.numel() for weight in self._source.model.parameters().parameters) > most:
            raise NotChecked(f"the model has over {most:,} weights, too many to copy")
        modules, optimizers = self._objects()
        own = {id(weight) for module in modules.values() for weight in module.parameters(recurse=False)}
        if any(id(weight) not in own for group in self._source.optimizer.groups() for weight in group):
            raise NotChecked("the optimizer holds tensors outside the model, which the program must save itself")
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers.values()):
            raise NotChecked("the optimizer's step needs a closure")
        is_known = all(
            type(optimizer).__module__.startswith("torch.optim.") and not _compat.has_foreign_step_hooks(optimizer)
            for optimizer in optimizers.values()
        )
        if not may_leave_traces and (not is_known or any(map(_compat.has_own_state_dict, modules.values()))):
            raise NotChecked(
                "the program's own code runs in an update or a load, so only `trainprobe check` tries this"
            )
        return Snapshot(modules), Snapshot(optimizers)

    @handlers_held()
    def lost(self, start: object) -> list[str] | None:
        """A new process is stood in for by taking back all that a step changes."""
        modules, optimizers = self._objects()
        model_at_start, optimizer_at_start = cast(tuple[Snapshot, Snapshot], start)
        roots = {id(root := one.root()): root for one in self._source.model.modules()}
        owners, present = [*roots.values(), self._source.optimizer.instance], Snapshot(modules | optimizers)
        with self._run.sandbox(ModelState(())) as undo:
            held = (tensor for root in roots.values() for tensor in (*root.parameters(), *root.buffers()))
            undo.enter_context(versions_kept(held))
            undo.callback(present.restore)
            saved = copy.deepcopy([owner.state_dict() for owner in owners])
            expected, changing = self._step(), set(present.changes())
            present.restore()
            noise = _distance(expected, self._step())
            present.restore()
            model_at_start.restore(changing)
            optimizer_at_start.restore()
            for owner, state in zip(owners, saved, strict=True):
                owner.load_state_dict(state)
            lost = [present.name_of(slot) for slot in present.changes() if slot in changing]
            return list(dict.fromkeys(lost)) if _distance(expected, self._step()) > 10 * noise else None

    def _step(self) -> list[torch.Tensor]:
        parameters = [parameter for _, parameter in self._run.parameters]
        with gradients_aside(parameters):
            with ReplayMode(None, None):
                self._run.forward()
                gradients = self._run.backward(1.0, None)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            self._source.optimizer.instance.step()
        return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


def _distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    return sum(float((one - other).abs().sum(dtype=torch.float64)) for one, other in zip(ours, theirs, strict=True))
