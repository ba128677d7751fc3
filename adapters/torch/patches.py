"""Everything that trainprobe installs in a PyTorch program. docs/patches.md is made from this list."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType, ModuleType
from typing import Any, cast

import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainprobe.adapters.common.patch import Patch, Undo, calls_of
from trainprobe.adapters.common.schedulers import step_methods
from trainprobe.adapters.torch import _compat

_ALWAYS, _RUN = "always", "under `trainprobe run`"
_REPLAYS = "`bad_step`, `side_pass`, a step that is audited"
_HOOK_CALLER = _compat.STEP_WRAPPER, sys.modules[torch.optim.Optimizer.__module__].__file__


def scaler_classes() -> list[type]:
    """Return `GradScaler` and the other loss scaler classes that have been imported.

    Some have a `step` or `unscale_` of their own, which does not call that of their base.
    """
    others = (getattr(sys.modules.get(module), name, None) for module, name in _compat.OTHER_SCALERS)
    return [_compat.GradScaler, *filter(None, others)]


def hooked_steps(frame: FrameType | None) -> int:
    """Return how many calls of a hook-running optimizer `step` are on the stack that ends at `frame`."""
    count = 0
    while frame is not None:
        count += (frame.f_code.co_name, frame.f_code.co_filename) == _HOOK_CALLER
        frame = frame.f_back
    return count


def calls_its_hooks(optimizer: Any) -> bool:
    """Return whether the optimizer's `step` still runs its hooks. An old `torch.compile` unwraps it for good."""
    step = type(optimizer).step
    return _compat.KEEPS_STEP_HOOKS or (step.__code__.co_name, step.__code__.co_filename) == _HOOK_CALLER


def _add_step_hooks(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any] | None = None) -> Undo:
    """Register hooks before and after an optimizer's `step`, and return a function that removes them."""
    if not _compat.KEEPS_STEP_HOOKS and hasattr(step := type(optimizer).step, "__wrapped__"):
        step.__signature__ = inspect.signature(step)
        del step.__wrapped__  # so that it cannot be unwrapped. This lasts, and changes nothing else
    handles = [optimizer.register_step_pre_hook(before)]
    handles += [] if after is None else [optimizer.register_step_post_hook(after)]

    def undo() -> None:
        """Remove the hooks, or replace them with no-ops if a step is running, which would raise if one were removed."""
        stepping = any(map(hooked_steps, sys._current_frames().values()))
        for handle in handles:
            if not stepping:
                handle.remove()
            elif (hooks := handle.hooks_dict_ref()) is not None:
                hooks[handle.id] = lambda *_: None

    return undo


def _add_gradient_hooks(
    parameter: Any, before: Callable[..., Any] | None, after: Callable[..., Any] | None = None
) -> Undo:
    """Register hooks before and after a parameter's gradient is accumulated, and return what removes them."""
    handles = [] if before is None else [parameter.register_hook(torch.utils.hooks.unserializable_hook(before))]
    handles += [] if after is None else [parameter.register_post_accumulate_grad_hook(after)]

    def undo() -> None:
        """Remove the hooks, and the parameter's hook tables if they are then empty."""
        for handle in handles:
            handle.remove()
        _compat.drop_empty_hook_tables(parameter)

    return undo


def _scaler_method_installer(name: str) -> Callable[..., Undo]:
    """Return an installer that wraps the method `name` of every loss scaler class that defines it."""
    return calls_of(lambda: [(kind, name) for kind in scaler_classes() if name in vars(kind)])


def _clipping_functions() -> list[tuple[Any, str]]:
    """Return the (module, name) of each reference to a gradient clipping function that has to be patched.

    The program may have imported one by name. From 2.6, `clip_grad_norm_` calls another that can be patched.
    """
    targets = [(clip_grad, _compat.CLIP_WITH_NORM), (torch.nn.utils, "clip_grads_with_norm_")]
    targets = [(module, name) for module, name in targets if hasattr(module, name)]
    for name in ["clip_grad_value_"] if targets else ["clip_grad_value_", "clip_grad_norm_"]:
        modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
        targets += [(module, name) for module in modules if vars(module).get(name) is getattr(clip_grad, name)]
    return targets


def _set_call_descriptor(kind: type, descriptor: Any) -> Undo:
    """Put the call descriptor on the module class `kind`, and return a function that removes it."""
    setattr(kind, _compat.COMPILED_CALL, descriptor)
    if kind is torch.nn.Module:
        return partial(setattr, kind, _compat.COMPILED_CALL, None)
    return partial(delattr, kind, _compat.COMPILED_CALL)


def _push_function_mode(mode: Any) -> Undo:
    """Push a torch function mode, and return a function that pops it."""
    _compat.push_function_mode(mode)
    return cast(Undo, _compat.pop_function_mode)


