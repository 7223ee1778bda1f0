"""Numba implementations of `march_rays`, `compute_losses` and `compute_depths`."""

import math

import numpy as np
import torch
from numba import prange
from numpy import float32
from torch import Tensor

from models.array_types import Array
from models.runtime.jit import compile_kernel
from models.spl.backends.cpu.reductions import compile_allocating, compile_nonallocating
from models.spl.fields.hash_grid import (
    FOREGROUND_RADIANCE,
    HIDDEN_DENSITY,
    HIDDEN_RADIANCE,
    SCREEN_DENSITY,
)
from models.spl.fields.occupancy_grid import NEAR_OPAQUE, NEAR_SCREEN, OccupancyGrid, RaySamples
from models.spl.fields.renderer import (
    BACKGROUND,
    ECHO_BIN,
    ECHO_RANGE,
    GAIN,
    HIDDEN_FLUX,
    MAX_FIELD_OUTPUT,
    OPACITY_WEIGHT,
    PROBABILITY_FLOOR,
    RAY_CLASS,
    SECOND_WINDOW_OFFSET,
    SURFACE_THICKNESS_STEPS,
    TARGET_RANGE,
    TARGET_TOLERANCE,
    TARGET_WEIGHT,
    LossConfig,
    RayBatch,
)
from models.spl.rays.ray_classes import EDGE, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS
from models.spl.sensor.impulse_response import HIDDEN, PHASES_PER_BIN, VISIBLE

RAYS_PER_TASK = 64
# Row indices of `workspace`, with one row per layer: 1 − α, T, the radiance, the returned flux, and
# the loss gradients with respect to the flux, the weights and the optical depth.
TRANSPARENCY, TRANSMITTANCE, RADIANCE, FLUX, GRAD_FLUX, GRAD_WEIGHT, GRAD_DEPTH = range(0, 14, 2)
SCREEN_TRANSPARENCY = 14  # 1 − α of the foreground head alone
# zero bin index, pulse width, bins per step, localisation weight, partition weight, 1 / ray count
type LossConstants = tuple[int, float, float, float, float, float]


def march_rays(
    grid: OccupancyGrid, origins: Tensor, directions: Tensor, phase: Tensor, max_range: Tensor
) -> RaySamples:
    rays = torch.cat([origins, directions, phase[:, None], max_range[:, None]], 1).numpy()
    arrays = _march_rays(grid.cells.numpy(), float(grid.cell_steps), rays)
    return RaySamples(*map(torch.from_numpy, arrays))


def compute_losses(
    outputs: Tensor, samples: RaySamples, batch: RayBatch, config: LossConfig
) -> tuple[Tensor, Tensor]:
    responses, ray_count = config.responses, len(batch.ray_attributes)
    weights = float(config.localisation_weight), float(config.partition_weight), 1 / ray_count
    constants = (
        responses.zero_bin_index,
        responses.width,
        float(config.bins_per_step),
        *weights,
    )
    losses, gradient = torch.empty(ray_count, 3), torch.empty(outputs.shape)
    tensors = (outputs.detach(), *samples[:3], *batch[2:], responses.table, losses, gradient)
    _compute_losses(tuple(tensor.contiguous().numpy() for tensor in tensors), constants)
    return losses, gradient


def compute_depths(outputs: Tensor, samples: RaySamples, quantiles: tuple[float, float]) -> Tensor:
    values, ray_offsets, ranges, cell_flags = (
        tensor.contiguous().numpy() for tensor in (outputs, *samples[:3])
    )
    return torch.from_numpy(_compute_depths(values, ray_offsets, ranges, cell_flags, quantiles))


@compile_nonallocating
def _trace_ray(
    cells: Array,
    cell_steps: float,
    ray: Array,
    first_range: float,
    step_count: int,
    cell_flags: Array,
) -> int:
    """Write the `cell_flags` of `step_count` samples, and return how many are occupied."""
    occupied_count, scale = 0, float32(1 / cell_steps)
    for i in range(step_count):
        sample_range = float32(first_range) + float32(i)
        x = min(
            np.uint32(max((ray[0] + sample_range * ray[3]) * scale, float32(0))),
            np.uint32(cells.shape[0] - 1),
        )
        y = min(
            np.uint32(max((ray[1] + sample_range * ray[4]) * scale, float32(0))),
            np.uint32(cells.shape[1] - 1),
        )
        z = min(
            np.uint32(max((ray[2] + sample_range * ray[5]) * scale, float32(0))),
            np.uint32(cells.shape[2] - 1),
        )
        cell_flags[i] = cells[x, y, z]
        occupied_count += cell_flags[i] != 0
    return occupied_count


