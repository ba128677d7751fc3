"""The modes under which an experiment runs a pass: one that shows its operations, and one that widens its floats."""

import inspect
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.core.interrupts import own_faults
from trainprobe.replay.audit.observer import IN_CUSTOM_FUNCTION, WITH_GRADIENTS, WITHOUT_GRADIENTS, Observer, Operation
from trainprobe.replay.audit.tensors import ROUNDOFF, distance
from trainprobe.replay.trace import Lines, Site
from trainprobe.replay.trees import map_leaves

_HALVES = torch.float16, torch.bfloat16
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "char", "byte"}
_KEEP_THEIR_TYPE = ("rand", "normal", "uniform", "bernoulli", "dropout", "register_hook", "view", "is_", "element_size")
_LARGEST_ON_HOST, _HOST_PATIENCE_S = 1 << 26, 30.0


def _name_of(func: Any) -> str:
    """Return the name of a torch function or tensor property, without underscores around it."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", "") if name == "__get__" else name).strip("_")


def _is_for_sharding() -> bool:
    """Return whether FSDP itself makes the call, and not the model's code."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "forward":
        if str(frame.f_globals.get("__name__")).startswith(_compat.SHARDING_MODULES):
            return True
        frame = frame.f_back
    return False


class ShownOperations(TorchFunctionMode):
    """A function mode that shows each tensor operation of a replay to an observer."""

    def __init__(self, observer: Observer, lines: Callable[[], Lines], shards: bool) -> None:
        super().__init__()
        self._observer, self._lines, self._shards = observer, lines, shards

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and return its result or the observer's replacement for it."""
        result, kwargs, name = func(*args, **kwargs or {}), kwargs or {}, _name_of(func)
        inputs = [value for value in flattened((*args, *kwargs.values())) if isinstance(value, torch.Tensor)]
        is_getter = getattr(func, "__name__", "") == "__get__" and name != "data"
        if not inputs or is_getter or (self._shards and _is_for_sharding()):
            return result
        if name in _CASTS and isinstance(result, torch.Tensor):
            is_narrow = inputs[0].is_floating_point() and (not result.is_floating_point() or result.itemsize == 1)
            name = "flag_cast" if inputs[0].dtype == torch.bool and result.is_floating_point() else name
            name = "narrow_cast" if is_narrow and inputs[0].ndim > 1 else name
        context = WITH_GRADIENTS if torch.is_grad_enabled() else WITHOUT_GRADIENTS
        context = context if _compat.forward_gradients_enabled() else IN_CUSTOM_FUNCTION
        reduction, ignored = _loss_options(func, args, kwargs)
        return self._observer.operation(Operation(name, inputs, result, context, self._lines, reduction, ignored))


def _loss_options(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str | None, int | None]:
    """Return the `reduction` and `ignore_index` of a loss function's call, or two Nones for any other call."""
    if "reduction" not in kwargs or not inspect.isfunction(func):  # a loss function passes its options on by name
        return None, None
    return kwargs["reduction"], kwargs.get("ignore_index")


class InFloat32(TorchFunctionMode):
    """A function mode that runs 16-bit operations in float32.

    Random numbers are still drawn in the pass's own type, since another type would draw other numbers.
    """

    def __init__(self, shards: bool) -> None:
        super().__init__()
        self._shards, self._is_recomputing = shards, False

    def around_recomputation(self, _: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a module call in float32 when activation checkpointing repeats it in the backward
        pass, where the mode is off.
        """
        if self._is_recomputing:
            return call(*args, **kwargs)
        self._is_recomputing = True
        try:
            with self:
                return call(*args, **kwargs)
        finally:
            self._is_recomputing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation with its 16-bit arguments widened, unless it must keep their type."""
        name, raw_name = _name_of(func), getattr(func, "__name__", "")
        keeps_type = raw_name in ("__get__", "__set__") or (name.startswith(_KEEP_THEIR_TYPE) and name != "normalize")
        if keeps_type or (self._shards and _is_for_sharding()):
            return func(*args, **kwargs or {})
        if name in ("half", "bfloat16"):
            return args[0].float()
        is_in_place = raw_name == "__setitem__" or (raw_name.endswith("_") and not raw_name.endswith("__"))
        is_in_place |= raw_name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
        if is_in_place and args and isinstance(args[0], torch.Tensor) and args[0].dtype in _HALVES:
            return func(*args, **kwargs or {})
        args, kwargs = map_leaves((args, kwargs or {}), (torch.Tensor, torch.dtype), _widened)
        with _compat.without_autocast():
            return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    """Return float32 for a 16-bit float dtype, or such a tensor in float32. Any other is returned as it is."""
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALVES else value
    return value.float() if value.dtype in _HALVES else value


class RepeatedOnHost(_compat.TorchDispatchMode):  # type: ignore[misc]
    """Repeats the first call of each kind of operation on the CPU, in float64, and keeps those that differ."""

    def __init__(self, site: Callable[[str], Site]) -> None:
        super().__init__()
        self._site, self._tried, self._seconds = site, set[object](), 0.0
        self.agreed, self.mismatches = 0, list[tuple[Site, float]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and compare it with the CPU if it is pure, cheap and the first of its kind."""
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        inputs = [value for value in flattened(args) if isinstance(value, torch.Tensor)]
        kind = func, *((tensor.shape, tensor.dtype) for tensor in inputs)
        is_pure = not (
            func.is_view or _compat.operator_schema(func).is_mutable or torch.Tag.nondeterministic_seeded in func.tags
        )
        is_cheap = all(0 < tensor.numel() <= _LARGEST_ON_HOST for tensor in inputs) and self._seconds < _HOST_PATIENCE_S
        if is_pure and is_cheap and kind not in self._tried and not name.startswith(_compat.UNINITIALISED_OPERATORS):
            self._tried.add(kind)
            began = time.monotonic()
            self._compare(func, args, kwargs or {}, inputs, next(flattened([result]), None))
            self._seconds += time.monotonic() - began
        return result

    def _compare(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], result: Any) -> None:
        """Repeat an operation on the CPU, and count it as agreeing or add it to `mismatches`."""
        types = [name for tensor in (*inputs, result) if (name := OPS.type_name(tensor)) in ROUNDOFF]
        if OPS.type_name(result) not in ROUNDOFF or len(types) < 2:
            return
        try:
            args, kwargs = map_leaves((args, kwargs), (torch.Tensor, torch.dtype, torch.device), _to_cpu_float64)
            expected = next(flattened([func(*args, **kwargs)]))
        except own_faults():  # the CPU has no such kernel, so it does not count among those that agree
            return
        error = distance(OPS.sketch(expected.to(result.dtype)).values, OPS.sketch(result).values)
        if error > max(16 * max(map(ROUNDOFF.__getitem__, types)), 2e-2):
            self.mismatches.append((self._site(f"aten.{func.overloadpacket.__name__}"), error))
        else:
            self.agreed += 1


def _to_cpu_float64(value: Any) -> Any:
    """Return the CPU and float64 counterpart of a tensor, device or dtype. Only floats change their type."""
    if isinstance(value, torch.Tensor):
        return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
    return (
        torch.device("cpu") if isinstance(value, torch.device) else torch.float64 if value.is_floating_point else value
    )