def _insert_lowest_function_mode(mode: Any) -> Undo:
    """Put a torch function mode below the program's own, and return a function that removes it."""
    _compat.insert_function_mode(mode)
    return partial(_compat.remove_function_mode, mode)


def _insert_lowest_dispatch_mode(mode: Any) -> Undo:
    """Put a dispatch mode below the program's own, and return a function that removes it."""
    _compat.lowest_dispatch_mode(mode, True)
    return partial(_compat.lowest_dispatch_mode, mode, False)


def _register_dispatcher_kernels(namespace: str, kernels: Mapping[str, Callable[..., Any]]) -> Undo:
    """Register a kernel that intercepts each named operator in `namespace`, and return what removes them."""
    library = torch.library.Library(namespace, "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, _compat.DISPATCH_KEY.name, with_keyset=True)
    return partial(_compat.destroy_library, library)


STEP_HOOKS = Patch(
    "Step hooks on the optimizer",
    _ALWAYS,
    "They see each step. Hooks are not pickled, and schedulers ignore them.",
    _add_step_hooks,
)
STATE_DICT_HOOK = Patch(
    "A hook on the optimizer's `state_dict`",
    _ALWAYS,
    "It writes the latest steps before a checkpoint, so that a resume finds the step that it follows.",
    lambda optimizer, hook: optimizer.register_state_dict_pre_hook(hook).remove,
)
WRAPPER_STEP = Patch(
    "`step` of a wrapper's class",
    "if the wrapper has no hooks",
    "It may change weights after the optimizer inside it. An attribute of the instance would be pickled with it.",
    calls_of(lambda owner: [(owner, "step")]),
)
BACKWARD_HOOKS = Patch(
    "Gradient hooks on up to eight parameters",
    _ALWAYS,
    "They count backward passes. A hook on every parameter would cost as much as all the rest.",
    _add_gradient_hooks,
)
SCALER_STEP = Patch(
    "`GradScaler.step`", _ALWAYS, "A skipped step never reaches the optimizer.", _scaler_method_installer("step")
)
SCALER_UNSCALE = Patch(
    "`GradScaler.unscale_`",
    _ALWAYS,
    "It shows whether clipping came before unscaling.",
    _scaler_method_installer("unscale_"),
)
CLIPPING = Patch(
    "`clip_grad_norm_`, `clip_grads_with_norm_`, `clip_grad_value_`",
    _ALWAYS,
    "Clipping hides the true norm, and spreads one NaN over all gradients.",
    calls_of(_clipping_functions),
)
ENGINE_STEP = Patch(
    "`step` of DeepSpeed's and Megatron's optimizers",
    "with those engines",
    "Their step is wider than that of the optimizer inside them.",
    calls_of(lambda kind, names: [(kind, name) for name in names]),
)
MODULE_CALLS = Patch(
    "A descriptor on the call path of `nn.Module`, or only of the model's class",
    f"`data`, `activation`, `local_grad`, `attention`, `router`, `op`, {_REPLAYS}",
    "It sees module calls. Forward hooks are pickled, are compiled, and turn fused paths off.",
    _set_call_descriptor,
)
LOADER_NEXT = Patch(
    "`__next__` of `DataLoader`'s iterators",
    "`data`",
    "It shows which loader a batch is from.",
    calls_of(lambda: [(_compat.LoaderIterator, "__next__")]),
)
LOADER_INDICES = Patch(
    "The method in which those ask their sampler",
    "`data`",
    "It shows the samples' indices, also where workers load them.",
    calls_of(lambda: [(_compat.LoaderIterator, _compat.NEXT_INDICES)]),
)
BACKWARD = Patch(
    "`torch.autograd.backward`",
    f"`loss`, `op`, {_REPLAYS}, an optimizer that holds several",
    "`Tensor.backward` ends there. The loss's graph shows its kind and labels, so no loss function is patched. "
    "Updates made inside the pass are one step, which ends with it.",
    calls_of(lambda: [(torch.autograd, "backward")]),
)
TENSOR_SUMS = Patch(
    "`+` and `-` of tensors",
    "`loss`: in the first passes and a few later ones, and in all once the loss is a sum",
    "An autograd graph does not keep the terms of a sum. Only sums of two single numbers are noted.",
    calls_of(lambda name: [(torch.Tensor, name)]),
)
LOCAL_GRAD_HOOK = Patch(
    "A gradient hook on each chosen parameter",
    "`local_grad`",
    "It sees one pass's gradient before it is added.",
    _add_gradient_hooks,
)
NODE_HOOK = Patch(
    "Hooks on the nodes of one pass's autograd graph",
    f"`activation`, `trace_nonfinite`, {_REPLAYS}; `data`, on the logits of a few passes",
    "They see gradients without changing them, and end with the graph.",
    lambda node, hook, before: (node.register_prehook if before else node.register_hook)(hook).remove,
)
ATTENTION_MODE = Patch(
    "A function mode, during the model's forward pass",
    "`attention`",
    "It sees softmax and fused attention, however they were imported.",
    _push_function_mode,
)
TAPE_MODE = Patch(
    "A function mode, from the model's result to the backward pass",
    _REPLAYS,
    "It keeps the operations that make the loss, so that they can run again.",
    _insert_lowest_function_mode,
)
OPERATIONS_MODE = Patch(
    "A dispatch mode, from the model's call to the end of the backward pass",
    "`op`",
    "It sees each operation.",
    _insert_lowest_dispatch_mode,
)
TENSOR_BACKWARD = Patch(
    "`Tensor.backward`",
    _REPLAYS,
    "That mode ends there. It cannot remove itself while it handles a call.",
    calls_of(lambda: [(torch.Tensor, "backward")]),
)
WITNESS_HOOK = Patch(
    "A gradient hook on each trained parameter and on each module's results",
    "a step that is audited",
    "The gradients of the program's own pass are compared with those of a replay.",
    lambda parameter, hook: parameter.register_hook(hook).remove,
)
CUSTOM_FUNCTIONS = Patch(
    "`apply` of `torch.autograd.Function`'s base class",
    _REPLAYS,
    "A custom function between the model and the loss can then run again, with its own backward pass.",
    calls_of(lambda: [(_compat.FunctionBase, "apply")]),
)
SAMPLING = Patch(
    "`torch.multinomial` and `Tensor.multinomial`",
    "a step that is audited",
    "The probabilities with which a rollout's tokens were drawn are compared with those of training.",
    calls_of(lambda: [(torch, "multinomial"), (torch.Tensor, "multinomial")]),
)
SCHEDULER_STEP = Patch(
    "`step` of the learning-rate schedulers",
    "`bad_step`",
    "One that follows each step waits after an update that was left out.",
    calls_of(lambda: step_methods(torch.optim.lr_scheduler.LRScheduler)),
)
SCALER_UPDATE = Patch(
    "`GradScaler.update`",
    "`bad_step`",
    "An update that was left out does not change the scale.",
    _scaler_method_installer("update"),
)
COLLECTIVE_KERNELS = Patch(
    "Dispatcher kernels for the `c10d` operators",
    "`collective`",
    "DDP calls them from C++.",
    _register_dispatcher_kernels,
)
WORK_WAIT = Patch(
    "`Work.wait`",
    "`collective`",
    "A result may be read only once the program has waited for it.",
    calls_of(lambda: [(torch.distributed.Work, "wait")]),
)
SHAPE_INFERENCE = Patch(
    "The shape inference of `PipelineStage`",
    "once pipelining is imported",
    "It runs the model on uninitialised inputs, which is no pass of the training.",
    calls_of(_compat.shape_inference_methods),
)
TRANSFORMERS_STEP = Patch(
    "`Trainer.training_step` of transformers",
    "with its callback",
    "The loss that callbacks get is a mean over many steps, with any NaN left out.",
    calls_of(lambda trainer_class: [(trainer_class, "training_step")]),
)
LIGHTNING_LOG = Patch(
    "`log` of Lightning's result collection",
    "with its callback",
    "`self.log` ends there, also where it was bound earlier, and with its value copied.",
    calls_of(lambda trainer: [(type(_compat.lightning_results(trainer)), "log")]),
)
LIGHTNING_BACKWARD = Patch(
    "`backward` of Lightning's strategy",
    "with its callback, under manual optimization",
    "A callback is given only the scaled loss.",
    calls_of(lambda trainer: [(type(trainer.strategy), "backward")]),
)
ANY_STEP = Patch(
    "A step hook for all optimizers",
    _RUN,
    "It finds each optimizer at its first step.",
    lambda hook: register_optimizer_step_pre_hook(hook).remove,
)
OPTIMIZER_INIT = Patch(
    "`Optimizer.__init__`",
    _RUN,
    "A program's only optimizer joins at the first forward pass, so that the first step has its batch and loss.",
    calls_of(lambda: [(torch.optim.Optimizer, "__init__")]),
)
TRAINER_START = Patch(
    "`Trainer.train` of transformers, and `Trainer.fit` of Lightning",
    _RUN,
    "A callback records the trainer's own metrics for as long as it trains.",
    calls_of(lambda trainer, method: [(trainer, method)]),
)
FIRST_SCALED_STEP = Patch(
    "`GradScaler.step`",
    _RUN,
    "A scaler often skips the first steps.",
    calls_of(lambda: [(_compat.GradScaler, "step")]),
)
FIRST_ENGINE_STEP = Patch(
    "`step` of DeepSpeed's and Megatron's optimizers",
    _RUN,
    "When they call the optimizer inside them, their own step is half over.",
    calls_of(lambda kind: [(kind, "step")]),
)
