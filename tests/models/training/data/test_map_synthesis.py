"""Merged maps, voxel filters and simulated scan patterns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from models.datasets.scans import Scan
from models.training.data import map_synthesis
from models.training.data.transforms import Sector, compute_sector_mask
from tests.models.training.runs import create_run


@pytest.fixture
def pool(dataset, tmp_path):
    return create_run(dataset, tmp_path, val="00:2-2").sampler.pool


@given(st.integers(0, 999), st.integers(0, 300), st.sampled_from([0.5, 3, 1000]))
def test_thinning_equals_grouping_by_cell(seed, point_count, deviation):
    scan = Scan(np.random.default_rng(seed).normal(0, deviation, (7, point_count)).astype("f4"))
    cells = np.floor(scan.xyz.T)
    first_indices = np.sort(np.unique(cells, axis=0, return_index=True)[1])
    first_points = map_synthesis.thin_to_cells(scan, scan.xyz, use_centroids=False)
    np.testing.assert_array_equal(first_points.table, scan.table[:, first_indices])
    centroids = map_synthesis.thin_to_cells(scan, scan.xyz, use_centroids=True)
    for actual, index in zip(centroids.table.T, first_indices, strict=True):
        expected = scan.table[:4, (cells == cells[index]).all(1)].mean(1)
        np.testing.assert_allclose(actual[:4], expected, rtol=1e-4, atol=1e-5)


def test_merged_sweeps_are_aligned_and_exclude_validation_frames(pool):
    rng, sector = np.random.default_rng(0), Sector(0.5, 2.0)
    assert list(pool.draw_neighbours(0, rng)) == [0, 1]
    poses = pool.draw_neighbours(3, rng)
    assert list(poses) == [2, 3, 4]
    scans = [pool.load_scan(index) for index in poses]
    merged = map_synthesis.merge_sweeps(scans, list(poses.values()), sector, 0, rng)
    assert compute_sector_mask(merged, sector).mean() > 0.999
    assert len(merged) > 2 * compute_sector_mask(scans[1], sector).sum()
    expected = np.hstack(
        [p[:3, :3] @ s.xyz + p[:3, 3:] for p, s in zip(poses.values(), scans, strict=True)]
    )
    assert cKDTree(expected.T).query(merged.xyz.T)[0].max() < 0.05
    road = merged.select_points(merged.label == pool.reader.scheme.names.index("road"))
    assert np.ptp(road.xyz[2]) < 0.05
    noisy = map_synthesis.merge_sweeps(
        scans, list(poses.values()), sector, 1, np.random.default_rng(4)
    )
    assert np.median(cKDTree(expected.T).query(noisy.xyz.T)[0]) > 0.05


@pytest.mark.parametrize(
    "simulate_pattern",
    [
        map_synthesis.simulate_push_broom,
        map_synthesis.simulate_solid_state,
        map_synthesis.drop_lower_beams,
    ],
)
def test_a_scan_pattern_selects_a_subset_of_the_points(simulate_pattern, pool):
    scan = pool.load_scan(0)
    scan = Scan(np.tile(scan.table, 2))
    result = simulate_pattern(scan, np.random.default_rng(0))
    assert 0.1 * len(scan) < len(result) < 0.9 * len(scan)
    np.testing.assert_array_equal(result.table, scan.table[:, result.source_index.astype(int)])
