"""The base of the `data` and `loss` monitors. Both see every pass, and keep rows until a step takes them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from trainprobe.core.data.access import DataAccess
from trainprobe.core.monitors.base import ContinuousMonitor, MonitorContext
from trainprobe.core.monitors.step import Step
from trainprobe.core.selection import Selection

MOST_WAITING = 256  # passes, after which their rows are stored without a step
# Builds rows, by table. A call may wait for a device, unless the step's results have arrived.
Rows = Callable[[], dict[str, list[Any]]]


class FeedMonitor(ContinuousMonitor):
    """A monitor that collects rows between steps, for the next step to take. An error in it costs only its own rows."""

    filters_parameters = is_paced = is_armed_each_step = False

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        raise NotImplementedError

    def take(self, optimizer: str, step: Step | None, is_last: bool) -> Rows | None:
        """Remove the rows that wait for this optimizer, and return a function that builds them, or None.

        `step` is the step that has ended, or None if the rows are stored without one.
        """
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self.context, self.access = context, self.data_access(context.sources()[0].reader, undo)
        self.selection, self.due = Selection(), False

    def arm(self, selection: Selection, due: bool) -> None:
        self.selection, self.due = selection, due

    def after_step(self, step: Step) -> None:
        if (rows := self.take(step.optimizer, step, False)) is not None:
            step.add_tables(rows)

    def without_step(self, optimizer: str, step: Callable[[], int], is_last: bool) -> Rows | None:
        rows = self.take(optimizer, None, is_last)
        return None if rows is None or not self.selection.records(step()) else rows
