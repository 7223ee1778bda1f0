"""Alternating estimation of the echoes, the impulse responses and the pile-up parameters."""

import math
from dataclasses import dataclass

import numpy as np

from models.array_types import Array
from models.spl.backends.interface import Kernels
from models.spl.calibration.backscatter_profile import update_backscatter_profile
from models.spl.calibration.dead_time import (
    compute_min_cycles,
    estimate_pileup_from_dip,
    list_dead_time_candidates,
)
from models.spl.calibration.gauss_newton import GaussNewtonStep, compute_gauss_newton_step
from models.spl.calibration.model_selection import SensorModel, fit_sample
from models.spl.job import ProgressCallback
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    ECHO_COUNT,
    POSITION,
    SearchCriteria,
)
from models.spl.sensor.impulse_response import ImpulseResponses, centre_responses
from models.spl.sensor.pileup import Pileup

RESPONSE_ITERATIONS, PILEUP_ITERATIONS = 6, 10  # with known and with unknown pile-up
FINAL_ITERATIONS = 3  # the last iterations, in which overlapping echoes are resolved
DIP_ITERATION = 2  # the iteration that tests for a dip in the background
MAX_REFINED_RAYS = 1000
MAIN_LOBE_FRACTION = 0.3  # of the peak; a response is monotonic below it
MIN_PILEUP_Z_SCORE = 15.0  # of 1 / cycles
MIN_PILEUP_PHOTONS = 100  # per echo; with fewer, pile-up is not identifiable from the pulse shape
MIN_HIDDEN_PHOTONS = 2000  # summed over the second echoes, to estimate the hidden response


@dataclass(frozen=True)
class EstimationProblem:
    """The inputs that are the same for every pile-up hypothesis."""

    counts: Array  # (P,B) photons
    gated_bin_mask: Array
    initial_responses: ImpulseResponses
    is_response_measured: bool  # whether the visible response is fixed
    full_support: bool  # see `centre_responses`
    backscatter_profile: Array  # the initial estimate
    zero_bin: float  # the position of range 0
    afterpulse_delay: float | None = None  # bins; the responses may have a second peak there


