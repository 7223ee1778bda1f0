"""Seeded results match the recorded ones, within tolerances that hold across processors."""

import numpy as np
import pytest

from tests.contracts import samples


@pytest.fixture(scope="module")
def actual(http, new_job_id):
    return samples.compute_seeded_results(http, new_job_id)


@pytest.fixture(scope="module")
def expected():
    return samples.load_arrays((samples.SNAPSHOTS / "seeded_results.npz").read_bytes())


def test_segmentation_matches_snapshot(actual, expected):
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-4)
    second_logit, top_logit = np.sort(expected["logits"])[:, -2:].T
    unambiguous_mask = top_logit - second_logit > 2e-4
    assert unambiguous_mask.mean() > 0.95
    assert np.array_equal(actual["labels"][unambiguous_mask], expected["labels"][unambiguous_mask])


def test_calibration_matches_snapshot(actual, expected):
    np.testing.assert_allclose(actual["pulse_metres"], expected["pulse_metres"], rtol=0.01)
    for name in ("visible_response", "hidden_response"):  # each peaks at about 0.12
        np.testing.assert_allclose(actual[name], expected[name], atol=3e-3, err_msg=name)


def test_ray_classification_matches_snapshot(actual, expected):
    """A rounding difference can move a few of the 384 rays across a threshold."""
    assert np.mean(actual["echo_state"] == expected["echo_state"]) > 0.98
    matches = np.isclose(actual["anchors"], expected["anchors"], atol=0.02, equal_nan=True)
    assert matches.mean() > 0.97
    for name in ("screen_only", "edges"):
        assert abs(actual[name] - expected[name]) <= 3, name
