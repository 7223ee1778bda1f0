"""A SIMD vector of 16 floats for Numba kernels. LLVM lowers it to AVX-512, AVX2 or NEON.

The loads and stores do not check bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from models.runtime.cpu_features import HAS_BF16

LANES = 16
FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
INT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)


class BFloatType(ir.Type):
    """LLVM's `bfloat` type, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


class _VectorType(types.Type):
    """The Numba type of a vector of 16 floats."""


vector_type = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT32_VECTOR)


def _overload_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Implement the binary `operation` on two vectors with the LLVM `instruction`."""
    type_callable(operation)(lambda _: lambda a, b: vector_type if a == b == vector_type else None)
    lower_builtin(operation, _VectorType, _VectorType)(
        lambda context, builder, signature, arguments: getattr(builder, instruction)(*arguments)
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


def call_intrinsic(builder: Any, name: str, return_type: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def emit_element_pointer(
    context: Any, builder: Any, signature: Any, arguments: Sequence[Any], pointee_type: Any
) -> Any:
    """Emit a pointer to array[row, column], which are the first three `arguments`."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, pointee_type.as_pointer())


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector with the float32 `value` in every lane."""
    first_lane = builder.insert_element(FLOAT32_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, INT32_VECTOR(None))


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of one cache line into the L2 cache. An invalid `pointer` is ignored."""
    is_write, locality, is_data = map(ir.IntType(32), (0, 2, 1))
    arguments = [pointer, is_write, locality, is_data]
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


@intrinsic
def prefetch_row(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Prefetch the cache line of array[row, column], which may be out of bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_element_pointer(context, builder, signature, arguments, ir.IntType(8))
        emit_prefetch(builder, pointer)

    return types.void(array, row, column), emit_ir


@intrinsic
def make_zero_vector(typing_context: Any) -> Any:
    """Return a vector with zero in every lane."""
    return vector_type(), lambda *_: FLOAT32_VECTOR(None)


@intrinsic
def load_vector(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Load the 64 bytes that start at array[row, column]."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_element_pointer(context, builder, signature, arguments, FLOAT32_VECTOR)
        return builder.load(pointer, align=2)

    return vector_type(array, row, column), emit_ir


@intrinsic
def store_vector(typing_context: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Store `value` in the 64 bytes that start at array[row, column]."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_element_pointer(context, builder, signature, arguments, FLOAT32_VECTOR)
        builder.store(arguments[3], pointer, align=2)

    return types.void(array, row, column, value), emit_ir


@intrinsic
def store_bf16(typing_context: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Round `value` to bf16 and store it in the 32 bytes that start at array[row, column]."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if HAS_BF16:
            name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
            bf16_vector = ir.VectorType(BFloatType(), LANES)
            rounded = call_intrinsic(builder, name, bf16_vector, arguments[3:])
            pointer = emit_element_pointer(context, builder, signature, arguments, INT16_VECTOR)
            builder.store(builder.bitcast(rounded, INT16_VECTOR), pointer, align=2)

    return types.void(array, row, column, value), emit_ir


@intrinsic
def load_bf16(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Load the 16 bf16 values that start at array[row, column], and widen them to float32."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_element_pointer(context, builder, signature, arguments, INT16_VECTOR)
        bits = builder.zext(builder.load(pointer, align=2), INT32_VECTOR)
        return builder.bitcast(builder.shl(bits, INT32_VECTOR([16] * LANES)), FLOAT32_VECTOR)

    return vector_type(array, row, column), emit_ir


@intrinsic
def interleave_bf16(typing_context: Any, first: Any, second: Any) -> Any:
    """Combine two vectors of widened bf16 values into one vector of bf16 pairs."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, high = (builder.bitcast(argument, INT32_VECTOR) for argument in arguments)
        pairs = builder.or_(builder.lshr(low, INT32_VECTOR([16] * LANES)), high)
        return builder.bitcast(pairs, FLOAT32_VECTOR)

    return vector_type(first, second), emit_ir


@intrinsic
def mask_nonpositive(typing_context: Any, condition: Any, value: Any) -> Any:
    """Return zero where `condition` ≤ 0 and `value` elsewhere. NaN propagates, as in ReLU."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_nonpositive = builder.fcmp_ordered("<=", arguments[0], FLOAT32_VECTOR(None))
        return builder.select(is_nonpositive, FLOAT32_VECTOR(None), arguments[1])

    return vector_type(condition, value), emit_ir