@compile_kernel(error_model="numpy")
def _march_rays(cells: Array, cell_steps: float, rays: Array) -> tuple[Array, Array, Array, Array]:
    first_ranges, step_counts = np.empty(len(rays), float32), np.empty(len(rays), np.int64)
    max_step_count = 0
    for ray in range(len(rays)):
        entry_range, exit_range = 0.0, np.float64(rays[ray, 7])
        for axis in range(3):
            direction = rays[ray, 3 + axis] if abs(rays[ray, 3 + axis]) > 1e-9 else 1e-9
            lower_range = -rays[ray, axis] / direction
            upper_range = (cells.shape[axis] * cell_steps - rays[ray, axis]) / direction
            entry_range = max(entry_range, min(lower_range, upper_range))
            exit_range = min(exit_range, max(lower_range, upper_range))
        first_range = np.ceil(max(entry_range - rays[ray, 6], 0.0)) + rays[ray, 6]
        first_ranges[ray] = first_range
        step_counts[ray] = math.ceil(max(exit_range - first_range, 0.0))
        max_step_count = max(max_step_count, step_counts[ray])
    traced_flags = np.empty((len(rays), max_step_count), np.uint8)
    ray_offsets = np.zeros(len(rays) + 1, np.int64)
    _trace_rays(cells, cell_steps, rays, first_ranges, step_counts, traced_flags, ray_offsets)
    for ray in range(len(rays)):
        ray_offsets[ray + 1] += ray_offsets[ray]
    sample_count = ray_offsets[-1]
    ranges = np.empty(sample_count, float32)
    cell_flags = np.empty(sample_count, np.uint8)
    points = np.empty((3, sample_count), float32)
    for ray in range(len(rays)):
        sample = ray_offsets[ray]
        for i in range(step_counts[ray]):
            if traced_flags[ray, i]:
                ranges[sample] = first_ranges[ray] + float32(i)
                cell_flags[sample] = traced_flags[ray, i]
                for axis in range(3):
                    points[axis, sample] = rays[ray, axis] + ranges[sample] * rays[ray, 3 + axis]
                sample += 1
    return ray_offsets, ranges, cell_flags, points


@compile_kernel(parallel=True)
def _trace_rays(
    cells: Array,
    cell_steps: float,
    rays: Array,
    first_ranges: Array,
    step_counts: Array,
    traced_flags: Array,
    sample_counts: Array,
) -> None:
    for ray in prange(len(rays)):
        sample_counts[ray + 1] = _trace_ray(
            cells, cell_steps, rays[ray], first_ranges[ray], step_counts[ray], traced_flags[ray]
        )


@compile_nonallocating
def _exponentiate_output(value: float) -> float:
    """Return exp of a clamped field output, computed in float32 for speed."""
    return float(math.exp(float32(min(max(value, -MAX_FIELD_OUTPUT), MAX_FIELD_OUTPUT))))


@compile_nonallocating
def _compute_transparency(outputs: Array, row: int, sample: int, is_occupied: int) -> float:
    return 1 / (1 + _exponentiate_output(outputs[row, sample])) if is_occupied else 1.0


@compile_kernel(error_model="numpy")
def _compute_depths(
    outputs: Array,
    ray_offsets: Array,
    ranges: Array,
    cell_flags: Array,
    quantiles: tuple[float, float],
) -> Array:
    result = np.empty((len(ray_offsets) - 1, 2), float32)
    for ray in range(len(result)):
        for layer in range(2):
            result[ray, layer], transmittance, quantile = np.nan, 1.0, quantiles[layer]
            for i in range(ray_offsets[ray], ray_offsets[ray + 1]):
                remaining = transmittance * _compute_transparency(
                    outputs, HIDDEN_DENSITY, i, cell_flags[i] & NEAR_OPAQUE
                )
                remaining *= _compute_transparency(
                    outputs, SCREEN_DENSITY, i, cell_flags[i] & NEAR_SCREEN * (layer == 0)
                )
                if remaining <= 1 - quantile:
                    overshoot, odds = 0.5, (1 - quantile) / quantile
                    if i > ray_offsets[ray] and ranges[i] - ranges[i - 1] < 1.5:
                        logit = math.log((1 / remaining - 1) * odds)
                        overshoot = logit / (
                            logit - math.log(max(1 / transmittance - 1, 1e-7) * odds)
                        )
                    result[ray, layer] = ranges[i] - overshoot + 0.5
                    break
                transmittance = remaining
    return result


