"""What MindSpore supplies to a session."""

from typing import Any

from trainprobe.adapters.common.adapter import Adapter
from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.optimizer import not_an_optimizer
from trainprobe.adapters.mindspore.device.reader import MindSporeReader
from trainprobe.adapters.mindspore.framework import FRAMEWORK
from trainprobe.adapters.mindspore.monitors import MONITORS
from trainprobe.adapters.mindspore.platform import MindSporePlatform
from trainprobe.adapters.mindspore.replay.replayer import MindSporeReplayer
from trainprobe.adapters.mindspore.step.families import inside
from trainprobe.adapters.mindspore.step.hooks import MindSporeHooks
from trainprobe.adapters.mindspore.step.optimizer import MindSporeOptimizer
from trainprobe.core.runtime.hooks import StepHooks


def _hooks_of(optimizer: Any, label: str, catalog: Catalog, exact: bool) -> list[StepHooks]:
    """Each optimizer inside a wrapper takes its own tuple of gradients, and so is followed on its own."""
    inner = [optimizer] if optimizer is None or FRAMEWORK.is_optimizer(optimizer) else inside(optimizer)
    if not inner:
        raise not_an_optimizer(optimizer, FRAMEWORK.name)
    labels = [label] if len(inner) == 1 else [f"{label}.{index}" for index in range(len(inner))]
    views = (
        MindSporeOptimizer(one, name, catalog, MindSporeReader(exact)) for one, name in zip(inner, labels, strict=True)
    )
    return [MindSporeHooks(view, optimizer) for view in views]


ADAPTER = Adapter(FRAMEWORK, MONITORS, _hooks_of, MindSporeReplayer, MindSporePlatform())
