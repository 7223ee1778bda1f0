"""Conversion of MATLAB, NumPy and HDF5 histogram cubes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from models.errors import InputError, LimitError
from models.spl.convert.converter import convert_capture
from models.spl.convert.options import ConversionOptions
from models.spl.settings import CaptureLimits
from tests.models.spl.capture_files import (
    format_pose_json,
    format_table,
    make_capture_arrays,
    make_counts,
    make_npy_header,
    make_poses,
    read_capture_file,
    run_command,
    save_arrays,
    save_matlab73,
)

REQUIRED_OPTIONS = {"bin_width_s": 1e-9, "fov_deg": [60]}
WRITERS = {
    "v7.mat": lambda path, variables: savemat(path, variables, do_compression=True),
    "v73.mat": save_matlab73,
    "c.npy": lambda path, variables: np.save(path, variables["cube"].copy("C")),
    "f.npy": lambda path, variables: np.save(path, variables["cube"].copy("F")),
    "other.npz": save_arrays,
    "other.h5": save_arrays,
}


def convert_and_read(directory, *names, **options):
    result = convert_capture(
        [directory / name for name in names], directory / "out.npz", ConversionOptions(**options)
    )
    return result, *read_capture_file(directory / "out.npz")


@pytest.mark.parametrize("name", WRITERS)
@given(axes=st.permutations("vhwb"), dtype=st.sampled_from(["u1", "i4", "f4", "f8"]))
def test_any_axis_order_yields_the_same_capture(tmp_path_factory, name, axes, dtype):
    directory = tmp_path_factory.mktemp("cube")
    cube = make_counts().transpose(["vhwb".index(letter) for letter in axes]).astype(dtype)
    WRITERS[name](directory / name, {"cube": cube, "gain": np.ones((3, 4))})
    np.save(directory / "poses.npy", make_poses(2))
    result, _, actual = convert_and_read(
        directory, name, axes="".join(axes), poses=directory / "poses.npy", **REQUIRED_OPTIONS
    )
    np.testing.assert_array_equal(actual, make_counts())
    assert result.header.dtype == "uint16"


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
@pytest.mark.parametrize("view_count", [1, 3, 4])
def test_matlab_variables_with_capture_array_names_are_preserved(tmp_path, name, view_count):
    expected, offset = make_counts((view_count, 3, 4, 20)), np.arange(12).reshape(3, 4) / 100
    variables = make_capture_arrays(
        histograms=None, range_offset=offset, cycles=900, response=[1, 3, 2]
    )
    # In MATLAB the view axis is usually last, and a trailing singleton axis is dropped.
    variables |= {
        "h": np.moveaxis(expected, 0, 3).squeeze(),
        "poses": np.dstack(make_poses(view_count)).squeeze(),
    }
    WRITERS[name](tmp_path / name, variables)
    _, capture, actual = convert_and_read(
        tmp_path, name, axes="rows,columns,bins,views", zero_bin=1
    )
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(capture.header.poses, make_poses(view_count), atol=1e-12)
    np.testing.assert_array_equal(capture.header.intrinsics, make_capture_arrays()["intrinsics"])
    np.testing.assert_array_equal(capture.range_offset, offset)
    assert (capture.header.cycles, capture.header.zero_bin) == (900, 1)
    assert capture.header.response.tolist() == [1, 3, 2]


@pytest.mark.parametrize(("last_count", "dtype"), [(70_000, "uint32"), (0.5, "float32")])
def test_dtype_is_widened_to_represent_all_counts(tmp_path, last_count, dtype):
    expected = make_counts().astype(float)
    expected[-1, -1, -1, -1] = last_count
    for view in (0, 1):
        savemat(tmp_path / f"{view}.mat", {"cube": expected[view], "poses": make_poses(2)[view]})
    result, capture, actual = convert_and_read(
        tmp_path, "0.mat", "1.mat", axes="yxt", **REQUIRED_OPTIONS
    )
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(capture.header.poses, make_poses(2), atol=1e-12)
    assert result.header.dtype == capture.header.dtype == dtype


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", format_table(make_poses(3).reshape(12, 4))),
        ("p.txt", format_table(make_poses(3)[:, :3].reshape(3, 12))),
        ("p.csv", format_table(make_poses(3).reshape(3, 16), ",")),
        ("p.json", format_pose_json(["view1", "view2", "view10"], make_poses(3))),
    ],
)
def test_directory_files_are_sorted_in_natural_order(tmp_path, name, text):
    expected = make_counts((3, 3, 4, 20))
    for view, number in enumerate((1, 2, 10)):
        np.save(tmp_path / f"view{number}.npy", expected[view])
    (tmp_path / name).write_text(text)
    _, capture, actual = convert_and_read(
        tmp_path, ".", axes="hwb", poses=tmp_path / name, **REQUIRED_OPTIONS
    )
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(capture.header.poses, make_poses(3), atol=1e-12)


def test_command_forwards_its_flags(tmp_path):
    np.save(tmp_path / "a.npy", make_counts()[0].transpose(2, 0, 1))
    np.save(tmp_path / "q.npy", make_poses(2))
    flags = "--axes bins,rows,columns --bin-width-s 8e-11 --zero-bin -3.5 --cycles 1e6"
    flags += " --dead-time-s 2e-8 --intrinsics 5,6,1.5,1 --distortion -0.1,0.01,0,0"
    output_path = tmp_path / "new/a.h5"
    run_command(
        "convert",
        tmp_path / "a.npy",
        "-o",
        output_path,
        "--query-poses",
        tmp_path / "q.npy",
        *flags.split(),
    )
    capture, actual = read_capture_file(output_path)
    header = capture.header
    np.testing.assert_array_equal(actual, make_counts()[:1])
    assert (header.bin_width_s, header.zero_bin, header.cycles) == (8e-11, -3.5, 1e6)
    assert (header.format, header.dead_time_s, len(header.query_poses)) == ("hdf5", 2e-8, 2)
    assert header.intrinsics.tolist() == [[5, 0, 1.5], [0, 6, 1], [0, 0, 1]]
    assert header.distortion.tolist() == [-0.1, 0.01, 0, 0, 0]


VIEW = make_counts()[0].astype(float)


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"a": VIEW}, {"axes": None}, r"`a` has shape \(3, 4, 20\).*--axes"),
        ({"a": VIEW}, {"axes": "hhb"}, "once each"),
        ({"a": VIEW}, {"axes": "vhwb"}, "names 4 axes"),
        ({"a": VIEW}, {"axes": "hbw"}, "with 4 bins"),
        ({"a": VIEW}, {"bin_width_s": None}, "--bin-width-s"),
        ({"a": VIEW}, {"fov_deg": None}, "--intrinsics"),
        ({"a": VIEW}, {"variable": "b"}, "--variable.*'a'"),
        ({"a": VIEW, "b": VIEW}, {}, "--variable.*'a'.*'b'"),
        ({"a": {"inner": VIEW}}, {}, "Structs are not supported"),
        ({"a": VIEW + 1j}, {}, "`a` is complex"),
        ({"a": VIEW - 1}, {}, r"a\.mat.*negative"),
        ({"a": VIEW * np.nan}, {}, r"a\.mat.*finite"),
        ({"a": make_counts()}, {"axes": "vhwb"}, "2 views.*--poses"),
        ({"a": VIEW, "poses": 2 * np.eye(4)}, {}, "not a rigid transform"),
    ],
)
def test_invalid_input_is_rejected_and_existing_output_is_preserved(
    tmp_path, variables, options, message
):
    savemat(tmp_path / "a.mat", variables)
    (tmp_path / "out.npz").write_text("earlier")
    with pytest.raises(InputError, match=message):
        convert_and_read(tmp_path, "a.mat", **REQUIRED_OPTIONS | {"axes": "hwb"} | options)
    assert (tmp_path / "out.npz").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat", "c.npy"])
@pytest.mark.parametrize("truncated_length", [0, 10, 130, 200, -30])
def test_truncated_cube_is_rejected(tmp_path, name, truncated_length):
    WRITERS[name](tmp_path / name, {"cube": VIEW})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:truncated_length])
    with pytest.raises(InputError, match=name):
        convert_and_read(tmp_path, name, axes="hwb", **REQUIRED_OPTIONS)


def test_sizes_are_checked_before_counts_are_read(tmp_path):
    (tmp_path / "a.npy").write_bytes(make_npy_header((10**5, 10**5, 10**3)))
    with pytest.raises(InputError, match="does not fit"):
        convert_and_read(tmp_path, "a.npy", axes="hwb", **REQUIRED_OPTIONS)
    savemat(tmp_path / "a.mat", {"a": -VIEW})
    with pytest.raises(LimitError, match="240 bins in total"):
        options = ConversionOptions(axes="hwb", **REQUIRED_OPTIONS)
        convert_capture(
            [tmp_path / "a.mat"], tmp_path / "b.npz", options, CaptureLimits(max_bins=100)
        )


def test_input_file_is_not_overwritten(tmp_path):
    save_arrays(tmp_path / "out.npz", {"cube": VIEW})
    with pytest.raises(InputError, match="is an input"):
        convert_and_read(tmp_path, "out.npz", axes="hwb", **REQUIRED_OPTIONS)
