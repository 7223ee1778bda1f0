"""Rejection of invalid, corrupt and oversized captures."""

import io
import pickle
import struct
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.errors import InputError, LimitError
from models.spl.capture.header import (
    ARRAY_NAMES,
    DEFAULT_LIMITS,
    check_capture,
    open_bounded_archive,
)
from models.spl.capture.reader import read_capture
from models.spl.convert.converter import convert_capture
from models.spl.convert.options import ConversionOptions
from models.spl.settings import CaptureLimits, ReconstructionSettings
from tests.models.spl.capture_files import (
    SHAPE,
    make_capture_arrays,
    make_counts,
    make_npy_header,
    make_poses,
    read_capture_file,
    run_command,
    save_arrays,
    save_with_member,
)


def replace_element(values, index, value):
    values = values.astype(float)
    values[index] = value
    return values


INVALID_HEADER_CASES = [
    ({"histograms": None}, "`histograms` is missing"),
    ({"histograms": make_counts((12, 20))}, r"`histograms` has shape \(12, 20\)"),
    ({"histograms": make_counts((2, 0, 4, 20))}, "`histograms` has shape"),
    ({"histograms": make_counts((2, 20, 3, 4))}, "`histograms` .* with 4 bins"),
    ({"histograms": make_counts().astype(complex)}, "`histograms` has dtype complex"),
    ({"bin_width_s": None}, "`bin_width_s` is missing"),
    ({"bin_width_s": 750}, "`bin_width_s` is 750.*seconds"),
    ({"bin_width_s": [1e-9, 1e-9]}, "`bin_width_s` has shape"),
    ({"zero_bin": np.nan}, "`zero_bin` contains NaN"),
    ({"zero_bin": 30}, "`zero_bin` is 30"),
    ({"poses": None}, "`poses` is missing"),
    ({"poses": make_poses(3)}, "`poses` has 3 poses and `histograms` has 2 views"),
    ({"poses": make_poses(2)[:, :3]}, "`poses` has shape"),
    ({"poses": make_poses(2).transpose(0, 2, 1)}, r"`poses`\[0\] .* transposed"),
    ({"poses": make_poses(2) * [1.1, 1, 1, 1]}, r"`poses`\[0\] .* scaled"),
    ({"poses": make_poses(2) * [1, -1, 1, 1]}, r"`poses`\[0\] .* reflection"),
    (
        {"poses": replace_element(make_poses(2), (1, 0, 3), np.inf)},
        "`poses` contains NaN or infinity",
    ),
    (
        {"query_poses": replace_element(make_poses(2), (1, 0, 0), 3)},
        r"`query_poses`\[1\] is not a rigid",
    ),
    ({"intrinsics": None}, "`intrinsics` is missing"),
    ({"intrinsics": np.eye(4)}, "`intrinsics` has shape"),
    ({"intrinsics": make_capture_arrays()["intrinsics"].T}, "`intrinsics` must be"),
    ({"distortion": [0.1, 0.2]}, "`distortion` has shape"),
    ({"intrinsics": None, "fov_deg": 200}, "`fov_deg` must be"),
    ({"rays": np.ones((4, 3, 3))}, "`rays` has shape"),
    ({"range_offset": np.zeros((4, 3))}, "`range_offset` has shape"),
    ({"cycles": 0}, "`cycles` is 0"),
    ({"dead_time_s": 11}, "`dead_time_s` is 11.*seconds"),
    ({"response": np.zeros(5)}, "`response` must be a positive pulse"),
    ({"format_version": 2}, "newer echosweep"),
]
INVALID_VALUE_CASES = [
    (
        {"histograms": replace_element(make_counts(), (1, 2, 3, 4), -1).astype("i2")},
        "`histograms` .* negative",
    ),
    (
        {"histograms": replace_element(make_counts(), (1, 2, 3, 4), np.nan)},
        "view 1, row 2, column 3, bin 4",
    ),
    (
        {"histograms": replace_element(make_counts(), (0, 0, 0, 0), np.inf).astype("f2")},
        "`histograms`.*finite",
    ),
    (
        {"histograms": replace_element(make_counts(), (0, 0, 0, 0), 1e20)},
        "`histograms` .* cannot exceed",
    ),
    ({"rays": replace_element(np.ones((3, 4, 3)), (1, 2), 0)}, "`rays` .* row 1, column 2"),
    ({"range_offset": np.full((3, 4), np.inf)}, "`range_offset` contains infinity"),
    ({"range_offset": np.full((3, 4), np.nan)}, "`range_offset` .* every pixel"),
    ({"distortion": [-30, 0, 0, 0]}, "`distortion` .* no ray"),
]


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
@pytest.mark.parametrize(("overrides", "message"), INVALID_HEADER_CASES)
def test_invalid_header_is_rejected(tmp_path, name, overrides, message):
    with pytest.raises(InputError, match=message):
        check_capture(save_arrays(tmp_path / name, make_capture_arrays(**overrides)))


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
@pytest.mark.parametrize(("overrides", "message"), INVALID_VALUE_CASES)
def test_invalid_values_are_rejected(tmp_path, name, overrides, message):
    with pytest.raises(InputError, match=message):
        read_capture_file(save_arrays(tmp_path / name, make_capture_arrays(**overrides)))


