"""Filling the tape: with the modules that the program calls, and with its operations from there to the loss.

A function mode sees those operations. It is off inside every module, where it would cost time, turn fused paths off
and be compiled, and from the start of the backward pass.
"""

import re
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from trainprobe.adapters.common.lines import calling_lines, flattened
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.framework import FRAMEWORK
from trainprobe.adapters.torch.replay.audit.witness import ModuleWitness
from trainprobe.adapters.torch.replay.model_state import RandomState
from trainprobe.adapters.torch.replay.tape import Entry, Tape, results_of
from trainprobe.adapters.torch.replay.thread_passes import ThreadPasses
from trainprobe.core.interrupts import own_faults
from trainprobe.core.passes.autograd import tensors_in
from trainprobe.core.pause import PAUSE

_IN_PLACE = re.compile(
    r"__i(add|sub|mul|\w*div|pow|mod|and|or|xor)__|__setitem__|.*[^_]_|(all_gather|reduce_scatter|all_to_all)(?!_obj).*"
)
_RANDOM = re.compile(
    r".*(rand|dropout|multinomial|bernoulli|gumbel|poisson|rrelu|gamma|dirichlet|attention).*|normal_?"
)
_PREPARING = frozenset(
    {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "view_as", "transpose", "permute", "t"}
    | {"to", "cuda", "long", "float", "type", "type_as", "__getitem__"}
)
_PARALLEL = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel


class Listener(Protocol):
    """What `TapeWatch` needs from the replayer."""

    def holds(self, module: Any) -> bool: ...
    def call_begins(self, is_compiled: bool) -> None: ...
    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any: ...
    def thread_passes(self) -> ThreadPasses: ...


class _Callee(NamedTuple):
    """What is known of a module that the program calls."""

    # whether it has parameters of a recorded model
    is_ours: bool
    is_transparent: bool  # a wrapper that must not run again. The calls within it are followed instead
    is_compiled: bool
    is_moved: bool  # a wrapper moves its arguments to its device


class _Thread(threading.local):
    """The taping state of one thread."""

    is_inside = False  # whether a module call or a taped operation is running
    has_mode = False


class _Mode(TorchFunctionMode):
    """The function mode that hands each operation to `run`, except while compiling."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = torch.compiler.disable(run)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _compat.is_compiling():
            return func(*args, **kwargs or {})
        return self.run(func, args, kwargs or {})


@cache
def _in_place_and_random(name: str) -> tuple[bool, bool]:
    """Return whether an operation of this name works in place, and whether it draws random numbers."""
    return bool(_IN_PLACE.fullmatch(name)), bool(_RANDOM.fullmatch(name))


def _is_in_place(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether an operation changes a tensor in place.

    An all-reduce of the loss or of a count does not count: it only serves the log, and a replay does without it.
    """
    is_reduction = name == "all_reduce" and bool(args) and args[0].ndim > 0 and args[0].requires_grad
    return is_reduction or _in_place_and_random(name)[0] or "out" in kwargs or kwargs.get("inplace") is True


def _unwrap_chain(module: Any) -> list[Any]:
    """Return the module followed by those that it merely wraps, through DDP, DataParallel and `torch.compile`."""
    children = FRAMEWORK.contents(module)[1]
    inner = children.get("module" if isinstance(module, _PARALLEL) else _compat.COMPILED_CHILD)
    return [module] if inner is None else [module, *_unwrap_chain(inner)]


