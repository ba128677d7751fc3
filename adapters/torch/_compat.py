"""Every private name that trainprobe uses of PyTorch and of the libraries on top of it.

Check a new release against this file. Under `trainprobe run` it is imported together with PyTorch, so it imports
nothing heavy until asked.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from operator import attrgetter, methodcaller
from typing import Any, cast

import torch

from trainprobe.adapters.common.versions import Missing, find, lacking
from trainprobe.core.errors import Unsupported

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Public names that older versions have elsewhere
GradScaler = find("torch.amp:GradScaler", "torch.cuda.amp:GradScaler")
is_compiling: Callable[[], bool] = find("torch.compiler:is_compiling", "torch._utils:is_compiling", otherwise=bool)
is_traced_by_dynamo: Callable[[], bool] = find("torch.compiler:is_dynamo_compiling", otherwise=is_compiling)


def device_module(device: torch.device) -> Any:
    """Return PyTorch's module for the device's type, such as `torch.cuda`."""
    return getattr(torch, device.type)


# These take a fraction of the time of the functions in `torch.cuda`.
cuda_stream = find("torch:_C._cuda_getCurrentRawStream", otherwise=None)
cuda_device = find("torch:_C._cuda_getDevice", otherwise=None)
HAS_XPU = find("torch:_C._has_xpu", otherwise=True)


def autocast_type(kind: str) -> torch.dtype | None:
    """Return the autocast dtype for the device type `kind`, or None if autocast is off for it."""
    if VERSION >= (2, 4):
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    names = {
        "cpu": ("is_autocast_cpu_enabled", "get_autocast_cpu_dtype"),
        "cuda": ("is_autocast_enabled", "get_autocast_gpu_dtype"),
    }
    owner, (enabled_getter, dtype_getter) = (
        (torch, names[kind]) if kind in names else (getattr(torch, kind), ("is_autocast_enabled", "get_autocast_dtype"))
    )
    dtype: torch.dtype | None = getattr(owner, dtype_getter)() if getattr(owner, enabled_getter, bool)() else None
    return dtype


# Modes
TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")
without_function_modes: Callable[[], AbstractContextManager[Any]] = find(
    "torch:_C.DisableTorchFunction", otherwise=contextlib.nullcontext
)
without_autocast = find("torch:_C._DisableAutocast", otherwise=contextlib.nullcontext)
push_function_mode = find("torch:_C._push_on_torch_function_stack")
pop_function_mode = find("torch:_C._pop_torch_function_stack")
_function_mode_count = find("torch:_C._len_torch_function_stack")
_function_mode_at = find("torch:_C._get_function_stack_at")
has_dispatch_modes = find("torch:_C._len_torch_dispatch_stack", otherwise=int)
_without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", otherwise=contextlib.nullcontext)
_dispatch_mode = find("torch:_C._get_dispatch_mode", otherwise=None)
_push_dispatch_mode = find("torch.utils._python_dispatch:_push_mode")
_pop_dispatch_mode = find("torch.utils._python_dispatch:_pop_mode")
_dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
MODES_SPARE_THE_COMPILER = hasattr(TorchDispatchMode, "ignore_compile_internals")
_COMPILER_THREAD = find("torch._guards:_TLS", otherwise=None)
_FAKE_MODE_KEY = find("torch:_C._TorchDispatchModeKey.FAKE", otherwise=None)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context that hides trainprobe's own operations from all dispatch modes.

    Selective checkpointing counts the operations of a forward pass, and extra ones would upset that count.
    """
    context: AbstractContextManager[Any] = (
        _without_dispatch_modes() if has_dispatch_modes() else contextlib.nullcontext()
    )
    return context


def lowest_dispatch_mode(mode: Any, wanted: bool) -> None:
    """Put `mode` at the bottom of the dispatch mode stack if `wanted`, or else remove it from the stack.

    At the bottom it does not disturb the order in which the program pushes and pops its own modes.
    """
    modes = [_pop_dispatch_mode() for _ in _dispatch_modes()]
    for stacked_mode in [mode] * wanted + [
        stacked_mode for stacked_mode in reversed(modes) if stacked_mode is not mode
    ]:
        _push_dispatch_mode(stacked_mode)


