"""Streams a histogram array of any size and storage order as blocks of pixel rows in view order.

Each stored byte is read once, in file order, and memory use stays near `MAX_SLAB_BYTES`.
"""

import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from models.array_types import Array

type Hyperslab = tuple[slice, ...]
type Block = tuple[int, slice, Array]  # View index, row slice, and counts of shape (rows, W, B).
type _OffsetSlab = tuple[tuple[int, ...], Array]  # Offset in (V, H, W, B), and 4-D values.

AXES = "vhwb"  # Views, height, width and bins.
MAX_SLAB_BYTES = 64 * 2**20
# HDF5 allocates several kilobytes for each chunk that a read touches.
_MAX_CHUNKS_PER_READ = 4096


@dataclass(frozen=True)
class LazyArray:
    """The storage layout of an array, and a function that reads part of it."""

    shape: tuple[int, ...]  # In storage order, with the slowest-varying axis first.
    dtype: np.dtype[Any]
    # Receives consecutive hyperslabs, so it can read from a non-seekable stream.
    read_slab: Callable[[Hyperslab], Array]
    chunk_shape: tuple[int, ...] | None = None  # The unit of decompression.
    is_column_major: bool = False  # True for Fortran and MATLAB arrays.

    @property
    def logical_shape(self) -> tuple[int, ...]:
        """The shape that NumPy or MATLAB reports for the array."""
        return self.shape[::-1] if self.is_column_major else self.shape

    def read_all(self) -> Array:
        """Read the entire array. The caller must first check its shape and dtype."""
        values = self.read_slab(tuple(slice(0, size) for size in self.shape))
        return values.T if self.is_column_major else values


def read_blocks(array: LazyArray, axes: str) -> Iterator[Block]:
    """Yield `array` as blocks, ordered by view and then by row.

    `axes` has one letter of `AXES` for each axis of `array.logical_shape`, and may omit "v".
    """
    axes = axes[::-1] if array.is_column_major else axes
    axis_order = [axes.index(letter) for letter in AXES if letter in axes]
    stored_slab_shape = _compute_slab_shape(array)
    shape = (1, *(array.shape[axis] for axis in axis_order))[-4:]
    slab_shape = (1, *(stored_slab_shape[axis] for axis in axis_order))[-4:]
    slabs = _read_slabs(array, stored_slab_shape, axis_order)

    has_complete_views = slab_shape[1:] == shape[1:]
    has_ordered_rows = slab_shape[2:] == shape[2:] and slab_shape[0] == 1 and axes.find("v") <= 0
    if not (has_complete_views or has_ordered_rows):
        yield from _rechunk_slabs(slabs, shape, array.dtype)
        return
    for (first_view, first_row, _, _), values in slabs:
        for view, counts in enumerate(values, first_view):
            yield view, slice(first_row, first_row + len(counts)), counts


def _compute_slab_shape(array: LazyArray) -> list[int]:
    """Return the largest hyperslab of complete chunks that fits in `MAX_SLAB_BYTES`.

    For an unchunked array, the hyperslab is a contiguous byte range of the file.
    """
    slab_shape = [1] * len(array.shape)
    max_elements = MAX_SLAB_BYTES // array.dtype.itemsize
    if array.chunk_shape is not None:
        slab_shape = [min(pair) for pair in zip(array.chunk_shape, array.shape, strict=True)]
        max_elements = min(max_elements, _MAX_CHUNKS_PER_READ * math.prod(slab_shape))
    for axis in reversed(range(len(slab_shape))):
        growth_factor = max(1, max_elements // math.prod(slab_shape))
        slab_shape[axis] = min(array.shape[axis], slab_shape[axis] * growth_factor)
        if slab_shape[axis] < array.shape[axis]:
            break
    return slab_shape


def _read_slabs(
    array: LazyArray, slab_shape: list[int], axis_order: list[int]
) -> Iterator[_OffsetSlab]:
    """Yield the hyperslabs in file order, each transposed to (V, H, W, B)."""
    axis_offsets = (
        range(0, size, step) for size, step in zip(array.shape, slab_shape, strict=True)
    )
    for offset in itertools.product(*axis_offsets):
        slab = tuple(
            slice(start, min(start + step, size))
            for start, step, size in zip(offset, slab_shape, array.shape, strict=True)
        )
        values = array.read_slab(slab).transpose(axis_order)
        transposed_offset = (0, *(offset[axis] for axis in axis_order))[-4:]
        yield transposed_offset, values[(None,) * (4 - len(axis_order))]


def _rechunk_slabs(
    slabs: Iterator[_OffsetSlab], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Block]:
    """Split `slabs` at block boundaries into a temporary file, then assemble each block."""
    view_count, row_count, column_count, bin_count = shape
    row_bytes = column_count * bin_count * dtype.itemsize
    block_height = min(row_count, max(1, MAX_SLAB_BYTES // row_bytes))
    # Maps (view, first row of a block) to the file position and block offset of its fragments.
    fragment_index = defaultdict(list)
    with tempfile.TemporaryFile() as spool:
        for (first_view, slab_row, first_column, first_bin), values in slabs:
            block_rows = range(
                slab_row - slab_row % block_height, slab_row + values.shape[1], block_height
            )
            views = enumerate(values, first_view)
            for (view, counts), block_row in itertools.product(views, block_rows):
                start = block_row - slab_row
                offset = (max(-start, 0), first_column, first_bin)
                fragment_index[view, block_row].append((spool.tell(), offset))
                np.save(spool, counts[max(start, 0) : start + block_height].copy(order="K"))
        block_rows = range(0, row_count, block_height)
        for view, block_row in itertools.product(range(view_count), block_rows):
            height = min(block_height, row_count - block_row)
            block = np.empty((height, column_count, bin_count), dtype)
            for file_position, offset in fragment_index.pop((view, block_row)):
                spool.seek(file_position)
                fragment = np.load(spool)
                extents = zip(offset, fragment.shape, strict=True)
                block[tuple(slice(start, start + size) for start, size in extents)] = fragment
            yield view, slice(block_row, block_row + height), block
