"""Gives Numba code raw memory access and explicit SIMD vectors.

The auto-vectoriser picks one width for a whole loop, which wastes most lanes where 16-bit keys, 32-bit sums and 64-bit
products meet. These types let one loop use each at full width. LLVM splits a vector into whatever registers the
processor has.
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


def _cpu_features() -> str:
    """Return the LLVM feature string of the CPU that Numba compiles for, such as "+avx2,+f16c". It may be empty."""
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    return binding.get_host_cpu_features().flatten() if config.ENABLE_AVX and not _IS_ARM else ""


# With narrower registers, a loop's sums and extremes would not all stay in them.
BYTES = 64 if "+avx512bw" in _cpu_features() else 32
# Without the instruction, LLVM would call a runtime function that Numba does not link.
CONVERTS_HALVES = _IS_ARM or "+f16c" in _cpu_features()


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of a SIMD vector of `BYTES` bytes, whose lanes have the type `lane`."""

    def __init__(self, lane: Any) -> None:
        self.lane = lane
        self.lanes = BYTES * 8 // lane.bitwidth
        self.is_float = isinstance(lane, types.Float)
        self.suffix = f"v{self.lanes}{'f' if self.is_float else 'i'}{lane.bitwidth}"
        super().__init__(f"Vector({lane})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells Numba to represent a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


register_model(Vector)(_VectorModel)


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a Numba intrinsic: `function` takes argument types, and returns a signature and a code generator."""
    return cast(Callable[..., Any], intrinsic(function))


def _call_llvm(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Emit a call to the LLVM function `name`, whose return type is `result`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Emit code that repeats a scalar in every lane of a vector. Return `value` unchanged if it is a vector already."""
    if isinstance(value_type, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector.lane), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector.lanes), None))


@_intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return a pointer to the memory at `address`, which is indexed as `dtype`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit the LLVM cast from the integer address to a pointer."""
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(types.int64, dtype), emit


@_intrinsic
def scratch(_: Any, size: Any) -> Any:
    """Reserve `size` bytes on the calling function's stack, and return their address. `size` must be a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit an aligned stack allocation, and return its address as an integer."""
        memory = cgutils.alloca_once(builder, ir.IntType(8), size=size.literal_value)
        memory.align = BYTES
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(size), emit


@_intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes from the address `source` to the address `target`, as memcpy does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        """Emit the memcpy between the two addresses."""
        target_pointer, source_pointer = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to fetch a cache line. Any address will do: a prefetch cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        """Emit the LLVM prefetch of the address, for reading."""
        line = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), emit


@_intrinsic
def load(_: Any, address: Any, dtype: Any) -> Any:
    """Load one vector of `dtype` lanes from `address`, which need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit an unaligned vector load from the address."""
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=1)

    return Vector(dtype.instance_type)(types.int64, dtype), emit


@_intrinsic
def load_halves(_: Any, address: Any) -> Any:
    """Load half a vector's bytes of float16, and widen them to a float32 vector. Use it only if `CONVERTS_HALVES`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit a load of float16 lanes widened to float32, or zeros if the CPU has no such instruction."""
        floats = context.get_value_type(signature.return_type)
        if not CONVERTS_HALVES:
            return ir.Constant(floats, None)
        halves = ir.VectorType(ir.HalfType(), floats.count)
        return builder.fpext(builder.load(builder.inttoptr(args[0], halves.as_pointer()), align=1), floats)

    return Vector(types.float32)(types.int64), emit


@_intrinsic
def full(_: Any, value: Any, dtype: Any) -> Any:
    """Return a vector of `dtype` lanes that all hold `value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit the broadcast of the value to every lane."""
        return _broadcast(context, builder, args[0], value, signature.return_type)

    return Vector(dtype.instance_type)(value, dtype), emit


@_intrinsic
def bitcast(_: Any, value: Any, dtype: Any) -> Any:
    """Reinterpret the bits of a vector or a scalar as `dtype`."""
    result = Vector(dtype.instance_type) if isinstance(value, Vector) else dtype.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit the LLVM bitcast to the result type."""
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(value, dtype), emit


def _lanewise(operation: Callable[[Any, Vector, Any, Any], Any]) -> Callable[..., Any]:
    """Build an intrinsic that applies `operation`, lane by lane, to a vector and another vector or a scalar."""

    def typed(_: Any, left: Any, right: Any) -> Any:
        """Return the signature and the code generator of the lane-by-lane operation, for these operand types."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            """Emit the operation on both operands, broadcasting the right one if it is a scalar."""
            return operation(builder, left, args[0], _broadcast(context, builder, args[1], right, left))

        return left(left, right), emit

    return _intrinsic(typed)


def _overload_operator(python_operator: Any, for_integers: str, for_floats: str = "") -> None:
    """Define a Python operator for vectors, given the names of its LLVM instructions for integers and for floats."""

    def operation(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        """Emit the operator's float or integer instruction, according to the vector's lane type."""
        if vector.is_float:
            return getattr(builder, for_floats)(left, right, flags=("contract",))
        return getattr(builder, for_integers)(left, right)

    lanewise = _lanewise(operation)
    overload(python_operator)(lambda a, b: (lambda a, b: lanewise(a, b)) if isinstance(a, Vector) else None)


_overload_operator(operator.add, "add", "fadd")
_overload_operator(operator.mul, "mul", "fmul")
_overload_operator(operator.and_, "and_")
_overload_operator(operator.lshift, "shl")
_overload_operator(operator.rshift, "lshr")


def _lanewise_extreme(name: str) -> Callable[..., Any]:
    """Build an intrinsic for the lane-by-lane minimum or maximum that LLVM calls `name`, such as "smax"."""
    return _lanewise(lambda builder, vector, a, b: _call_llvm(builder, f"llvm.{name}.{vector.suffix}", a.type, a, b))


signed_max, unsigned_max, unsigned_min = _lanewise_extreme("smax"), _lanewise_extreme("umax"), _lanewise_extreme("umin")


def _across_lanes(name: str) -> Callable[..., Any]:
    """Build an intrinsic that reduces a vector's lanes to one scalar with the LLVM reduction `name`, such as "add"."""

    def typed(_: Any, vector: Any) -> Any:
        """Return the signature and the code generator of the reduction, for this vector type."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            """Emit the call to LLVM's reduction over the vector's lanes."""
            lane = args[0].type.element
            if vector.is_float:
                function = f"llvm.vector.reduce.f{name}.{vector.suffix}"
                return _call_llvm(builder, function, lane, lane(-0.0), args[0], fastmath=("reassoc",))
            return _call_llvm(builder, f"llvm.vector.reduce.{name}.{vector.suffix}", lane, args[0])

        return vector.lane(vector), emit

    return _intrinsic(typed)


total = _across_lanes("add")
signed_top, unsigned_top, unsigned_bottom = _across_lanes("smax"), _across_lanes("umax"), _across_lanes("umin")