def is_fake() -> bool:
    """Return whether code is running on fake tensors, which have no values.

    Older compilers call the program's own modules that way while they trace.
    """
    if getattr(_COMPILER_THREAD, "tracing_context", None) is not None:
        return True
    return (
        bool(has_dispatch_modes())
        and None not in (_dispatch_mode, _FAKE_MODE_KEY)
        and _dispatch_mode(_FAKE_MODE_KEY) is not None
    )


def top_function_mode() -> Any:
    """Return the innermost active torch function mode, or None."""
    depth = _function_mode_count()
    return _function_mode_at(depth - 1) if depth else None


def _pop_function_modes(count: int) -> list[Any]:
    """Pop the top `count` torch function modes, and return them lowest first."""
    return [pop_function_mode() for _ in range(count)][::-1]


def insert_function_mode(mode: Any) -> None:
    """Put `mode` at the bottom of the function mode stack, above only the mode that sets a default device.

    There it does not disturb the order in which the program pushes and pops its own modes.
    """
    modes = _pop_function_modes(_function_mode_count())
    modes.insert(int(bool(modes) and type(modes[0]).__name__ == "DeviceContext"), mode)
    for stacked_mode in modes:
        push_function_mode(stacked_mode)


def remove_function_mode(mode: Any) -> None:
    """Remove `mode` from the function mode stack, wherever it is."""
    for stacked_mode in _pop_function_modes(_function_mode_count()):
        if stacked_mode is not mode:
            push_function_mode(stacked_mode)


# Tensors
copy_all = find(
    "torch:_foreach_copy_", otherwise=lambda targets, sources: list(map(torch.Tensor.copy_, targets, sources))
)
has_storage = find("torch:_C._has_storage", otherwise=lambda tensor: tensor.layout == torch.strided)
is_zero_tensor = find("torch:Tensor._is_zerotensor", otherwise=lambda tensor: False)
version = attrgetter("_version")  # counts in-place changes
base_of = attrgetter("_base")  # the tensor that a view was taken from
contents_id = attrgetter("_cdata")  # changes when `swap_tensors` gives the tensor other contents
local_tensor = attrgetter("_local_tensor")  # this rank's part of a DTensor
placements = attrgetter("_spec.placements")  # equals `DTensor.placements`, without a Python call
_TensorGuards = find("torch:_C._dynamo.guards.TensorGuards", otherwise=None)


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a fast check that tensors have the same class, dtype, device, shape, strides and flags as `tensors`."""
    if _TensorGuards is None or not tensors:
        return lambda *later_tensors: not later_tensors
    shapes, strides = [[*tensor.shape] for tensor in tensors], [[*tensor.stride()] for tensor in tensors]
    return cast(Any, _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check)  # type: ignore[no-any-return]


_set_version = find("torch:_C._autograd._unsafe_set_version_counter")


def set_version(tensor: torch.Tensor, number: int) -> None:
    """Set the tensor's version counter, by which autograd detects in-place changes."""
    _set_version(*(((tensor,), (number,)) if VERSION >= (2, 7) else (tensor, number)))


def npu_format(tensor: torch.Tensor) -> int:
    """Return the Ascend memory format of an NPU tensor, and 2 (the plain ND format) for any other tensor."""
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) if tensor.device.type == "npu" else 2


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sparse tensor's stored values without coalescing it, which would copy them."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def storage_id(tensor: torch.Tensor) -> int:
    """Return an id of the tensor's storage, which its views share. Without a storage, return the tensor's id."""
    return int(tensor.untyped_storage()._cdata) if has_storage(tensor) else id(tensor)


