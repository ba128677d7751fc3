"""Every private MindSpore name that trainprobe uses, from 2.6 to 2.10. Check a new release against this file."""

import contextlib
import inspect
import sys
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import mindspore

from trainprobe.adapters.common.versions import Missing, find, lacking

VERSION = tuple(int(part) for part in mindspore.__version__.split(".")[:2])


def _find_in_api(name: str, **fallback: Any) -> Any:
    """Look up `name` in MindSpore's `api` module, whose package depends on the version."""
    return find(f"mindspore.graph.api:{name}", f"mindspore.common.api:{name}", **fallback)


def _find_tensor_attribute(name: str, **fallback: Any) -> Any:
    """Look up an attribute of MindSpore's C++ tensor class."""
    return find(f"mindspore._c_expression:TensorPy.{name}", **fallback)


# Execution
executor = _find_in_api("_pynative_executor")
no_grad = _find_in_api("_no_grad", otherwise=contextlib.nullcontext)
DispatchMode = find("mindspore:MsDispatchMode")
without_dispatch_modes = find("mindspore._c_expression:_DisableMsDispatchMode", otherwise=contextlib.nullcontext)
engine_id = _find_in_api("_pynative_executor.get_current_autodiff_engine_id")
backward_depth = [0]  # in versions without `engine_id`, a patch counts the running backward passes here
_TAKES_AUX = "has_aux" in inspect.signature(executor.grad).parameters


def in_backward() -> bool:
    """Return whether a PyNative backward pass is running."""
    return bool(engine_id() != -1 if engine_id else backward_depth[0])


class BackwardCall(NamedTuple):
    """The arguments of one call of the PyNative executor's `grad`."""

    function: Any
    operation: Any
    weights: Any
    has_aux: bool
    given: tuple[Any, ...]  # the function's arguments, followed by the gradient of its result, if one is given


def backward_call(args: tuple[Any, ...]) -> BackwardCall:
    """Unpack the positional arguments of the executor's `grad`, which differ between MindSpore versions."""
    _, function, operation, weights, _, *rest = args
    has_aux = rest.pop(0) if _TAKES_AUX else getattr(operation, "has_aux", False)
    return BackwardCall(function, operation, weights, bool(has_aux), tuple(rest))


def operator_seeds() -> dict[Any, int]:
    """Return the live dict of counters from which MindSpore's older random operators get their seeds."""
    seeds: dict[Any, int] = sys.modules["mindspore.common.seed"]._KERNEL_SEED
    return seeds


# Graphs
JIT_MARK = "__wrapped_by_jit__"
JitExecutor = _find_in_api("_JitExecutor") or _find_in_api("_MindsporeFunctionExecutor")
CellGraphExecutor = _find_in_api("_CellGraphExecutor")
BytecodeCapture = find(
    "mindspore.graph._utils.pijit_context:PIJitCaptureContext", "mindspore.common._pijit_context:PIJitCaptureContext"
)
_jit_context = find(
    "mindspore.graph.jit_context:jit_context", "mindspore.common.jit_context:jit_context", otherwise=bool
)
_compile_cache = _find_in_api("ms_compile_cache", otherwise=())


def is_tracing() -> bool:
    """Return whether `jit(capture_mode="trace")` is tracing the running code."""
    return bool(_jit_context())


def compiled_graphs() -> int:
    """Return the number of graphs in MindSpore's compile cache."""
    return len(_compile_cache)


# Tensors. These accessors take a fraction of the time of the public properties.
dtype_of = attrgetter("_dtype" if _find_tensor_attribute("_dtype") else "dtype")
size_of = attrgetter("_size" if _find_tensor_attribute("_size") else "size")
data_ptr = _find_tensor_attribute("_data_ptr")
is_contiguous = _find_tensor_attribute("is_contiguous", otherwise=methodcaller("is_contiguous"))
# Before 2.8, `untyped_storage` raises for tensors on the CPU.
untyped_storage = _find_tensor_attribute("untyped_storage") if VERSION >= (2, 8) else Missing("Tensor.untyped_storage")
storage_offset = _find_tensor_attribute("storage_offset")
version = attrgetter("_version") if _find_tensor_attribute("_version") else lambda tensor: 0  # counts in-place changes

# Autograd
_GRAD_NODE_SUPPORT = _find_tensor_attribute("_grad_node") if VERSION >= (2, 9) else Missing("ids of autograd nodes")
grad_node = attrgetter("_grad_node") if _GRAD_NODE_SUPPORT else lambda tensor: None
requires_grad, output_index = attrgetter("_requires_grad"), attrgetter("_output_index")
sequence_number, node_id = methodcaller("_sequence_nr"), methodcaller("_unique_id")

# Data sets
DatasetIterator = find("mindspore.dataset.engine.iterators:Iterator")
original_dataset = attrgetter("_Iterator__ori_dataset")

# Cells and optimizers
parameters_of, children_of = attrgetter("_params"), attrgetter("_cells")
parameter_tuples = attrgetter("_params_list")
forward_hooks = attrgetter("_forward_hook")
NETWORK_CHILDREN = ("network", "_backbone", "_network", "net")  # where a training cell holds the model
RECOMPUTE_CHILD = "_recompute_cell"
OWN_PARAMETERS = "_parameters"  # an optimizer's second attribute for the parameters that it updates


def buffers_of(cell: Any) -> dict[str, Any]:
    """Return a copy of the cell's own dict of buffers."""
    return dict(vars(cell).get("_buffers", {}))


# Loss scalers and clipping
SCALE, UNSCALE, ALL_FINITE = "_grad_scale_map", "_grad_unscale_map", "_all_finite"  # compiled helpers in mindspore.amp
ClipByGlobalNorm = find("mindspore.ops.function.clip_func:_ClipByGlobalNorm")


# Features that some versions lack
def no_nodes() -> str | None:
    """Return why this MindSpore version cannot show autograd nodes, or None if it can."""
    return lacking(_GRAD_NODE_SUPPORT)


def no_operations() -> str | None:
    """Return why this MindSpore version cannot show single operations, or None if it can."""
    return lacking(DispatchMode, _GRAD_NODE_SUPPORT)
