"""The engine for NVIDIA GPUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from models.runtime.triton_launch import INTERPRETED, require_device
from models.sparse.backends.reference import PRECISION_DTYPES
from models.sparse.backends.triton.conv import compute_weight_gradient, convolve
from models.sparse.backends.triton.plan import GatherMap, KernelMap, build_plan
from models.sparse.engine import Affine, Engine, Plan
from models.sparse.voxel_keys import KeyLayout


class TritonEngine(Engine[KernelMap]):
    name = "triton"
    max_batch_points = 4_000_000  # 32 votes of a 64-beam sweep
    batch_size = 8
    supports_graph_capture = not INTERPRETED

    def __init__(self, precision: str = "auto", device: torch.device | str = "cuda") -> None:
        device = torch.device(device)
        require_device(device)
        if precision == "auto":
            # bfloat16 is as fast as float16, and has the range of float32.
            has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
            precision = "bf16" if has_bf16 else "fp32"
        super().__init__(precision, device)

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[KernelMap]:
        return build_plan(keys, layout, depth, static=False)

    def build_static_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[KernelMap]:
        return build_plan(keys, layout, depth, static=True)

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: KernelMap | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        # The stem reads raw features, which keep their precision.
        operand = PRECISION_DTYPES["fp32" if norm is None and len(inputs) == 1 else self.precision]
        if len(inputs) > 2 or inputs[0].shape != inputs[-1].shape:
            inputs = [torch.cat(list(inputs), dim=1)]
        inputs = [x.contiguous() for x in inputs]
        if norm is not None:
            norm = Affine(norm.scale.contiguous(), norm.shift.contiguous())
        if residual is not None:
            residual = residual.contiguous()
        if kernel_map is None:
            identity = GatherMap.create_identity(len(inputs[0]))
            kernel_map = KernelMap(identity, identity)
        if not torch.is_grad_enabled():
            if weight.dtype != operand:
                weight = self.get_converted_weight(weight, lambda original: original.to(operand))
            return convolve(inputs, weight, kernel_map.forward, norm, residual, operand)
        output: Tensor = _ConvFunction.apply(
            kernel_map, operand, weight, residual, *(norm or (None, None)), *inputs
        )
        return output

    def apply_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Avoid cuBLAS in inference, because its rounding of a row depends on the row count."""
        if torch.is_grad_enabled():
            return super().apply_linear(x, weight, bias)
        identity = GatherMap.create_identity(len(x))
        product = convolve([x.contiguous()], weight.T[None], identity, None, None, torch.float32)
        return product.add_(bias)


class _ConvFunction(torch.autograd.Function):
    """Saves only the raw inputs: the backward kernels apply the norm again as they gather."""

    @staticmethod
    def forward(
        ctx: Any,
        kernel_map: KernelMap,
        operand: torch.dtype,
        weight: Tensor,
        residual: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.kernel_map = kernel_map
        # Gradients underflow in float16 unless the loss is scaled.
        ctx.operand = torch.bfloat16 if operand == torch.float16 else operand
        ctx.save_for_backward(weight, scale, shift, *inputs)
        norm = None if scale is None or shift is None else Affine(scale, shift)
        return convolve(inputs, weight, kernel_map.forward, norm, residual, operand)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, shift, *inputs = ctx.saved_tensors
        _, _, needs_dweight, needs_dresidual, *needs_other = ctx.needs_input_grad
        norm = None if scale is None else Affine(scale, shift)
        forward_map, backward_map = ctx.kernel_map
        dy = dy.contiguous()
        dweight = dscale = dshift = None
        dinputs: Sequence[Tensor | None] = [None] * len(inputs)
        if needs_dweight:
            dweight = compute_weight_gradient(
                inputs, dy, forward_map, norm, len(weight), ctx.operand
            )
        if any(needs_other):
            transposed = (weight.flip(0) if backward_map is forward_map else weight).mT
            dx = convolve([dy], transposed, backward_map, None, None, ctx.operand)
            if norm is not None:
                x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1)
                dx.masked_fill_(shift.addcmul(x, scale) <= 0, 0)
                dscale, dshift = (dx * x).sum(0), dx.sum(0)
                dx *= scale
            dinputs = dx.chunk(len(inputs), dim=1)
        return None, None, dweight, dy if needs_dresidual else None, dscale, dshift, *dinputs