@contextlib.contextmanager
def without_accumulation_hooks(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Remove the parameters' post-accumulate-grad hooks for the duration of the block."""
    tables = [(hooks, dict(hooks)) for parameter in parameters if (hooks := parameter._post_accumulate_grad_hooks)]
    try:
        for hooks, _ in tables:
            hooks.clear()
        yield
    finally:
        for hooks, contents in tables:
            hooks.update(contents)


def _is_from_trainprobe_or_torch(function: Any) -> bool:
    """Return whether a function, under any wrappers and partials, is defined in trainprobe or PyTorch."""
    while (inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None)) is not None:
        function = inner
    return str(getattr(function, "__module__", "")).startswith(("trainprobe.", "torch."))


def has_foreign_hooks(parameter: torch.Tensor) -> bool:
    """Return whether the parameter has a gradient hook that is neither trainprobe's nor PyTorch's."""
    return not all(map(_is_from_trainprobe_or_torch, (parameter._backward_hooks or {}).values()))


def has_foreign_step_hooks(optimizer: Any) -> bool:
    """Return whether any step hook, the optimizer's or a global one, is neither trainprobe's nor PyTorch's."""
    module = sys.modules["torch.optim.optimizer"]
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    tables += [getattr(module, f"_global_optimizer_{when}_hooks", {}) for when in ("pre", "post")]
    return not all(_is_from_trainprobe_or_torch(hook) for table in tables for hook in table.values())


def has_own_state_dict(module: Any) -> bool:
    """Return whether code other than PyTorch's runs when the module's state dict is saved or loaded."""
    methods = "state_dict", "load_state_dict", "_load_from_state_dict", "_save_to_state_dict", "set_extra_state"
    tables = "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    is_overridden = any(not str(getattr(type(module), name).__module__).startswith("torch.nn.") for name in methods)
    return is_overridden or any(vars(module).get(name) for name in tables)


def is_causal_bias(mask: Any) -> bool:
    """Return whether an attention mask is a `CausalBias` object, which holds no values."""
    return hasattr(mask, "_materialize")


def drop_empty_hook_tables(parameter: torch.Tensor) -> None:
    """Reset the parameter's empty hook tables to None, as they are before any hook is registered."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if not getattr(parameter, name):
            setattr(parameter, name, None)


# Operators
SCALED_DOT_PRODUCT_ATTENTION = find("torch:_C._nn.scaled_dot_product_attention")
UNINITIALISED_OPERATORS = ("empty", "new_empty", "resize", "set_", "_local_scalar_dense", "lift_fresh")  # prefixes
OVERWRITING_OPERATORS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"}
OPERATORS_WITH_WORKSPACE = ("_ctc_loss", "_scaled_dot_product", "_flash_attention", "_efficient_attention")
operator_schema = attrgetter("_schema")


int8_product = find("torch:_int_mm")
_has_kernel, _dispatch_key_for = (
    find("torch:_C._dispatch_has_kernel_for_dispatch_key"),
    find("torch:_C._dispatch_key_for_device"),
)


cpu_multiplies_int8 = find("torch.cpu:_is_vnni_supported", otherwise=bool)


def has_int8_product(device: torch.device) -> bool:
    """Return whether the device has a fast int8 matrix multiplication."""
    if device.type == "cpu" and not cpu_multiplies_int8():  # without VNNI it is ten times slower than in floats
        return False
    return not lacking(int8_product, _has_kernel, _dispatch_key_for) and bool(
        _has_kernel("aten::_int_mm", _dispatch_key_for(device.type))
    )


# Autograd
next_sequence_number = find("torch:_C._autograd._get_sequence_nr")
sequence_number = methodcaller("_sequence_nr")  # of an autograd node
running_node = find("torch:_C._current_autograd_node")
forward_gradients_enabled = find("torch:_C._is_fwd_grad_enabled", otherwise=lambda: True)
after_backward = find("torch.autograd:Variable._execution_engine.queue_callback")
_graph_task_id = find("torch:_C._current_graph_task_id", otherwise=lambda: -1)
_is_traced = find("torch:_C._get_tracing_state", otherwise=bool)
_is_transformed = find("torch:_C._are_functorch_transforms_active", otherwise=bool)


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(_graph_task_id() != -1)


FunctionBase = find("torch.autograd.function:_SingleLevelFunction")  # `Function.apply` passes each call on to it


def is_plain_function(kind: type) -> bool:
    """Return whether an `autograd.Function` class only computes, unlike those of checkpoints, FSDP or the compiler."""
    is_machinery = kind.__module__.startswith("torch.") and not kind.__module__.startswith(
        ("torch._library", "torch.distributed.nn")
    )
    return not is_machinery and "Checkpoint" not in kind.__name__


def custom_function_name(node: Any) -> str | None:
    """Return the name of the custom `autograd.Function` that made `node`, or None if no plain one did."""
    function_class = getattr(node, "_forward_cls", None)
    return str(function_class.__name__) if function_class is not None and is_plain_function(function_class) else None


def saved_tensor(node: Any, name: str) -> Any:
    """Return the tensor that an autograd node saved for backward under `name`, or None if it cannot be read.

    A tensor that a hook has packed is not read: unpacking would rerun a checkpoint, or fetch it from the host.
    """
    packed = getattr(node, f"_raw_saved_{name}", None)
    if packed is None or (hook := getattr(packed, "unpack_hook", False)):
        return None
    try:
        if hook is None:
            return getattr(node, f"_saved_{name}")
        with (
            _ForbidOperationsMode(),
            torch.autograd.graph.disable_saved_tensors_hooks("a checkpoint must not run again"),
        ):
            return getattr(node, f"_saved_{name}")
    except RuntimeError:  # it has been freed or changed, which the program's own backward pass will report
        return None


class _ForbidOperationsMode(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A dispatch mode that stops a saved tensor's unpack hook before it computes anything.

    It is needed because older versions of PyTorch do not show whether there is such a hook.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run `detach`, and raise RuntimeError for any other operator."""
        if func is not torch.ops.aten.detach.default:
            raise RuntimeError
        return func(*args, **kwargs or {})


