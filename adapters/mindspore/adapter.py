"""Assembles the MindSpore `Adapter`."""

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
    """Build the step hooks for an optimizer, or for each optimizer inside a wrapper.

    Each optimizer inside a wrapper takes its own tuple of gradients, and so is recorded separately.
    """
    members = [optimizer] if optimizer is None or FRAMEWORK.is_optimizer(optimizer) else inside(optimizer)
    if not members:
        raise not_an_optimizer(optimizer, FRAMEWORK.name)
    labels = [label] if len(members) == 1 else [f"{label}.{index}" for index in range(len(members))]
    views = (
        MindSporeOptimizer(member, name, catalog, MindSporeReader(exact))
        for member, name in zip(members, labels, strict=True)
    )
    return [MindSporeHooks(view, optimizer) for view in views]


ADAPTER = Adapter(FRAMEWORK, MONITORS, _hooks_of, MindSporeReplayer, MindSporePlatform())
