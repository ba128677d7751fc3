"""Observes the communication operators that MindSpore runs in PyNative mode."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import communication

from trainprobe.adapters.common.lines import call_site_text, flattened
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.core.launch import current_launch
from trainprobe.core.monitors.collective import CollectiveMonitor, Ticket
from trainprobe.core.schema import COMM_IN, COMM_OUT
from trainprobe.core.shards import ranks_text

_KINDS = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AlltoAll": "all_to_all",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "Barrier": "barrier",
    "Send": "send",
    "Receive": "recv",
}


def _tensors_in(values: Any) -> list[Any]:
    """Return the tensors in a value or in nested lists and tuples."""
    return [value for value in flattened([values]) if isinstance(value, ms.Tensor)]


class CollectiveWatch:
    """Reports each collective, with its inputs and outputs, to the `collective` monitor.

    Reading an output would wait for the collective, so outputs are read when the step ends and the program is past
    them.
    """

    def __init__(self, monitor: CollectiveMonitor, undo: ExitStack) -> None:
        self._monitor = monitor
        self._results: list[tuple[Ticket, str, list[Any], list[int]]] = []
        for name, kind in _KINDS.items():
            undo.callback(patches.COLLECTIVE_CALL.apply(partial(self._around_collective, kind), name))
        undo.callback(setattr, self, "_results", [])

    def _around_collective(self, kind: str, call: Callable[..., Any], operator: Any, /, *args: Any) -> Any:
        """Run an intercepted collective, record the call and its inputs, and keep its outputs for the step's end."""
        monitor, ticket = self._monitor, None
        with monitor:
            if monitor.due:
                sent, group = _tensors_in(args), str(operator.attrs.get("group"))
                is_world = group == communication.GlobalComm.WORLD_COMM_GROUP
                ranks = (
                    range(communication.get_group_size()) if is_world else communication.get_process_group_ranks(group)
                )
                detail = ", ".join(str(operator.attrs[key]) for key in ("op", "root_rank") if key in operator.attrs)
                numel_and_dtype = sum(tensor.size for tensor in sent), str(sent[0].dtype).lower() if sent else None
                ticket = monitor.call(
                    kind, group, ranks_text(ranks), detail or None, *numel_and_dtype, call_site_text()
                )
                monitor.add(ticket, COMM_IN, sent)
        result = call(operator, *args)
        with monitor:
            if ticket is not None and kind not in ("send", "barrier"):
                outputs = _tensors_in(result)
                self._results.append((ticket, kind, outputs, [_compat.version(tensor) for tensor in outputs]))
        return result

    def end_step(self) -> None:
        """Record the outputs of this step's collectives, except those that the program has since changed in place."""
        results, self._results = self._results, []
        for ticket, kind, outputs, versions in results:
            if versions == [_compat.version(tensor) for tensor in outputs]:
                self._monitor.add(ticket, COMM_OUT, outputs)
            else:
                self._monitor.omit(kind, "comm_out cannot be read: the program changed it meanwhile")
        if not self._monitor.calls and not current_launch().alone:
            self._monitor.omit("*", "no collective was seen: graphs, DistributedGradReducer and mint hide theirs")