def saved_option(node: Any, name: str) -> Any:
    """Return a non-tensor argument that an autograd node saved, such as `dim`.

    PyTorch gives negative integers as unsigned, so their sign is restored.
    """
    value = getattr(node, f"_saved_{name}")
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def result_shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """Return the shape of output `index` of the forward operation that made an autograd node.

    Before PyTorch 2.5 only some nodes show it, and the others raise `Unsupported`.
    """
    try:
        return tuple(node._input_metadata[index].shape)
    except AttributeError:
        return _saved_shape(node)


def _saved_shape(node: Any) -> tuple[int, ...]:
    """Work out a node's forward output shape from what it saved for backward, or raise `Unsupported`."""
    if (result := getattr(node, "variable", None)) is not None or (result := saved_tensor(node, "result")) is not None:
        return tuple(result.shape)
    if hasattr(node, "_saved_mat2_sym_sizes"):
        rows = getattr(node, "_saved_mat1_sym_sizes", None) or node._saved_self_sym_sizes
        return rows[0], node._saved_mat2_sym_sizes[1]
    raise Unsupported(f"this version of PyTorch does not show the shape of a {node.name()}")


def is_first_run() -> bool:
    """Return whether code runs on real tensors, and not in a trace, a transform or a backward pass."""
    return not (_graph_task_id() != -1 or _is_traced() or _is_transformed() or is_fake())


def is_only_transformed() -> bool:
    """Return whether code runs under a `torch.func` transform, on real tensors and outside a backward pass."""
    return bool(_is_transformed()) and _graph_task_id() == -1 and not is_fake()


def is_traced_or_transformed() -> bool:
    """Return whether code runs under `torch.jit.trace` or a `torch.func` transform."""
    return bool(_is_traced() or _is_transformed())


