"""A simulated street, scanned by a spinning LiDAR, with SemanticKITTI labels.

The street runs along x, with the road's surface at z = 0. It is built from boxes, upright
cylinders and ellipsoids, so the ground truth is exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Vector3 = tuple[float, float, float]
type SolidShape = Literal["box", "cylinder", "ellipsoid"]

CAR, PERSON, ROAD, SIDEWALK, BUILDING, FENCE = 10, 30, 40, 48, 50, 51
VEGETATION, TRUNK, TERRAIN, POLE, SIGN = 70, 71, 72, 80, 81

# The remission mean, its standard deviation, and the maximum penetration depth in metres.
SURFACE_PROPERTIES = {
    CAR: (0.12, 0.12, 0.0),
    PERSON: (0.25, 0.1, 0.03),
    ROAD: (0.23, 0.05, 0.0),
    SIDEWALK: (0.31, 0.06, 0.0),
    BUILDING: (0.3, 0.08, 0.0),
    FENCE: (0.28, 0.1, 0.02),
    VEGETATION: (0.36, 0.13, 0.3),
    TRUNK: (0.32, 0.08, 0.02),
    TERRAIN: (0.39, 0.08, 0.1),
    POLE: (0.27, 0.1, 0.0),
    SIGN: (0.85, 0.12, 0.0),
}
SENSOR_HEIGHT_M = 1.73
MAX_RANGE_M = 80.0
ELEVATIONS_DEG = (2.0, -24.8)
RANGE_NOISE_M = 0.012
RETURN_RATE = 0.95
# The number of leading axes along solid_indices each shape is round.
ROUND_AXIS_COUNTS = {"box": 0, "cylinder": 2, "ellipsoid": 3}


@dataclass(frozen=True)
class Solid:
    shape: SolidShape
    raw_id: int
    centre: Vector3
    half_extent: Vector3
    instance: int = 0


@dataclass(frozen=True)
class SimulatedSweep:
    points: NDArray[np.float32]  # (N, 4): x, y, z in the sensor's frame, and remission
    labels: NDArray[np.uint32]  # (N,): the raw id in the low 16 bits, the instance in the high
    pose: Float64Array  # (4, 4): sensor to street


def simulate_sweep(seed: int = 0, beams: int = 64, columns: int = 2048) -> SimulatedSweep:
    """Simulate one sweep of a street. The defaults give about 120,000 points."""
    return next(simulate_drive(1, seed, beams, columns))


def simulate_drive(
    frame_count: int, seed: int = 0, beams: int = 64, columns: int = 2048, step: float = 1.0
) -> Iterator[SimulatedSweep]:
    """Yield sweeps `step` metres apart on a sinusoidal path through `build_street`'s scene."""
    solids = build_street(seed, frame_count * step)
    for frame in range(frame_count):
        x = frame * step
        yaw = np.arctan(0.04 * np.sin(x / 12))
        pose = np.eye(4)
        pose[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
        pose[:3, 3] = x, 0.48 * (1 - np.cos(x / 12)), SENSOR_HEIGHT_M
        yield _cast_rays(solids, pose, beams, columns, np.random.default_rng([seed, 1, frame]))


def build_street(seed: int = 0, length: float = 1.0) -> list[Solid]:
    """Return every solid within the sensor's range of a drive from x = 0 to `length`."""
    rng = np.random.default_rng([seed, 0])
    span = (-MAX_RANGE_M, length + MAX_RANGE_M)
    kerbs = rng.uniform(4.2, 6.0, 2)
    solids = [_make_box(ROAD, span, (-kerbs[0], kerbs[1]), (-1, 0))]
    for side, kerb in zip((-1, 1), kerbs, strict=True):
        for solid in _generate_roadside(rng, span, kerb):
            x, y, z = solid.centre
            instance = 2 * solid.instance + (side > 0) if solid.instance else 0
            solids.append(replace(solid, centre=(x, side * y, z), instance=instance))
    return solids


def _generate_roadside(
    rng: np.random.Generator, span: tuple[float, float], kerb: float
) -> Iterator[Solid]:
    """Yield the solids on the left side of the street, from the kerb outwards."""

    def sample_positions(min_spacing: float, max_spacing: float) -> Iterator[float]:
        x = span[0] + rng.uniform(0, max_spacing)
        while x < span[1]:
            yield x
            x += rng.uniform(min_spacing, max_spacing)

    verge = kerb + rng.uniform(1.8, 3.0)
    yield _make_box(SIDEWALK, span, (kerb, verge), (-1, 0.13))
    yield _make_box(TERRAIN, span, (verge, MAX_RANGE_M), (-1, 0.17))
    for x in sample_positions(17, 26):
        front, width = verge + rng.uniform(4.5, 9), rng.uniform(10, 16)
        yield _make_box(BUILDING, (x, x + width), (front, front + 10), (0, rng.uniform(5, 12)))
        if rng.random() < 0.5:
            yield _make_box(FENCE, (x, x + width), (verge, verge + 0.06), (0, rng.uniform(1, 1.6)))
    for x in sample_positions(9, 22):
        y, trunk_radius, crown_radius = (
            verge + rng.uniform(1, 3),
            rng.uniform(0.13, 0.3),
            rng.uniform(1.5, 2.6),
        )
        yield Solid("cylinder", TRUNK, (x, y, 1.5), (trunk_radius, trunk_radius, 1.5))
        yield Solid(
            "ellipsoid",
            VEGETATION,
            (x, y, 2.2 + crown_radius),
            (crown_radius, crown_radius, crown_radius),
        )
    for x in sample_positions(5, 14):
        size = (rng.uniform(1, 3), rng.uniform(0.7, 1.1), rng.uniform(0.8, 1.8))
        yield Solid("ellipsoid", VEGETATION, (x, verge + rng.uniform(1.3, 3.5), 0.6), size)
    for x in sample_positions(14, 28):
        y, height = kerb + 0.4, 2.6 if rng.random() < 0.5 else 7.0
        yield Solid("cylinder", POLE, (x, y, height / 2), (0.06, 0.06, height / 2))
        if height < 3:
            yield _make_box(SIGN, (x - 0.08, x + 0.08), (y - 0.33, y + 0.33), (2.0, 2.65))
    for number, x in enumerate(sample_positions(5.8, 18), 1):
        for solid in _generate_car(x, kerb - 1.1, rng.uniform(1.95, 2.3)):
            yield replace(solid, instance=2 * number)
    for number, x in enumerate(sample_positions(15, 45)):
        y, instance = rng.uniform(kerb + 0.9, verge - 0.3), 2 * number + 1
        for leg in (-0.1, 0.1):
            yield Solid("cylinder", PERSON, (x + leg, y + leg, 0.6), (0.09, 0.09, 0.47), instance)
        yield Solid("ellipsoid", PERSON, (x, y, 1.3), (0.17, 0.26, 0.42), instance)
        yield Solid("ellipsoid", PERSON, (x, y, 1.78), (0.1, 0.1, 0.13), instance)


def _generate_car(x: float, y: float, half_length: float) -> Iterator[Solid]:
    yield Solid("box", CAR, (x, y, 0.53), (half_length - 0.15, 0.85, 0.3))
    yield Solid("ellipsoid", CAR, (x, y, 0.65), (half_length + 0.1, 0.93, 0.42))
    yield Solid("ellipsoid", CAR, (x - 0.2, y, 0.85), (0.75 * half_length, 0.85, 0.65))
    for dx in (-0.62 * half_length, 0.62 * half_length):
        for dy in (-0.78, 0.78):
            yield Solid("ellipsoid", CAR, (x + dx, y + dy, 0.32), (0.32, 0.13, 0.32))


def _make_box(raw_id: int, *bounds: tuple[float, float]) -> Solid:
    low, high = np.array(bounds).T
    return Solid("box", raw_id, tuple((low + high) / 2), tuple((high - low) / 2))


def _cast_rays(
    solids: list[Solid], pose: Float64Array, beams: int, columns: int, rng: np.random.Generator
) -> SimulatedSweep:
    elevation = np.radians(np.linspace(*ELEVATIONS_DEG, beams))
    azimuth = np.linspace(-np.pi, np.pi, columns, endpoint=False)[:, None] + np.pi / columns
    cos_elevation = np.cos(elevation)
    sensor_rays = np.stack(
        np.broadcast_arrays(
            cos_elevation * np.cos(azimuth), cos_elevation * np.sin(azimuth), np.sin(elevation)
        )
    )  # (3, columns, beams)
    rays = np.einsum("ij,jcb->icb", pose[:3, :3], sensor_rays)
    headings = rays[:2, :, 0] / cos_elevation[0]
    ranges = np.full((columns, beams), MAX_RANGE_M)
    hit_indices = np.full((columns, beams), -1)
    for index, solid in enumerate(solids):
        offset = np.array(solid.centre) - pose[:3, 3]
        distance, radius = np.hypot(*offset[:2]), np.hypot(*solid.half_extent[:2])
        if distance - radius > MAX_RANGE_M:
            continue
        # Only the columns that point into the solid's bounding circle can hit it.
        min_projection = np.sqrt(distance**2 - radius**2) if distance > radius else -np.inf
        candidate_columns = np.flatnonzero(offset[:2] @ headings >= min_projection)
        entry_ranges = intersect_solid(solid, offset, rays[:, candidate_columns])
        hit_indices[candidate_columns] = np.where(
            entry_ranges < ranges[candidate_columns], index, hit_indices[candidate_columns]
        )
        ranges[candidate_columns] = np.minimum(entry_ranges, ranges[candidate_columns])

    # The output is beam-major, as in KITTI's files.
    return_mask = ((hit_indices >= 0) & (rng.random(hit_indices.shape) < RETURN_RATE)).T
    solid_indices = hit_indices.T[return_mask]
    mean, deviation, depth = np.array([SURFACE_PROPERTIES[solid.raw_id] for solid in solids])[
        solid_indices
    ].T
    noise = rng.normal(0, RANGE_NOISE_M, len(solid_indices)) + depth * rng.random(
        len(solid_indices)
    )
    xyz = sensor_rays.T[return_mask] * (ranges.T[return_mask] + noise)[:, None]
    remission = np.clip(rng.normal(mean, deviation), 0, 0.99).round(2)
    labels = np.array([solid.raw_id | solid.instance << 16 for solid in solids], np.uint32)
    return SimulatedSweep(
        np.column_stack([xyz, remission]).astype(np.float32), labels[solid_indices], pose
    )


def intersect_solid(solid: Solid, offset: Float64Array, rays: Float64Array) -> Float64Array:
    """Return the distance from the origin at solid_indices each ray enters `solid`, or infinity."""
    # Scaled to unit size, each shape is a ball in its round axes and a slab in each other one.
    half_extent = np.array(solid.half_extent)[:, None, None]
    rays, centre = rays / half_extent, offset[:, None, None] / half_extent
    round_axes = ROUND_AXIS_COUNTS[solid.shape]
    near, far = np.zeros(rays.shape[1:]), np.full(rays.shape[1:], np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        for ray, axis_centre in zip(rays[round_axes:], centre[round_axes:], strict=True):
            first, second = (axis_centre - 1) / ray, (axis_centre + 1) / ray
            near = np.maximum(near, np.minimum(first, second))
            far = np.minimum(far, np.maximum(first, second))
        if round_axes:
            rays, centre = rays[:round_axes], centre[:round_axes]
            a, b = (rays**2).sum(0), (rays * centre).sum(0)
            root = np.sqrt(b**2 - a * ((centre**2).sum() - 1))  # NaN for a miss
            near, far = np.maximum(near, (b - root) / a), np.minimum(far, (b + root) / a)
    return np.where(near < far, near, np.inf)
