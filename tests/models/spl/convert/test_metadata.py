"""Pose conventions, rebinning and the axis order check."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import InputError
from tests.models.spl.capture_files import (
    convert_and_read,
    make_capture_arrays,
    make_counts,
    make_poses,
    read_capture_file,
    run_command,
    save_arrays,
)


def test_pose_flags_normalise_poses_and_query_poses(tmp_path):
    poses = make_poses(3) * [1, -1, -1, 1]
    poses[:, :3, 3] *= 1000
    poses = np.linalg.inv(poses)
    path = save_arrays(
        tmp_path / "a.npz", make_capture_arrays(poses=poses[:2], query_poses=poses[2:])
    )
    flags = ["--axes=vhwb", "--pose-axes=opengl", "--invert-poses", "--pose-units=mm"]
    run_command("convert", path, "-o", tmp_path / "b.npz", *flags)
    header = read_capture_file(tmp_path / "b.npz")[0].header
    actual = np.concatenate([header.poses, header.query_poses])
    np.testing.assert_allclose(actual, make_poses(3), atol=1e-9)


@given(start=st.integers(0, 20), factor=st.integers(1, 5), dtype=st.sampled_from(["u1", "f8"]))
def test_rebinning_preserves_counts_and_ranges(tmp_path_factory, start, factor, dtype):
    histograms = (make_counts((2, 3, 4, 100)) * 15).astype(dtype)
    arrays = make_capture_arrays(histograms=histograms, response=np.ones(7))
    path = save_arrays(tmp_path_factory.mktemp("rebin") / "a.npz", arrays)
    options = {"axes": "vhwb", "bin_range": [start, 100], "merge_bins": factor}
    _, capture, actual = convert_and_read(path, **options)
    input_bins = start + 5 * factor + np.arange(factor)
    np.testing.assert_array_equal(actual[..., 5], histograms[..., input_bins].sum(-1))
    expected = read_capture_file(path)[0].compute_ranges(input_bins.mean())
    np.testing.assert_allclose(capture.compute_ranges(5), expected)
    assert capture.header.response.sum() == 7


@pytest.mark.parametrize("bin_range", [[3], [5, 5], [0.5, 18], [0, 21], [0, float("nan")]])
def test_invalid_bin_range_is_rejected(tmp_path, bin_range):
    path = save_arrays(tmp_path / "a.npz", make_capture_arrays())
    with pytest.raises(InputError, match="--bin-range"):
        convert_and_read(path, axes="vhwb", bin_range=bin_range)


def test_merging_does_not_hide_a_negative_count(tmp_path):
    histograms = np.full((2, 3, 4, 40), 5.0)
    histograms[1, 1, 1, 7] = -1
    path = save_arrays(tmp_path / "a.npz", make_capture_arrays(histograms=histograms))
    with pytest.raises(InputError, match="negative"):
        convert_and_read(path, axes="vhwb", merge_bins=2)


@pytest.mark.parametrize(
    ("axes", "suspect"), [("hwb", None), ("whb", None), ("bwh", "rows"), ("hbw", "columns")]
)
def test_time_axis_declared_as_an_image_axis_is_reported(tmp_path, tiny_simulation, axes, suspect):
    np.save(tmp_path / "a.npy", tiny_simulation.capture["histograms"][0])
    result = convert_and_read(tmp_path / "a.npy", axes=axes, bin_width_s=1e-9, fov_deg=[60])[0]
    inspection = run_command("inspect", tmp_path / "converted.npz").stdout
    for text in (" ".join(result.warnings), inspection):
        assert f"{suspect} may be the time axis" in text if suspect else "time axis" not in text
