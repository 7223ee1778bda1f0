"""The kernels of the forward pass.

One thread sums each output row in a fixed order, so results do not depend on the thread count.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from models.runtime.cpu_features import AMX, FP32, HAS_AMX, INT8
from models.runtime.jit import compile_kernel, compile_subroutine
from models.runtime.simd import (
    LANES,
    load_vector,
    make_zero_vector,
    mask_nonpositive,
    prefetch_row,
    store_bf16,
    store_vector,
)
from models.sparse.backends.cpu.amx import accumulate_tile_product, configure_tiles, release_tiles
from models.sparse.backends.cpu.gemm import accumulate_product
from models.sparse.backends.cpu.kernel_map import Int32Array, Int64Array
from models.sparse.backends.cpu.work_stealing import claim_task, partition_tasks

type Float32Array = NDArray[np.float32]

_PREFETCH_ROWS = 32


@compile_kernel(parallel=True)
def write_activations(
    mode: int, x: Float32Array, affine: Float32Array, a: Float32Array, first_channel: int
) -> None:
    """Write ReLU(x · scale + shift) to the GEMM operand `a`, starting at `first_channel`.

    `affine` is (2, all channels), the scale and the shift. If it is empty, `x` itself is written.
    """
    for row in prange(len(x)):
        for column in range(0, x.shape[1], LANES):
            prefetch_row(x, row + _PREFETCH_ROWS, column)
            value, channel = load_vector(x, row, column), first_channel + column
            if len(affine):
                value = value * load_vector(affine, 0, channel) + load_vector(affine, 1, channel)
                value = mask_nonpositive(value, value)
            if mode == FP32:
                prefetch_row(a, row + _PREFETCH_ROWS, channel)
                store_vector(a, row, channel, value)
            else:
                store_bf16(a, row, channel // 2, value)


@compile_kernel(parallel=True)
def convolve_pairs(
    mode: int,
    a: Float32Array,
    weight: Float32Array,
    rows: Int32Array,
    input_starts: Int64Array,
    output_starts: Int64Array,
    tile_rows: int,
    pair_starts: Int64Array,
    residual: Float32Array,
    out: Float32Array,
    thread_count: int,
) -> None:
    """Compute out = residual + Σ_k a[input rows of k] · weight[k]. An empty residual is zero.

    The parameters from `rows` to `pair_starts` are the fields of `PairLists` and of its `Tiling`.
    """
    task_ranges = partition_tasks(len(pair_starts) - 1, thread_count)
    for thread in prange(thread_count):
        _convolve_tiles(
            mode,
            a,
            weight,
            rows,
            input_starts,
            output_starts,
            tile_rows,
            pair_starts,
            residual,
            out,
            task_ranges,
            np.int64(thread),
        )


@compile_subroutine
def _convolve_tiles(
    mode: int,
    a: Float32Array,
    weight: Float32Array,
    rows: Int32Array,
    input_starts: Int64Array,
    output_starts: Int64Array,
    tile_rows: int,
    pair_starts: Int64Array,
    residual: Float32Array,
    out: Float32Array,
    task_ranges: Int64Array,
    thread: int,
) -> None:
    """Run one thread of `convolve_pairs`, until no tile is unclaimed."""
    offset_count, panel_depth, width = weight.shape
    depth = panel_depth - 1 if mode == INT8 else panel_depth  # int8's last word is the scale.
    rows_address, out_address = np.int64(rows.ctypes.data), np.int64(out.ctypes.data)
    # While a tile is computed, the next tile's input, output and residual rows are prefetched.
    tile_bytes = tile_rows * out.strides[0]
    residual_distance = np.int64(residual.ctypes.data) - out_address if len(residual) else 0
    input_distance = tile_rows * len(a) // len(out) * a.strides[0]
    prefetch_distances = input_distance, tile_bytes, tile_bytes + residual_distance
    if HAS_AMX and mode == AMX:
        workspace = configure_tiles(depth, width)
    while True:
        tile = claim_task(task_ranges, thread)
        if tile < 0:
            break
        for row in range(tile * tile_rows, min((tile + 1) * tile_rows, len(out))):
            for column in range(0, width, LANES):
                value = load_vector(residual, row, column) if len(residual) else make_zero_vector()
                store_vector(out, row, column, value)
        for k in range(offset_count):
            pair_count = pair_starts[tile + 1, k] - pair_starts[tile, k]
            input_start = input_starts[k] + pair_starts[tile, k]
            output_start = output_starts[k] + pair_starts[tile, k]
            matrix_address = np.int64(weight.ctypes.data) + k * weight.strides[0]
            if HAS_AMX and mode == AMX:
                pair_range = input_start, output_start, pair_count
                accumulate_tile_product(a, matrix_address, out, rows, pair_range, workspace)
            else:
                accumulate_product(
                    mode,
                    pair_count,
                    depth,
                    width,
                    np.int64(a.ctypes.data),
                    rows_address + 4 * input_start,
                    4 * a.shape[1],
                    matrix_address,
                    panel_depth,
                    out_address,
                    rows_address + 4 * output_start,
                    prefetch_distances,
                )
    if HAS_AMX and mode == AMX:
        release_tiles()
