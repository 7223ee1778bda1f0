"""The voxel plan on a GPU, built for all levels together.

A marker bit above each key shifts down each time that the key is halved. The cells of all levels
therefore fit in one sorted list, coarsest level first, in which one binary search finds
neighbours, children and parents. A level's position in that list is its segment index.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.errors import LimitError
from models.runtime.triton_launch import choose_block_rows, count_blocks, launch_kernel
from models.sparse.engine import Plan
from models.sparse.padded_unique import PADDING_KEY, find_unique_padded
from models.sparse.voxel_keys import KeyLayout

MARKER_BIT = 62
# A cell's row of the table holds its 27 neighbours, its 8 children and its parent.
CHILD_COLUMN, PARENT_COLUMN, COLUMN_COUNT = tl.constexpr(27), tl.constexpr(35), tl.constexpr(36)
# An int32 sort key holds the offset mask, and the segment index in the four bits above it.
MASK_BITS, OFFSET_MASK = tl.constexpr(27), tl.constexpr(2**27 - 1)
MAX_DEPTH = 15


class GatherMap(NamedTuple):
    """The input rows of each output row. The kernels take these fields in this order.

    Output rows are sorted by their offset mask, so the rows of a tile share most of their offsets.
    """

    cell_order: Tensor | None  # (cells,) int64: cell indices, sorted by segment and offset mask
    sort_keys: Tensor | None  # (cells,) int32, in that order: bit k is set if offset k has an input
    table: Tensor | None  # (cells, COLUMN_COUNT) int32: input rows
    segment_starts: Tensor | None  # (depth + 1,) int32: the first cell of each segment
    segment: int  # of the output level
    row_count: int  # of the output tensor; an upper bound in a static plan
    first_column: int  # the table column of offset 0
    column_step: int  # between offsets; 0 if all eight offsets share the parent's column

    @classmethod
    def create_identity(cls, row_count: int) -> "GatherMap":
        """Return the map with one offset, from each row to itself."""
        return cls(None, None, None, None, 0, row_count, 0, 0)


class KernelMap(NamedTuple):
    forward: GatherMap
    backward: GatherMap  # from outputs to inputs; if it is `forward`, the offsets are mirrored


def build_plan(keys: Tensor, layout: KeyLayout, depth: int, static: bool) -> Plan[KernelMap]:
    """Group the points with `keys` (N,) into voxels, and build the kernel maps of `depth` levels.

    With `static`, no shape depends on the values of `keys` and the host never waits for the
    device. Each level then has N rows, and those past its voxel count are never read or written.
    """
    level_keys = [keys | 1 << MARKER_BIT]
    for _ in range(depth - 1):
        level_keys.append(level_keys[-1] >> 1 & layout.parent_mask)
    all_keys = torch.cat(level_keys)
    cells, key_to_cell = (
        find_unique_padded(all_keys) if static else all_keys.unique(return_inverse=True)
    )
    if len(cells) * COLUMN_COUNT.value >= 2**31 or depth > MAX_DEPTH:
        raise LimitError(
            f"{len(cells):,} voxels in {depth} levels exceed the triton engine's 32-bit indices"
        )
    # Each segment starts at its marker bit, and the last one ends at the padding.
    shifts = torch.arange(depth - 1, -2, -1, device=keys.device)
    boundaries = torch.where(shifts >= 0, 1 << MARKER_BIT - shifts.clamp(min=0), PADDING_KEY)
    segment_starts = torch.searchsorted(cells, boundaries, out_int32=True)
    voxel_counts = [len(keys)] * depth if static else segment_starts.diff().tolist()[::-1]

    table = cells.new_empty(len(cells), COLUMN_COUNT.value, dtype=torch.int32)
    sort_keys = table.new_full((3, len(cells)), depth << MASK_BITS.value)
    block_rows = choose_block_rows(len(cells), 32, 8192)
    launch_kernel(
        _fill_table,
        (count_blocks(len(cells), block_rows),),
        *(cells, segment_starts, depth, table, sort_keys, len(cells)),
        *(layout.x_shift, layout.y_shift),
        BLOCK_ROWS=block_rows,
    )

    def list_gather_maps(unsorted: Tensor, first_column: int, step: int) -> list[GatherMap]:
        sorted_keys, order = unsorted.sort(stable=True)
        tensors = order, sorted_keys, table, segment_starts
        return [
            GatherMap(*tensors, depth - 1 - level, voxel_count, first_column, step)
            for level, voxel_count in enumerate(voxel_counts)
        ]

    neighbours = list_gather_maps(sort_keys[0], 0, 1)
    children = list_gather_maps(sort_keys[1], CHILD_COLUMN.value, 1)[1:]
    parents = list_gather_maps(sort_keys[2], PARENT_COLUMN.value, 0)[:-1]
    return Plan(
        key_to_cell[: len(keys)] - segment_starts[depth - 1],
        voxel_counts,
        submanifold=list(map(KernelMap, neighbours, neighbours)),
        downsample=list(map(KernelMap, children, parents)),
        upsample=list(map(KernelMap, parents, children)),
    )


@triton.jit(do_not_specialize=["depth", "capacity", "x_shift", "y_shift"])
def _fill_table(
    cells: tl.tensor,
    segment_starts: tl.tensor,
    depth: tl.tensor,
    table: tl.tensor,
    sort_keys: tl.tensor,
    capacity: tl.tensor,
    x_shift: tl.tensor,
    y_shift: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Write each cell's table row, and its sort keys for neighbours, children and parent."""
    cell_count = tl.load(segment_starts + depth)
    if tl.program_id(0) * BLOCK_ROWS >= cell_count:
        return
    cell = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_bounds = cell < cell_count
    key = tl.load(cells + cell, in_bounds, 0)
    table_row = table + cell * COLUMN_COUNT
    x_shift, y_shift = x_shift.to(tl.int64), y_shift.to(tl.int64)
    one = tl.full((), 1, tl.int64)
    x_step, y_step = one << x_shift, one << y_shift

    index = tl.arange(0, 16)
    starts = tl.load(segment_starts + index, index <= depth, 2**31 - 1)
    segment = tl.sum((starts[None, :] <= cell[:, None]).to(tl.int32), 1) - 1
    segment_bits = segment << MASK_BITS

    offset = tl.arange(0, 32)[None, :]
    step = (offset // 9 - 1) * x_step + (offset // 3 % 3 - 1) * y_step + (offset % 3 - 1)
    neighbour, has_neighbour = _search_cells(cells, cell_count, key[:, None] + step)
    neighbour -= tl.load(segment_starts + segment)[:, None]
    tl.store(table_row[:, None] + offset, neighbour, in_bounds[:, None] & (offset < 27))
    mask = tl.sum(tl.where(has_neighbour & (offset < 27), 1 << offset, 0), 1)
    tl.store(sort_keys + cell, segment_bits | mask, in_bounds)

    corner = tl.arange(0, 8)[None, :]
    corner_step = corner // 4 * x_step + corner // 2 % 2 * y_step + corner % 2
    child, has_child = _search_cells(cells, cell_count, (key[:, None] << 1) + corner_step)
    child -= tl.load(segment_starts + segment + 1, in_bounds, 0)[:, None]
    tl.store(table_row[:, None] + CHILD_COLUMN + corner, child, in_bounds[:, None])
    mask = tl.sum(tl.where(has_child, 1 << corner, 0), 1)
    tl.store(sort_keys + capacity + cell, segment_bits | mask, in_bounds)

    parent, _ = _search_cells(cells, cell_count, (key & ~(x_step | y_step)) >> 1)
    parent -= tl.load(segment_starts + segment - 1, segment > 0, 0)
    tl.store(table_row + PARENT_COLUMN, parent, in_bounds)
    cell_corner = 4 * (key >> x_shift & 1) + 2 * (key >> y_shift & 1) + (key & 1)
    mask = 1 << cell_corner.to(tl.int32)
    tl.store(sort_keys + 2 * capacity + cell, segment_bits | mask, in_bounds)


@triton.jit
def _search_cells(cells: tl.tensor, cell_count: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Return each key's index and whether it is present. Every lane takes the same step count."""
    index = tl.zeros(keys.shape, tl.int32)
    while cell_count > 1:
        half = cell_count // 2
        probe = index + half
        index = tl.where(tl.load(cells + probe) <= keys, probe, index)
        cell_count -= half
    return index, tl.load(cells + index) == keys
