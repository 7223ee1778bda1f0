"""Running one convolution with all its gradients on any engine."""

import torch

from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Affine
from models.sparse.voxel_keys import pack_voxel_keys

# Each layer is (convolution type, input widths, output width, has a norm, has a residual). The
# type None is a pointwise convolution.
LAYERS = {
    "stem": ("submanifold", (1,), 16, False, False),
    "odd widths": ("submanifold", (5,), 19, True, False),
    "block": ("submanifold", (16,), 16, True, True),
    "decoder": ("submanifold", (24, 24), 16, True, False),
    "down": ("downsample", (16,), 80, True, False),
    "up": ("upsample", (80,), 32, True, True),
    "shortcut": (None, (80, 80), 80, False, False),
    "unequal inputs": (None, (16, 8), 16, True, True),
}


def make_slab(point_count, seed=0, side=12):
    """Return (3, point_count) positions, uniform in `side` × `side` × 3 voxels at the origin."""
    noise = torch.rand(3, point_count, generator=torch.Generator().manual_seed(seed))
    return (noise - 0.5) * torch.tensor([[side], [side], [3]])


def run_layer(engine, layer, clouds):
    """Return the output and then the gradient of each argument, on the CPU."""
    conv_type, in_widths, out_width, has_norm, has_residual = layer
    plan = engine.build_plan(*pack_voxel_keys([cloud.to(engine.device) for cloud in clouds], 2), 2)
    fine_count, coarse_count = plan.voxel_counts
    kernel_map, offset_count, input_count, output_count = {
        "submanifold": (plan.submanifold[0], 27, fine_count, fine_count),
        "downsample": (plan.downsample[0], 8, fine_count, coarse_count),
        "upsample": (plan.upsample[0], 8, coarse_count, fine_count),
        None: (None, 1, fine_count, fine_count),
    }[conv_type]
    generator, leaves, in_width = torch.Generator().manual_seed(1), [], sum(in_widths)

    def sample_leaf(*shape):
        leaves.append(torch.randn(shape, generator=generator).to(engine.device).requires_grad_())
        return leaves[-1]

    y = engine.convolve(
        [sample_leaf(input_count, width) for width in in_widths],
        sample_leaf(offset_count, in_width, out_width),
        kernel_map,
        Affine(sample_leaf(in_width), sample_leaf(in_width)) if has_norm else None,
        sample_leaf(output_count, out_width) if has_residual else None,
    )
    grad_y = torch.randn(y.shape, generator=generator).to(engine.device)
    return [tensor.detach().cpu() for tensor in (y, *torch.autograd.grad(y, leaves, grad_y))]


def assert_matches_reference(engine, layer, clouds, tolerance):
    """Compare each result of `run_layer`. `tolerance` is relative to its largest magnitude."""
    reference_results = run_layer(TorchEngine(), layer, clouds)
    for actual, expected in zip(run_layer(engine, layer, clouds), reference_results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())
