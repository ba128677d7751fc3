"""Everything that trainprobe installs in a MindSpore program. docs/patches.md is made from this list.

Cell and parameter hooks would be pickled with the model and compiled into graphs, so calls are patched instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mindspore as ms
from mindspore.experimental import optim

from trainprobe.adapters.common.patch import Patch, Undo, calls_of
from trainprobe.adapters.common.schedulers import step_methods
from trainprobe.adapters.mindspore import _compat

_ALWAYS, _RUN, _PASSES = "always", "under `trainprobe run`", "`activation`, `local_grad`, `attention`, `router`, `op`"
_REPLAYS = "`bad_step`, `side_pass`, a step that is audited"
_OPTIMIZER_CLASSES = ms.nn.Optimizer, optim.Optimizer


def _calls_of_fixed(*targets: tuple[Any, str]) -> Callable[..., Undo]:
    """Build a `Patch.apply` that intercepts the calls of these (owner, method name) pairs."""
    return calls_of(lambda: targets)


def _add_forward_hook(optimizer: Any, key: str, hook: Callable[..., Any]) -> Undo:
    """Put a forward hook on the optimizer under `key`, and return a function that removes it."""
    _compat.forward_hooks(optimizer)[key] = hook
    return partial(_compat.forward_hooks(optimizer).pop, key, None)


def _wrapper_methods(wrapper: Any) -> list[tuple[Any, str]]:
    """Return a (class, name) pair for each of `step` and `__call__` that an optimizer wrapper's class has."""
    cls = type(wrapper)
    return [(cls, name) for name in ("step", "__call__") if any(name in vars(base) for base in cls.__mro__)]


