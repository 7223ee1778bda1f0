"""Depth metrics, and comparison of a result with a clean capture."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import InputError
from models.spl.evaluation.compare import compare_reconstruction
from models.spl.evaluation.metrics import compute_depth_metrics
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.models.spl.capture_files import run_command, save_arrays


@given(seed=st.integers(0, 999), pixel_count=st.integers(1, 40), missing_fraction=st.floats(0, 0.8))
def test_metrics_match_a_brute_force_reference(seed, pixel_count, missing_fraction):
    rng = np.random.default_rng(seed)
    origins, rays = rng.normal(0, 0.1, (pixel_count, 3)), np.eye(3)[rng.integers(0, 3, pixel_count)]
    reference = rng.uniform(1, 4, pixel_count)
    predicted = reference + rng.normal(0, 0.3, pixel_count)
    predicted[1:][rng.random(pixel_count - 1) < missing_fraction] = np.nan
    predicted_points, reference_points = (
        origins + ranges[:, None] * rays for ranges in (predicted, reference)
    )
    distances = np.linalg.norm(
        predicted_points[np.isfinite(predicted), None] - reference_points, axis=-1
    )
    to_reference, to_predicted = distances.min(axis=1), distances.min(axis=0)
    precision, recall = (to_reference < 0.2).mean(), (to_predicted < 0.2).mean()
    scores = compute_depth_metrics(predicted, reference, origins, rays, 0.2)
    assert scores.cd == pytest.approx((to_reference.mean() + to_predicted.mean()) / 2)
    assert scores.f1 * (precision + recall) == pytest.approx(2 * precision * recall)
    assert scores.l1 == pytest.approx(np.nan_to_num(abs(predicted - reference), nan=2).mean())
    assert scores.coverage == len(to_reference) / pixel_count


@pytest.fixture(scope="module")
def simulation():
    return simulate_screen(SimulationConfig.from_preset("tiny", views=2))


def write_depth_file(result_directory, simulation, **overrides):
    """Save the ground truth, which has the arrays of a result, as depth.npz."""
    save_arrays(result_directory / "depth.npz", simulation.truth | overrides)
    return result_directory


def test_ground_truth_scores_high_on_captured_and_query_views(tmp_path, simulation):
    clean, mask = (
        save_arrays(tmp_path / "clean.h5", simulation.clean),
        save_arrays(tmp_path / "mask.npz", simulation.truth),
    )
    report = json.loads(
        run_command(
            "compare", write_depth_file(tmp_path, simulation), clean, "--mask", mask, "--json"
        ).stdout
    )
    assert report["views"] == [0, 1, 2]
    assert report["threshold_metres"] == pytest.approx(0.2248, abs=1e-4)
    for group, view_count in (("captured", 2), ("query", 1)):
        scores = report["scores"][group]
        assert scores["hidden"]["pixels"] > 0.9 * view_count * 24 * 32
        assert scores["hidden"]["f1"] > 0.98 and scores["hidden"]["l1"] < 0.04
        assert 0 < scores["object"]["pixels"] < scores["behind_screen"]["pixels"]


def test_foreground_as_hidden_layer_scores_low(tmp_path, simulation):
    result_directory = write_depth_file(tmp_path, simulation, hidden=simulation.truth["foreground"])
    scores = compare_reconstruction(
        result_directory, save_arrays(tmp_path / "clean.npz", simulation.clean)
    ).scores["query"]
    assert scores["behind_screen"].f1 < 0.2 and scores["behind_screen"].l1 > 2


def test_views_match_by_pose_in_any_order_and_convention(tmp_path, simulation):
    poses = simulation.clean["poses"][::-1] * [1, -1, -1, 1]
    poses[1, 0, 3] += 0.1
    reordered = {"poses": np.linalg.inv(poses), "histograms": simulation.clean["histograms"][::-1]}
    hidden = simulation.truth["hidden"].copy()
    hidden[0] = np.nan
    clean = save_arrays(tmp_path / "clean.npz", simulation.clean | reordered)
    output = run_command(
        "compare", write_depth_file(tmp_path, simulation, hidden=hidden) / "depth.npz", clean
    )
    rows = {tuple(line.split()[:2]): line.split()[3:] for line in output.stdout.splitlines()}
    assert rows["captured", "hidden"] == ["0.000", "2.000", "-", "0.000"]
    assert float(rows["query", "hidden"][-1]) > 0.98
    assert "skipped 1 clean views" in output.stderr


def test_mismatched_inputs_are_rejected(tmp_path, simulation):
    clean, result_directory = simulation.clean, write_depth_file(tmp_path, simulation)
    shifted_poses = clean["poses"].copy()
    shifted_poses[:, 2, 3] += 0.05
    for overrides, message in (
        ({"poses": shifted_poses}, "no pose is within"),
        ({"distortion": np.zeros(4)}, "the same lens"),
        ({"histograms": clean["histograms"][:, :20], "range_offset": np.zeros((20, 32))}, "pixels"),
    ):
        with pytest.raises(InputError, match=message):
            compare_reconstruction(
                result_directory, save_arrays(tmp_path / "clean.npz", clean | overrides)
            )
    path = save_arrays(tmp_path / "clean.npz", clean)
    np.save(tmp_path / "mask.npy", simulation.truth["object"][:2])
    with pytest.raises(InputError, match=r"mask\.npy.*\(3, 24, 32\)"):
        compare_reconstruction(result_directory, path, tmp_path / "mask.npy")
    with pytest.raises(InputError, match="specify the result first"):
        compare_reconstruction(path, result_directory / "depth.npz")
    with pytest.raises(InputError, match="`rays` has shape"):
        compare_reconstruction(
            write_depth_file(tmp_path, simulation, rays=simulation.truth["rays"][1:]), path
        )
