"""Calibration of the sensor model from a random sample of the rays in a capture."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from models.array_types import Array
from models.errors import InputError
from models.spl.backends.interface import Kernels
from models.spl.calibration.artefacts import (
    estimate_integer_gain,
    estimate_photons_per_unit,
    find_gated_bins,
    find_stuck_rays,
)
from models.spl.calibration.backscatter_profile import detect_backscatter
from models.spl.calibration.dead_time import compute_min_cycles
from models.spl.calibration.estimator import EstimationProblem, SensorEstimator
from models.spl.calibration.ghost_echoes import (
    add_afterpulse,
    detect_afterpulse,
    estimate_double_bounce,
)
from models.spl.calibration.model_selection import SensorModel, fit_sample, is_better_model
from models.spl.calibration.pulse import estimate_initial_pulse
from models.spl.calibration.residuals import SampleFit
from models.spl.capture.reader import Capture
from models.spl.job import ProgressCallback, scale_progress
from models.spl.sensor.echo_search import SearchCriteria
from models.spl.sensor.impulse_response import ImpulseResponses, centre_responses
from models.spl.sensor.pileup import Pileup, compute_exposure

MAX_SAMPLE_RAYS, MAX_SAMPLE_BINS = 3000, 2**23
MAX_PULSE_BINS = 24  # bins are merged until the pulse is at most this wide
MAX_OUTLIER_FRACTION = 0.2  # of the sampled rays, above which the fit is reported as poor
CYCLES_TOLERANCE = 1.05  # the factor by which counts may exceed the limit that `cycles` implies


@dataclass(frozen=True)
class Calibration:
    """The sensor model. Its bins are merged bins, each of `merge_factor` bins of the capture."""

    responses: ImpulseResponses
    pileup: Pileup
    merge_factor: int
    photons_per_unit: float  # of the counts in the capture
    gated_bin_mask: Array  # True for the merged bins that contain no measurement
    warnings: tuple[str, ...]
    # Photons per bin in free space, from bin 0. It is empty without a scattering medium.
    backscatter_profile: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    # A later echo with a lower amplitude ratio to the first is multipath. 0 without double bounces.
    max_bounce_ratio: float = 0.0

    def convert_counts(self, counts: Array) -> Array:
        """Convert the capture's `counts` (…,B) to photons per merged bin, and zero stuck pixels."""
        gated_bin_mask = self.gated_bin_mask
        photons = _convert_counts(counts, self.merge_factor, self.photons_per_unit, gated_bin_mask)
        detections_per_cycle = math.ceil(len(gated_bin_mask) / (self.pileup.dead_bins + 1))
        max_photons = CYCLES_TOLERANCE * self.pileup.cycles * detections_per_cycle
        stuck_mask = find_stuck_rays(photons, max_photons)
        return photons * ~stuck_mask[..., None] if stuck_mask.any() else photons

    def unmerge_positions(self, positions: Array) -> Array:
        """Convert `positions` from merged bins to bins of the capture."""
        return np.asarray(positions * self.merge_factor + (self.merge_factor - 1) / 2)

    def get_search_criteria(self, bin_count: int) -> SearchCriteria:
        """Return the BIC criteria: each of the two parameters of an echo costs ln `bin_count`."""
        return SearchCriteria(2 * math.log(bin_count), max(0.25 * self.responses.width, 1.5))


