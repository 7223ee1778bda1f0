"""The simulated sensor: the pulse shape, and a photon detector with dead time."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr

from models.array_types import Array

PHASE_COUNT = 64  # Echo positions are quantised to 1 / PHASE_COUNT of a bin.


@dataclass(frozen=True)
class Pulse:
    """A pulse shape, tabulated for each sub-bin phase.

    For an echo at position b + p / PHASE_COUNT, `bin_fractions[p, j]` is the fraction of its
    photons in bin b − zero_bin_index + j.
    """

    bin_fractions: Array
    zero_bin_index: int

    @classmethod
    def create_flat_top(cls, width: float, edge_sigma: float, tail_fraction: float) -> Self:
        """Return a rectangular pulse of `width` bins, blurred by a Gaussian of `edge_sigma` bins.

        `tail_fraction` of the photons have an additional exponential delay.
        """
        zero_bin_index, decay_bins = math.ceil(width + 4 * edge_sigma) + 1, 0.6 * width
        bin_count = 2 * zero_bin_index + math.ceil(5 * decay_bins)
        times = np.arange(bin_count * PHASE_COUNT) / PHASE_COUNT - zero_bin_index
        prompt = ndtr((times + width / 2) / edge_sigma) - ndtr((times - width / 2) / edge_sigma)
        delay_kernel = np.exp(-(times + zero_bin_index) / decay_bins)
        delayed = np.convolve(prompt, delay_kernel / delay_kernel.sum())[: len(times)]
        intensity = (1 - tail_fraction) * prompt + tail_fraction * delayed
        # The position of an echo is the midpoint of its half-maximum interval.
        midpoint = times[intensity >= intensity.max() / 2][[0, -1]].mean()
        phases = np.arange(PHASE_COUNT)[:, None] / PHASE_COUNT
        bin_edges = np.arange(bin_count + 1) - zero_bin_index - 0.5 - phases
        cumulative = (intensity.cumsum() - intensity / 2) / intensity.sum()
        bin_fractions = np.diff(np.interp(bin_edges + midpoint, times, cumulative))
        return cls(bin_fractions.astype(np.float32), zero_bin_index)

    def add_echoes(self, rates: Array, positions: Array, amplitudes: Array) -> None:
        """Add one echo per pixel to `rates` (N, B), skipping infinite `positions`."""
        pixels = np.flatnonzero(np.isfinite(positions))
        quantised = np.rint(positions[pixels] * PHASE_COUNT).astype(np.int64)
        integer_parts, phases = np.divmod(quantised, PHASE_COUNT)
        first_bins = integer_parts - self.zero_bin_index
        bins = first_bins[:, None] + np.arange(self.bin_fractions.shape[1])
        in_bounds_mask = (bins >= 0) & (bins < rates.shape[1])
        echo_rates = self.bin_fractions[phases] * amplitudes[pixels, None].astype(np.float32)
        flat_indices = pixels[:, None] * rates.shape[1] + bins
        rates.reshape(-1)[flat_indices[in_bounds_mask]] += echo_rates[in_bounds_mask]


def sample_counts(rates: Array, cycles: int, dead_bins: int, rng: np.random.Generator) -> Array:
    """Sample counts (N, B) for `rates` in photons per cycle and bin.

    After a detection, the detector is inactive for the next `dead_bins` bins of that cycle.
    """
    probabilities = -np.expm1(-rates.T, order="C")
    counts = np.empty(probabilities.shape, np.min_scalar_type(cycles))
    active_cycles = np.full(len(rates), cycles)
    for bin_index, probability in enumerate(probabilities):
        counts[bin_index] = rng.binomial(active_cycles, probability)
        active_cycles -= counts[bin_index]
        if bin_index >= dead_bins:
            active_cycles += counts[bin_index - dead_bins]
    return counts.T
