"""The layers of the completion branch against their definitions."""

import pytest
import torch

from models.js3c.batch_renorm import BatchRenorm
from models.js3c.completion import (
    PointVoxelInteraction,
    PooledCrop,
    convolve_sparse_crop,
    pool_points,
)


def test_pooling_takes_five_points_and_repeats_the_first():
    voxel_indices = torch.tensor([[1, 0, 0], [0, 2, 3], [1, 0, 0]] + [[0, 2, 3]] * 5)
    features = torch.tensor([10.0, 1, 20, 2, 3, 4, 5, 600])[:, None]
    crop = pool_points(voxel_indices, features, (0, 0))
    assert crop.voxel_indices.tolist() == [[0, 2, 3], [1, 0, 0]]
    assert crop.features.flatten().tolist() == [3, 12]


@pytest.mark.parametrize("count", [0, 1, 60])
def test_the_sparse_stem_equals_the_dense_convolution(count):
    torch.manual_seed(count)
    shape, conv = (8, 10, 6), torch.nn.Conv3d(3, 4, 7, stride=2, padding=3)
    voxel_indices = torch.stack(torch.unravel_index(torch.randperm(480)[:count], shape), dim=1)
    features, dense = torch.randn(count, 3), torch.zeros(*shape, 3)
    dense[tuple(voxel_indices.T)] = features
    actual = convolve_sparse_crop(conv, PooledCrop(voxel_indices, features, (0, 0)), shape)
    torch.testing.assert_close(actual, conv(dense.movedim(-1, 0)).movedim(0, -1))


def test_interaction_distinguishes_adjacent_voxels_and_detaches_the_embeddings():
    torch.manual_seed(0)
    interaction, coarse = PointVoxelInteraction(4, 3).eval(), torch.zeros(1, 2, 2, 2, 3)
    features = torch.ones(1, 4, requires_grad=True)
    crops = [PooledCrop(torch.tensor([[x, 0, 0]]), features, (0, 128)) for x in (0, 1)]
    first, second = (interaction(coarse, [crop]) for crop in crops)
    assert (first - second).abs().max() > 1e-4
    first.sum().backward()
    assert features.grad is None


def test_batch_renorm_has_the_same_output_in_training_and_evaluation():
    torch.manual_seed(0)
    norm, crops = BatchRenorm(2), torch.randn(4, 1, 2, 9, 9, 9) + 3 * torch.randn(4, 1, 2, 1, 1, 1)
    training_output = [norm(crop) for crop in crops][-1]
    torch.testing.assert_close(training_output, norm.eval()(crops[-1]), atol=5e-3, rtol=0)
    torch.testing.assert_close(norm.running_mean, crops.mean((0, 1, 3, 4, 5)))
