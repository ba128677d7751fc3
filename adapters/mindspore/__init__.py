"""The MindSpore monitors, and the callback for `Model.train`."""

from trainprobe.adapters.mindspore.callback import ProbeCallback
from trainprobe.adapters.mindspore.monitors import (
    MindSporeActivationMonitor,
    MindSporeAttentionMonitor,
    MindSporeGradMonitor,
    MindSporeHistogramMonitor,
    MindSporeLocalGradMonitor,
    MindSporeOptimizerMonitor,
    MindSporeParamMonitor,
    MindSporeSpectralMonitor,
)

__all__ = [
    "MindSporeActivationMonitor",
    "MindSporeAttentionMonitor",
    "MindSporeGradMonitor",
    "MindSporeHistogramMonitor",
    "MindSporeLocalGradMonitor",
    "MindSporeOptimizerMonitor",
    "MindSporeParamMonitor",
    "MindSporeSpectralMonitor",
    "ProbeCallback",
]
