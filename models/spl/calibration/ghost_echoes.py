"""Detection of echoes that the sensor adds to every surface: after-pulses and double bounces.

A second surface has a delay that depends on the geometry. A ghost echo has the same delay law and
a small amplitude ratio for the nearest and for the farthest surfaces of the capture.
"""

from typing import NamedTuple

import numpy as np

from models.array_types import Array
from models.spl.calibration.residuals import SampleFit
from models.spl.sensor.echo_search import AMPLITUDE, ECHO_COUNT, MAX_ECHOES, POSITION
from models.spl.sensor.impulse_response import (
    MAX_SUPPORT_BINS,
    PHASES_PER_BIN,
    ImpulseResponses,
    centre_responses,
)

MIN_ECHO_PHOTONS = 50
MIN_GROUP_RAYS = 20
MIN_RANGE_RATIO = 1.3  # between the median ranges of the far and the near group
MIN_Z_SCORE = 6.0
MIN_DELAY_WIDTHS = 1.2  # a shorter delay is part of the main lobe
MIN_AFTERPULSE_RATIO, MAX_AFTERPULSE_RATIO = 0.003, 0.25  # of the photons of the first echo
MAX_RATIO_SPREAD = 1.6  # between the after-pulse ratios of the two groups
MAX_BOUNCE_RATIO = 0.02  # of the photons of the first echo
MIN_BOUNCE_FRACTION = 0.4  # of the rays with a later echo, in each group


class Afterpulse(NamedTuple):
    """A delayed copy of the pulse."""

    delay: float  # bins
    ratio: float  # relative to the main pulse


def _select_range_groups(sample: SampleFit, min_echo_count: int) -> tuple[Array, ...]:
    """Return the indices of the nearest and the farthest fifth of the rays.

    The result is empty if their ranges are too similar to tell a ghost from a second surface.
    """
    fits, ranges, width = sample.fits, sample.ranges, sample.responses.width
    mask = (
        (fits[:, ECHO_COUNT] >= min_echo_count)
        & (fits[:, AMPLITUDE] >= MIN_ECHO_PHOTONS)
        & (ranges > width)
    )
    rays = np.flatnonzero(mask)
    rays, group_size = rays[np.argsort(ranges[rays])], len(rays) // 5
    if group_size < MIN_GROUP_RAYS:
        return ()
    groups = rays[:group_size], rays[-group_size:]
    near, far = (np.median(ranges[group]) for group in groups)
    return groups if far > max(MIN_RANGE_RATIO * near, near + 1.5 * width) else ()


def detect_afterpulse(sample: SampleFit) -> Afterpulse | None:
    """Return the echo that follows near and far surfaces at one delay and ratio, if any."""
    width, groups = sample.responses.width, _select_range_groups(sample, 1)
    max_delay = min(sample.counts.shape[1] // 2, MAX_SUPPORT_BINS - 3 * width)
    delays = np.arange(np.floor(MIN_DELAY_WIDTHS * width), max_delay)
    if not groups or len(delays) < 3:
        return None
    ratios, z_scores = np.stack([sample.measure_delayed_ratio(g, delays) for g in groups], 1)
    common_ratio = ratios.min(0)
    best = int(common_ratio.argmax())
    vicinity = abs(delays - delays[best]) <= width
    peak_delays = delays[vicinity][ratios[:, vicinity].argmax(1)]
    if (
        best > 0
        and MIN_AFTERPULSE_RATIO < common_ratio[best] < MAX_AFTERPULSE_RATIO
        and z_scores[:, best].min() > MIN_Z_SCORE
        and ratios[:, best].max() < MAX_RATIO_SPREAD * common_ratio[best]
        and np.ptp(peak_delays) <= max(1, 0.25 * width)
    ):
        return Afterpulse(float(delays[best]), float(common_ratio[best]))
    return None


def add_afterpulse(responses: ImpulseResponses, afterpulse: Afterpulse) -> ImpulseResponses:
    """Return responses that both equal the visible one plus `afterpulse`."""
    times = np.arange(
        responses.times[0], responses.times[-1] + afterpulse.delay, 1 / PHASES_PER_BIN
    )
    pulse, copy = (
        np.interp(times - delay, responses.times, responses.visible, 0, 0)
        for delay in (0, afterpulse.delay)
    )
    curve = pulse + afterpulse.ratio * copy
    return centre_responses(times, curve, curve, full_support=True)


def estimate_double_bounce(sample: SampleFit) -> float:
    """Return the maximum amplitude ratio of a double bounce, or 0 if the capture has none.

    A double bounce is a weak echo at twice the range, from light that the sensor itself reflects.
    """
    fits = sample.fits
    later_ranges = fits[:, POSITION + 1 : POSITION + MAX_ECHOES] - sample.zero_bin
    ratios = fits[:, AMPLITUDE + 1 : AMPLITUDE + MAX_ECHOES] / fits[:, AMPLITUDE, None].clip(1)
    bounce_mask = (
        (np.arange(1, MAX_ECHOES) < fits[:, ECHO_COUNT, None])
        & (abs(later_ranges - 2 * sample.ranges[:, None]) < sample.responses.width)
        & (ratios < MAX_BOUNCE_RATIO)
    )
    groups = _select_range_groups(sample, 2)
    if not groups or any(bounce_mask[rays].any(1).mean() < MIN_BOUNCE_FRACTION for rays in groups):
        return 0.0
    return min(3 * float(np.quantile(ratios[bounce_mask], 0.9)), MAX_BOUNCE_RATIO)
