"""Mesh extraction from depth maps with known geometry."""

import numpy as np
import pytest
from plyfile import PlyData
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from models.spl.capture.rays import build_camera_matrix, compute_pixel_rays
from models.spl.mesh_export import build_mesh, write_mesh

RAYS = compute_pixel_rays(build_camera_matrix(50, 50, 23.5, 23.5), np.zeros(5), 48, 48)


def compute_area_vectors(vertices, triangles):
    a, b, c = vertices[triangles.T]
    return np.cross(b - a, c - a) / 2


@pytest.mark.parametrize("centre", [0, 5e6])
def test_views_of_a_sphere_fuse_into_one_closed_outward_surface(centre):
    poses = np.tile(np.eye(4), (12, 1, 1))
    poses[:, :3, :3] = Rotation.create_group("T").as_matrix()
    poses[:, :3, 3] = centre - 3 * poses[:, :3, 2]
    with np.errstate(invalid="ignore"):
        depth = 3 * RAYS[..., 2] - np.sqrt(9 * RAYS[..., 2] ** 2 - 8)
    vertices, triangles = build_mesh(np.tile(depth, (12, 1, 1)), poses, RAYS)
    vertices -= centre
    assert abs(np.linalg.norm(vertices, axis=1) - 1).max() < 0.015
    area_vectors = compute_area_vectors(vertices, triangles)
    assert np.linalg.norm(area_vectors, axis=1).sum() == pytest.approx(4 * np.pi, rel=0.02)
    assert ((area_vectors * vertices[triangles[:, 0]]).sum(1) > 0).mean() > 0.999
    edges = np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    assert set(np.unique(edges, axis=0, return_counts=True)[1]) == {2}


def test_depth_discontinuity_is_not_bridged():
    depth = np.where(RAYS[..., 0] < 0, 2, 3) / RAYS[..., 2]
    vertices, _ = build_mesh(depth[None], np.eye(4)[None], RAYS)
    assert abs(vertices[:, 2, None] - [2, 3]).min(1).max() < 1e-6
    assert KDTree(vertices).query(RAYS * depth[..., None])[0].max() < 0.1


@pytest.mark.parametrize("distance", [2, np.nan])
def test_written_mesh_round_trips(tmp_path, distance):
    vertices, triangles = build_mesh((distance / RAYS[..., 2])[None], np.eye(4)[None], RAYS)
    write_mesh(tmp_path / "a.ply", vertices, triangles, "<f8", "comment")
    ply = PlyData.read(tmp_path / "a.ply")
    np.testing.assert_array_equal(np.transpose([ply["vertex"][axis] for axis in "xyz"]), vertices)
    assert [list(face) for face in ply["face"]["vertex_indices"]] == triangles.tolist()