# Modules
COMPILED_CALL = "_compiled_call_impl"  # an eager module call looks it up first, and compiled code never does
eager_call = attrgetter("_call_impl")
CHILDREN = "_modules"
module_contents = attrgetter("_parameters", "_modules")
TENSOR_TABLES = "_parameters", "_buffers"
buffers_of = attrgetter("_buffers")
Dropout = find("torch.nn.modules.dropout:_DropoutNd", otherwise=torch.nn.Dropout)
BatchNorm = find("torch.nn.modules.batchnorm:_BatchNorm", otherwise=(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d))
_MODULE_CALL_INTERNALS = find(f"torch.nn:Module.{COMPILED_CALL}"), find("torch.nn:Module._call_impl")
WRAPPER_CHILDREN = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
COMPILED_CHILD = "_orig_mod"
FABRIC_CHILD, FABRIC_ORIGINAL = "_forward_module", "_original_module"

# Loaders
LoaderIterator = find("torch.utils.data.dataloader:_BaseDataLoaderIter")
NEXT_INDICES = "_next_index"
_LOADER_INTERNALS = LoaderIterator, find(f"torch.utils.data.dataloader:_BaseDataLoaderIter.{NEXT_INDICES}")
batches_yielded = attrgetter("_num_yielded")
loader_parts = attrgetter("_dataset", "_index_sampler", "_auto_collation", "_num_workers")
collate_function = attrgetter("_collate_fn")


def batch_being_asked_for(iterator: Any) -> int:
    """Return the position in the epoch of the batch whose indices a DataLoader iterator is drawing.

    With workers, this is ahead of the batches that it has yielded.
    """
    return int(getattr(iterator, "_send_idx", iterator._num_yielded))


def is_in_order(iterator: Any) -> bool:
    """Return whether a DataLoader iterator yields its batches in the sampler's order."""
    return bool(getattr(iterator, "_in_order", True))


# The compiler
COMPILER_MODULES = "torch._dynamo."
# Unlike `torch.compiler.disable`, this does not import the compiler until the function is called.
disable_lazily: Callable[[Callable[..., None]], Callable[..., None]] = find(
    "torch._compile:_disable_dynamo", otherwise=lambda function: function
)


_set_stance = find("torch.compiler:set_stance")


def never_compile(function: Callable[..., Any]) -> None:
    """Make `torch.compile` skip this function's own frames. What the function calls may still be compiled."""
    skip_code = find("torch._dynamo.eval_frame:skip_code", "torch._C._dynamo.eval_frame:skip_code", otherwise=bool)
    skip_code(getattr(function, "__func__", function).__code__)


_set_eval_frame = find("torch._C._dynamo.eval_frame:set_eval_frame", otherwise=None)


def disable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` wrapped as by `torch.compiler.disable`, but with half the calls, for per-step hooks."""
    disabled: Callable[..., Any] = torch.compiler.disable(function)
    if VERSION < (2, 13) or (set_callback := _set_eval_frame) is None:
        return disabled

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        """Call `function` with the compiler's frame evaluation switched off."""
        callback = set_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_callback(callback)

    never_compile(uncompiled)
    # the compiler recognises a disabled function by its attributes
    return functools.update_wrapper(uncompiled, disabled)


def outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` hidden from `torch.compile`, with no wrapper where possible, so that it stays fast.

    Older compilers would compile the functions that it calls, so there it is wrapped to switch them off.
    """
    never_compile(function)
    return function if VERSION >= (2, 13) else cast(Callable[..., Any], torch.compiler.disable(function))


def eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs eagerly."""
    return _set_stance("force_eager") if _set_stance else _with_compiler_off()


