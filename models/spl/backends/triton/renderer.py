"""Triton implementations of the two `RenderPasses`, with their backward passes.

The losses and the depths are computed from their results by the reference renderer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from models.runtime.triton_launch import choose_block_rows, count_blocks, launch_kernel
from models.spl.backends.triton.responses import HIDDEN, VISIBLE, interpolate_response
from models.spl.fields import hash_grid, occupancy_grid, renderer
from models.spl.fields.occupancy_grid import RaySamples
from models.spl.sensor.impulse_response import ImpulseResponses

_SCREEN_DENSITY, _HIDDEN_DENSITY = map(
    tl.constexpr, (hash_grid.SCREEN_DENSITY, hash_grid.HIDDEN_DENSITY)
)
_RADIANCES = tl.constexpr((hash_grid.FOREGROUND_RADIANCE, hash_grid.HIDDEN_RADIANCE))
_NEAR_SCREEN, _NEAR_OPAQUE = map(
    tl.constexpr, (occupancy_grid.NEAR_SCREEN, occupancy_grid.NEAR_OPAQUE)
)
_MAX_FIELD_OUTPUT = tl.constexpr(renderer.MAX_FIELD_OUTPUT)
_CONVOLUTION_SIZES = ["zero_bin_index", "tap_count", "row_count", "input_count", "output_count"]


def pad_samples(outputs: Tensor, samples: RaySamples) -> tuple[Tensor, Tensor, Tensor]:
    padded: tuple[Tensor, Tensor, Tensor] = _PadSamplesFunction.apply(outputs.contiguous(), samples)
    return padded


def convolve_echoes(
    fluxes: Tensor,
    positions: Tensor,
    bins: Tensor,
    two_return_mask: Tensor,
    responses: ImpulseResponses,
) -> Tensor:
    table = responses.table.to(fluxes.device, non_blocking=True)
    operands = positions.contiguous(), bins.contiguous(), two_return_mask.contiguous(), table
    transients: Tensor = _ConvolveEchoesFunction.apply(fluxes, responses.zero_bin_index, *operands)
    return transients


TRITON_PASSES = renderer.RenderPasses(pad_samples, convolve_echoes)


class _PadSamplesFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, samples: RaySamples) -> tuple[Tensor, Tensor, Tensor]:
        sample_counts = samples.ray_offsets.diff()
        max_sample_count = max(int(sample_counts.max()), 1)
        ranges, optical_depth, radiance = (
            outputs.new_empty(len(sample_counts), row_count, max_sample_count)
            for row_count in (1, 2, 2)
        )
        ctx.samples = samples
        ctx.save_for_backward(outputs)
        ctx.mark_non_differentiable(ranges)
        _launch_pad_samples(outputs, samples, ranges, optical_depth, radiance, None)
        return ranges, optical_depth, radiance

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, _: Tensor, grad_depth: Tensor, grad_radiance: Tensor
    ) -> tuple[Tensor, None]:
        (outputs,) = ctx.saved_tensors
        grad_outputs = torch.empty_like(outputs)
        _launch_pad_samples(
            outputs,
            ctx.samples,
            None,
            grad_depth.contiguous(),
            grad_radiance.contiguous(),
            grad_outputs,
        )
        return grad_outputs, None


def _launch_pad_samples(
    outputs: Tensor,
    samples: RaySamples,
    ranges: Tensor | None,
    optical_depth: Tensor,
    radiance: Tensor,
    grad_outputs: Tensor | None,
) -> None:
    ray_count, _, max_sample_count = optical_depth.shape
    block_size = choose_block_rows(ray_count * max_sample_count, 256, 2**18)
    launch_kernel(
        _pad_samples,
        (count_blocks(ray_count * max_sample_count, block_size),),
        *(
            outputs,
            samples.ray_offsets,
            samples.ranges,
            samples.cell_flags,
            ranges,
            optical_depth,
            radiance,
            grad_outputs,
        ),
        *(outputs.shape[1], ray_count, max_sample_count),
        BLOCK_SIZE=block_size,
    )


class _ConvolveEchoesFunction(torch.autograd.Function):
    """The convolution is linear in the fluxes, so its backward pass is the transposed product."""

    @staticmethod
    def forward(ctx: Any, fluxes: Tensor, zero_bin_index: int, *operands: Tensor) -> Tensor:
        ctx.zero_bin_index = zero_bin_index
        ctx.save_for_backward(*operands)
        return _launch_convolution(fluxes, zero_bin_index, operands, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_transients: Tensor) -> tuple[Tensor | None, ...]:
        return _launch_convolution(grad_transients, ctx.zero_bin_index, ctx.saved_tensors, True), *[
            None
        ] * 5


def _launch_convolution(
    inputs: Tensor, zero_bin_index: int, operands: tuple[Tensor, ...], transposed: bool
) -> Tensor:
    positions, bins, _, table = operands
    result = inputs.new_empty(len(inputs), 2, (positions if transposed else bins).shape[-1])
    row_count, input_count, output_count = 2 * len(inputs), inputs.shape[2], result.shape[2]
    block_size = choose_block_rows(row_count, 4, 512)
    launch_kernel(
        _convolve_echoes,
        (count_blocks(row_count, block_size), count_blocks(output_count, 32)),
        *(
            inputs.contiguous(),
            result,
            *operands,
            zero_bin_index,
            table.shape[2],
            row_count,
            input_count,
            output_count,
        ),
        TRANSPOSED=transposed,
        BLOCK_ROWS=block_size,
        BLOCK_INPUTS=choose_block_rows(input_count, 8, 32),
        BLOCK_OUTPUTS=32,
    )
    return result


@triton.jit(do_not_specialize=["sample_count", "ray_count", "max_sample_count"])
def _pad_samples(
    outputs: tl.tensor,
    ray_offsets: tl.tensor,
    sample_ranges: tl.tensor,
    sample_flags: tl.tensor,
    ranges: tl.tensor,
    optical_depths: tl.tensor,
    radiances: tl.tensor,
    grad_outputs: tl.tensor,
    sample_count: tl.tensor,
    ray_count: tl.tensor,
    max_sample_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write the padded arrays, or read them as gradients if `grad_outputs` is not None."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    ray, sample_count = index // max_sample_count, sample_count.to(tl.int64)
    in_bounds_mask = ray < ray_count
    sample = tl.load(ray_offsets + ray, in_bounds_mask, 0) + (index - ray * max_sample_count)
    sample_mask = sample < tl.load(ray_offsets + ray + 1, in_bounds_mask, 0)
    cell_flags = tl.load(sample_flags + sample, sample_mask, 0)
    # An unoccupied sample has odds of 0, and therefore zero optical depth and gradient.
    hidden_odds = _load_exponential(
        outputs + _HIDDEN_DENSITY * sample_count + sample, sample_mask
    ) * (cell_flags & _NEAR_OPAQUE != 0)
    screen_odds = _load_exponential(
        outputs + _SCREEN_DENSITY * sample_count + sample, sample_mask
    ) * (cell_flags & _NEAR_SCREEN != 0)
    foreground_index = index + ray * max_sample_count
    if grad_outputs is None:
        tl.store(ranges + index, tl.load(sample_ranges + sample, sample_mask, 1.0), in_bounds_mask)
        tl.store(
            optical_depths + foreground_index,
            _compute_log1p(screen_odds) + _compute_log1p(hidden_odds),
            in_bounds_mask,
        )
        tl.store(
            optical_depths + foreground_index + max_sample_count,
            _compute_log1p(hidden_odds),
            in_bounds_mask,
        )
    else:
        grad_screen = tl.load(optical_depths + foreground_index, sample_mask, 0.0)
        grad_hidden = grad_screen + tl.load(
            optical_depths + foreground_index + max_sample_count, sample_mask, 0.0
        )
        tl.store(
            grad_outputs + _SCREEN_DENSITY * sample_count + sample,
            grad_screen * screen_odds / (1 + screen_odds),
            sample_mask,
        )
        tl.store(
            grad_outputs + _HIDDEN_DENSITY * sample_count + sample,
            grad_hidden * hidden_odds / (1 + hidden_odds),
            sample_mask,
        )
    for layer in tl.static_range(2):
        source = _RADIANCES[layer] * sample_count + sample
        radiance_pointers = radiances + foreground_index + layer * max_sample_count
        radiance = _load_exponential(outputs + source, sample_mask)
        if grad_outputs is None:
            tl.store(radiance_pointers, radiance, in_bounds_mask)
        else:
            tl.store(
                grad_outputs + source,
                tl.load(radiance_pointers, sample_mask, 0.0) * radiance,
                sample_mask,
            )


@triton.jit
def _load_exponential(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.exp(
        tl.clamp(
            tl.load(pointers, mask, 0.0), -_MAX_FIELD_OUTPUT, _MAX_FIELD_OUTPUT, tl.PropagateNan.ALL
        )
    )


@triton.jit
def _compute_log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.02, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))


@triton.jit(do_not_specialize=_CONVOLUTION_SIZES)
def _convolve_echoes(
    inputs: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    bins: tl.tensor,
    two_return_mask: tl.tensor,
    table: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    row_count: tl.tensor,
    input_count: tl.tensor,
    output_count: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Map samples to bins, or bins to samples if `TRANSPOSED`. A row is one layer of one ray."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    output_index = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, None, :]
    ray, output_mask = row // 2, (row < row_count) & (output_index < output_count)
    hidden_mask = (tl.load(two_return_mask + ray, row < row_count, 0) != 0) & (row % 2 == 1)
    response_index = tl.where(hidden_mask, HIDDEN, VISIBLE)
    output_positions = positions + row * output_count if TRANSPOSED else bins + ray * output_count
    output_position = tl.load(output_positions + output_index, output_mask, 0.0)
    input_positions = bins + ray * input_count if TRANSPOSED else positions + row * input_count
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_INPUTS, BLOCK_OUTPUTS), tl.float32)
    for start in range(0, input_count, BLOCK_INPUTS):
        input_index = start + tl.arange(0, BLOCK_INPUTS)[None, :, None]
        input_mask = (row < row_count) & (input_index < input_count)
        value = tl.load(inputs + row * input_count + input_index, input_mask, 0.0)
        input_position = tl.load(input_positions + input_index, input_mask, 0.0)
        offsets = (
            input_position - output_position if TRANSPOSED else output_position - input_position
        )
        response, _ = interpolate_response(
            table, response_index, zero_bin_index, tap_count, offsets, output_mask & (value != 0)
        )
        accumulator += value * response
    tl.store(
        result + row * output_count + output_index,
        tl.sum(accumulator, 1, keep_dims=True),
        output_mask,
    )
