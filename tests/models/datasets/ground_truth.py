"""Comparison of voxel files with the simulated street that they were generated from."""

import numpy as np

from models.datasets.synthetic.street import (
    ELEVATIONS_DEG,
    ROUND_AXIS_COUNTS,
    SURFACE_PROPERTIES,
    intersect_solid,
)
from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_SHAPE, GRID_VOXEL_SIZE_M


def is_inside_solid(solid, points, margin):
    """Return the mask of the (3, N) `points` in `solid`, dilated by `margin`."""
    half_extent = np.array(solid.half_extent)[:, None] + margin
    scaled = np.abs(points - np.array(solid.centre)[:, None]) / half_extent.clip(1e-9)
    round_axes = ROUND_AXIS_COUNTS[solid.shape]
    return ((scaled[:round_axes] ** 2).sum(0) <= 1) & (scaled[round_axes:] <= 1).all(0)


def measure_agreement(volumes, solids, pose, count=10_000):
    """Return, for each expected property, the fraction of sampled voxels that have it."""
    rng = np.random.default_rng(0)
    label, invalid, occluded = (volumes[name] for name in ("label", "invalid", "occluded"))

    def sample_voxels(mask):
        indices = np.unravel_index(rng.choice(np.flatnonzero(mask), count), mask.shape)
        centres = np.array(GRID_ORIGIN_M)[:, None] + GRID_VOXEL_SIZE_M * (np.array(indices) + 0.5)
        return indices, pose[:3, :3] @ centres + pose[:3, 3:]

    def is_interior(points):
        depths = [GRID_VOXEL_SIZE_M / 2 + SURFACE_PROPERTIES[solid.raw_id][2] for solid in solids]
        return np.any(
            [is_inside_solid(s, points, -d) for s, d in zip(solids, depths, strict=True)], axis=0
        )

    def is_occluded(points):
        rays = (points - pose[:3, 3:])[..., None]
        entries = [intersect_solid(solid, solid.centre - pose[:3, 3], rays) for solid in solids]
        return np.min(entries, axis=0)[:, 0] < 1

    x, y, z = (
        GRID_ORIGIN_M[axis] + GRID_VOXEL_SIZE_M * (index + 0.5)
        for axis, index in enumerate(np.indices(GRID_SHAPE, sparse=True))
    )
    in_view_mask = z < np.hypot(x, y) * np.tan(np.radians(ELEVATIONS_DEG[0]))  # Below the top beam.
    indices, points = sample_voxels(label > 0)
    touching = [
        is_inside_solid(solid, points, GRID_VOXEL_SIZE_M) & (label[indices] == solid.raw_id)
        for solid in solids
    ]
    indices, points = sample_voxels(label == 0)
    return {
        "labelled voxels touch their class": np.any(touching, axis=0).mean(),
        "empty voxels are outside all solids": 1
        - is_interior(sample_voxels(~invalid & (label == 0))[1]).mean(),
        "voxels inside a solid are invalid": invalid[indices][is_interior(points)].mean(),
        "visible voxels are valid": 1 - invalid[indices][~is_occluded(points)].mean(),
        "unoccluded voxels are visible": 1
        - is_occluded(sample_voxels(~occluded & in_view_mask)[1]).mean(),
        "occluded voxels are not visible": is_occluded(
            sample_voxels(occluded & in_view_mask & (label == 0))[1]
        ).mean(),
    }
