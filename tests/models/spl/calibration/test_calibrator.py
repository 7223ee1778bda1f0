"""Estimation of the responses, the cycles and the dead time from a capture."""

import math

import numpy as np
import pytest

from models.errors import InputError
from models.spl.calibration.calibrator import calibrate_sensor
from models.spl.reconstruction import extract_observations
from models.spl.settings import ReconstructionSettings
from tests.models.spl.scenes import evaluate_pulse, make_capture, make_wall_arrays, simulate_counts

BINS = np.arange(200)


def make_two_layer_arrays(cycles, dead_bins, photons=6000):
    rng = np.random.default_rng(2)
    near, far = rng.uniform(30, 50, (30, 30, 1)), rng.uniform(90, 130, (30, 30, 1))
    rate = 1 + photons * rng.uniform(0.05, 1, near.shape) * evaluate_pulse(BINS - near)
    rate += photons / 10 * evaluate_pulse(BINS - far, blur=4.0)
    return make_wall_arrays(0, histograms=simulate_counts(rate, cycles, dead_bins))


def calibrate_arrays(arrays, kernels, **changes):
    return calibrate_sensor(make_capture(arrays, **changes), True, kernels, lambda fraction: None)


@pytest.mark.parametrize(("cycles", "dead_bins"), [(5000, 12), (3000, 70), (8000, 200)])
def test_cycles_dead_time_and_responses_are_estimated(kernels, cycles, dead_bins):
    calibration = calibrate_arrays(
        make_two_layer_arrays(cycles, dead_bins), kernels, without=["cycles", "dead_time_s"]
    )
    assert calibration.pileup.cycles == pytest.approx(cycles, rel=0.05)
    assert min(calibration.pileup.dead_bins, 150) == pytest.approx(min(dead_bins, 150), rel=0.1)
    responses = calibration.responses
    assert abs(responses.visible - evaluate_pulse(responses.times)).max() < 0.004
    assert abs(responses.hidden - evaluate_pulse(responses.times, blur=4.0)).max() < 0.006
    assert sum("estimated" in warning for warning in calibration.warnings) == 3


@pytest.mark.parametrize("photons", [40, 3000])
def test_poisson_model_is_selected_without_pileup(kernels, photons):
    calibration = calibrate_arrays(
        make_two_layer_arrays(10**9, 10, photons), kernels, without=["cycles", "dead_time_s"]
    )
    assert math.isinf(calibration.pileup.cycles)
    assert any("Poisson" in warning for warning in calibration.warnings)


def test_cycles_below_observed_counts_are_rejected(kernels):
    with pytest.raises(InputError, match="`cycles` is 500"):
        calibrate_arrays(make_two_layer_arrays(5000, 12), kernels, cycles=500, dead_time_s=8e-9)


def extract_anchors(arrays, kernels):
    return extract_observations(
        make_capture(arrays), ReconstructionSettings(), kernels
    ).classification.anchors[0]


SLANT = np.linspace(0, 3, 16)[:, None, None] + np.zeros((16, 16, 1))


@pytest.mark.parametrize("width", [1.5, 8, 90])
@pytest.mark.parametrize("is_measured", [False, True])
def test_ranges_are_unbiased_for_any_pulse_width(kernels, width, is_measured):
    bins, position = np.arange(900), 400 + SLANT
    arrays = make_wall_arrays(0.05 + 2000 * evaluate_pulse(bins - position, width, width / 3))
    if is_measured:  # delayed, unnormalised and with a pedestal
        arrays["response"] = 0.01 + 50 * evaluate_pulse(bins - 200.0, width, width / 3)
    anchors = extract_anchors(arrays, kernels)
    assert abs(np.mean(anchors[..., 0] - position[..., 0] / 10)) < 0.003 * width + 0.005
    assert np.isnan(anchors[..., 1]).all()


@pytest.mark.parametrize("unit", [1e-4, 37.3])
def test_echoes_are_invariant_to_count_scale(kernels, unit):
    arrays = make_wall_arrays(
        1 + 900 * evaluate_pulse(BINS - 40 - SLANT) + 80 * evaluate_pulse(BINS - 90.0)
    )
    expected = extract_anchors(arrays, kernels)
    actual = extract_anchors(arrays | {"histograms": arrays["histograms"] * unit}, kernels)
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_real_sensor_anchors_are_linear_in_plane_distance(kernels, data_directory):
    sweep = np.load(data_directory / "spl/real/plane_sweep.npz")
    counts, distance = sweep["histograms"].reshape(-1, 9, 128), sweep["distance"]
    arrays = {"histograms": counts, "bin_width_s": 92.3e-12, "fov_deg": 5}
    observations = extract_observations(make_capture(arrays), ReconstructionSettings(), kernels)
    ranges = observations.classification.anchors[0, distance > 0.05, 4, 0]
    distance = distance[distance > 0.05]
    assert np.std(np.polyval(np.polyfit(ranges, distance, 1), ranges) - distance) < 0.003
    assert 3e6 < observations.calibration.pileup.cycles < 5e6
