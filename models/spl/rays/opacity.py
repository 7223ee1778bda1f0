"""Multi-view detection of opaque surfaces that lie in the plane of the screen.

Within one view, such a surface cannot be told from a screen with nothing behind it. It is opaque
if other views measured a surface behind it, and yet no ray through it has a second return.
"""

import numpy as np
from scipy.spatial import cKDTree

from models.array_types import Array
from models.spl.rays.ray_classes import SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS

SCREEN_CELLS_PER_PULSE = 6  # the resolution at which opacity is decided
SCENE_CELLS_PER_PULSE = 3  # the resolution of the measured surfaces behind the screen
MIN_GAP_PULSES = 1.5  # the echo of a nearer surface may be unresolved
MAX_MARCH_STEPS = 128
MAX_MARCHED_RAYS = 2**16
MIN_FAR_PHOTONS = 20  # in the median far echo; with fewer, a missing echo is no evidence
MIN_BLOCKED_RAYS = 3  # per cell
MAX_TRANSMITTED_FRACTION = 0.1  # of the blocked rays of an opaque cell
MIN_PARALLAX_DEGREES = 3  # the angular spread of the blocked rays of an opaque cell


def restore_opaque_surfaces(
    ray_class: Array,
    ranges: Array,
    amplitudes: Array,
    rays: Array,
    poses: Array,
    pulse_width_metres: float,
) -> None:
    """Reclassify the SCREEN_ONLY rays on opaque surfaces as SHARED_SURFACE, in place.

    `ray_class` is (V,H,W), and `ranges` and `amplitudes` are (V,H,W,2).
    """
    two_return_mask, candidate_mask = ray_class == TWO_RETURNS, ray_class == SCREEN_ONLY
    if len(poses) < 2 or not candidate_mask.any() or not two_return_mask.any():
        return
    if np.median(amplitudes[two_return_mask, 1]) < MIN_FAR_PHOTONS:
        return

    def project_rays(mask: Array, layer: int) -> tuple[Array, Array]:
        """Return the points of `mask`, in pulse widths from pose 0, and their directions."""
        points, directions = [], []
        for view, pose in enumerate(poses):
            directions.append(rays[mask[view]] @ pose[:3, :3].T)
            offsets = ranges[view, mask[view], layer, None] * directions[-1]
            points.append((offsets + (pose[:3, 3] - poses[0, :3, 3])) / pulse_width_metres)
        return np.concatenate(points), np.concatenate(directions)

    scene_points = (
        project_rays(two_return_mask, 1)[0],
        project_rays(ray_class == SHARED_SURFACE, 0)[0],
    )
    points, directions = project_rays(candidate_mask, 0)
    blocked_mask = _find_blocked_rays(points, directions, np.concatenate(scene_points))
    transmitted_points = project_rays(two_return_mask, 0)[0]
    opaque_mask = _vote_opaque_cells(points, directions, blocked_mask, transmitted_points)
    ray_class[candidate_mask] = np.where(opaque_mask, SHARED_SURFACE, SCREEN_ONLY)


def _compute_cell_keys(points: Array, cells_per_pulse: int) -> Array:
    return np.asarray(np.floor(points * cells_per_pulse).astype(np.int64) @ [1, 2**21, 2**42])


def _find_blocked_rays(points: Array, directions: Array, scene_points: Array) -> Array:
    """Return the mask of rays whose continuation first meets `scene_points` at a resolvable gap."""
    scene_keys = np.unique(_compute_cell_keys(scene_points, SCENE_CELLS_PER_PULSE))
    max_distance = float(np.linalg.norm(np.ptp(scene_points, axis=0))) + MIN_GAP_PULSES
    step = max(0.5 / SCENE_CELLS_PER_PULSE, max_distance / MAX_MARCH_STEPS)
    blocked_mask = np.zeros(len(points), bool)
    active = np.arange(0, len(points), len(points) // MAX_MARCHED_RAYS + 1)
    for distance in np.arange(MIN_GAP_PULSES / 2, max_distance, step):
        keys = _compute_cell_keys(
            points[active] + distance * directions[active], SCENE_CELLS_PER_PULSE
        )
        hit_mask = scene_keys[np.searchsorted(scene_keys, keys) % len(scene_keys)] == keys
        blocked_mask[active[hit_mask]] = distance >= MIN_GAP_PULSES
        active = active[~hit_mask]
    return blocked_mask


def _vote_opaque_cells(
    points: Array, directions: Array, blocked_mask: Array, transmitted_points: Array
) -> Array:
    """Return the mask of `points` whose nearest cell with evidence is opaque."""
    all_points = np.concatenate([points, transmitted_points])
    keys = _compute_cell_keys(all_points, SCREEN_CELLS_PER_PULSE)
    unique_keys, first_point, cell_index = np.unique(keys, return_index=True, return_inverse=True)
    cell_count, blocked_cells = len(unique_keys), cell_index[: len(points)][blocked_mask]
    blocked_count = np.bincount(blocked_cells, minlength=cell_count)
    transmitted_count = np.bincount(cell_index[len(points) :], minlength=cell_count)
    direction_sum = np.zeros((cell_count, 3))
    np.add.at(direction_sum, blocked_cells, directions[blocked_mask])
    # Without parallax, a dark patch of the scene would look like an opaque patch of the screen.
    max_length = np.cos(np.radians(MIN_PARALLAX_DEGREES)) * blocked_count
    opaque_mask = (
        (blocked_count >= MIN_BLOCKED_RAYS)
        & (transmitted_count <= MAX_TRANSMITTED_FRACTION * blocked_count)
        & (np.linalg.norm(direction_sum, axis=1) < max_length)
    )
    if not opaque_mask.any():
        return np.zeros(len(points), bool)
    total_count = np.bincount(cell_index, minlength=cell_count)
    decided_cells = np.flatnonzero(opaque_mask | (2 * transmitted_count > total_count))
    _, nearest = cKDTree(all_points[first_point[decided_cells]]).query(points)
    point_mask = opaque_mask[decided_cells[nearest]]
    # A cell on the boundary contains both materials, so there each blocked ray is opaque.
    cell_size = 1 / SCREEN_CELLS_PER_PULSE
    distances, _ = cKDTree(points[point_mask]).query(points, distance_upper_bound=cell_size)
    return np.asarray(point_mask | (blocked_mask & np.isfinite(distances)))
