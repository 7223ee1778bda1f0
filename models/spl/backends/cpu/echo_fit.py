"""The maximum-likelihood fit of the echoes of one ray, for the Numba echo search.

The fit visits only the bins with echoes or backscatter; all other bins enter as two sums.
Each row of `workspace` is padded at both ends with 2 × `tap_count` bins of zero exposure, so the
loops need no bounds checks.
"""

import math

import numpy as np
from numpy import float32

from models.array_types import Array
from models.spl.backends.cpu.reductions import compile_nonallocating
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BACKGROUND,
    BROADENING,
    CONVERGENCE_TOLERANCE,
    ECHO_COUNT,
    FIT_COLUMN_COUNT,
    MAX_ITERATIONS,
    MIN_BACKGROUND,
    PARAMETER_COUNT,
    POSITION,
    POSITION_ERROR,
)
from models.spl.sensor.impulse_response import BROADENED, HIDDEN, PHASES_PER_BIN, VISIBLE

# Row indices of `workspace`. For n echoes, the Jacobian rows are the background, n amplitudes,
# n positions and the broadening.
COUNTS, EXPOSURE, RATE, WEIGHT, RESIDUAL = range(5)
ECHO_SCORE, ECHO_INFORMATION, EXPLAINED_INFORMATION, SCRATCH, JACOBIAN = range(5, 10)
SCORE, STEP = PARAMETER_COUNT, PARAMETER_COUNT + 1  # row indices of `system`, after the factor
# zero bin index, first and end core tap, pulse width, penalty, min separation, max broadening
type SearchConstants = tuple[int, int, int, float, float, float, float]


@compile_nonallocating
def copy_row(source: Array, target: Array) -> None:
    for column in range(len(source)):
        target[column] = source[column]


@compile_nonallocating
def locate_echo(position: float, zero_bin_index: int, tap_count: int) -> tuple[int, int, float]:
    """Return the first `workspace` bin of an echo, its phase index and the fractional phase."""
    integer_part = int(position)
    phase = min(int((position - integer_part) * PHASES_PER_BIN), PHASES_PER_BIN - 1)
    return (
        integer_part - zero_bin_index + 2 * tap_count,
        phase,
        (position - integer_part) * PHASES_PER_BIN - phase,
    )


@compile_nonallocating
def evaluate_rate(
    fit: Array, table: Array, zero_bin_index: int, workspace: Array
) -> tuple[int, int]:
    """Write λ and its Jacobian to `workspace`, and return the range of nonconstant bins."""
    echo_count, tap_count = int(fit[ECHO_COUNT]), table.shape[2]
    backscatter, margin = fit[FIT_COLUMN_COUNT:], 2 * tap_count
    start, stop = workspace.shape[1] if echo_count else 0, 0
    if len(backscatter):
        start, stop = margin, margin + len(backscatter)
    for echo in range(echo_count):
        first_bin = locate_echo(fit[POSITION + echo], zero_bin_index, tap_count)[0]
        start, stop = min(start, first_bin), max(stop, first_bin + tap_count)
    for row in range(2 * echo_count + 2):
        slope, value = workspace[JACOBIAN + row, start:stop], float32(row == 0)
        for bin_index in range(stop - start):
            slope[bin_index] = value
    rate, background = workspace[RATE, start:stop], fit[BACKGROUND]
    for bin_index in range(stop - start):
        rate[bin_index] = background
    rate = workspace[RATE, margin:]
    for bin_index in range(len(backscatter)):
        rate[bin_index] += backscatter[bin_index]
    for echo in range(echo_count):
        first_bin, phase, phase_fraction = locate_echo(
            fit[POSITION + echo], zero_bin_index, tap_count
        )
        fraction = float32(phase_fraction)
        amplitude = fit[AMPLITUDE + echo]
        rate = workspace[RATE, first_bin:]
        response = workspace[JACOBIAN + 1 + echo, first_bin:]
        slope = workspace[JACOBIAN + 1 + echo_count + echo, first_bin:]
        response_index = HIDDEN if echo else VISIBLE
        lower, upper = table[response_index, phase], table[response_index, phase + 1]
        for k in range(tap_count):
            slope[k] = upper[k] - lower[k]
            response[k] = lower[k] + fraction * slope[k]
        if echo == 0:
            lower, upper = table[BROADENED, phase], table[BROADENED, phase + 1]
            broadening = fit[BROADENING]
            broadening_derivative = workspace[JACOBIAN + 2 * echo_count + 1, first_bin:]
            for k in range(tap_count):
                difference = lower[k] + fraction * (upper[k] - lower[k]) - response[k]
                broadening_derivative[k] = amplitude * difference
                response[k] += broadening * difference
            for k in range(tap_count):
                slope[k] += broadening * (upper[k] - lower[k] - slope[k])
        for k in range(tap_count):
            slope[k] *= amplitude * float32(PHASES_PER_BIN)
            rate[k] += amplitude * response[k]
    return start, stop


@compile_nonallocating
def _sum_products(a: Array, b: Array, c: Array) -> float:
    total = float32(0)
    for i in range(len(a)):
        total += a[i] * b[i] * c[i]
    return float(total)


