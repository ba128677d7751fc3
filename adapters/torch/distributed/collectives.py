"""Intercepts PyTorch's collectives where all of them pass: at the dispatcher's `c10d` operators.

That includes DDP's, which no Python function makes. Nothing here waits for a rank. A result is read only in a thread of
the program, once that thread has waited for it: the backend's own thread would race with whoever frees it.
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
class _PendingResult:
    """The output tensors of a collective, which are to be read once it has finished."""

    call: Ticket
    kind: str
    tensors: list[Any]
    is_async: bool
    work: Any = None
    future: Any = None  # set for a call by DDP, which waits in C++ and then leaves the result alone
    # The tensors' version counters at the call. The backend fills the tensors without advancing them.
    versions: list[int] | None = None


def _dispatch_collective(operator: Any, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a `c10d` operator, and tell each watch that is due before and after it."""
    begun = [
        (watch, watch.before(operator, name, args))
        for watch in _subscribers.all
        if watch.monitor.due and not PAUSE.is_on
    ]
    result = operator.redispatch(keys & _compat.LATER_KEYS, *args, **kwargs)
    for watch, pending in begun:
        if pending is not None:
            watch.after(pending, result)
    return result


def _around_wait(call: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `Work.wait`, then read the result of the collective that was waited for."""
    result = call(work, *args, **kwargs)
    for watch in _subscribers.all:
        watch.read_matching(lambda pending: pending.work is work)
    return result


def _wait_tensor(keys: Any, tensor: Any) -> Any:
    """Run the functional collectives' `wait_tensor`, then read the pending results that share its storage."""
    result = getattr(torch.ops, _compat.FUNCTIONAL_COLLECTIVES).wait_tensor.default.redispatch(
        keys & _compat.LATER_KEYS, tensor
    )
    for watch in _subscribers.all:
        watch.read_matching(
            lambda pending: any(_compat.storage_id(tensor) == _compat.storage_id(other) for other in pending.tensors)
        )
    return result


def _install(undo: ExitStack) -> None:
    """Intercept the `c10d` operators and the waits for them, until `undo` is closed."""
    if not torch.distributed.is_available():
        return
    operators = {
        name: getattr(torch.ops.c10d, name).default for name in _compat.COLLECTIVES if hasattr(torch.ops.c10d, name)
    }
    kernels = {
        name: torch.compiler.disable(partial(_dispatch_collective, operator, name))
        for name, operator in operators.items()
    }
    undo.callback(patches.COLLECTIVE_KERNELS.apply("c10d", kernels))
    undo.callback(patches.WORK_WAIT.apply(_around_wait))
    if not hasattr(getattr(torch.ops, _compat.FUNCTIONAL_COLLECTIVES), "wait_tensor"):
        return
    waits = {"wait_tensor": torch.compiler.disable(_wait_tensor)}
    undo.callback(patches.COLLECTIVE_KERNELS.apply(_compat.FUNCTIONAL_COLLECTIVES, waits))


_subscribers = Subscribers["CollectiveWatch"](_install)


class CollectiveWatch:
    """Gives the `collective` monitor each collective call, with its input and, once that is ready, its output."""

    def __init__(self, monitor: CollectiveMonitor, undo: ExitStack) -> None:
        self.monitor = monitor
        self._ranks_by_group: dict[str, str] = {}
        self._pending: list[_PendingResult] = []
        self._lock = threading.RLock()
        undo.callback(_subscribers.add(self))
        undo.callback(setattr, self, "_pending", [])

    def before(self, operator: Any, name: str, args: tuple[Any, ...]) -> _PendingResult | None:
        """Record a collective that is about to run, and its input. Return its output to read later, or None."""
        with self.monitor, _quietly():
            kind, *positions = _compat.COLLECTIVES[name]
            sent, filled = ([] if position is None else list(flattened([args[position]])) for position in positions)
            if any(tensor.is_meta or hasattr(tensor, "fake_mode") for tensor in sent + filled):
                return None  # a compiler is tracing
            arguments = dict(
                zip((argument.name for argument in _compat.operator_schema(operator).arguments), args, strict=False)
            )
            group = torch.distributed.ProcessGroup.unbox(arguments["process_group"])
            if group.group_name not in self._ranks_by_group:
                self._ranks_by_group[group.group_name] = ranks_text(torch.distributed.get_process_group_ranks(group))
            reported = filled if kind in ("scatter", "recv") else sent
            dtype = str(reported[0].dtype).removeprefix("torch.") if reported else None
            numel_and_dtype = sum(tensor.numel() for tensor in reported), dtype
            group_columns = group.group_name, self._ranks_by_group[group.group_name]
            call = self.monitor.call(
                kind, *group_columns, _describe_arguments(arguments), *numel_and_dtype, call_site_text()
            )
            is_root = arguments.get("root_rank") == group.rank()
            # on the other ranks, a broadcast's tensor is only a buffer for the result
            if kind != "broadcast" or is_root:
                self.monitor.add(call, COMM_IN, sent)
            return (
                _PendingResult(call, kind, filled, arguments.get("async_op", True))
                if filled and (kind != "reduce" or is_root)
                else None
            )
        return None

    def after(self, pending: _PendingResult, result: Any) -> None:
        """Handle a collective that has been launched: read its output at once, or keep it until it is waited for."""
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
        """Read the outputs of DDP's collectives that have completed."""
        self.read_matching(lambda pending: pending.future is not None and _has_succeeded(pending.future))

    def read_matching(self, matches: Callable[[_PendingResult], bool]) -> None:
        """Read and forget each pending output for which `matches` returns True."""
        with self.monitor, self._lock:
            for pending in list(filter(matches, self._pending)):
                self._pending.remove(pending)
                self._read(pending)

    def _read(self, pending: _PendingResult) -> None:
        """Record a finished collective's output, or note a gap if the program has changed it since."""
        with _quietly():
            if pending.versions in (None, _versions(pending.tensors)):
                self.monitor.add(pending.call, COMM_OUT, pending.tensors)
            else:
                self.monitor.omit(pending.kind, "comm_out cannot be read: the program changed it meanwhile")

    def end_step(self) -> None:
        """Read the outputs that have completed, and note a gap for each one that was never waited for."""
        self._read_finished()
        with self._lock:
            unread, self._pending = self._pending, []
        for pending in unread:
            self.monitor.omit(pending.kind, "comm_out cannot be read: no wait() for it was seen within its step")


def _work_of(boxed: Any) -> Any:
    """Return the `Work` handle in an operator's boxed result, or None if it holds none."""
    try:
        return torch.distributed.Work.unbox(boxed)
    except (TypeError, RuntimeError):
        return None


def _has_succeeded(future: Any) -> bool:
    """Return whether a future has completed with a value, without waiting for it."""
    try:
        return bool(future.done()) and future.value() is not None
    except RuntimeError:  # the program will get this error itself
        return False


def _is_called_by_ddp() -> bool:
    """Return whether the nearest caller outside trainprobe and the compiler is `DistributedDataParallel`."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("trainprobe.", _compat.COMPILER_MODULES)):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _versions(tensors: list[Any]) -> list[int]:
    """Return the version counters of the tensors, leaving out inference tensors, which have none."""
    return [_compat.version(tensor) for tensor in tensors if not tensor.is_inference()]


def _describe_arguments(arguments: dict[str, Any]) -> str | None:
    """Describe a collective's root, peer and reduce operation as text, or return None if it has none.

    Ranks are numbered within the group.
    """
    words = [f"{key.removesuffix('_rank')} {arguments[key]}" for key in ("root_rank", "src", "dst") if key in arguments]
    if "reduce_op" in arguments:
        words.append(torch.distributed.ReduceOp.RedOpType(arguments["reduce_op"].op()).name.lower())
    return ", ".join(words) or None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the block's operations from autograd and from function and dispatch modes."""
    with torch.no_grad(), _compat.without_function_modes(), _compat.without_dispatch_modes():
        yield
