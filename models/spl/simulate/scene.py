"""Ray casting of the simulated room, which has a figure and a crate behind a hanging screen.

Lengths are in metres. The z axis points up, and the y axis points from the sensor to the screen.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from models.array_types import Array

ROOM_MIN, ROOM_MAX = np.array([-3.6, -3.6, 0.0]), np.array([3.6, 3.9, 3.4])
ROOM_ALBEDO = np.array([0.45, 0.6, 0.3])  # Of the faces normal to x, y and z.
SCREEN_HALF_WIDTH, SCREEN_HEIGHT = 1.35, 2.2  # The screen is centred on the plane y = 0.
FOLDS_PER_METRE = 0.8

# The two endpoints and the radius of each capsule: head, torso, two arms and two legs.
FIGURE_CAPSULES = (
    ((0, 0, 1.62), (0, 0, 1.68), 0.14),
    ((0, 0, 0.98), (0, 0, 1.28), 0.23),
    ((-0.22, 0, 1.38), (-0.52, -0.1, 0.95), 0.085),
    ((0.22, 0, 1.38), (0.58, -0.1, 1.76), 0.085),
    ((-0.11, 0, 0.85), (-0.22, 0, 0.1), 0.11),
    ((0.11, 0, 0.85), (0.22, 0, 0.1), 0.11),
)
FIGURE_ALBEDO, CRATE_ALBEDO = 0.55, 0.45


@dataclass(frozen=True)
class RayHits:
    """The intersections of N rays with a surface."""

    range: Array  # Infinite where the ray misses.
    reflectance: Array  # The albedo multiplied by the cosine of the angle of incidence.

    def select_nearest(self, other: "RayHits") -> "RayHits":
        """Return the nearer of this hit and the `other` hit for each ray."""
        is_nearer = self.range <= other.range
        return RayHits(
            np.where(is_nearer, self.range, other.range),
            np.where(is_nearer, self.reflectance, other.reflectance),
        )


@dataclass(frozen=True)
class Room:
    """The placement of the figure and the crate."""

    figure_position: Array
    crate_position: Array
    crate_half_extents: Array
    crate_rotation: Array  # (3, 3), from the crate frame to the world frame.

    @classmethod
    def sample_layout(cls, rng: np.random.Generator) -> Self:
        """Place the figure and the crate at random, on opposite sides of x = 0."""
        side = rng.choice([-1, 1])
        half_extents = rng.uniform(0.3, 0.42, 3)
        yaw = rng.uniform(-0.6, 0.6)
        cos, sin = np.cos(yaw), np.sin(yaw)
        return cls(
            np.array([side * rng.uniform(0.2, 0.45), rng.uniform(1.5, 1.9), 0]),
            np.array([-side * rng.uniform(0.65, 0.9), rng.uniform(1.7, 2.2), half_extents[2]]),
            half_extents,
            np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]),
        )

    def cast_rays(self, origin: Array, rays: Array) -> tuple[RayHits, Array]:
        """Return the first opaque hits of unit `rays` (N, 3), and a mask of hits on the objects."""
        with np.errstate(divide="ignore", invalid="ignore"):
            object_hits = _intersect_box(
                (origin - self.crate_position) @ self.crate_rotation,
                rays @ self.crate_rotation,
                self.crate_half_extents,
            )
            for start, end, radius in FIGURE_CAPSULES:
                endpoints = self.figure_position + np.array([start, end]) - origin
                capsule_hits = _intersect_capsule(rays, endpoints, radius)
                object_hits = object_hits.select_nearest(capsule_hits)
            wall_hits = _intersect_walls(origin, rays)
        return object_hits.select_nearest(wall_hits), object_hits.range < wall_hits.range


def intersect_screen(origin: Array, rays: Array, fold_amplitude: float) -> RayHits:
    """Intersect `rays` with the surface y = fold_amplitude × sin(kx), whose albedo is 1."""
    wavenumber = 2 * np.pi * FOLDS_PER_METRE
    direction_y = np.maximum(rays[:, 1], 0.05)
    distance = -origin[1] / direction_y
    # The fixed-point iteration converges because the folds are too shallow for grazing rays.
    for _ in range(12 if fold_amplitude else 0):
        surface_y = fold_amplitude * np.sin(wavenumber * (origin[0] + distance * rays[:, 0]))
        distance = (surface_y - origin[1]) / direction_y
    x, _, z = (origin + distance[:, None] * rays).T
    slope = fold_amplitude * wavenumber * np.cos(wavenumber * x)
    hit_mask = (rays[:, 1] > 0.05) & (abs(x) < SCREEN_HALF_WIDTH) & (z > 0) & (z < SCREEN_HEIGHT)
    incidence_cosine = abs(rays[:, 1] - slope * rays[:, 0]) / np.hypot(1, slope)
    return RayHits(np.where(hit_mask, distance, np.inf), incidence_cosine)


def sample_arc_poses(arc_positions: Array, rng: np.random.Generator) -> Array:
    """Return jittered poses (N, 4, 4) that face the screen from `arc_positions` in [−1, 1]."""
    poses = np.tile(np.eye(4), (len(arc_positions), 1, 1))
    for pose, arc_position in zip(poses, arc_positions, strict=True):
        radius, angle = rng.uniform(2.2, 2.6), 0.45 * arc_position
        origin = np.array([radius * np.sin(angle), -radius * np.cos(angle), rng.uniform(1.0, 1.6)])
        forward = np.array([0, 0.8, 1.1]) + rng.normal(0, 0.05, 3) - origin
        right = np.cross(forward, [rng.normal(0, 0.02), 0, 1])
        axes = np.column_stack([right, np.cross(forward, right), forward])
        pose[:3] = np.column_stack([axes / np.linalg.norm(axes, axis=0), origin])
    return poses


def _intersect_walls(origin: Array, rays: Array) -> RayHits:
    exit_ranges = np.maximum((ROOM_MIN - origin) / rays, (ROOM_MAX - origin) / rays)
    indices, hit_axes = np.arange(len(rays)), exit_ranges.argmin(axis=1)
    reflectance = ROOM_ALBEDO[hit_axes] * abs(rays[indices, hit_axes])
    return RayHits(exit_ranges[indices, hit_axes], reflectance)


def _intersect_box(origin: Array, rays: Array, half_extents: Array) -> RayHits:
    """Intersect `rays` with an axis-aligned box centred at zero, by the slab method."""
    to_min_planes, to_max_planes = (-half_extents - origin) / rays, (half_extents - origin) / rays
    slab_entries = np.minimum(to_min_planes, to_max_planes)
    indices, hit_axes = np.arange(len(rays)), slab_entries.argmax(axis=1)
    entry_range = slab_entries[indices, hit_axes]
    exit_range = np.maximum(to_min_planes, to_max_planes).min(axis=1)
    hit_mask = (entry_range > 0) & (entry_range < exit_range)
    reflectance = CRATE_ALBEDO * abs(rays[indices, hit_axes])
    return RayHits(np.where(hit_mask, entry_range, np.inf), reflectance)


def _intersect_capsule(rays: Array, endpoints: Array, radius: float) -> RayHits:
    """Intersect `rays` from zero with the spheres at `endpoints` and the cylinder between them."""
    start, end = endpoints
    length = np.linalg.norm(end - start)
    axis = (end - start) / length
    # An infinite cylinder is a sphere after projection onto the plane normal to its axis.
    projection = np.eye(3) - np.outer(axis, axis)
    cylinder = _intersect_sphere(rays @ projection, start @ projection, radius)
    axial_position = cylinder.range * (rays @ axis) - start @ axis
    hit_mask = (axial_position > 0) & (axial_position < length)
    hits = RayHits(np.where(hit_mask, cylinder.range, np.inf), cylinder.reflectance)
    for centre in endpoints:
        hits = hits.select_nearest(_intersect_sphere(rays, centre, radius))
    return hits


def _intersect_sphere(rays: Array, centre: Array, radius: float) -> RayHits:
    """Solve |t × ray − centre| = radius for the smaller t. `rays` need not be unit vectors."""
    squared_norms, centre_projections = np.einsum("ij,ij->i", rays, rays), rays @ centre
    root = np.sqrt(centre_projections**2 - squared_norms * (centre @ centre - radius**2))
    distance = (centre_projections - root) / squared_norms
    return RayHits(np.where(distance > 0, distance, np.inf), FIGURE_ALBEDO * root / radius)
