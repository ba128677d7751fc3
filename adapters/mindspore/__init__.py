"""The MindSpore monitors and callback. They load on first use, since `trainprobe run` imports this package early."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprobe.adapters.mindspore.callback import ProbeCallback
    from trainprobe.adapters.mindspore.monitors import (
        MindSporeActivationMonitor,
        MindSporeAttentionMonitor,
        MindSporeCollectiveMonitor,
        MindSporeCopiesMonitor,
        MindSporeDataMonitor,
        MindSporeGradMonitor,
        MindSporeHistogramMonitor,
        MindSporeLocalGradMonitor,
        MindSporeLossMonitor,
        MindSporeOpMonitor,
        MindSporeOptimizerMonitor,
        MindSporeParamMonitor,
        MindSporeRouterMonitor,
        MindSporeSlicesMonitor,
        MindSporeSpectralMonitor,
    )

__all__ = [
    "MindSporeActivationMonitor",
    "MindSporeAttentionMonitor",
    "MindSporeCollectiveMonitor",
    "MindSporeCopiesMonitor",
    "MindSporeDataMonitor",
    "MindSporeGradMonitor",
    "MindSporeHistogramMonitor",
    "MindSporeLocalGradMonitor",
    "MindSporeLossMonitor",
    "MindSporeOpMonitor",
    "MindSporeOptimizerMonitor",
    "MindSporeParamMonitor",
    "MindSporeRouterMonitor",
    "MindSporeSlicesMonitor",
    "MindSporeSpectralMonitor",
    "ProbeCallback",
]


def __getattr__(name: str) -> Any:
    """Import a monitor class or the callback when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__name__}.monitors" if name.endswith("Monitor") else f"{__name__}.callback"), name
    )
