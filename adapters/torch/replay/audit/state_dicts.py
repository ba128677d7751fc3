"""Testing whether the state_dicts of a model and its optimizer hold all that the next step depends on."""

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

_MOST_WEIGHTS, _MOST_WEIGHTS_IN_A_TRIAL = 50_000_000, 500_000_000  # several copies of the weights go to the host


class StateDictTrial:
    """Makes real optimizer steps with and without a save and load of the state_dicts, and undoes them."""

    def __init__(self, source: Source, run: PassRun) -> None:
        self._source, self._run = source, run

    def _modules_and_optimizers(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's modules and the optimizers, each under the name that a finding gives it."""
        optimizers = cast(TorchOptimizer, self._source.optimizer).optimizers()
        modules = named_modules(cast(CatalogView, self._source.model))
        named = {f"model.{prefix}".rstrip("."): module for prefix, module in modules.items()}
        return named, {"optimizer" + "'" * index: optimizer for index, optimizer in enumerate(reversed(optimizers))}

    def remember_start(self, may_leave_traces: bool) -> object:
        """Return snapshots of the model and the optimizer, or raise NotChecked if the experiment is
        unsafe or too large.

        The experiment makes real updates, so it needs an optimizer that changes nothing but its own state.
        """
        most = _MOST_WEIGHTS_IN_A_TRIAL if may_leave_traces else _MOST_WEIGHTS
        if sum(weight.numel() for weight in self._source.model.parameters().parameters) > most:
            raise NotChecked(f"the model has over {most:,} weights, too many to copy")
        modules, optimizers = self._modules_and_optimizers()
        model_weight_ids = {id(weight) for module in modules.values() for weight in module.parameters(recurse=False)}
        if any(id(weight) not in model_weight_ids for group in self._source.optimizer.groups() for weight in group):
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
        """Return the names of the state that a save and load loses, or None if the next step gives the same weights.

        A new process is simulated by rolling all that a step changes back to the snapshots `start`.
        """
        modules, optimizers = self._modules_and_optimizers()
        model_at_start, optimizer_at_start = cast(tuple[Snapshot, Snapshot], start)
        roots = {id(root := named_module.root()): root for named_module in self._source.model.modules()}
        owners, present = [*roots.values(), self._source.optimizer.instance], Snapshot(modules | optimizers)
        with self._run.sandbox(ModelState(())) as undo:
            tensors = (tensor for root in roots.values() for tensor in (*root.parameters(), *root.buffers()))
            undo.enter_context(versions_kept(tensors))
            undo.callback(present.restore)
            saved = copy.deepcopy([owner.state_dict() for owner in owners])
            expected, changing = self._train_step(), set(present.changes())
            present.restore()
            noise = _total_difference(expected, self._train_step())
            present.restore()
            model_at_start.restore(changing)
            optimizer_at_start.restore()
            for owner, state in zip(owners, saved, strict=True):
                owner.load_state_dict(state)
            lost = [present.name_of(slot) for slot in present.changes() if slot in changing]
            return list(dict.fromkeys(lost)) if _total_difference(expected, self._train_step()) > 10 * noise else None

    def _train_step(self) -> list[torch.Tensor]:
        """Run a forward and backward pass and a real optimizer step, and return CPU copies of the new weights."""
        parameters = [parameter for _, parameter in self._run.parameters]
        with gradients_aside(parameters):
            with ReplayMode(None, None):
                self._run.forward()
                gradients = self._run.backward(1.0, None)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            self._source.optimizer.instance.step()
        return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


def _total_difference(firsts: list[torch.Tensor], seconds: list[torch.Tensor]) -> float:
    """Return the sum of the absolute differences between two lists of tensors."""
    return sum(
        float((first - second).abs().sum(dtype=torch.float64)) for first, second in zip(firsts, seconds, strict=True)
    )