OPTIMIZER_CALL = Patch(
    "`__call__` of the optimizer's class",
    _ALWAYS,
    "It sees each PyNative step.",
    calls_of(lambda optimizer: [(type(optimizer), "__call__")]),
)
WRAPPER_STEP = Patch(
    "`step` and `__call__` of a wrapper's class",
    "with a wrapper",
    "It may change weights after its optimizer.",
    calls_of(_wrapper_methods),
)
BACKWARD = Patch(
    "The PyNative executor's `grad`",
    _ALWAYS,
    "It counts backward passes, and gives `loss` and `local_grad` their rows.",
    _calls_of_fixed(
        *((type(_compat.executor), name) for name in ("grad", "grad_aux") if hasattr(_compat.executor, name))
    ),
)
TENSOR_SUMS = Patch(
    "`+` and `-` of tensors",
    "`loss`: in the first passes and a few later ones, and in all once the loss is a sum",
    "An autograd graph does not keep the terms of a sum. Only sums of two single numbers are noted.",
    calls_of(lambda name: [(ms.Tensor, name)]),
)
CLIPPING = Patch(
    "The cell behind `clip_by_global_norm`",
    "after the first PyNative pass",
    "Clipping hides the true norm, and spreads one NaN over all gradients.",
    _calls_of_fixed((_compat.ClipByGlobalNorm, "__call__")),
)
SCALER_HELPERS = Patch(
    "The call of a `jit` function",
    _ALWAYS,
    "A loss scaler shows its skips in its compiled helpers. Its own methods may be compiled into graphs.",
    _calls_of_fixed((_compat.JitExecutor, "__call__")),
)
SCALING_CELL = Patch(
    "`TrainOneStepWithLossScaleCell.__call__`",
    _ALWAYS,
    "A skipped step never reaches the optimizer.",
    _calls_of_fixed((ms.nn.TrainOneStepWithLossScaleCell, "__call__")),
)
GRAPH_RUN = Patch(
    "The call of a `jit` function, and `Cell.compile_and_run`",
    _ALWAYS,
    "A run of a graph may be a step, and hides its modules.",
    _calls_of_fixed((_compat.JitExecutor, "__call__"), (ms.nn.Cell, "compile_and_run")),
)
GRAPH_COMPILE = Patch(
    "`compile` of both graph executors",
    _ALWAYS,
    "It tells which graph is about to run, and when one is compiled.",
    _calls_of_fixed((_compat.JitExecutor, "compile"), (_compat.CellGraphExecutor, "compile")),
)
GRAPH_HOOK = Patch(
    "A forward hook on the optimizer",
    "only while a graph is compiled",
    "No Python runs in a graph, so the hook becomes part of it, and copies the gradients aside.",
    _add_forward_hook,
)
BYTECODE_CAPTURE = Patch(
    "The start and end of bytecode capture",
    _ALWAYS,
    "Its graphs leave hooks out, so their steps show only in their effects.",
    calls_of(lambda method: [(_compat.BytecodeCapture, method)]),
)
CELL_CALL = Patch(
    "`Cell.__call__`, or only that of the model's class",
    f"`data`, {_PASSES}",
    "It sees module calls.",
    calls_of(lambda kinds=(ms.nn.Cell,): [(kind, "__call__") for kind in kinds]),
)
LOADER_NEXT = Patch(
    "`__next__` of data set iterators",
    "`data`",
    "It shows which data set a batch is from.",
    _calls_of_fixed((_compat.DatasetIterator, "__next__")),
)
LOSS_CALL = Patch(
    "`LossBase.__call__`",
    "`loss`",
    "It shows the kind and the labels, which MindSpore's autograd graph does not.",
    _calls_of_fixed((ms.nn.LossBase, "__call__")),
)
FORWARD_END = Patch(
    "The PyNative executor's `end_graph`",
    f"`loss`, `op`, {_REPLAYS}",
    "It has the result of the function that is differentiated.",
    _calls_of_fixed((type(_compat.executor), "end_graph")),
)
FORWARD_START = Patch(
    "The PyNative executor's `new_graph`",
    f"`op`, {_REPLAYS}",
    "It has the function that is differentiated, and its arguments.",
    _calls_of_fixed((type(_compat.executor), "new_graph")),
)
EAGER_JIT = Patch(
    "The call of a `jit` function",
    _REPLAYS,
    "In a replay it runs eagerly. A side pass runs just before it.",
    _calls_of_fixed((_compat.JitExecutor, "__call__")),
)
IDLE_OPTIMIZERS = Patch(
    "`Optimizer.__call__`",
    "during a replay",
    "A function that is run again may hold the update, which must not be made twice.",
    _calls_of_fixed(*((family, "__call__") for family in _OPTIMIZER_CLASSES)),
)
SCHEDULER_STEP = Patch(
    "`step` of the learning-rate schedulers",
    "`bad_step`",
    "One that follows each step waits after an update that was left out.",
    calls_of(lambda: step_methods(optim.lr_scheduler.LRScheduler)),
)
NODE_HOOK = Patch(
    "Hooks on the nodes of one pass's autograd graph",
    "`activation`, `op`, `bad_step`",
    "They see gradients without changing them, and end with the graph.",
    lambda node, hook, before: (node.register_prehook if before else node.register_hook)(hook).remove,
)
GRADIENT_HOOK = Patch(
    "A gradient hook on each cell's results",
    "in an audit's replays",
    "The experiments read the gradients between the cells.",
    lambda tensor, hook: tensor.register_hook(hook),
)
DISPATCH_MODE = Patch(
    "A dispatch mode, during the forward pass",
    "`attention`, `op`",
    "It sees each operation.",
    lambda mode: partial(mode.__enter__().__exit__, None, None, None),
)
COLLECTIVE_CALL = Patch(
    "`__call__` of the communication operators",
    "`collective`",
    "It sees each PyNative collective.",
    calls_of(lambda name: [(getattr(ms.ops, name), "__call__")]),
)
OPTIMIZER_INIT = Patch(
    "`Optimizer.__init__`",
    _RUN,
    "It finds each optimizer.",
    _calls_of_fixed(*((family, "__init__") for family in _OPTIMIZER_CLASSES)),
)
FIRST_CALL = Patch(
    "The calls of optimizers, of the loss-scaling cell and of `jit` functions",
    _RUN,
    "An optimizer must join before a graph is compiled with it, and before a first step that is skipped.",
    _calls_of_fixed(
        *(
            (kind, "__call__")
            for kind in (*_OPTIMIZER_CLASSES, ms.nn.TrainOneStepWithLossScaleCell, _compat.JitExecutor)
        )
    ),
)
FIRST_FORWARD = Patch(
    "The PyNative executor's `new_graph`",
    _RUN,
    "The first step then has its batch and loss.",
    _calls_of_fixed((type(_compat.executor), "new_graph")),
)
FIRST_GRAPH = Patch(
    "`Cell.compile_and_run`", _RUN, "The same, in graph mode.", _calls_of_fixed((ms.nn.Cell, "compile_and_run"))
)
