"""Intensity images from echoes with a known reflectance and transmittance."""

import numpy as np
import pytest

from models.spl.intensity import compute_intensities, compute_world_points


def compute_scene_intensities(truth, view_count, transmittance):
    """Return the intensities, and the reflectance of each hidden point, which varies with x."""
    foreground, hidden, poses, rays = (
        truth[key] for key in ("foreground", "hidden", "poses", "rays")
    )
    points = compute_world_points(hidden, poses, rays, np.isfinite(hidden))
    reflectance = 100 + 5 * points[:, 0].reshape(hidden.shape)
    occluded_mask = truth["behind_screen"]
    ranges = np.stack([foreground, np.where(occluded_mask, hidden, np.nan)], -1)
    values = np.stack([np.where(occluded_mask, 30, reflectance), transmittance * reflectance], -1)
    echoes = ranges[:view_count], (values / ranges**2)[:view_count]
    return compute_intensities(foreground, hidden, poses, rays, *echoes, 0.3), reflectance


def test_hidden_intensity_is_corrected_for_the_screen_in_all_views(small_simulation):
    truth = small_simulation.truth
    actual, expected = compute_scene_intensities(truth, 4, 0.2)
    assert actual.screen_transmittance == pytest.approx(0.2, rel=0.01)
    assert np.percentile(abs(actual.hidden / expected - 1), 99) < 0.03
    assert np.median(actual.foreground[4:][truth["behind_screen"][4:]]) == pytest.approx(30)


def test_transmittance_is_unknown_without_unoccluded_hidden_points(small_simulation):
    truth = small_simulation.truth
    truth = truth | {
        key: truth[key][:, 20:28, 28:36] for key in ("foreground", "hidden", "behind_screen")
    }
    truth["rays"] = truth["rays"][20:28, 28:36]
    actual, reflectance = compute_scene_intensities(truth, 4, 0.2)
    assert np.isnan(actual.screen_transmittance)
    np.testing.assert_allclose(actual.hidden[:4], 0.2 * reflectance[:4], rtol=1e-5)
