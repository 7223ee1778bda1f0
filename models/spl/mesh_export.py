"""Fuses depth maps into one triangle mesh.

Each 2 × 2 block of pixels is an oriented surface element. The elements define a signed distance on
a sparse grid, as the weighted mean of the distances to their planes, and surface nets extract its
zero level set. Overlapping views therefore produce one surface, which stays open where no view
observed the scene.
"""

import itertools
from pathlib import Path

import numpy as np

from models.array_types import Array

# A block seen at a more grazing angle is assumed to span a depth discontinuity.
MIN_INCIDENCE_COSINE = 0.15
VOXEL_SIZE_PERCENTILE = 90  # Of the element sizes, so that few elements are sparser than the grid.
MAX_GRID_SIZE = 2**20  # Nodes per axis, so that a flat node index fits in int64.
KERNEL_SIGMA_VOXELS = 0.7
MIN_EDGE_WEIGHT = 0.5  # Limits extrapolation beyond the elements to less than a voxel.


def build_mesh(depth: Array, poses: Array, rays: Array) -> tuple[Array, Array]:
    """Return the vertices (n, 3) and triangles (m, 3) of the depth maps `depth` (N, H, W).

    The triangles are counter-clockwise as seen from the sensor's side.
    """
    views = [_compute_surface_elements(*view, rays) for view in zip(depth, poses, strict=True)]
    points, normals, sizes = (np.concatenate(arrays) for arrays in zip(*views, strict=True))
    if not len(points):
        return np.empty((0, 3)), np.empty((0, 3), np.int64)
    voxel_size = max(
        np.percentile(sizes, VOXEL_SIZE_PERCENTILE), np.ptp(points, axis=0).max() / MAX_GRID_SIZE
    )
    origin = points.min(0) - 3 * voxel_size
    points = (points - origin) / voxel_size
    grid_shape = np.ceil(points.max(0)).astype(np.int64) + 4
    strides = np.array([grid_shape[1] * grid_shape[2], grid_shape[2], 1])
    nodes, distances, weights = _compute_signed_distances(points, normals, strides)
    vertices, triangles = _extract_surface(nodes, distances, weights, grid_shape, strides)
    return origin + vertices * voxel_size, triangles


def write_mesh(
    path: Path, vertices: Array, triangles: Array, coordinate_dtype: str, comment: str
) -> None:
    """Write a binary PLY mesh. plyfile writes list properties one face at a time, which is slow."""
    coordinate_type = "double" if np.dtype(coordinate_dtype).itemsize == 8 else "float"
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {comment}",
        f"element vertex {len(vertices)}",
        *(f"property {coordinate_type} {axis}" for axis in "xyz"),
        f"element face {len(triangles)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    faces = np.empty(len(triangles), [("size", "u1"), ("indices", "<i4", 3)])
    faces["size"], faces["indices"] = 3, triangles
    with path.open("wb") as file:
        file.write("\n".join(header).encode())
        file.write(vertices.astype(coordinate_dtype).tobytes())
        file.write(faces.tobytes())


def _compute_surface_elements(depth: Array, pose: Array, rays: Array) -> tuple[Array, Array, Array]:
    """Return the world centre, the sensor-facing normal and the side length of each pixel block."""
    points = rays * depth[..., None]
    centres = (points[:-1, :-1] + points[1:, 1:] + points[:-1, 1:] + points[1:, :-1]) / 4
    normals = np.cross(points[1:, 1:] - points[:-1, :-1], points[:-1, 1:] - points[1:, :-1])
    double_areas = np.linalg.norm(normals, axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = (normals * centres).sum(-1) / (double_areas * np.linalg.norm(centres, axis=-1))
    valid_mask = abs(cosines) > MIN_INCIDENCE_COSINE
    double_areas = double_areas[valid_mask]
    normals = normals[valid_mask] * (-np.sign(cosines[valid_mask]) / double_areas)[:, None]
    rotation = pose[:3, :3].T
    return (
        centres[valid_mask] @ rotation + pose[:3, 3],
        normals @ rotation,
        (double_areas / 2) ** 0.5,
    )


def _sum_by_key(keys: Array, columns: Array) -> tuple[Array, Array]:
    """Return the sorted unique `keys` (n), and the sums of `columns` (k, n) for each of them."""
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    return unique_keys, np.array([np.bincount(inverse, column) for column in columns])


def _compute_signed_distances(
    points: Array, normals: Array, strides: Array
) -> tuple[Array, Array, Array]:
    """Return the sorted flat indices of the nodes near `points`, their distances and weights."""
    nearest_nodes = np.rint(points)
    offsets = points - nearest_nodes
    # Averaging the elements of each voxel first makes the cost independent of the view count.
    voxels, sums = _sum_by_key(
        nearest_nodes.astype(np.int64) @ strides,
        np.vstack([offsets.T, normals.T, (offsets * normals).sum(1), np.ones(len(points))]),
    )
    means = sums / sums[7]
    offsets, normals, plane_offsets = means[:3].T, means[3:6].T, means[6]
    shifts = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
    squared_distances = (shifts**2).sum(1)[:, None] - 2 * shifts @ offsets.T + (offsets**2).sum(1)
    weights = np.exp(-squared_distances / (2 * KERNEL_SIGMA_VOXELS**2))
    weighted_distances = weights * (shifts @ normals.T - plane_offsets)
    nodes, (distance_sums, weight_sums) = _sum_by_key(
        ((shifts @ strides)[:, None] + voxels).ravel(),
        np.stack([weighted_distances.ravel(), weights.ravel()]),
    )
    return nodes, distance_sums / weight_sums, weight_sums


def _extract_surface(
    nodes: Array, distances: Array, weights: Array, grid_shape: Array, strides: Array
) -> tuple[Array, Array]:
    """Return a quad, as two triangles, for each grid edge on which `distances` changes sign.

    The quad joins the four cells around the edge. A cell's vertex is the mean of its crossings.
    """
    quads, crossings = [], []
    for axis, stride in enumerate(strides):
        ends = np.searchsorted(nodes, nodes + stride).clip(max=len(nodes) - 1)
        edge_mask = (nodes[ends] == nodes + stride) & ((distances < 0) != (distances[ends] < 0))
        edge_mask &= np.maximum(weights, weights[ends]) > MIN_EDGE_WEIGHT
        start_values, end_values = distances[edge_mask], distances[ends[edge_mask]]
        crossing = np.array(np.unravel_index(nodes[edge_mask], tuple(grid_shape)), np.float64)
        crossing[axis] += start_values / (start_values - end_values)
        u, v = strides[(axis + 1) % 3], strides[(axis + 2) % 3]
        cells = nodes[edge_mask, None] - np.array([u + v, v, 0, u])
        quads.append(np.where((start_values < 0)[:, None], cells, cells[:, ::-1]))
        crossings.append(crossing.repeat(4, axis=1))
    indices = np.unique(np.concatenate(quads).ravel(), return_inverse=True)[1]
    sums = np.array([np.bincount(indices, column) for column in np.hstack(crossings)])
    triangles = indices.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return (sums / np.bincount(indices)).T, triangles