class UnpicklingProbe:
    """Creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ARRAY_NAMES)
def test_pickled_capture_array_is_rejected_without_loading(tmp_path, name):
    marker_path = tmp_path / "loaded"
    lens = {"intrinsics": None} if name == "fov_deg" else {}
    path = save_arrays(
        tmp_path / "a.npz",
        make_capture_arrays(**{name: np.array([UnpicklingProbe(marker_path)])}, **lens),
    )
    with pytest.raises(InputError, match=f"`{name}` is a pickled"):
        check_capture(path)
    with pytest.raises(InputError, match=f"`{name}` is a pickled"):
        convert_capture([path], tmp_path / "out.npz", ConversionOptions(axes="vhwb"))
    assert not marker_path.exists()


def test_other_pickles_are_not_loaded(tmp_path):
    marker_path = tmp_path / "loaded"
    _, actual = read_capture_file(
        save_arrays(
            tmp_path / "a.npz", make_capture_arrays(notes=np.array([UnpicklingProbe(marker_path)]))
        )
    )
    np.testing.assert_array_equal(actual, make_counts())
    with pytest.raises(InputError, match="`poses` cannot be read"):
        check_capture(
            save_with_member(
                tmp_path / "b.npz", "poses", pickle.dumps(UnpicklingProbe(marker_path))
            )
        )
    assert not marker_path.exists()


def set_declared_size(path, size):
    """Set the uncompressed size of the last member in the ZIP central directory to `size`."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, size)
    path.write_bytes(data)
    return path


def save_unallocated_dataset(path, name, shape, **options):
    with h5py.File(save_arrays(path, make_capture_arrays(**{name: None})), "a") as file:
        dataset = file.create_dataset(name, shape, "u1", **options)
        if options.get("compression"):
            dataset[(0,) * len(shape)] = 1
    return path


ZEROS = bytes(2**23)
OVERSIZED_CASES = {
    "shape without data": (
        lambda path: save_with_member(path, "histograms", make_npy_header((2, 1000, 1000, 1000))),
        "`histograms` cannot be read .* does not fit",
    ),
    "shape without data, with a matching zip directory": (
        lambda path: set_declared_size(
            save_with_member(
                path, "histograms", make_npy_header((2, 1000, 1000, 1000)) + ZEROS[:20000]
            ),
            2**32 - 2,
        ),
        "`histograms` cannot be read .* does not fit",
    ),
    "negative shape": (
        lambda path: save_with_member(path, "cycles", make_npy_header((-1, -1)) + b"12"),
        "`cycles` cannot be read",
    ),
    "oversized scalar": (
        lambda path: save_with_member(path, "cycles", make_npy_header((2**22,)) + ZEROS),
        "`cycles` has shape",
    ),
    "oversized poses": (
        lambda path: save_with_member(path, "poses", make_npy_header((2**18, 4, 4)) + ZEROS),
        "`poses` has 262,144 poses and the limit",
    ),
    "oversized npy header": (
        lambda path: save_with_member(
            path, "poses", b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**23) + ZEROS
        ),
        "`poses` cannot be read",
    ),
    "bzip2 decompression bomb": (
        lambda path: save_with_member(
            path, "cycles", make_npy_header(()) + ZEROS, zipfile.ZIP_BZIP2
        ),
        "`cycles` is not compressed with deflate",
    ),
    "hdf5 above the bin limit": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "histograms", (2, 2000, 2000, 1000), compression=1
        ),
        "8,000,000,000 bins in total",
    ),
    "hdf5 with one long row": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "histograms", (2, 1, 10**6, 1000), compression=1
        ),
        "bins per pixel row",
    ),
    "hdf5 with many pixels": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "histograms", (2, 4000, 4000, 16), compression=1
        ),
        "32,000,000 rays",
    ),
    "hdf5 never written": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "histograms", (2, 1000, 1000, 1000)
        ),
        "`histograms` was created but never written",
    ),
    "hdf5 chunk far larger than its array": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "cycles", (1,), maxshape=(None,), chunks=(2**31,)
        ),
        "`cycles` has chunks of shape",
    ),
    "hdf5 with a chunk for each bin": (
        lambda path: save_unallocated_dataset(
            path.with_suffix(".h5"), "histograms", (2, 200, 200, 999), chunks=(1,) * 4
        ),
        "`histograms` has 79,920,000 chunks",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED_CASES)
