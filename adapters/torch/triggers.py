"""Announces each optimizer in the process to `trainprobe run`, just before its first step.

This runs as PyTorch is imported, in every process, so it imports nothing heavy.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.torch import _compat, patches

# Takes an optimizer that is about to step or, with `is_early`, a list of all the optimizers created so far.
Notice = Callable[..., None]
_engine_classes: set[type] = set()
_engines_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install(imported: str, notice: Notice) -> None:
    """Arrange for `notice` to be called with each optimizer before it steps.

    `imported` names the module that has just been imported: PyTorch itself, or an engine that runs on it.
    """
    (_install_for_torch if imported == "torch" else _install_for_engines)(notice)


def _install_for_engines(notice: Notice) -> None:
    """Patch the imported DeepSpeed and Megatron optimizers to call `notice` before their first step."""

    def around_step(call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an engine's `step`, and announce the optimizer first if this is its first step."""
        if id(optimizer) in _engines_seen:
            return call(optimizer, *args, **kwargs)
        _engines_seen[id(optimizer)] = optimizer
        notice(optimizer)
        return type(optimizer).step(optimizer, *args, **kwargs)  # looked up again, to go through the probe's new patch

    from trainprobe.adapters.torch.distributed.engines import ENGINES

    classes = [optimizer_class for engine in ENGINES for optimizer_class in engine.loaded_classes()]
    for optimizer_class in classes:
        classes += optimizer_class.__subclasses__()
        if "step" in vars(optimizer_class) and optimizer_class not in _engine_classes:
            _engine_classes.add(optimizer_class)
            patches.FIRST_ENGINE_STEP.apply(around_step, optimizer_class)


class _FirstPass:
    """Lets a program's only optimizer join the session at the first forward pass.

    If there are several, they join at their first steps, which decide their labels.
    """

    def __init__(self, notice: Notice) -> None:
        self._notice, self._optimizers = notice, weakref.WeakValueDictionary[int, Any]()
        self._undo, self._is_watching, self._is_over = ExitStack(), False, False

    def around_init(self, call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        """Run `Optimizer.__init__`, remember the optimizer, and start waiting for the first forward pass."""
        call(optimizer, *args, **kwargs)
        if self._is_over or _compat.is_compiling() or torch.utils.data.get_worker_info() is not None:
            return
        self._optimizers[id(optimizer)] = optimizer
        if not self._is_watching and not (_compat.no_module_calls() or _compat.no_loaders()):
            from trainprobe.adapters.torch.autograd.calls import before_each_call
            from trainprobe.adapters.torch.data.loaders import watch_loaders

            self._is_watching = True
            self._undo.callback(watch_loaders(lambda _: None))  # the first batch is drawn before that pass
            self._undo.callback(before_each_call(torch.compiler.disable(self._before_call)))

    def end(self) -> None:
        """Stop waiting for the first forward pass."""
        self._is_over = True
        self._undo.close()

    def _before_call(self, module: Any) -> None:
        """Announce the optimizers created so far, if this module call is the first training forward pass."""
        if self._is_over or not torch.is_grad_enabled() or _compat.is_traced_or_transformed():
            return
        if not any(
            module.training or parameter.requires_grad for parameter in module.parameters()
        ):  # a transform or a teacher
            return
        self._is_over = True
        if torch.utils.data.get_worker_info() is None:
            self._notice(list(self._optimizers.values()), is_early=True)
        self.end()


def _install_for_torch(notice: Notice) -> None:
    """Hook all PyTorch optimizers and `GradScaler.step`, so that `notice` is called before an optimizer steps."""

    @_compat.disable_lazily
    def before_step(optimizer: Any, *_: Any) -> None:
        """Announce an optimizer that is about to step, unless this is a DataLoader worker."""
        # Hooks that are added to the optimizer here run in this same step: its own come after the global ones.
        if torch.utils.data.get_worker_info() is None:
            notice(optimizer)
        first_pass.end()

    def around_scaler_step(call: Callable[..., Any], scaler: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `GradScaler.step`, and announce a new optimizer first, since the scaler may skip its step."""
        if id(optimizer) in scaled or not isinstance(optimizer, torch.optim.Optimizer):
            return call(scaler, optimizer, *args, **kwargs)
        scaled[id(optimizer)] = optimizer
        before_step(optimizer)
        # looked up again, to go through the probe's new patch
        return _compat.GradScaler.step(scaler, optimizer, *args, **kwargs)

    scaled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    first_pass = _FirstPass(notice)
    patches.ANY_STEP.apply(before_step)
    patches.OPTIMIZER_INIT.apply(first_pass.around_init)
    patches.FIRST_SCALED_STEP.apply(around_scaler_step)
