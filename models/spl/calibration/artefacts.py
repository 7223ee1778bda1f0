"""Detection of sensor and firmware artefacts in a sample of histograms (P,B)."""

import numpy as np
from scipy.ndimage import maximum_filter1d

from models.array_types import Array

MIN_UNGATED_BINS = 32  # fewer nonzero bins may be a single echo without background
MAX_PEAK_PHOTONS = 1e4  # the median peak that is assigned to noiseless histograms


def find_gated_bins(counts: Array, nonzero_bin_mask: Array) -> Array:
    """Return the mask (B,) of the bins that contain no measurement.

    These are gated or padded bins, and an overflow bin at either end that accumulates out-of-range
    photons. `nonzero_bin_mask` marks the bins that are nonzero in any ray of the capture.
    """
    gated_bin_mask = np.zeros(len(nonzero_bin_mask), bool)
    # An empty bin indicates gating only if the background makes all other bins nonzero.
    if (
        nonzero_bin_mask.sum() >= MIN_UNGATED_BINS
        and np.quantile((counts > 0).sum(0)[nonzero_bin_mask], 0.1) >= 5
    ):
        gated_bin_mask = ~nonzero_bin_mask
    ungated_bins = np.flatnonzero(~gated_bin_mask)
    for end_bin, adjacent_bin in (ungated_bins[:2], ungated_bins[:-3:-1]):
        excess = counts[:, end_bin].astype(float) - 2 * counts[:, adjacent_bin]
        gated_bin_mask[end_bin] = excess.sum() > 5 * np.linalg.norm(excess)
    return gated_bin_mask


def find_stuck_rays(counts: Array, max_photons: float) -> Array:
    """Return the mask of rays in `counts` (…,B) that exceed `max_photons` and are nearly flat."""
    totals = counts.sum(-1)
    mask = totals > max_photons
    mask[mask] = np.median(counts[mask], -1) > totals[mask] / counts.shape[-1] / 2
    return np.asarray(mask)


def estimate_integer_gain(counts: Array) -> float:
    """Return the increment per photon of integer `counts`, from the spacing of their values."""
    values = np.unique(counts[(counts > 0) & (counts < 2**24)]).astype(np.int64)
    if len(values) < 4:
        return 1.0
    # Rounding removes the common divisor of a fractional gain, but the lowest values still show it.
    gain = values[3] / 4
    if gain > 1.5 and (abs(values[:4] - gain * np.arange(1, 5)) < 1).all():
        return float(gain)
    return float(np.gcd.reduce(values)) if len(values) >= 16 else 1.0


def estimate_photons_per_unit(counts: Array) -> float:
    """Return the scale at which the variance of `counts` equals their mean (Poisson noise)."""
    counts = counts.astype(float)
    window_sum = counts[:, :-2] + counts[:, 1:-1] + counts[:, 2:]
    local_maximum = maximum_filter1d(window_sum, 9, axis=1)
    background_mask = local_maximum <= np.quantile(local_maximum, 0.8, axis=1, keepdims=True)
    variance_sum = (np.diff(counts, 2, axis=1) ** 2 * background_mask).sum() / 6
    max_scale = MAX_PEAK_PHOTONS / float(np.median(counts.max(1)))
    if variance_sum > 0:
        return float(min((window_sum * background_mask).sum() / 3 / variance_sum, max_scale))
    return max_scale
