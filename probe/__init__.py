"""A flight recorder for neural-network training. `attach` records a run, and `load` reads one."""

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.core.errors import RecordingError, RecordingWarning, RunError, SettingsError

if TYPE_CHECKING:
    from trainprobe.analysis.compare import Comparison, compare
    from trainprobe.analysis.run import Run, load
    from trainprobe.api.origins import trace_nonfinite
    from trainprobe.api.probe import Probe, attach
    from trainprobe.core.batch import Finding
    from trainprobe.core.monitors import (
        ActivationMonitor,
        AttentionMonitor,
        GradMonitor,
        HistogramMonitor,
        LocalGradMonitor,
        OptimizerMonitor,
        ParamMonitor,
        SpectralMonitor,
    )

__version__ = "0.1.0"

__all__ = [
    "ActivationMonitor",
    "AttentionMonitor",
    "Comparison",
    "Finding",
    "GradMonitor",
    "HistogramMonitor",
    "LocalGradMonitor",
    "OptimizerMonitor",
    "ParamMonitor",
    "Probe",
    "RecordingError",
    "RecordingWarning",
    "Run",
    "RunError",
    "SettingsError",
    "SpectralMonitor",
    "attach",
    "compare",
    "load",
    "trace_nonfinite",
]

# Loaded on first use: a training process needs no pandas, and a reader no Numba.
_HOMES = {
    "Finding": "core.batch",
    **dict.fromkeys(["Comparison", "compare"], "analysis.compare"),
    **dict.fromkeys(["Run", "load"], "analysis.run"),
    **dict.fromkeys(["Probe", "attach"], "api.probe"),
    "trace_nonfinite": "api.origins",
    **{name: "core.monitors" for name in __all__ if name.endswith("Monitor")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
