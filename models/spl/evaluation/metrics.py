"""Range error, Chamfer distance and F1 score between depth maps from the same poses."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from models.array_types import Array

MISSING_SURFACE_ERROR_METRES = 2.0  # The range error of a pixel without a reconstructed surface.


@dataclass(frozen=True)
class DepthMetrics:
    """The metrics of one region. The field names are the JSON keys of `echosweep compare`."""

    pixels: int  # The number of evaluated pixels.
    coverage: float  # The fraction of those pixels that have a reconstructed surface.
    l1: float  # The mean absolute range error, in metres.
    cd: float | None  # Chamfer distance: the mean of both directed mean distances, in metres.
    precision: float
    recall: float
    f1: float


def compute_depth_metrics(
    predicted: Array, reference: Array, origins: Array, directions: Array, threshold_metres: float
) -> DepthMetrics:
    """Compare the ranges `predicted` (N,), which may contain NaN, with `reference` (N,).

    `origins` and `directions` (N, 3) are the pixels' rays in the world frame. A point counts
    towards precision or recall if the other cloud has a point within `threshold_metres`.
    """
    surface_mask = np.isfinite(predicted)
    errors = np.where(surface_mask, abs(predicted - reference), MISSING_SURFACE_ERROR_METRES)
    l1 = float(errors.mean())
    if not surface_mask.any():
        return DepthMetrics(len(reference), 0.0, l1, None, 0.0, 0.0, 0.0)
    predicted_points = (origins + predicted[:, None] * directions)[surface_mask]
    reference_points = origins + reference[:, None] * directions
    to_reference = _compute_nearest_distances(predicted_points, reference_points)
    to_predicted = _compute_nearest_distances(reference_points, predicted_points)
    precision = float((to_reference < threshold_metres).mean())
    recall = float((to_predicted < threshold_metres).mean())
    return DepthMetrics(
        pixels=len(reference),
        coverage=float(surface_mask.mean()),
        l1=l1,
        cd=float(to_reference.mean() + to_predicted.mean()) / 2,
        precision=precision,
        recall=recall,
        f1=2 * precision * recall / (precision + recall) if precision else 0.0,
    )


def _compute_nearest_distances(queries: Array, points: Array) -> Array:
    # A balanced, compact tree is slow to build, and slow for queries far from the surface.
    tree = KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
    return np.asarray(tree.query(queries, workers=-1)[0])
