"""Running PyNative code so that it leaves no mark on the program."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.replay import attributes_kept, host_random_state, set_host_random_state
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.nodes import is_stored
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.adapters.mindspore.replay.tracing import TraceMode, inputs_of, is_older
from trainprobe.core.pause import PAUSE
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.trace import Site, Trace, nowhere

# The older operators keep their random state inside the kernel, from where it cannot be put back.
_RANDOM = re.compile("Dropout|Random|Standard|Uniform|Bernoulli|Multinomial|Gamma|Poisson|Randperm|TruncatedNormal")
_COLLECTIVE = re.compile(
    "AllReduce|AllGather|ReduceScatter|AlltoAll|Broadcast$|Barrier|Send|Receive|DistComm|InnerComm"
)


def random_state() -> dict[str, Any]:
    return {"mindspore": ms.get_rng_state(), "seeds": dict(_compat.operator_seeds()), "host": host_random_state()}


def set_random_state(state: dict[str, Any], host_too: bool = True) -> None:
    ms.set_rng_state(state["mindspore"])
    _compat.operator_seeds().clear()
    _compat.operator_seeds().update(state["seeds"])
    if host_too:
        set_host_random_state(state["host"])


def copy_of(tensor: Any) -> Any:
    if device_of(tensor) == "CPU" and tensor.dtype != ms.bfloat16:
        return ms.Tensor.from_numpy(np.array(tensor.asnumpy()))
    with _compat.no_grad():
        return tensor.clone()


def put(parameter: Any, values: Any) -> None:
    with _compat.no_grad():
        ms.ops.assign(parameter, values)


class ReplayMode(TraceMode):
    """Undoes what operations do to the program's own state. MindSpore heeds one mode, so this one also traces."""

    def __init__(
        self, undo: ExitStack, trace: Trace | None = None, site: Callable[[str], Site] = nowhere, seed: int = 0
    ) -> None:
        super().__init__(trace, site)
        self._undo, self._saved, self._random = undo, set[int](), np.random.default_rng(seed)
        self.has_stood_in = False  # for a random operation

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        name, inputs = func.name, inputs_of(args)
        if _COLLECTIVE.match(name):
            raise ReplayError("its pass has a collective, for which this rank would wait in vain")
        self._save(inputs, is_written=name.startswith(("Assign", "Inplace", "Scatter")))
        if is_older(args) and _RANDOM.match(name):
            return self._stand_in(name, args[0], args[2])
        if _compat.in_backward():
            return func(*args, **kwargs or {})
        return super().__ms_dispatch__(func, args, kwargs)

    def _save(self, inputs: Sequence[Any], is_written: bool) -> None:
        for index, one in enumerate(inputs):
            may_change = isinstance(one, ms.Parameter) and ((is_written and not index) or is_buffer(one))
            if may_change and id(one) not in self._saved and is_stored(one):
                self._saved.add(id(one))
                self._undo.callback(put, one, copy_of(one))

    def _stand_in(self, name: str, primitive: Any, args: Any) -> Any:
        self.has_stood_in = True
        if name == "Dropout":
            share = primitive.attrs.get("keep_prob") or args[1]
            mask = ms.Tensor(self._random.random(args[0].shape) < share, args[0].dtype)
            return args[0] * mask / share, mask
        if name not in ("StandardNormal", "UniformReal"):
            raise ReplayError(f"{name} keeps a random state that cannot be put back")
        draw = self._random.standard_normal if name == "StandardNormal" else self._random.random
        return ms.Tensor(draw(tuple(args[0]), np.float32))


def is_buffer(parameter: Any) -> bool:
    """A small one that is not trained, as a batch norm's statistics are. A frozen matrix is none."""
    return not parameter.requires_grad and not parameter.has_init and parameter.size <= 1 << 16


@contextlib.contextmanager
def sandbox(cells: Sequence[Any]) -> Iterator[ExitStack]:
    """Inside it, `jit` functions run eagerly and optimizers do nothing."""
    with ExitStack() as undo:
        undo.enter_context(PAUSE(PAUSE.spares_modules))
        undo.callback(set_random_state, random_state())
        undo.enter_context(attributes_kept(cells))
        undo.callback(patches.EAGER_JIT.apply(_eagerly))
        undo.callback(patches.IDLE_OPTIMIZERS.apply(_idly))
        yield undo


def _eagerly(call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not PAUSE.is_on or is_of_mindspore(executor.fn):  # its own may be written for the compiler alone
        return call(executor, *args, **kwargs)
    return executor.fn(*args, **kwargs)


def _idly(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return True if PAUSE.is_on else call(*args, **kwargs)


def is_of_mindspore(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("mindspore.") and function.__name__ != "after_grad"
