"""Conversion of TransientNeRF scenes and TMF882x measurements."""

import json
from fractions import Fraction

import h5py
import numpy as np
import pytest
import torch

from models.errors import InputError
from tests.models.spl.capture_files import convert_and_read, make_counts, make_poses

HISTOGRAMS = make_counts()
OPENGL_POSES = make_poses(2) * [1, -1, -1, 1]


def write_transforms(path):
    frames = [
        {"file_path": f"./train/r_{number}", "transform_matrix": pose.tolist()}
        for number, pose in zip((12, 3), OPENGL_POSES, strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"camera_angle_x": np.pi / 2, "frames": frames}))
    return path


@pytest.fixture
def simulated_scene(tmp_path):
    (tmp_path / "train").mkdir()
    for number, view in zip(("012", "003"), HISTOGRAMS, strict=True):
        with h5py.File(tmp_path / f"train/train_{number}.h5", "w") as file:
            file["data"] = (
                view[..., None] * np.float32([0.5, 0.25, 0.25, 9]) - 0.01 * (view == 0)[..., None]
            )
    return write_transforms(tmp_path / "transforms_train_v2.json")


@pytest.fixture
def captured_scene(tmp_path):
    views = torch.from_numpy(HISTOGRAMS.astype(np.float32))
    torch.save(views[0].to_sparse(), tmp_path / "transient012.pt")
    torch.save(views[1].clone(), tmp_path / "transient003.pt")
    return write_transforms(tmp_path / "final_cams/two_views/transforms_train.json")


def test_simulated_scene_round_trips(simulated_scene):
    _, capture, actual = convert_and_read(simulated_scene, query_poses=simulated_scene)
    np.testing.assert_array_equal(actual, HISTOGRAMS)
    np.testing.assert_allclose(capture.header.poses, make_poses(2), atol=1e-12)
    np.testing.assert_allclose(capture.header.query_poses, make_poses(2), atol=1e-12)
    assert capture.header.intrinsics[0, 0] == pytest.approx(2)
    assert capture.header.bin_metres == pytest.approx(0.005)


def test_captured_scene_round_trips_with_calibrated_rays(captured_scene, tmp_path):
    result, _, actual = convert_and_read(captured_scene)
    np.testing.assert_array_equal(actual, HISTOGRAMS)
    assert "--rays and --zero-bin" in result.warnings[0]
    rays = np.tile([0.6, 0, -0.8], (3, 4, 1))
    np.save(tmp_path / "rays.npy", rays)
    capture = convert_and_read(captured_scene, rays=tmp_path / "rays.npy")[1]
    expected = OPENGL_POSES[0, :3, :3] @ rays[0, 0]
    np.testing.assert_allclose(capture.header.poses[0, :3, :3] @ capture.rays[0, 0], expected)
    assert capture.header.bin_width_s == 4e-12


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), r"frames\[1\] does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "corrupt or truncated"),
        (lambda path: torch.save(Fraction(1, 2), path), "one real tensor"),
        (lambda path: torch.save(torch.ones(3, 4, 21), path), "the first view has"),
    ],
    ids=["missing", "truncated", "object", "shape"],
)
def test_invalid_torch_view_is_rejected(captured_scene, tmp_path, corrupt_file, message):
    corrupt_file(tmp_path / "transient003.pt")
    with pytest.raises(InputError, match=message):
        convert_and_read(captured_scene)


def test_truncated_hdf5_view_is_rejected(simulated_scene, tmp_path):
    path = tmp_path / "train/train_003.h5"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"train_003\.h5.*corrupt or truncated"):
        convert_and_read(simulated_scene)


def test_tmf882x_measurements_round_trip(tmp_path):
    expected = make_counts((2, 3, 3, 128))
    measurements = [
        {"hists": view.reshape(9, 128).tolist(), "pose": pose.tolist(), "distances": [{}]}
        for view, pose in zip(expected, make_poses(2), strict=True)
    ]
    (tmp_path / "a.json").write_text(json.dumps(measurements))
    result, capture, actual = convert_and_read(tmp_path / "a.json", zero_bin=12.53)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(capture.header.poses, make_poses(2), atol=1e-12)
    assert (capture.header.bin_width_s, capture.header.zero_bin) == (9.1e-11, 12.53)
    assert "assumed --fov-deg 33,34 for this format" in result.warnings


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"counts": list(range(50_000))}), "is JSON, but neither"),
        ('[{"hists": [1, 2', "not valid JSON"),
        ('[{"hists": [1, 2]}, {"hists": [1, 2, 3]}]', "measurement 1 requires `hists`"),
        ('[{"hists": [1, 2]}, 7]', "measurement 1 requires `hists`"),
        (json.dumps([{"hists": [[1] * 128] * 10}]), r"shape \(10, 128\)"),
        (json.dumps([{"hists": [None] * 128}]), "must be finite"),
        ('{"frames": [{"transform_matrix": 3}]}', r"frames\[0\] requires"),
    ],
    ids=range(7),
)
def test_invalid_json_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        convert_and_read(tmp_path / name)
