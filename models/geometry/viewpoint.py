"""Measurements of a sweep relative to its sensor. Coordinates are (N, 3) metres, with z up."""

import numpy as np

from models.array_types import Array

_GROUND_CELL_SIZE_M = 2.0
_GROUND_RADIUS_M = 15.0
_PIXEL_SIZE_RAD = np.radians(0.5)


def estimate_ground_z(xyz: Array) -> float:
    """Return the median of the lowest point of each 2 m column near the origin."""
    ranges = np.hypot(xyz[:, 0], xyz[:, 1])
    x, y, z = xyz[ranges <= max(_GROUND_RADIUS_M, np.quantile(ranges, 0.3))].T
    return float(
        np.median(_compute_cell_minima(x / _GROUND_CELL_SIZE_M, y / _GROUND_CELL_SIZE_M, z)[0])
    )


def measure_occluded_fraction(xyz: Array, sensor_z: float) -> float:
    """Return the fraction of points far behind another one, as seen from (0, 0, `sensor_z`).

    It is near 0 for one sweep, and larger for a cloud that was measured from several positions.
    """
    x, y, z = xyz.T
    ranges = np.hypot(x, y)
    azimuth, elevation = np.arctan2(y, x), np.arctan2(z - sensor_z, ranges)
    minima, pixels = _compute_cell_minima(
        azimuth / _PIXEL_SIZE_RAD, elevation / _PIXEL_SIZE_RAD, ranges
    )
    return float(np.mean(ranges > 1.5 * minima[pixels] + 2))


def _compute_cell_minima(u: Array, v: Array, values: Array) -> tuple[Array, Array]:
    """Return the minimum of `values` in each occupied unit cell, and each point's cell."""
    keys = np.floor(u, dtype=np.float64) * 2**24 + np.floor(v)
    cells, point_to_cell = np.unique(keys, return_inverse=True)
    minima = np.full(len(cells), np.inf, values.dtype)
    np.minimum.at(minima, point_to_cell, values)
    return minima, point_to_cell
