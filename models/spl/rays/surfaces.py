"""Surface geometry of one range image: normals, local planes and hole interpolation."""

import numpy as np
from scipy import ndimage

from models.array_types import Array
from models.spl.rays.neighbourhood import (
    AXIS_OFFSETS,
    compute_differences,
    compute_gradients,
    shift_image,
)

MAX_SURFACE_SLOPE = 10  # change in log range per radian; a steeper one is a discontinuity


def compute_ray_differentials(rays: Array) -> Array:
    """Return the change (H,W,2,3) in the direction of `rays` (H,W,3) per row and per column."""
    differentials = []
    for offset in AXIS_OFFSETS:
        forward, backward = compute_differences(rays, *offset)
        # Use the shorter difference, because a dead neighbour has no valid direction.
        is_longer = np.linalg.norm(forward, axis=-1) > np.linalg.norm(backward, axis=-1)
        differentials.append(np.where(is_longer[..., None] | np.isnan(forward), backward, forward))
    return np.asarray(np.nan_to_num(np.stack(differentials, -2)))


def compute_normals(ranges: Array, rays: Array) -> Array:
    """Return the unit surface normals (H,W,3) of the range image `ranges`."""
    differentials = compute_ray_differentials(rays)
    gradients = compute_gradients(1 / ranges) * ranges[..., None]
    tangents = (differentials[..., axis, :] - rays * gradients[..., axis, None] for axis in (0, 1))
    return _normalise_vectors(np.cross(*tangents))


class LocalPlanes:
    """Planes fitted to the interior of an image region, and extrapolated to every pixel.

    The interior is `region_mask` eroded by `margin` pixels. Each pixel takes the plane of the
    `window_size` square around the nearest interior pixel.
    """

    def __init__(self, region_mask: Array, points: Array, margin: int, window_size: int) -> None:
        self.interior_mask = ndimage.binary_erosion(region_mask, iterations=margin)
        self.window_size = window_size
        self.is_empty = not self.interior_mask.any()
        self.nearest_indices = tuple(
            ndimage.distance_transform_edt(
                ~self.interior_mask, return_distances=False, return_indices=True
            )
        )
        row_tangent, column_tangent = (
            self.compute_mean(shift_image(points, row, column) - shift_image(points, -row, -column))
            for row, column in AXIS_OFFSETS
        )
        self.centre = self.compute_mean(points)
        self.normal = _normalise_vectors(np.cross(row_tangent, column_tangent))

    def compute_mean(self, values: Array) -> Array:
        """Average `values` (H,W,C) over the interior pixels in the window of each pixel."""
        masked = np.where(self.interior_mask[..., None], values, 0)
        filtered = ndimage.uniform_filter(masked, self.window_size, axes=(0, 1))
        coverage = ndimage.uniform_filter(self.interior_mask * 1.0, self.window_size).clip(1e-6)
        return np.asarray((filtered / coverage[..., None])[self.nearest_indices])

    def intersect_rays(self, rays: Array) -> Array:
        """Return the range at which each of `rays` intersects its plane, or NaN if parallel."""
        cosine = compute_dot_products(rays, self.normal)
        distance = compute_dot_products(self.centre, self.normal)
        return np.asarray(distance / np.where(cosine == 0, np.nan, cosine))


def compute_dot_products(left: Array, right: Array) -> Array:
    """Return the dot products of `left` and `right` along the last axis."""
    return np.asarray(np.einsum("...i,...i", left, right))


def _normalise_vectors(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-20))


def interpolate_holes(
    ranges: Array, errors: Array, hole_mask: Array, rays: Array
) -> tuple[Array, Array]:
    """Return ranges and errors for the small holes in `hole_mask`, and NaN for all other pixels.

    Inverse range is interpolated along the row or the column, whichever gives the smaller error.
    """
    result, min_error = np.full_like(ranges, np.nan), np.full_like(ranges, np.inf)
    for axis, size in enumerate(ranges.shape):
        index = np.indices(ranges.shape)[axis]
        start = np.maximum.accumulate(np.where(hole_mask, 0, index), axis)
        end = np.minimum.accumulate(np.flip(np.where(hole_mask, size - 1, index), axis), axis)
        end = np.flip(end, axis)
        start_range, end_range = (np.take_along_axis(ranges, i, axis) for i in (start, end))
        start_ray, end_ray = (np.take_along_axis(rays, i[..., None], axis) for i in (start, end))
        angle = np.linalg.norm(start_ray - end_ray, axis=-1)
        error = np.take_along_axis(errors, start, axis) + 0.1 * abs(start_range - end_range)
        error = error + 0.05 * angle * start_range
        update_mask = hole_mask & (end - start <= max(size / 8, 4)) & (error < min_error)
        # Across a discontinuity, use the range of the nearer end.
        fraction = (index - start) / (end - start).clip(1)
        discontinuity_mask = abs(np.log(start_range / end_range)) > MAX_SURFACE_SLOPE * angle
        fraction = np.where(discontinuity_mask, fraction.round(), fraction)
        interpolated = 1 / ((1 - fraction) / start_range + fraction / end_range)
        result[update_mask], min_error[update_mask] = interpolated[update_mask], error[update_mask]
    return result, np.where(np.isfinite(min_error), min_error, np.nan)
