"""The part of a cloud that the network sees, under one hypothesis of the unit and the ground."""

from functools import cache
from typing import NamedTuple

import numpy as np

from models.array_types import Array
from models.geometry.orientation.planes import Plane
from models.geometry.sampling import sample_rows
from models.runtime.jit import compile_kernel

GRID_SIZE = 64
CELL_SIZE_M = 0.5
WINDOW_RADIUS_M = 20.0
# The boundaries between a raster's 16 channels, in metres above the plane.
HEIGHT_EDGES_M = (-4, -1.5, -0.5, -0.15, 0.15, 0.45, 0.8, 1.2, 1.7, 2.3, 3.2, 4.5, 6.5, 9, 13)
MAX_WINDOW_POINTS = 8192
MIN_WINDOW_POINTS = 300
MIN_SPREAD_M = 0.7  # the root mean square distance from the mean
_HEIGHT_STEP_M = 0.05


class Window(NamedTuple):
    points: Array  # (3, M) float32 in metres from the centre, in quasi-random order
    fraction: float  # of the cloud's points that are within the window's radius


class WindowSampler:
    """Cuts windows around one central point of `xyz` (N, 3), whose coordinates are finite."""

    def __init__(self, xyz: Array, centre_rank: float = 0) -> None:
        """Take the point whose distance from the median has the quantile `centre_rank`."""
        self._xyz = xyz
        sample = sample_rows(xyz, MAX_WINDOW_POINTS).T
        probe = sample[:, :512].astype(np.float64)
        median = np.sort(probe)[:, probe.shape[1] // 2, None]
        order = np.argsort(np.abs(probe - median).sum(axis=0))
        self._centre = sample[:, order[int(centre_rank * (len(order) - 1))]]
        self._sample = self._subtract_centre(sample)

    def cut_window(self, metres_per_unit: float) -> Window | None:
        """Return the window for a unit, or None if it has too few points or too small a spread."""
        radius, points = WINDOW_RADIUS_M / metres_per_unit, self._sample
        is_inside = np.einsum("kn,kn->n", points, points) < radius**2
        if is_inside.mean() < 0.5 and len(self._xyz) > MAX_WINDOW_POINTS:
            # A larger sample keeps a map's window as dense as a sweep's.
            row_count = int(MAX_WINDOW_POINTS / max(is_inside.mean(), 1 / 256))
            points = self._subtract_centre(sample_rows(self._xyz, row_count).T)
            is_inside = np.einsum("kn,kn->n", points, points) < radius**2
        points = points.compress(is_inside, axis=1)[:, :MAX_WINDOW_POINTS]
        points *= np.float32(metres_per_unit)
        if points.shape[1] < MIN_WINDOW_POINTS or points.var(axis=1).sum() < MIN_SPREAD_M**2:
            return None
        return Window(points, float(is_inside.mean()))

    def _subtract_centre(self, points: Array) -> Array:
        offsets: Array = np.subtract(points, self._centre[:, None], order="C")
        return offsets.clip(-1e15, 1e15).astype(np.float32, copy=False)


def rasterise_window(points: Array, plane: Plane) -> Array:
    """Return the (GRID_SIZE, GRID_SIZE, 16) occupancy of `points` (3, M) by height over `plane`."""
    x_axis = np.eye(3)[np.argmin(np.abs(plane.normal))]
    x_axis -= (x_axis @ plane.normal) * plane.normal
    x_axis /= np.linalg.norm(x_axis)
    axes = np.array([x_axis, np.cross(plane.normal, x_axis), plane.normal])
    raster = np.zeros((GRID_SIZE, GRID_SIZE, len(HEIGHT_EDGES_M) + 1), bool)
    _mark_cells(np.ascontiguousarray(points), axes, plane.offset, _get_height_channels(), raster)
    return raster


@compile_kernel(nogil=True)
def _mark_cells(points: Array, axes: Array, offset: float, channels: Array, raster: Array) -> None:
    for i in range(points.shape[1]):
        x, y, z = points[0, i], points[1, i], points[2, i]
        row = (axes[0, 0] * x + axes[0, 1] * y + axes[0, 2] * z) / CELL_SIZE_M + GRID_SIZE / 2
        column = (axes[1, 0] * x + axes[1, 1] * y + axes[1, 2] * z) / CELL_SIZE_M + GRID_SIZE / 2
        if 0 <= row < GRID_SIZE and 0 <= column < GRID_SIZE:
            height = axes[2, 0] * x + axes[2, 1] * y + axes[2, 2] * z - offset
            step = min(max(int((height + WINDOW_RADIUS_M) / _HEIGHT_STEP_M), 0), len(channels) - 1)
            raster[int(row), int(column), channels[step]] = True


@cache
def _get_height_channels() -> Array:
    heights = np.arange(-WINDOW_RADIUS_M, WINDOW_RADIUS_M, _HEIGHT_STEP_M) + _HEIGHT_STEP_M / 2
    return np.searchsorted(HEIGHT_EDGES_M, heights)
