"""The monitors on MindSpore. Each adds to its abstract monitor what only MindSpore knows, and can work alone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from trainprobe.adapters.common.copies import holdings
from trainprobe.adapters.common.standalone import StandaloneMonitor
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.attention import SoftmaxMode
from trainprobe.adapters.mindspore.autograd.graph import MindSporeAutograd
from trainprobe.adapters.mindspore.autograd.local_grad import paired
from trainprobe.adapters.mindspore.autograd.operations import OperationWatch
from trainprobe.adapters.mindspore.data import loaders
from trainprobe.adapters.mindspore.data.access import MindSporeData, MindSporeModules
from trainprobe.adapters.mindspore.data.losses import LossWatch
from trainprobe.adapters.mindspore.data.sums import ADDITIONS, MindSporeGraph
from trainprobe.adapters.mindspore.distributed.collectives import CollectiveWatch
from trainprobe.adapters.mindspore.framework import FRAMEWORK
from trainprobe.core.data.access import DataAccess
from trainprobe.core.data.draws import DrawLog
from trainprobe.core.data.entries import ModuleAccess
from trainprobe.core.data.sums import Graph, Sums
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
from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.frames import Coverage, Frame


class _MindSporeMonitor(StandaloneMonitor):
    framework = "mindspore"


class _MindSporePassMonitor(_MindSporeMonitor, PassMonitor):
    def autograd(self, reader: Any) -> Autograd:
        return MindSporeAutograd(reader)


class MindSporeParamMonitor(_MindSporeMonitor, ParamMonitor):
    """`ParamMonitor`, able to work alone."""


class MindSporeGradMonitor(_MindSporeMonitor, GradMonitor):
    """`GradMonitor`, able to work alone."""


class MindSporeOptimizerMonitor(_MindSporeMonitor, OptimizerMonitor):
    """`OptimizerMonitor`, able to work alone."""


class MindSporeDataMonitor(_MindSporeMonitor, DataMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return MindSporeData(reader, undo)

    def module_access(self) -> ModuleAccess:
        return MindSporeModules(cast(MindSporeData, self.access), self)

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        undo.callback(loaders.watch_loaders(partial(self.context.loop.failed, self.kind)))
        return loaders.LOG


class MindSporeLossMonitor(_MindSporeMonitor, LossMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return MindSporeData(reader, undo)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        LossWatch(self, cast(MindSporeData, self.access), undo)

    def graph(self) -> Graph:
        return MindSporeGraph()

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        return cast(MindSporeData, self.access).patch(partial(ADDITIONS.watching.add, sums))


class MindSporeCopiesMonitor(_MindSporeMonitor, CopiesMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        return MindSporeData(reader, undo)

    def holdings(self, step: Step) -> Holdings:
        return holdings(FRAMEWORK, step.source.model.parameters(), step.source.optimizer.instance)


class MindSporeActivationMonitor(_MindSporePassMonitor, ActivationMonitor):
    def check_seen(self, coverage: Coverage) -> None:
        super().check_seen(coverage)
        if obstacle := _compat.no_nodes():
            self.tracker.omit("*", f"grad_input and grad_output cannot be recorded: {obstacle}")


class MindSporeLocalGradMonitor(_MindSporePassMonitor, LocalGradMonitor):
    def watch(self, parameters: list[Any]) -> None:
        cast(MindSporeAutograd, self.tracker.autograd).on_result = self._on_result if parameters else None

    def _on_result(self, weights: Any, result: Any) -> None:
        with self.tracker.log:
            for weight, gradient in reversed(paired(weights, result)):
                self.on_gradient(id(weight), gradient)


class MindSporeHistogramMonitor(_MindSporeMonitor, HistogramMonitor):
    """`HistogramMonitor`, able to work alone."""


class MindSporeSpectralMonitor(_MindSporeMonitor, SpectralMonitor):
    """`SpectralMonitor`, able to work alone."""


class MindSporeAttentionMonitor(_MindSporePassMonitor, AttentionMonitor):
    obstacle = staticmethod(_compat.no_operations)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._mode = SoftmaxMode(self, cast(MindSporeAutograd, self.tracker.autograd))

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.modules and self.tracker.depth == 1 and not frame.again:
            frame.undo = patches.DISPATCH_MODE.apply(self._mode)


class MindSporeSlicesMonitor(_MindSporeMonitor, SlicesMonitor):
    """`SlicesMonitor`, able to work alone."""


class MindSporeRouterMonitor(_MindSporePassMonitor, RouterMonitor):
    """`RouterMonitor`, able to work alone."""


class MindSporeOpMonitor(_MindSporePassMonitor, OpMonitor):
    obstacle = staticmethod(_compat.no_operations)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self._watch = OperationWatch(self, undo)
        super().install(context, undo)

    def check_seen(self, coverage: Coverage) -> None:
        self.met_compiled_code() if self.is_watching and coverage.compiled else super().check_seen(coverage)

    def leave(self) -> None:
        self._watch.leave()


class MindSporeCollectiveMonitor(CollectiveMonitor):
    """It works only in a probe."""

    framework = "mindspore"

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._watch = CollectiveWatch(self, undo)

    def read_results(self) -> None:
        self._watch.end_step()


MONITORS: dict[str, type[Monitor]] = registry.MONITORS | {
    monitor.kind: monitor
    for monitor in (
        MindSporeParamMonitor,
        MindSporeGradMonitor,
        MindSporeOptimizerMonitor,
        MindSporeDataMonitor,
        MindSporeLossMonitor,
        MindSporeCopiesMonitor,
        MindSporeActivationMonitor,
        MindSporeLocalGradMonitor,
        MindSporeHistogramMonitor,
        MindSporeSpectralMonitor,
        MindSporeAttentionMonitor,
        MindSporeSlicesMonitor,
        MindSporeRouterMonitor,
        MindSporeCollectiveMonitor,
        MindSporeOpMonitor,
    )
}
