"""Deterministic selection of a subset of a cloud's points."""

import numpy as np

from models.array_types import Array


def sample_rows(values: Array, row_count: int) -> Array:
    """Return up to `row_count` rows of `values`, ordered so that every prefix covers all rows.

    The indices follow the golden-ratio sequence, which does not alias with a laser firing order.
    """
    positions = np.arange(min(row_count, len(values))) * 0.6180339887498949
    indices = ((positions - np.floor(positions)) * len(values)).astype(np.intp)
    rows: Array = values[indices]
    return rows


def thin_to_voxels(xyz: Array, voxel_size: float) -> Array:
    """Return the first point of `xyz` (N, 3) in each voxel. An axis may span 2²⁰ voxels."""
    keys = np.floor(xyz / voxel_size).astype(np.int64) @ (2**40, 2**20, 1)
    points: Array = xyz[np.sort(np.unique(keys, return_index=True)[1])]
    return points