class SensorEstimator:
    """The state of the estimation. A `cycles` or `dead_bins` of None is estimated."""

    def __init__(
        self,
        problem: EstimationProblem,
        kernels: Kernels,
        cycles: float | None,
        dead_bins: int | None,
    ) -> None:
        self.problem, self.kernels = problem, kernels
        self.cycles, self.dead_bins = cycles, dead_bins
        self.responses = problem.initial_responses
        self.backscatter_profile = problem.backscatter_profile
        # The updated curves, which replace `responses` at the end of an iteration.
        self.visible, self.hidden = self.responses.visible, self.responses.hidden
        self.is_pileup_unknown = cycles is None or (dead_bins is None and math.isfinite(cycles))
        self.dip_pileup: Pileup | None = None
        # Unknown cycles start as infinite: if all echoes are equally strong, the response could
        # compensate for any other initial value.
        self.pileup = Pileup(cycles or math.inf, dead_bins or 0)
        if cycles is None and dead_bins is None:
            self.pileup = Pileup(math.inf, round(2 * self.responses.width))

    def estimate_model(self, report_progress: ProgressCallback) -> SensorModel:
        """Alternate the echo search with updates of the responses and the pile-up."""
        iteration_count = PILEUP_ITERATIONS if self.is_pileup_unknown else RESPONSE_ITERATIONS
        for iteration in range(iteration_count):
            isolation_bins = 2 * self.responses.width + 2
            # While the response is inaccurate, only isolated peaks are accepted as two echoes.
            is_final = iteration >= iteration_count - FINAL_ITERATIONS
            fits = self.fit_echoes(max(self.responses.width / 2, 2) if is_final else isolation_bins)
            visible_rays, hidden_rays = _select_isolated_echoes(fits, isolation_bins)
            if not len(visible_rays):
                break
            strong_amplitude = np.quantile(fits[visible_rays, AMPLITUDE], 0.9)
            if not self.cycles and strong_amplitude < MIN_PILEUP_PHOTONS:
                self.is_pileup_unknown, self.pileup = False, Pileup()
                if iteration == 0:
                    continue
            if self.is_pileup_unknown and iteration == DIP_ITERATION and self.detect_dip(fits):
                continue
            self.visible = self.responses.visible
            if self.is_pileup_unknown or not self.problem.is_response_measured:
                candidates = self.list_dead_times()
                step = self.compute_step(fits, visible_rays, 0, candidates, self.estimates_cycles)
                self.update_visible_response(step)
                self.update_pileup(step, candidates, iteration)
            self.update_hidden_response(fits, hidden_rays, iteration)
            self.responses = centre_responses(
                self.responses.times, self.visible, self.hidden, self.problem.full_support
            )
            report_progress((iteration + 1) / iteration_count)
        return self.model

    @property
    def estimates_cycles(self) -> bool:
        return self.is_pileup_unknown and not self.cycles

    @property
    def model(self) -> SensorModel:
        return SensorModel(self.responses, self.pileup, self.backscatter_profile)

    def fit_echoes(self, min_separation: float) -> Array:
        """Search every ray with the current model, and refine the backscatter profile."""
        counts, gated_bin_mask = self.problem.counts, self.problem.gated_bin_mask
        criteria = SearchCriteria(3 * math.log(counts.shape[1]), min_separation, max_broadening=0)
        exposure, fits = fit_sample(counts, gated_bin_mask, self.model, criteria, self.kernels)
        if len(self.backscatter_profile):
            self.backscatter_profile = update_backscatter_profile(
                self.backscatter_profile,
                counts,
                exposure.numpy(),
                fits.numpy(),
                self.responses,
                self.problem.zero_bin,
            )
        return fits.numpy()

    def detect_dip(self, fits: Array) -> bool:
        """Adopt the pile-up that a dip in the background implies. Return whether there is one."""
        counts, gated_bin_mask = self.problem.counts, self.problem.gated_bin_mask
        self.dip_pileup = estimate_pileup_from_dip(
            counts, gated_bin_mask, fits, self.responses, self.cycles, self.dead_bins
        )
        if self.dip_pileup:
            self.pileup, self.dead_bins = self.dip_pileup, self.dip_pileup.dead_bins
        return self.dip_pileup is not None

    def list_dead_times(self) -> Array:
        """Return the candidate dead times for the next step, in bins."""
        if self.is_pileup_unknown and self.dead_bins is None:
            return list_dead_time_candidates(
                self.problem.counts, self.responses, self.pileup.dead_bins, self.cycles
            )
        return np.array([self.pileup.dead_bins])

    def compute_step(
        self, fits: Array, rays: Array, echo_index: int, dead_times: Array, estimate_cycles: bool
    ) -> GaussNewtonStep:
        """Return the Gauss-Newton step for echo `echo_index` of the rays with indices `rays`."""
        return compute_gauss_newton_step(
            self.problem.counts[rays],
            self.problem.gated_bin_mask,
            fits[rays],
            echo_index,
            self.responses,
            self.pileup,
            dead_times,
            estimate_cycles,
        )

    def update_visible_response(self, step: GaussNewtonStep) -> None:
        """Adopt the curve of `step`, unless the capture provides a measured response."""
        if not self.problem.is_response_measured:
            self.visible = self.constrain_tails(step.curve)

    def update_pileup(self, step: GaussNewtonStep, dead_times: Array, iteration: int) -> None:
        """Adopt the best of `dead_times`, and its number of cycles if that is significant."""
        best = step.chi_squared.argmin()
        cycles = self.dip_pileup.cycles if self.dip_pileup else self.cycles or math.inf
        # Early iterations use a lower threshold, because significance grows with response accuracy.
        is_strict = self.dip_pileup is not None or iteration > 4
        min_z_score = MIN_PILEUP_Z_SCORE if is_strict else MIN_PILEUP_Z_SCORE / 3
        inverse_cycles = step.inverse_cycles[best]
        if self.estimates_cycles and inverse_cycles > min_z_score * step.standard_error[best]:
            min_cycles = compute_min_cycles(self.problem.counts, dead_times[best])
            cycles = max(1 / inverse_cycles, min_cycles)
        self.pileup = Pileup(float(cycles), int(dead_times[best]))

    def update_hidden_response(self, fits: Array, rays: Array, iteration: int) -> None:
        """Fit the second echoes of `rays`, or copy the visible response if they are too weak."""
        if iteration == 0 or not fits[rays, AMPLITUDE + 1].sum() > MIN_HIDDEN_PHOTONS:
            self.hidden = self.visible
        elif iteration == 1:
            # Steps are multiplicative, so the initial response needs a nonzero tail.
            times = self.responses.times
            tail = np.exp(-abs(times) / self.responses.width) * (times > 0)
            self.hidden = np.maximum(self.visible, 0.1 * self.visible.max() * tail)
        else:
            dead_times = np.array([self.pileup.dead_bins])
            step = self.compute_step(fits, rays, 1, dead_times, estimate_cycles=False)
            self.hidden = self.constrain_tails(step.curve)

    def constrain_tails(self, curve: Array) -> Array:
        """Remove local maxima in place, except the after-pulse. They are from other surfaces."""
        first, last = np.flatnonzero(curve > MAIN_LOBE_FRACTION * curve.max())[[0, -1]]
        curve[: first + 1] = np.minimum.accumulate(curve[first::-1])[::-1]
        if (delay := self.problem.afterpulse_delay) is not None:
            width = self.responses.width
            start, stop = np.searchsorted(self.responses.times, [delay - width, delay + width / 2])
            curve[last:start] = np.minimum.accumulate(curve[last:start])
            last = stop
        curve[last:] = np.minimum.accumulate(curve[last:])
        return curve


def _select_isolated_echoes(fits: Array, isolation_bins: float) -> tuple[Array, Array]:
    """Return the indices of the rays with an isolated first echo, and an isolated second echo."""
    echo_count, near = fits[:, ECHO_COUNT], fits[:, POSITION]
    pair_mask = (echo_count > 1) & (fits[:, POSITION + 1] - near > isolation_bins)
    single_mask = echo_count == 1
    if pair_mask.mean() > 0.05:
        # There is a screen, and a single echo at its range may contain an unresolved second echo.
        lower, upper = np.quantile(near[pair_mask], [0.02, 0.9])
        single_mask &= (near < lower - isolation_bins / 8) | (near > upper + isolation_bins / 8)
    return (
        np.flatnonzero(pair_mask | single_mask)[:MAX_REFINED_RAYS],
        np.flatnonzero(pair_mask & (echo_count == 2))[:MAX_REFINED_RAYS],
    )
