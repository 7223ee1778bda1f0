"""Dynamic int8 quantisation of a convolution's operands, and their dot product.

Each row of activations has its own scale, which is computed from that row alone. So a model needs
no calibration, and an outlier affects no other voxel's precision. Each column of each offset's
weight matrix also has its own scale. Activations follow a ReLU and range from 0 to 127, so the
16-bit pair sums of AVX2 cannot saturate, and every instruction set gives the same integers.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from models.runtime.cpu_features import HAS_AVX512, HAS_VNNI
from models.runtime.jit import compile_kernel
from models.runtime.simd import (
    FLOAT32_VECTOR,
    INT32_VECTOR,
    LANES,
    call_intrinsic,
    emit_broadcast,
    emit_element_pointer,
    load_vector,
    make_zero_vector,
    mask_nonpositive,
    prefetch_row,
    vector_type,
)

_MAX_LEVEL = 127
_MIN_RANGE = 1e-30  # A range of zero is raised to this, so that its reciprocal is finite.
_CHUNK_ROWS = 64


def quantise_weight(weight: Tensor) -> Tensor:
    """Convert (offsets, in, out) to the GEMM operand (offsets, in / 4 + 1, out)."""
    scale = weight.abs().amax(dim=1, keepdim=True).clamp_(min=_MIN_RANGE) / _MAX_LEVEL
    levels = (weight / scale).round_().to(torch.int8)
    words = levels.unflatten(1, (-1, 4)).transpose(2, 3).contiguous().view(torch.float32)
    return torch.cat([words[..., 0], scale], dim=1)


@compile_kernel(parallel=True, error_model="numpy")
def quantise_activations(
    x: NDArray[np.float32],
    more_x: NDArray[np.float32],
    affine: NDArray[np.float32],
    a: NDArray[np.float32],
) -> None:
    """Write ReLU([x, more_x] · affine[0] + affine[1]) to the GEMM operand `a`.

    `more_x` may have no columns. `a` is (rows, channels / 4 + 1).
    """
    width, total_width = x.shape[1], affine.shape[1]
    for chunk in prange((len(x) + _CHUNK_ROWS - 1) // _CHUNK_ROWS):
        start, end = chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, len(x))
        # The scales are a separate loop, so that the latency of one row's reduction is hidden.
        for row in range(start, end):
            maxima = make_zero_vector()
            for channel in range(0, total_width, LANES):
                if channel < width:
                    prefetch_row(x, row + _CHUNK_ROWS, channel)
                    value = load_vector(x, row, channel)
                else:
                    prefetch_row(more_x, row + _CHUNK_ROWS, channel - width)
                    value = load_vector(more_x, row, channel - width)
                value = value * load_vector(affine, 0, channel) + load_vector(affine, 1, channel)
                maxima = _take_maximum(maxima, mask_nonpositive(value, value))
            a[row, total_width // 4] = _compute_scale(maxima)
        for row in range(start, end):
            inverse_scale = np.float32(1) / a[row, total_width // 4]
            for channel in range(0, total_width, LANES):
                if channel < width:
                    value = load_vector(x, row, channel)
                else:
                    value = load_vector(more_x, row, channel - width)
                value = value * load_vector(affine, 0, channel) + load_vector(affine, 1, channel)
                _store_levels(a, row, channel // 4, mask_nonpositive(value, value), inverse_scale)


@intrinsic
def _take_maximum(typing_context: Any, first: Any, second: Any) -> Any:
    """Return the larger of two non-negative vectors. As unsigned integers, NaN is the largest."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = [builder.bitcast(argument, INT32_VECTOR) for argument in arguments]
        maxima = call_intrinsic(builder, "llvm.umax.v16i32", INT32_VECTOR, bits)
        return builder.bitcast(maxima, FLOAT32_VECTOR)

    return vector_type(first, second), emit_ir


@intrinsic
def _compute_scale(typing_context: Any, maxima: Any) -> Any:
    """Return the value of one quantisation step for the largest lane of `maxima`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32, float32 = ir.IntType(32), ir.FloatType()
        lanes = builder.bitcast(arguments[0], INT32_VECTOR)
        bits = call_intrinsic(builder, "llvm.vector.reduce.umax.v16i32", int32, [lanes])
        scale = builder.fmul(builder.bitcast(bits, float32), float32(1 / _MAX_LEVEL))
        return builder.fadd(scale, float32(_MIN_RANGE))

    return types.float32(maxima), emit_ir


@intrinsic
def _store_levels(
    typing_context: Any, array: Any, row: Any, column: Any, value: Any, inverse_scale: Any
) -> Any:
    """Round `value · inverse_scale`, and store it in the 16 bytes at array[row, column]."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # Adding 2²³ rounds to the nearest integer and leaves it in the low bits of the mantissa.
        terms = arguments[3], emit_broadcast(builder, arguments[4]), FLOAT32_VECTOR([2.0**23] * 16)
        shifted = call_intrinsic(builder, "llvm.fmuladd.v16f32", FLOAT32_VECTOR, terms)
        byte_vector = ir.VectorType(ir.IntType(8), LANES)
        levels = builder.trunc(builder.bitcast(shifted, INT32_VECTOR), byte_vector)
        pointer = emit_element_pointer(context, builder, signature, arguments, byte_vector)
        builder.store(levels, pointer, align=4)

    return types.void(array, row, column, value, types.float32), emit_ir


def emit_int8_dot_product(builder: Any, x: Any, weight: Any, total: Any) -> Any:
    """Emit `total` plus, in each lane, the dot product of four bytes of `x` and of `weight`."""
    if HAS_AVX512:
        return _emit_register_dot_product(builder, 512, x, weight, total)
    halves = []
    for first in (0, LANES // 2):
        lanes = ir.VectorType(ir.IntType(32), LANES // 2)(list(range(first, first + LANES // 2)))
        operands = [builder.shuffle_vector(value, value, lanes) for value in (x, weight, total)]
        halves.append(_emit_register_dot_product(builder, 256, *operands))
    return builder.shuffle_vector(*halves, INT32_VECTOR(list(range(LANES))))


def _emit_register_dot_product(builder: Any, bits: int, x: Any, weight: Any, total: Any) -> Any:
    """Emit the dot product for one register of `bits` bits."""
    int8s, int16s, int32s = (ir.VectorType(ir.IntType(size), bits // size) for size in (8, 16, 32))
    if HAS_VNNI:
        operands = [total, builder.bitcast(x, int32s), builder.bitcast(weight, int32s)]
        return call_intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", int32s, operands)
    byte_multiply, word_multiply = {
        256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    }[bits]
    operands = [builder.bitcast(x, int8s), builder.bitcast(weight, int8s)]
    pair_sums = call_intrinsic(builder, byte_multiply, int16s, operands)
    ones = int16s([1] * int16s.count)
    return builder.add(total, call_intrinsic(builder, word_multiply, int32s, [pair_sums, ones]))
