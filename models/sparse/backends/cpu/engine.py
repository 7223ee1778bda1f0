"""The `cpu` engine, which connects the Numba kernels to torch's autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from models.errors import EngineError
from models.runtime.cancellation import raise_if_cancelled
from models.runtime.cpu_features import AMX, FP32, HAS_INT8, INT8, detect_bf16_mode
from models.runtime.simd import LANES
from models.sparse.backends.cpu.allocator import retain_freed_memory
from models.sparse.backends.cpu.backward import (
    CHUNK_ROWS,
    accumulate_weight_gradient,
    backpropagate_activation,
    sum_moments,
)
from models.sparse.backends.cpu.forward import Float32Array, convolve_pairs, write_activations
from models.sparse.backends.cpu.int8 import quantise_activations, quantise_weight
from models.sparse.backends.cpu.kernel_map import PairLists, build_pair_plan, make_identity_map
from models.sparse.engine import Affine, Engine, Plan
from models.sparse.voxel_keys import KeyLayout

# An absent argument is passed as an empty array, because None would compile another kernel.
_EMPTY_ARRAY = np.empty((0, 0), np.float32)


class CpuEngine(Engine[PairLists]):
    """Convolves with SIMD kernels in fp32, or in bf16 or int8 on processors that support them."""

    name = "cpu"

    def __init__(self, precision: str = "auto") -> None:
        if precision == "auto":
            precision = "fp32" if detect_bf16_mode() is None else "bf16"
        modes = {"fp32": FP32, "bf16": detect_bf16_mode(), "int8": INT8 if HAS_INT8 else None}
        mode = modes.get(precision)
        if mode is None:
            raise EngineError(
                f"the cpu engine does not support precision {precision} on this processor: use "
                "fp32, int8 on a processor with AVX2, or bf16 on one with AMX or AVX-512 BF16"
            )
        super().__init__(precision)
        retain_freed_memory()
        self._mode = mode

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[PairLists]:
        return build_pair_plan(keys.numpy(), layout, depth)

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: PairLists | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        raise_if_cancelled()
        is_pointwise = kernel_map is None
        kernel_map = kernel_map or make_identity_map(len(inputs[0]))
        # The stem reads raw features, which stay in fp32 and may have any number of channels.
        is_stem = norm is None and len(inputs) == 1
        # int8 activations are unsigned, so a convolution without a ReLU also stays in fp32.
        mode = FP32 if is_stem or (norm is None and self._mode == INT8) else self._mode
        _require_lane_multiples(weight.shape[2], *(x.shape[1] for x in inputs if not is_stem))
        affine = None if norm is None else torch.stack(norm)
        if torch.is_grad_enabled():
            if self._mode == INT8:
                raise EngineError("precision int8 is only for inference: train in fp32 or bf16")
            if is_stem:
                padding = -weight.shape[1] % LANES
                inputs, weight = [pad(inputs[0], (0, padding))], pad(weight, (0, 0, 0, padding))
            y: Tensor = _ConvFunction.apply(mode, kernel_map, weight, affine, residual, *inputs)
            return y
        if mode == FP32 and norm is None and is_pointwise and len(inputs) > 1:
            return _convolve_unconcatenated(inputs, weight, kernel_map, residual)
        packed_weight = self.get_converted_weight(weight, partial(_pack_weight, mode))
        a = _pack_operand(mode, inputs, affine)
        return _convolve_packed(mode, a, packed_weight, kernel_map, residual)

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _require_lane_multiples(x.shape[1])
        mean, variance = _MomentsFunction.apply(x)
        return mean, variance


class _ConvFunction(torch.autograd.Function):
    """The fused convolution. Its input gradient is a convolution over the transposed kernel map."""

    @staticmethod
    def forward(
        context: Any,
        mode: int,
        kernel_map: PairLists,
        weight: Tensor,
        affine: Tensor | None,
        residual: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        a = _pack_operand(mode, inputs, affine)
        context.mode, context.kernel_map = mode, kernel_map
        context.save_for_backward(a, weight, affine, *inputs)
        return _convolve_packed(mode, a, _pack_weight(mode, weight), kernel_map, residual)

    @staticmethod
    def backward(context: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        mode, kernel_map = context.mode, context.kernel_map
        _, _, needs_weight, needs_affine, needs_residual, *needs_inputs = context.needs_input_grad
        a, weight, affine, *inputs = context.saved_tensors
        packed_grad = _pack_operand(mode, [grad_y], None)
        grad_weight = grad_affine = None
        grad_inputs: Sequence[Tensor | None] = [None] * len(inputs)
        if needs_weight:
            grad_weight = _compute_weight_gradient(mode, a, packed_grad, kernel_map, weight.shape)
        if needs_affine or any(needs_inputs):
            packed_weight = _pack_weight(mode, weight.transpose(1, 2))
            grad_a = _convolve_packed(mode, packed_grad, packed_weight, kernel_map.transposed, None)
            if affine is None:
                grad_inputs = grad_a.split([x.shape[1] for x in inputs], dim=1)
            else:
                grad_affine, grad_inputs = _compute_activation_gradients(inputs, affine, grad_a)
        grad_residual = grad_y if needs_residual else None
        return None, None, grad_weight, grad_affine, grad_residual, *grad_inputs


class _MomentsFunction(torch.autograd.Function):
    """The mean and variance of each channel, computed relative to row 0 to avoid cancellation."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        partial_sums = _allocate_partial_sums(x)
        sum_moments(_to_array(x), partial_sums.numpy())
        first_moment, second_moment = (partial_sums.sum(0, dtype=torch.float64) / len(x)).chunk(2)
        mean = x[0] + first_moment.float()
        context.save_for_backward(x, mean)
        return mean, (second_moment - first_moment**2).clamp_(min=0).float()

    @staticmethod
    def backward(context: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        x, mean = context.saved_tensors
        coefficient = grad_variance * (2 / len(x))
        return torch.addcmul(grad_mean / len(x) - coefficient * mean, x, coefficient)


def _require_lane_multiples(*widths: int) -> None:
    if any(width % LANES for width in widths):
        raise EngineError(
            f"the cpu engine needs channel widths in multiples of {LANES}, not {list(widths)}: "
            "choose another engine"
        )


def _to_array(tensor: Tensor | None) -> Float32Array:
    return _EMPTY_ARRAY if tensor is None else tensor.detach().contiguous().numpy()


def _allocate_partial_sums(x: Tensor) -> Tensor:
    return torch.empty(-(-len(x) // CHUNK_ROWS), 2 * x.shape[1])


def _pack_weight(mode: int, weight: Tensor) -> Float32Array:
    """Convert an (offsets, in, out) weight to a GEMM operand with the shape (offsets, words, out).

    Except for AMX, each offset's matrix is stored in the panels that `accumulate_product` reads.
    """
    words = weight.detach()
    if mode == INT8:
        words = quantise_weight(words)
    elif mode != FP32:
        if mode == AMX:
            words = pad(words, (0, 0, 0, -weight.shape[1] % (2 * LANES)))
        pairs = torch.stack([words[:, 0::2], words[:, 1::2]], dim=3).bfloat16()
        words = pairs.view(torch.float32)[..., 0]
    if mode == AMX:
        return _to_array(words)
    return _to_array(words.unflatten(2, (-1, LANES)).transpose(1, 2)).reshape(words.shape)


def _pack_operand(mode: int, inputs: Sequence[Tensor], affine: Tensor | None) -> Tensor:
    """Concatenate `inputs`, apply `affine` and ReLU if `affine` is set, and convert to words.

    Many pairs read each row, so this is cheaper than applying the activation in every gather.
    """
    if mode == FP32 and affine is None and len(inputs) == 1:
        return inputs[0]
    if mode == INT8:
        first, *rest = inputs if len(inputs) <= 2 else [torch.cat(list(inputs), dim=1)]
        a = torch.empty(len(first), sum(x.shape[1] for x in inputs) // 4 + 1)
        second = _to_array(rest[0] if rest else None)
        quantise_activations(_to_array(first), second, _to_array(affine), a.numpy())
        return a
    word_count = sum(x.shape[1] for x in inputs) // (1 if mode == FP32 else 2)
    if mode == AMX and word_count % LANES:
        a = torch.zeros(len(inputs[0]), word_count + -word_count % LANES)
    else:
        a = torch.empty(len(inputs[0]), word_count)
    first_channel = 0
    for x in inputs:
        write_activations(mode, _to_array(x), _to_array(affine), a.numpy(), first_channel)
        first_channel += x.shape[1]
    return a


def _convolve_packed(
    mode: int,
    a: Tensor,
    packed_weight: Float32Array,
    kernel_map: PairLists,
    residual: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    y = torch.empty(kernel_map.output_count, packed_weight.shape[2]) if out is None else out
    convolve_pairs(
        mode,
        _to_array(a),
        packed_weight,
        kernel_map.rows,
        kernel_map.input_starts,
        kernel_map.output_starts,
        *kernel_map.tiling,
        _to_array(residual),
        y.numpy(),
        numba.get_num_threads(),
    )
    return y


def _convolve_unconcatenated(
    inputs: Sequence[Tensor], weight: Tensor, kernel_map: PairLists, residual: Tensor | None
) -> Tensor:
    """Accumulate each input's fp32 product in turn, which is cheaper than concatenating them."""
    y = torch.empty(kernel_map.output_count, weight.shape[2])
    for x, matrix in zip(inputs, weight.split([x.shape[1] for x in inputs], dim=1), strict=True):
        residual = _convolve_packed(FP32, x, _pack_weight(FP32, matrix), kernel_map, residual, y)
    return y


def _compute_weight_gradient(
    mode: int, a: Tensor, packed_grad: Tensor, kernel_map: PairLists, shape: torch.Size
) -> Tensor:
    pair_starts = kernel_map.tiling.pair_starts
    # A chunk's rows stay in the cache across all offsets, but each chunk needs its own gradient.
    chunk_count = max(1, min(kernel_map.output_count // 2048, 2**20 // shape.numel()))
    first_tiles = np.arange(chunk_count + 1) * (len(pair_starts) - 1) // chunk_count
    partial_sums = torch.zeros(chunk_count, *shape)
    accumulate_weight_gradient(
        mode,
        _to_array(a),
        _to_array(packed_grad),
        kernel_map.rows,
        kernel_map.input_starts,
        kernel_map.output_starts,
        pair_starts[first_tiles],
        partial_sums.numpy(),
        numba.get_num_threads(),
    )
    return partial_sums[0] if chunk_count == 1 else partial_sums.sum(0)


def _compute_activation_gradients(
    inputs: Sequence[Tensor], affine: Tensor, grad_a: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the gradients of `affine` and of each input, given that of their activation."""
    partial_sums, grad_inputs, first_channel = _allocate_partial_sums(grad_a), [], 0
    for x in inputs:
        grad_inputs.append(torch.empty(x.shape))
        backpropagate_activation(
            _to_array(x),
            _to_array(affine),
            first_channel,
            grad_a.numpy(),
            grad_inputs[-1].numpy(),
            partial_sums.numpy(),
        )
        first_channel += x.shape[1]
    return partial_sums.sum(0).view(2, -1), grad_inputs
