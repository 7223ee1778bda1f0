"""Numba implementations of the hash grid, the heads and Adam, with their backward passes.

Each grid level is processed by one thread, and each fixed-size chunk of samples has its own
gradient buffer for the heads. No atomic operations are needed, and results are independent of the
thread count.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32, uint32
from torch import Tensor

from models.array_types import Array
from models.runtime.jit import compile_kernel
from models.runtime.simd import LANES, load_vector, make_zero_vector, mask_nonpositive, store_vector
from models.spl.backends.cpu.reductions import (
    broadcast_scalar,
    compile_allocating,
    compile_nonallocating,
    sum_lanes,
)
from models.spl.fields.hash_grid import (
    ADAM_BETAS,
    ADAM_EPSILON,
    FEATURES_PER_LEVEL,
    HASH_STRIDES,
    HEAD_WIDTH,
    LEVEL_COUNT,
)

INPUT_COUNT = LEVEL_COUNT * FEATURES_PER_LEVEL
TILE_SIZE, CHUNK_SIZE = 2 * LANES, 2048  # samples per register tile, and per task
BLOCK_SIZE = 256  # samples per vectorised block
Y_STRIDE, Z_STRIDE = HASH_STRIDES[1:]


class _EncodeFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, points: Tensor, table: Tensor, scales: Tensor) -> Tensor:
        context.points, context.scales = points.contiguous().numpy(), scales.numpy()
        context.shape = table.shape
        features = torch.empty(INPUT_COUNT, points.shape[1])
        _encode_levels(
            context.points, context.scales, table.detach().numpy(), features.numpy(), False
        )
        return features

    @staticmethod
    def backward(context: Any, grad_features: Tensor) -> tuple[None, Tensor, None]:
        gradient = torch.empty(context.shape)
        _encode_levels(
            context.points,
            context.scales,
            gradient.numpy(),
            grad_features.contiguous().numpy(),
            True,
        )
        return None, gradient, None


class _HeadsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, features: Tensor, first_layer: Tensor, second_layer: Tensor
    ) -> Tensor:
        context.arrays = [
            tensor.detach().contiguous().numpy() for tensor in (features, first_layer, second_layer)
        ]
        outputs, no_gradient = torch.empty(4, features.shape[1]), np.empty((0, 0, 0), float32)
        feature_array, first_array, second_array = context.arrays
        _evaluate_chunks(
            feature_array,
            first_array,
            second_array,
            outputs.numpy(),
            feature_array,
            no_gradient,
            no_gradient,
        )
        return outputs

    @staticmethod
    def backward(context: Any, grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, first_layer, second_layer = context.arrays
        chunk_count = math.ceil(features.shape[1] / CHUNK_SIZE)
        gradients = [
            torch.empty(features.shape),
            *(torch.zeros(chunk_count, *tensor.shape) for tensor in (first_layer, second_layer)),
        ]
        _evaluate_chunks(
            features,
            first_layer,
            second_layer,
            grad_outputs.contiguous().numpy(),
            *(tensor.numpy() for tensor in gradients),
        )
        return gradients[0], gradients[1].sum(0), gradients[2].sum(0)


def encode_points(points: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    features: Tensor = _EncodeFunction.apply(points, table, scales)
    return features


def evaluate_heads(features: Tensor, first_layer: Tensor, second_layer: Tensor) -> Tensor:
    outputs: Tensor = _HeadsFunction.apply(features, first_layer, second_layer)
    return outputs


def apply_adam_step(
    parameter: Tensor, gradient: Tensor, moments: Tensor, learning_rate: float
) -> None:
    arrays = [tensor.detach().view(-1).numpy() for tensor in (parameter, gradient, *moments)]
    _apply_adam_step(arrays[0], arrays[1], arrays[2], arrays[3], learning_rate)


@compile_kernel(parallel=True)
def _apply_adam_step(
    parameter: Array,
    gradient: Array,
    first_moment: Array,
    second_moment: Array,
    learning_rate: float,
) -> None:
    for task in prange((len(parameter) + 4095) // 4096):
        chunk = slice(task * 4096, task * 4096 + 4096)
        _apply_adam_to_chunk(
            parameter[chunk],
            gradient[chunk],
            first_moment[chunk],
            second_moment[chunk],
            learning_rate,
        )


@compile_nonallocating
def _apply_adam_to_chunk(
    parameter: Array,
    gradient: Array,
    first_moment: Array,
    second_moment: Array,
    learning_rate: float,
) -> None:
    for i in range(len(parameter)):
        derivative = gradient[i]
        if derivative != 0:
            first_moment[i] += float32(1 - ADAM_BETAS[0]) * (derivative - first_moment[i])
            second_moment[i] += float32(1 - ADAM_BETAS[1]) * (
                derivative * derivative + float32(1e-34) - second_moment[i]
            )
            parameter[i] -= (
                float32(learning_rate)
                * first_moment[i]
                / (math.sqrt(second_moment[i]) + float32(ADAM_EPSILON))
            )


@compile_kernel(parallel=True)
def _encode_levels(
    points: Array, scales: Array, table: Array, features: Array, is_backward: bool
) -> None:
    for task in prange(LEVEL_COUNT):
        # Fine levels have more cache misses, so interleave them with coarse levels.
        level = task // 2 if task % 2 else LEVEL_COUNT - 1 - task // 2
        _encode_level(
            points, scales[level], table[level], features[2 * level : 2 * level + 2], is_backward
        )


@compile_allocating
def _encode_level(
    points: Array, scale: float, entries: Array, features: Array, is_backward: bool
) -> None:
    base_indices, fractions = np.empty(BLOCK_SIZE, uint32), np.empty((3, BLOCK_SIZE), float32)
    if is_backward:
        entries[:] = 0
    for start in range(0, points.shape[1], BLOCK_SIZE):
        x, y, z = points[0, start:], points[1, start:], points[2, start:]
        size = min(BLOCK_SIZE, len(x))
        _locate_points(
            x, y, z, scale, base_indices[:size], fractions[0], fractions[1], fractions[2]
        )
        _interpolate_entries(
            base_indices[:size],
            fractions,
            entries,
            features[0, start:],
            features[1, start:],
            is_backward,
        )


@compile_nonallocating
def _locate_points(
    x: Array, y: Array, z: Array, scale: float, base_indices: Array, u: Array, v: Array, w: Array
) -> None:
    for i in range(len(base_indices)):
        a, b, c = np.floor(x[i] * scale), np.floor(y[i] * scale), np.floor(z[i] * scale)
        u[i], v[i], w[i] = x[i] * scale - a, y[i] * scale - b, z[i] * scale - c
        base_indices[i] = np.int32(a) + np.int32(b) * Y_STRIDE + np.int32(c) * Z_STRIDE


@compile_nonallocating
def _interpolate_entries(
    base_indices: Array,
    fractions: Array,
    entries: Array,
    first_features: Array,
    second_features: Array,
    is_backward: bool,
) -> None:
    """Gather features from `entries`, or scatter feature gradients to it if `is_backward`."""
    mask = np.uint64(len(entries) - 1)
    for i in range(len(base_indices)):
        u, v, w = fractions[0, i], fractions[1, i], fractions[2, i]
        a, b = (first_features[i], second_features[i]) if is_backward else (float32(0), float32(0))
        if is_backward and a == 0 and b == 0:
            continue
        for corner in range(4):
            yz_weight = (v if corner & 1 else float32(1) - v) * (
                w if corner & 2 else float32(1) - w
            )
            lower_index = (
                np.uint64(base_indices[i] + (corner & 1) * Y_STRIDE + (corner >> 1) * Z_STRIDE)
                & mask
            )
            upper_index, upper_weight = (lower_index + np.uint64(1)) & mask, yz_weight * u
            lower_weight = yz_weight - upper_weight
            if is_backward:
                entries[lower_index, 0] += lower_weight * a
                entries[lower_index, 1] += lower_weight * b
                entries[upper_index, 0] += upper_weight * a
                entries[upper_index, 1] += upper_weight * b
            else:
                a += lower_weight * entries[lower_index, 0] + upper_weight * entries[upper_index, 0]
                b += lower_weight * entries[lower_index, 1] + upper_weight * entries[upper_index, 1]
        if not is_backward:
            first_features[i], second_features[i] = a, b


@compile_kernel(parallel=True)
def _evaluate_chunks(
    features: Array,
    first_layer: Array,
    second_layer: Array,
    outputs: Array,
    grad_features: Array,
    grad_first_layer: Array,
    grad_second_layer: Array,
) -> None:
    """Write `outputs`, or, if `grad_first_layer` is not empty, backpropagate `outputs`."""
    for chunk in prange((features.shape[1] + CHUNK_SIZE - 1) // CHUNK_SIZE):
        _evaluate_chunk(
            features,
            first_layer,
            second_layer,
            outputs,
            grad_features,
            grad_first_layer,
            grad_second_layer,
            np.int64(chunk),
        )


@compile_allocating
def _evaluate_chunk(
    features: Array,
    first_layer: Array,
    second_layer: Array,
    outputs: Array,
    grad_features: Array,
    grad_first_layer: Array,
    grad_second_layer: Array,
    chunk: int,
) -> None:
    # The last row of the inputs and of each head's activations is ones, for the biases.
    input_block = np.ones((INPUT_COUNT + 1, BLOCK_SIZE), float32)
    activations = np.ones((2, HEAD_WIDTH + 1, BLOCK_SIZE), float32)
    output_block = np.zeros((4, BLOCK_SIZE), float32)
    grad_activations = np.empty((2 * HEAD_WIDTH, BLOCK_SIZE), float32)
    for start in range(
        chunk * CHUNK_SIZE, min(chunk * CHUNK_SIZE + CHUNK_SIZE, features.shape[1]), BLOCK_SIZE
    ):
        size = min(BLOCK_SIZE, features.shape[1] - start)
        _copy_columns(features, start, input_block, 0, INPUT_COUNT, size)
        for head in range(2):
            _multiply_first_layer(
                first_layer[head * HEAD_WIDTH : (head + 1) * HEAD_WIDTH],
                False,
                input_block,
                activations[head],
                1,
            )
        if not len(grad_first_layer):
            for head in range(2):
                _multiply_second_layer(
                    second_layer[2 * head : 2 * head + 2],
                    activations[head],
                    output_block[2 * head :],
                )
            _copy_columns(output_block, 0, outputs, start, 4, size)
            continue
        output_block[:] = 0
        _copy_columns(outputs, start, output_block, 0, 4, size)
        for head in range(2):
            grad_head_outputs = output_block[2 * head : 2 * head + 2]
            grad_head_activations = grad_activations[head * HEAD_WIDTH : (head + 1) * HEAD_WIDTH]
            _accumulate_outer_product(
                grad_head_outputs,
                activations[head],
                grad_second_layer[chunk, 2 * head : 2 * head + 2],
            )
            _backpropagate_second_layer(
                second_layer[2 * head : 2 * head + 2],
                grad_head_outputs,
                activations[head],
                grad_head_activations,
            )
        _accumulate_outer_product(grad_activations, input_block, grad_first_layer[chunk])
        _multiply_first_layer(first_layer, True, grad_activations, input_block[:INPUT_COUNT], 0)
        _copy_columns(input_block, 0, grad_features, start, INPUT_COUNT, size)


@compile_nonallocating
def _copy_columns(
    source: Array,
    source_start: int,
    target: Array,
    target_start: int,
    row_count: int,
    column_count: int,
) -> None:
    for row in range(row_count):
        source_row, target_row = source[row, source_start:], target[row, target_start:]
        for i in range(column_count):
            target_row[i] = source_row[i]


@compile_nonallocating
def _multiply_first_layer(
    weights: Array, transposed: bool, inputs: Array, out: Array, apply_relu: int
) -> None:
    """Set the first HEAD_WIDTH rows of `out` to `weights` · `inputs`, in 4 × TILE_SIZE tiles."""
    for column in range(0, BLOCK_SIZE, TILE_SIZE):
        for row in range(0, HEAD_WIDTH, 4):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = make_zero_vector()
            for k in range(len(inputs)):
                p, q = load_vector(inputs, k, column), load_vector(inputs, k, column + LANES)
                if transposed:
                    a, b = broadcast_scalar(weights[k, row]), broadcast_scalar(weights[k, row + 1])
                    c = broadcast_scalar(weights[k, row + 2])
                    d = broadcast_scalar(weights[k, row + 3])
                else:
                    a, b = broadcast_scalar(weights[row, k]), broadcast_scalar(weights[row + 1, k])
                    c = broadcast_scalar(weights[row + 2, k])
                    d = broadcast_scalar(weights[row + 3, k])
                a0, a1, b0, b1 = a0 + a * p, a1 + a * q, b0 + b * p, b1 + b * q
                c0, c1, d0, d1 = c0 + c * p, c1 + c * q, d0 + d * p, d1 + d * q
            for i, value in enumerate((a0, a1, b0, b1, c0, c1, d0, d1)):
                value = mask_nonpositive(value, value) if apply_relu else value
                store_vector(out, row + i // 2, column + i % 2 * LANES, value)


@compile_nonallocating
def _multiply_second_layer(weights: Array, inputs: Array, out: Array) -> None:
    for column in range(0, BLOCK_SIZE, LANES):
        a = b = make_zero_vector()
        for k in range(len(inputs)):
            value = load_vector(inputs, k, column)
            a = a + broadcast_scalar(weights[0, k]) * value
            b = b + broadcast_scalar(weights[1, k]) * value
        store_vector(out, 0, column, a)
        store_vector(out, 1, column, b)


@compile_nonallocating
def _backpropagate_second_layer(
    weights: Array, grad_outputs: Array, activations: Array, grad_activations: Array
) -> None:
    for k in range(HEAD_WIDTH):
        a, b = broadcast_scalar(weights[0, k]), broadcast_scalar(weights[1, k])
        for column in range(0, BLOCK_SIZE, LANES):
            value = a * load_vector(grad_outputs, 0, column) + b * load_vector(
                grad_outputs, 1, column
            )
            store_vector(
                grad_activations,
                k,
                column,
                mask_nonpositive(load_vector(activations, k, column), value),
            )


@compile_nonallocating
def _accumulate_outer_product(left: Array, right: Array, out: Array) -> None:
    """Add `left` · `right`ᵀ to `out`. Their row counts must be multiples of 2 and of 3."""
    for i in range(0, len(left), 2):
        for j in range(0, len(right), 3):
            a0 = a1 = a2 = b0 = b1 = b2 = make_zero_vector()
            for column in range(0, BLOCK_SIZE, LANES):
                a, b = load_vector(left, i, column), load_vector(left, i + 1, column)
                p = load_vector(right, j, column)
                q = load_vector(right, j + 1, column)
                r = load_vector(right, j + 2, column)
                a0, a1, a2 = a0 + a * p, a1 + a * q, a2 + a * r
                b0, b1, b2 = b0 + b * p, b1 + b * q, b2 + b * r
            for k, value in enumerate((a0, a1, a2, b0, b1, b2)):
                out[i + k // 3, j + k % 3] += sum_lanes(value)
