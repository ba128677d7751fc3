"""Seeing PyTorch's collectives, where all of them pass: the dispatcher's `c10d` operators.

That takes in DDP's, which no Python function makes. Nothing here waits for a rank, and a result is read only
in a thread of the program, when that has waited for it: the backend's own thread would race with whoever frees it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainprobe.adapters.common.lines import call_site_text, flattened
from trainprobe.adapters.common.patch import Subscribers
from trainprobe.adapters.torch import _compat, patches
from trainprobe.core.monitors.collective import CollectiveMonitor, Ticket
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema import COMM_IN, COMM_OUT
from trainprobe.core.shards import ranks_text


@dataclass(eq=False)
class _Result:
    call: Ticket
    kind: str
    tensors: list[Any]
    is_async: bool
    work: Any = None
    future: Any = None  # of a call of DDP's, which waits in C++ and then leaves the result alone
    versions: list[int] | None = None  # of the tensors at the call, if the backend fills them without counting that


def _dispatch(operator: Any, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    begun = [(one, one.before(operator, name, args)) for one in _watching.all if one.monitor.due and not PAUSE.is_on]
    result = operator.redispatch(keys & _compat.LATER_KEYS, *args, **kwargs)
    for one, pending in begun:
        if pending is not None:
            one.after(pending, result)
    return result


def _around_wait(call: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call(work, *args, **kwargs)
    for one in _watching.all:
        one.waited(lambda pending: pending.work is work)
    return result


def _wait_tensor(keys: Any, tensor: Any) -> Any:
    result = getattr(torch.ops, _compat.FUNCTIONAL_COLLECTIVES).wait_tensor.default.redispatch(
        keys & _compat.LATER_KEYS, tensor
    )
    for one in _watching.all:
        one.waited(
            lambda pending: any(_compat.storage_id(tensor) == _compat.storage_id(other) for other in pending.tensors)
        )
    return result


def _install(undo: ExitStack) -> None:
    if not torch.distributed.is_available():
        return
    operators = {
        name: getattr(torch.ops.c10d, name).default for name in _compat.COLLECTIVES if hasattr(torch.ops.c10d, name)
    }
    kernels = {name: torch.compiler.disable(partial(_dispatch, operator, name)) for name, operator in operators.items()}
    undo.callback(patches.COLLECTIVE_KERNELS.apply("c10d", kernels))
    undo.callback(patches.WORK_WAIT.apply(_around_wait))
    if not hasattr(getattr(torch.ops, _compat.FUNCTIONAL_COLLECTIVES), "wait_tensor"):
        return
    waits = {"wait_tensor": torch.compiler.disable(_wait_tensor)}
    undo.callback(patches.COLLECTIVE_KERNELS.apply(_compat.FUNCTIONAL_COLLECTIVES, waits))


_watching = Subscribers["CollectiveWatch"](_install)


class CollectiveWatch:
    def __init__(self, monitor: CollectiveMonitor, undo: ExitStack) -> None:
        self.monitor = monitor
        self._ranks: dict[str, str] = {}
        self._pending: list[_Result] = []
        self._lock = threading.RLock()
        undo.callback(_watching.add(self))
        undo.callback(setattr, self, "_pending", [])

    def before(self, operator: Any, name: str, args: tuple[Any, ...]) -> _Result | None:
        with self.monitor, _quietly():
            kind, *positions = _compat.COLLECTIVES[name]
            sent, filled = ([] if at is None else list(flattened([args[at]])) for at in positions)
            if any(tensor.is_meta or hasattr(tensor, "fake_mode") for tensor in sent + filled):
                return None  # a compiler is tracing
            named = dict(
                zip((argument.name for argument in _compat.operator_schema(operator).arguments), args, strict=False)
            )
            group = torch.distributed.ProcessGroup.unbox(named["process_group"])
            if group.group_name not in self._ranks:
                self._ranks[group.group_name] = ranks_text(torch.distributed.get_process_group_ranks(group))
            shown = filled if kind in ("scatter", "recv") else sent
            dtype = str(shown[0].dtype).removeprefix("torch.") if shown else None
            sizes = sum(tensor.numel() for tensor in shown), dtype
            where = group.group_name, self._ranks[group.group_name]
            call = self.monitor.call(kind, *where, _detail(named), *sizes, call_site_text())
            is_root = named.get("root_rank") == group.rank()
            if kind != "broadcast" or is_root:  # elsewhere it is only a buffer for the result
                self.monitor.add(call, COMM_IN, sent)
            return (
                _Result(call, kind, filled, named.get("async_op", True))
                if filled and (kind != "reduce" or is_root)
                else None
            )
        return None

    def after(self, pending: _Result, result: Any) -> None:
        with self.monitor:
            boxed = result[-1] if isinstance(result, tuple) else result
            on_host = all(tensor.is_cpu for tensor in pending.tensors)
            if not on_host and not pending.is_async:
                # NCCL has queued it on the current stream, and gives no work. HCCL runs it on a stream of its own.
                if (work := _work_of(boxed)) is not None:
                    work.wait()  # for a device, this only orders the streams
                self._read(pending)
                return
            pending.work = torch.distributed.Work.unbox(boxed)
            with self._lock:
                self._pending.append(pending)
            in_pass = _compat.in_backward()
            if on_host and (pending.kind == "all_reduce" if in_pass else _is_called_by_ddp()):
                pending.future = pending.work.get_future()
                if in_pass:
                    pending.versions = _versions(pending.tensors)
                    queue = _compat.after_backward
                    queue(lambda: queue(self._read_finished))  # so that it comes after DDP's own callback

    def _read_finished(self) -> None:
        self.waited(lambda pending: pending.future is not None and _has_succeeded(pending.future))

    def waited(self, is_meant: Callable[[_Result], bool]) -> None:
        with self.monitor, self._lock:
            for pending in list(filter(is_meant, self._pending)):
                self._pending.remove(pending)
                self._read(pending)

    def _read(self, pending: _Result) -> None:
        with _quietly():
            if pending.versions in (None, _versions(pending.tensors)):
                self.monitor.add(pending.call, COMM_OUT, pending.tensors)
            else:
                self.monitor.omit(pending.kind, "comm_out cannot be read: the program changed it meanwhile")

    def end_step(self) -> None:
        self._read_finished()
        with self._lock:
            unread, self._pending = self._pending, []
        for pending in unread:
            self.monitor.omit(pending.kind, "comm_out cannot be read: no wait() for it was seen within its step")


def _work_of(boxed: Any) -> Any:
    try:
        return torch.distributed.Work.unbox(boxed)
    except (TypeError, RuntimeError):
        return None


def _has_succeeded(future: Any) -> bool:
    try:
        return bool(future.done()) and future.value() is not None
    except RuntimeError:  # the program will hear of it
        return False


def _is_called_by_ddp() -> bool:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("trainprobe.", _compat.COMPILER_MODULES)):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _versions(tensors: list[Any]) -> list[int]:
    return [_compat.version(tensor) for tensor in tensors if not tensor.is_inference()]


def _detail(named: dict[str, Any]) -> str | None:
    """The other arguments that ranks have to agree on, or the peer of a send. Ranks are those within the group."""
    words = [f"{key.removesuffix('_rank')} {named[key]}" for key in ("root_rank", "src", "dst") if key in named]
    if "reduce_op" in named:
        words.append(torch.distributed.ReduceOp.RedOpType(named["reduce_op"].op()).name.lower())
    return ", ".join(words) or None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with torch.no_grad(), _compat.without_function_modes(), _compat.without_dispatch_modes():
        yield