def calibrate_sensor(
    capture: Capture, first_photon: bool, kernels: Kernels, report_progress: ProgressCallback
) -> Calibration:
    """Estimate the parameters that `capture` omits. Without `first_photon`, assume no pile-up."""
    header, warnings = capture.header, list[str]()
    counts, nonzero_bin_mask = _sample_rays(capture, scale_progress(report_progress, 0, 0.4))
    counts, gated_bin_mask = _remove_artefacts(counts, nonzero_bin_mask, warnings)
    ungated_counts = counts[:, ~gated_bin_mask]
    is_fractional = bool((ungated_counts != ungated_counts.round()).any())
    photons_per_unit = _estimate_scale(ungated_counts, is_fractional, warnings)
    cycles = header.cycles if first_photon and not is_fractional else math.inf

    problem, merge_factor = _create_problem(
        counts, gated_bin_mask, photons_per_unit, cycles, capture
    )
    dead_bins = _convert_dead_time(capture, merge_factor)
    if cycles is not None:
        _check_cycles(problem.counts, Pileup(cycles, dead_bins or 0))
    select_model = partial(_select_model, kernels=kernels, cycles=cycles, dead_bins=dead_bins)
    model = select_model(problem, report_progress=scale_progress(report_progress, 0.4, 0.8))
    sample_fit = _fit_sample(problem, model, kernels)
    bin_width_s = header.bin_width_s * merge_factor
    if header.response is None and (afterpulse := detect_afterpulse(sample_fit)):
        responses = add_afterpulse(model.responses, afterpulse)
        problem = replace(
            problem,
            initial_responses=responses,
            full_support=True,
            afterpulse_delay=afterpulse.delay,
        )
        model = select_model(problem, report_progress=scale_progress(report_progress, 0.8, 1))
        sample_fit = _fit_sample(problem, model, kernels)
        warnings.append(
            f"every echo has an after-pulse about {afterpulse.delay * bin_width_s:.2g} s later: "
            "added it to the response"
        )
    if header.response is None:
        width = model.responses.width * merge_factor
        warnings.append(f"`response` is missing: estimated a pulse {width:.1f} bins wide")
    warnings += _describe_pileup(
        model.pileup, cycles, dead_bins, problem.counts.shape[1], bin_width_s
    )
    max_bounce_ratio = estimate_double_bounce(sample_fit)
    warnings += _describe_fit(model, sample_fit, max_bounce_ratio)
    return Calibration(
        model.responses,
        model.pileup,
        merge_factor,
        photons_per_unit,
        problem.gated_bin_mask,
        tuple(warnings),
        model.backscatter_profile,
        max_bounce_ratio,
    )


def _describe_pileup(
    pileup: Pileup, cycles: float | None, dead_bins: int | None, bin_count: int, bin_width_s: float
) -> Iterator[str]:
    """Yield a warning for each of `cycles` and `dead_bins` that was estimated."""
    if cycles is None and math.isinf(pileup.cycles):
        yield "`cycles` is missing and the counts show no pile-up: assumed Poisson noise"
    elif cycles is None:
        yield f"`cycles` is missing: estimated {pileup.cycles:,.0f} from the pile-up"
    if dead_bins is None and math.isfinite(pileup.cycles):
        estimate = f"{pileup.dead_bins * bin_width_s:.3g} s"
        estimate = "one photon per cycle" if pileup.dead_bins >= bin_count else estimate
        yield f"`dead_time_s` is missing: estimated {estimate} from the pile-up"


def _describe_fit(
    model: SensorModel, sample_fit: SampleFit, max_bounce_ratio: float
) -> Iterator[str]:
    """Yield warnings about backscatter, double bounces and unexplained counts."""
    if len(model.backscatter_profile):
        yield (
            f"`histograms` contains about {model.backscatter_profile.sum():,.0f} photons per pixel "
            "that decay from range 0, as from fog: modelled as background"
        )
    if max_bounce_ratio:
        yield (
            "`histograms` contains double bounces between the target and the sensor: ignored "
            f"echoes weaker than {max_bounce_ratio:.2%} of the first echo of their ray"
        )
    if (fraction := sample_fit.compute_outlier_fraction()) > MAX_OUTLIER_FRACTION:
        yield (
            f"the sensor model fits {fraction:.0%} of the sampled histograms poorly, so surfaces "
            "may be false or misplaced: check `response`, `cycles`, `dead_time_s` and `zero_bin`"
        )


