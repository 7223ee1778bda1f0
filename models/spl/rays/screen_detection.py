"""Detection of single returns that are from the screen rather than from an opaque surface."""

import numpy as np
from scipy import ndimage

from models.array_types import Array
from models.spl.rays.neighbourhood import count_neighbours, iterate_offsets, shift_image
from models.spl.rays.ray_classes import EDGE, NO_RETURN, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS
from models.spl.rays.surfaces import LocalPlanes, compute_dot_products, compute_normals

VOTE_CELLS_PER_PULSE = 6  # the resolution of the voting grid
MIN_VOTE_MARGIN = 3  # two-return rays minus single-return rays in a screen cell

# A connected component of the screen is larger than both of these fractions.
LARGEST_COMPONENT_DIVISOR = 8  # of the pixels of the largest component
IMAGE_AREA_DIVISOR = 200  # of the pixels of the view
PLANE_MARGIN_PIXELS = 2
MIN_PLANE_WINDOW_PIXELS = 15
PLANE_WINDOW_DIVISOR = 6  # the window is at least the shorter image side divided by this

MAX_RANGE_DIFFERENCE_PULSES = 0.5  # between neighbouring pixels of the screen
MIN_SCREEN_NEIGHBOURS = 5  # of 8
MAX_PLANE_DISTANCE_PULSES = 0.15
PLANE_TOLERANCE_SLOPE = 0.2  # additional metres from the plane per metre of extrapolation
MIN_NORMAL_COSINE = 0.7  # between the normal of a pixel and that of the screen
MAX_MERGED_GAP_PULSES = 1.5  # a closer far echo may merge with the echo of the screen
MIN_INTENSITY_RATIO, MAX_INTENSITY_RATIO = 0.55, 1.5  # relative to the nearest screen pixels


def vote_screen_cells(
    ray_class: Array, near_ranges: Array, rays: Array, poses: Array, pulse_width_metres: float
) -> None:
    """Mark single returns as SCREEN_ONLY in world cells where most rays have two returns.

    `ray_class` (V,H,W) is updated in place, with the votes of all views.
    """
    voter_mask, cells = (ray_class == TWO_RETURNS) | (ray_class == SHARED_SURFACE), []
    cell_metres = pulse_width_metres / VOTE_CELLS_PER_PULSE
    for ranges, mask, pose in zip(near_ranges, voter_mask, poses, strict=True):
        points = (ranges[mask, None] * rays[mask]) @ pose[:3, :3].T + pose[:3, 3]
        cells.append(np.floor((points - poses[0, :3, 3]) / cell_metres).astype(np.int64))
    _, cell_index = np.unique(np.concatenate(cells) @ [1, 2**21, 2**42], return_inverse=True)
    classes = ray_class[voter_mask]
    votes = np.bincount(cell_index, np.where(classes == TWO_RETURNS, 1, -1))
    screen_mask = (classes == SHARED_SURFACE) & (votes[cell_index] >= MIN_VOTE_MARGIN)
    ray_class[voter_mask] = np.where(screen_mask, SCREEN_ONLY, classes)


def fit_screen_planes(
    ray_class: Array, ranges: Array, points: Array, pulse_width_metres: float
) -> LocalPlanes:
    """Fit local planes to the screen pixels of one view whose two echoes are well separated.

    Overlapping echoes bias the near range upwards, which would tilt the planes towards the floor.
    """
    gap = np.where(ray_class == TWO_RETURNS, ranges[..., 1] - ranges[..., 0], 0)
    min_gap = pulse_width_metres
    if (gap > 0).any():
        min_gap = min(min_gap, np.median(gap[gap > 0]))
    # Small components are false detections from pooling, which also occur on the floor.
    labels, _ = ndimage.label(ndimage.binary_opening(gap >= min_gap, np.ones((3, 3))))
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    min_size = max(sizes.max() / LARGEST_COMPONENT_DIVISOR, ray_class.size / IMAGE_AREA_DIVISOR)
    window_size = max(MIN_PLANE_WINDOW_PIXELS, min(ray_class.shape) // PLANE_WINDOW_DIVISOR)
    return LocalPlanes(sizes[labels] > min_size, points, PLANE_MARGIN_PIXELS, window_size)


def grow_screen_region(
    ray_class: Array, ranges: Array, intensity: Array, rays: Array, pulse_width_metres: float
) -> None:
    """Extend the screen to connected single returns that match its plane and its intensity.

    `ray_class` (H,W) is updated in place.
    """
    near, near_intensity = ranges[..., 0], intensity[..., 0]
    tolerance = MAX_RANGE_DIFFERENCE_PULSES * pulse_width_metres
    support = _count_neighbours_at_range(ray_class == TWO_RETURNS, near, tolerance)
    ray_class[(ray_class == SHARED_SURFACE) & (support >= MIN_SCREEN_NEIGHBOURS)] = SCREEN_ONLY
    points = near[..., None] * rays
    planes = fit_screen_planes(ray_class, ranges, points, pulse_width_metres)
    if planes.is_empty:
        return

    offset = points - planes.centre
    max_distance = MAX_PLANE_DISTANCE_PULSES * pulse_width_metres
    max_distance += PLANE_TOLERANCE_SLOPE * np.linalg.norm(offset, axis=-1)
    coplanar_mask = abs(compute_dot_products(offset, planes.normal)) < max_distance
    cosine = abs(compute_dot_products(compute_normals(near, rays), planes.normal))
    # An unresolved far echo adds its intensity to that of the screen.
    merged_mask = ranges[..., 1] - near < MAX_MERGED_GAP_PULSES * pulse_width_metres
    merged_intensity = near_intensity + np.where(merged_mask, intensity[..., 1], 0)
    mean_intensity = planes.compute_mean(np.stack([near_intensity, merged_intensity], -1))
    min_intensity = MIN_INTENSITY_RATIO * mean_intensity[..., 0]
    max_intensity = MAX_INTENSITY_RATIO * mean_intensity[..., 1]

    single_mask = (ray_class == SHARED_SURFACE) | (ray_class == EDGE)
    similar_mask = single_mask & coplanar_mask & (cosine > MIN_NORMAL_COSINE)
    similar_mask &= (near_intensity > min_intensity) & (near_intensity < max_intensity)
    screen_mask = (ray_class == TWO_RETURNS) | (ray_class == SCREEN_ONLY)
    screen_mask = ndimage.binary_propagation(screen_mask, mask=screen_mask | similar_mask)

    # Add pixels that noise excluded, and boundary pixels, whose intensity is lower.
    support = _count_neighbours_at_range(screen_mask, near, tolerance)
    sky_count = count_neighbours(ray_class == NO_RETURN)
    enclosed_mask = support + sky_count >= MIN_SCREEN_NEIGHBOURS
    boundary_mask = (near_intensity < min_intensity) & (sky_count > 0)
    screen_mask |= coplanar_mask & (support >= 1) & (enclosed_mask | boundary_mask)
    ray_class[screen_mask & single_mask] = SCREEN_ONLY


def _count_neighbours_at_range(mask: Array, ranges: Array, tolerance: float) -> Array:
    """Count the 8-connected neighbours in `mask` within `tolerance` metres of each range."""
    masked = np.where(mask, ranges, np.nan)
    differences = (shift_image(masked, *offset) - ranges for offset in iterate_offsets(1))
    return np.asarray(np.sum([abs(difference) < tolerance for difference in differences], 0))