def as_compiled() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs as it was compiled, and raises rather than recompile."""
    return cast(AbstractContextManager[Any], _set_stance("fail_on_recompile"))


def no_compiled_replay() -> str | None:
    """Return why a pass cannot be replayed with its compiled code, or None if it can."""
    if "torch._inductor.cudagraph_trees" in sys.modules and _has_captured_graphs():
        return "a CUDA graph would overwrite results that the program may still read"
    return lacking(_set_stance)


def _has_captured_graphs() -> bool:
    """Return whether Inductor may have captured CUDA graphs in this thread."""
    return bool(getattr(sys.modules["torch._inductor.cudagraph_trees"].local, "tree_manager_containers", True))


def compiler_of(module: Any) -> Callable[[Any], Any] | None:
    """Return a decorator that compiles a function with a compiled module's settings, or None if none is found."""
    if (context := vars(module).get("dynamo_ctx")) is not None:
        return cast(Callable[[Any], Any], context)
    closure = getattr(vars(module).get(COMPILED_CALL), "__closure__", None) or ()
    return next(
        (cell.cell_contents for cell in closure if type(cell.cell_contents).__name__ == "OptimizeContext"), None
    )


@contextlib.contextmanager
def _with_compiler_off() -> Iterator[None]:
    """Make compiled functions run eagerly inside the block, on versions without `set_stance`.

    Each compiled function switches the compiler on for its own call through `set_eval_frame`, which is replaced here.
    """
    eval_frame = sys.modules["torch._dynamo.eval_frame"]
    switches = {
        name: getattr(eval_frame, name)
        for name in ("set_eval_frame", "_maybe_set_eval_frame")
        if hasattr(eval_frame, name)
    }
    vars(eval_frame).update({name: lambda callback, switch=switch: switch(None) for name, switch in switches.items()})
    try:
        yield
    finally:
        vars(eval_frame).update(switches)


def is_compiled(module: Any) -> bool:
    """Return whether the module, or its `forward`, has been compiled with `torch.compile`."""
    attributes = vars(module)
    return bool(attributes.get(COMPILED_CALL)) or hasattr(
        attributes.get("forward", type(module).forward), "_torchdynamo_orig_callable"
    )


def compiled_graphs() -> int:
    """Return how many graphs `torch.compile` has captured in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


# Optimizers, loss scalers and clipping
STEP_WRAPPER = "wrapper"  # the name of the function around `step` that calls the hooks
KEEPS_STEP_HOOKS = VERSION >= (2, 3)  # before 2.3, the first `torch.compile` unwraps every optimizer's `step`
CLIP_WITH_NORM = "_clip_grads_with_norm_"  # `clip_grad_norm_` looks it up at each call
scaler_states = attrgetter("_per_optimizer_states")
scaler_progress = attrgetter("_scale", "_growth_tracker")
OTHER_SCALERS = (
    ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"),
    ("torch_npu.npu.amp.grad_scaler", "GradScaler"),
    ("torch_npu.npu.amp.sharded_grad_scaler", "_ShardedGradScaler"),
)


def step_pre_hooks(optimizer: Any) -> Any:
    """Return the optimizer's table of step pre-hooks, or None if it has skipped `Optimizer.__init__`."""
    return getattr(optimizer, "__dict__", {}).get("_optimizer_step_pre_hooks")


pre_hooks_of = attrgetter("_optimizer_step_pre_hooks")  # for an optimizer that is known to have the table


def scale_tensor(scaler: Any) -> Any:
    """Return a `GradScaler`'s loss scale as a tensor, or None before the first loss is scaled.

    Unlike `get_scale`, this does not wait for the device.
    """
    return vars(scaler).get("_scale")


def state_scales(optimizer: Any) -> Any:
    """Return the scales of a TransformerEngine optimizer's state, by parameter and key, or None."""
    return getattr(optimizer, "__dict__", {}).get("_scales")


