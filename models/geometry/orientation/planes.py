"""Planes that may be the ground. Points are (3, N) float32 in metres."""

from typing import NamedTuple

import numpy as np

from models.array_types import Array
from models.runtime.jit import compile_kernel

INLIER_DISTANCE_M = 0.12
_FIT_POINT_COUNT = 1024
_TRIPLE_COUNT = 512
_MIN_SEPARATION_COSINE = np.cos(np.radians(15))


class Plane(NamedTuple):
    """The points p with normal · p = offset. The normal is the side that would be up."""

    normal: Array
    offset: float

    def flip(self) -> "Plane":
        return Plane(-self.normal, -self.offset)


def fit_level_plane(points: Array, up: Array) -> Plane:
    """Fit a plane to the densest layer in the lower half of `points`, along unit vector `up`."""
    points = points[:, :_FIT_POINT_COUNT].copy()
    heights = np.sort(up @ points)[: points.shape[1] // 2]
    span = len(heights) // 4
    start = np.argmin(heights[span:] - heights[:-span])
    return _refine_plane(points, Plane(up, heights[start + span // 2]))


def find_planes(points: Array, max_count: int = 4) -> list[Plane]:
    """Return the planes with the most inliers, one for each direction, by RANSAC."""
    points = points[:, :_FIT_POINT_COUNT].copy()
    normals, anchors = _sample_triples(points)
    offsets = (normals * anchors).sum(axis=1)
    inlier_counts = _count_inliers(points, normals, offsets)
    planes: list[Plane] = []
    while len(planes) < max_count and inlier_counts.max(initial=0) > points.shape[1] / 50:
        best = np.argmax(inlier_counts)
        planes.append(_refine_plane(points, Plane(normals[best], offsets[best])))
        for normal in normals[best], planes[-1].normal:
            inlier_counts[np.abs(normals @ normal) > _MIN_SEPARATION_COSINE] = 0
    return planes


def count_plane_inliers(points: Array, planes: list[Plane]) -> Array:
    normals, offsets = (np.array(values, np.float32) for values in zip(*planes, strict=True))
    return _count_inliers(np.ascontiguousarray(points), normals, offsets)


def measure_wall_support(points: Array, up_candidates: Array) -> Array:
    """For each row of `up_candidates`, return the fraction of `points` on surfaces along it."""
    from scipy.spatial import KDTree

    _, neighbours = KDTree(points.T).query(points.T[:2048], k=min(24, points.shape[1]))
    patches = points.T[neighbours]
    patches -= patches.mean(axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(np.einsum("nki,nkj->nij", patches, patches))
    is_planar = (variances[:, 0] < 0.03 * variances[:, 1]) & (
        variances[:, 1] > 0.1 * variances[:, 2]
    )
    sines = directions[is_planar, :, 0] @ up_candidates.T
    support: Array = np.exp(-0.5 * (sines / np.radians(2)) ** 2).sum(axis=0) / len(patches)
    return support


def _sample_triples(points: Array) -> tuple[Array, Array]:
    """Return the unit normal and one point of planes through three nearby points each."""
    indices = np.random.default_rng(0).integers(points.shape[1], size=(_TRIPLE_COUNT, 9))
    anchors = points.T[indices[:, 0]]
    steps = points.T[indices[:, 1:]] - anchors[:, None]
    nearest = np.argsort((steps**2).sum(axis=2), axis=1)
    rows = np.arange(_TRIPLE_COUNT)
    normals = np.cross(steps[rows, nearest[:, 0]], steps[rows, nearest[:, 1]])
    lengths = np.linalg.norm(normals, axis=1)
    is_valid = lengths > 1e-6
    return normals[is_valid] / lengths[is_valid, None], anchors[is_valid]


def _refine_plane(points: Array, plane: Plane) -> Plane:
    """Run iteratively reweighted least squares from `plane`, with a narrowing Gaussian weight."""
    normal, offset = plane.normal.astype(np.float64), float(plane.offset)
    for width_m in 2 * INLIER_DISTANCE_M, *[INLIER_DISTANCE_M] * 3:
        moments = _sum_weighted_moments(points, normal, offset, width_m)
        centroid = moments[:3, 3] / moments[3, 3]
        refined = np.linalg.eigh(moments[:3, :3] - centroid[:, None] * moments[3, :3])[1][:, 0]
        normal = refined * (1 if refined @ normal >= 0 else -1)
        offset = float(normal @ centroid)
    return Plane(normal, offset)


@compile_kernel(nogil=True, fastmath=True)
def _count_inliers(points: Array, normals: Array, offsets: Array) -> Array:
    counts = np.empty(len(normals), np.int64)
    x, y, z = points[0], points[1], points[2]
    for plane in range(len(normals)):
        a, b, c, count = normals[plane, 0], normals[plane, 1], normals[plane, 2], 0
        for i in range(len(x)):
            distance = a * x[i] + b * y[i] + c * z[i] - offsets[plane]
            count += abs(distance) < np.float32(INLIER_DISTANCE_M)
        counts[plane] = count
    return counts


@compile_kernel(nogil=True, fastmath=True)
def _sum_weighted_moments(points: Array, normal: Array, offset: float, width_m: float) -> Array:
    """Return Σ w · p pᵀ over homogeneous points p, with w Gaussian in the distance to the plane."""
    moments = np.zeros((4, 4))
    for i in range(points.shape[1]):
        p = np.float64(points[0, i]), np.float64(points[1, i]), np.float64(points[2, i]), 1.0
        distance = (normal[0] * p[0] + normal[1] * p[1] + normal[2] * p[2] - offset) / width_m
        weight = np.exp(-0.5 * min(distance**2, 40.0))
        for row in range(4):
            for column in range(4):
                moments[row, column] += weight * p[row] * p[column]
    return moments
