"""One joint Gauss-Newton step for an impulse response and the pile-up, over many rays.

All echoes have the same response, but pile-up distorts strong echoes more than weak ones. This
difference identifies the number of cycles and the dead time. The amplitude, position, broadening
and background of each ray are nuisance parameters, which are eliminated by projection.

In shapes, P is the number of rays, T the number of taps, K the number of spline coefficients and D
the number of candidate dead times.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.interpolate import BSpline

from models.array_types import Array
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BACKGROUND,
    BROADENING,
    MAX_ECHOES,
    POSITION,
    compute_expected_rate,
)
from models.spl.sensor.impulse_response import HIDDEN, VISIBLE, ImpulseResponses
from models.spl.sensor.pileup import Pileup

# Without this prior, the width of the response would not be identifiable from the broadening.
BROADENING_PRIOR_STD = 0.15
MIN_RESPONSE_FRACTION = 1e-7  # of the peak, before the logarithm
MAX_LOG_STEP = 1.5  # per spline coefficient


@dataclass(frozen=True)
class GaussNewtonStep:
    """The updated response, and the pile-up estimate for each candidate dead time."""

    curve: Array  # for the best dead time, at the times of the previous response
    inverse_cycles: Array  # (D,) the estimate of 1 / cycles
    standard_error: Array  # (D,) of `inverse_cycles`
    chi_squared: Array  # (D,) up to a constant


class _EchoCrops:
    """The counts and the current model in the bins (P,T) around one echo of each ray."""

    def __init__(
        self,
        counts: Array,
        gated_bin_mask: Array,
        fits: Array,
        echo_index: int,
        responses: ImpulseResponses,
        pileup: Pileup,
    ) -> None:
        self.fits, self.echo_index, self.dead_bins = fits, echo_index, pileup.dead_bins
        self.ungated_bin_count = (~gated_bin_mask).sum()
        position = fits[:, POSITION + echo_index, None]
        bins = position.astype(int) - responses.zero_bin_index + np.arange(responses.tap_count)
        self.offsets, self.bin_index = bins - position, bins.clip(0, counts.shape[1] - 1)
        self.valid_mask = (bins == self.bin_index) & ~gated_bin_mask[self.bin_index]
        self.observed = np.take_along_axis(counts, self.bin_index, 1)
        self.cumulative_counts = np.pad(counts.cumsum(1, dtype=float), ((0, 0), (1, 0)))
        self.preceding_counts = np.take_along_axis(self.cumulative_counts, self.bin_index, 1)

        rate, jacobian = compute_expected_rate(
            torch.from_numpy(fits).double(), responses, torch.from_numpy(bins).double()
        )
        self.rate, self.jacobian = rate.numpy(), jacobian.numpy()
        self.inverse_cycles = inverse_cycles = 1 / pileup.cycles
        self.probability = -np.expm1(-inverse_cycles * self.rate)  # of a detection per live cycle
        # The expected counts if every cycle were live.
        self.live_mean = self.probability / inverse_cycles if inverse_cycles else self.rate
        dead_cycles = self.count_dead_cycles(pileup.dead_bins)
        self.live_fraction = (1 - inverse_cycles * dead_cycles).clip(1e-3)
        self.residual = self.observed - self.live_fraction * self.live_mean
        self.rate_derivative = self.live_fraction * (1 - self.probability)  # of the expected counts

    def count_dead_cycles(self, dead_bins: int) -> Array:
        """Return the sum (P,T) of the counts in the `dead_bins` bins before each bin."""
        start_index = (self.bin_index - dead_bins).clip(0)
        recovered = np.take_along_axis(self.cumulative_counts, start_index, 1)
        return np.asarray(self.preceding_counts - recovered)

    def compute_weights(self) -> Array:
        """Return the inverse binomial standard deviation (P,T), and 0 for invalid bins."""
        variance = self.live_fraction * self.live_mean * (1 - self.probability).clip(1e-3)
        return np.asarray(self.valid_mask / np.sqrt(variance))


def compute_gauss_newton_step(
    counts: Array,
    gated_bin_mask: Array,
    fits: Array,
    echo_index: int,
    responses: ImpulseResponses,
    pileup: Pileup,
    dead_time_candidates: Array,
    estimate_cycles: bool,
) -> GaussNewtonStep:
    """Update the visible (`echo_index` 0) or hidden (1) response from `counts` (P,B) and `fits`.

    `dead_time_candidates` are in bins. Without `estimate_cycles`, `pileup.cycles` is fixed.
    """
    crops = _EchoCrops(counts, gated_bin_mask, fits, echo_index, responses, pileup)
    weights = crops.compute_weights()
    basis = _build_nuisance_basis(crops, weights)
    weights *= _compute_robust_weights(crops, weights, basis)[:, None]

    knots = _create_knots(responses)
    spline_design = _build_spline_design(crops, weights, knots)
    pileup_design = _build_pileup_design(crops, weights, dead_time_candidates)
    normal_matrix, cross_terms, projected_design = _eliminate_nuisance_parameters(
        spline_design, pileup_design, basis
    )
    spline_basis = BSpline.design_matrix(responses.times, knots, 3)
    curve = responses.curves[HIDDEN if echo_index else VISIBLE]
    coefficients, roughness = _fit_log_spline(curve, spline_basis)
    # Fitted positions align the noise with any ripple in the response, most for weak echoes.
    roughness *= np.clip(10 / np.sqrt(fits[:, AMPLITUDE + echo_index].mean()), 0.1, 2) * len(counts)
    normal_matrix += roughness + np.diag(1 + 1e-9 * normal_matrix.diagonal())
    cross_terms[:, -1] -= roughness @ coefficients
    solution = np.linalg.solve(normal_matrix, cross_terms)

    information, score = _reduce_pileup_system(
        pileup_design, projected_design, cross_terms, solution
    )
    if estimate_cycles:
        inverse_cycles = (score / information).clip(0)
    else:
        inverse_cycles = np.full(len(score), crops.inverse_cycles)
    chi_squared = inverse_cycles * (inverse_cycles * information - 2 * score)
    best = chi_squared.argmin()
    update = solution[:, -1] - inverse_cycles[best] * solution[:, best]
    curve = np.exp(spline_basis @ (coefficients + update.clip(-MAX_LOG_STEP, MAX_LOG_STEP)))
    return GaussNewtonStep(curve, inverse_cycles, information**-0.5, chi_squared)


def _build_nuisance_basis(crops: _EchoCrops, weights: Array) -> Array:
    """Return the bin rows (P,T,6) of an orthonormal basis of the nuisance Jacobian and priors."""
    fits, jacobian, (ray_count, tap_count) = crops.fits, crops.jacobian, weights.shape
    # All amplitudes are free, because another echo may be an artefact of an incorrect dead time.
    amplitude_columns = range(AMPLITUDE, AMPLITUDE + MAX_ECHOES)
    columns = [BACKGROUND, BROADENING, POSITION + crops.echo_index, *amplitude_columns]
    design = (jacobian[:, columns] * (crops.rate_derivative * weights)[:, None]).transpose(0, 2, 1)
    # The priors on the background and the other amplitudes represent the bins outside the crop.
    priors = np.tile(1e-6 * np.eye(len(columns)), (ray_count, 1, 1))
    priors[:, 0, 0] = np.sqrt(max(crops.ungated_bin_count - 2 * tap_count, 1) / fits[:, BACKGROUND])
    priors[:, 1, 1] = 1 / BROADENING_PRIOR_STD
    for echo in {*range(MAX_ECHOES)} - {crops.echo_index}:
        outside_fraction = 1 - (jacobian[:, AMPLITUDE + echo] * crops.valid_mask).sum(1)
        precision = outside_fraction.clip(1e-3) / fits[:, AMPLITUDE + echo].clip(1)
        priors[:, 3 + echo, 3 + echo] = np.sqrt(precision)
    return np.asarray(np.linalg.qr(np.concatenate([design, priors], 1))[0][:, :tap_count])


def _compute_robust_weights(crops: _EchoCrops, weights: Array, basis: Array) -> Array:
    """Return a factor (P,) that downweights rays whose mean squared residual exceeds 2."""
    residual = crops.residual * weights
    residual -= np.einsum("ptk,pk->pt", basis, np.einsum("ptk,pt->pk", basis, residual))
    window = np.sqrt(crops.jacobian[:, AMPLITUDE + crops.echo_index]) * crops.valid_mask
    mean_square = (window * residual**2).sum(1) / window.sum(1).clip(1e-9)
    return np.asarray(1 / np.sqrt(np.maximum(mean_square / 2, 1)))


def _create_knots(responses: ImpulseResponses) -> Array:
    """Return uniform cubic B-spline knots that cover `responses.times`."""
    spacing = max(responses.width / 10, 0.5)
    indices = np.arange(-3, np.ceil((responses.tap_count + 2) / spacing) + 4)
    return np.asarray(spacing * indices - responses.zero_bin_index - 1)


def _build_spline_design(crops: _EchoCrops, weights: Array, knots: Array) -> sparse.csr_array:
    """Return the weighted derivative (P·T,K) of the counts by the log-response coefficients."""
    column = AMPLITUDE + crops.echo_index
    signal = crops.jacobian[:, column] * crops.fits[:, column, None]
    signal = signal * crops.rate_derivative * weights
    spline_values = BSpline.design_matrix(crops.offsets.ravel(), knots, 3)
    return sparse.diags_array(signal.ravel()) @ spline_values


def _build_pileup_design(crops: _EchoCrops, weights: Array, dead_time_candidates: Array) -> Array:
    """Return (P,T,D+1): a weighted regressor for each dead time, then the regression target.

    The expected counts are approximately `live_mean` + regressor / cycles.
    """
    live_mean, tap_count = crops.live_mean, weights.shape[1]
    in_bin_loss = -crops.live_fraction * crops.rate * live_mean / 2 * (1 - crops.probability / 3)
    # The amplitude is fitted to the same counts that determine the dead cycles. Their noise would
    # correlate the regressors with the residuals and mimic pile-up, so it is subtracted.
    noise = crops.residual * crops.valid_mask
    preceding_noise = noise.cumsum(1) - noise

    def sum_noise(dead_bins: int) -> Array:
        start_index = (np.arange(tap_count) - dead_bins).clip(0)
        return np.asarray(preceding_noise - preceding_noise[:, start_index])

    columns = [
        in_bin_loss - live_mean * (crops.count_dead_cycles(dead_bins) - sum_noise(dead_bins))
        for dead_bins in dead_time_candidates.tolist()
    ]
    correction = crops.inverse_cycles * (in_bin_loss + live_mean * sum_noise(crops.dead_bins))
    columns.append(crops.observed - live_mean + correction)
    return np.stack([column * weights for column in columns], -1)


def _eliminate_nuisance_parameters(
    spline_design: sparse.csr_array, pileup_design: Array, basis: Array
) -> tuple[Array, Array, Array]:
    """Return the normal equations in the orthogonal complement of `basis`.

    The results are the spline block (K,K), its cross terms with `pileup_design` (K,D+1), and the
    coordinates of `pileup_design` in `basis` (6P,D+1).
    """
    ray_count, tap_count, rank = basis.shape
    columns = np.arange(ray_count * rank).reshape(ray_count, 1, -1).repeat(tap_count, 1).ravel()
    projector = sparse.csr_array((basis.ravel(), columns, np.arange(0, basis.size + 1, rank))).T
    projected_spline = (projector @ spline_design).toarray()
    projected_pileup = (basis.transpose(0, 2, 1) @ pileup_design).reshape(ray_count * rank, -1)
    pileup_design = pileup_design.reshape(ray_count * tap_count, -1)
    return (
        (spline_design.T @ spline_design).toarray() - projected_spline.T @ projected_spline,
        spline_design.T @ pileup_design - projected_spline.T @ projected_pileup,
        projected_pileup,
    )


def _fit_log_spline(curve: Array, spline_basis: sparse.csr_array) -> tuple[Array, Array]:
    """Return the spline coefficients (K,) of ln `curve`, and the roughness penalty (K,K)."""
    log_curve = np.log(curve.clip(MIN_RESPONSE_FRACTION * curve.max()))
    second_difference = np.diff(np.eye(spline_basis.shape[1]), 2, axis=0)
    roughness = second_difference.T @ second_difference
    gram_matrix = (spline_basis.T @ spline_basis).toarray()
    return np.linalg.solve(gram_matrix + 1e-4 * roughness, spline_basis.T @ log_curve), roughness


def _reduce_pileup_system(
    pileup_design: Array, projected_design: Array, cross_terms: Array, solution: Array
) -> tuple[Array, Array]:
    """Return the information and the score (D,) of 1 / cycles, as Schur complements."""
    design = pileup_design.reshape(-1, pileup_design.shape[-1])
    terms = (
        (design, design, 1),
        (projected_design, projected_design, -1),
        (cross_terms, solution, -1),
    )
    information, score = (
        np.asarray(
            sum(sign * (left[:, :-1] * right[:, columns]).sum(0) for left, right, sign in terms)
        )
        for columns in (slice(0, -1), slice(-1, None))
    )
    return information.clip(1e-12), score
