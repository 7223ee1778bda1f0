"""The start-up comparison of an engine with the reference engine on a small point cloud."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.errors import EngineError
from models.runtime.tolerance import require_close
from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Affine, Engine, Plan
from models.sparse.voxel_keys import KeyLayout, pack_voxel_keys

# Relative to the largest magnitude in a layer's output. The fp32 tolerance detects TF32.
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 3e-2, "int8": 5e-2}

type _KernelMapPair = tuple[Any, Any]  # the checked engine's kernel map, and the reference's


def make_check_cloud() -> Tensor:
    """Return (3, 800) positions in voxel units, distributed so that each level has neighbours."""
    generator = torch.Generator().manual_seed(0)
    radii = 2.0 ** torch.arange(1, 9).repeat(100)
    return (torch.rand(3, len(radii), generator=generator) * 2 - 1) * radii


def require_engine_close(
    engine: Engine[Any], quantity: str, actual: Tensor, expected: Tensor
) -> None:
    """Raise `EngineError` unless `actual` is within the tolerance of the engine's precision."""
    require_close(
        actual,
        expected,
        tolerance=TOLERANCES[engine.precision],
        engine_name=engine.name,
        quantity=f"{quantity} in {engine.precision}",
    )


class CheckedEngine(Engine[_KernelMapPair]):
    """A wrapper that compares each operation of an engine with the reference engine on the CPU.

    Both get the same input to each operation, so rounding errors do not accumulate across layers,
    and an error in a deep layer is not attenuated by the later ones.
    """

    def __init__(self, engine: Engine[Any]) -> None:
        super().__init__(engine.precision, engine.device)
        self.name, self._engine, self._reference = engine.name, engine, TorchEngine()

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[_KernelMapPair]:
        actual = self._engine.build_plan(keys, layout, depth)
        expected = self._reference.build_plan(keys.cpu(), layout, depth)
        has_same_rows = actual.point_to_voxel.cpu().equal(expected.point_to_voxel)
        if actual.voxel_counts != expected.voxel_counts or not has_same_rows:
            raise EngineError(
                f"the {self.name} engine failed its self-check: its voxel plan differs from the "
                "reference. Choose another engine"
            )
        return Plan(
            actual.point_to_voxel,
            actual.voxel_counts,
            list(zip(actual.submanifold, expected.submanifold, strict=True)),
            list(zip(actual.downsample, expected.downsample, strict=True)),
            list(zip(actual.upsample, expected.upsample, strict=True)),
        )

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: _KernelMapPair | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        engine_map, reference_map = kernel_map or (None, None)
        actual = self._engine.convolve(inputs, weight, engine_map, norm, residual)
        expected = self._reference.convolve(
            [x.cpu() for x in inputs],
            weight.cpu(),
            reference_map,
            norm and Affine(norm.scale.cpu(), norm.shift.cpu()),
            None if residual is None else residual.cpu(),
        )
        require_engine_close(self, f"a {tuple(weight.shape)} convolution", actual, expected)
        if actual.requires_grad:
            leaves, grad_output = [weight, *inputs], expected.detach()
            actual_grads = torch.autograd.grad(actual, leaves, grad_output.to(self.device))
            expected_grads = torch.autograd.grad(expected, leaves, grad_output)
            for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
                require_engine_close(self, "a gradient", actual_grad, expected_grad)
        return actual

    def apply_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        actual = self._engine.apply_linear(x, weight, bias)
        expected = self._reference.apply_linear(x.cpu(), weight.cpu(), bias.cpu())
        require_engine_close(self, "a linear layer", actual, expected)
        return actual


@torch.enable_grad()
def check_gradients(engine: Engine[Any]) -> Engine[Any]:
    """Check one convolution of each type with its gradients, and return `engine`."""
    checked_engine, generator = CheckedEngine(engine), torch.Generator().manual_seed(0)
    keys, layout = pack_voxel_keys([make_check_cloud().to(engine.device)], depth=2)
    plan = checked_engine.build_plan(keys, layout, depth=2)

    def sample_leaf(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(engine.device).requires_grad_()

    # With a zero shift, rounding cannot change the sign of the ReLU's input.
    norm = Affine(sample_leaf(32), torch.zeros(32, device=engine.device))
    for kernel_map, offset_count, input_level in (
        (plan.submanifold[0], 27, 0),
        (plan.downsample[0], 8, 0),
        (plan.upsample[0], 8, 1),
    ):
        x = sample_leaf(plan.voxel_counts[input_level], 32)
        checked_engine.convolve([x], sample_leaf(offset_count, 32, 32), kernel_map, norm)
    return engine
