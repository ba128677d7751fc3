"""A flight recorder for neural-network training. `attach` records a run, and `load` reads one."""

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.core.errors import BadStep, RecordingError, RecordingWarning, RunError, SettingsError

if TYPE_CHECKING:
    from trainprobe.analysis.compare.comparison import compare
    from trainprobe.analysis.compare.result import Comparison
    from trainprobe.analysis.incident import Incident
    from trainprobe.analysis.run import Run, load
    from trainprobe.api.origins import trace_nonfinite
    from trainprobe.api.probe import Probe, attach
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
    from trainprobe.core.monitors.step import Step
    from trainprobe.core.schema.findings import Finding
    from trainprobe.exporters.base import Destination, Exporter
    from trainprobe.rules.rule import Rule
    from trainprobe.rules.view import StepView

__version__ = "0.1.0"

__all__ = [
    "ActivationMonitor",
    "AttentionMonitor",
    "BadStep",
    "CollectiveMonitor",
    "Comparison",
    "CopiesMonitor",
    "DataMonitor",
    "Destination",
    "Exporter",
    "Finding",
    "GradMonitor",
    "HistogramMonitor",
    "Incident",
    "LocalGradMonitor",
    "LossMonitor",
    "Monitor",
    "OpMonitor",
    "OptimizerMonitor",
    "ParamMonitor",
    "Probe",
    "RecordingError",
    "RecordingWarning",
    "RouterMonitor",
    "Rule",
    "Run",
    "RunError",
    "SettingsError",
    "SlicesMonitor",
    "SpectralMonitor",
    "Step",
    "StepView",
    "attach",
    "compare",
    "load",
    "trace_nonfinite",
]

# Loaded on first use: a training process needs no pandas, and a reader no Numba.
_HOMES = {
    "Comparison": "analysis.compare.result",
    "compare": "analysis.compare.comparison",
    "Incident": "analysis.incident",
    "Run": "analysis.run",
    "load": "analysis.run",
    "trace_nonfinite": "api.origins",
    "Probe": "api.probe",
    "attach": "api.probe",
    "Finding": "core.schema.findings",
    "Monitor": "core.monitors.base",
    "Step": "core.monitors.step",
    "Destination": "exporters.base",
    "Exporter": "exporters.base",
    "Rule": "rules.rule",
    "StepView": "rules.view",
    "ActivationMonitor": "core.monitors.activation",
    "AttentionMonitor": "core.monitors.attention",
    "CollectiveMonitor": "core.monitors.collective",
    "CopiesMonitor": "core.monitors.copies",
    "DataMonitor": "core.monitors.data",
    "LossMonitor": "core.monitors.loss",
    "GradMonitor": "core.monitors.grad",
    "HistogramMonitor": "core.monitors.histogram",
    "LocalGradMonitor": "core.monitors.local_grad",
    "OpMonitor": "core.monitors.op",
    "OptimizerMonitor": "core.monitors.optimizer",
    "ParamMonitor": "core.monitors.param",
    "RouterMonitor": "core.monitors.router",
    "SlicesMonitor": "core.monitors.slices",
    "SpectralMonitor": "core.monitors.spectral",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
