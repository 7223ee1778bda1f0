"""Sensor and firmware artefacts in the histograms must not be reconstructed as surfaces."""

import math

import numpy as np
import pytest

from models.spl.progress import ProgressTracker
from models.spl.rays.ray_classes import IGNORED
from models.spl.reconstruction import extract_observations
from models.spl.settings import ReconstructionSettings
from tests.models.spl.scenes import make_capture, make_wall_arrays

BINS = np.arange(300)
WALL_POSITION = 120 + np.linspace(0, 12, 24 * 32).reshape(24, 32, 1)
PILEUP_KEYS = ["cycles", "dead_time_s"]


def evaluate_gaussian(times):
    return np.exp(-0.5 * (times / 1.5) ** 2) / 3.76


def observe_capture(arrays, kernels, **changes):
    return extract_observations(make_capture(arrays, **changes), ReconstructionSettings(), kernels)


def assert_single_wall_echo(observations, tolerance_metres=0.02):
    """Check the echoes, because ray classification would remove isolated false detections."""
    near, far = np.moveaxis(observations.echoes.position[0], -1, 0)
    assert np.isfinite(far).mean() < 0.01
    assert np.mean(abs(near - WALL_POSITION[..., 0]) < 1) > 0.99
    assert abs(np.nanmedian(near - WALL_POSITION[..., 0])) / 10 < tolerance_metres


@pytest.mark.parametrize("photons", [300, 2000, 100_000])
@pytest.mark.parametrize("extra_arrays", [{}, {"response": evaluate_gaussian(np.arange(-20, 20))}])
def test_uniform_wall_gives_no_spurious_pileup(kernels, extra_arrays, photons):
    arrays = make_wall_arrays(
        0.2 + photons * evaluate_gaussian(BINS - WALL_POSITION), **extra_arrays
    )
    observations = observe_capture(arrays, kernels, without=PILEUP_KEYS)
    assert math.isinf(observations.calibration.pileup.cycles)
    assert_single_wall_echo(observations)


@pytest.mark.parametrize("gated_bins", [np.r_[:40, 220:300], np.r_[170:230]])
def test_gated_bins_do_not_bias_background(kernels, gated_bins):
    arrays = make_wall_arrays(3 + 300 * evaluate_gaussian(BINS - WALL_POSITION))
    arrays["histograms"][..., gated_bins] = 0
    observations = observe_capture(arrays, kernels)
    assert_single_wall_echo(observations)
    assert observations.echoes.background.mean() == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("spike_bin", [0, 299])
def test_overflow_bin_is_not_detected_as_echo(kernels, spike_bin):
    rate = 0.2 + 300 * evaluate_gaussian(BINS - WALL_POSITION) + 30 * np.equal(BINS, spike_bin)
    assert_single_wall_echo(observe_capture(make_wall_arrays(rate, zero_bin=-0.5), kernels))


def test_rays_with_only_overflow_counts_have_no_echo(kernels):
    counts = np.zeros((24, 32, 64))
    counts[:5, :, 30], counts[5:, :, 0] = 0.5, 0.5
    anchors = observe_capture(
        make_wall_arrays(0, histograms=counts), kernels
    ).classification.anchors[0, ..., 0]
    assert np.isfinite(anchors[:5]).all()
    assert np.isnan(anchors[5:]).all()


def test_empty_bins_are_not_gated_without_background(kernels):
    observations = observe_capture(
        make_wall_arrays(300 * evaluate_gaussian(BINS - WALL_POSITION)), kernels
    )
    assert not observations.calibration.gated_bin_mask.any()
    assert_single_wall_echo(observations)


def evaluate_tailed_pulse(times):
    return evaluate_gaussian(times) + 0.008 * np.exp(-abs(times) / 30) * (times > 0)


def evaluate_pulse_with_afterpulse(times):
    return evaluate_gaussian(times) + 0.03 * evaluate_gaussian(times - 50)


