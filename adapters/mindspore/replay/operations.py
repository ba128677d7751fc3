"""Running PyNative code so that it leaves no mark on the program."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.replay import host_random_state, restoring_attributes, set_host_random_state
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.nodes import is_stored
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.adapters.mindspore.replay.tracing import TraceMode, inputs_of, is_legacy_operator
from trainprobe.core.pause import PAUSE
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.trace import Site, Trace, unknown_site

# Legacy operators keep their random state inside the kernel, where it cannot be restored.
_RANDOM = re.compile("Dropout|Random|Standard|Uniform|Bernoulli|Multinomial|Gamma|Poisson|Randperm|TruncatedNormal")
_COLLECTIVE = re.compile(
    "AllReduce|AllGather|ReduceScatter|AlltoAll|Broadcast$|Barrier|Send|Receive|DistComm|InnerComm"
)


def random_state() -> dict[str, Any]:
    """Return MindSpore's random state and operator seeds, and the state of the host's generators."""
    return {"mindspore": ms.get_rng_state(), "seeds": dict(_compat.operator_seeds()), "host": host_random_state()}


def set_random_state(state: dict[str, Any], host_too: bool = True) -> None:
    ms.set_rng_state(state["mindspore"])
    _compat.operator_seeds().clear()
    _compat.operator_seeds().update(state["seeds"])
    if host_too:
        set_host_random_state(state["host"])


def copy_of(tensor: Any) -> Any:
    """Return a copy of the tensor that is detached from autograd."""
    if device_of(tensor) == "CPU" and tensor.dtype != ms.bfloat16:
        return ms.Tensor.from_numpy(np.array(tensor.asnumpy()))
    with _compat.no_grad():
        return tensor.clone()


def put(parameter: Any, values: Any) -> None:
    """Assign the values to the parameter in place, without recording a gradient."""
    with _compat.no_grad():
        ms.ops.assign(parameter, values)


class ReplayMode(TraceMode):
    """Undoes a replay's changes to parameters. MindSpore allows only one dispatch mode, so this one also traces."""

    def __init__(
        self, undo: ExitStack, trace: Trace | None = None, site: Callable[[str], Site] = unknown_site, seed: int = 0
    ) -> None:
        super().__init__(trace, site)
        self._undo, self._saved, self._random = undo, set[int](), np.random.default_rng(seed)
        self.has_stood_in = False  # whether a legacy random operator has been replaced by NumPy's numbers

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Run one operation of a replay: refuse collectives, save what it may change, and replace
        legacy random operators.
        """
        name, inputs = func.name, inputs_of(args)
        if _COLLECTIVE.match(name):
            raise ReplayError("its pass has a collective, for which this rank would wait in vain")
        self._save_parameters(inputs, is_written=name.startswith(("Assign", "Inplace", "Scatter")))
        if is_legacy_operator(args) and _RANDOM.match(name):
            return self._emulate_random(name, args[0], args[2])
        if _compat.in_backward():
            return func(*args, **kwargs or {})
        return super().__ms_dispatch__(func, args, kwargs)

    def _save_parameters(self, inputs: Sequence[Any], is_written: bool) -> None:
        """Copy the parameters that an operation may change, so that `undo` restores them."""
        for index, value in enumerate(inputs):
            may_change = isinstance(value, ms.Parameter) and ((is_written and not index) or is_buffer(value))
            if may_change and id(value) not in self._saved and is_stored(value):
                self._saved.add(id(value))
                self._undo.callback(put, value, copy_of(value))

    def _emulate_random(self, name: str, primitive: Any, args: Any) -> Any:
        """Compute a legacy random operator with our own NumPy generator. Raise ReplayError for an unsupported one."""
        self.has_stood_in = True
        if name == "Dropout":
            keep_probability = primitive.attrs.get("keep_prob") or args[1]
            mask = ms.Tensor(self._random.random(args[0].shape) < keep_probability, args[0].dtype)
            return args[0] * mask / keep_probability, mask
        if name not in ("StandardNormal", "UniformReal"):
            raise ReplayError(f"{name} keeps a random state that cannot be put back")
        draw = self._random.standard_normal if name == "StandardNormal" else self._random.random
        return ms.Tensor(draw(tuple(args[0]), np.float32))


def is_buffer(parameter: Any) -> bool:
    """Return whether a parameter is small and untrained, as a batch norm's statistics are, unlike a frozen matrix."""
    return not parameter.requires_grad and not parameter.has_init and parameter.size <= 1 << 16


@contextlib.contextmanager
def sandbox(cells: Sequence[Any]) -> Iterator[ExitStack]:
    """Pause recording, run `jit` functions eagerly and make optimizers do nothing within the block.

    The random state and the cells' attributes are restored afterwards, and so is whatever goes on the yielded stack.
    """
    with ExitStack() as undo:
        undo.enter_context(PAUSE(PAUSE.spares_modules))
        undo.callback(set_random_state, random_state())
        undo.enter_context(restoring_attributes(cells))
        undo.callback(patches.EAGER_JIT.apply(_run_jit_eagerly))
        undo.callback(patches.IDLE_OPTIMIZERS.apply(_skip_optimizer_step))
        yield undo


def _run_jit_eagerly(call: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `jit` function's Python code during a replay, and its compiled graph otherwise."""
    if not PAUSE.is_on or is_of_mindspore(executor.fn):  # MindSpore's own functions may only work compiled
        return call(executor, *args, **kwargs)
    return executor.fn(*args, **kwargs)


def _skip_optimizer_step(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the optimizer, except during a replay."""
    return True if PAUSE.is_on else call(*args, **kwargs)


def is_of_mindspore(function: Any) -> bool:
    """Return whether a function is MindSpore's own, other than the `after_grad` wrapper around a program's function."""
    return str(getattr(function, "__module__", "")).startswith("mindspore.") and function.__name__ != "after_grad"
