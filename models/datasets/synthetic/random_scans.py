"""Point clouds of random scenes, from random sensors: sweeps, merged maps and aerial surveys."""

from typing import NamedTuple

import numpy as np

from models.array_types import Array
from models.datasets.synthetic.random_scenes import (
    FREE_PATH,
    HALF_LENGTH_M,
    IS_ELLIPSOID,
    YAW,
    build_random_scene,
)
from models.geometry.sampling import thin_to_voxels
from models.runtime.jit import compile_kernel

# Elevation ranges in degrees, like those of common spinning sensors.
_VERTICAL_FIELDS_OF_VIEW = (
    (-25, 2),
    (-25, 3),
    (-30, 10),
    (-15, 15),
    (-22, 22),
    (-25, 15),
    (-45, 45),
)


class RandomScan(NamedTuple):
    xyz: Array  # (N, 3) float32 in metres, z up
    is_map: bool  # whether it could be a small part of a much larger cloud


def simulate_random_scan(rng: np.random.Generator, ray_count: int = 20_000) -> RandomScan:
    primitives, half_width = build_random_scene(rng)
    platform = rng.choice(["sweep", "drive", "aerial"], p=[0.68, 0.26, 0.06])
    origins = np.zeros((ray_count, 3))
    if platform == "aerial":
        origins += rng.uniform((-HALF_LENGTH_M, -35, 60), (HALF_LENGTH_M, 35, 60), origins.shape)
        directions = rng.normal((0, 0, -1), 0.12, origins.shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    else:
        height = rng.uniform(1.5, 2.3) if rng.random() < 0.8 else np.exp(rng.uniform(-0.9, 1.6))
        origins += 0, rng.uniform(-1, 1) * (half_width - 1.5), height
        directions = _draw_beam_directions(rng, ray_count)
    if platform == "drive":
        sweep_count = rng.choice([3, 5, 10, 30, 300])
        origins[:, 0] = (rng.integers(sweep_count, size=ray_count) / sweep_count - 0.5) * np.exp(
            rng.uniform(1, 4.4)
        )
    # Objects on the sensor's path would enclose it.
    is_on_path = (np.abs(primitives[:, 1] - origins[0, 1]) < 1.8) & (
        np.abs(primitives[:, 0]) < np.abs(origins[:, 0]).max() + 4
    )
    primitives = primitives[~(is_on_path & (primitives[:, 3] < 7) & (platform != "aerial"))]
    ranges = _cast_rays(origins, directions, primitives, int(rng.integers(2**31)))
    is_ghost = rng.random(ray_count) < rng.choice([0, 0.001, 0.005])  # multipath reflections
    ranges *= 1 + is_ghost * rng.random(ray_count)
    ranges += rng.normal(0, rng.uniform(0.005, 0.04), ray_count)
    is_return = (ranges > 0.7) & (ranges < rng.uniform(70, 120))
    xyz = _add_terrain((origins + ranges[:, None] * directions)[is_return], half_width, rng)
    if rng.random() < (0.1 if platform == "sweep" else 0.4):
        xyz = thin_to_voxels(xyz, rng.uniform(0.1, 0.4))
    return RandomScan(xyz.astype(np.float32), platform != "sweep")


def _draw_beam_directions(rng: np.random.Generator, ray_count: int) -> Array:
    low, high = _VERTICAL_FIELDS_OF_VIEW[rng.integers(len(_VERTICAL_FIELDS_OF_VIEW))]
    beams = np.linspace(-1, 1, rng.choice([16, 16, 32, 64, 64, 128, 1000]))
    beams = np.sign(beams) * np.abs(beams) ** rng.choice([1, 1, 1.3, 2])
    elevation = np.radians(rng.normal((low + high) / 2, 1.5) + (high - low) / 2 * beams)
    elevation = rng.choice(elevation, ray_count)
    field_of_view = 360 if rng.random() < 0.65 else rng.choice([60, 70, 70, 90, 120, 180])
    heading = rng.choice([0, rng.uniform(0, 360)], p=[0.4, 0.6])
    azimuth = np.radians(heading + field_of_view * (rng.random(ray_count) - 0.5))
    elevation += np.radians(rng.normal(0, rng.choice([0.7, 0.7, 5]))) * np.cos(azimuth)  # pitch
    horizontal = np.cos(elevation)
    return np.stack(
        [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)], axis=1
    )


def _add_terrain(xyz: Array, half_width: float, rng: np.random.Generator) -> Array:
    """Displace z by a slope, hills, and banks or ditches beside the road, and bend the road."""
    x, y, z = xyz.T
    z += rng.normal(0, rng.choice([0.005, 0.02, 0.06])) * x
    for side in -1, 1:
        distance = (side * y - half_width - rng.uniform(0, 6)).clip(0, rng.uniform(1, 14))
        z += distance * rng.normal(0, rng.choice([0.01, 0.05, 0.3], p=[0.45, 0.3, 0.25]))
        z += distance.clip(0, 1) * rng.normal(0, rng.uniform(0, 0.08), len(z))  # grass
    for _ in range(3):
        frequency_x, frequency_y = rng.normal(0, 0.12, 2)
        z += rng.exponential(0.08) * np.sin(frequency_x * x + frequency_y * y + rng.uniform(0, 7))
    y += rng.normal(0, rng.choice([0.001, 0.008])) * x**2
    return xyz


@compile_kernel(nogil=True, fastmath=True, error_model="numpy")
def _cast_rays(origins: Array, directions: Array, primitives: Array, seed: int) -> Array:
    """Return the range of each ray's first hit on the ground or a primitive, or 1000 m."""
    np.random.seed(seed)
    ranges = np.full(len(origins), 1000.0)
    for ray in range(len(origins)):
        if directions[ray, 2] < -1e-3:
            ranges[ray] = -origins[ray, 2] / directions[ray, 2]
    for solid in primitives:
        cos, sin = np.cos(solid[YAW]), np.sin(solid[YAW])
        squared_radius = solid[3] ** 2 + solid[4] ** 2 + solid[5] ** 2
        for ray in range(len(origins)):
            x, y = origins[ray, 0] - solid[0], origins[ray, 1] - solid[1]
            z = origins[ray, 2] - solid[2]
            u, v, w = directions[ray, 0], directions[ray, 1], directions[ray, 2]
            if x * x + y * y + z * z - min(x * u + y * v + z * w, 0) ** 2 > squared_radius:
                continue
            # In these coordinates the primitive is the unit sphere, or the cube around it.
            start = (cos * x + sin * y) / solid[3], (cos * y - sin * x) / solid[4], z / solid[5]
            step = (cos * u + sin * v) / solid[3], (cos * v - sin * u) / solid[4], w / solid[5]
            near, far = 0.0, ranges[ray]
            if solid[IS_ELLIPSOID]:
                a = step[0] ** 2 + step[1] ** 2 + step[2] ** 2
                b = start[0] * step[0] + start[1] * step[1] + start[2] * step[2]
                c = start[0] ** 2 + start[1] ** 2 + start[2] ** 2 - 1
                root = np.sqrt(max(b * b - a * c, 0))
                near, far = max(near, (-b - root) / a), min(far, (root - b) / a)
            else:
                for axis in range(3):
                    inverse = 1 / (step[axis] + 1e-12)
                    middle = -start[axis] * inverse
                    near, far = max(near, middle - abs(inverse)), min(far, middle + abs(inverse))
            if near < far:
                hit = near + solid[FREE_PATH] * np.random.exponential(1.0)
                if hit < far:
                    ranges[ray] = hit
    return ranges
