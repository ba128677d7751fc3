"""Seeing the communication operators that MindSpore runs in PyNative mode."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import mindspore as ms
from mindspore import communication, ops

from trainprobe.adapters.origins import call_site_text, flattened
from trainprobe.core.launch import current_launch
from trainprobe.core.patch import intercept
from trainprobe.core.schema import COMM_IN, COMM_OUT
from trainprobe.core.shards import ranks_text
from trainprobe.core.traffic import Traffic

if TYPE_CHECKING:
    from trainprobe.adapters.source import HostSource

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


def _tensors(values: Any) -> list[Any]:
    return [value for value in flattened([values]) if isinstance(value, ms.Tensor)]


class Collectives:
    """To read a result would wait for it, so results are read when the step ends: the program is past them by then."""

    def __init__(self, traffic: Traffic, source: "HostSource") -> None:
        self._traffic, self._measure = traffic, source.measure
        self._results: list[tuple[tuple[int, int, int], str, list[Any], list[int]]] = []
        self._undo = ExitStack()
        for name, kind in _KINDS.items():
            self._undo.callback(intercept(getattr(ops, name), "__call__", partial(self._around, kind)))

    def close(self) -> None:
        self._undo.close()
        self._results = []

    def _around(self, kind: str, call: Callable[..., Any], operator: Any, /, *args: Any) -> Any:
        traffic, ticket = self._traffic, None
        with traffic:
            if traffic.due:
                sent, group = _tensors(args), str(operator.attrs.get("group"))
                whole = group == communication.GlobalComm.WORLD_COMM_GROUP
                ranks = range(communication.get_group_size()) if whole else communication.get_process_group_ranks(group)
                detail = ", ".join(str(operator.attrs[key]) for key in ("op", "root_rank") if key in operator.attrs)
                sizes = sum(tensor.size for tensor in sent), str(sent[0].dtype).lower() if sent else None
                ticket = traffic.call(kind, group, ranks_text(ranks), detail or None, *sizes, call_site_text())
                traffic.add(ticket, COMM_IN, list(map(self._measure, sent)))
        result = call(operator, *args)
        with traffic:
            if ticket is not None and kind not in ("send", "barrier"):
                made = _tensors(result)
                self._results.append((ticket, kind, made, [tensor._version for tensor in made]))
        return result

    def end_step(self) -> None:
        results, self._results = self._results, []
        for ticket, kind, made, versions in results:
            if versions == [tensor._version for tensor in made]:
                self._traffic.add(ticket, COMM_OUT, list(map(self._measure, made)))
            else:
                self._traffic.omit(kind, "comm_out cannot be read: the program changed it meanwhile")
        if not self._traffic.calls and not current_launch().alone:
            self._traffic.omit("*", "no collective was seen: graphs, DistributedGradReducer and mint hide theirs")
