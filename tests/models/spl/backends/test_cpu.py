"""The Numba field and renderer kernels, compared with the reference implementations."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.spl.backends.interface import Kernels
from models.spl.fields import hash_grid, renderer
from models.spl.fields.hash_grid import Field
from models.spl.fields.occupancy_grid import RaySamples, march_rays
from models.spl.rays.ray_classes import EDGE, NO_RETURN, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS
from models.spl.reconstruction import create_trainer, extract_observations
from models.spl.settings import ReconstructionSettings
from tests.models.spl.scenes import make_capture


def assert_close(actual, expected, tolerance=1e-4):
    scale = float(expected.nan_to_num().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, atol=tolerance * scale, rtol=0, equal_nan=True)


@pytest.fixture(scope="module")
def trainer(small_simulation, kernels):
    capture = make_capture(small_simulation.capture)
    observations = extract_observations(capture, ReconstructionSettings(), kernels)
    trainer = create_trainer(capture, observations, ReconstructionSettings(), kernels)
    for _ in range(10):
        trainer.run_step()
    return trainer


@pytest.fixture(scope="module")
def rays(trainer):
    """A batch with rays of every class, and the arguments of `march_rays` for it."""
    generator = torch.Generator().manual_seed(0)
    ray_class = trainer.sampler.ray_attributes[:, renderer.RAY_CLASS]
    class_indices = [
        (ray_class == value).nonzero()[:, 0]
        for value in (NO_RETURN, SHARED_SURFACE, TWO_RETURNS, SCREEN_ONLY, EDGE)
    ]
    assert all(len(indices) for indices in class_indices[1:])
    ray_indices = torch.cat([indices[:: len(indices) // 30 + 1] for indices in class_indices])
    batch = trainer.sampler.create_batch(
        ray_indices, torch.rand(len(ray_indices), 2, generator=generator) - 0.5
    )
    batch.ray_attributes[:3, : renderer.TARGET_TOLERANCE] = torch.inf  # both layers are empty
    phase = torch.rand(len(ray_indices), generator=generator)
    return batch, (trainer.occupancy, batch.origins, batch.directions, phase, 40 / phase)


@given(st.sampled_from([0, 1, 31, 256, 2049]), st.integers(0, 100))
def test_field_and_gradients_match_reference(kernels, point_count, seed):
    generator = torch.Generator().manual_seed(seed)
    field = Field.create_random(2**8, 40, 1, False, seed)
    field.table.normal_(generator=generator)
    points = torch.rand(3, point_count, generator=generator) * 300 - 20
    grad_outputs, parameters = torch.randn(4, point_count, generator=generator), field.parameters
    for parameter in parameters:
        parameter.requires_grad_()
    actual, expected = field(points, kernels.encode_points, kernels.evaluate_heads), field(points)
    assert_close(actual.detach(), expected.detach())
    gradients = (
        torch.autograd.grad(outputs, parameters, grad_outputs) for outputs in (actual, expected)
    )
    # The tolerance allows for rounding that changes the sign of a ReLU input.
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() <= 0.01 * expected_gradient.norm()


def test_adam_step_matches_reference(kernels):
    generator = torch.Generator().manual_seed(0)
    states = [(torch.ones(5001), torch.zeros(2, 5001)) for _ in range(2)]
    for _ in range(5):
        gradient = torch.randn(5001, generator=generator).relu() * 1e-4
        for apply_step, (parameter, moments) in zip(
            (kernels.apply_adam_step, hash_grid.apply_adam_step), states, strict=True
        ):
            apply_step(parameter, gradient, moments, 0.01)
    assert_close(states[0][0], states[1][0], 1e-6)


def test_ray_marching_matches_reference(kernels, rays):
    actual, expected = kernels.march_rays(*rays[1]), march_rays(*rays[1])
    assert (actual.ray_offsets.diff() == expected.ray_offsets.diff()).float().mean() > 0.98
    actual_ranges, expected_ranges = (
        {*samples.ranges.round(decimals=2).tolist()} for samples in (actual, expected)
    )
    assert len(actual_ranges ^ expected_ranges) < 0.01 * len(expected_ranges)


@pytest.mark.parametrize("weights", [(0.0, 0.0), (1.0, 0.0), (0.05, 1.0)])
def test_losses_and_gradient_match_reference(kernels, trainer, rays, weights):
    samples = march_rays(*rays[1])
    outputs = (
        torch.randn(4, len(samples.ranges), generator=torch.Generator().manual_seed(0)) * 2 - 1
    )
    config = replace(
        trainer.loss_config, localisation_weight=weights[0], partition_weight=weights[1]
    )
    arguments = outputs, samples, rays[0], config
    for actual, expected in zip(
        kernels.compute_losses(*arguments), renderer.compute_losses(*arguments), strict=True
    ):
        assert_close(actual, expected, 2e-3)


@pytest.mark.parametrize("quantiles", [(0.5, 0.5), (0.25, 0.75)])
def test_depths_match_reference(kernels, rays, quantiles):
    samples = march_rays(*rays[1])
    outputs = (
        torch.randn(4, len(samples.ranges), generator=torch.Generator().manual_seed(0)) * 3 - 4
    )
    assert_close(
        kernels.compute_depths(outputs, samples, quantiles),
        renderer.compute_depths(outputs, samples, quantiles),
    )


def test_depth_is_median_weight_and_nan_for_low_opacity(kernels):
    outputs = torch.full((4, 6), -15.0)
    outputs[hash_grid.SCREEN_DENSITY, 0] = 15
    outputs[hash_grid.HIDDEN_DENSITY] = torch.tensor([-15, -1, 9, -2, -2, -2])
    ranges = torch.tensor([5.0, 20, 90, 5, 6, 7])
    cell_flags = torch.full((6,), 3, dtype=torch.uint8)
    samples = RaySamples(torch.tensor([0, 3, 6, 6]), ranges, cell_flags, torch.zeros(3, 6))
    expected = torch.tensor([[5, 90], [torch.nan] * 2, [torch.nan] * 2])
    for backend in (kernels, Kernels()):
        assert_close(backend.compute_depths(outputs, samples, (0.5, 0.5)), expected)
