"""Synthetic kerbs, which counter the bias that ground near a vehicle's sensor is always road."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from models.array_types import Array
from models.datasets.scans import Scan

MIN_ROAD_POINTS = 200
HEIGHT_RANGE_M, WIDTH_RANGE_M = (0.03, 0.16), (1.5, 10.0)


def raise_sidewalk(scan: Scan, full_scan: Scan, class_names: Sequence[str], rng: Generator) -> Scan:
    """Convert a strip of road in `scan`, a subset of `full_scan`, to a raised sidewalk.

    The scan is returned unchanged unless `class_names` includes "road" and "sidewalk".
    """
    if not {"road", "sidewalk"} <= set(class_names):
        return scan
    road = class_names.index("road")
    indices = np.flatnonzero((scan.label == road) & (scan.xyz[2] < -0.5))
    if len(indices) < MIN_ROAD_POINTS:
        return scan
    xyz = scan.xyz[:, indices]
    # The strip is mostly parallel to the road, and extends away from the sensor.
    x, y = np.linalg.eigh(np.cov(full_scan.xyz[:2, full_scan.label == road][:, ::16]))[1][:, 0]
    angle = np.arctan2(y, x) + rng.normal(0, rng.choice((0.1, 0.8)))
    origin, normal = xyz[:2, rng.integers(len(indices))], np.array([np.cos(angle), np.sin(angle)])
    normal *= np.sign(normal @ origin)
    curvature, width = rng.choice((0, 1)) * rng.uniform(0, 0.08), rng.uniform(*WIDTH_RANGE_M)

    def compute_signed_distance(points: Array) -> Array:
        """Return the distance to the strip's nearer edge, which is positive inside the strip."""
        offset = points[:2] - origin[:, None]
        tangential = normal[0] * offset[1] - normal[1] * offset[0]
        lateral = normal @ offset - curvature * tangential**2
        return np.asarray(np.minimum(lateral, width - lateral))

    # A ray that hits the strip is shortened, and ends on its top surface or on its kerb.
    top_scale = 1 + rng.uniform(*HEIGHT_RANGE_M) / xyz[2]
    at_top, at_road = compute_signed_distance(xyz * top_scale), compute_signed_distance(xyz)
    hit_mask = (at_top > 0) | (at_road > 0)
    if not 0 < hit_mask.mean() < 0.75:  # A sidewalk is identifiable only beside a road.
        return scan
    kerb_fraction = np.where(at_top > 0, 0, at_top / np.minimum(at_top - at_road, -1e-9))
    result, indices = scan.copy(), indices[hit_mask]
    result.xyz[:, indices] = (xyz * (top_scale + (1 - top_scale) * kerb_fraction))[:, hit_mask]
    result.label[indices] = class_names.index("sidewalk")
    # Clipping the intensity removes the road markings.
    intensity = np.minimum(scan.intensity[indices], 1.5 * np.median(scan.intensity[indices]))
    result.intensity[indices] = (intensity * rng.lognormal(0.1, 0.15)).clip(0, 1)
    return result
