"""The pile-up model and the per-ray echo search."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from models.spl.sensor import echo_search, pileup
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    ECHO_COUNT,
    FIT_COLUMN_COUNT,
    POSITION,
    POSITION_ERROR,
    SearchCriteria,
)
from models.spl.sensor.pileup import Pileup
from tests.models.spl.scenes import RESPONSES, evaluate_pulse, simulate_counts

BINS, PILEUP = np.arange(160), Pileup(7000, 15)
CRITERIA = SearchCriteria(2 * np.log(len(BINS)), 2.0)


def simulate_histograms(*echoes, ray_count=200):
    """Simulate `echoes`, each a pair (photons, position) of scalars or per-ray arrays."""
    rate = np.full((ray_count, len(BINS)), 0.7)
    for index, (photons, position) in enumerate(echoes):
        response = evaluate_pulse(BINS - np.reshape(position, (-1, 1)), blur=3.0 if index else 2.0)
        rate += np.reshape(photons, (-1, 1)) * response
    return torch.from_numpy(simulate_counts(rate, PILEUP.cycles, PILEUP.dead_bins))


def run_search(search_echoes, counts, model=PILEUP):
    initial_fits = torch.zeros(len(counts), FIT_COLUMN_COUNT)
    return search_echoes(
        counts, pileup.compute_exposure(counts, model), initial_fits, RESPONSES, CRITERIA
    ).numpy()


def test_exposure_likelihood_matches_binomial_likelihood():
    cycles, counts = 1000, torch.tensor([[200.0, 150.0, 90.0, 7.0]])
    exposure = pileup.compute_exposure(counts, Pileup(cycles, 2))[0].numpy()
    for count, bin_exposure, live_cycles in zip(
        counts[0].numpy(), exposure, [1000, 800, 650, 760], strict=True
    ):
        rates = count / bin_exposure * np.array([1, 0.8, 1.2])
        exact = binom.logpmf(count, live_cycles, -np.expm1(-rates / cycles))
        approximate = count * np.log(rates) - bin_exposure * rates
        assert approximate[1:] - approximate[0] == pytest.approx(exact[1:] - exact[0], rel=0.01)


@given(st.integers(0, 200), st.integers(1, 10**7), st.floats(1e-4, 3))
def test_cpu_exposure_matches_reference(kernels, dead_bins, cycles, peak_rate):
    rate = cycles * peak_rate * np.random.default_rng(cycles).random((3, 100)) ** 8
    counts = torch.from_numpy(simulate_counts(rate, cycles, dead_bins))
    model = Pileup(cycles, dead_bins)
    expected = pileup.compute_exposure(counts, model)
    torch.testing.assert_close(
        kernels.compute_exposure(counts, model), expected, atol=2e-5, rtol=1e-4
    )


def test_cpu_search_matches_reference(kernels):
    rng = np.random.default_rng(1)
    first_position = rng.uniform(2, 120, 300)
    echoes = [
        (np.exp(rng.uniform(0, 9, 300)) * (rng.random(300) < 0.7), first_position + gap)
        for gap in (0, rng.uniform(3, 20, 300), rng.uniform(25, 45, 300))
    ]
    counts = simulate_histograms(*echoes, ray_count=300)
    counts[0] = 0
    actual = run_search(kernels.search_echoes, counts)
    expected = run_search(echo_search.search_echoes, counts)
    assert set(expected[:, ECHO_COUNT]) == {0, 1, 2, 3}
    equal_count_mask = actual[:, ECHO_COUNT] == expected[:, ECHO_COUNT]
    position_difference = abs(actual - expected)[:, POSITION : POSITION + 3].max(1)
    assert (equal_count_mask & (position_difference < 0.1)).mean() > 0.97


def test_position_and_amplitude_are_unbiased_under_pileup(kernels):
    counts = simulate_histograms((14_000, 40.3))
    fits = run_search(kernels.search_echoes, counts)
    assert fits[:, POSITION].mean() == pytest.approx(40.3, abs=0.02)
    assert fits[:, AMPLITUDE].mean() == pytest.approx(14_000, rel=0.01)
    assert fits[:, POSITION].std() == pytest.approx(np.median(fits[:, POSITION_ERROR]), rel=0.3)
    assert run_search(kernels.search_echoes, counts, Pileup())[:, POSITION].mean() < 39.5


@pytest.mark.parametrize("gap", [7, 10, 14, 40])
def test_weak_echo_is_detected_after_strong_echo(kernels, gap):
    fits = run_search(kernels.search_echoes, simulate_histograms((9000, 40), (350, 40 + gap)))
    detected_mask = (fits[:, ECHO_COUNT] >= 2) & (abs(fits[:, POSITION + 1] - 40 - gap) < 3)
    assert detected_mask.mean() > 0.95


def test_bic_has_low_false_detection_rate(kernels):
    assert (
        run_search(kernels.search_echoes, simulate_histograms())[:, ECHO_COUNT] == 0
    ).mean() > 0.92
    assert (
        run_search(kernels.search_echoes, simulate_histograms((3000, 50)))[:, ECHO_COUNT] == 1
    ).mean() > 0.92
