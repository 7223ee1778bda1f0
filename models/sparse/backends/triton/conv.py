"""Sparse convolution as an implicit matrix product, with no gathered copy in memory.

Each output element belongs to one program and is summed in a fixed order, with no atomics. A
missing offset adds an exact zero, so a row's result does not depend on the other rows of its tile.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.runtime import triton_launch
from models.runtime.triton_launch import count_blocks, launch_kernel
from models.sparse.backends.triton.plan import COLUMN_COUNT, OFFSET_MASK, GatherMap
from models.sparse.backends.triton.tiles import choose_tile
from models.sparse.engine import Affine

_OPERANDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_INTERPRETED = tl.constexpr(triton_launch.INTERPRETED)
# Triton compiles a variant for an integer that is 1 or a multiple of 16, unless it is listed here.
_UNSPECIALISED = ["input_count", *GatherMap._fields[4:], "has_residual"]
_MAX_SPLIT_COUNT = 64  # partial sums of a weight gradient


def convolve(
    inputs: Sequence[Tensor],
    weight: Tensor,
    gather_map: GatherMap,
    norm: Affine | None,
    residual: Tensor | None,
    operand: torch.dtype,
) -> Tensor:
    """Compute `Engine.convolve` for one input, or for two inputs of equal width.

    Every tensor except `weight` must be contiguous.
    """
    width, output_width = inputs[0].shape[1], weight.shape[2]
    output = inputs[0].new_empty(gather_map.row_count, output_width)
    tile = choose_tile(len(output), width, output_width, operand)
    launch_kernel(
        _convolve_tile,
        (count_blocks(len(output), tile.rows), count_blocks(output_width, tile.output_channels)),
        *(inputs[0], inputs[-1], len(inputs), *(norm or (None, None)), *gather_map),
        weight.to(operand).contiguous(),
        *(output if residual is None else residual, int(residual is not None)),
        *(output, width, output_width),
        OPERAND=_OPERANDS[operand],
        **tile.get_launch_options(),
    )
    return output


def compute_weight_gradient(
    inputs: Sequence[Tensor],
    output_gradient: Tensor,
    gather_map: GatherMap,
    norm: Affine | None,
    offset_count: int,
    operand: torch.dtype,
) -> Tensor:
    """Return dW[k] = Σ_o a[gather_map(o, k)]ᵀ · dy[o], with shape (offsets, in, out)."""
    width, (row_count, output_width) = inputs[0].shape[1], output_gradient.shape
    tile = choose_tile(row_count, width, output_width, operand)
    if operand == torch.float32:
        tile = tile._replace(warp_count=8)  # four warps would spill registers
    split_count = min(count_blocks(row_count, 8 * tile.rows), _MAX_SPLIT_COUNT)
    sums = output_gradient.new_empty(split_count, offset_count, len(inputs) * width, output_width)
    input_blocks = len(inputs) * count_blocks(width, tile.input_channels)
    launch_kernel(
        _sum_weight_gradient,
        (
            split_count,
            offset_count,
            input_blocks * count_blocks(output_width, tile.output_channels),
        ),
        *(inputs[0], inputs[-1], len(inputs), *(norm or (None, None)), *gather_map),
        *(output_gradient, sums, width, output_width),
        OPERAND=_OPERANDS[operand],
        **tile.get_launch_options(),
    )
    return sums.sum(0)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _convolve_tile(
    first_input: tl.tensor,
    second_input: tl.tensor,
    input_count: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    cell_order: tl.tensor,
    sort_keys: tl.tensor,
    table: tl.tensor,
    segment_starts: tl.tensor,
    segment: tl.tensor,
    row_count: tl.tensor,
    first_column: tl.tensor,
    column_step: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    output: tl.tensor,
    width: tl.tensor,
    output_width: tl.tensor,
    OPERAND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    first_cell, row_count = _load_row_range(segment_starts, segment, row_count)
    if tl.program_id(0) * BLOCK_ROWS >= row_count:
        return
    # The last tiles have the fullest masks and take longest, so they start first.
    tile = (row_count - 1) // BLOCK_ROWS - tl.program_id(0)
    row, mask, in_bounds = _load_tile(
        cell_order, sort_keys, first_cell, row_count, tile, BLOCK_ROWS
    )
    column = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    bit = tl.arange(0, 32)
    is_used = tl.max(mask[:, None] >> bit[None, :] & 1, 0)
    offset_count, tile_mask = tl.sum(is_used), tl.sum(is_used << bit)
    table_index = (first_cell + row) * COLUMN_COUNT + first_column

    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    chunk_count = (width + BLOCK_IN - 1) // BLOCK_IN
    for chunk in range(input_count * chunk_count):
        input_index = chunk // chunk_count
        x = tl.where(input_index == 0, first_input, second_input)
        channel = chunk % chunk_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
        weight_row, channel_mask = input_index * width + channel, channel < width
        if scales is not None:
            scale = tl.load(scales + weight_row, channel_mask, 0.0)[None, :]
            shift = tl.load(shifts + weight_row, channel_mask, 0.0)[None, :]
        matrix = weight + weight_row[:, None] * output_width + column[None, :]
        matrix_mask = channel_mask[:, None] & (column < output_width)[None, :]
        # A counted loop over the set bits has no branch, which lets Triton pipeline the loads.
        remaining = tile_mask
        for _ in range(offset_count):
            lowest_bit = remaining & -remaining
            remaining ^= lowest_bit
            offset = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            has_input = (mask & lowest_bit) != 0
            input_row = row
            if table is not None:
                input_row = tl.load(table + table_index + offset * column_step, has_input, 0)
            load_mask = has_input[:, None] & channel_mask[None, :]
            a = tl.load(
                x + input_row.to(tl.int64)[:, None] * width + channel[None, :], load_mask, 0.0
            )
            if scales is not None:
                a = _normalise_input(a, scale, shift, load_mask)
            w = tl.load(matrix + offset * input_count * width * output_width, matrix_mask, 0.0)
            total = _accumulate_product(a, w, total, OPERAND)

    index = row.to(tl.int64)[:, None] * output_width + column[None, :]
    # Triton 3.9's interpreter cannot broadcast a scalar comparison, so the flag is a factor.
    residual_mask = in_bounds[:, None] & (column < has_residual * output_width)[None, :]
    total += tl.load(residual + index, residual_mask, 0.0)
    tl.store(output + index, total, in_bounds[:, None] & (column < output_width)[None, :])


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _sum_weight_gradient(
    first_input: tl.tensor,
    second_input: tl.tensor,
    input_count: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    cell_order: tl.tensor,
    sort_keys: tl.tensor,
    table: tl.tensor,
    segment_starts: tl.tensor,
    segment: tl.tensor,
    row_count: tl.tensor,
    first_column: tl.tensor,
    column_step: tl.tensor,
    output_gradient: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    output_width: tl.tensor,
    OPERAND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Sum one block of one offset's gradient matrix over one split of the tiles."""
    first_cell, row_count = _load_row_range(segment_starts, segment, row_count)
    split, offset = tl.program_id(0), tl.program_id(1)
    chunk_count = (width + BLOCK_IN - 1) // BLOCK_IN
    column_blocks = (output_width + BLOCK_OUT - 1) // BLOCK_OUT
    chunk = tl.program_id(2) // column_blocks
    column = tl.program_id(2) % column_blocks * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    column_mask = (column < output_width)[None, :]
    input_index = chunk // chunk_count
    x = tl.where(input_index == 0, first_input, second_input)
    channel = chunk % chunk_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
    weight_row, channel_mask = input_index * width + channel, channel < width
    if scales is not None:
        scale = tl.load(scales + weight_row, channel_mask, 0.0)[None, :]
        shift = tl.load(shifts + weight_row, channel_mask, 0.0)[None, :]

    total = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
    for tile in range(split, (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS, tl.num_programs(0)):
        row, mask, _ = _load_tile(cell_order, sort_keys, first_cell, row_count, tile, BLOCK_ROWS)
        if tl.max(mask >> offset & 1) != 0:
            has_input = (mask >> offset & 1) != 0
            input_row = row
            if table is not None:
                table_index = (first_cell + row) * COLUMN_COUNT + first_column
                input_row = tl.load(table + table_index + offset * column_step, has_input, 0)
            load_mask = has_input[:, None] & channel_mask[None, :]
            a = tl.load(
                x + input_row.to(tl.int64)[:, None] * width + channel[None, :], load_mask, 0.0
            )
            if scales is not None:
                a = _normalise_input(a, scale, shift, load_mask)
            index = row.to(tl.int64)[:, None] * output_width + column[None, :]
            dy = tl.load(output_gradient + index, has_input[:, None] & column_mask, 0.0)
            total = _accumulate_product(tl.trans(a), dy, total, OPERAND)

    matrix_index = (split * tl.num_programs(1) + offset).to(tl.int64)
    sum_row = matrix_index * input_count * width + weight_row
    sum_index = sum_row[:, None] * output_width + column[None, :]
    tl.store(sums + sum_index, total, channel_mask[:, None] & column_mask)


@triton.jit
def _load_row_range(
    segment_starts: tl.tensor, segment: tl.tensor, row_count: tl.tensor
) -> tl.tensor:
    """Return the output level's first cell and its voxel count, as the device knows them."""
    first_cell = segment * 0
    if segment_starts is not None:
        first_cell = tl.load(segment_starts + segment)
        row_count = tl.load(segment_starts + segment + 1) - first_cell
    return first_cell, row_count


@triton.jit
def _load_tile(
    cell_order: tl.tensor,
    sort_keys: tl.tensor,
    first_cell: tl.tensor,
    row_count: tl.tensor,
    tile: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    """Return a tile's output rows, their offset masks, and which rows are in bounds."""
    position = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_bounds = position < row_count
    if cell_order is None:
        row, mask = position, in_bounds.to(tl.int32)
    else:
        row = tl.load(cell_order + first_cell + position, in_bounds, 0).to(tl.int32) - first_cell
        mask = tl.load(sort_keys + first_cell + position, in_bounds, 0) & OFFSET_MASK
    return row, mask, in_bounds


@triton.jit
def _normalise_input(
    x: tl.tensor, scale: tl.tensor, shift: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return ReLU(x · scale + shift) where `mask` is set, and 0 elsewhere."""
    return tl.where(mask, tl.maximum(x * scale + shift, 0.0, tl.PropagateNan.ALL), 0.0)


@triton.jit
def _accumulate_product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, OPERAND: tl.constexpr
) -> tl.tensor:
    if _INTERPRETED and tl.bfloat16 == OPERAND:
        a, b = _round_to_bfloat16(a), _round_to_bfloat16(b)
    else:
        a, b = a.to(OPERAND), b.to(OPERAND)
    # The default would truncate float32 operands to the ten mantissa bits of TF32.
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Round within float32, because the interpreter multiplies bfloat16 values as integers."""
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
