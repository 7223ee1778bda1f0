"""Augmentations that turn single sweeps into maps, and into other sensors' scan patterns."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from models.array_types import Array
from models.datasets.scans import Scan
from models.runtime.jit import compile_kernel
from models.training.data.transforms import Sector

# Merged sweeps are reduced to centroids at this size, which bounds their cost and changes the
# features of 0.1 m voxels very little.
MERGED_CELL_SIZE_M = 0.05
THINNING_RANGE_M = (0.06, 0.2)
_ROTATION_NOISE_RAD_PER_M = 0.04  # Rotation noise, relative to the translation noise.


def merge_sweeps(
    scans: Sequence[Scan], poses: Sequence[Array], sector: Sector, noise_m: float, rng: Generator
) -> Scan:
    """Merge the points in `sector`. Each of `poses` maps its scan to the output frame.

    Every pose is perturbed with a deviation that is drawn from 0 to `noise_m`.
    """
    deviation = noise_m * rng.random() ** 2
    heading = np.array([np.cos(sector.heading), np.sin(sector.heading)], np.float32)
    min_cosine = float(np.cos(sector.width / 2) if sector.width < 2 * np.pi else -2)
    chunks = []
    for scan, pose in zip(scans, poses, strict=True):
        rotation = Rotation.from_rotvec(rng.normal(0, deviation * _ROTATION_NOISE_RAD_PER_M, 3))
        matrix = rotation.as_matrix() @ pose[:3]
        matrix[:, 3] += rng.normal(0, deviation, 3)
        chunks.append(_transform_sector(scan.table, matrix.astype(np.float32), heading, min_cosine))
    merged = Scan(np.concatenate(chunks, axis=1))
    merged.source_index[:] = -1
    return thin_to_cells(merged, merged.xyz / np.float32(MERGED_CELL_SIZE_M), use_centroids=True)


def thin_to_voxels(scan: Scan, rng: Generator) -> Scan:
    """Simulate a voxel-grid filter of a random size, which keeps centroids or first points."""
    size = np.float32(np.exp(rng.uniform(*np.log(THINNING_RANGE_M))))
    return thin_to_cells(scan, scan.xyz / size, use_centroids=rng.random() < 0.5)


def thin_to_cells(scan: Scan, coordinates: Array, use_centroids: bool) -> Scan:
    """Keep one point per unit cell of the (3, N) `coordinates`, with its first point's label."""
    point_to_cell, first_indices = _group_by_cell(np.ascontiguousarray(coordinates, np.float32))
    result = Scan(scan.table.take(first_indices, axis=1))
    if use_centroids and len(scan):
        counts = np.bincount(point_to_cell)
        for row in range(4):  # The coordinates and the intensity.
            result.table[row] = np.bincount(point_to_cell, scan.table[row]) / counts
    return result


def simulate_push_broom(scan: Scan, rng: Generator) -> Scan:
    """Keep the thin parallel slices of a dense cloud that a moving profile scanner measures."""
    yaw, pitch = rng.normal(0, 0.5), rng.normal(0, 0.3)
    normal = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
    spacing = rng.uniform(0.1, 0.3)
    phase = (normal / spacing).astype(np.float32) @ scan.xyz
    return scan.select_points(phase - np.floor(phase) < 0.05 / spacing)


def simulate_solid_state(scan: Scan, rng: Generator) -> Scan:
    """Resample a dense cloud on a fine angular raster, from a sensor at another height."""
    ranges = scan.compute_range() + np.float32(0.1)
    elevation = np.arctan2(scan.xyz[2] - np.float32(rng.uniform(-1, 0.5)), ranges)
    azimuth_step, elevation_step = np.radians(rng.uniform((0.1, 0.1), (0.35, 0.4)))
    # The third coordinate keeps surfaces at clearly different ranges apart.
    pixels = scan.compute_azimuth() / azimuth_step, elevation / elevation_step, 2 * np.log(ranges)
    return thin_to_cells(scan, np.stack(pixels), use_centroids=False)


def drop_lower_beams(scan: Scan, rng: Generator) -> Scan:
    """Simulate a non-uniform beam layout, which is dense only near the horizon."""
    beams = scan.beam.astype(np.intp)
    elevations = np.bincount(beams, scan.compute_elevation()) / np.bincount(beams).clip(1)
    is_dense = elevations > np.radians(rng.uniform(-9, -3))
    retained_mask = is_dense | (rng.random(len(elevations)) < rng.uniform(0.15, 0.5))
    return scan.select_points(retained_mask[beams])


@compile_kernel(nogil=True)
def _transform_sector(table: Array, matrix: Array, heading: Array, min_cosine: float) -> Array:
    """Apply the (3, 4) `matrix` to a scan's `table`, and return the points in a sector."""
    indices, count = np.empty(table.shape[1], np.int64), 0
    for i in range(table.shape[1]):
        a, b, c = table[0, i], table[1, i], table[2, i]
        x = matrix[0, 0] * a + matrix[0, 1] * b + matrix[0, 2] * c + matrix[0, 3]
        y = matrix[1, 0] * a + matrix[1, 1] * b + matrix[1, 2] * c + matrix[1, 3]
        indices[count] = i
        count += heading[0] * x + heading[1] * y >= min_cosine * np.sqrt(x * x + y * y)
    result = np.empty((len(table), count), np.float32)
    for j in range(count):
        i = indices[j]
        a, b, c = table[0, i], table[1, i], table[2, i]
        for row in range(3):
            offset = matrix[row, 3]
            result[row, j] = matrix[row, 0] * a + matrix[row, 1] * b + matrix[row, 2] * c + offset
        for row in range(3, len(table)):
            result[row, j] = table[row, i]
    return result


@compile_kernel(nogil=True)
def _group_by_cell(coordinates: Array) -> tuple[Array, Array]:
    """Return each point's cell number and each cell's first point, using a hash table."""
    point_count, capacity = coordinates.shape[1], 16
    while capacity < 2 * point_count:
        capacity *= 2
    slot_to_cell = np.empty(capacity, np.int32)
    slot_to_cell[:] = -1
    cell_keys, first_indices = np.empty(point_count, np.int64), np.empty(point_count, np.int64)
    point_to_cell, cell_count = np.empty(point_count, np.int64), 0
    for i in range(point_count):
        key = 0
        for axis in range(3):
            key = key << 21 | int(np.floor(coordinates[axis, i])) & 0x1FFFFF
        slot = ((key ^ key >> 29) * 0x2545F4914F6CDD1D >> 32) & capacity - 1
        while slot_to_cell[slot] >= 0 and cell_keys[slot_to_cell[slot]] != key:
            slot = slot + 1 & capacity - 1
        if slot_to_cell[slot] < 0:
            slot_to_cell[slot], cell_keys[cell_count] = cell_count, key
            first_indices[cell_count] = i
            cell_count += 1
        point_to_cell[i] = slot_to_cell[slot]
    return point_to_cell, first_indices[:cell_count]
