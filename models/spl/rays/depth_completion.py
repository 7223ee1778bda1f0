"""Denoising and completion of the hidden layer behind the screen, in one view."""

import numpy as np
from scipy import ndimage

from models.array_types import Array
from models.spl.rays.neighbourhood import smooth_ranges
from models.spl.rays.ray_classes import EDGE, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS
from models.spl.rays.screen_detection import fit_screen_planes
from models.spl.rays.surfaces import LocalPlanes, compute_dot_products, interpolate_holes

MAX_ERROR_RATIO = 3  # between a range error and the local median that replaces it
SMOOTHING_ITERATIONS = 2

PLANE_MARGIN_PIXELS, PLANE_WINDOW_PIXELS = 3, 7  # for the planes of opaque surfaces
MAX_NORMAL_COSINE = 0.7  # between the screen and a surface that intersects it
MAX_EXTRAPOLATION_PULSES = 3  # along the opaque surface
MIN_GAP_PULSES, MAX_GAP_PULSES = -0.25, 1.25  # from the screen to the extrapolated surface
MAX_RANGE_BIAS_PULSES = 2  # of a weak far echo, beyond the extrapolated surface
# Each of these distances is the pulse width divided by the constant.
WEAK_ECHO_ERROR_DIVISOR = 25  # the range error above which a far echo is weak
EXTRAPOLATION_ERROR_DIVISOR = 15  # the range error of an extrapolated surface
CONTACT_GAP_DIVISOR = 20  # the gap below which the opaque surface occludes the screen


def complete_hidden_ranges(
    ray_class: Array, ranges: Array, errors: Array, rays: Array, pulse_width_metres: float
) -> None:
    """Smooth the measured ranges behind the screen, and infer the missing or unreliable ones.

    `ray_class` (H,W) and the hidden layer of `ranges` and `errors` (H,W,2) are updated in place.
    """
    far, far_error, two_return_mask = ranges[..., 1], errors[..., 1], ray_class == TWO_RETURNS
    weak_mask = two_return_mask & (far_error > pulse_width_metres / WEAK_ECHO_ERROR_DIVISOR)
    _smooth_far_ranges(far, far_error, two_return_mask, pulse_width_metres)
    extrapolated_mask = _extrapolate_opaque_surfaces(
        ray_class, ranges, far_error, weak_mask, rays, pulse_width_metres
    )
    hole_mask = (ray_class == SCREEN_ONLY) & ~extrapolated_mask
    valid_ranges = np.where(two_return_mask | extrapolated_mask, far, np.nan)
    hole_ranges, hole_errors = interpolate_holes(valid_ranges, far_error, hole_mask, rays)
    far[hole_mask], far_error[hole_mask] = hole_ranges[hole_mask], hole_errors[hole_mask]


def _smooth_far_ranges(
    far: Array, far_error: Array, mask: Array, pulse_width_metres: float
) -> None:
    # The estimated error increases when noise shifts an echo towards the screen, so weighting by
    # it would bias the mean away from the screen. The local median error is uncorrelated.
    median_error = ndimage.median_filter(np.nan_to_num(far_error, nan=pulse_width_metres), 3)
    bounds = far_error / MAX_ERROR_RATIO, far_error * MAX_ERROR_RATIO
    far_error[mask] = median_error.clip(*bounds)[mask]
    for _ in range(SMOOTHING_ITERATIONS):
        far[mask], far_error[mask] = (array[mask] for array in smooth_ranges(far, far_error))


def _extrapolate_opaque_surfaces(
    ray_class: Array,
    ranges: Array,
    far_error: Array,
    weak_mask: Array,
    rays: Array,
    pulse_width_metres: float,
) -> Array:
    """Extend floors and walls that intersect the screen, and return the mask of updated pixels.

    Directly behind the screen, an echo is either unresolved or biased to a greater range.
    """
    near, far = ranges[..., 0], ranges[..., 1]
    points = near[..., None] * rays
    screen = fit_screen_planes(ray_class, ranges, points, pulse_width_metres)
    opaque_mask = ray_class == SHARED_SURFACE
    opaque = LocalPlanes(opaque_mask, points, PLANE_MARGIN_PIXELS, PLANE_WINDOW_PIXELS)
    if screen.is_empty or opaque.is_empty:
        return np.zeros_like(weak_mask)

    plane_range = opaque.intersect_rays(rays)
    gap = plane_range - near
    distance = np.linalg.norm(plane_range[..., None] * rays - opaque.centre, axis=-1)
    max_biased_range = plane_range + MAX_RANGE_BIAS_PULSES * pulse_width_metres
    biased_mask = weak_mask & (far > plane_range) & (far < max_biased_range)
    mask: Array = (
        (abs(compute_dot_products(screen.normal, opaque.normal)) < MAX_NORMAL_COSINE)
        & (distance < MAX_EXTRAPOLATION_PULSES * pulse_width_metres)
        & (gap > MIN_GAP_PULSES * pulse_width_metres)
        & (gap < MAX_GAP_PULSES * pulse_width_metres)
        & ((ray_class == SCREEN_ONLY) | biased_mask)
    )
    far[mask] = np.maximum(plane_range, near)[mask]
    far_error[mask] = pulse_width_metres / EXTRAPOLATION_ERROR_DIVISOR

    contact_mask = mask & (gap < pulse_width_metres / CONTACT_GAP_DIVISOR)
    ray_class[contact_mask] = np.where(ray_class == TWO_RETURNS, EDGE, SHARED_SURFACE)[contact_mask]
    far[contact_mask] = near[contact_mask]
    return mask
