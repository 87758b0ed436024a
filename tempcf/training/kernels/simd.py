"""Fixed-width float32 vectors as numba values, so that kernels use ordinary operators and run in SIMD registers.

A vector of width 1 is a plain float32, which lets LLVM vectorize across rows instead. The intrinsics below can only be
called from compiled code, and their callers omit the first parameter, `typing_context`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

CACHE_LINE_BYTES = 64
FLOAT_BYTES = 4
FLOATS_PER_CACHE_LINE = CACHE_LINE_BYTES // FLOAT_BYTES
_FASTMATH_FLAGS = ("reassoc", "contract", "arcp", "nsz")  # without nnan and ninf, so that divergence is detected
JIT_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "fastmath": set(_FASTMATH_FLAGS), "error_model": "numpy"}
inline_jit = register_jitable(fastmath=JIT_OPTIONS["fastmath"], error_model="numpy", forceinline=True)


def allocate_aligned_zeros(size: int) -> np.ndarray:
    """Return `size` float32 zeros that start on a cache line, so that a row of 16 values occupies one line."""
    buffer = np.zeros(size + FLOATS_PER_CACHE_LINE, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // FLOAT_BYTES
    return buffer[start : start + size]


class Vector(types.Type):
    """The numba type of a SIMD vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, ir.VectorType(ir.FloatType(), vector_type.width))


def _get_row_type(width: int) -> Any:
    return Vector(width) if width > 1 else types.float32


def _emit_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any, row_type: Any) -> Any:
    """Emit the address of row `arguments[1]` of the C-contiguous float32 array `arguments[0]`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    width = row_type.width if isinstance(row_type, Vector) else 1
    start = builder.gep(data, [builder.mul(row, row.type(width))])
    return builder.bitcast(start, context.get_value_type(row_type).as_pointer())


def _emit_call(builder: Any, name: str, return_type: Any, arguments: list[Any], **options: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, **options)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Vector) -> Any:
    """Emit a vector with the scalar `value` in every element. A vector `value` is returned unchanged."""
    if isinstance(value_type, Vector):
        return value
    undefined = context.get_value_type(vector_type)(ir.Undefined)
    scalar = context.cast(builder, value, value_type, types.float32)
    with_first_element = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    zero_mask = ir.VectorType(ir.IntType(32), vector_type.width)(None)
    return builder.shuffle_vector(with_first_element, undefined, zero_mask)


@intrinsic(prefer_literal=True)
def load(typing_context: Any, table: Any, row: Any, width: Any) -> Any:
    """Return `row` of the C-contiguous float32 `table`, as a vector of the compile-time constant `width`."""
    row_type = _get_row_type(width.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, signature, arguments, row_type), align=FLOAT_BYTES)

    return row_type(table, row, width), generate_code


@intrinsic
def store(typing_context: Any, table: Any, row: Any, value: Any) -> Any:
    """Write the vector `value` to `row` of the C-contiguous float32 `table`."""
    if value != types.float32 and not isinstance(value, Vector):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_row_pointer(context, builder, signature, arguments, value), align=FLOAT_BYTES)

    return types.void(table, row, value), generate_code


@intrinsic(prefer_literal=True)
def prefetch(typing_context: Any, table: Any, row: Any, width: Any) -> Any:
    """Prefetch every cache line of `row` of `table`, which has the compile-time constant `width`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_pointer = _emit_row_pointer(context, builder, signature, arguments, _get_row_type(width.literal_value))
        byte_pointer = builder.bitcast(row_pointer, cgutils.voidptr_t)
        int32 = ir.IntType(32)
        options = [int32(0), int32(3), int32(1)]  # for a read, with maximum locality, into the data cache
        for offset in range(0, FLOAT_BYTES * width.literal_value, CACHE_LINE_BYTES):
            line_pointer = builder.gep(byte_pointer, [int32(offset)])
            _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [line_pointer, *options])

    return types.void(table, row, width), generate_code


@intrinsic
def reduce_sum(typing_context: Any, value: Any) -> Any:
    """Return the sum of the elements of the vector `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(value, Vector):
            return context.cast(builder, arguments[0], value, types.float32)
        name = f"llvm.vector.reduce.fadd.v{value.width}f32"
        return _emit_call(builder, name, ir.FloatType(), [ir.FloatType()(-0.0), arguments[0]], fastmath=_FASTMATH_FLAGS)

    return types.float32(value), generate_code


def sqrt(value: Any) -> Any:
    """Return the element-wise square root of `value`: a tensor in Python, or a vector in a kernel."""
    return value**0.5


@intrinsic
def _compute_sqrt(typing_context: Any, value: Any) -> Any:
    suffix = f"v{value.width}f32" if isinstance(value, Vector) else f"f{value.bitwidth}"

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_call(builder, f"llvm.sqrt.{suffix}", arguments[0].type, arguments)

    return value(value), generate_code


@overload(sqrt)
def _resolve_sqrt(value):  # type: ignore[no-untyped-def]  # numba compares this signature with the lambda's
    return lambda value: _compute_sqrt(value)


def _register_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Implement `operation` with the LLVM `instruction`, for two vectors or for a vector and a scalar."""

    @intrinsic
    def apply_operator(typing_context: Any, first: Any, second: Any) -> Any:
        vector_type = first if isinstance(first, Vector) else second

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [
                _emit_broadcast(context, builder, value, value_type, vector_type)
                for value, value_type in zip(arguments, signature.args, strict=True)
            ]
            return getattr(builder, instruction)(*operands, flags=_FASTMATH_FLAGS)

        return vector_type(first, second), generate_code

    @overload(operation)
    def resolve_operator(first, second):  # type: ignore[no-untyped-def]  # as in _resolve_sqrt
        if isinstance(first, Vector) or isinstance(second, Vector):
            return lambda first, second: apply_operator(first, second)
        return None


_INSTRUCTIONS = {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv, operator.itruediv),
}
for _instruction, _operations in _INSTRUCTIONS.items():
    for _operation in _operations:
        _register_operator(_operation, _instruction)