def test_oversized_declarations_are_rejected_in_bounded_memory(tmp_path, case):
    create_file, message = OVERSIZED_CASES[case]
    path = create_file(tmp_path / "a.npz")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            check_capture(path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["max_bytes", "max_bins", "max_rays"])
def test_limits_are_inclusive(tmp_path, limit):
    path = save_arrays(tmp_path / "a.npz", make_capture_arrays())
    size = {"max_bytes": path.stat().st_size, "max_bins": 480, "max_rays": 24}[limit]
    assert check_capture(path, CaptureLimits(**{limit: size})).bin_count == SHAPE[3]
    with pytest.raises(LimitError, match=f"the limit is {size - 1:,}"):
        check_capture(path, CaptureLimits(**{limit: size - 1}))


@pytest.mark.parametrize("reference_type", ["link", "external", "virtual"])
def test_hdf5_references_to_other_files_are_rejected(tmp_path, reference_type):
    other_path = str(save_arrays(tmp_path / "other.h5", make_capture_arrays()))
    path = save_arrays(tmp_path / "a.h5", make_capture_arrays(histograms=None))
    with h5py.File(path, "a") as file:
        if reference_type == "link":
            file["histograms"] = h5py.ExternalLink(other_path, "histograms")
        elif reference_type == "external":
            file.create_dataset("histograms", SHAPE, "u1", external=[(other_path, 0, 480)])
        else:
            layout = h5py.VirtualLayout(SHAPE, "u2")
            layout[:] = h5py.VirtualSource(other_path, "histograms", SHAPE)
            file.create_virtual_dataset("histograms", layout)
    with pytest.raises(InputError, match=r"`histograms` is .* stored in another file"):
        check_capture(path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.mat", b"MATLAB 5.0 MAT-file", "echosweep convert"),
        ("RawDataHistogramMap_frame_0_1.txt", b"0 1 2 3\n", "echosweep convert"),
        ("a.npz", b"PK\x03\x04cut", "corrupt or truncated"),
        ("a.h5", b"\x89HDF\r\n\x1a\ncut", "corrupt or truncated"),
    ],
)
def test_inspect_explains_why_a_file_is_not_a_capture(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        run_command("inspect", tmp_path / name)


@pytest.fixture(scope="module")
def valid_npz(tmp_path_factory):
    return save_arrays(
        tmp_path_factory.mktemp("intact") / "a.npz", make_capture_arrays()
    ).read_bytes()


@given(data=st.data(), truncate=st.booleans())
@settings(max_examples=150)
def test_corrupt_npz_is_rejected_or_read_correctly(valid_npz, data, truncate):
    byte_index, xor_mask = (
        data.draw(st.integers(0, len(valid_npz) - 1)),
        data.draw(st.integers(1, 255)),
    )
    corrupt = valid_npz[:byte_index] + (
        b"" if truncate else bytes([valid_npz[byte_index] ^ xor_mask]) + valid_npz[byte_index + 1 :]
    )
    try:
        archive = open_bounded_archive(io.BytesIO(corrupt), DEFAULT_LIMITS)
        actual = list(read_capture(archive, ReconstructionSettings(), DEFAULT_LIMITS).iter_views())
    except InputError:
        return
    np.testing.assert_array_equal(actual, make_counts())
