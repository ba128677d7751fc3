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
    """The base of the PyTorch monitors that can also be used alone, without a probe."""

    framework = "torch"


class _TorchPassMonitor(_TorchMonitor, PassMonitor):
    """The base of the PyTorch monitors that follow forward and backward passes."""

    obstacle = staticmethod(_compat.no_passes)

    def autograd(self, reader: Any) -> Autograd:
        """Return the monitor's access to PyTorch's autograd graph."""
        return TorchAutograd(reader)


class TorchParamMonitor(_TorchMonitor, ParamMonitor):
    """Records the statistics of a PyTorch model's weights."""

    def weights(self, step: Step) -> TensorGroup:
        """Return the step's weights, with quantised ones beyond the decoding limit marked as unreadable."""
        group = step.weights()
        limited = within_decoding_limit(group.tensors)
        return group if limited is group.tensors else TensorGroup(group.scope, group.places, limited)


class TorchGradMonitor(_TorchMonitor, GradMonitor):
    """The `GradMonitor` for PyTorch, which can also be used without a probe."""


class TorchOptimizerMonitor(_TorchMonitor, OptimizerMonitor):
    """The `OptimizerMonitor` for PyTorch, which can also be used without a probe."""


class TorchDataMonitor(_TorchMonitor, DataMonitor):
    """Records the batches that a PyTorch model takes, and the DataLoaders that they come from."""

    obstacle = staticmethod(lambda: _compat.no_module_calls() or _compat.no_loaders())

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Return the object that reads PyTorch's batch tensors."""
        return TorchData(reader)

    def module_access(self) -> ModuleAccess:
        """Hide this monitor's callbacks from the compiler, and return the object that watches module calls for it."""
        _compat.never_compile(self.leave)
        self.watch_logits = _compat.disable(self.watch_logits)  # type: ignore[method-assign]
        return TorchModules(Watcher.of(self.watched, _compat.disable(self.enter), self.leave))

    def watch_loaders(self, undo: ExitStack) -> DrawLog:
        """Start recording the DataLoaders' batches until `undo` is closed, and return the log that they go to."""
        undo.callback(loaders.watch_loaders(partial(self.context.loop.failed, self.kind)))
        return loaders.LOG


class TorchLossMonitor(_TorchMonitor, LossMonitor):
    """Records each loss that a PyTorch program sends backward, and its terms."""

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Return the object that reads PyTorch's loss and label tensors."""
        return TorchData(reader)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up, and intercept `backward` calls until `undo` is closed."""
        super().install(context, undo)
        undo.callback(watch_losses(self))

    def scale_without_step(self) -> Lazy[float | None]:
        """Return the loss scale of the program's `GradScaler`: None if none is in use, and NaN if several are."""
        scalers = [scaler for reference in self._scalers if (scaler := reference()) is not None]
        scales = [scale for scale in map(_compat.scale_tensor, scalers) if scale is not None]
        return None if not scales else self.access.number(scales[0]) if len(scales) == 1 else math.nan

    @cached_property
    def _scalers(self) -> list[Callable[[], Any]]:
        """Return weak references to the `GradScaler`s that existed when this was first asked."""
        return live_scalers()

    def undefined_operation(self, loss: Any) -> str | None:
        """Describe the operation that made the loss NaN or Inf, or return None if its graph does not show one."""
        return undefined.undefined_operation(loss)

    def graph(self) -> Graph:
        """Return the reader of autograd graphs with which a loss is split into terms."""
        return TorchGraph()

    def watch_sums(self, sums: Sums) -> Callable[[], None]:
        """Tell `sums` of each addition of scalar losses, and return a function that stops this."""
        return ADDITIONS.watching.add(sums)


class TorchCopiesMonitor(_TorchMonitor, CopiesMonitor):
    """The `CopiesMonitor` for PyTorch, which can also be used without a probe."""

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        """Return the object that reads PyTorch's tensors."""
        return TorchData(reader)

    def holdings(self, step: Step) -> Holdings:
        """Find the program's other copies of the model's weights, and its scheduler's step count."""
        return holdings(FRAMEWORK, step.source.model.parameters(), step.source.optimizer.instance)


class TorchActivationMonitor(_TorchPassMonitor, ActivationMonitor):
    """The `ActivationMonitor` for PyTorch, which can also be used without a probe."""


class TorchLocalGradMonitor(_TorchPassMonitor, LocalGradMonitor):
    """Records each backward pass's own gradient of PyTorch parameters, before it is accumulated."""

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up, with an empty set of gradient hooks."""
        self._hooks = GradientHooks(self)
        super().install(context, undo)

    def watch(self, parameters: list[Any]) -> None:
        """Put gradient hooks on exactly these parameters."""
        self._hooks.watch(parameters)


class TorchHistogramMonitor(_TorchMonitor, HistogramMonitor):
    """The `HistogramMonitor` for PyTorch, which can also be used without a probe."""


class TorchSpectralMonitor(_TorchMonitor, SpectralMonitor):
    """The `SpectralMonitor` for PyTorch, which can also be used without a probe."""


class TorchAttentionMonitor(_TorchPassMonitor, AttentionMonitor):
    """Records the largest logit and the entropy of attention in a PyTorch model."""

    obstacle = staticmethod(lambda: _compat.no_passes() or _compat.no_function_modes())

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up, with the watch that intercepts attention calls."""
        super().install(context, undo)
        self._watch = AttentionWatch(self)

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Start intercepting attention for this module call, if any module is watched."""
        if self.modules:
            self._watch.enter(frame)


class TorchSlicesMonitor(_TorchMonitor, SlicesMonitor):
    """The `SlicesMonitor` for PyTorch, which can also be used without a probe."""


class TorchRouterMonitor(_TorchPassMonitor, RouterMonitor):
    """The `RouterMonitor` for PyTorch, which can also be used without a probe."""


class TorchOpMonitor(_TorchPassMonitor, OpMonitor):
    """Records the inputs and outputs of each PyTorch operation, forward and backward."""

    obstacle = staticmethod(lambda: _compat.no_passes() or _compat.no_operations() or _compat.no_mode_stack())

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up, with the watch that intercepts operations."""
        self._watch = OperationWatch(self, undo)
        super().install(context, undo)

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Start intercepting operations when the outermost module is called in a watched pass."""
        super().before_call(frame, args, kwargs)
        if self.tracker.depth == 1 and not frame.again and self.is_watching:
            self._watch.enter()

    def leave(self) -> None:
        """Stop intercepting this thread's operations until its next pass."""
        self._watch.leave()


class TorchCollectiveMonitor(CollectiveMonitor):
    """Records PyTorch's collectives, such as all-reduce. Unlike the other monitors, it works only in a probe."""

    framework, obstacle = "torch", staticmethod(_compat.no_collectives)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up, and intercept collectives until `undo` is closed."""
        super().install(context, undo)
        self._watch = CollectiveWatch(self, undo)

    def read_results(self) -> None:
        """Read the outputs of the step's collectives that are still pending, as the step ends."""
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
