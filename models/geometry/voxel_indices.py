"""Conversion from sensor-frame coordinates to indices of the scene-completion grid."""

from collections.abc import Sequence

import numpy as np

from models.array_types import Array
from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_SHAPE, GRID_VOXEL_SIZE_M

EMPTY_CLASS = 0  # Every other completion class is a segmentation class plus one.


def compute_voxel_indices(xyz: Array, z_offset: int = 0) -> Array:
    """Convert (3, N) coordinates in metres to (3, N) indices, which may be out of bounds."""
    scaled = (xyz - np.array(GRID_ORIGIN_M)[:, None]) / GRID_VOXEL_SIZE_M
    indices = np.floor(scaled).clip(-1e6, 1e6).astype(np.int64)
    indices[2] += z_offset
    return np.asarray(indices)


def compute_in_bounds_mask(indices: Array, shape: Sequence[int] = GRID_SHAPE) -> Array:
    """Return the (N,) mask of the (3, N) `indices` that lie in a grid of `shape`."""
    return np.asarray(((indices >= 0) & (indices < np.array(shape)[:, None])).all(axis=0))


def compute_occupancy(xyz: Array) -> Array:
    """Return the boolean grid of the voxels that contain at least one of the (3, N) points."""
    indices, occupancy = compute_voxel_indices(xyz), np.zeros(GRID_SHAPE, bool)
    occupancy[tuple(indices[:, compute_in_bounds_mask(indices)])] = True
    return occupancy
