"""Backscatter and ghost echoes must be modelled, and a poor fit must be reported."""

import numpy as np
import pytest
import torch

from models.spl.checkpoint import deserialise_echoes, serialise_echoes
from models.spl.reconstruction import extract_observations
from models.spl.sensor import echo_search
from models.spl.sensor.backscatter import render_echo_rate, search_with_backscatter
from models.spl.sensor.echo_search import ECHO_COUNT, FIT_COLUMN_COUNT, POSITION, SearchCriteria
from models.spl.settings import ReconstructionSettings
from tests.models.spl.scenes import RESPONSES, evaluate_pulse, make_capture, make_wall_arrays

BINS = np.arange(160)
# A slanted wall, with a screen in front of it in the first 8 rows.
WALL_POSITION = np.linspace(70, 110, 24)[None, :, None] + np.zeros((20, 24, 1))
SCREEN_POSITION, SCREEN_MASK = 35.0, (np.arange(20) < 8)[:, None, None]
TRANSMITTANCE = np.where(SCREEN_MASK, 0.3, 1)
FOG_PROFILE = 120 / (1 + (BINS / 9) ** 2)


def compute_scene_rate(delay=0):
    screen = 2000 * SCREEN_MASK * evaluate_pulse(BINS - SCREEN_POSITION - delay)
    return screen + 900 * TRANSMITTANCE * evaluate_pulse(BINS - WALL_POSITION - delay)


def compute_fog_rate():
    transmittance = np.where(BINS > SCREEN_POSITION, TRANSMITTANCE, 1) * (BINS < WALL_POSITION)
    return np.random.default_rng(0).uniform(0.7, 1.3, (20, 24, 1)) * FOG_PROFILE * transmittance


def observe_rate(rate, kernels, **arrays):
    capture = make_capture(make_wall_arrays(0.7 + rate, **arrays))
    return extract_observations(capture, ReconstructionSettings(), kernels)


def assert_only_scene_echoes(observations):
    expected = np.where(
        SCREEN_MASK, [SCREEN_POSITION, 0] + WALL_POSITION * [0, 1], WALL_POSITION * [1, np.nan]
    )
    correct_mask = np.isclose(observations.echoes.position[0], expected, atol=1, equal_nan=True)
    assert correct_mask.all(-1).mean() > 0.97


def test_clear_scene_has_no_disturbance(kernels):
    observations = observe_rate(compute_scene_rate(), kernels)
    assert_only_scene_echoes(observations)
    (warning,) = observations.calibration.warnings
    assert "`response` is missing" in warning


def test_fog_is_modelled_as_background_and_checkpointed(kernels):
    observations = observe_rate(compute_scene_rate() + compute_fog_rate(), kernels)
    assert_only_scene_echoes(observations)
    calibration = observations.calibration
    assert calibration.responses.width == pytest.approx(8, abs=0.3)
    assert calibration.backscatter_profile[:60] == pytest.approx(FOG_PROFILE[:60], rel=0.1, abs=0.5)
    assert "fog" in calibration.warnings[-1]
    arrays = serialise_echoes(calibration, observations.echoes, 0)
    restored, _, _ = deserialise_echoes({key: np.asarray(value) for key, value in arrays.items()})
    np.testing.assert_array_equal(restored.backscatter_profile, calibration.backscatter_profile)


def test_cpu_search_with_backscatter_matches_reference(kernels):
    rate = (0.7 + compute_scene_rate() + compute_fog_rate())[::5, ::3].reshape(-1, len(BINS))
    counts = torch.from_numpy(np.random.default_rng(0).poisson(rate)).float()
    profile, criteria = torch.from_numpy(FOG_PROFILE[:120]).float(), SearchCriteria(15, 2)
    actual, expected = (
        search_with_backscatter(
            search, counts, torch.ones_like(counts), profile, RESPONSES, criteria
        )
        for search in (kernels.search_echoes, echo_search.search_echoes)
    )
    assert {1, 2} <= set(expected[:, ECHO_COUNT].tolist())
    difference = (actual - expected)[:, [POSITION, POSITION + 1, ECHO_COUNT]].abs().amax(1)
    assert (difference < 0.1).float().mean() > 0.9
    reference_rate, _ = echo_search.compute_expected_rate(actual, RESPONSES, torch.arange(120.0))
    rendered_rate = render_echo_rate(actual, RESPONSES, 120) + actual[:, FIT_COLUMN_COUNT:]
    assert (rendered_rate - reference_rate).abs().max() < 0.02 * reference_rate.max()


@pytest.mark.parametrize(("delay", "ratio"), [(14, 0.08), (45, 0.04)])
def test_afterpulse_is_learnt_from_the_capture(kernels, delay, ratio):
    observations = observe_rate(compute_scene_rate() + ratio * compute_scene_rate(delay), kernels)
    assert_only_scene_echoes(observations)
    responses = observations.calibration.responses
    energy = [responses.visible[abs(responses.times - time) < 6].sum() for time in (0, delay)]
    assert energy[1] / energy[0] == pytest.approx(ratio, rel=0.25)
    assert any("after-pulse" in warning for warning in observations.calibration.warnings)


def test_double_bounce_is_not_a_surface(kernels):
    position = WALL_POSITION - 40
    rate = 20_000 * evaluate_pulse(BINS - position) + 100 * evaluate_pulse(BINS - 2 * position)
    observations = observe_rate(rate, kernels)
    assert np.isfinite(observations.echoes.position[..., 1]).mean() < 0.02
    assert any("double bounce" in warning for warning in observations.calibration.warnings)


def test_incorrect_response_is_reported(kernels):
    response = evaluate_pulse(np.arange(-30, 30), width=20)
    warnings = observe_rate(compute_scene_rate(), kernels, response=response).calibration.warnings
    assert any("poorly" in warning for warning in warnings)