@pytest.mark.parametrize(
    "evaluate_response", [evaluate_tailed_pulse, evaluate_pulse_with_afterpulse]
)
@pytest.mark.parametrize("pedestal", [0, 0.01])
def test_measured_response_retains_full_support(kernels, evaluate_response, pedestal):
    response = np.random.default_rng(0).poisson(
        1e6 * (evaluate_response(np.arange(-30, 250)) + pedestal)
    )
    arrays = make_wall_arrays(
        0.2 + 2000 * evaluate_response(BINS - WALL_POSITION), response=response
    )
    assert_single_wall_echo(observe_capture(arrays, kernels))


def test_pedestal_is_subtracted_from_short_response(kernels):
    arrays = make_wall_arrays(
        0.2 + 2000 * evaluate_gaussian(BINS - WALL_POSITION),
        response=evaluate_gaussian(np.arange(-9, 10)) + 0.02,
    )
    responses = observe_capture(arrays, kernels).calibration.responses
    assert abs(responses.visible - evaluate_gaussian(responses.times)).max() < 0.008


@pytest.mark.parametrize("without", [[], PILEUP_KEYS])
def test_stuck_pixel_is_excluded_and_does_not_bias_calibration(kernels, tiny_simulation, without):
    counts = tiny_simulation.capture["histograms"].copy()
    counts[:, 12, 16] = 2000
    observations = observe_capture(
        tiny_simulation.capture, kernels, without=without, histograms=counts
    )
    assert observations.calibration.pileup.cycles == pytest.approx(
        tiny_simulation.capture["cycles"], rel=0.1
    )
    assert np.isnan(observations.classification.anchors[:, 12, 16]).all()


@pytest.mark.parametrize(("gain", "background"), [(2, 0.2), (8, 0.2), (7.3, 0.2), (16, 40)])
def test_integer_gain_is_estimated_and_gives_no_false_echoes(kernels, gain, background):
    arrays = make_wall_arrays(background + 2000 * evaluate_gaussian(BINS - WALL_POSITION))
    observations = observe_capture(arrays, kernels, histograms=np.rint(arrays["histograms"] * gain))
    assert observations.calibration.photons_per_unit == pytest.approx(1 / gain, rel=0.02)
    assert_single_wall_echo(observations)


def test_view_without_photons_is_ignored(kernels, tiny_simulation):
    counts, tracker = tiny_simulation.capture["histograms"].copy(), ProgressTracker()
    counts[1] = 0
    capture = make_capture(tiny_simulation.capture, histograms=counts)
    ray_class = extract_observations(
        capture, ReconstructionSettings(), kernels, tracker
    ).classification.ray_class
    assert (ray_class == IGNORED).all((1, 2)).tolist() == [False, True, False]
    assert "views with no photons were left out of the fit: 1" in tracker.warnings


@pytest.mark.parametrize("without", [[], PILEUP_KEYS])
def test_long_tail_is_not_detected_as_echo(kernels, without):
    arrays = make_wall_arrays(0.2 + 2000 * evaluate_tailed_pulse(BINS - WALL_POSITION))
    assert_single_wall_echo(observe_capture(arrays, kernels, without=without))


@pytest.mark.parametrize("evaluate_response", [evaluate_gaussian, evaluate_tailed_pulse])
@pytest.mark.parametrize(("gap", "photons"), [(12, 200), (12, 1500), (18, 1500)])
def test_nearby_second_echo_is_not_estimated_as_tail(kernels, evaluate_response, gap, photons):
    rate = (
        0.2
        + 2000 * evaluate_response(BINS - WALL_POSITION)
        + photons * evaluate_response(BINS - WALL_POSITION - gap)
    )
    position = observe_capture(make_wall_arrays(rate), kernels).echoes.position[0]
    assert np.mean(abs(position - WALL_POSITION - [0, gap]) < 1.5) > 0.99
