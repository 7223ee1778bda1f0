"""The kernels that only training uses.

Reductions write partial sums over fixed chunks of rows, so results do not depend on scheduling.
"""

import numpy as np
from numba import prange

from models.runtime.cpu_features import FP32
from models.runtime.jit import compile_kernel, compile_subroutine
from models.runtime.simd import (
    LANES,
    interleave_bf16,
    load_bf16,
    load_vector,
    make_zero_vector,
    mask_nonpositive,
    prefetch_row,
    store_vector,
)
from models.sparse.backends.cpu.forward import Float32Array
from models.sparse.backends.cpu.gemm import accumulate_product
from models.sparse.backends.cpu.kernel_map import Int32Array, Int64Array
from models.sparse.backends.cpu.work_stealing import claim_task, partition_tasks

CHUNK_ROWS = 128  # the number of rows in one partial sum
_PACKED_DEPTH = 128  # the length in words of the reduction axis of a packed operand
_PREFETCH_ROWS = 256


@compile_kernel(parallel=True)
def sum_moments(x: Float32Array, partial_sums: Float32Array) -> None:
    """Write Σ d and then Σ d² over chunk c to partial_sums[c], where d = x - x[0]."""
    width = x.shape[1]
    for chunk in prange(len(partial_sums)):
        for channel in range(0, width, LANES):
            origin = load_vector(x, 0, channel)
            total, total_of_squares = make_zero_vector(), make_zero_vector()
            for row in range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, len(x))):
                prefetch_row(x, row + CHUNK_ROWS, channel)
                value = load_vector(x, row, channel) - origin
                total, total_of_squares = total + value, total_of_squares + value * value
            store_vector(partial_sums, chunk, channel, total)
            store_vector(partial_sums, chunk, width + channel, total_of_squares)


@compile_kernel(parallel=True)
def backpropagate_activation(
    x: Float32Array,
    affine: Float32Array,
    first_channel: int,
    grad_a: Float32Array,
    grad_x: Float32Array,
    partial_sums: Float32Array,
) -> None:
    """Differentiate a = ReLU(x · scale + shift), where `x` starts at `first_channel` of `a`.

    partial_sums[c] receives chunk c's part of the gradients of the scales and then of the shifts.
    """
    for chunk in prange(len(partial_sums)):
        for column in range(0, x.shape[1], LANES):
            channel = first_channel + column
            scale, shift = load_vector(affine, 0, channel), load_vector(affine, 1, channel)
            grad_scale, grad_shift = make_zero_vector(), make_zero_vector()
            for row in range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, len(x))):
                prefetch_row(x, row + CHUNK_ROWS, column)
                prefetch_row(grad_a, row + CHUNK_ROWS, channel)
                prefetch_row(grad_x, row + CHUNK_ROWS, column)
                value = load_vector(x, row, column)
                grad = mask_nonpositive(value * scale + shift, load_vector(grad_a, row, channel))
                store_vector(grad_x, row, column, grad * scale)
                grad_scale, grad_shift = grad_scale + grad * value, grad_shift + grad
            store_vector(partial_sums, chunk, channel, grad_scale)
            store_vector(partial_sums, chunk, affine.shape[1] + channel, grad_shift)


@compile_kernel(parallel=True)
def accumulate_weight_gradient(
    mode: int,
    a: Float32Array,
    grad_y: Float32Array,
    rows: Int32Array,
    input_starts: Int64Array,
    output_starts: Int64Array,
    pair_starts: Int64Array,
    partial_sums: Float32Array,
    thread_count: int,
) -> None:
    """Compute partial_sums[c, k] += a[input rows]ᵀ · grad_y[output rows].

    The rows are those of offset k's pairs from pair_starts[c, k] up to pair_starts[c + 1, k].
    """
    task_ranges = partition_tasks(partial_sums.shape[0] * partial_sums.shape[1], thread_count)
    for thread in prange(thread_count):
        _accumulate_outer_products(
            mode,
            a,
            grad_y,
            rows,
            input_starts,
            output_starts,
            pair_starts,
            partial_sums,
            task_ranges,
            np.int64(thread),
        )


