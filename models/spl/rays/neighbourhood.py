"""Neighbourhood operations on images whose first two axes are rows and columns."""

from collections.abc import Iterator

import numpy as np

from models.array_types import Array

AXIS_OFFSETS = ((1, 0), (0, 1))  # to the next row and to the next column
MAX_RELATIVE_GRADIENT = 0.25  # per pixel; a larger difference is a discontinuity
MAX_RIDGE_ASYMMETRY = 4  # the ratio of the differences on the two sides of a ridge
MAX_SMOOTHING_CHI_SQUARED = 6  # between a range and the midpoint of two opposite neighbours


def shift_image(
    image: Array, row_offset: int, column_offset: int, fill_value: float = np.nan
) -> Array:
    """Return the image whose pixel (i, j) is `image[i + row_offset, j + column_offset]`."""
    result = np.full_like(image, fill_value)
    row_count, column_count = image.shape[:2]
    if abs(row_offset) < row_count and abs(column_offset) < column_count:
        source = _get_overlap(row_count, row_offset), _get_overlap(column_count, column_offset)
        target = _get_overlap(row_count, -row_offset), _get_overlap(column_count, -column_offset)
        result[target] = image[source]
    return result


def _get_overlap(size: int, offset: int) -> slice:
    return slice(max(offset, 0), size + min(offset, 0))


def iterate_offsets(radius: int) -> Iterator[tuple[int, int]]:
    """Yield the (row, column) offsets of a square neighbourhood, excluding its centre."""
    offsets = range(-radius, radius + 1)
    return ((row, column) for row in offsets for column in offsets if row or column)


def count_neighbours(mask: Array) -> Array:
    """Return the number of True 8-connected neighbours of each pixel in `mask` (H,W)."""
    neighbours = [shift_image(mask, *offset, False) for offset in iterate_offsets(1)]
    return np.asarray(np.sum(neighbours, 0))


def compute_differences(image: Array, row_offset: int, column_offset: int) -> tuple[Array, Array]:
    """Return the forward and the backward finite difference of `image` along an offset."""
    return (
        shift_image(image, row_offset, column_offset) - image,
        image - shift_image(image, -row_offset, -column_offset),
    )


def compute_gradients(image: Array) -> Array:
    """Return the edge-preserving gradient (H,W,2) of `image` per row and per column.

    Each component is the one-sided difference of smaller magnitude, so a surface has the correct
    gradient at its boundary. It is 0 on a ridge and between two discontinuities.
    """
    gradients = []
    for offset in AXIS_OFFSETS:
        forward, backward = compute_differences(image, *offset)
        smaller = np.where(np.isnan(backward) | (abs(forward) < abs(backward)), forward, backward)
        symmetric_mask = np.fmax(abs(forward), abs(backward)) < MAX_RIDGE_ASYMMETRY * abs(smaller)
        ridge_mask = (forward * backward < 0) & symmetric_mask
        continuous_mask = abs(smaller) < MAX_RELATIVE_GRADIENT * abs(image)
        gradients.append(np.where(ridge_mask | ~continuous_mask, 0, smaller))
    return np.stack(gradients, -1)


def smooth_ranges(ranges: Array, errors: Array) -> tuple[Array, Array]:
    """Return smoothed `ranges` (H,W) and their standard errors.

    Each range is averaged with the harmonic mean of every pair of opposite neighbours that is
    statistically consistent with it. This preserves planes, edges and precisely measured detail.
    """
    weight = errors**-2
    weighted_sum, weight_sum = ranges * weight, weight.copy()
    for row, column in ((0, 1), (1, 0), (1, 1), (1, -1)):
        offsets = (row, column), (-row, -column)
        after, before = (shift_image(ranges, *offset) for offset in offsets)
        after_error, before_error = (shift_image(errors, *offset) for offset in offsets)
        variance = (after_error**2 + before_error**2) / 4
        midpoint = 2 * after * before / (after + before)
        inlier_mask = (midpoint - ranges) ** 2 < MAX_SMOOTHING_CHI_SQUARED * (variance + errors**2)
        weight = np.where(inlier_mask, 1 / (variance + errors**2 / 2), 0)
        weighted_sum += np.where(inlier_mask, midpoint, 0) * weight
        weight_sum += weight
    return weighted_sum / weight_sum, weight_sum**-0.5
