"""Outlier-robust estimates of a cloud's extent and orientation, computed from a subsample."""

from dataclasses import dataclass

import numpy as np

from models.array_types import Array
from models.clouds.point_cloud import subsample_rows
from models.errors import InputError

MIN_POINTS = 32


@dataclass(frozen=True)
class CloudGeometry:
    centre: Array  # (3,) The median of each coordinate.
    extent: Array  # (3,) The distance from the 1st to the 99th percentile.
    median_range: float  # The median distance from the origin.
    normal: Array | None  # (3,) The normal of the dominant plane, if the cloud is nearly planar.
    is_inverted: bool  # Whether the structures lie below the ground plane.

    @property
    def is_sensor_centred(self) -> bool:
        """Whether the cloud surrounds the origin, as in a sensor frame and unlike a map frame."""
        return bool(np.linalg.norm(self.centre) < self.extent.max())


def rotate_to_z_up(xyz: Array, up: tuple[float, ...]) -> Array:
    """Apply the minimal rotation that maps `up` to +z. It is exact if `up` is a coordinate axis."""
    x, y, z = np.array(up) / np.linalg.norm(up)
    if z == 1:
        return xyz
    if z < -1 + 1e-12:
        rotation = np.diag([1.0, -1.0, -1.0])
    else:
        skew = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
        rotation = np.eye(3) + skew + skew @ skew / (1 + z)
    rotated: Array = xyz @ rotation.T.astype(xyz.dtype)
    return rotated


def measure_geometry(xyz: Array) -> CloudGeometry | None:
    """Return the geometry of `xyz` (N, 3), or None if N is below `MIN_POINTS`."""
    if len(xyz) < MIN_POINTS:
        return None
    points = np.ascontiguousarray(subsample_rows(xyz, 2048).T, np.float64)
    count = points.shape[1]
    lower, centre, upper = np.sort(points)[:, [count // 100 + 1, count // 2, -2 - count // 100]].T
    ranges = np.sort(np.sqrt((points**2).sum(axis=0)))
    inliers = points[:, ((points >= lower[:, None]) & (points <= upper[:, None])).all(axis=0)]
    variances, directions = np.linalg.eigh(np.cov(inliers))
    is_planar = variances[0] < 0.1 * variances[1]
    # The ground is the densest layer along the normal, and nearly all other points are above it.
    heights = np.sort(directions[:, 0] * np.sign(directions[2, 0]) @ inliers)
    window = len(heights) // 4
    densest_start = int(np.argmin(heights[window:] - heights[:-window]))
    ground_height = heights[densest_start + window // 2]
    fraction_above = np.mean(heights > ground_height + 1)
    fraction_below = np.mean(heights < ground_height - 1)
    return CloudGeometry(
        centre=centre,
        extent=upper - lower,
        median_range=float(ranges[count // 2]),
        normal=directions[:, 0] if is_planar else None,
        is_inverted=bool(fraction_below > 0.1 and fraction_above < 0.005),
    )


def reject_degrees(geometry: CloudGeometry) -> None:
    """Reject a cloud whose geometry indicates that x and y are longitude and latitude."""
    xy_extent, z_extent = geometry.extent[:2].max(), geometry.extent[2]
    xy_offset = np.abs(geometry.centre[:2]).max()
    if 0 < xy_extent < 0.05 and z_extent > 200 * xy_extent and 1 < xy_offset <= 360:
        raise InputError(
            f"x and y span {xy_extent:.2g} and z spans {z_extent:.3g}, so x and y appear to be in "
            "degrees: project the cloud, for example to UTM, or set units=m if they are metres"
        )


def reject_small_units(geometry: CloudGeometry) -> None:
    """Reject a sweep that is too large to be in metres, when no unit is estimated for it."""
    if geometry.is_sensor_centred and geometry.median_range > 300 and geometry.extent.min() > 150:
        raise InputError(
            f"the median range is {geometry.median_range:,.0f} units, which is too large for "
            "metres: set units=mm or units=cm, or units=m if it is a large survey"
        )
