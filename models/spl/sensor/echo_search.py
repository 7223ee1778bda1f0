"""The reference echo search, which selects zero to three echoes per ray by BIC.

The rate λ of a ray is a constant background plus its echoes. The first echo has the visible
response, broadened by the slant of the surface. Later echoes have the hidden response. Each round
applies a score test for an additional echo at every bin, with the parameters of the existing echoes
projected out, so it detects shoulders as well as peaks. It then fits all echoes jointly, and
accepts the new echo if the deviance decreases by more than the penalty.

In shapes, P is the number of rays and B is the number of bins.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from models.spl.sensor.impulse_response import (
    BROADENED,
    HIDDEN,
    VISIBLE,
    ImpulseResponses,
    interpolate_response,
)

MAX_ECHOES = 3
# Column indices of a ray's fit. Echoes are in time order: echo k has column AMPLITUDE + k, and
# likewise for POSITION, EVIDENCE (its deviance reduction) and POSITION_ERROR.
BACKGROUND, AMPLITUDE, POSITION, BROADENING = 0, 1, 4, 7
EVIDENCE, POSITION_ERROR, ECHO_COUNT = 8, 11, 14
PARAMETER_COUNT, FIT_COLUMN_COUNT = 8, 15
# A fit may have K further columns: a known rate in the first K bins (see `sensor.backscatter`).

MAX_ITERATIONS = 12
CONVERGENCE_TOLERANCE = 0.05  # a fit stops when the predicted deviance decrease is smaller
MIN_BACKGROUND = 1e-4  # photons per bin
MIN_PROPOSAL_FRACTION = 0.8  # of the penalty; a proposal with a lower score is not fitted
ISOLATION_WIDTHS = 0.75  # the distance of an isolated proposal from all echoes, in pulse widths
MAX_NOISE_DEVIANCE = 2.0  # per bin; a higher deviance is attributed to an inaccurate response


@dataclass(frozen=True)
class SearchCriteria:
    """The conditions under which the search accepts an additional echo."""

    penalty: float  # the minimum deviance reduction
    min_separation: float  # between two echoes, in bins
    max_broadening: float = 1.0  # the maximum weight of the broadened response


type SearchKernel = Callable[[Tensor, Tensor, Tensor, ImpulseResponses, SearchCriteria], Tensor]


def compute_expected_rate(
    fits: Tensor, responses: ImpulseResponses, bins: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the rate λ (P,B) of `fits` at `bins`, and its Jacobian (P,PARAMETER_COUNT,B)."""
    table, zero_bin_index = responses.table.to(fits), responses.zero_bin_index
    columns = fits[:, :, None]
    offsets = bins[..., None, :] - columns[:, POSITION : POSITION + MAX_ECHOES]
    visible, visible_slope = interpolate_response(table[VISIBLE], zero_bin_index, offsets[:, 0])
    broad, broad_slope = interpolate_response(table[BROADENED], zero_bin_index, offsets[:, 0])
    hidden, hidden_slope = interpolate_response(table[HIDDEN], zero_bin_index, offsets[:, 1:])
    echo_mask = torch.arange(MAX_ECHOES, device=fits.device)[:, None] < columns[:, ECHO_COUNT, None]
    broadening = columns[:, BROADENING]
    amplitudes = columns[:, AMPLITUDE : AMPLITUDE + MAX_ECHOES] * echo_mask
    response = torch.cat([visible.lerp(broad, broadening)[:, None], hidden], 1) * echo_mask
    slope = torch.cat([visible_slope.lerp(broad_slope, broadening)[:, None], hidden_slope], 1)
    broadening_derivative = amplitudes[:, :1] * (broad - visible)[:, None]
    background_derivative = torch.ones_like(broadening_derivative)
    derivatives = [background_derivative, response, amplitudes * slope, broadening_derivative]
    rate = columns[:, BACKGROUND] + (amplitudes * response).sum(1)
    if fits.shape[1] > FIT_COLUMN_COUNT:
        backscatter = pad(fits[:, FIT_COLUMN_COUNT:], (1, 1))
        index = (bins.long() + 1).clamp(0, backscatter.shape[1] - 1)
        rate = rate + backscatter.gather(1, index.expand_as(rate))
    return rate, torch.cat(derivatives, 1)


