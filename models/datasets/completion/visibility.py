"""Free-space estimation: the voxels of the completion grid that a sweep observed as empty.

A voxel is free if the rays in its direction end beyond it. Rays are binned by azimuth and slope
into a range image, and each pixel stores the minimum range, so ambiguous voxels stay unobserved.
"""

import numpy as np

from models.array_types import Array
from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_VOXEL_SIZE_M
from models.runtime.jit import compile_kernel

COLUMN_COUNT = 720
ROW_COUNT, MAX_SLOPE = 400, 2.0  # The rows cover slopes from -MAX_SLOPE to MAX_SLOPE.
FILL_RADIUS = 2  # A column without rays is filled from the columns within this distance.
_COLUMNS_PER_RADIAN = COLUMN_COUNT / (2 * np.pi)
_ROWS_PER_SLOPE = ROW_COUNT / (2 * MAX_SLOPE)


def mark_free_space(free_mask: Array, origin: Array, rays: Array, top_beam_mask: Array) -> None:
    """Set the voxels of `free_mask` that the (3, N) `rays` from `origin` pass through."""
    ranges = np.sqrt(rays[0] ** 2 + rays[1] ** 2).clip(1e-3)
    azimuth = np.arctan2(rays[1], rays[0]) + np.pi
    columns = (azimuth * _COLUMNS_PER_RADIAN).astype(np.int64) % COLUMN_COUNT
    rows = ((rays[2] / ranges + MAX_SLOPE) * _ROWS_PER_SLOPE).clip(0, ROW_COUNT - 1)
    range_image = _build_range_image(columns, rows.astype(np.int64), ranges, top_beam_mask)
    first_centre = np.array(GRID_ORIGIN_M) + GRID_VOXEL_SIZE_M / 2 - origin
    _mark_free_voxels(free_mask, first_centre, range_image)


@compile_kernel(nogil=True)
def _build_range_image(columns: Array, rows: Array, ranges: Array, top_beam_mask: Array) -> Array:
    """Return (COLUMN_COUNT, ROW_COUNT) horizontal ranges up to which space is known to be free."""
    image = np.full((COLUMN_COUNT, ROW_COUNT), np.inf, np.float32)
    has_rays, has_top_beam = np.zeros(COLUMN_COUNT, np.bool_), np.zeros(COLUMN_COUNT, np.bool_)
    for ray, column in enumerate(columns):
        image[column, rows[ray]] = min(image[column, rows[ray]], ranges[ray])
        has_rays[column] = True
        has_top_beam[column] |= top_beam_mask[ray]
    for column in np.flatnonzero(has_rays):
        line = image[column]
        measured_rows = np.flatnonzero(line < np.inf)
        for index in range(len(measured_rows) - 1):
            below, above = measured_rows[index], measured_rows[index + 1]
            line[below + 1 : above] = min(line[below], line[above])
        # A surface that the top beam hit may extend upwards. Space above any other is free.
        lowest, highest = measured_rows[0], measured_rows[-1]
        if has_top_beam[column]:
            line[highest:] = line[highest]
        # Below the lowest ray, space is free down to the height of that ray's return.
        for row in range(lowest):
            horizon = ROW_COUNT / 2
            line[row] = line[lowest] * max(horizon - lowest - 1, 0) / max(horizon - row, 1)
    for column in np.flatnonzero(~has_rays):
        neighbours = np.arange(column - FILL_RADIUS, column + FILL_RADIUS + 1) % COLUMN_COUNT
        if not has_rays[neighbours].any():
            image[column] = 0
        for neighbour in neighbours[has_rays[neighbours]]:
            image[column] = np.minimum(image[column], image[neighbour])
    return image


@compile_kernel(nogil=True, error_model="numpy")
def _mark_free_voxels(free_mask: Array, first_centre: Array, range_image: Array) -> None:
    """`first_centre` is the centre of voxel (0, 0, 0), relative to the sensor."""
    for i in range(free_mask.shape[0]):
        for j in range(free_mask.shape[1]):
            x = first_centre[0] + i * GRID_VOXEL_SIZE_M
            y = first_centre[1] + j * GRID_VOXEL_SIZE_M
            distance = max(np.sqrt(x * x + y * y), 1e-3)
            line = range_image[int((np.arctan2(y, x) + np.pi) * _COLUMNS_PER_RADIAN) % COLUMN_COUNT]
            first_row = (first_centre[2] / distance + MAX_SLOPE) * _ROWS_PER_SLOPE
            row_step = GRID_VOXEL_SIZE_M / distance * _ROWS_PER_SLOPE
            for k in range(free_mask.shape[2]):
                row = int(min(max(first_row + k * row_step, 0), ROW_COUNT - 1))
                free_mask[i, j, k] |= line[row] > distance + GRID_VOXEL_SIZE_M / 2
