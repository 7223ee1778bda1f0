"""Numba implementations of `compute_exposure` and `search_echoes`, parallel over rays."""

import math

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from models.array_types import Array
from models.runtime.jit import compile_kernel
from models.spl.backends.cpu.echo_fit import (
    COUNTS,
    ECHO_INFORMATION,
    ECHO_SCORE,
    EXPLAINED_INFORMATION,
    EXPOSURE,
    JACOBIAN,
    RATE,
    RESIDUAL,
    SCRATCH,
    STEP,
    WEIGHT,
    SearchConstants,
    copy_row,
    evaluate_rate,
    linearise_likelihood,
    locate_echo,
    refine_fit,
)
from models.spl.backends.cpu.reductions import compile_allocating, compile_nonallocating
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BACKGROUND,
    ECHO_COUNT,
    EVIDENCE,
    ISOLATION_WIDTHS,
    MAX_ECHOES,
    MAX_NOISE_DEVIANCE,
    MIN_BACKGROUND,
    MIN_PROPOSAL_FRACTION,
    PARAMETER_COUNT,
    POSITION,
    SearchCriteria,
)
from models.spl.sensor.impulse_response import HIDDEN, ImpulseResponses
from models.spl.sensor.pileup import MAX_DETECTION_PROBABILITY, Pileup

RAYS_PER_TASK = 64
type Proposal = tuple[float, float, float]  # predicted deviance decrease, position, amplitude


def compute_exposure(counts: Tensor, pileup: Pileup) -> Tensor:
    if math.isinf(pileup.cycles):
        return torch.ones_like(counts)
    out = np.empty(counts.shape, float32)
    _compute_exposure(counts.contiguous().numpy(), float(pileup.cycles), pileup.dead_bins, out)
    return torch.from_numpy(out)


def search_echoes(
    counts: Tensor,
    exposure: Tensor,
    initial_fits: Tensor,
    responses: ImpulseResponses,
    criteria: SearchCriteria,
) -> Tensor:
    fits = initial_fits.contiguous().clone()
    limits = float(criteria.penalty), float(criteria.min_separation), float(criteria.max_broadening)
    constants = (responses.zero_bin_index, *responses.core_taps, responses.width, *limits)
    counts_array, exposure_array = counts.contiguous().numpy(), exposure.contiguous().numpy()
    _search_echoes(counts_array, exposure_array, fits.numpy(), responses.table.numpy(), constants)
    return fits


@compile_kernel(parallel=True, error_model="numpy")
def _compute_exposure(counts: Array, cycles: float, dead_bins: int, out: Array) -> None:
    for ray in prange(len(counts)):
        _compute_ray_exposure(counts[ray], cycles, dead_bins, out[ray])


@compile_nonallocating
def _compute_ray_exposure(counts: Array, cycles: float, dead_bins: int, out: Array) -> None:
    live_cycles = cycles
    for bin_index in range(len(counts)):
        out[bin_index] = max(live_cycles, 0.0)
        live_cycles -= np.float64(counts[bin_index]) - (
            counts[bin_index - dead_bins] if bin_index >= dead_bins else float32(0)
        )
    inverse_cycles = float32(1 / cycles)
    for bin_index in range(len(counts)):
        if counts[bin_index] < float32(0.002) * out[bin_index]:
            out[bin_index] = (out[bin_index] - float32(0.5) * counts[bin_index]) * inverse_cycles
        else:
            probability = min(
                max(counts[bin_index] / max(out[bin_index], 1e-6), 1e-12), MAX_DETECTION_PROBABILITY
            )
            out[bin_index] *= inverse_cycles * probability / -math.log(1 - probability)


