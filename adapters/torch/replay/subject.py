"""A PyTorch model with the batch of a taped pass, for the experiments of a trial run."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any, cast

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.replay import named_modules
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.replay.model_state import ModelState, gradients_aside
from trainprobe.adapters.torch.replay.operations import ReplayMode
from trainprobe.adapters.torch.replay.run import PassRun
from trainprobe.adapters.torch.replay.snapshot import Snapshot
from trainprobe.adapters.torch.replay.tape import Given, TapedPass, results_of
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.core.data.draws import Draw
from trainprobe.core.replay.state import ReplayError
from trainprobe.core.replay.subject import MOST_FEATURES, Array, Subject
from trainprobe.core.source import Source

_HALVES = torch.float16, torch.bfloat16
_MOST_WEIGHTS = 500_000_000  # of which several copies go to the host


def _array(tensor: torch.Tensor) -> Array:
    values = tensor.detach().to_dense().cpu()
    return cast(Array, (values.float() if values.dtype in _HALVES else values.clone()).numpy())


def _with_weights(module: Any) -> Any:
    return module if next(module.parameters(recurse=False), None) is not None else None


def _some_features(result: torch.Tensor) -> torch.Tensor:
    is_wide = result.ndim > 1 and result.shape[-1] > 16 * MOST_FEATURES
    return result[..., :: result.shape[-1] // MOST_FEATURES] if is_wide else result


class TorchSubject(Subject):
    def __init__(
        self, taped: TapedPass, run: PassRun, source: Source, sources: list[Source], before: ModelState
    ) -> None:
        self._sources = sources
        self._taped, self._run, self._source, self._before = taped, run, source, before
        calls = [
            entry for entry in taped.entries if entry.is_module and next(entry.function.parameters(), None) is not None
        ]
        self._last, self.modules = calls[-1], run.modules
        self._givens = list(dict.fromkeys(one for one in calls[0].inputs if isinstance(one, Given)))
        self.inputs = [_array(given.value) for given in self._givens]
        with run.sandbox(before):
            prepared = [one for entry in taped.entries if entry.is_prepared for one in run.results(entry, {})]
        self.labels = [_array(one) for one in (*(given.value for given in taped.givens()), *prepared)]
        shape = max((one.shape for one in self.inputs), key=len, default=())[:2]
        if isinstance(taped.draw, Draw) and taped.draw.samples is not None and len(taped.draw.samples) in shape:
            self.batch_axis = taped.axis
        self.is_coarse = bool(self._last.autocast) or any(p.dtype in _HALVES for p in self._last.function.parameters())

    def outputs(self, inputs: Sequence[Array], draws_anew: bool = False) -> list[Array]:
        given = {one: torch.from_numpy(values).to(one.value) for one, values in zip(self._givens, inputs, strict=True)}
        latest: deque[Any] = deque(maxlen=1)
        with self._run.sandbox(self._before) as undo, ReplayMode(undo, None):
            for entry in (entry for entry in self._taped.entries if entry.is_module):
                entry.function.eval()
            undo.callback(watch(Watcher(_with_weights, lambda *_: True, lambda _, result: latest.append(result))))
            results = [one for one in self._run.results(self._last, given, draws_anew) if one.is_floating_point()]
        if not any(one.ndim for one in results):  # the model returns only its loss
            results += results_of(list(latest), ())
        return [_array(_some_features(one)) for one in results]

    def unregistered_layers(self) -> list[str]:
        known = set(map(id, self.modules)) | {
            id(one) for source in self._sources for one in source.model.parameters().parameters
        }
        found = []
        for prefix, module in named_modules(cast(CatalogView, self._source.model)).items():
            for name, value in vars(module).items():
                members = (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
                )
                layers = (one for one in members if isinstance(one, torch.nn.Module) and id(one) not in known)
                if any(
                    weight.grad is not None and id(weight) not in known for one in layers for weight in one.parameters()
                ):
                    found.append(prefix + name)
        return found

    def _objects(self) -> tuple[dict[str, Any], dict[str, Any]]:
        optimizers = cast(TorchOptimizer, self._source.optimizer).optimizers()
        modules = named_modules(cast(CatalogView, self._source.model))
        if sum(one.numel() for one in self._source.model.parameters().parameters) > _MOST_WEIGHTS:
            raise ReplayError(f"the model has over {_MOST_WEIGHTS:,} weights, too many to copy")
        named = {f"model.{prefix}".rstrip("."): module for prefix, module in modules.items()}
        return named, {"optimizer" + "'" * index: one for index, one in enumerate(reversed(optimizers))}

    def remember_start(self) -> object:
        return tuple(map(Snapshot, self._objects()))

    def lost_by_state_dicts(self, start: object) -> list[str] | None:
        """A new process is stood in for by taking back all that a step changes."""
        modules, optimizers = self._objects()
        if start is None:
            raise ReplayError("its first step was not seen")
        model_at_start, optimizer_at_start = cast(tuple[Snapshot, Snapshot], start)
        roots = {id(root := one.root()): root for one in self._source.model.modules()}
        owners, present = [*roots.values(), self._source.optimizer.instance], Snapshot(modules | optimizers)
        try:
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
        finally:
            present.restore()

    def _step(self) -> list[torch.Tensor]:
        parameters = [parameter for _, parameter in self._run.parameters]
        with self._run.eagerly(), gradients_aside(parameters):
            for parameter, gradient in zip(parameters, self._run.gradients(), strict=True):
                parameter.grad = gradient
            self._source.optimizer.instance.step()
        return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


def _distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    return sum(float((one - other).abs().sum(dtype=torch.float64)) for one, other in zip(ours, theirs, strict=True))
