"""The simulated pulse, detector and scene, and the files that a simulation writes."""

import numpy as np
import pytest

from models.errors import InputError, LimitError
from models.spl.simulate import screen as screen_module
from models.spl.simulate.screen import SimulationConfig, simulate_screen, write_simulation
from models.spl.simulate.sensor import Pulse, sample_counts
from tests.models.spl.capture_files import read_capture_file, run_command

TINY = SimulationConfig.from_preset("tiny")


def find_half_maximum_midpoint(rates):
    positions = np.linspace(0, len(rates) - 1, 50 * len(rates))
    curve = np.interp(positions, np.arange(len(rates)), rates)
    return positions[curve >= curve.max() / 2][[0, -1]].mean()


@pytest.mark.parametrize("tail_fraction", [0.04, 0.3])
@pytest.mark.parametrize("position", [30, 30.3, 41.75])
def test_echo_position_is_the_half_maximum_midpoint(position, tail_fraction):
    rates = np.zeros((2, 100), np.float32)
    Pulse.create_flat_top(8, 1.5, tail_fraction).add_echoes(
        rates, np.array([position, np.inf]), np.array([2.0, 2.0])
    )
    assert find_half_maximum_midpoint(rates[0]) == pytest.approx(position, abs=0.05)
    assert rates.sum(axis=1) == pytest.approx([2, 0], abs=0.01)


@pytest.mark.parametrize("dead_bins", [0, 3, 40])
def test_counts_match_a_per_cycle_detector_simulation(dead_bins):
    rates, cycles, rng = np.full(16, 0.03), 40_000, np.random.default_rng(0)
    rates[4:7] = 0.8
    next_active_bin, expected = np.zeros(cycles), []
    for index, rate in enumerate(rates):
        detection_mask = (rng.poisson(rate, cycles) > 0) & (next_active_bin <= index)
        next_active_bin[detection_mask] = index + 1 + dead_bins
        expected.append(detection_mask.sum())
    actual = sample_counts(rates[None], cycles, dead_bins, rng)[0].astype(float)
    assert (abs(actual - expected) < 4 * np.sqrt(actual + expected)).all()


def test_echo_ranges_match_the_ground_truth(tmp_path):
    noise_free_options = {
        "pulse_width_bins": 1,
        "ambient_rate": 0,
        "dead_bins": 0,
        "cycles": 10**6,
        "light": 0.05,
    }
    files = write_simulation(
        tmp_path, SimulationConfig.from_preset("tiny", screen="curtain", **noise_free_options)
    )
    truth = np.load(files.truth)

    def compute_range_errors(capture, counts, expected):
        peak_mask = abs(np.arange(128) - counts.argmax(axis=-1)[..., None]) <= 3
        centroid = (
            (counts * peak_mask) @ np.arange(128) / np.maximum((counts * peak_mask).sum(axis=-1), 1)
        )
        return abs(capture.compute_ranges(centroid) - expected)[
            ~truth["edge"][: len(expected)] & ~capture.dead_pixel_mask
        ]

    capture, counts = read_capture_file(files.capture)
    assert np.percentile(compute_range_errors(capture, counts, truth["foreground"][:3]), 95) < 0.03
    clean, counts = read_capture_file(files.clean)
    assert np.percentile(compute_range_errors(clean, counts, truth["hidden"]), 95) < 0.03
    poses = np.concatenate([capture.header.poses, capture.header.query_poses])
    np.testing.assert_allclose(clean.header.poses, poses)


@pytest.mark.parametrize("seed", range(3))
def test_all_views_observe_the_same_geometry(seed):
    truth = simulate_screen(SimulationConfig.from_preset("tiny", seed=seed)).truth
    rays = np.einsum("vij,hwj->vhwi", truth["poses"][:, :3, :3], truth["rays"])
    origins, occluded_mask = truth["poses"][:, None, None, :3, 3], truth["behind_screen"]
    screen = (origins + truth["foreground"][..., None] * rays)[occluded_mask]
    np.testing.assert_allclose(screen[:, 1], 0, atol=1e-5)
    walls = (origins + truth["hidden"][..., None] * rays)[~truth["object"]]
    plane_distances = abs(walls[:, [0, 0, 1, 2, 2]] - [-3.6, 3.6, 3.9, 0, 3.4])
    assert plane_distances.min(axis=1).max() < 1e-5
    assert (
        occluded_mask[truth["object"]].mean() > 0.9 and truth["object"].sum(axis=(1, 2)).min() > 10
    )
    assert set(np.unique(truth["echo_state"])) >= {1, 2}


def test_layers_are_equal_without_a_screen():
    truth = simulate_screen(SimulationConfig.from_preset("tiny", screen="none")).truth
    np.testing.assert_array_equal(truth["foreground"], truth["hidden"])
    assert truth["echo_state"].max() == 1


@pytest.mark.parametrize(("output_name", "capture"), [("a", "a/capture.npz"), ("a.h5", "a.h5")])
def test_command_output_matches_the_in_memory_simulation(
    tmp_path, monkeypatch, output_name, capture
):
    monkeypatch.setattr(screen_module, "BLOCK_BINS", 2**15)
    run_command(
        "simulate",
        "screen",
        "-o",
        tmp_path / output_name,
        "--size",
        "tiny",
        "--views",
        2,
        "--seed",
        5,
    )
    simulation = simulate_screen(SimulationConfig.from_preset("tiny", views=2, seed=5))
    np.testing.assert_array_equal(
        read_capture_file(tmp_path / capture)[1], simulation.capture["histograms"]
    )
    assert len(list(tmp_path.rglob("[!.]*.*"))) == 3


def test_invalid_parameters_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"light must be .* not nan"):
        SimulationConfig(light=float("nan"))
    with pytest.raises(LimitError, match="fewer views"):
        SimulationConfig(views=100, rows=1000, columns=1000)
    with pytest.raises(InputError, match=r"\.npz or \.h5"):
        write_simulation(tmp_path / "a.ply", TINY)
