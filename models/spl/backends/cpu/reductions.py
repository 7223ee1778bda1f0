"""Compilation options and SIMD intrinsics that the Numba kernels share."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from models.runtime.simd import FLOAT32_VECTOR, INT32_VECTOR, LANES, vector_type

# For functions that allocate nothing. Without the Numba runtime, array views need no atomic
# reference counting. Reassociation lets LLVM vectorise sums; NaN and infinity are preserved.
compile_nonallocating = njit(
    _nrt=False,
    error_model="numpy",
    fastmath={"reassoc", "contract", "arcp", "nsz"},
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)
compile_allocating = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.insert_element(FLOAT32_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(vector, vector, INT32_VECTOR(None))

    return vector_type(types.float32), generate_code


@intrinsic
def sum_lanes(typing_context: Any, value: Any) -> Any:
    """Return the sum of the lanes of `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        partial_sums = arguments[0]
        for stride in (8, 4, 2, 1):
            permutation = INT32_VECTOR([(lane + stride) % LANES for lane in range(LANES)])
            partial_sums = builder.fadd(
                partial_sums, builder.shuffle_vector(partial_sums, partial_sums, permutation)
            )
        return builder.extract_element(partial_sums, ir.IntType(32)(0))

    return types.float32(vector_type), generate_code
