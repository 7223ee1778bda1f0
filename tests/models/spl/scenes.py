"""In-memory captures, and synthetic histograms sampled from the sensor model."""

import io

import numpy as np
from scipy.special import erf

from models.spl.capture.archive import open_archive
from models.spl.capture.reader import read_capture
from models.spl.sensor.impulse_response import centre_responses
from models.spl.settings import CaptureLimits, ReconstructionSettings

TIMES = np.linspace(-40, 80, 4801)


def make_capture(arrays, settings=ReconstructionSettings(), without=(), **overrides):
    """Open `arrays` as a capture, after applying `overrides` and omitting the names `without`."""
    file = io.BytesIO()
    np.savez(
        file, **{name: value for name, value in (arrays | overrides).items() if name not in without}
    )
    return read_capture(open_archive(file), settings, CaptureLimits())


def evaluate_pulse(times, width=8.0, blur=2.0):
    """Evaluate a unit-area rectangular pulse with error-function edges at `times`."""
    return (erf((times + width / 2) / blur) - erf((times - width / 2) / blur)) / (2 * width)


RESPONSES = centre_responses(TIMES, evaluate_pulse(TIMES), evaluate_pulse(TIMES, blur=3.0))


def simulate_counts(expected_rate, cycles, dead_bins, seed=0):
    """Sample counts with pile-up for `expected_rate` (..., B), in photons per histogram."""
    rng, counts = np.random.default_rng(seed), np.zeros(expected_rate.shape, np.int64)
    for bin_index in range(expected_rate.shape[-1]):
        active_cycles = cycles - counts[..., max(bin_index - dead_bins, 0) : bin_index].sum(-1)
        counts[..., bin_index] = rng.binomial(
            active_cycles, -np.expm1(-expected_rate[..., bin_index] / cycles)
        )
    return counts.astype(np.float32)


def make_wall_arrays(expected_rate, **arrays):
    """Return the arrays of one view with Poisson counts, in 10 cm bins that start at range 0."""
    counts = np.random.default_rng(0).poisson(expected_rate)
    defaults = {"bin_width_s": 0.2 / 299_792_458, "zero_bin": 0, "fov_deg": 20, "cycles": 10**9}
    return {"histograms": counts, "dead_time_s": 0} | defaults | arrays