class TapeWatch:
    """Puts the program's outermost module calls, and its operations between them and the loss, on the tape."""

    def __init__(self, listener: Listener, witness: ModuleWitness) -> None:
        self._listener, self._witness = listener, witness
        self._thread, self._mode = _Thread(), _Mode(self._tape_operation)
        self._callees = weakref.WeakKeyDictionary[Any, _Callee]()
        self._is_on = False
        self.data_parallel: Callable[[], Any] = lambda: None

    @property
    def _tape(self) -> Tape:
        return self._listener.thread_passes().tape

    def install(self, undo: ExitStack) -> None:
        """Hook module calls, backward passes and custom autograd functions, until `undo` closes."""
        for function in (
            _Mode.__torch_function__,
            self._around_tensor_backward,
            self._around_backward,
            self._around_custom_function,
            self._classify,
        ):
            _compat.never_compile(function)
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)
        self._pause, self._backward = (
            torch.compiler.disable(self.pause),
            torch.compiler.disable(self._listener.backward),
        )
        self._callee = torch.compiler.disable(self._classify)
        undo.callback(watch(Watcher.of(self._watched, enter, leave)))
        undo.callback(patches.TENSOR_BACKWARD.apply(self._around_tensor_backward))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        undo.callback(patches.CUSTOM_FUNCTIONS.apply(self._around_custom_function))
        _compat.never_compile(torch.autograd.backward)
        undo.callback(self.pause)
        undo.callback(setattr, self, "_is_on", False)
        self._is_on = True

    def model_changed(self) -> None:
        """Forget what is cached about the called modules."""
        self._callees.clear()

    def pause(self) -> None:
        """Stop taping operations in this thread by removing the function mode, unless a taped call is running."""
        if self._thread.has_mode and not self._thread.is_inside:
            self._thread.has_mode = False
            _compat.remove_function_mode(self._mode)

    def _resume(self) -> None:
        """Start taping operations in this thread by pushing the function mode."""
        if self._is_on and not self._thread.has_mode:
            self._thread.has_mode = True
            patches.TAPE_MODE.apply(self._mode)

    def _watched(self, module: Any) -> Any:
        """Classify the module if its call is an outermost one of the program's own, else return None."""
        return None if self._thread.is_inside or PAUSE.is_on else self._callee(module)

    def _classify(self, module: Any) -> tuple[Any, _Callee, Any] | None:
        """Return the module inside any wrappers, what is known of it, and what runs it compiled, or None to ignore it.

        Also tell the listener if the call is a training call of the model.
        """
        try:
            *wrappers, inner = _unwrap_chain(module)
            for wrapper in (part for part in wrappers if isinstance(part, _PARALLEL[0])):
                self.data_parallel = weakref.ref(wrapper)
            if (callee := self._callees.get(module)) is None:
                tree = list(module.modules())
                is_transparent = any(isinstance(part, _PARALLEL) for part in inner.modules())
                is_moved = any(getattr(part, "device_ids", None) for part in wrappers if isinstance(part, _PARALLEL))
                is_compiled = any(map(_compat.is_compiled, tree))
                callee = self._callees[module] = _Callee(
                    self._listener.holds(inner), is_transparent, is_compiled, is_moved
                )
            # Lightning sends `training_step` through DDP's forward pass.
            if callee.is_transparent or getattr(vars(inner).get("forward"), "__name__", "") == "wrapped_forward":
                return None
            if callee.is_ours and torch.is_grad_enabled() and not _compat.in_backward():
                self._listener.call_begins(callee.is_compiled)
        except own_faults() as error:  # the error becomes the pass's obstacle
            self._listener.thread_passes().failed(error)
            return None
        compiled = next((wrapper for wrapper in wrappers if not isinstance(wrapper, _PARALLEL)), inner)
        return inner, callee, compiled if callee.is_compiled else None

    def _enter(self, watched: tuple[Any, _Callee, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Begin an outermost module call: stop taping operations, and return its entry and whether taping was on."""
        (module, callee, compiled), thread, entry = watched, self._thread, None
        had_mode = thread.has_mode
        self.pause()
        thread.is_inside = True
        try:
            if not (_compat.in_backward() or _compat.is_traced_or_transformed() or _compat.is_fake() or capturing()):
                entry = self._begin_module_call(module, callee, args, kwargs, had_mode)
            if entry is not None:
                entry.compiled, entry.sightings = compiled, self._witness.begin(module) if self._witness.is_on else None
        except own_faults() as error:  # the error becomes the pass's obstacle
            self._listener.thread_passes().failed(error)
        return entry, had_mode

    def _begin_module_call(self, module: Any, callee: _Callee, args: Any, kwargs: Any, had_mode: bool) -> Entry | None:
        """Return a new entry for a module call that trains the model or takes taped results, and None for any other."""
        trains = callee.is_ours and torch.is_grad_enabled()
        if not trains and not had_mode:
            return None
        takes_results = any(self._tape.is_computed(tensor) for _, tensor in tensors_in((args, kwargs), torch.Tensor))
        if not trains and not takes_results:
            return None
        entry = self._tape.begin(module, args, kwargs, takes_batch=not takes_results)
        entry.lines, entry.random, entry.training = (
            calling_lines(),
            RandomState.now(self._tape.devices),
            module.training,
        )
        entry.device = next(module.parameters()).device if callee.is_moved else None
        entry.doubt = "the step ran compiled, and the replay eagerly" if callee.is_compiled else None
        if trains:
            self._listener.thread_passes().calls.append(entry)
        return entry

    def _leave(self, frame: tuple[Entry | None, bool], result: Any) -> None:
        """End an outermost module call: tape its results, hook their gradients, and resume taping operations."""
        (entry, had_mode), self._thread.is_inside = frame, False
        try:
            results = [] if entry is None else results_of(result, ())
            if entry is not None and entry.sightings is not None:
                self._witness.end(results)
            if entry is not None:
                self._tape.end(entry, results)
            for index, tensor in enumerate(results) if entry in self._listener.thread_passes().calls else ():
                if tensor.grad_fn is not None:
                    keep = partial(_keep_gradient, weakref.ref(entry), index, tensor.output_nr)
                    patches.NODE_HOOK.apply(tensor.grad_fn, keep, True)
        except own_faults() as error:  # the error becomes the pass's obstacle
            self._listener.thread_passes().failed(error)
        if had_mode or (entry is not None and result is not None):
            self._resume()

    def _tape_operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation outside the modules, and tape it. An in-place or random one is begun before it runs."""
        if not self._is_on or PAUSE.is_on or (name := getattr(func, "__name__", "")) == "backward":
            return func(*args, **kwargs)
        thread, entry = self._thread, None
        in_place, is_random = _is_in_place(name, args, kwargs), _in_place_and_random(name)[1]
        was_inside, thread.is_inside = thread.is_inside, True
        try:
            if in_place or is_random:
                entry = self._begin_operation(func, name, args, kwargs, None, is_random)
            result = func(*args, **kwargs)
            try:
                self._finish_operation(func, name, args, kwargs, result, entry)
            except own_faults() as error:  # the error becomes the pass's obstacle
                self._listener.thread_passes().failed(error)
            return result
        finally:
            thread.is_inside = was_inside

    def _finish_operation(self, func: Any, name: str, args: Any, kwargs: Any, result: Any, begun: Entry | None) -> None:
        """Tape an operation that has just run, or finish the entry that was `begun` before it ran."""
        if begun is not None:
            self._tape.end(begun, results_of(result, args), _is_in_place(name, args, kwargs))
        elif name == "register_hook" and (reference := self._tape.made(args[0])) is not None:
            reference.entry.doubt = "the program has put a hook on a result"
        elif not (_is_in_place(name, args, kwargs) or _in_place_and_random(name)[1]):
            results = results_of(result, ())
            if results and (entry := self._begin_operation(func, name, args, kwargs, results, False)) is not None:
                self._tape.end(entry, results)

    def _begin_operation(
        self, func: Any, name: str, args: Any, kwargs: Any, results: Any, is_random: bool
    ) -> Entry | None:
        """Return a new entry for an operation, or None if a replay does not need it.

        `results` is None if the operation has yet to run.
        """
        try:
            arguments = list(flattened((*args, *kwargs.values())))
            tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
            if (
                not tensors
                or _compat.in_backward()
                or (is_random and any(isinstance(value, torch.Generator) for value in arguments))
            ):
                return None
            needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in results or tensors)
            is_prepared = not needs_gradient and not any(map(self._tape.is_computed, tensors))
            # Indexing a batch out of a data set does not count as preparing, since the whole data set would be copied.
            if is_prepared and not (results and name in _PREPARING and tensors[0].numel() <= 2 * results[0].numel()):
                return None
            entry = self._tape.begin(func, args, kwargs)
            entry.is_prepared, entry.lines = is_prepared, calling_lines()
            entry.random = RandomState.now(self._tape.devices) if is_random else None
        except own_faults() as error:  # the error becomes the pass's obstacle
            self._listener.thread_passes().failed(error)
            return None
        return entry

    def _around_custom_function(self, call: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a custom autograd function. Outside the modules, tape it as one entry, unless it is passed a callable."""
        thread = self._thread
        is_outside = thread.has_mode and not thread.is_inside and not PAUSE.is_on and not _compat.is_compiling()
        if (
            not is_outside
            or not _compat.is_plain_function(kind)
            or any(map(callable, args))
            or not _compat.is_first_run()
        ):
            return call(kind, *args, **kwargs)
        self.pause()
        thread.is_inside = True
        try:
            entry = self._begin_operation(kind.apply, kind.__name__, args, kwargs, None, is_random=True)
            result = call(kind, *args, **kwargs)
            if entry is not None:
                self._tape.end(entry, results_of(result, ()))
            return result
        finally:
            thread.is_inside = False
            self._resume()

    def _around_tensor_backward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stop taping operations, and run `Tensor.backward`."""
        if not _compat.is_compiling():
            self._pause()
        return call(*args, **kwargs)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `torch.autograd.backward` through the listener, which keeps the pass, if it is the program's own."""
        if _compat.is_compiling() or PAUSE.is_on or _compat.in_backward():
            return call(*args, **kwargs)
        self._pause()
        arguments = dict(zip(("tensors", "grad_tensors"), args, strict=False)) | kwargs
        return self._backward(partial(call, *args, **kwargs), arguments.get("tensors"), arguments.get("grad_tensors"))


def _keep_gradient(reference: Callable[[], Entry | None], index: int, position: int, gradients: Any) -> None:
    """Save the gradient of a module's result as a seed of its entry, if the way on to the loss was not taped."""
    entry = None if _compat.is_compiling() or PAUSE.is_on else reference()
    if entry is not None and entry.seeds is not None and gradients[position] is not None:
        entry.seeds[index] = gradients[position].detach().clone()
