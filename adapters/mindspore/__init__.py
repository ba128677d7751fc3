"""The MindSpore monitors, and the callback for `Model.train`."""

from trainprobe.adapters.mindspore.callback import ProbeCallback
from trainprobe.adapters.mindspore.monitors import (
    MindSporeGradMonitor,
    MindSporeOptimizerMonitor,
    MindSporeParamMonitor,
)

__all__ = ["MindSporeGradMonitor", "MindSporeOptimizerMonitor", "MindSporeParamMonitor", "ProbeCallback"]
