"""Voxel keys and the reference engine, compared with coordinate sets and dense convolutions."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv3d, conv_transpose3d

from models.errors import LimitError
from models.sparse.backends.reference import TorchEngine
from models.sparse.voxel_keys import pack_voxel_keys

CLUSTERS = st.lists(st.tuples(*[st.integers(-9, 9)] * 3), min_size=1, max_size=40)
TRANSLATIONS = st.tuples(*[st.sampled_from([0, 0, 16, -(2**22), 2**22, 2**40, -(2**50)])] * 3)


def build_reference_plan(clouds, depth):
    positions = [torch.tensor(cloud, dtype=torch.float64).T + 0.25 for cloud in clouds]
    return TorchEngine().build_plan(*pack_voxel_keys(positions, depth), depth)


@given(st.lists(st.lists(st.tuples(CLUSTERS, TRANSLATIONS), min_size=1), min_size=1))
def test_neighbour_tables_match_the_coordinates(batch):
    clouds = [
        [(x + dx, y + dy, z + dz) for cluster, (dx, dy, dz) in clusters for x, y, z in cluster]
        for clusters in batch
    ]
    plan = build_reference_plan(clouds, 3)
    points = [(index, *point) for index, cloud in enumerate(clouds) for point in cloud]
    rows = plan.point_to_voxel
    for level in range(3):
        voxels = [(index, x >> level, y >> level, z >> level) for index, x, y, z in points]
        row_by_voxel = dict(zip(voxels, rows.tolist(), strict=True))
        assert [row_by_voxel[voxel] for voxel in voxels] == rows.tolist()
        assert sorted(row_by_voxel.values()) == list(range(plan.voxel_counts[level]))
        table = plan.submanifold[level].input_rows.T.tolist()
        for (index, x, y, z), row in row_by_voxel.items():
            assert table[row] == [
                row_by_voxel.get((index, x + dx, y + dy, z + dz), -1)
                for dx, dy, dz in product((-1, 0, 1), repeat=3)
            ]
        if level < 2:
            rows = plan.upsample[level].input_rows.amax(0)[rows]


def test_reference_equals_a_dense_convolution_at_the_occupied_voxels():
    torch.manual_seed(0)
    fine_mask = torch.rand(8, 8, 8) < 0.2
    coarse_mask = fine_mask.view(4, 2, 4, 2, 4, 2).any(dim=(1, 3, 5))
    plan, engine = build_reference_plan([fine_mask.nonzero().tolist()], 2), TorchEngine()
    fine_x, coarse_x = torch.randn(3, 8, 8, 8) * fine_mask, torch.randn(3, 4, 4, 4) * coarse_mask
    weight, strided_weight = torch.randn(27, 3, 5), torch.randn(8, 3, 5)
    strided_kernel = strided_weight.view(2, 2, 2, 3, 5).permute(3, 4, 0, 1, 2)
    convolved = conv3d(fine_x, weight.view(3, 3, 3, 3, 5).permute(4, 3, 0, 1, 2), padding=1)
    downsampled = conv3d(fine_x, strided_kernel.transpose(0, 1), stride=2)
    upsampled = conv_transpose3d(coarse_x, strided_kernel, stride=2)
    for x, layer_weight, kernel_map, expected in [
        (fine_x[:, fine_mask], weight, plan.submanifold[0], convolved[:, fine_mask]),
        (fine_x[:, fine_mask], strided_weight, plan.downsample[0], downsampled[:, coarse_mask]),
        (coarse_x[:, coarse_mask], strided_weight, plan.upsample[0], upsampled[:, fine_mask]),
    ]:
        torch.testing.assert_close(engine.convolve([x.T], layer_weight, kernel_map), expected.T)


@pytest.mark.parametrize("extent", [1e7, 1e12, 1e30])
def test_widely_scattered_points_get_distinct_keys(extent):
    position = (torch.rand(3, 50_000, generator=torch.Generator().manual_seed(0)) - 0.5) * extent
    keys, _ = pack_voxel_keys([position], 7)
    assert len(keys.unique()) == 50_000


def test_cloud_that_overflows_the_key_is_rejected():
    diagonal = (torch.arange(40_000.0) * 64).expand(3, -1)
    with pytest.raises(LimitError, match="units"):
        pack_voxel_keys([diagonal], 7)
