"""Opacity from several views of a screen at z = 3 m, in front of a wall at z = 6 m."""

import numpy as np
import pytest

from models.spl.job import ignore_progress
from models.spl.rays.classification import classify_rays
from models.spl.rays.ray_classes import SCREEN_ONLY, SHARED_SURFACE

ROWS, COLUMNS = np.mgrid[:30, :80]
RAYS = np.stack([(COLUMNS - 40) / 40, (ROWS - 15) / 40, np.ones(ROWS.shape)], -1)
RAYS /= np.linalg.norm(RAYS, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("baseline", "is_opaque", "expected_class"),
    [(1.5, True, SHARED_SURFACE), (0, True, SCREEN_ONLY), (1.5, False, SCREEN_ONLY)],
)
def test_single_returns_are_opaque_only_if_they_block_a_measured_surface(
    baseline, is_opaque, expected_class
):
    """The single returns are from a panel in the screen, or else from a hole in the wall."""
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[:, 0, 3] = np.linspace(-baseline, baseline, 5)
    ranges = np.tile([3, 6] / RAYS[..., 2:], (5, 1, 1, 1))
    x = poses[:, None, None, 0, 3, None] + ranges * RAYS[..., :1]
    half_width, layer = (0.6, 0) if is_opaque else (3, 1)
    ranges[abs(x[..., layer]) < half_width, 1] = np.nan
    errors, dead_pixel_mask = 0.01 + 0 * ranges, np.zeros(ROWS.shape, bool)
    classification = classify_rays(
        ranges, errors, 9000 / ranges**2, RAYS, poses, dead_pixel_mask, 0.9, ignore_progress
    )
    interior_mask = abs(x[..., layer]) < half_width - 0.2
    assert (classification.ray_class[interior_mask] == expected_class).mean() > 0.98
