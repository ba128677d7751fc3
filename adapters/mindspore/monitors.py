"""The MindSpore monitors. Each adds MindSpore's specifics to its abstract monitor, and most can run standalone."""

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
    """The base of the MindSpore monitors that follow forward and backward passes."""

    def autograd(self, reader: Any) -> Autograd:
        """Create the object through which the monitor follows MindSpore's passes."""
        return MindSporeAutograd(reader)


class MindSporeParamMonitor(_MindSporeMonitor, ParamMonitor):
    """`ParamMonitor` for MindSpore. It can also run standalone."""


class MindSporeGradMonitor(_MindSporeMonitor, GradMonitor):
    """`GradMonitor` for MindSpore. It can also run standalone."""


class MindSporeOptimizerMonitor(_MindSporeMonitor, OptimizerMonitor):
    """`OptimizerMonitor` for MindSpore. It can also run standalone."""


class MindSporeDataMonitor(_MindSporeMonitor, DataMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Create the object through which the monitor reads MindSpore tensors."""
        return MindSporeData(reader, undo)

    def module_access(self) -> ModuleAccess:
        """Create the object through which the monitor watches and inspects cells."""
        return MindSporeModules(cast(MindSporeData, self.access), self)

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        """Start logging the batches of dataset iterators until `undo` is closed, and return the log."""
        undo.callback(loaders.watch_loaders(partial(self.context.loop.failed, self.kind)))
        return loaders.LOG


class MindSporeLossMonitor(_MindSporeMonitor, LossMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Create the object through which the monitor reads MindSpore tensors."""
        return MindSporeData(reader, undo)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Install the monitor, with the patches that report each differentiated loss to it."""
        super().install(context, undo)
        LossWatch(self, cast(MindSporeData, self.access), undo)

    def graph(self) -> Graph:
        """Create the view of MindSpore's autograd graph that is used to split a loss into its terms."""
        return MindSporeGraph()

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        """Report each addition of two single numbers to `sums`, and return a function that stops it."""
        return cast(MindSporeData, self.access).patch(partial(ADDITIONS.watching.add, sums))


class MindSporeCopiesMonitor(_MindSporeMonitor, CopiesMonitor):
    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Create the object through which the monitor reads MindSpore tensors."""
        return MindSporeData(reader, undo)

    def holdings(self, step: Step) -> Holdings:
        """Find the program's copies of the model's weights, and the step count of its learning-rate scheduler."""
        return holdings(FRAMEWORK, step.source.model.parameters(), step.source.optimizer.instance)


class MindSporeActivationMonitor(_MindSporePassMonitor, ActivationMonitor):
    def check_seen(self, coverage: Coverage) -> None:
        """Record gaps for what the passes did not show, including gradients in versions without autograd nodes."""
        super().check_seen(coverage)
        if obstacle := _compat.no_nodes():
            self.tracker.omit("*", f"grad_input and grad_output cannot be recorded: {obstacle}")


class MindSporeLocalGradMonitor(_MindSporePassMonitor, LocalGradMonitor):
    def watch(self, parameters: list[Any]) -> None:
        """Start receiving each backward pass's gradients, or stop if `parameters` is empty."""
        cast(MindSporeAutograd, self.tracker.autograd).on_result = self._on_backward_result if parameters else None

    def _on_backward_result(self, weights: Any, result: Any) -> None:
        """Pass each weight's gradient in a backward pass's result to `on_gradient`, last weight first."""
        with self.tracker.log:
            for weight, gradient in reversed(paired(weights, result)):
                self.on_gradient(id(weight), gradient)


class MindSporeHistogramMonitor(_MindSporeMonitor, HistogramMonitor):
    """`HistogramMonitor` for MindSpore. It can also run standalone."""


class MindSporeSpectralMonitor(_MindSporeMonitor, SpectralMonitor):
    """`SpectralMonitor` for MindSpore. It can also run standalone."""


class MindSporeAttentionMonitor(_MindSporePassMonitor, AttentionMonitor):
    obstacle = staticmethod(_compat.no_operations)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Install the monitor, and create the dispatch mode that finds softmax operations."""
        super().install(context, undo)
        self._mode = SoftmaxMode(self, cast(MindSporeAutograd, self.tracker.autograd))

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Enter the softmax dispatch mode for the length of an outermost cell call, unless it is a recomputation."""
        if self.modules and self.tracker.depth == 1 and not frame.again:
            frame.undo = patches.DISPATCH_MODE.apply(self._mode)


class MindSporeSlicesMonitor(_MindSporeMonitor, SlicesMonitor):
    """`SlicesMonitor` for MindSpore. It can also run standalone."""


class MindSporeRouterMonitor(_MindSporePassMonitor, RouterMonitor):
    """`RouterMonitor` for MindSpore. It can also run standalone."""


class MindSporeOpMonitor(_MindSporePassMonitor, OpMonitor):
    obstacle = staticmethod(_compat.no_operations)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Install the monitor, with the watch that shows it each operation."""
        self._watch = OperationWatch(self, undo)
        super().install(context, undo)

    def check_seen(self, coverage: Coverage) -> None:
        """Report that compiled code hid operations if any ran, and otherwise make the usual check of what was seen."""
        self.met_compiled_code() if self.is_watching and coverage.compiled else super().check_seen(coverage)

    def leave(self) -> None:
        """Stop watching operations until the next forward pass."""
        self._watch.leave()


class MindSporeCollectiveMonitor(CollectiveMonitor):
    """`CollectiveMonitor` for MindSpore. It works only in a probe, and cannot run standalone."""

    framework = "mindspore"

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Install the monitor, and patch the communication operators."""
        super().install(context, undo)
        self._watch = CollectiveWatch(self, undo)

    def read_results(self) -> None:
        """Record the outputs of the step's collectives, once the step is over."""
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
