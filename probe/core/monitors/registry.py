"""The built-in monitors. A new one is listed here, and needs a framework's subclass only for what that adds."""

from typing import Literal

from trainprobe.core.monitors.activation import ActivationMonitor
from trainprobe.core.monitors.attention import AttentionMonitor
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.collective import CollectiveMonitor
from trainprobe.core.monitors.copies import CopiesMonitor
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

MonitorName = Literal[
    "param",
    "optimizer",
    "grad",
    "data",
    "loss",
    "copies",
    "activation",
    "local_grad",
    "histogram",
    "spectral",
    "attention",
    "slices",
    "router",
    "collective",
    "op",
]
_TENSOR_CLASSES = ParamMonitor, OptimizerMonitor, GradMonitor
_DEFAULT = (*_TENSOR_CLASSES, DataMonitor, LossMonitor, CopiesMonitor)
_DEEP = (
    ActivationMonitor,
    LocalGradMonitor,
    HistogramMonitor,
    SpectralMonitor,
    AttentionMonitor,
)  # a finding may switch these on
_OTHERS = (SlicesMonitor, RouterMonitor, CollectiveMonitor, OpMonitor)

MONITORS: dict[str, type[Monitor]] = {monitor.kind: monitor for monitor in (*_DEFAULT, *_DEEP, *_OTHERS)}
DEFAULT_MONITORS = tuple(monitor.kind for monitor in _DEFAULT)
# assumed for a step that does not list its monitors
TENSOR_MONITORS = tuple(monitor.kind for monitor in _TENSOR_CLASSES)
DEEP_MONITORS = tuple(monitor.kind for monitor in _DEEP)
