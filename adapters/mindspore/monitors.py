"""Where MindSpore keeps parameters, gradients and optimizer state."""

from typing import TYPE_CHECKING, Any

import numpy as np

from trainprobe.adapters.framework import framework_named, settled
from trainprobe.adapters.mindspore import optimizers
from trainprobe.core.batch import Floats
from trainprobe.core.monitors import GradMonitor, Monitor, OptimizerMonitor, ParamMonitor
from trainprobe.core.protocols import Found, Roster, Source
from trainprobe.core.schema import EXP_AVG, GRAD
from trainprobe.core.settings import Settings

if TYPE_CHECKING:
    from trainprobe.adapters.mindspore.source import MindSporeSource


class _MindSporeMonitor(Monitor):
    def _sources(self, model: Any, optimizer: Any, settings: Settings) -> list[Source]:
        self._model = settled(model)
        return framework_named("mindspore").sources(self._model, optimizer, settings)


class MindSporeParamMonitor(_MindSporeMonitor, ParamMonitor):
    def parameters(self, source: "MindSporeSource", roster: Roster) -> list[Any]:
        return roster.parameters


class MindSporeGradMonitor(_MindSporeMonitor, GradMonitor):
    def gradients(self, source: "MindSporeSource", roster: Roster) -> Found:
        found = source.by_place(GRAD, source.gradients, roster, source.loss_scale())
        if not source.strays:
            return found
        strays = Found.present(GRAD, [source.strays.get(id(parameter)) for parameter in roster.parameters])
        return Found(GRAD, np.append(found.places, strays.places), [*found.tensors, *strays.tensors], found.divisor)


class MindSporeOptimizerMonitor(_MindSporeMonitor, OptimizerMonitor):
    def state(self, source: "MindSporeSource", roster: Roster) -> list[Found]:
        state = {} if source.inner is None else optimizers.state(source.inner)
        return [source.by_place(scope, values, roster) for scope, values in state.items()]

    def momentum(self, source: "MindSporeSource", roster: Roster) -> Found:
        inner = source.inner
        values = () if inner is None else optimizers.state(inner).get(optimizers.momentum_scope(inner), ())
        return source.by_place(EXP_AVG, values if values and not values[0].has_init else (), roster)

    def maximises(self, source: "MindSporeSource") -> list[bool]:
        groups = getattr(source.inner, "param_groups", None) or [{}] * len(source.groups())
        return [bool(group.get("maximize")) for group in groups]

    def adam_constants(self, source: "MindSporeSource", roster: Roster) -> Floats:
        constants = source.bias_corrections()
        return np.array([*constants, [None] * 3], np.float64)[roster.groups].T