class BinReductions:
    """The operations of the search that visit every bin. The Triton backend overrides them."""

    max_batch_bins = 2**21  # summed over the rays of one batch

    def __init__(self, responses: ImpulseResponses, counts: Tensor) -> None:
        self.responses, self.table = responses, responses.table.to(counts)
        self.pulse = self.table[HIDDEN, 0, slice(*responses.core_taps)]
        self.bins = torch.arange(counts.shape[1], device=counts.device, dtype=counts.dtype)

    def compute_rate(self, fits: Tensor) -> Tensor:
        """Return the rate λ (P,B)."""
        return compute_expected_rate(fits, self.responses, self.bins)[0]

    def linearise_likelihood(
        self, counts: Tensor, exposure: Tensor, fits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the deviance, the Fisher information and the score, all in float64.

        The deviance (P,) omits a constant. The information is (P,PARAMETER_COUNT,PARAMETER_COUNT)
        and the score is (P,PARAMETER_COUNT,1).
        """
        rate, jacobian = compute_expected_rate(fits, self.responses, self.bins)
        deviance = 2 * (exposure * rate.double() - counts * rate.double().log()).sum(1)
        information = (jacobian.double() * (exposure / rate)[:, None]) @ jacobian.double().mT
        return deviance, information, (jacobian @ (counts / rate - exposure)[..., None]).double()

    def correlate_pulse(
        self, counts: Tensor, exposure: Tensor, fits: Tensor, whitening: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score test statistics (P,B) of an additional echo at each bin.

        They are the score of its amplitude, its information, and the part of that information that
        the existing echoes explain. `whitening` is L⁻¹, where L·Lᵀ is the information of `fits`.
        """
        first_tap, end_tap = self.responses.core_taps
        zero_bin_index = self.responses.zero_bin_index
        padding = zero_bin_index - first_tap, end_tap - 1 - zero_bin_index

        def correlate_rows(rows: Tensor, taps: Tensor) -> Tensor:
            padded = pad(rows, padding).flatten(0, -2)[:, None]
            return conv1d(padded, taps[None, None]).view_as(rows)

        rate, jacobian = compute_expected_rate(fits, self.responses, self.bins)
        whitened = whitening[:, 1:] @ (jacobian * (exposure / rate)[:, None]).double()
        return (
            correlate_rows(counts / rate - exposure, self.pulse),
            correlate_rows(exposure / rate, self.pulse**2),
            correlate_rows(whitened.float(), self.pulse).square().sum(1),
        )


def search_echoes(
    counts: Tensor,
    exposure: Tensor,
    initial_fits: Tensor,
    responses: ImpulseResponses,
    criteria: SearchCriteria,
    reductions_type: type[BinReductions] = BinReductions,
) -> Tensor:
    """Return the fits of `counts` (P,B), adding echoes to those in `initial_fits`."""
    batch_size = max(1, reductions_type.max_batch_bins // counts.shape[1])
    batches = zip(
        *(tensor.split(batch_size) for tensor in (counts, exposure, initial_fits)), strict=True
    )
    reductions = reductions_type(responses, counts)
    return torch.cat([_search_batch(reductions, criteria, *batch) for batch in batches])


def _search_batch(
    reductions: BinReductions,
    criteria: SearchCriteria,
    counts: Tensor,
    exposure: Tensor,
    initial_fits: Tensor,
) -> Tensor:
    fits = initial_fits.clone()
    mean_rate = (counts.sum(1) / exposure.sum(1).clamp_min(1e-9)).clamp_min(MIN_BACKGROUND)
    fits[:, BACKGROUND] = torch.where(fits[:, ECHO_COUNT] > 0, fits[:, BACKGROUND], mean_rate)
    fits, deviance = _refine_fits(counts, exposure, fits, reductions, criteria)
    active = torch.arange(len(counts), device=counts.device)
    for _ in range(MAX_ECHOES):
        active = active[fits[active, ECHO_COUNT] < MAX_ECHOES]
        if not len(active):
            break
        extended_mask = torch.zeros_like(active, dtype=torch.bool)
        for score, position, amplitude in _propose_echoes(
            counts[active], exposure[active], fits[active], reductions, criteria
        ):
            proposal_mask = (score > MIN_PROPOSAL_FRACTION * criteria.penalty) & ~extended_mask
            selected = proposal_mask.nonzero()[:, 0]
            if not len(selected):
                continue
            rays = active[selected]
            histograms = counts[rays], exposure[rays]
            candidates, echo_index = _insert_echo(
                fits[rays], position[selected], amplitude[selected]
            )
            candidates, new_deviance = _refine_fits(*histograms, candidates, reductions, criteria)
            decrease = (deviance[rays] - new_deviance).float()
            accepted = extended_mask[selected] = _test_new_echo(
                *histograms, candidates, echo_index, decrease, reductions, criteria
            )
            fits[rays[accepted]] = candidates[accepted]
            deviance[rays[accepted]] = new_deviance[accepted]
        active = active[extended_mask]
    return fits


def _test_new_echo(
    counts: Tensor,
    exposure: Tensor,
    candidates: Tensor,
    echo_index: Tensor,
    deviance_decrease: Tensor,
    reductions: BinReductions,
    criteria: SearchCriteria,
) -> Tensor:
    """Return whether echo `echo_index` meets `criteria`, and store its evidence in `candidates`."""
    mean = (exposure * reductions.compute_rate(candidates)).clamp_min(1e-12)
    bin_deviance = 2 * (torch.xlogy(counts, counts / mean) - counts + mean)
    offsets = reductions.bins - candidates.gather(1, POSITION + echo_index)
    zero_bin_index = reductions.responses.zero_bin_index
    weight = interpolate_response(reductions.table[HIDDEN], zero_bin_index, offsets)[0]
    dispersion = (weight * bin_deviance).sum(1) / MAX_NOISE_DEVIANCE
    dispersion = torch.where(candidates[:, ECHO_COUNT] > 1, dispersion.clamp_min(1), 1)
    evidence = deviance_decrease / dispersion
    candidates.scatter_(1, EVIDENCE + echo_index, evidence[:, None])
    gaps = candidates[:, POSITION : POSITION + MAX_ECHOES].diff(dim=1)
    unused = torch.arange(1, MAX_ECHOES, device=counts.device) >= candidates[:, ECHO_COUNT, None]
    return (evidence > criteria.penalty) & ((gaps >= criteria.min_separation) | unused).all(1)


def _insert_echo(fits: Tensor, position: Tensor, amplitude: Tensor) -> tuple[Tensor, Tensor]:
    """Return `fits` with one more echo, and the index (P,1) of that echo in time order."""
    indices = torch.arange(MAX_ECHOES, device=fits.device)
    earlier_mask = fits[:, POSITION : POSITION + MAX_ECHOES] < position[:, None]
    echo_index = (earlier_mask & (indices < fits[:, ECHO_COUNT, None])).sum(1, keepdim=True)
    extended = fits.clone()
    for column, value in ((AMPLITUDE, amplitude), (POSITION, position), (EVIDENCE, 0 * position)):
        shifted = fits.gather(1, column + indices - (indices > echo_index).long())
        extended[:, column : column + MAX_ECHOES] = torch.where(
            indices == echo_index, value[:, None], shifted
        )
    extended[:, ECHO_COUNT] += 1
    return extended, echo_index


def _add_ridge(information: Tensor) -> Tensor:
    ridge = 1e-5 * information.diagonal(dim1=1, dim2=2) + 1e-12
    return information + ridge.diag_embed()


def _refine_fits(
    counts: Tensor,
    exposure: Tensor,
    fits: Tensor,
    reductions: BinReductions,
    criteria: SearchCriteria,
) -> tuple[Tensor, Tensor]:
    """Run Fisher scoring with step halving. Return the fits and their deviance up to a constant."""
    best, candidate = fits.clone(), fits.clone()
    min_deviance = torch.full((len(counts),), torch.inf, device=counts.device, dtype=torch.float64)
    active_mask = torch.ones(len(counts), dtype=torch.bool, device=counts.device)
    amplitudes, positions = slice(AMPLITUDE, POSITION), slice(POSITION, BROADENING)
    for _ in range(MAX_ITERATIONS):
        deviance, information, score = reductions.linearise_likelihood(counts, exposure, candidate)
        improved = active_mask & (deviance <= min_deviance)
        covariance = torch.linalg.inv_ex(_add_ridge(information)).inverse
        position_error = covariance.diagonal(dim1=1, dim2=2)[:, positions].clamp(0, 1e6).sqrt()
        candidate[:, POSITION_ERROR : POSITION_ERROR + MAX_ECHOES] = position_error
        best = candidate.where(improved[:, None], best)
        min_deviance = deviance.where(improved, min_deviance)

        # Clamp the broadening to its bounds, and condition the other steps on the clamped value.
        step = (covariance @ score)[..., 0]
        broadening = (best[:, BROADENING] + step[:, BROADENING]).clamp(0, criteria.max_broadening)
        overshoot = step[:, BROADENING] - (broadening - best[:, BROADENING])
        multiplier = overshoot / covariance[:, BROADENING, BROADENING]
        step -= covariance[..., BROADENING] * multiplier[:, None]
        active_mask &= ~improved | ((step * score[..., 0]).sum(1) >= CONVERGENCE_TOLERANCE)
        if not active_mask.any():
            break
        updated, max_shift = best.clone(), reductions.responses.width / 3
        updated[:, BACKGROUND] += step[:, BACKGROUND].maximum(-0.9 * best[:, BACKGROUND])
        updated[:, BACKGROUND].clamp_(min=MIN_BACKGROUND)
        updated[:, amplitudes] += step[:, amplitudes].maximum(-0.75 * best[:, amplitudes])
        updated[:, positions] += step[:, positions].clamp(-max_shift, max_shift)
        updated[:, positions].clamp_(0, counts.shape[1] - 1)
        updated[:, BROADENING] = broadening
        candidate = updated.where(improved[:, None], best.lerp(candidate, 0.5))
    return best, min_deviance


def _propose_echoes(
    counts: Tensor,
    exposure: Tensor,
    fits: Tensor,
    reductions: BinReductions,
    criteria: SearchCriteria,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield two proposals per ray, each as a predicted deviance decrease, position and amplitude.

    The best isolated proposal precedes the best one adjacent to an existing echo, because an
    adjacent echo can approximate almost any shoulder and then converges to a local optimum.
    """
    bins, pulse, rate = reductions.bins, reductions.pulse, reductions.compute_rate(fits)
    fit_information = reductions.linearise_likelihood(counts, exposure, fits)[1]
    factor = torch.linalg.cholesky_ex(_add_ridge(fit_information)).L
    identity = torch.eye(PARAMETER_COUNT, device=counts.device, dtype=factor.dtype)
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
    score, information, explained = reductions.correlate_pulse(counts, exposure, fits, whitening)
    efficient_information = (information - explained).maximum(0.002 * information) + 1e-12
    amplitude = score.clamp_min(0) / efficient_information
    contrast = (score.clamp_min(0) / (information + 1e-12) * pulse.max() / rate).clamp_min(0.01)

    echo_mask = torch.arange(MAX_ECHOES, device=counts.device) < fits[:, ECHO_COUNT, None]
    distances = (bins - fits[:, POSITION : POSITION + MAX_ECHOES, None]).abs()
    distance = distances.where(echo_mask[..., None], torch.inf).amin(1)
    isolation_bins = max(ISOLATION_WIDTHS * reductions.responses.width, criteria.min_separation)
    isolated_mask = distance >= isolation_bins
    for mask in (isolated_mask, ~isolated_mask & (distance >= criteria.min_separation)):
        z_squared = score * amplitude * mask
        index = (z_squared / (1 + contrast / 3)).argmax(1, keepdim=True)
        statistic = z_squared.gather(1, index)[:, 0]
        ratio = contrast.gather(1, index)[:, 0].double()
        # z² overstates the significance of few photons on a low background: convert to a deviance.
        predicted_decrease = statistic * 2 * ((1 + ratio) * ratio.log1p() - ratio) / ratio**2
        yield predicted_decrease, bins[index[:, 0]], amplitude.gather(1, index)[:, 0]
