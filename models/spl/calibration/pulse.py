"""The initial pulse shape, from a measured response or from a sample of histograms (P,B)."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.ndimage import uniform_filter1d

from models.array_types import Array
from models.spl.sensor.impulse_response import PHASES_PER_BIN, find_half_maximum_span

LONG_TAIL_WIDTHS = 8  # the delay after the peak at which a tail is tested, in pulse widths
MIN_TAIL_FRACTION = 0.001  # of the peak, at that delay
MAX_TAIL_FRACTION = 0.03  # of the peak; more is the main lobe or a second surface


@dataclass(frozen=True)
class InitialPulse:
    """A pulse of arbitrary scale and delay. Times are in bins of the capture."""

    times: Array
    values: Array
    width: float  # the full width at half maximum
    full_support: bool  # whether the responses must retain the entire tail


def estimate_initial_pulse(
    counts: Array, photons_per_unit: float, response: Array | None
) -> InitialPulse:
    """Return the measured `response` without its pedestal, or else an estimate from `counts`."""
    if response is None:
        times, values = _fit_autocorrelation(counts * photons_per_unit)
    else:
        response = np.pad(_subtract_pedestal(response), 1)
        times = np.arange((len(response) - 1) * PHASES_PER_BIN + 1) / PHASES_PER_BIN
        values = PchipInterpolator(np.arange(len(response)), response)(times)
    width = float(np.ptp(find_half_maximum_span(times, values)))
    if response is None and len(tail := _estimate_long_tail(counts, width)):
        extended_times = np.arange(times[0], max(len(tail), times[-1]), 1 / PHASES_PER_BIN)
        tail = np.interp(extended_times, np.arange(len(tail)), tail, 0, 0)
        values = np.maximum(np.interp(extended_times, times, values, 0, 0), tail)
        return InitialPulse(extended_times, values, width, full_support=True)
    return InitialPulse(times, values, width, full_support=response is not None)


def _fit_autocorrelation(counts: Array) -> tuple[Array, Array]:
    """Return the times and values of a tailed Gaussian whose width matches the autocorrelation."""
    bin_count, photons = counts.shape[1], counts.sum(1, dtype=float)
    spectrum = np.fft.rfft(counts - counts.mean(1, keepdims=True), 2 * bin_count)
    power = (abs(spectrum) ** 2 / (photons[:, None] + 10) ** 2).sum(0)
    autocorrelation = np.fft.irfft(power)[: bin_count // 2]
    autocorrelation[0] -= (photons / (photons + 10) ** 2).sum()  # the shot noise at lag 0
    low_lags = np.flatnonzero(autocorrelation < autocorrelation[:2].max() / 2)
    width = max(1.6 * (low_lags[0] - 0.5), 1.0) if len(low_lags) else bin_count / 8
    times = np.linspace(-6, 12, 1801)  # in pulse widths
    tail = 0.05 * np.exp(-1.5 * abs(times)) * (times > 0)
    return times * width, np.maximum(0.5 ** ((2 * times) ** 2), tail)


def _subtract_pedestal(response: Array) -> Array:
    """Subtract the constant background from `response`, and crop the bins that are only noise.

    The background is estimated from the lower end, because the other end may contain a tail.
    """
    response = np.trim_zeros(response).astype(float)
    first, last = np.flatnonzero(response >= (response.min() + response.max()) / 2)[[0, -1]]
    width = last - first + 1
    sides = response[: max(first - width, 0)], response[last + width + 1 :][::-1]
    ends = [side[: len(side) // 2 + 1] for side in sides if len(side) > 1]
    if not ends:
        return response
    background = min(ends, key=np.mean)
    response -= background.mean()
    threshold = 5 * background.std() / math.sqrt(width)
    signal_bins = np.flatnonzero(uniform_filter1d(response, width) > threshold)
    # Add margins, because the tail continues below the noise level.
    start = signal_bins.min(initial=first) - 2 * width
    stop = 2 * signal_bins.max(initial=last) - last + 5 * width
    return np.asarray(response[max(start, 0) : stop].clip(0))


def _estimate_long_tail(counts: Array, width: float) -> Array:
    """Return the tail per bin after the peak, relative to the peak, or an empty array if short.

    The tail is the monotonic envelope of the median signal after the strongest echo of each ray.
    This excludes second surfaces, which follow a gap.
    """
    counts = counts[np.argsort(-counts.max(1))[: len(counts) // 2 + 1]]
    window_size, bin_count = 2 * round(width / 2) + 1, counts.shape[1]
    smoothed = uniform_filter1d(counts, window_size, axis=1)
    background = np.median(smoothed, 1, keepdims=True)
    peak_bin = smoothed.argmax(1)[:, None]
    lags = np.arange(bin_count - int(np.quantile(peak_bin, 0.75)))
    height = (np.take_along_axis(counts, peak_bin, 1) - background).clip(1e-30)
    aligned = np.take_along_axis(smoothed, (peak_bin + lags).clip(0, bin_count - 1), 1)
    tail = np.minimum.accumulate(np.median((aligned - background) / height, 0))
    test_lag = LONG_TAIL_WIDTHS * width
    if len(tail) <= test_lag or tail[int(test_lag)] < MIN_TAIL_FRACTION:
        return tail[:0]
    tail = tail[tail > 0].clip(max=MAX_TAIL_FRACTION)
    # Extrapolate the decay below the noise level.
    return np.concatenate([tail, np.geomspace(1, 0.1, len(tail) // 2) * tail[-1]])
