"""Generation of scene-completion targets, and the `voxelize` command."""

import shutil

import numpy as np
import pytest

from models.datasets.completion.targets import PosedSweep, TargetPlan, build_target_volumes
from models.datasets.completion.voxel_io import read_mask, write_volumes
from models.datasets.semantic_kitti import find_frames, read_poses
from models.datasets.synthetic.street import build_street, simulate_drive
from models.errors import InputError
from models.geometry.completion_grid import GRID_SHAPE
from tests.models.datasets.ground_truth import measure_agreement
from tests.models.training.runs import create_run


def read_volumes(frame):
    masks = {name: read_mask(frame.get_voxel_path(name)) for name in ("bin", "invalid", "occluded")}
    return masks | {"label": np.fromfile(frame.get_voxel_path("label"), "<u2").reshape(GRID_SHAPE)}


def test_targets_agree_with_the_known_scene():
    drive = list(simulate_drive(8, seed=3, columns=720, step=5))[1:]  # Pose 0 has no rotation.
    volumes = build_target_volumes(
        [PosedSweep.from_points(sweep.points[:, :3], sweep.labels, sweep.pose) for sweep in drive]
    )
    fractions = measure_agreement(volumes, build_street(3, 40), drive[0].pose, 3000)
    assert fractions.pop("occluded voxels are not visible") > 0.8
    assert fractions.pop("visible voxels are valid") > 0.9
    assert min(fractions.values()) > 0.95, fractions
    assert (volumes["label"] > 0).sum() > 3 * volumes["bin"].sum()
    assert volumes["label"][volumes["bin"]].all()
    assert volumes["occluded"][volumes["invalid"]].all()


def test_a_voxel_takes_its_most_frequent_label_and_is_invalid_with_none():
    xyz = np.array([[10.1, 0.1, 0.1]] * 6 + [[20.1, 5.1, 0.1]])
    volumes = build_target_volumes(
        [PosedSweep.from_points(xyz, np.array([70, 50 | 9 << 16, 50, 0, 0, 0, 0]), np.eye(4))]
    )
    assert np.argwhere(volumes["bin"]).tolist() == [[50, 128, 10], [100, 153, 10]]
    assert volumes["label"][volumes["bin"]].tolist() == [50, 0]
    assert volumes["invalid"][volumes["bin"]].tolist() == [False, True]


def test_the_official_files_are_reproduced(kitti, tmp_path, run):
    assert "Wrote 2 targets" in run(f"voxelize {kitti} -o out")
    pairs = zip(find_frames([kitti])[::5], find_frames([kitti], tmp_path / "out")[::5], strict=True)
    for official, generated in pairs:
        expected, volumes = read_mask(official.get_voxel_path("bin")), read_volumes(generated)
        expected, actual = expected[..., 1:], volumes["bin"][..., :-1]
        assert (expected & actual).sum() / (expected | actual).sum() > 0.95
        invalid = read_mask(official.get_voxel_path("invalid"))[..., 1:]
        assert (invalid == volumes["invalid"][..., :-1]).mean() > 0.8


def test_training_detects_the_z_offset_of_the_first_release(dataset, voxel_root, tmp_path):
    shifted_root = shutil.copytree(voxel_root, tmp_path / "shifted_root")
    frame = find_frames([dataset], shifted_root)[0]
    volumes = read_volumes(frame)
    write_volumes(frame, {name: np.roll(volume, 1, axis=2) for name, volume in volumes.items()})
    for voxels in (voxel_root, shifted_root):
        training_run = create_run(
            dataset, tmp_path / "run", voxel_root=voxels, completion=True, completion_crop=64
        )
        assert any("one voxel too high" in note for note in training_run.messages) == (
            voxels == shifted_root
        )
        for sample in (training_run.sampler.sample_batch(number)[0] for number in range(5)):
            crop = sample.crop
            actual = crop.target[tuple(crop.voxel_indices.T)]
            assert (actual == sample.labels[crop.point_indices] + 1).float().mean() > 0.85

    write_volumes(frame, {name: volume[:, ::-1] for name, volume in volumes.items()})
    with pytest.raises(InputError, match=r"contains only \d+% of the points"):
        create_run(dataset, tmp_path / "run", voxel_root=shifted_root, completion=True)


def test_voxel_files_are_replaced_only_with_overwrite(dataset, tmp_path, run):
    data = shutil.copytree(dataset / "sequences/00", tmp_path / "data")
    assert "Wrote 2 targets" in run("voxelize data --every 2")
    assert "Wrote 1 targets under data, and kept 2" in run("voxelize data --every 1")
    (data / "voxels/000000.label").unlink()
    assert "--overwrite" in run("voxelize data", fails=True)
    assert "Wrote 1 targets" in run("voxelize data --overwrite")
    (data / "poses.txt").unlink()
    assert "no poses.txt" in run("voxelize data", fails=True)


def test_poses_in_a_camera_frame_are_converted_to_the_sensor_frame(dataset, tmp_path):
    data = shutil.copytree(dataset / "sequences/00", tmp_path / "data")
    frames = find_frames([data])
    poses = read_poses(frames)
    to_camera = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
    np.savetxt(data / "poses.txt", (to_camera @ poses @ np.linalg.inv(to_camera)).reshape(3, 16))
    (data / "calib.txt").write_text(f"P0: 1 2\r\nTr: {' '.join(map(str, to_camera[:3].flat))}\r\n")
    np.testing.assert_allclose(read_poses(frames), poses, atol=1e-9)

    (data / "calib.txt").write_text("P0: 1 2\n")
    with pytest.raises(InputError, match="no `Tr:` line"):
        read_poses(frames)
    (data / "calib.txt").unlink()
    with pytest.raises(InputError, match="as camera poses do"):
        TargetPlan.from_frames(frames, 5, False)
    np.savetxt(data / "poses.txt", np.ones((3, 7)))
    with pytest.raises(InputError, match="12 numbers"):
        read_poses(frames)
    np.savetxt(data / "poses.txt", poses[:2, :3].reshape(2, 12))
    with pytest.raises(InputError, match="2 poses for 3 scans"):
        read_poses(frames)