@compile_kernel(parallel=True)
def _compute_losses(arrays: tuple[Array, ...], constants: LossConstants) -> None:
    (
        outputs,
        ray_offsets,
        ranges,
        cell_flags,
        ray_attributes,
        counts,
        exposure,
        table,
        losses,
        gradient,
    ) = arrays
    for task in prange((len(ray_attributes) + RAYS_PER_TASK - 1) // RAYS_PER_TASK):
        task_arrays = (
            outputs,
            ray_offsets,
            ranges,
            cell_flags,
            ray_attributes,
            counts,
            exposure,
            table,
            losses,
            gradient,
        )
        _compute_chunk_losses(task_arrays, constants, task * RAYS_PER_TASK)


@compile_allocating
def _compute_chunk_losses(
    arrays: tuple[Array, ...], constants: LossConstants, first_ray: int
) -> None:
    (
        outputs,
        ray_offsets,
        ranges,
        cell_flags,
        ray_attributes,
        counts,
        exposure,
        table,
        losses,
        gradient,
    ) = arrays
    end_ray, max_sample_count = min(first_ray + RAYS_PER_TASK, len(ray_attributes)), 0
    for ray in range(first_ray, end_ray):
        max_sample_count = max(max_sample_count, ray_offsets[ray + 1] - ray_offsets[ray])
    workspace = np.empty((SCREEN_TRANSPARENCY + 1, max_sample_count + 1))
    window_buffers = np.empty((2, counts.shape[1]), float32)
    for ray in range(first_ray, end_ray):
        start, stop, attributes = ray_offsets[ray], ray_offsets[ray + 1], ray_attributes[ray]
        ray_ranges = ranges[start:stop]
        _composite_samples(outputs, start, cell_flags, ray_ranges, attributes[GAIN], workspace)
        losses[ray, 0] = _compute_waveform_loss(
            ray_ranges,
            attributes,
            counts[ray],
            exposure[ray],
            table,
            constants,
            workspace,
            window_buffers,
        )
        losses[ray, 1] = _compute_localisation_loss(ray_ranges, attributes, constants[3], workspace)
        losses[ray, 2] = _compute_partition_loss(ray_ranges, attributes, constants[4], workspace)
        _backpropagate_ray(len(ray_ranges), constants[5], workspace, gradient, start)


@compile_nonallocating
def _composite_samples(
    outputs: Array, start: int, cell_flags: Array, ranges: Array, gain: float, workspace: Array
) -> None:
    workspace[TRANSMITTANCE, 0], workspace[TRANSMITTANCE + 1, 0] = 1, 1
    for i in range(len(ranges)):
        sample = start + i
        workspace[SCREEN_TRANSPARENCY, i] = _compute_transparency(
            outputs, SCREEN_DENSITY, sample, cell_flags[sample] & NEAR_SCREEN
        )
        workspace[TRANSPARENCY + 1, i] = _compute_transparency(
            outputs, HIDDEN_DENSITY, sample, cell_flags[sample] & NEAR_OPAQUE
        )
        workspace[TRANSPARENCY, i] = (
            workspace[SCREEN_TRANSPARENCY, i] * workspace[TRANSPARENCY + 1, i]
        )
        for layer in range(2):
            before = workspace[TRANSMITTANCE + layer, i]
            after = before * workspace[TRANSPARENCY + layer, i] if before > 1e-12 else 0.0
            row = HIDDEN_RADIANCE if layer else FOREGROUND_RADIANCE
            radiance = _exponentiate_output(outputs[row, sample]) * gain / (ranges[i] ** 2 + 1)
            workspace[TRANSMITTANCE + layer, i + 1] = after
            workspace[RADIANCE + layer, i] = radiance
            workspace[FLUX + layer, i] = radiance * (before * before - after * after)


@compile_nonallocating
def _apply_response(
    table: Array,
    zero_bin_index: int,
    position: float,
    second_offset: int,
    flux: float,
    windows: Array,
) -> float:
    """Add an echo of `flux` to `windows`, or, if `flux` < 0, return their dot product with it."""
    integer_part = math.floor(position)
    phase = min(int((position - integer_part) * PHASES_PER_BIN), PHASES_PER_BIN - 1)
    fraction = float32((position - integer_part) * PHASES_PER_BIN - phase)
    window_size = len(windows) // 2
    dot_product = float32(0)
    for window in range(2):
        tap = window * second_offset - integer_part + zero_bin_index
        start, stop = max(-tap, 0), min(table.shape[1] - tap, window_size)
        if start < stop:
            lower, upper = table[phase, tap + start :], table[phase + 1, tap + start :]
            bins = windows[window * window_size + start :]
            if flux >= 0:
                for bin_index in range(stop - start):
                    bins[bin_index] += float32(flux) * (
                        lower[bin_index] + fraction * (upper[bin_index] - lower[bin_index])
                    )
            else:
                for bin_index in range(stop - start):
                    dot_product += bins[bin_index] * (
                        lower[bin_index] + fraction * (upper[bin_index] - lower[bin_index])
                    )
    return float(dot_product)


@compile_nonallocating
def _compute_waveform_loss(
    ranges: Array,
    attributes: Array,
    counts: Array,
    exposure: Array,
    table: Array,
    constants: LossConstants,
    workspace: Array,
    window_buffers: Array,
) -> float:
    zero_bin_index, width, bins_per_step = constants[:3]
    ray_class = attributes[RAY_CLASS]
    second_offset = int(attributes[SECOND_WINDOW_OFFSET])
    loss = 0.0
    total_flux = 1e-9
    for i in range(len(ranges)):
        total_flux += workspace[FLUX + 1, i]
        workspace[GRAD_FLUX, i], workspace[GRAD_FLUX + 1, i] = 0, 0
    attenuation = attributes[HIDDEN_FLUX] / total_flux if ray_class == TWO_RETURNS else 1.0
    # Each term compares the counts with the sum of the layers `first_layer` to `last_layer`.
    term_count = 0 if ray_class == EDGE else 2 if ray_class <= SHARED_SURFACE else 1
    for first_layer in range(term_count):
        last_layer = first_layer + (ray_class == TWO_RETURNS)
        rate = window_buffers[0]
        grad_rate = window_buffers[1]
        deviance = 0.0
        for bin_index in range(len(rate)):
            rate[bin_index] = attributes[BACKGROUND]
        for is_forward in (True, False):
            for layer in range(first_layer, last_layer + 1):
                response = table[HIDDEN if layer > first_layer else VISIBLE]
                factor = attenuation if layer else 1.0
                for i in range(len(ranges)):
                    delay = (ranges[i] - attributes[ECHO_RANGE + layer]) * bins_per_step
                    position, is_in_echo = attributes[ECHO_BIN + layer] + delay, abs(delay) < width
                    flux = workspace[FLUX + layer, i] * factor
                    if is_forward and is_in_echo:
                        _apply_response(
                            response, zero_bin_index, position, second_offset, flux, rate
                        )
                    elif is_forward:
                        deviance += flux
                    else:
                        grad_flux = (
                            _apply_response(
                                response, zero_bin_index, position, second_offset, -1.0, grad_rate
                            )
                            if is_in_echo
                            else 1.0
                        )
                        workspace[GRAD_FLUX + layer, i] = (
                            grad_flux * factor / ((1 + deviance) * term_count)
                        )
            for bin_index in range(len(rate) if is_forward else 0):
                mean = exposure[bin_index] * rate[bin_index] + float32(1e-12)
                grad_rate[bin_index] = exposure[bin_index] * (float32(1) - counts[bin_index] / mean)
                deviance += mean - counts[bin_index]
                if counts[bin_index] > 0:
                    deviance += counts[bin_index] * math.log(counts[bin_index] / mean)
        loss += math.log1p(deviance) / term_count
    if ray_class == TWO_RETURNS:  # the gradient of the normalisation by `total_flux`
        mean_gradient = 0.0
        for i in range(len(ranges)):
            mean_gradient += workspace[GRAD_FLUX + 1, i] * workspace[FLUX + 1, i] / total_flux
        for i in range(len(ranges)):
            workspace[GRAD_FLUX + 1, i] -= mean_gradient
    return loss


@compile_nonallocating
def _compute_localisation_loss(
    ranges: Array, attributes: Array, loss_weight: float, workspace: Array
) -> float:
    loss, sample_count = 0.0, len(ranges)
    for layer in range(2):
        target, target_weight = attributes[TARGET_RANGE + layer], attributes[TARGET_WEIGHT + layer]
        transmittance = workspace[TRANSMITTANCE + layer]
        grad_weight = workspace[GRAD_WEIGHT + layer]
        has_target = math.isfinite(target)
        # The final transmittance is treated as the weight of an additional sample.
        probability, grad_weight[sample_count] = (
            (0.0, 0.0) if has_target else (transmittance[sample_count], 1.0)
        )
        for i in range(sample_count):
            offset = ranges[i] - target if has_target else -1e9
            grad_weight[i] = (
                1 / (1 + (offset / attributes[TARGET_TOLERANCE + layer]) ** 2)
                if has_target
                else 0.0
            )
            probability += grad_weight[i] * (transmittance[i] - transmittance[i + 1])
            transparency, workspace[GRAD_DEPTH + layer, i] = workspace[TRANSPARENCY + layer, i], 0
            if offset < -1 - attributes[TARGET_TOLERANCE + layer] and transparency < 1:
                loss -= target_weight * OPACITY_WEIGHT * math.log(transparency)
                workspace[GRAD_DEPTH + layer, i] = loss_weight * target_weight * OPACITY_WEIGHT
            elif 0.5 < offset < SURFACE_THICKNESS_STEPS and transparency < 1:
                loss -= (
                    target_weight * OPACITY_WEIGHT * math.log(PROBABILITY_FLOOR + 1 - transparency)
                )
                workspace[GRAD_DEPTH + layer, i] = (
                    -loss_weight
                    * target_weight
                    * OPACITY_WEIGHT
                    * transparency
                    / (PROBABILITY_FLOOR + 1 - transparency)
                )
        loss -= target_weight * math.log(probability + PROBABILITY_FLOOR)
        for i in range(sample_count + 1):
            grad_weight[i] *= -loss_weight * target_weight / (probability + PROBABILITY_FLOOR)
    return loss


@compile_nonallocating
def _compute_partition_loss(
    ranges: Array, attributes: Array, loss_weight: float, workspace: Array
) -> float:
    loss, near, far = 0.0, attributes[TARGET_RANGE], attributes[TARGET_RANGE + 1]
    midpoint = (near + far) / 2 if math.isfinite(far) else near + SURFACE_THICKNESS_STEPS
    for i in range(
        len(ranges)
        if attributes[RAY_CLASS] == TWO_RETURNS or attributes[RAY_CLASS] == SCREEN_ONLY
        else 0
    ):
        foreground = workspace[TRANSMITTANCE, i] - workspace[TRANSMITTANCE, i + 1]
        hidden = workspace[TRANSMITTANCE + 1, i] - workspace[TRANSMITTANCE + 1, i + 1]
        far_indicator = 1.0 if ranges[i] > midpoint else 0.0
        loss += foreground * far_indicator + hidden * (1 - far_indicator) + foreground * hidden
        workspace[GRAD_WEIGHT, i] += loss_weight * (far_indicator + hidden)
        workspace[GRAD_WEIGHT + 1, i] += loss_weight * (1 - far_indicator + foreground)
    return loss


@compile_nonallocating
def _backpropagate_ray(
    sample_count: int, scale: float, workspace: Array, grad_outputs: Array, start: int
) -> None:
    """Write `grad_outputs`. The gradient of an optical depth is a sum over later samples."""
    for layer in range(2):
        suffix_sum = 0.0
        next_grad_weight = workspace[GRAD_WEIGHT + layer, sample_count]
        next_grad_square = 0.0
        for i in range(sample_count - 1, -1, -1):
            transmittance = workspace[TRANSMITTANCE + layer, i + 1]
            grad_weight = workspace[GRAD_WEIGHT + layer, i]
            grad_square = workspace[GRAD_FLUX + layer, i] * workspace[RADIANCE + layer, i]
            suffix_sum += transmittance * (
                next_grad_weight
                - grad_weight
                + 2 * transmittance * (next_grad_square - grad_square)
            )
            workspace[GRAD_DEPTH + layer, i] -= suffix_sum
            next_grad_weight, next_grad_square = grad_weight, grad_square
    for i in range(sample_count):
        grad_screen = workspace[GRAD_DEPTH, i]
        grad_hidden = workspace[GRAD_DEPTH, i] + workspace[GRAD_DEPTH + 1, i]
        for row, gradient in (
            (SCREEN_DENSITY, grad_screen * (1 - workspace[SCREEN_TRANSPARENCY, i])),
            (HIDDEN_DENSITY, grad_hidden * (1 - workspace[TRANSPARENCY + 1, i])),
            (FOREGROUND_RADIANCE, workspace[GRAD_FLUX, i] * workspace[FLUX, i]),
            (HIDDEN_RADIANCE, workspace[GRAD_FLUX + 1, i] * workspace[FLUX + 1, i]),
        ):
            # Flush small values to zero, because their squares would be slow subnormal numbers.
            grad_outputs[row, start + i] = gradient * scale if abs(gradient) > 1e-9 else 0.0
