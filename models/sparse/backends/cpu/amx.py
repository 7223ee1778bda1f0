"""The bf16 matrix multiplication on Intel's AMX tiles. Without AMX, the intrinsics are no-ops."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from models.runtime.cpu_features import HAS_AMX
from models.runtime.jit import compile_subroutine
from models.runtime.simd import LANES, call_intrinsic, load_vector, store_vector

# The number of pairs to gather at a time. Their operands and products fit in the L1 cache.
_BATCH_PAIRS = 64

_INT8, _INT64, _VOID = ir.IntType(8), ir.IntType(64), ir.VoidType()

# Palette 1, with eight tiles of 16 rows of 64 bytes.
_TILE_CONFIG = np.zeros(64, np.uint8)
_TILE_CONFIG[0], _TILE_CONFIG[16:32:2], _TILE_CONFIG[48:56] = 1, 64, 16


@compile_subroutine
def configure_tiles(depth: int, width: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Configure this thread's tiles, and return the workspace of `accumulate_tile_product`."""
    _load_tile_config(_TILE_CONFIG.copy())
    operands_end, products_end = _BATCH_PAIRS * depth, _BATCH_PAIRS * (depth + width)
    buffer = np.zeros(products_end + LANES, np.float32)
    buffer = buffer[(64 - np.int64(buffer.ctypes.data) % 64) // 4 :]  # aligned to a cache line
    operands, products = buffer[:operands_end], buffer[operands_end:products_end]
    return operands.reshape(_BATCH_PAIRS, depth), products.reshape(_BATCH_PAIRS, width)


@compile_subroutine
def accumulate_tile_product(
    a: NDArray[np.float32],
    b: int,
    out: NDArray[np.float32],
    rows: NDArray[np.int32],
    pair_range: tuple[int, int, int],
    workspace: tuple[NDArray[np.float32], NDArray[np.float32]],
) -> None:
    """Compute out[output rows] += a[input rows] · b, where `b` is the address of a matrix.

    The reduction axis of `a` and `b` is padded to a multiple of the tile size. `pair_range` is the
    index in `rows` of the input rows, that of the output rows, and the number of pairs.
    """
    input_start, output_start, pair_count = pair_range
    operands, products = workspace
    depth, width = operands.shape[1], out.shape[1]
    for start in range(0, pair_count, _BATCH_PAIRS):
        batch_size = min(_BATCH_PAIRS, pair_count - start)
        for i in range(batch_size):
            row = rows[input_start + start + i]
            for word in range(0, depth, LANES):
                store_vector(operands, i, word, load_vector(a, row, word))
        for column in range(0, width, 2 * LANES):
            for row in range(0, batch_size, 2 * LANES):
                _multiply_tiles(
                    column + LANES < width,
                    (np.int64(operands.ctypes.data) + 4 * row * depth, 4 * depth),
                    (b + 4 * column, 4 * width),
                    np.int64(products.ctypes.data) + 4 * (row * width + column),
                )
        for i in range(batch_size):
            row = rows[output_start + start + i]
            for column in range(0, width, LANES):
                total = load_vector(out, row, column) + load_vector(products, i, column)
                store_vector(out, row, column, total)


@intrinsic
def release_tiles(typing_context: Any) -> Any:
    """Release the tile state, which blocks deep sleep states and slows context switches."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if HAS_AMX:
            call_intrinsic(builder, "llvm.x86.tilerelease", _VOID, [])

    return types.void(), emit_ir


@intrinsic
def _load_tile_config(typing_context: Any, config: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if HAS_AMX:
            pointer = context.make_array(config)(context, builder, arguments[0]).data
            call_intrinsic(builder, "llvm.x86.ldtilecfg", _VOID, [pointer])

    return types.void(config), emit_ir


@intrinsic
def _multiply_tiles(typing_context: Any, is_wide: Any, a: Any, b: Any, out: Any) -> Any:
    """Multiply 32 rows of `a` by 32 columns of `b` if `is_wide`, and otherwise by 16.

    `a` and `b` are (address, row stride in bytes). `out` is an address with the stride of `b`.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if HAS_AMX:
            values = [
                v for operand in arguments[1:3] for v in cgutils.unpack_tuple(builder, operand)
            ]
            with builder.if_else(arguments[0]) as branches:
                for branch, column_tiles in zip(branches, (2, 1), strict=True):
                    with branch:
                        _emit_tile_product(builder, column_tiles, [*values, arguments[3]])

    return types.void(is_wide, a, b, out), emit_ir


def _emit_tile_product(builder: Any, column_tiles: int, values: list[Any]) -> None:
    """Emit the product. Tiles 0 to 3 are accumulators, 4 and 5 hold `a`, and 6 and 7 hold `b`."""
    a, a_stride, b, b_stride, out = values

    def emit_transfer(name: str, tile: int, base: Any, stride: Any, row: Any, column: Any) -> None:
        """Emit a tile load or store. `row` and `column` are in units of tiles."""
        offset = builder.add(builder.mul(row, stride), builder.shl(column, _INT64(2)))
        address = builder.add(base, builder.shl(offset, _INT64(4)))
        pointer = builder.inttoptr(address, _INT8.as_pointer())
        call_intrinsic(builder, name, _VOID, [_INT8(tile), pointer, stride])

    accumulators = [
        (2 * row + column, row, column) for row in range(2) for column in range(column_tiles)
    ]
    for tile, _, _ in accumulators:
        call_intrinsic(builder, "llvm.x86.tilezero", _VOID, [_INT8(tile)])
    with cgutils.for_range(builder, builder.lshr(a_stride, _INT64(6))) as loop:
        for row in range(2):
            emit_transfer("llvm.x86.tileloadd64", 4 + row, a, a_stride, _INT64(row), loop.index)
        for column in range(column_tiles):
            tile = 6 + column
            emit_transfer("llvm.x86.tileloadd64", tile, b, b_stride, loop.index, _INT64(column))
        for tile, row, column in accumulators:
            tiles = [_INT8(tile), _INT8(4 + row), _INT8(6 + column)]
            call_intrinsic(builder, "llvm.x86.tdpbf16ps", _VOID, tiles)
    for tile, row, column in accumulators:
        emit_transfer("llvm.x86.tilestored64", tile, out, b_stride, _INT64(row), _INT64(column))