def _convert_dead_time(capture: Capture, merge_factor: int) -> int | None:
    """Return the dead time of `capture` in merged bins, or None if it is missing."""
    header = capture.header
    if header.dead_time_s is None:
        return None
    dead_bins = round(header.dead_time_s / (header.bin_width_s * merge_factor))
    return min(dead_bins, header.bin_count // merge_factor)


def _create_problem(
    counts: Array,
    gated_bin_mask: Array,
    photons_per_unit: float,
    cycles: float | None,
    capture: Capture,
) -> tuple[EstimationProblem, int]:
    """Return the sample in merged bins with initial estimates, and the merge factor."""
    header, dead_bins = capture.header, _convert_dead_time(capture, 1)
    is_pileup_known = cycles is not None and (dead_bins is not None or math.isinf(cycles))
    photons = _convert_counts(counts, 1, photons_per_unit, gated_bin_mask)
    pileup = Pileup(cycles or math.inf, dead_bins or 0)
    exposure = compute_exposure(torch.from_numpy(photons), pileup).numpy() * ~gated_bin_mask
    profile = detect_backscatter(photons, exposure, header.zero_bin, is_pileup_known)

    echo_counts = counts.copy()
    echo_counts[:, : len(profile)] -= exposure[:, : len(profile)] * profile / photons_per_unit
    pulse = estimate_initial_pulse(
        echo_counts[:, ~gated_bin_mask], photons_per_unit, header.response
    )
    merge_factor = max(1, min(math.ceil(pulse.width / MAX_PULSE_BINS), header.bin_count // 16))
    gated_bin_mask = _merge_bins(gated_bin_mask, merge_factor) > 0
    times = pulse.times / merge_factor
    problem = EstimationProblem(
        counts=_convert_counts(counts, merge_factor, photons_per_unit, gated_bin_mask),
        gated_bin_mask=gated_bin_mask,
        initial_responses=centre_responses(times, pulse.values, pulse.values, pulse.full_support),
        is_response_measured=header.response is not None,
        full_support=pulse.full_support,
        backscatter_profile=_merge_bins(profile, merge_factor),
        zero_bin=(header.zero_bin - (merge_factor - 1) / 2) / merge_factor,
    )
    return problem, merge_factor


def _sample_rays(capture: Capture, report_progress: ProgressCallback) -> tuple[Array, Array]:
    """Return a sample (P,B) of nonzero rays, and the mask of bins that are nonzero in any ray.

    This reads every block, so it also validates every count.
    """
    header, rng = capture.header, np.random.default_rng(0)
    ray_count = header.view_count * header.row_count * header.column_count
    sample_size = min(MAX_SAMPLE_RAYS, MAX_SAMPLE_BINS // header.bin_count)
    nonzero_bin_mask = np.zeros(header.bin_count, bool)
    samples, completed_count = [], 0
    for _, _, block in capture.iter_blocks():
        rays = block.reshape(-1, header.bin_count)
        shuffled = rng.permutation(np.flatnonzero(rays.any(1)))
        samples.append(rays[shuffled[: math.ceil(sample_size * len(rays) / ray_count)]])
        if not nonzero_bin_mask.all():
            nonzero_bin_mask |= rays.any(0)
        completed_count += len(rays)
        report_progress(completed_count / ray_count)
    counts = rng.permutation(np.concatenate(samples))
    if not len(counts):
        raise InputError("`histograms` is zero everywhere: provide a capture with photon counts")
    return counts, nonzero_bin_mask


def _remove_artefacts(
    counts: Array, nonzero_bin_mask: Array, warnings: list[str]
) -> tuple[Array, Array]:
    """Return the usable rays of `counts` and the gated bin mask. Append to `warnings`."""
    counts = counts[~find_stuck_rays(counts, 3 * np.quantile(counts.sum(1), 0.8))]
    gated_bin_mask = find_gated_bins(counts, nonzero_bin_mask)
    if gated_bin_mask.any():
        warnings.append(
            f"{gated_bin_mask.sum():,} of the bins of `histograms` were excluded: they are zero in "
            "every pixel (gating or padding), or contain a spike at an end of the histogram"
        )
    counts = counts[counts[:, ~gated_bin_mask].any(1)]
    if not len(counts):
        raise InputError(
            "`histograms` contains no echo, because all photons are in the first or last bin: "
            "check that the last axis is time"
        )
    return counts, gated_bin_mask


def _estimate_scale(counts: Array, is_fractional: bool, warnings: list[str]) -> float:
    """Return the photons per unit of `counts`, and append to `warnings` if it was estimated."""
    if is_fractional:
        photons_per_unit = estimate_photons_per_unit(counts)
        warnings.append(
            "`histograms` contains fractional counts: assumed no pile-up, and estimated "
            f"{photons_per_unit:.3g} photons per unit from the noise"
        )
        return photons_per_unit
    if (gain := estimate_integer_gain(counts)) > 1:
        warnings.append(f"`histograms` is quantised in steps of {gain:g}: assumed one photon each")
        return 1 / gain
    return 1.0


def _check_cycles(counts: Array, pileup: Pileup) -> None:
    if math.isfinite(pileup.cycles):
        min_cycles = compute_min_cycles(counts, pileup.dead_bins)
        if min_cycles > CYCLES_TOLERANCE * pileup.cycles + 1:
            raise InputError(
                f"`cycles` is {pileup.cycles:,.0f}, but a pixel counts {min_cycles:,.0f} photons "
                "within one dead time: set `cycles` to the sum over all frames and detectors of a "
                "pixel, check `dead_time_s`, or omit both to have them estimated"
            )


def _select_model(
    problem: EstimationProblem,
    kernels: Kernels,
    cycles: float | None,
    dead_bins: int | None,
    report_progress: ProgressCallback,
) -> SensorModel:
    """Estimate the model. Unknown `cycles` must fit better than a model without pile-up."""
    estimator = SensorEstimator(problem, kernels, cycles, dead_bins)
    end_fraction = 0.7 if cycles is None else 1
    model = estimator.estimate_model(scale_progress(report_progress, 0, end_fraction))
    pileup = model.pileup
    if cycles is not None or pileup == Pileup():  # known, or the echoes are too weak to estimate it
        return model
    # A response can overfit to a spurious pile-up, so compare with an independent Poisson fit.
    estimator = SensorEstimator(problem, kernels, math.inf, 0)
    poisson_model = estimator.estimate_model(scale_progress(report_progress, 0.7, 1))
    if math.isfinite(pileup.cycles) and is_better_model(
        problem.counts, problem.gated_bin_mask, model, poisson_model, kernels
    ):
        return model
    return poisson_model


def _fit_sample(problem: EstimationProblem, model: SensorModel, kernels: Kernels) -> SampleFit:
    """Fit the sample with `model`, for the analysis of its residuals."""
    criteria = SearchCriteria(
        3 * math.log(problem.counts.shape[1]), max(model.responses.width / 2, 2)
    )
    exposure, fits = fit_sample(problem.counts, problem.gated_bin_mask, model, criteria, kernels)
    return SampleFit(
        problem.counts, exposure.numpy(), fits.numpy(), model.responses, problem.zero_bin
    )


def _merge_bins(counts: Array, merge_factor: int) -> Array:
    """Sum groups of `merge_factor` bins along the last axis, and drop the remainder."""
    if merge_factor == 1:
        return counts
    bin_count = counts.shape[-1] // merge_factor
    counts = counts[..., : bin_count * merge_factor]
    return np.asarray(counts.reshape(*counts.shape[:-1], bin_count, merge_factor).sum(-1))


def _convert_counts(
    counts: Array, merge_factor: int, photons_per_unit: float, gated_bin_mask: Array
) -> Array:
    counts = _merge_bins(counts, merge_factor)
    if photons_per_unit == 1 and not gated_bin_mask.any():
        return counts
    return np.asarray(counts * (np.float32(photons_per_unit) * ~gated_bin_mask))