@compile_subroutine
def _accumulate_outer_products(
    mode: int,
    a: Float32Array,
    grad_y: Float32Array,
    rows: Int32Array,
    input_starts: Int64Array,
    output_starts: Int64Array,
    pair_starts: Int64Array,
    partial_sums: Float32Array,
    task_ranges: Int64Array,
    thread: int,
) -> None:
    """Run one thread of `accumulate_weight_gradient`, until no task is unclaimed."""
    _, offset_count, in_channels, out_channels = partial_sums.shape
    packed_a = _allocate_vectors(_PACKED_DEPTH * in_channels // LANES)
    packed_grad = _allocate_vectors(_PACKED_DEPTH * out_channels // LANES)
    batch_pairs = _PACKED_DEPTH if mode == FP32 else 2 * _PACKED_DEPTH
    while True:
        task = claim_task(task_ranges, thread)
        if task < 0:
            break
        chunk, k = divmod(task, offset_count)
        for start in range(pair_starts[chunk, k], pair_starts[chunk + 1, k], batch_pairs):
            count = min(batch_pairs, pair_starts[chunk + 1, k] - start)
            _pack_rows(mode, a, rows, input_starts[k] + start, count, packed_a)
            depth = _pack_rows(mode, grad_y, rows, output_starts[k] + start, count, packed_grad)
            accumulate_product(
                mode,
                in_channels,
                depth,
                out_channels,
                np.int64(packed_a.ctypes.data),
                None,
                0,
                np.int64(packed_grad.ctypes.data),
                _PACKED_DEPTH,
                np.int64(partial_sums.ctypes.data) + task * partial_sums.strides[1],
                None,
                (0, 0, 0),
            )
    # Numba frees an array after its last use, and using its address does not count as a use.
    packed_a[0, 0] = packed_grad[0, 0] = 0


@compile_subroutine
def _allocate_vectors(vector_count: int) -> Float32Array:
    """Return an uninitialised (vector_count, 16) array that starts on a cache line."""
    buffer = np.empty((vector_count + 1) * LANES, np.float32)
    start = (64 - np.int64(buffer.ctypes.data) % 64) // 4
    return buffer[start : start + vector_count * LANES].reshape(vector_count, LANES)


@compile_subroutine
def _pack_rows(
    mode: int, x: Float32Array, rows: Int32Array, start: int, count: int, packed: Float32Array
) -> int:
    """Gather x[rows[start : start + count]] along the reduction axis, and return its word count.

    `packed` is filled in panels, as (width / 16, _PACKED_DEPTH, 16).
    """
    vector_count = len(packed) // _PACKED_DEPTH
    if mode == FP32:
        for i in range(count):
            row = rows[np.uint64(start + i)]
            for vector in range(vector_count):
                prefetch_row(x, row + _PREFETCH_ROWS, LANES * vector)
                value = load_vector(x, row, LANES * vector)
                store_vector(packed, vector * _PACKED_DEPTH + i, 0, value)
        return count
    for i in range(count // 2):
        even_row, odd_row = rows[np.uint64(start + 2 * i)], rows[np.uint64(start + 2 * i + 1)]
        for vector in range(vector_count):
            word = LANES // 2 * vector
            pairs = interleave_bf16(load_bf16(x, even_row, word), load_bf16(x, odd_row, word))
            store_vector(packed, vector * _PACKED_DEPTH + i, 0, pairs)
    for vector in range(count % 2 * vector_count):  # An odd last row is paired with zeros.
        last = load_bf16(x, rows[start + count - 1], LANES // 2 * vector)
        index = vector * _PACKED_DEPTH + count // 2
        store_vector(packed, index, 0, interleave_bf16(last, make_zero_vector()))
    return (count + 1) // 2
