"""Voting, batching and the invariances of `Segmenter`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.datasets.synthetic.street import simulate_sweep
from models.errors import InputError
from models.js3c.serialisation.export import export_model
from models.js3c.serialisation.manifest import MAX_VOTES
from models.js3c.voxelisation import convert_to_voxel_units
from models.runtime.cancellation import ComputationCancelledError, cancel_when
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import PredictionRequest, Segmenter
from models.segmentation.tta import apply_vote_transform
from tests.models.js3c.random_checkpoint import make_random_checkpoint


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    export_model(make_random_checkpoint(), model_directory)
    return Segmenter(model_directory, RuntimeOptions("cpu", "fp32"))


@pytest.fixture(scope="module")
def sweep():
    """The coordinates and intensities of a simulated sweep."""
    points = simulate_sweep(0, 16, 512).points
    return points[:, :3], points[:, 3]


def predict_logits(segmenter, xyz, intensity, votes):
    return segmenter.predict(xyz, intensity, votes, logits=True).logits


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("embedding", [True, False])
def test_engines_agree_on_every_architecture_variant(tmp_path, sweep, residual, embedding):
    export_model(make_random_checkpoint(residual=residual, embedding=embedding), tmp_path)
    expected, *results = (
        predict_logits(Segmenter(tmp_path, RuntimeOptions(engine, "fp32", "cpu")), *sweep, votes=2)
        for engine in ("torch", "cpu", "onnx")
    )
    for actual in results:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_voting_averages_the_logits_of_the_fixed_transforms(segmenter, sweep):
    xyz, intensity = sweep
    position = convert_to_voxel_units(xyz, 20)
    vote_logits = []
    for vote_index in range(3):
        voxel_centres = apply_vote_transform(position, vote_index).floor().T.numpy() + 0.5
        vote_logits.append(predict_logits(segmenter, voxel_centres / 20, intensity, votes=1))
    prediction = segmenter.predict(xyz, intensity, votes=3, logits=True)
    np.testing.assert_allclose(prediction.logits, np.mean(vote_logits, axis=0), atol=1e-5)
    np.testing.assert_array_equal(prediction.labels, prediction.logits.argmax(1))
    max_probability = torch.tensor(prediction.logits).softmax(1).amax(1)
    np.testing.assert_allclose(prediction.confidence, max_probability, atol=1e-6)


def test_vote_transforms_are_distinct_isometries_that_preserve_the_z_axis():
    frame = torch.cat([torch.zeros(3, 1), torch.eye(3)], dim=1)
    transformed_frames = [apply_vote_transform(frame, index) for index in range(MAX_VOTES)]
    assert torch.equal(transformed_frames[0], frame)
    assert len({tuple(points.flatten().tolist()) for points in transformed_frames}) == MAX_VOTES
    for points in transformed_frames:
        axes = points[:, 1:] - points[:, :1]
        torch.testing.assert_close(axes.T @ axes, torch.eye(3), atol=1e-4, rtol=0)
        assert axes[2, 2] == pytest.approx(1, abs=1e-4)


@given(st.lists(st.tuples(*[st.sampled_from([500.0, -4e4, 1e7, -3e38, 1e300])] * 3), min_size=1))
def test_distant_outliers_are_labelled_and_affect_no_other_point(segmenter, sweep, outliers):
    xyz, intensity = sweep
    extended_xyz = np.vstack([xyz, outliers])
    extended_intensity = np.append(intensity, np.zeros(len(outliers), np.float32))
    actual = predict_logits(segmenter, extended_xyz, extended_intensity, votes=2)
    assert np.isfinite(actual).all() and len(actual) == len(extended_xyz)
    expected = predict_logits(segmenter, xyz, intensity, votes=2)
    np.testing.assert_allclose(actual[: len(xyz)], expected, atol=1e-5)


def test_georeferenced_coordinates_give_the_same_logits(segmenter, sweep):
    xyz, intensity = (np.floor(sweep[0].astype(np.float64) * 20) + 0.5) / 20, sweep[1]
    utm_xyz = xyz + np.array([142_031, 1_696_875, 37]) * 3.2
    actual = predict_logits(segmenter, utm_xyz, intensity, votes=1)
    expected = predict_logits(segmenter, xyz, intensity, votes=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_logits_do_not_depend_on_the_point_order(segmenter, sweep):
    xyz, intensity = sweep
    order = np.random.default_rng(0).permutation(len(xyz))
    actual = predict_logits(segmenter, xyz[order], intensity[order], votes=2)
    expected = predict_logits(segmenter, xyz, intensity, votes=2)[order]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("max_batch_points", [0, 10**6])
def test_batched_predictions_match_separate_ones(segmenter, sweep, max_batch_points, monkeypatch):
    xyz, intensity = sweep
    requests = [
        PredictionRequest(xyz[:point_count], intensity[:point_count], votes, logits=True)
        for point_count, votes in [(0, 1), (1, 3), (5000, 1), (0, 2), (300, 2)]
    ]
    expected = [segmenter.predict_batch([request])[0] for request in requests]
    monkeypatch.setattr(segmenter.engine, "max_batch_points", max_batch_points)
    actual = segmenter.predict_batch(requests)
    for request, batched, separate in zip(requests, actual, expected, strict=True):
        assert batched.logits.shape == (len(request.xyz), 19)
        np.testing.assert_allclose(batched.logits, separate.logits, atol=1e-5)


@pytest.mark.parametrize("votes", [0, 33])
def test_out_of_range_votes_are_rejected(segmenter, sweep, votes):
    with pytest.raises(InputError, match=f"1 to 32, not {votes}"):
        segmenter.predict(*sweep, votes)


@pytest.mark.parametrize("poll_count", [1, 5, 30])
def test_cancellation_stops_at_the_next_layer_and_has_no_later_effect(segmenter, sweep, poll_count):
    expected = predict_logits(segmenter, *sweep, votes=2)
    answers = iter([False] * (poll_count - 1) + [True])
    with pytest.raises(ComputationCancelledError), cancel_when(lambda: next(answers)):
        segmenter.predict(*sweep, votes=2)
    np.testing.assert_array_equal(predict_logits(segmenter, *sweep, votes=2), expected)


def test_other_engines_poll_for_cancellation_before_each_vote(tmp_path, sweep):
    export_model(make_random_checkpoint(widths=(16,)), tmp_path, compact=True)
    segmenter = Segmenter(tmp_path, RuntimeOptions("torch", device="cpu"))
    answers = iter([False, False, True])
    with pytest.raises(ComputationCancelledError), cancel_when(lambda: next(answers)):
        segmenter.predict(*sweep, votes=3)
