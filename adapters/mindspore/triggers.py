"""Reports each optimizer in the process just before it first steps, for `trainprobe run`.

This runs as MindSpore is imported, in every process, so it imports nothing heavy.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from trainprobe.adapters.mindspore import patches


def install(imported: str, notice: Callable[[Any], None]) -> None:
    """Patch MindSpore so that `notice` is called with each new optimizer, at the next call of any graph or optimizer.

    It cannot wait longer, since a graph must be compiled with the probe already in it.
    """
    waiting: list[weakref.ref[Any]] = []

    def around_init(call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        """Run an optimizer's constructor, and queue the optimizer to be reported."""
        call(optimizer, *args, **kwargs)
        waiting.append(weakref.ref(optimizer))

    def report_before(name: str) -> Callable[..., Any]:
        """Return an interceptor for the method `name` that reports the queued optimizers before the method runs."""

        def around(call: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Pass each queued optimizer that no other wraps to `notice`, and then run the intercepted method."""
            if not waiting or inside_constructor():
                return call(instance, *args, **kwargs)
            optimizers = [optimizer for reference in waiting if (optimizer := reference()) is not None]
            waiting.clear()
            wrapped_ids = {id(cell) for optimizer in optimizers for cell in optimizer.cells()}
            for optimizer in optimizers:
                if id(optimizer) not in wrapped_ids:
                    notice(optimizer)
            # Look the method up again, so that the call goes through the patches that were just installed.
            return getattr(type(instance), name)(instance, *args, **kwargs)

        return around

    def inside_constructor() -> bool:
        """Return whether an optimizer's `__init__` is on the stack.

        `around_init` covers only the base class's constructor, and a subclass may call a graph before it has made its
        state.
        """
        frame: Any = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), optimizer_classes):
                return True
            frame = frame.f_back
        return False

    optimizer_classes = nn.Optimizer, optim.Optimizer
    patches.OPTIMIZER_INIT.apply(around_init)
    patches.FIRST_CALL.apply(report_before("__call__"))
    patches.FIRST_GRAPH.apply(report_before("compile_and_run"))
    patches.FIRST_FORWARD.apply(report_before("new_graph"))
