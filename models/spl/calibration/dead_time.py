"""Candidate dead times, and pile-up estimation from the background dip that follows an echo."""

from operator import itemgetter

import numpy as np
import torch

from models.array_types import Array
from models.spl.sensor.echo_search import AMPLITUDE, BACKGROUND, compute_expected_rate
from models.spl.sensor.impulse_response import ImpulseResponses
from models.spl.sensor.pileup import Pileup, count_dead_cycles

MIN_LOG_LIKELIHOOD_RATIO = 25.0  # for a dip to be accepted
QUANTISATION_LEVELS = 256  # of the number of dead cycles


def compute_min_cycles(counts: Array, dead_bins: int) -> float:
    """Return the minimum number of cycles that can produce `counts` (P,B) with `dead_bins`."""
    tensor = torch.from_numpy(counts)
    return float((count_dead_cycles(tensor, dead_bins) + tensor).max()) if len(tensor) else 0.0


def list_dead_time_candidates(
    counts: Array, responses: ImpulseResponses, current_dead_bins: int, cycles: float | None
) -> Array:
    """Return the dead times to evaluate, in bins, excluding those that contradict `cycles`.

    They cover the length of an echo, the neighbours of `current_dead_bins` and the full histogram.
    """
    bin_count = counts.shape[1]
    echo_bins = min(responses.tap_count - responses.zero_bin_index, bin_count)
    neighbours = current_dead_bins + np.arange(-2, 3)
    candidates = np.r_[np.geomspace(2, echo_bins, 20).round(), neighbours, bin_count]
    candidates = np.unique(candidates.clip(0, bin_count).astype(int))
    if cycles:
        brightest = counts[np.argsort(-counts.sum(1))[:50]]
        feasible_mask = [
            not dead_bins or compute_min_cycles(brightest, dead_bins) <= cycles
            for dead_bins in candidates
        ]
        candidates = candidates[feasible_mask]
    return candidates if len(candidates) else np.zeros(1, int)


def estimate_pileup_from_dip(
    counts: Array,
    gated_bin_mask: Array,
    fits: Array,
    responses: ImpulseResponses,
    cycles: float | None,
    dead_bins: int | None,
) -> Pileup | None:
    """Estimate the `cycles` and `dead_bins` that are None, or return None if there is no dip.

    If the dead time is longer than an echo, the background after the echo is reduced by the
    fraction of the cycles that are dead.
    """
    bin_count, echo_bins = counts.shape[1], responses.tap_count - responses.zero_bin_index
    if (bin_count if dead_bins is None else dead_bins) <= echo_bins:
        return None
    brightest = np.argsort(-fits[:, AMPLITUDE])[:300]
    counts, selected_fits = counts[brightest], torch.from_numpy(fits[brightest])
    rate = compute_expected_rate(selected_fits, responses, torch.arange(bin_count).float())[0]
    background_mask = (rate < 1.05 * selected_fits[:, BACKGROUND, None]).numpy() & ~gated_bin_mask

    def select_dead_time(candidates: Array) -> tuple[float, Pileup]:
        descending = np.unique(candidates.round().astype(int).clip(echo_bins, bin_count))[::-1]
        results = (_fit_dip(counts, background_mask, cycles, int(value)) for value in descending)
        return max(results, key=itemgetter(0))

    if dead_bins is None:
        coarse_bins = select_dead_time(np.geomspace(echo_bins, bin_count, 16))[1].dead_bins
        fine_grid = np.r_[bin_count, coarse_bins * np.linspace(0.88, 1.12, 17)]
        log_ratio, pileup = select_dead_time(fine_grid)
        log_ratio -= max(_fit_dip(counts, background_mask, cycles, echo_bins)[0], 0)
    else:
        log_ratio, pileup = _fit_dip(counts, background_mask, cycles, dead_bins)
    return pileup if log_ratio > MIN_LOG_LIKELIHOOD_RATIO else None


def _fit_dip(
    counts: Array, background_mask: Array, cycles: float | None, dead_bins: int
) -> tuple[float, Pileup]:
    """Return the maximum log-likelihood ratio against a flat background, and its pile-up.

    The background photons of a ray are multinomial, in proportion to the live cycles of each bin.
    """
    background_counts = counts * background_mask
    dead_cycles = count_dead_cycles(torch.from_numpy(counts), dead_bins).numpy()
    max_dead = max(float(dead_cycles.max()), 1.0)
    # The depth of the dip is `max_dead` / cycles.
    depths = np.array([min(max_dead / cycles, 0.998)]) if cycles else np.linspace(0.002, 0.998, 499)
    levels = np.rint(dead_cycles * (QUANTISATION_LEVELS / max_dead)).astype(int).clip(0)
    level_photons = np.bincount(levels.ravel(), background_counts.ravel(), QUANTISATION_LEVELS + 1)
    mean_level = (dead_cycles * background_mask).sum(1) / background_mask.sum(1).clip(1) / max_dead
    level_values = np.linspace(0, 1, QUANTISATION_LEVELS + 1)
    log_ratio = np.log1p(-np.outer(depths, level_values)) @ level_photons
    log_ratio -= np.log1p(-np.outer(depths, mean_level)) @ background_counts.sum(1)
    best_cycles = cycles or float(max_dead / depths[log_ratio.argmax()])
    return log_ratio.max(), Pileup(best_cycles, dead_bins)
