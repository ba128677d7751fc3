"""Raw memory and vectors for Numba code.

The auto-vectoriser picks one width for a whole loop, which wastes most lanes where 16-bit keys, 32-bit
sums and 64-bit products meet. These types let one loop use each at full width. LLVM splits a vector into
whatever registers the processor has.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any, cast

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_I32 = ir.IntType(32)
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def _features() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    return binding.get_host_cpu_features().flatten() if config.ENABLE_AVX and not _IS_ARM else ""


# With narrower registers, a loop's sums and extremes would not all stay in them.
BYTES = 64 if "+avx512bw" in _features() else 32
# Without the instruction, LLVM would call a runtime function that Numba does not link.
CONVERTS_HALVES = _IS_ARM or "+f16c" in _features()


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        self.lanes = BYTES * 8 // lane.bitwidth
        self.is_float = isinstance(lane, types.Float)
        self.suffix = f"v{self.lanes}{'f' if self.is_float else 'i'}{lane.bitwidth}"
        super().__init__(f"Vector({lane})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


register_model(Vector)(_VectorModel)


def _primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(function))


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def _broadcast(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """`value` itself if it is a vector, else that number in every lane."""
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, vector.lane), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector.lanes), None))


@_primitive
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The memory at `address`, to be indexed as `dtype`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(types.int64, dtype), emit


@_primitive
def scratch(_: Any, size: Any) -> Any:
    """The address of `size` bytes on the calling function's stack."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.IntType(8), size=size.literal_value)
        memory.align = BYTES
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(size), emit


@_primitive
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, of = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, of, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_primitive
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address will do: a prefetch cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), emit


@_primitive
def load(_: Any, address: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=1)

    return Vector(dtype.instance_type)(types.int64, dtype), emit


@_primitive
def load_halves(_: Any, address: Any) -> Any:
    """Half a vector's bytes of float16, as float32. Only for use where CONVERTS_HALVES."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = context.get_value_type(signature.return_type)
        if not CONVERTS_HALVES:
            return ir.Constant(floats, None)
        halves = ir.VectorType(ir.HalfType(), floats.count)
        return builder.fpext(builder.load(builder.inttoptr(args[0], halves.as_pointer()), align=1), floats)

    return Vector(types.float32)(types.int64), emit


@_primitive
def full(_: Any, value: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[0], value, signature.return_type)

    return Vector(dtype.instance_type)(value, dtype), emit


@_primitive
def bitcast(_: Any, value: Any, dtype: Any) -> Any:
    """The same bits as another type, for a vector or a single number."""
    result = Vector(dtype.instance_type) if isinstance(value, Vector) else dtype.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(value, dtype), emit


def _lanewise(operation: Callable[[Any, Vector, Any, Any], Any]) -> Callable[..., Any]:
    def typed(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return operation(builder, left, args[0], _broadcast(context, builder, args[1], right, left))

        return left(left, right), emit

    return _primitive(typed)


def _overload(python: Any, for_integers: str, for_floats: str = "") -> None:
    def operation(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        if vector.is_float:
            return getattr(builder, for_floats)(left, right, flags=("contract",))
        return getattr(builder, for_integers)(left, right)

    lanewise = _lanewise(operation)
    overload(python)(lambda a, b: (lambda a, b: lanewise(a, b)) if isinstance(a, Vector) else None)


_overload(operator.add, "add", "fadd")
_overload(operator.mul, "mul", "fmul")
_overload(operator.and_, "and_")
_overload(operator.lshift, "shl")
_overload(operator.rshift, "lshr")


def _extreme(name: str) -> Callable[..., Any]:
    return _lanewise(lambda builder, vector, a, b: _call(builder, f"llvm.{name}.{vector.suffix}", a.type, a, b))


signed_max, unsigned_max, unsigned_min = _extreme("smax"), _extreme("umax"), _extreme("umin")


def _across(name: str) -> Callable[..., Any]:
    def typed(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            lane = args[0].type.element
            if vector.is_float:
                function = f"llvm.vector.reduce.f{name}.{vector.suffix}"
                return _call(builder, function, lane, lane(-0.0), args[0], fastmath=("reassoc",))
            return _call(builder, f"llvm.vector.reduce.{name}.{vector.suffix}", lane, args[0])

        return vector.lane(vector), emit

    return _primitive(typed)


total = _across("add")
signed_top, unsigned_top, unsigned_bottom = _across("smax"), _across("umax"), _across("umin")
