"""Temporal impulse responses of directly visible surfaces and of surfaces behind the screen."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor

from models.array_types import Array

PHASES_PER_BIN = 16  # the oversampling factor of a response
VISIBLE, BROADENED, HIDDEN = range(3)  # response indices in `curves` and `table`
MAX_BROADENING_WIDTHS = 0.7  # the broadening by a slanted surface, in pulse widths
CORE_THRESHOLD = 0.04  # the fraction of the peak above which a tap is in the core
SUPPORT_THRESHOLD = 1e-5  # the fraction of the peak below which a full response is truncated
MAX_SUPPORT_BINS = 512  # on each side of time 0


@dataclass(frozen=True)
class ImpulseResponses:
    """Unit-area curves sampled at `times`, with the half-maximum span centred on time 0."""

    zero_bin_index: int  # the number of bins before time 0
    visible: Array
    hidden: Array

    @property
    def tap_count(self) -> int:
        return len(self.visible) // PHASES_PER_BIN

    @property
    def times(self) -> Array:
        """The time of each sample, in bins."""
        return np.arange(len(self.visible)) / PHASES_PER_BIN - self.zero_bin_index

    @cached_property
    def width(self) -> float:
        """The full width at half maximum of the visible response, in bins."""
        return float(np.ptp(find_half_maximum_span(self.times, self.visible)))

    @cached_property
    def curves(self) -> Array:
        """The visible, broadened and hidden responses, stacked in that order."""
        filter_size = 2 * round(MAX_BROADENING_WIDTHS * self.width * PHASES_PER_BIN / 2) + 1
        broadened = uniform_filter1d(self.visible, filter_size)
        return np.stack([self.visible, broadened.clip(0), self.hidden])

    @cached_property
    def table(self) -> Tensor:
        """The polyphase lookup table, of shape (3, PHASES_PER_BIN + 1, tap_count).

        Entry [response_index, φ, k] is the fraction of an echo at position n + φ / PHASES_PER_BIN
        that falls in bin n − zero_bin_index + k.
        """
        padded = np.pad(self.curves, ((0, 0), (PHASES_PER_BIN, 0)))
        phases = np.arange(PHASES_PER_BIN + 1)[:, None]
        indices = (np.arange(self.tap_count) + 1) * PHASES_PER_BIN - phases
        return torch.from_numpy(np.ascontiguousarray(padded[:, indices], np.float32))

    @cached_property
    def core_taps(self) -> tuple[int, int]:
        """The half-open range of taps in which either response exceeds `CORE_THRESHOLD`."""
        rows = self.table[[VISIBLE, HIDDEN], 0].numpy()
        taps = np.flatnonzero((rows > CORE_THRESHOLD * rows.max(1, keepdims=True)).any(0))
        return int(taps[0]), int(taps[-1]) + 1


def find_half_maximum_span(times: Array, curve: Array) -> tuple[float, float]:
    """Return the first and the last time at which `curve` crosses half of its maximum."""
    half_maximum = curve.max() / 2
    first, last = np.flatnonzero(curve >= half_maximum)[[0, -1]]
    rising_edge, falling_edge = [max(first - 1, 0), first], [min(last + 1, len(curve) - 1), last]
    return (
        float(np.interp(half_maximum, curve[rising_edge], times[rising_edge])),
        float(np.interp(half_maximum, curve[falling_edge], times[falling_edge])),
    )


def centre_responses(
    times: Array, visible: Array, hidden: Array, full_support: bool = False
) -> ImpulseResponses:
    """Centre, resample and normalise two pulses of arbitrary scale and delay.

    The length of the result depends on the width of `visible`. With `full_support`, it is extended
    to every time at which `visible` exceeds `SUPPORT_THRESHOLD`.
    """
    span = find_half_maximum_span(times, visible)
    width = float(np.ptp(span))
    leading_bins, trailing_bins = math.ceil(2 * width) + 3, max(math.ceil(5 * width), 36)
    if full_support:
        first, last = times[visible > SUPPORT_THRESHOLD * visible.max()][[0, -1]] - np.mean(span)
        leading_bins = max(leading_bins, min(math.ceil(-first), MAX_SUPPORT_BINS))
        trailing_bins = max(trailing_bins, min(math.ceil(last) + 2, MAX_SUPPORT_BINS))
    sample_count = (leading_bins + trailing_bins) * PHASES_PER_BIN
    grid = np.arange(sample_count) / PHASES_PER_BIN - leading_bins
    curves = []
    for curve in (visible, hidden):
        delay = np.mean(find_half_maximum_span(times, curve))
        centred = np.interp(grid + delay, times, curve, 0, 0)
        # Taper the last tap, so that the rate is continuous in the echo position.
        centred[-PHASES_PER_BIN:] *= np.linspace(1, 0, PHASES_PER_BIN)
        curves.append(centred / centred.sum() * PHASES_PER_BIN)
    return ImpulseResponses(leading_bins, *curves)


def interpolate_response(
    table: Tensor, zero_bin_index: int, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a response at `offsets` = bin − position, and its derivative by the position.

    `table` is one response of `ImpulseResponses.table`.
    """
    tap_count = table.shape[-1]
    tap = offsets.ceil()
    phase = (tap - offsets) * PHASES_PER_BIN
    phase_index = phase.detach().floor().clamp(0, PHASES_PER_BIN - 1)
    in_bounds_mask = (tap >= -zero_bin_index) & (tap < tap_count - zero_bin_index)
    index = phase_index.long() * tap_count + (tap.long() + zero_bin_index).clamp(0, tap_count - 1)
    lower = table.flatten()[index] * in_bounds_mask
    upper = table.flatten()[index + tap_count] * in_bounds_mask
    return lower + (upper - lower) * (phase - phase_index), (upper - lower) * PHASES_PER_BIN