# Collectives. For each `c10d` operator: its kind, and the positions of the arguments that it sends and that it fills.
COLLECTIVES: dict[str, tuple[str, int | None, int | None]] = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], ("all_reduce", 0, 0)),
    **dict.fromkeys(
        ["allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"],
        ("all_gather", 1, 0),
    ),
    **dict.fromkeys(
        ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], ("reduce_scatter", 1, 0)
    ),
    **dict.fromkeys(["alltoall_", "alltoall_base_"], ("all_to_all", 1, 0)),
    **dict.fromkeys(["recv_", "recv_any_source_"], ("recv", None, 0)),
    **dict.fromkeys(["barrier", "monitored_barrier_"], ("barrier", None, None)),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "send": ("send", 0, None),
}
# Every operator call has this dispatch key, in any thread and mode, and no backend uses it for collectives.
DISPATCH_KEY = find("torch:_C.DispatchKey.BackendSelect")
_keys_after = find("torch:_C._dispatch_keyset_full_after")
LATER_KEYS = Missing("torch._C.DispatchKey") if lacking(DISPATCH_KEY, _keys_after) else _keys_after(DISPATCH_KEY)
_REDISPATCH_INTERNALS = find("torch._ops:OpOverload.redispatch"), find("torch.library:Library._destroy")
BESIDE_COLLECTIVES = "wait_tensor", "_wrap_tensor_autograd"  # these operators involve no other rank
FUNCTIONAL_COLLECTIVES = "_c10d_functional"
destroy_library = methodcaller("_destroy")


def collectives_on_record() -> list[dict[str, Any]]:
    """Return the entries of PyTorch's own flight recorder, which has NCCL's and, in later versions, Gloo's."""
    dumps = (
        getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json")
    )
    return [entry for dump in filter(None, dumps) for entry in json.loads(dump(True, True)).get("entries", ())]


def store_under(prefix: str) -> Any:
    """Return the default process group's key-value store, with `prefix` added to every key."""
    return torch._C._distributed_c10d.PrefixStore(prefix, torch.distributed.distributed_c10d._get_default_store())


def gloo_group(store: Any, rank: int, size: int, connecting: timedelta, timeout: timedelta) -> Any:
    """Create a Gloo process group, with the timeout `connecting` for setup and `timeout` for collectives.

    It is not registered, so the program's own groups keep their names and order.
    """
    group_class: Any = torch._C._distributed_c10d.ProcessGroupGloo
    if not hasattr(group_class, "_set_default_timeout"):  # before 2.2
        return group_class(store, rank, size, timeout)
    (group := group_class(store, rank, size, connecting))._set_default_timeout(timeout)
    return group


def group_timeout(group: Any) -> timedelta:
    """Return the shortest timeout of a process group's backends, or NCCL's default if none shows one."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return min(
        filter(None, (getattr(backend_options, "_timeout", None) for backend_options in options)),
        default=timedelta(minutes=10),
    )


# DDP, DTensor, pipelines and FSDP
reduced_parameters = attrgetter("_module_parameters")  # of DDP
allows_uneven_inputs = attrgetter("_join_config.enable")
SHARDING_MODULES = "torch.distributed.fsdp", "torch.distributed._composable"
FLAT_PARAMETER = "_flat_param"


def global_offset(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's part of a DTensor starts in the whole tensor, along each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def wrapped_values(tensor: Any) -> Any:
    """Return the plain tensor that holds a wrapper subclass's values, or else `tensor` itself.

    This covers a jagged tensor without holes, and a weight that torchao casts only as it is used.
    """
    module, attributes = type(tensor).__module__, getattr(tensor, "__dict__", {})
    if module.startswith("torch.nested.") and attributes.get("_lengths", ()) is None:
        return attributes["_values"]
    inner: Any = attributes.get("_tensor", attributes.get("_data")) if module.startswith("torchao.") else None
    is_whole = type(inner) in (torch.Tensor, torch.nn.Parameter) and inner.itemsize > 1
    return inner if is_whole and (inner.dtype, inner.shape) == (tensor.dtype, tensor.shape) else tensor


def shape_inference_methods() -> list[tuple[type, str]]:
    """Return the (class, name) of each `PipelineStage` method that runs the model only to infer shapes."""
    stage: Any = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "PipelineStage", None)
    names = "_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference"
    return [(stage, name) for name in names if hasattr(stage, name)]


def pipeline_stage_class() -> type | None:
    """Return the base class of pipeline stages, or None if pipelining has not been imported."""
    return getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)


def is_fsdp2(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp2_unsharded(module: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each FSDP2 sharded parameter with the unsharded one that passes use, which the first pass creates."""
    state = vars(module._get_fsdp_state()) if is_fsdp2(module) else {}
    for group in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
        yield from ((p.sharded_param, p._unsharded_param) for p in group.fsdp_params if hasattr(p, "_unsharded_param"))