@compile_nonallocating
def linearise_likelihood(
    fit: Array, workspace: Array, system: Array, totals: tuple[float, float], start: int, stop: int
) -> tuple[float, float]:
    """Write the Cholesky factor L of the information, and L⁻¹·score, to `system`.

    Returns the summed counts and exposure of the bins outside `start:stop`.
    """
    counts = workspace[COUNTS, start:stop]
    exposure = workspace[EXPOSURE, start:stop]
    rate = workspace[RATE, start:stop]
    weight, residual = workspace[WEIGHT, start:stop], workspace[RESIDUAL, start:stop]
    ones = workspace[JACOBIAN, start:stop]
    for bin_index in range(stop - start):
        weight[bin_index] = exposure[bin_index] / rate[bin_index]
        residual[bin_index] = counts[bin_index] / rate[bin_index] - exposure[bin_index]
    outside_counts = max(totals[0] - _sum_products(counts, ones, ones), 0.0)
    outside_exposure = max(totals[1] - _sum_products(exposure, ones, ones), 0.0)
    for i in range(2 * int(fit[ECHO_COUNT]) + 2):
        derivative = workspace[JACOBIAN + i, start:stop]
        score = _sum_products(derivative, residual, ones) + (i == 0) * (
            outside_counts / fit[BACKGROUND] - outside_exposure
        )
        for j in range(i + 1):
            value = _sum_products(derivative, workspace[JACOBIAN + j, start:stop], weight)
            value += (i == 0) * outside_exposure / fit[BACKGROUND]
            ridge = (i == j) * (1e-5 * value + 1e-12)
            for k in range(j):
                value -= system[i, k] * system[j, k]
            if i == j:
                system[i, i] = math.sqrt(max(value, 0.0) + ridge)
            else:
                system[i, j] = value / system[j, j]
                score -= system[i, j] * system[SCORE, j]
        system[SCORE, i] = score / system[i, i]
    return outside_counts, outside_exposure


@compile_nonallocating
def refine_fit(
    best: Array,
    candidate: Array,
    table: Array,
    constants: SearchConstants,
    workspace: Array,
    system: Array,
    totals: tuple[float, float],
) -> float:
    """Optimise `best` in place by Fisher scoring, and return its deviance up to a constant."""
    zero_bin_index, _, _, width, _, _, max_broadening = constants
    echo_count, bin_count = int(best[ECHO_COUNT]), workspace.shape[1] - 4 * table.shape[2]
    parameter_count, min_deviance, step = 2 * echo_count + 2, 1e300, system[STEP]
    copy_row(best, candidate)
    for _ in range(MAX_ITERATIONS):
        start, stop = evaluate_rate(candidate, table, zero_bin_index, workspace)
        outside_counts, outside_exposure = linearise_likelihood(
            candidate, workspace, system, totals, start, stop
        )
        background = np.float64(candidate[BACKGROUND])
        deviance = outside_exposure * background - outside_counts * math.log(background)
        counts = workspace[COUNTS, start:stop]
        exposure = workspace[EXPOSURE, start:stop]
        rate = workspace[RATE, start:stop]
        for bin_index in range(stop - start):
            deviance += exposure[bin_index] * np.float64(rate[bin_index])
            if counts[bin_index] > 0:
                deviance -= counts[bin_index] * math.log(np.float64(rate[bin_index]))
        if not 2 * deviance <= min_deviance:
            for column in range(PARAMETER_COUNT):
                candidate[column] = (best[column] + candidate[column]) / 2
            continue
        min_deviance = 2 * deviance
        for echo in range(echo_count):  # a variance is the squared norm of a column of L⁻¹
            position_row, variance = 1 + echo_count + echo, 0.0
            for i in range(position_row, parameter_count):
                value = 1.0 if i == position_row else 0.0
                for j in range(position_row, i):
                    value -= system[i, j] * step[j]
                step[i] = value / system[i, i]
                variance += step[i] ** 2
            candidate[POSITION_ERROR + echo] = math.sqrt(min(variance, 1e6))
        copy_row(candidate, best)

        predicted_decrease = 0.0
        for i in range(parameter_count - 1, -1, -1):
            value = system[SCORE, i]
            for j in range(i + 1, parameter_count):
                value -= system[j, i] * step[j]
            step[i] = value / system[i, i]
            if i == parameter_count - 1:
                candidate[BROADENING] = min(max(best[BROADENING] + step[i], 0.0), max_broadening)
                step[i] = candidate[BROADENING] - best[BROADENING]
                predicted_decrease += step[i] * system[i, i] * system[SCORE, i]
            else:
                predicted_decrease += system[SCORE, i] ** 2
        if not predicted_decrease >= CONVERGENCE_TOLERANCE:
            break
        candidate[BACKGROUND] = max(background + max(step[0], -0.9 * background), MIN_BACKGROUND)
        for echo in range(echo_count):
            candidate[AMPLITUDE + echo] += max(step[1 + echo], -0.75 * best[AMPLITUDE + echo])
            position = best[POSITION + echo] + min(
                max(step[1 + echo_count + echo], -width / 3), width / 3
            )
            candidate[POSITION + echo] = min(max(position, 0.0), bin_count - 1.0)
    return min_deviance
