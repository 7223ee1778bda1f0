"""Intensity images: the photons that each surface point would return from a range of 1 m.

The values come from the measured echo amplitudes. The field's radiance cannot provide them,
because the waveform loss gives each occluded echo a free scale factor.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from models.array_types import Array

NEIGHBOUR_COUNT = 3
MIN_TRANSMITTANCE_SAMPLES = 16
MAX_TRANSMITTANCE_SAMPLES = 20_000
# An occluded and an unoccluded point are the same surface point within this many pixel footprints.
MAX_MATCH_FOOTPRINTS = 1.0


@dataclass(frozen=True)
class Intensities:
    """Images (N, H, W) in photons × m², before pile-up, with NaN where there is no surface."""

    foreground: Array
    hidden: Array  # Divided by `screen_transmittance` behind the screen, if that is known.
    screen_transmittance: float  # For the round trip, or NaN if it could not be estimated.


def compute_world_points(depth: Array, poses: Array, rays: Array, mask: Array) -> Array:
    """Return the world coordinates (n, 3) of the pixels of `depth` (N, H, W) in `mask`."""
    return np.concatenate(
        [
            (rays[view_mask] * view_depth[view_mask, None]) @ pose[:3, :3].T + pose[:3, 3]
            for view_depth, pose, view_mask in zip(depth, poses, mask, strict=True)
        ]
    )


def compute_intensities(
    foreground: Array,
    hidden: Array,
    poses: Array,
    rays: Array,
    echo_ranges: Array,
    echo_amplitudes: Array,
    tolerance_metres: float,
) -> Intensities:
    """Return the intensities of the depth maps (N, H, W), from the echoes (V, H, W, 2).

    A pixel uses its own echo if that is within `tolerance_metres` of its depth. Any other pixel,
    such as one in a query view, is interpolated from the nearest measured points.
    """
    foreground_values, hidden_values = (
        _match_echoes(depth, echo_ranges, echo_amplitudes, tolerance_metres)
        for depth in (foreground, hidden)
    )
    occluded_mask = hidden > foreground
    # An echo that both layers match is the screen's.
    hidden_values[occluded_mask & (hidden_values == foreground_values)] = np.nan
    transmittance = _estimate_transmittance(hidden_values, hidden, occluded_mask, poses, rays)
    hidden_values[occluded_mask] /= np.nan_to_num(transmittance, nan=1.0)
    for values, depth in ((foreground_values, foreground), (hidden_values, hidden)):
        missing_mask = np.isfinite(depth) & np.isnan(values)
        queries = compute_world_points(depth, poses, rays, missing_mask)
        values[missing_mask] = interpolate_intensity(values, depth, poses, rays, queries)
    return Intensities(foreground_values, hidden_values, transmittance)


def interpolate_intensity(
    intensity: Array, depth: Array, poses: Array, rays: Array, queries: Array
) -> Array:
    """Return the median of the finite `intensity` pixels nearest to the world points `queries`."""
    valid_mask = np.isfinite(intensity) & np.isfinite(depth)
    if not (valid_mask.any() and len(queries)):
        return np.full(len(queries), np.nan, np.float32)
    tree = _build_tree(compute_world_points(depth, poses, rays, valid_mask))
    neighbours = range(1, min(NEIGHBOUR_COUNT, tree.n) + 1)
    indices = tree.query(queries, neighbours, eps=0.5, workers=-1)[1]
    return np.asarray(np.sort(intensity[valid_mask][indices], axis=1)[:, len(neighbours) // 2])


def _build_tree(points: Array) -> KDTree:
    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)


def _match_echoes(depth: Array, ranges: Array, amplitudes: Array, tolerance: float) -> Array:
    """Return amplitude × range² of the echo nearest to `depth`, or NaN if none is in tolerance."""
    errors = np.nan_to_num(abs(ranges - depth[: len(ranges), ..., None]), nan=np.inf)
    nearest = np.take_along_axis(amplitudes * ranges**2, errors.argmin(-1)[..., None], -1)[..., 0]
    values = np.full(depth.shape, np.nan, np.float32)
    values[: len(ranges)] = np.where(errors.min(-1) < tolerance, nearest, np.nan)
    return values


def _estimate_transmittance(
    values: Array, depth: Array, occluded_mask: Array, poses: Array, rays: Array
) -> float:
    """Return the median intensity ratio of points seen both through the screen and directly."""
    direct_mask, occluded_mask = (values > 0) & ~occluded_mask, (values > 0) & occluded_mask
    if min(direct_mask.sum(), occluded_mask.sum(), rays.shape[1] - 1) < 1:
        return float("nan")
    stride = -(-int(occluded_mask.sum()) // MAX_TRANSMITTANCE_SAMPLES)
    queries = compute_world_points(depth, poses, rays, occluded_mask)[::stride]
    pixel_pitch = np.median(np.linalg.norm(np.diff(rays, axis=1), axis=-1))
    max_distance = MAX_MATCH_FOOTPRINTS * pixel_pitch * np.median(depth[occluded_mask])
    tree = _build_tree(compute_world_points(depth, poses, rays, direct_mask))
    distances, indices = tree.query(queries, distance_upper_bound=max_distance)
    match_mask = np.isfinite(distances)
    if match_mask.sum() < MIN_TRANSMITTANCE_SAMPLES:
        return float("nan")
    ratios = values[occluded_mask][::stride][match_mask] / values[direct_mask][indices[match_mask]]
    return min(float(np.median(ratios)), 1.0)