@compile_kernel(parallel=True)
def _search_echoes(
    counts: Array, exposure: Array, fits: Array, table: Array, constants: SearchConstants
) -> None:
    for task in prange((len(counts) + RAYS_PER_TASK - 1) // RAYS_PER_TASK):
        _search_rays(counts, exposure, fits, table, constants, task * RAYS_PER_TASK)


@compile_allocating
def _search_rays(
    counts: Array,
    exposure: Array,
    fits: Array,
    table: Array,
    constants: SearchConstants,
    first_ray: int,
) -> None:
    workspace = np.zeros(
        (JACOBIAN + PARAMETER_COUNT, counts.shape[1] + 4 * table.shape[2]), float32
    )
    system = np.zeros((STEP + 1, PARAMETER_COUNT))
    scratch_fits = np.zeros((2, fits.shape[1]), float32)
    for ray in range(first_ray, min(first_ray + RAYS_PER_TASK, len(counts))):
        _search_ray(
            counts[ray], exposure[ray], fits[ray], table, constants, workspace, system, scratch_fits
        )


@compile_nonallocating
def _search_ray(
    counts: Array,
    exposure: Array,
    fit: Array,
    table: Array,
    constants: SearchConstants,
    workspace: Array,
    system: Array,
    scratch_fits: Array,
) -> None:
    zero_bin_index, _, _, _, penalty, min_separation, _ = constants
    tap_count = table.shape[2]
    padded_counts = workspace[COUNTS, 2 * tap_count :]
    padded_exposure = workspace[EXPOSURE, 2 * tap_count :]
    total_counts, total_exposure = float32(0), float32(0)
    for bin_index in range(len(counts)):
        padded_counts[bin_index] = counts[bin_index]
        padded_exposure[bin_index] = exposure[bin_index]
        total_counts += counts[bin_index]
        total_exposure += exposure[bin_index]
    totals = (np.float64(total_counts), np.float64(total_exposure))
    if fit[ECHO_COUNT] == 0:
        fit[BACKGROUND] = max(float(total_counts) / (float(total_exposure) + 1e-9), MIN_BACKGROUND)
    deviance = refine_fit(fit, scratch_fits[1], table, constants, workspace, system, totals)
    candidate, is_extended = scratch_fits[0], True
    while is_extended and fit[ECHO_COUNT] < MAX_ECHOES:
        is_extended = False
        for score, position, amplitude in _propose_echoes(
            fit, table, constants, workspace, system, totals
        ):
            if is_extended or not score > MIN_PROPOSAL_FRACTION * penalty:
                continue
            copy_row(fit, candidate)
            echo_index = int(fit[ECHO_COUNT])
            while echo_index > 0 and candidate[POSITION + echo_index - 1] >= position:
                for column in (AMPLITUDE, POSITION, EVIDENCE):
                    candidate[column + echo_index] = candidate[column + echo_index - 1]
                echo_index -= 1
            candidate[AMPLITUDE + echo_index] = amplitude
            candidate[POSITION + echo_index] = position
            candidate[ECHO_COUNT] += 1
            new_deviance = refine_fit(
                candidate, scratch_fits[1], table, constants, workspace, system, totals
            )
            evidence = deviance - new_deviance
            if candidate[ECHO_COUNT] > 1:
                evidence /= max(
                    1.0,
                    _compute_local_deviance(candidate, echo_index, table, zero_bin_index, workspace)
                    / MAX_NOISE_DEVIANCE,
                )
            is_extended = evidence > penalty
            for k in range(int(fit[ECHO_COUNT])):
                is_extended &= (
                    candidate[POSITION + k + 1] - candidate[POSITION + k] >= min_separation
                )
            if is_extended:
                candidate[EVIDENCE + echo_index], deviance = evidence, new_deviance
                copy_row(candidate, fit)


@compile_nonallocating
def _compute_local_deviance(
    fit: Array, echo: int, table: Array, zero_bin_index: int, workspace: Array
) -> float:
    """Return the mean deviance per bin, weighted by the hidden response at `echo`."""
    evaluate_rate(fit, table, zero_bin_index, workspace)
    first_bin, phase, _ = locate_echo(fit[POSITION + echo], zero_bin_index, table.shape[2])
    deviance = 0.0
    for k in range(table.shape[2]):
        observed = workspace[COUNTS, first_bin + k]
        mean = max(workspace[EXPOSURE, first_bin + k] * workspace[RATE, first_bin + k], 1e-12)
        term = mean - observed + (observed * math.log(observed / mean) if observed > 0 else 0.0)
        deviance += 2 * table[HIDDEN, phase, k] * term
    return deviance


@compile_nonallocating
def _correlate_pulse(row: Array, pulse: Array, squared: bool, out: Array) -> None:
    """Compute out[b] = Σ_k row[b + k] · pulse[k], or with pulse[k]² if `squared`, unrolled by 4."""
    for bin_index in range(len(out)):
        out[bin_index] = 0
    for k in range(0, len(pulse), 4):
        t0, t1 = pulse[k], pulse[k + 1] if k + 1 < len(pulse) else float32(0)
        t2 = pulse[k + 2] if k + 2 < len(pulse) else float32(0)
        t3 = pulse[k + 3] if k + 3 < len(pulse) else float32(0)
        if squared:
            t0, t1, t2, t3 = t0 * t0, t1 * t1, t2 * t2, t3 * t3
        window = row[k:]
        for bin_index in range(len(out)):
            out[bin_index] += (
                t0 * window[bin_index]
                + t1 * window[bin_index + 1]
                + t2 * window[bin_index + 2]
                + t3 * window[bin_index + 3]
            )


@compile_nonallocating
def _propose_echoes(
    fit: Array,
    table: Array,
    constants: SearchConstants,
    workspace: Array,
    system: Array,
    totals: tuple[float, float],
) -> tuple[Proposal, Proposal]:
    """Return the best isolated proposal, and the best one adjacent to an existing echo."""
    zero_bin_index, first_tap, end_tap, width, _, min_separation, _ = constants
    echo_count, margin = int(fit[ECHO_COUNT]), 2 * table.shape[2]
    end = workspace.shape[1] - margin
    core_offset = zero_bin_index - first_tap
    pulse = table[HIDDEN, 0, first_tap:end_tap]
    counts = workspace[COUNTS]
    exposure = workspace[EXPOSURE]
    rate = workspace[RATE]
    weight = workspace[WEIGHT]
    residual = workspace[RESIDUAL]
    background, explained_information = fit[BACKGROUND], workspace[EXPLAINED_INFORMATION]
    for bin_index in range(len(counts)):
        weight[bin_index] = exposure[bin_index] / background
        residual[bin_index] = counts[bin_index] / background - exposure[bin_index]
    for bin_index in range(len(counts)):
        rate[bin_index], explained_information[bin_index] = background, 0
    echo_start, echo_stop = evaluate_rate(fit, table, zero_bin_index, workspace)
    linearise_likelihood(fit, workspace, system, totals, echo_start, echo_stop)
    echo_score = workspace[ECHO_SCORE, margin:end]
    echo_information = workspace[ECHO_INFORMATION, margin:end]
    _correlate_pulse(residual[margin - core_offset :], pulse, False, echo_score)
    _correlate_pulse(weight[margin - core_offset :], pulse, True, echo_information)

    # The information that the existing echoes explain: |L⁻¹ · Σ_b pulse · weight · Jacobian|².
    start = max(echo_start - len(pulse) + core_offset, margin)
    stop = min(echo_stop + core_offset, end)
    for i in range(2 * echo_count + 2 if echo_count else 0):
        whitened, scale = workspace[JACOBIAN + i, echo_start:echo_stop], float32(1 / system[i, i])
        for bin_index in range(echo_stop - echo_start):
            whitened[bin_index] *= weight[np.uint64(echo_start + bin_index)] * scale
        for j in range(i):
            previous_row = workspace[JACOBIAN + j, echo_start:echo_stop]
            coefficient = float32(system[i, j]) * scale
            for bin_index in range(echo_stop - echo_start):
                whitened[bin_index] -= coefficient * previous_row[bin_index]
        if i > 0:
            row = workspace[JACOBIAN + i]
            for bin_index in range(len(pulse) + 4):
                row[max(echo_start - 1 - bin_index, 0)] = 0
                row[min(echo_stop + bin_index, len(row) - 1)] = 0
            correlation = workspace[SCRATCH, start:stop]
            explained = explained_information[start:stop]
            _correlate_pulse(row[start - core_offset :], pulse, False, correlation)
            for bin_index in range(stop - start):
                explained[bin_index] += correlation[bin_index] * correlation[bin_index]

    peak = float32(0)
    for k in range(len(pulse)):
        peak = max(peak, pulse[k])
    rate = rate[margin:end]
    explained_information = explained_information[margin:end]
    rank = workspace[SCRATCH, margin:end]
    for bin_index in range(len(rank)):
        efficient_information = max(
            echo_information[bin_index] - explained_information[bin_index],
            float32(0.002) * echo_information[bin_index],
        ) + float32(1e-12)
        positive_score = max(echo_score[bin_index], float32(0))
        contrast = max(
            positive_score
            * peak
            / ((echo_information[bin_index] + float32(1e-12)) * rate[bin_index]),
            float32(0.01),
        )
        rank[bin_index] = (
            positive_score
            * positive_score
            / (efficient_information * (float32(1) + contrast * float32(1 / 3)))
        )
    # Zero the ranks within `min_separation` of an echo, and negate those of adjacent bins.
    for radius in (min_separation, ISOLATION_WIDTHS * width):
        for echo in range(echo_count):
            position = fit[POSITION + echo]
            for bin_index in range(
                max(math.floor(position - radius) + 1, 0),
                min(math.ceil(position + radius), len(rank)),
            ):
                rank[bin_index] = 0 if radius == min_separation else -abs(rank[bin_index])
    isolated_bin, adjacent_bin = 0, 0
    max_rank, min_rank = float32(0), float32(0)
    for bin_index in range(len(rank)):
        if rank[bin_index] > max_rank:
            isolated_bin, max_rank = bin_index, rank[bin_index]
        elif rank[bin_index] < min_rank:
            adjacent_bin, min_rank = bin_index, rank[bin_index]
    return (
        _create_proposal(
            isolated_bin,
            max_rank,
            echo_score[isolated_bin],
            peak / ((echo_information[isolated_bin] + 1e-12) * rate[isolated_bin]),
        ),
        _create_proposal(
            adjacent_bin,
            -min_rank,
            echo_score[adjacent_bin],
            peak / ((echo_information[adjacent_bin] + 1e-12) * rate[adjacent_bin]),
        ),
    )


@compile_nonallocating
def _create_proposal(
    bin_index: int, rank: float, echo_score: float, contrast_per_score: float
) -> Proposal:
    ratio = max(echo_score * contrast_per_score, 0.01)
    z_squared = rank * (1 + ratio / 3)
    score = z_squared * 2 * ((1 + ratio) * math.log1p(ratio) - ratio) / ratio**2
    return score, float(bin_index), z_squared / max(echo_score, 1e-30)
