"""Seeing PyTorch's collectives, where all of them pass: the dispatcher's `c10d` operators.

That takes in DDP's, which no Python function makes. Nothing here waits for a rank, and a result is read only
in a thread of the program, when that has waited for it: the backend's own thread would race with whoever frees it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from trainprobe.adapters.origins import call_site_text, flattened
from trainprobe.core.patch import intercept
from trainprobe.core.schema import COMM_IN, COMM_OUT
from trainprobe.core.shards import ranks_text
from trainprobe.core.traffic import Traffic

if TYPE_CHECKING:
    from trainprobe.adapters.source import HostSource

# For each operator: its kind, and the positions of the arguments that it sends and that it fills.
_OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], ("all_reduce", 0, 0)),
    **dict.fromkeys(
        ["allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"],
        ("all_gather", 1, 0),
    ),
    **dict.fromkeys(
        ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], ("reduce_scatter", 1, 0)
    ),
    **dict.fromkeys(["alltoall_", "alltoall_base_"], ("all_to_all", 1, 0)),
    **dict.fromkeys(["recv_", "recv_any_source_"], ("recv", None, 0)),
    **dict.fromkeys(["barrier", "monitored_barrier_"], ("barrier", None, None)),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "send": ("send", 0, None),
}
_KEY = torch._C.DispatchKey.BackendSelect  # every call has it, in any thread and mode, and no backend uses it here
_AFTER = torch._C._dispatch_keyset_full_after(_KEY)
_lock = threading.RLock()
_watching: list["Collectives"] = []
_installed = contextlib.ExitStack()


@dataclass(eq=False)
class _Result:
    call: tuple[int, int, int]
    kind: str
    tensors: list[Any]
    is_async: bool
    work: Any = None
    future: Any = None  # of a call of DDP's, which waits in C++ and then leaves the result alone
    versions: list[int] | None = None  # of the tensors at the call, if the backend fills them without counting that


def _dispatch(operator: Any, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    begun = [(one, one.before(operator, name, args)) for one in _watching[:] if one.traffic.due]
    result = operator.redispatch(keys & _AFTER, *args, **kwargs)
    for one, pending in begun:
        if pending is not None:
            one.after(pending, result)
    return result


def _around_wait(call: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call(work, *args, **kwargs)
    for one in _watching[:]:
        one.waited(lambda pending: pending.work is work)
    return result


def _wait_tensor(keys: Any, tensor: Any) -> Any:
    result = torch.ops._c10d_functional.wait_tensor.default.redispatch(keys & _AFTER, tensor)
    for one in _watching[:]:
        one.waited(
            lambda pending: any(tensor.untyped_storage() is other.untyped_storage() for other in pending.tensors)
        )
    return result


def _install() -> None:
    operators, functional = torch.library.Library("c10d", "IMPL"), torch.library.Library("_c10d_functional", "IMPL")
    _installed.callback(operators._destroy)
    _installed.callback(functional._destroy)
    for name in (name for name in _OPERATORS if hasattr(torch.ops.c10d, name)):
        kernel = torch.compiler.disable(partial(_dispatch, getattr(torch.ops.c10d, name).default, name))
        operators.impl(name, kernel, _KEY.name, with_keyset=True)
    functional.impl("wait_tensor", torch.compiler.disable(_wait_tensor), _KEY.name, with_keyset=True)
    _installed.callback(intercept(torch.distributed.Work, "wait", _around_wait))


class Collectives:
    def __init__(self, traffic: Traffic, source: "HostSource") -> None:
        self.traffic, self._measure = traffic, source.measure
        self._ranks: dict[str, str] = {}
        self._pending: list[_Result] = []
        self._lock = threading.RLock()
        with _lock:
            if not _watching and torch.distributed.is_available():
                _install()
            _watching.append(self)

    def close(self) -> None:
        with _lock:
            _watching.remove(self)
            if not _watching:
                _installed.close()
        self._pending = []

    def before(self, operator: Any, name: str, args: tuple[Any, ...]) -> _Result | None:
        with self.traffic, _quietly():
            kind, *positions = _OPERATORS[name]
            sent, filled = ([] if at is None else list(flattened([args[at]])) for at in positions)
            if any(tensor.is_meta or hasattr(tensor, "fake_mode") for tensor in sent + filled):
                return None  # a compiler is tracing
            named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
            group = torch.distributed.ProcessGroup.unbox(named["process_group"])
            if group.group_name not in self._ranks:
                self._ranks[group.group_name] = ranks_text(torch.distributed.get_process_group_ranks(group))
            shown = filled if kind in ("scatter", "recv") else sent
            dtype = str(shown[0].dtype).removeprefix("torch.") if shown else None
            sizes = sum(tensor.numel() for tensor in shown), dtype
            where = group.group_name, self._ranks[group.group_name]
            call = self.traffic.call(kind, *where, _detail(named), *sizes, call_site_text())
            is_root = named.get("root_rank") == group.rank()
            if kind != "broadcast" or is_root:  # elsewhere it is only room for the result
                self.traffic.add(call, COMM_IN, list(map(self._measure, sent)))
            return (
                _Result(call, kind, filled, named.get("async_op", True))
                if filled and (kind != "reduce" or is_root)
                else None
            )
        return None

    def after(self, pending: _Result, result: Any) -> None:
        with self.traffic:
            boxed = result[-1] if isinstance(result, tuple) else result
            on_host = all(tensor.is_cpu for tensor in pending.tensors)
            if not on_host and not pending.is_async:  # it is queued on the current stream
                self._read(pending)
                return
            pending.work = torch.distributed.Work.unbox(boxed)
            with self._lock:
                self._pending.append(pending)
            in_pass = torch._C._current_graph_task_id() != -1
            if on_host and (pending.kind == "all_reduce" if in_pass else _is_called_by_ddp()):
                pending.future = pending.work.get_future()
                if in_pass:
                    pending.versions = _versions(pending.tensors)
                    queue = torch.autograd.Variable._execution_engine.queue_callback
                    queue(lambda: queue(self._read_finished))  # so that it comes after DDP's own callback

    def _read_finished(self) -> None:
        self.waited(lambda pending: pending.future is not None and _has_succeeded(pending.future))

    def waited(self, is_meant: Callable[[_Result], bool]) -> None:
        with self.traffic, self._lock:
            for pending in list(filter(is_meant, self._pending)):
                self._pending.remove(pending)
                self._read(pending)

    def _read(self, pending: _Result) -> None:
        with _quietly():
            if pending.versions in (None, _versions(pending.tensors)):
                self.traffic.add(pending.call, COMM_OUT, list(map(self._measure, pending.tensors)))
            else:
                self.traffic.omit(pending.kind, "comm_out cannot be read: the program changed it meanwhile")

    def end_step(self) -> None:
        self._read_finished()
        with self._lock:
            unread, self._pending = self._pending, []
        for pending in unread:
            self.traffic.omit(pending.kind, "comm_out cannot be read: no wait() for it was seen within its step")


def _has_succeeded(future: Any) -> bool:
    try:
        return bool(future.done()) and future.value() is not None
    except RuntimeError:  # the program will hear of it
        return False


def _is_called_by_ddp() -> bool:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("trainprobe.", "torch._dynamo.")):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _versions(tensors: list[Any]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _detail(named: dict[str, Any]) -> str | None:
    """The other arguments that ranks have to agree on, or the peer of a send. Ranks are those within the group."""
    words = [f"{key.removesuffix('_rank')} {named[key]}" for key in ("root_rank", "src", "dst") if key in named]
    if "reduce_op" in named:
        words.append(torch.distributed.ReduceOp.RedOpType(named["reduce_op"].op()).name.lower())
    return ", ".join(words) or None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with torch.no_grad(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