def fsdp2_recover(module: Any) -> None:
    """Reset FSDP2's state after a pass that raised, if the module is its root."""
    if is_fsdp2(module) and module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()


def is_fsdp1(parameter: Any) -> bool:
    """Return whether FSDP1 manages the parameter, as a flat parameter or as a part of one."""
    return hasattr(parameter, "_fsdp_flattened") or is_flat_shard(parameter)


def is_flat_shard(parameter: Any) -> bool:
    """Return whether the parameter is an FSDP1 flat parameter that has been sharded."""
    return hasattr(parameter, "_shard_param_infos")


fsdp1_strategy = attrgetter("_sharding_strategy.name")  # of a handle
fsdp1_layout = attrgetter("_fqns", "_shapes", "_shard_param_infos")  # of a flat parameter, as are the next two
fsdp1_tied = attrgetter("_shared_param_infos")
fsdp1_originals = attrgetter("_params")

# DeepSpeed and Megatron-core
zero_mapping = attrgetter("_hp_mapping")


def deepspeed_grad_norm(optimizer: Any) -> Any:
    """Return the global gradient norm that a DeepSpeed optimizer last computed, or None."""
    return getattr(optimizer, "_global_grad_norm", None)


def zero3_process_group(optimizer: Any, sub_group: int) -> Any:
    """Return the process group across which ZeRO-3 partitions a sub-group of parameters."""
    get_process_group = getattr(optimizer, "_get_sub_group_process_group", None)  # new in 0.19.3
    return optimizer.dp_process_group if get_process_group is None else get_process_group(sub_group)


def megatron_range(optimizer: Any, parameter: Any) -> Any:
    """Return the range of a parameter's elements that this rank's Megatron distributed optimizer owns."""
    return optimizer._get_model_param_range_map(parameter)["param"]


# Lightning and torchmetrics
lightning_results = attrgetter("_results")
# To read `trainer.callback_metrics` would compute and cache metrics that the module has yet to update.
lightning_metrics = attrgetter("_logger_connector._callback_metrics")


def last_batch_value(logged: Any) -> Any:
    """Return a torchmetrics object's value for the last batch, or None if it was only updated.

    Any other logged value is returned unchanged.
    """
    return getattr(logged, "_forward_cache", logged)


# Each of these returns why a feature cannot work with this version of PyTorch, or None if it can.
def no_module_calls() -> str | None:
    """Return why this PyTorch version does not let module calls be intercepted, or None."""
    return lacking(*_MODULE_CALL_INTERNALS)


def no_loaders() -> str | None:
    """Return why this PyTorch version does not let DataLoader iterators be intercepted, or None."""
    return lacking(*_LOADER_INTERNALS)


def no_passes() -> str | None:
    """Return why this PyTorch version does not let forward and backward passes be followed, or None."""
    return no_module_calls() or lacking(next_sequence_number, running_node, after_backward)


def no_function_modes() -> str | None:
    """Return why this PyTorch version does not let the function mode stack be changed, or None."""
    return lacking(push_function_mode, pop_function_mode, _function_mode_count, _function_mode_at)


def no_operations() -> str | None:
    """Return why this PyTorch version does not let single operations be intercepted, or None."""
    return lacking(TorchDispatchMode, next_sequence_number, running_node)


def no_mode_stack() -> str | None:
    """Return why this PyTorch version does not let the dispatch mode stack be reordered, or None."""
    return lacking(_push_dispatch_mode, _pop_dispatch_mode, _dispatch_modes)


def no_collectives() -> str | None:
    """Return why this PyTorch version does not let collectives be intercepted, or None."""
    return lacking(LATER_KEYS, after_backward, *_REDISPATCH_INTERNALS)
