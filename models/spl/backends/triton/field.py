"""Triton implementations of the hash grid, its backward pass and Adam.

The gradient of the table is accumulated in 64-bit fixed point. Integer sums are independent of the
order of the atomic additions, so training is bit-reproducible, also after resuming.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from models.runtime.triton_launch import choose_block_rows, count_blocks, launch_kernel
from models.spl.fields import hash_grid

_FEATURES_PER_LEVEL = tl.constexpr(hash_grid.FEATURES_PER_LEVEL)
_EPSILON = tl.constexpr(hash_grid.ADAM_EPSILON)
_X_STRIDE, _Y_STRIDE, _Z_STRIDE = map(tl.constexpr, hash_grid.HASH_STRIDES)
_FIRST_MOMENT_RATE, _SECOND_MOMENT_RATE = (tl.constexpr(1 - beta) for beta in hash_grid.ADAM_BETAS)


def encode_points(points: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    features: Tensor = _EncodeFunction.apply(
        points.contiguous(), table.contiguous(), scales.contiguous()
    )
    return features


def apply_adam_step(
    parameter: Tensor, gradient: Tensor, moments: Tensor, learning_rate: float
) -> None:
    """Update `parameter` and `moments` in place. Both must be contiguous."""
    size = parameter.numel()
    block_size = choose_block_rows(size, 1024, 2**18)
    arguments = parameter, gradient.contiguous(), moments, size, float(learning_rate)
    launch_kernel(
        _apply_adam_step, (count_blocks(size, block_size),), *arguments, BLOCK_SIZE=block_size
    )


class _EncodeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, table: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(points, scales)
        ctx.shape = table.shape
        features = table.new_empty(len(table) * hash_grid.FEATURES_PER_LEVEL, points.shape[1])
        _launch_hash_grid(points, table, scales, features, None)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_features: Tensor) -> tuple[None, Tensor, None]:
        points, scales = ctx.saved_tensors
        # The weights of a point sum to 1, so no sum exceeds 2⁶¹ units.
        fixed_point_unit = grad_features.abs().sum().clamp_min(1e-18) * 2.0**-61
        fixed_point_sums = grad_features.new_zeros(ctx.shape, dtype=torch.int64)
        _launch_hash_grid(
            points, fixed_point_sums, scales, grad_features.contiguous(), fixed_point_unit
        )
        return None, fixed_point_sums * fixed_point_unit, None


def _launch_hash_grid(
    points: Tensor, table: Tensor, scales: Tensor, features: Tensor, fixed_point_unit: Tensor | None
) -> None:
    point_count, (level_count, table_size, _) = points.shape[1], table.shape
    block_size = choose_block_rows(point_count, 64, 2048)
    # On a GPU each program handles one level, so that its entries remain in the cache.
    levels_per_program = choose_block_rows(level_count, 1, 16)
    launch_kernel(
        _interpolate_hash_grid,
        (count_blocks(point_count, block_size), count_blocks(level_count, levels_per_program)),
        *(points, table, scales, features, fixed_point_unit, point_count, level_count, table_size),
        BLOCK_POINTS=block_size,
        BLOCK_LEVELS=levels_per_program,
    )


@triton.jit(do_not_specialize=["point_count", "level_count", "table_size"])
def _interpolate_hash_grid(
    points: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    features: tl.tensor,
    fixed_point_unit: tl.tensor,
    point_count: tl.tensor,
    level_count: tl.tensor,
    table_size: tl.tensor,
    BLOCK_POINTS: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
) -> None:
    """Gather `features` from `table`, or scatter them to it if `fixed_point_unit` is not None."""
    level = tl.program_id(1).to(tl.int64) * BLOCK_LEVELS + tl.arange(0, BLOCK_LEVELS)[:, None, None]
    point = tl.program_id(0).to(tl.int64) * BLOCK_POINTS + tl.arange(0, BLOCK_POINTS)[None, :, None]
    feature = tl.arange(0, _FEATURES_PER_LEVEL)[None, None, :]
    in_bounds_mask = (level < level_count) & (point < point_count)
    scale = tl.load(scales + level, level < level_count, 0.0)
    x = tl.load(points + point, point < point_count, 0.0) * scale
    y = tl.load(points + point_count + point, point < point_count, 0.0) * scale
    z = tl.load(points + point_count + point_count + point, point < point_count, 0.0) * scale
    i, j, k = tl.floor(x), tl.floor(y), tl.floor(z)
    base_index = (
        i.to(tl.int64) * _X_STRIDE + j.to(tl.int64) * _Y_STRIDE + k.to(tl.int64) * _Z_STRIDE
    )
    feature_pointers = features + (level * _FEATURES_PER_LEVEL + feature) * point_count + point

    if fixed_point_unit is None:
        interpolated = tl.zeros((BLOCK_LEVELS, BLOCK_POINTS, _FEATURES_PER_LEVEL), tl.float32)
    else:
        gradient = tl.load(feature_pointers, in_bounds_mask, 0.0) / tl.load(fixed_point_unit)
    for corner in tl.static_range(8):
        weight = x - i if corner & 1 else 1 - (x - i)
        weight *= y - j if corner & 2 else 1 - (y - j)
        weight *= z - k if corner & 4 else 1 - (z - k)
        index = base_index + (corner & 1) * _X_STRIDE
        index += (corner >> 1 & 1) * _Y_STRIDE + (corner >> 2) * _Z_STRIDE
        entry_pointers = (
            table
            + (level * table_size + (index & (table_size - 1))) * _FEATURES_PER_LEVEL
            + feature
        )
        if fixed_point_unit is None:
            interpolated += weight * tl.load(entry_pointers, in_bounds_mask, 0.0)
        else:
            increment = (weight * gradient).to(tl.int64)
            tl.atomic_add(
                entry_pointers, increment, in_bounds_mask & (increment != 0), sem="relaxed"
            )
    if fixed_point_unit is None:
        tl.store(feature_pointers, interpolated, in_bounds_mask)


@triton.jit(do_not_specialize=["size"])
def _apply_adam_step(
    parameters: tl.tensor,
    gradients: tl.tensor,
    moments: tl.tensor,
    size: tl.tensor,
    learning_rate: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    gradient = tl.load(gradients + index, index < size, 0.0)
    nonzero_mask = gradient != 0
    first_moment = tl.load(moments + index, nonzero_mask, 0.0)
    second_moment = tl.load(moments + size + index, nonzero_mask, 0.0)
    first_moment += _FIRST_MOMENT_RATE * (gradient - first_moment)
    second_moment += _SECOND_MOMENT_RATE * (gradient * gradient - second_moment)
    parameter = tl.load(parameters + index, nonzero_mask, 0.0) - learning_rate * first_moment / (
        tl.sqrt_rn(second_moment) + _EPSILON
    )
    tl.store(moments + index, first_moment, nonzero_mask)
    tl.store(moments + size + index, second_moment, nonzero_mask)
    tl.store(parameters + index, parameter, nonzero_mask)
