"""Properties of the neighbourhood and surface operations on range images."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from models.spl.rays.neighbourhood import shift_image, smooth_ranges
from models.spl.rays.surfaces import interpolate_holes

ROWS, COLUMNS = np.mgrid[:12, :16]
RAYS = np.stack([COLUMNS / 100, ROWS / 100, np.ones(ROWS.shape)], -1)
RAYS /= np.linalg.norm(RAYS, axis=-1, keepdims=True)
SLOPES = st.floats(-0.003, 0.003)  # of the inverse range, per pixel


@given(st.integers(1, 5), st.integers(1, 5), st.integers(-7, 7), st.integers(-7, 7))
def test_shift_image_matches_indexing(row_count, column_count, row_offset, column_offset):
    image = np.arange(row_count * column_count).reshape(row_count, column_count)
    padded = np.pad(image, 7, constant_values=-1)
    expected = padded[7 + row_offset :, 7 + column_offset :][:row_count, :column_count]
    np.testing.assert_array_equal(shift_image(image, row_offset, column_offset, -1), expected)


@given(SLOPES, SLOPES)
def test_smoothing_preserves_slopes_and_discontinuities(row_slope, column_slope):
    ranges = 1 / (0.2 + row_slope * ROWS + column_slope * COLUMNS + 0.3 * (COLUMNS >= 8))
    smoothed, errors = smooth_ranges(ranges, np.full(ranges.shape, 0.01))
    np.testing.assert_allclose(smoothed, ranges, rtol=1e-9)
    assert (errors[1:-1, 1:-1] < 0.01).all()


@given(SLOPES, SLOPES)
def test_hole_interpolation_is_exact_for_linear_inverse_range(row_slope, column_slope):
    expected = 1 / (0.2 + row_slope * ROWS + column_slope * COLUMNS)
    hole_mask = (abs(ROWS - 5) <= 1) & (abs(COLUMNS - 7) <= 1)
    ranges, errors = np.where(hole_mask, np.nan, expected), np.full(expected.shape, 0.01)
    actual, _ = interpolate_holes(ranges, errors, hole_mask, RAYS)
    np.testing.assert_allclose(actual, np.where(hole_mask, expected, np.nan), rtol=1e-9)
