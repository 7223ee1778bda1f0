"""Export of the completion branch, and the `complete` command."""

import laspy
import numpy as np
import pytest
import torch

from models.datasets.synthetic.street import simulate_drive
from models.errors import InputError
from models.segmentation.completion_pipeline import _require_single_sweep
from tests.models.training.runs import create_run, finish_run


def test_an_exported_branch_completes_a_sweep_in_any_frame(dataset, voxel_root, tmp_path, run):
    settings = {"completion": True, "interaction": False, "steps": 1, "val": "none"}
    training_run = create_run(dataset, tmp_path / "run", voxel_root=voxel_root, **settings)
    with torch.no_grad():  # Without the prior for "empty", an untrained branch fills voxels.
        training_run.trainer.model.completion.upsample[1].bias.zero_()
    finish_run(training_run)
    assert training_run.progress.ground_z_m == pytest.approx(-1.65, abs=0.1)
    run("export run -o joint --compact --completion")
    run("export run -o plain --compact")
    points = np.fromfile(dataset / "sequences/00/velodyne/000000.bin", "<f4").reshape(-1, 4)
    points = points[np.hypot(points[:, 0], points[:, 1]) < 8]
    points.tofile(tmp_path / "scan.bin")
    assert "no completion branch" in run("complete scan.bin -o a.npz --model plain", fails=True)

    assert "grid was moved" not in run("complete scan.bin -o a.npz --model joint")
    expected = np.load(tmp_path / "a.npz")
    indices = np.argwhere(expected["voxels"])
    centres = indices * 0.2 + [0.1, -25.5, -1.9]
    assert len(indices) > 100 and expected["voxels"].shape == (256, 256, 32)
    np.testing.assert_allclose(expected["grid_to_cloud"] @ [*indices[0], 1], [*centres[0], 1])

    x, y, z, intensity = points.astype(float).T
    np.save(tmp_path / "world.npy", np.column_stack([5000 - y, 100 + x, z, intensity]))
    assert "with its pose" in run("complete world.npy -o b.las --model joint", fails=True)
    run("complete world.npy -o b.las --model joint --pose 0,-1,0,5000,1,0,0,100,0,0,1,0")
    cloud = laspy.read(tmp_path / "b.las")
    np.testing.assert_array_equal(cloud["label"], expected["voxels"][tuple(indices.T)])
    np.testing.assert_allclose(cloud.y - 100, centres[:, 0], atol=2e-3)

    (points + np.float32([0, 0, 1.6, 0])).tofile(tmp_path / "on_ground.bin")
    assert "moved by +1.6 m" in run("complete on_ground.bin -o c.ply --model joint")


def test_a_merged_map_is_rejected():
    sweeps = list(simulate_drive(5, 0, 32, 720, step=8))
    assert _require_single_sweep(sweeps[0].points[:, :3]) == pytest.approx(-1.6, abs=0.15)
    xyz = np.vstack([s.points[:, :3] @ s.pose[:3, :3].T + s.pose[:3, 3] for s in sweeps])
    with pytest.raises(InputError, match="occluded from the sensor position"):
        _require_single_sweep(xyz - sweeps[0].pose[:3, 3])
