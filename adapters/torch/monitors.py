"""The monitors on PyTorch. Each adds to its abstract monitor what only PyTorch knows, and can work alone."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from trainprobe.adapters.common.copies import holdings
from trainprobe.adapters.common.standalone import StandaloneMonitor
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.autograd.attention import AttentionWatch
from trainprobe.adapters.torch.autograd.calls import Watcher
from trainprobe.adapters.torch.autograd.graph import TorchAutograd
from trainprobe.adapters.torch.autograd.local_grad import GradientHooks
from trainprobe.adapters.torch.autograd.operations import OperationWatch
from trainprobe.adapters.torch.data import loaders, undefined
from trainprobe.adapters.torch.data.access import TorchData, TorchModules
from trainprobe.adapters.torch.data.losses import live_scalers, watch_losses
from trainprobe.adapters.torch.data.sums import ADDITIONS, TorchGraph
from trainprobe.adapters.torch.distributed.collectives import CollectiveWatch
from trainprobe.adapters.torch.framework import FRAMEWORK
from trainprobe.adapters.torch.step.encodings import within_decoding_limit
from trainprobe.core.data.access import DataAccess
from trainprobe.core.data.draws import DrawLog
from trainprobe.core.data.entries import ModuleAccess
from trainprobe.core.data.sums import Graph, Sums
from trainprobe.core.lazy import Lazy
from trainprobe.core.monitors import registry
from trainprobe.core.monitors.activation import ActivationMonitor
from trainprobe.core.monitors.attention import AttentionMonitor
from trainprobe.core.monitors.base import Monitor, MonitorContext, PassMonitor
from trainprobe.core.monitors.collective import CollectiveMonitor
from trainprobe.core.monitors.copies import CopiesMonitor, Holdings
from trainprobe.core.monitors.data import DataMonitor
from trainprobe.core.monitors.grad import GradMonitor
from trainprobe.core.monitors.histogram import HistogramMonitor
from trainprobe.core.monitors.local_grad import LocalGradMonitor
from trainprobe.core.monitors.loss import LossMonitor
from trainprobe.core.monitors.op import OpMonitor
from trainprobe.core.monitors.optimizer import OptimizerMonitor
from trainprobe.core.monitors.param import ParamMonitor
from trainprobe.core.monitors.router import RouterMonitor
from trainprobe.core.monitors.slices import SlicesMonitor
from trainprobe.core.monitors.spectral import SpectralMonitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import TensorGroup
from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.frames import Frame


class _TorchMonitor(StandaloneMonitor):
    framework = "torch"


class _TorchPassMonitor(_TorchMonitor, PassMonitor):
    obstacle = staticmethod(_compat.no_passes)

    def autograd(self, reader: Any) -> Autograd:
        return TorchAutograd(reader)


class TorchParamMonitor(_TorchMonitor, ParamMonitor):
    def weights(self, step: Step) -> TensorGroup:
        group = step.weights()
        limited = within_decoding_limit(group.tensors)
        return group if limited is group.tensors else TensorGroup(group.scope, group.places, limited)


class TorchGradMonitor(_TorchMonitor, GradMonitor):
    """`GradMonitor`, able to work alone."""


class TorchOptimizerMonitor(_TorchMonitor, OptimizerMonitor):
    """`OptimizerMonitor`, able to work alone."""


class TorchDataMonitor(_TorchMonitor, DataMonitor):
    obstacle = staticmethod(lambda: _compat.no_module_calls() or _compat.no_loaders())

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return TorchData(reader)

    def module_access(self) -> ModuleAccess:
        _compat.never_compile(self.leave)
        self.watch_logits = _compat.disable(self.watch_logits)  # type: ignore[method-assign]
        return TorchModules(Watcher.of(self.watched, _compat.disable(self.enter), self.leave))

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        undo.callback(loaders.watch_loaders(partial(self.context.loop.failed, self.kind)))
        return loaders.LOG


class TorchLossMonitor(_TorchMonitor, LossMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return TorchData(reader)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        undo.callback(watch_losses(self))

    def scale_without_step(self) -> Lazy[float | None]:
        scalers = [scaler for reference in self._scalers if (scaler := reference()) is not None]
        scales = [scale for scale in map(_compat.scale_tensor, scalers) if scale is not None]
        return None if not scales else self.access.number(scales[0]) if len(scales) == 1 else math.nan

    @cached_property
    def _scalers(self) -> list[Callable[[], Any]]:
        return live_scalers()

    def undefined_operation(self, loss: Any) -> str | None:
        return undefined.undefined_operation(loss)

    def graph(self) -> Graph:
        return TorchGraph()

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        return ADDITIONS.watching.add(sums)


class TorchCopiesMonitor(_TorchMonitor, CopiesMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return TorchData(reader)

    def holdings(self, step: Step) -> Holdings:
        return holdings(FRAMEWORK, step.source.model.parameters(), step.source.optimizer.instance)


class TorchActivationMonitor(_TorchPassMonitor, ActivationMonitor):
    """`ActivationMonitor` on PyTorch's autograd graph."""


class TorchLocalGradMonitor(_TorchPassMonitor, LocalGradMonitor):
    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self._hooks = GradientHooks(self)
        super().install(context, undo)

    def watch(self, parameters: list[Any]) -> None:
        self._hooks.watch(parameters)


class TorchHistogramMonitor(_TorchMonitor, HistogramMonitor):
    """`HistogramMonitor`, able to work alone."""


class TorchSpectralMonitor(_TorchMonitor, SpectralMonitor):
    """`SpectralMonitor`, able to work alone."""


class TorchAttentionMonitor(_TorchPassMonitor, AttentionMonitor):
    obstacle = staticmethod(lambda: _compat.no_passes() or _compat.no_function_modes())

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._watch = AttentionWatch(self)

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.modules:
            self._watch.enter(frame)


class TorchSlicesMonitor(_TorchMonitor, SlicesMonitor):
    """`SlicesMonitor`, able to work alone."""


class TorchRouterMonitor(_TorchPassMonitor, RouterMonitor):
    """`RouterMonitor`, able to work alone."""


class TorchOpMonitor(_TorchPassMonitor, OpMonitor):
    obstacle = staticmethod(lambda: _compat.no_passes() or _compat.no_operations() or _compat.no_mode_stack())

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self._watch = OperationWatch(self, undo)
        super().install(context, undo)

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().before_call(frame, args, kwargs)
        if self.tracker.depth == 1 and not frame.again and self.is_watching:
            self._watch.enter()

    def leave(self) -> None:
        self._watch.leave()


class TorchCollectiveMonitor(CollectiveMonitor):
    """It works only in a probe."""

    framework, obstacle = "torch", staticmethod(_compat.no_collectives)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._watch = CollectiveWatch(self, undo)

    def read_results(self) -> None:
        self._watch.end_step()


MONITORS: dict[str, type[Monitor]] = registry.MONITORS | {
    monitor.kind: monitor
    for monitor in (
        TorchParamMonitor,
        TorchGradMonitor,
        TorchOptimizerMonitor,
        TorchDataMonitor,
        TorchLossMonitor,
        TorchCopiesMonitor,
        TorchActivationMonitor,
        TorchLocalGradMonitor,
        TorchHistogramMonitor,
        TorchSpectralMonitor,
        TorchAttentionMonitor,
        TorchSlicesMonitor,
        TorchRouterMonitor,
        TorchCollectiveMonitor,
        TorchOpMonitor,
    )
}
