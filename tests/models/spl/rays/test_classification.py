"""Ray classification on analytic echoes: a screen at 3 m on a floor, and a wall at 6 m."""

import numpy as np
import pytest

from models.spl.rays.classification import classify_rays
from models.spl.rays.ray_classes import EDGE, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS

ROWS, COLUMNS = np.mgrid[:120, :80]
RAYS = np.stack([(COLUMNS - 40) / 120, (ROWS - 30.5) / 120, np.ones(ROWS.shape)], -1)
RAYS /= np.linalg.norm(RAYS, axis=-1, keepdims=True)
SCREEN_RANGE = 3 / RAYS[..., 2]
OPAQUE_RANGE = np.minimum(6 / RAYS[..., 2], np.where(RAYS[..., 1] > 0, 1.2 / RAYS[..., 1], np.inf))
GAP = OPAQUE_RANGE - SCREEN_RANGE


def classify_view(near, far, far_error=0.02):
    ranges = np.stack([near, far], -1)[None]
    errors = np.stack([0 * near + 0.005, 0 * far + far_error], -1)[None]
    dead_pixel_mask = np.zeros(near.shape, bool)
    return classify_rays(
        ranges, errors, 9000 / ranges**2, RAYS, np.eye(4)[None], dead_pixel_mask, 0.9, print
    )


@pytest.mark.parametrize("has_false_detections", [False, True])
def test_floor_is_extrapolated_behind_screen_and_not_classified_as_screen(has_false_detections):
    near, far = np.minimum(SCREEN_RANGE, OPAQUE_RANGE), np.where(GAP > 0.6, OPAQUE_RANGE, np.nan)
    if has_false_detections:  # from pooling, on the floor in front of the screen
        false_detection_mask = (GAP < 0) & (GAP > -0.35) & (abs(COLUMNS - 40) < 6)
        far[false_detection_mask] = near[false_detection_mask] + 1.1
    classification = classify_view(near, far, np.where(GAP < 1, 0.2, 0.02))
    assert np.isin(classification.ray_class[0, GAP < -0.05], [SHARED_SURFACE, EDGE]).all()
    assert (classification.ray_class[0, (GAP > 0.2) & (GAP < 0.6)] == SCREEN_ONLY).all()
    assert np.mean(abs(classification.target_range[0, ..., 1] - OPAQUE_RANGE) < 0.1) > 0.98


def test_opaque_edge_is_not_classified_as_screen():
    near = np.where(COLUMNS <= 20, SCREEN_RANGE, 6 / RAYS[..., 2])
    near[:, 50:] = SCREEN_RANGE[:, 50:]
    far = np.where((COLUMNS == 20) | (COLUMNS >= 50), 6 / RAYS[..., 2], np.nan)
    ray_class = classify_view(near, far).ray_class[0]
    assert ray_class[60, [10, 20, 30, 60]].tolist() == [
        SHARED_SURFACE,
        EDGE,
        SHARED_SURFACE,
        TWO_RETURNS,
    ]
