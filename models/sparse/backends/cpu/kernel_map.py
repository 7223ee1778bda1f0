"""Kernel maps as lists of (input row, output row) pairs, with one list for each kernel offset.

A voxel has only 4 to 11 of its 27 neighbours, so lists are faster than dense tables. Voxels are
sorted by key, so each list ascends in both its input rows and its output rows. Swapping the two
therefore transposes a kernel map, and a tile of output rows has a contiguous range of each list.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray

from models.runtime.jit import compile_kernel, compile_subroutine
from models.sparse.engine import Plan
from models.sparse.voxel_keys import KeyLayout

type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]

# A level's keys end with this many sentinels, larger than any key, so merges need no bounds check.
_SENTINEL_COUNT = 8


class Tiling(NamedTuple):
    """A partition of a kernel map's output rows into tiles."""

    tile_rows: int
    pair_starts: Int64Array  # (tiles + 1, offsets): the index of each tile's first pair in a list


@dataclass(frozen=True)
class PairLists:
    """A kernel map. The pairs of offset k are two ranges of `rows`, each pair_counts[k] long."""

    rows: Int32Array  # the storage of all the lists
    input_starts: Int64Array  # (offsets,): the index in `rows` of each offset's input rows
    output_starts: Int64Array  # (offsets,): the index in `rows` of each offset's output rows
    pair_counts: Int64Array  # (offsets,)
    input_count: int
    output_count: int

    @cached_property
    def transposed(self) -> "PairLists":
        """The kernel map from the output rows to the input rows."""
        starts, counts = self.output_starts, self.pair_counts
        return PairLists(
            self.rows, starts, self.input_starts, counts, self.output_count, self.input_count
        )

    @cached_property
    def tiling(self) -> Tiling:
        """The tiles that threads claim as tasks."""
        tile_rows = min(512, max(64, self.output_count // 16))
        pair_starts = _find_tile_starts(
            self.rows, self.output_starts, self.pair_counts, self.output_count, tile_rows
        )
        return Tiling(tile_rows, pair_starts)


def make_identity_map(row_count: int) -> PairLists:
    """Return the kernel map with one offset that maps each row to itself."""
    rows, starts = np.arange(row_count, dtype=np.int32), np.zeros(1, np.int64)
    return PairLists(rows, starts, starts, starts + row_count, row_count, row_count)


def build_pair_plan(keys: Int64Array, layout: KeyLayout, depth: int) -> Plan[PairLists]:
    """Implement `Engine.build_plan` by linear merges of each level's sorted keys."""
    keys, point_to_voxel = _find_unique_keys(keys)
    plan: Plan[PairLists] = Plan(torch.from_numpy(point_to_voxel), [], [], [], [])
    key_offsets = np.array(layout.neighbour_offsets)
    for level in range(depth):
        voxel_count = len(keys) - _SENTINEL_COUNT
        # List k holds the output rows of offset k, which are the input rows of offset 26 - k.
        lists = np.empty((27, voxel_count + 1), np.int32)
        starts = np.arange(27) * (voxel_count + 1)
        counts = _find_neighbours(keys, key_offsets, lists)
        plan.voxel_counts.append(voxel_count)
        plan.submanifold.append(
            PairLists(lists.ravel(), starts[::-1].copy(), starts, counts, voxel_count, voxel_count)
        )
        if level < depth - 1:
            fine_keys = keys[:voxel_count]
            keys, parents = _find_unique_keys(fine_keys >> 1 & layout.parent_mask)
            coarse_count = len(keys) - _SENTINEL_COUNT
            rows, starts, counts = _sort_by_octant(
                fine_keys, parents, layout.x_shift, layout.y_shift
            )
            plan.downsample.append(
                PairLists(rows, starts, starts + voxel_count, counts, voxel_count, coarse_count)
            )
            plan.upsample.append(plan.downsample[-1].transposed)
    return plan


def _find_unique_keys(keys: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the sorted unique keys, followed by sentinels, and each key's index in them."""
    index_bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + index_bits > 63:
        return _deduplicate_keys(keys, np.argsort(keys), -1)
    # Sorting keys with their index in the low bits is several times faster than argsort.
    tagged_keys = keys << index_bits
    tagged_keys |= np.arange(len(keys))
    tagged_keys.sort()
    return _deduplicate_keys(keys, tagged_keys, (1 << index_bits) - 1)


@compile_kernel()
def _deduplicate_keys(
    keys: Int64Array, order: Int64Array, index_mask: int
) -> tuple[Int64Array, Int64Array]:
    """Complete `_find_unique_keys`, given that `order & index_mask` is an argsort of `keys`."""
    unique_keys = np.empty(len(keys) + _SENTINEL_COUNT, np.int64)
    inverse = np.empty(len(keys), np.int64)
    last, previous_key = -1, -1
    for entry in order:
        index = np.uint64(entry & index_mask)
        last += keys[index] != previous_key
        previous_key = unique_keys[np.uint64(last)] = keys[index]
        inverse[index] = last
    for sentinel in range(last + 1, last + 1 + _SENTINEL_COUNT):
        unique_keys[sentinel] = 2**63 - 1
    return unique_keys[: last + 1 + _SENTINEL_COUNT], inverse


@compile_kernel(parallel=True)
def _find_neighbours(keys: Int64Array, key_offsets: Int64Array, lists: Int32Array) -> Int64Array:
    """Write the output rows of the 27 offsets to `lists`, and return the length of each list."""
    counts = np.empty(27, np.int64)
    for column in prange(4):
        _merge_column(keys, key_offsets[3 * column], lists, 3 * column, counts)
    # The centre column, offsets 12 to 14, needs no merge: neighbours along z are adjacent rows.
    voxel_count, adjacent_count = len(keys) - _SENTINEL_COUNT, 0
    for row in range(voxel_count):
        lists[13, row] = lists[14, adjacent_count] = row
        lists[12, adjacent_count] = row + 1
        adjacent_count += keys[row + 1] == keys[row] + 1
    counts[12], counts[13], counts[14] = adjacent_count, voxel_count, adjacent_count
    return counts


@compile_subroutine
def _merge_column(
    keys: Int64Array, key_offset: int, lists: Int32Array, k: int, counts: Int64Array
) -> None:
    """Write the lists of offsets k to k + 2, which differ only in z, and of their opposites.

    Branches would be unpredictable here, so each pair is written unconditionally and counted only
    if the neighbour exists. Unsigned indices avoid Numba's check for negative indices.
    """
    u64 = np.uint64
    cursor = low_count = middle_count = high_count = 0
    for row in range(len(keys) - _SENTINEL_COUNT):
        low_key = keys[row] + key_offset
        while True:
            advance = 0
            for i in range(4):
                advance += keys[u64(cursor + i)] < low_key
            cursor += advance
            if advance < 4:
                break
        neighbour = cursor
        lists[u64(k), u64(low_count)] = row
        lists[u64(26 - k), u64(low_count)] = neighbour
        is_match = keys[u64(neighbour)] == low_key
        low_count, neighbour = low_count + is_match, neighbour + is_match
        lists[u64(k + 1), u64(middle_count)] = row
        lists[u64(25 - k), u64(middle_count)] = neighbour
        is_match = keys[u64(neighbour)] == low_key + 1
        middle_count, neighbour = middle_count + is_match, neighbour + is_match
        lists[u64(k + 2), u64(high_count)] = row
        lists[u64(24 - k), u64(high_count)] = neighbour
        high_count += keys[u64(neighbour)] == low_key + 2
    for i, count in enumerate((low_count, middle_count, high_count)):
        counts[k + i] = counts[26 - k - i] = count


@compile_kernel()
def _sort_by_octant(
    keys: Int64Array, parents: Int64Array, x_shift: int, y_shift: int
) -> tuple[Int32Array, Int64Array, Int64Array]:
    """Counting-sort the fine rows by their octant within the parent voxel.

    The results are the sorted rows followed by their parents, and each octant's start and count.
    """
    voxel_count = len(keys)
    octants, rows = np.empty(voxel_count, np.uint8), np.empty(2 * voxel_count, np.int32)
    counts = np.zeros(8, np.int64)
    for row, key in enumerate(keys):
        octants[row] = 4 * (key >> x_shift & 1) + 2 * (key >> y_shift & 1) + (key & 1)
        counts[octants[row]] += 1
    cursors = np.zeros(8, np.int64)
    for k in range(1, 8):
        cursors[k] = cursors[k - 1] + counts[k - 1]
    starts = cursors.copy()
    for row, octant in enumerate(octants):
        rows[cursors[octant]], rows[voxel_count + cursors[octant]] = row, parents[row]
        cursors[octant] += 1
    return rows, starts, counts


@compile_kernel()
def _find_tile_starts(
    rows: Int32Array,
    output_starts: Int64Array,
    pair_counts: Int64Array,
    output_count: int,
    tile_rows: int,
) -> Int64Array:
    """Return `Tiling.pair_starts`."""
    tile_count = (output_count + tile_rows - 1) // tile_rows
    pair_starts = np.empty((tile_count + 1, len(pair_counts)), np.int64)
    for k in range(len(pair_counts)):
        cursor = 0
        for tile in range(len(pair_starts)):
            for stride in (64, 8, 1):
                while (
                    cursor + stride <= pair_counts[k]
                    and rows[output_starts[k] + cursor + stride - 1] < tile * tile_rows
                ):
                    cursor += stride
            pair_starts[tile, k] = cursor
    return pair_starts
