"""Detection and estimation of the backscatter profile that all rays share."""

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from scipy.optimize import isotonic_regression

from models.array_types import Array
from models.spl.sensor.backscatter import (
    PEAK_END_FRACTION,
    compute_segment_windows,
    render_echo_rate,
)
from models.spl.sensor.echo_search import FIT_COLUMN_COUNT
from models.spl.sensor.impulse_response import ImpulseResponses

MIN_RAYS = 16
MIN_Z_SCORE = 10.0  # of the excess rate at range 0
MIN_CONTRAST = 0.5  # of the peak, relative to the constant background
MIN_ONSET_FRACTION = 0.35  # of the peak, at range 0; a surface has no signal there
MIN_TAIL_FRACTION = 0.02  # of the peak, at twice the range of its end
MIN_RAY_FRACTION = 0.02  # of the rays, that must reach a bin for it to be estimated
# The profile is truncated below the larger of these fractions.
BACKGROUND_CUTOFF, PEAK_CUTOFF = 0.1, 1e-4


def detect_backscatter(
    counts: Array, exposure: Array, zero_bin: float, is_pileup_known: bool
) -> Array:
    """Return an initial profile (K,) in photons per bin, or an empty array if there is none.

    Backscatter is a signal in most rays of `counts` (P,B) that starts at range 0, the position
    `zero_bin`, and has a long tail.
    """
    empty, valid_mask = np.zeros(0, np.float32), exposure.any(0)
    onset = max(int(np.ceil(zero_bin)), int(valid_mask.argmax()))
    if len(counts) < MIN_RAYS or onset >= len(valid_mask) - 2 or onset > max(zero_bin, 0) + 2:
        return empty
    total_exposure = exposure.sum(0).clip(1e-6)
    mean_rate = counts.sum(0) / total_exposure
    # The median excludes surfaces. Its offset covers the bias of a median of few photons.
    median_rate = np.median(uniform_filter1d(counts / exposure.clip(1e-3), 3, axis=1), 0)
    rate = np.minimum(mean_rate, 1.03 * median_rate + 0.3)
    background = float(np.median(rate[valid_mask]))
    excess = (rate - background).clip(0)

    running_maximum = np.maximum.accumulate(excess[onset:])
    end = onset + int((excess[onset:] < PEAK_END_FRACTION * running_maximum).argmax())
    peak = onset + int(excess[onset : end + 1].argmax())
    tail_excess = excess[min(2 * end - onset, len(excess) - 1)]
    # Unknown pile-up also makes a constant background decay, but from the first bin.
    has_rising_edge = rate[valid_mask][0] < 0.75 * rate[peak]
    if not (
        excess[onset] > MIN_Z_SCORE * np.sqrt((rate[onset] + 1e-3) / total_exposure[onset])
        and excess[peak] > MIN_CONTRAST * background
        and excess[onset] > MIN_ONSET_FRACTION * excess[peak]
        and tail_excess > MIN_TAIL_FRACTION * excess[peak]
        and (is_pileup_known or has_rising_edge)
    ):
        return empty

    # The profile is measured up to the nearest surfaces, where the rate rises again.
    envelope = np.minimum.accumulate(excess[end:])
    rising = np.flatnonzero(excess[end:] > 1.1 * envelope + 0.01 * excess[peak])
    measured_bins = end + 1 + int(excess[end : end + rising.min(initial=len(excess))].argmin())
    profile = _extrapolate_profile(excess, measured_bins, zero_bin)
    # In a short histogram the median includes backscatter, so the cutoff uses a lower quantile.
    min_background = float(np.quantile(rate[valid_mask], 0.1))
    cutoff = max(BACKGROUND_CUTOFF * min_background, PEAK_CUTOFF * excess[peak])
    bin_count = end + int((profile[end:] > cutoff).sum())
    profile[end:] = np.minimum(profile[end:], np.maximum(envelope, 0.25 * profile[end:]))
    return profile[:bin_count].astype(np.float32)


def update_backscatter_profile(
    profile: Array,
    counts: Array,
    exposure: Array,
    fits: Array,
    responses: ImpulseResponses,
    zero_bin: float,
) -> Array:
    """Apply one Fisher scoring step to `profile` (K,), from the bins before each first echo."""
    bin_count, fit_tensor = len(profile), torch.from_numpy(fits)
    counts, exposure = counts[:, :bin_count], exposure[:, :bin_count]
    rate = render_echo_rate(fit_tensor, responses, bin_count).numpy() + fits[:, FIT_COLUMN_COUNT:]
    windows = compute_segment_windows(fit_tensor, bin_count, responses.width)[:, 0].numpy()
    peak = int(profile.argmax())
    gain = fits[:, FIT_COLUMN_COUNT + peak, None] / profile[peak]
    derivative = gain * (windows == 1)
    score = (derivative * (counts / rate - exposure)).sum(0)
    information = (derivative**2 * exposure / rate).sum(0) + 1e-9
    updated = (profile + score / information).clip(0).astype(float)
    updated[peak:] = isotonic_regression(
        updated[peak:], weights=information[peak:], increasing=False
    ).x
    measured_bins = max(int(((windows == 1).mean(0) >= MIN_RAY_FRACTION).sum()), peak + 1)
    return _extrapolate_profile(updated, measured_bins, zero_bin).astype(np.float32)


def _extrapolate_profile(profile: Array, measured_bins: int, zero_bin: float) -> Array:
    """Replace the bins after the first `measured_bins` with an inverse-square decay."""
    ranges = (np.arange(measured_bins - 1, len(profile)) - zero_bin).clip(1)
    tail = profile[measured_bins - 1] * (ranges[0] / ranges) ** 2
    return np.concatenate([profile[: measured_bins - 1], tail])
