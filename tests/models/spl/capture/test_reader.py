"""Reading valid captures: storage layouts, poses, lenses and `echosweep inspect`."""

import io
import json
import math
import tracemalloc
from dataclasses import replace
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.spl.capture import blocks
from models.spl.capture.archive import wrap_array
from models.spl.capture.header import DEFAULT_LIMITS, open_bounded_archive
from models.spl.capture.rays import compute_pixel_rays
from models.spl.capture.reader import open_capture, read_capture
from models.spl.settings import ReconstructionSettings
from tests.models.spl.capture_files import (
    SHAPE,
    make_capture_arrays,
    make_counts,
    make_poses,
    read_capture_file,
    run_command,
    save_arrays,
)

shapes = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5), st.integers(16, 19))
slab_sizes = st.sampled_from([24, 200, 700, 3000, 2**26])


@given(
    shape=shapes,
    dtype=st.sampled_from(["u1", "<u2", ">u2", "i8", "f2", "f4", ">f8"]),
    storage=st.sampled_from(["c", "fortran", "hdf5", "chunked"]),
    max_slab_bytes=slab_sizes,
    data=st.data(),
)
@settings(max_examples=60)
def test_all_storage_layouts_yield_equal_views(
    tmp_path_factory, shape, dtype, storage, max_slab_bytes, data
):
    expected = make_counts(shape)
    stored = expected.astype(dtype, order="F" if storage == "fortran" else "C")
    path = tmp_path_factory.mktemp("stored") / ("a.npz" if storage in ("c", "fortran") else "a.h5")
    options = {}
    if storage == "chunked":
        options = {"chunks": tuple(data.draw(st.integers(1, n)) for n in shape), "compression": 1}
    save_arrays(path, make_capture_arrays(histograms=stored, poses=make_poses(shape[0])), **options)
    with mock.patch.object(blocks, "MAX_SLAB_BYTES", max_slab_bytes):
        _, actual = read_capture_file(path)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)


@given(shape=shapes, axes=st.permutations("vhwb"), max_slab_bytes=slab_sizes)
@settings(max_examples=60)
def test_any_axis_order_is_read_once_and_yielded_in_view_order(shape, axes, max_slab_bytes):
    expected = make_counts(shape)
    stored = wrap_array(expected.transpose(["vhwb".index(letter) for letter in axes]), "cube")
    spy = mock.Mock(side_effect=stored.read_slab)
    with mock.patch.object(blocks, "MAX_SLAB_BYTES", max_slab_bytes):
        actual = list(blocks.read_blocks(replace(stored, read_slab=spy), "".join(axes)))
    for view, rows, values in actual:
        np.testing.assert_array_equal(values, expected[view, rows])
    np.testing.assert_array_equal(np.concatenate([v for *_, v in actual]).reshape(shape), expected)
    sizes = [math.prod(s.stop - s.start for s in call.args[0]) for call in spy.call_args_list]
    assert sum(sizes) == expected.size


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data

    def readinto(self, buffer):
        self.bytes_read += len(buffer)
        return super().readinto(buffer)


@pytest.mark.parametrize("storage", ["C", "F", "chunks across views"])
def test_reading_uses_one_pass_and_bounded_memory(tmp_path, monkeypatch, storage):
    expected = make_counts((32, 16, 16, 256))
    capture_arrays = make_capture_arrays(
        histograms=expected.copy("F" if storage == "F" else "C"), poses=make_poses(32)
    )
    path = tmp_path / ("a.npz" if len(storage) == 1 else "a.h5")
    save_arrays(path, capture_arrays, chunks=(32, 4, 4, 64), compression=1)
    monkeypatch.setattr(blocks, "MAX_SLAB_BYTES", 2**17)
    file = CountingFile(path.read_bytes())
    capture = read_capture(
        open_bounded_archive(file, DEFAULT_LIMITS), ReconstructionSettings(), DEFAULT_LIMITS
    )
    tracemalloc.start()
    total = sum(int(view.sum()) for view in capture.iter_views())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == expected.sum()
    assert file.bytes_read < 1.3 * path.stat().st_size
    assert peak_bytes < expected.nbytes / 2


def test_single_view_defaults_produce_warnings(tmp_path):
    single_view = make_capture_arrays(
        histograms=make_counts()[0], poses=None, zero_bin=None, cycle=100
    )
    capture, actual = read_capture_file(save_arrays(tmp_path / "a.npz", single_view))
    np.testing.assert_array_equal(actual, make_counts()[:1])
    np.testing.assert_array_equal(capture.header.poses, np.eye(4)[None])
    warnings = " ".join(capture.header.warnings)
    assert "`poses` is missing" in warnings and "`zero_bin` is missing" in warnings
    assert "did you mean `cycles`" in warnings


def test_settings_override_scalars_in_hdf5_attributes(tmp_path):
    path = save_arrays(tmp_path / "a.h5", make_capture_arrays(bin_width_s=None))
    with h5py.File(path, "a") as file:
        file.attrs.update(bin_width_s=[[2e-9]], cycles=500, dead_time_s=1e-8, author="someone")
    header = read_capture_file(path)[0].header
    assert (header.bin_width_s, header.cycles, header.dead_time_s) == (2e-9, 500, 1e-8)
    header = read_capture_file(path, ReconstructionSettings(cycles=900, dead_time_s=0))[0].header
    assert (header.cycles, header.dead_time_s) == (900, 0)


@pytest.mark.parametrize("axes", ["opencv", "opengl"])
@pytest.mark.parametrize("invert", [False, True])
def test_settings_normalise_each_pose_convention(tmp_path, axes, invert):
    expected = make_poses(3)
    stored_poses = expected * [1, -1, -1, 1] if axes == "opengl" else expected
    stored_poses = (np.linalg.inv(stored_poses) if invert else stored_poses).round(4)
    path = save_arrays(
        tmp_path / "a.npz", make_capture_arrays(poses=stored_poses[:2], query_poses=stored_poses[2])
    )
    header = read_capture_file(path, ReconstructionSettings(pose_axes=axes, invert_poses=invert))[
        0
    ].header
    actual = np.concatenate([header.poses, header.query_poses])
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.testing.assert_allclose(np.linalg.det(actual), 1, atol=1e-12)


def test_dead_pixels_are_zeroed_and_offsets_are_subtracted(tmp_path):
    offset, histograms = np.full(SHAPE[1:3], 0.25), make_counts().astype(float)
    offset[1, 2] = histograms[0, 1, 2, 5] = np.nan
    capture, actual = read_capture_file(
        save_arrays(
            tmp_path / "a.npz", make_capture_arrays(histograms=histograms, range_offset=offset)
        )
    )
    assert np.argwhere(capture.dead_pixel_mask).tolist() == [[1, 2]]
    np.testing.assert_array_equal(actual, make_counts() * ~capture.dead_pixel_mask[..., None])
    expected = np.where(capture.dead_pixel_mask, np.nan, 10 * 0.149896229 - 0.25)
    np.testing.assert_allclose(capture.compute_ranges(np.full(SHAPE[1:3], 12.5)), expected)


def project_rays(rays, matrix, distortion):
    k1, k2, p1, p2, k3 = distortion
    x, y = rays[..., 0] / rays[..., 2], rays[..., 1] / rays[..., 2]
    r2 = x**2 + y**2
    radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x**2)
    distorted_y = y * radial + p1 * (r2 + 2 * y**2) + 2 * p2 * x * y
    return (np.stack([distorted_x, distorted_y, np.ones_like(x)], -1) @ matrix.T)[..., [1, 0]]


@given(
    focal=st.floats(14, 200),
    skew=st.floats(-0.3, 0.3),
    k1=st.floats(-0.27, 0.3),
    k2=st.floats(0.05, 0.1),
    tangential=st.tuples(st.floats(-0.003, 0.003), st.floats(-0.003, 0.003)),
    k3=st.floats(0, 0.01),
)
def test_rays_reproject_to_their_pixels(focal, skew, k1, k2, tangential, k3):
    matrix = np.array([[focal, skew, 16.2], [0, 1.02 * focal, 11.1], [0, 0, 1]])
    distortion = np.array([k1, k2, *tangential, k3])
    rays = compute_pixel_rays(matrix, distortion, 24, 32)
    np.testing.assert_allclose(np.linalg.norm(rays, axis=-1), 1)
    pixels = np.moveaxis(np.indices((24, 32)), 0, -1)
    np.testing.assert_allclose(project_rays(rays, matrix, distortion), pixels, atol=1e-5)


def test_pixels_beyond_the_maximum_distortion_radius_are_dead(tmp_path):
    matrix = np.array([[20, 0, 15.5], [0, 20, 11.5], [0, 0, 1]])
    capture_arrays = make_capture_arrays(
        histograms=make_counts((2, 24, 32, 16)), intrinsics=matrix, distortion=[-0.2, 0, 0, 0]
    )
    capture, _ = read_capture_file(save_arrays(tmp_path / "a.npz", capture_arrays))
    row, column = np.indices((24, 32))
    max_radius = 2 / 3 * math.sqrt(1 / 0.6)  # The maximum of r − 0.2 r³.
    np.testing.assert_array_equal(
        capture.dead_pixel_mask, np.hypot(row - 11.5, column - 15.5) / 20 > max_radius
    )
    assert np.isfinite(capture.rays).all() and "no ray" in capture.header.warnings[0]


def test_field_of_view_spans_the_outer_pixel_edges(tmp_path):
    capture, _ = read_capture_file(
        save_arrays(tmp_path / "a.npz", make_capture_arrays(intrinsics=None, fov_deg=90))
    )
    slopes = capture.rays[..., :2] / capture.rays[..., 2:]
    np.testing.assert_allclose(slopes[0, 0], [-0.75, -0.5])


def test_explicit_rays_are_normalised(tmp_path):
    rays = np.random.default_rng(0).normal(size=(*SHAPE[1:3], 3))
    capture, _ = read_capture_file(
        save_arrays(
            tmp_path / "a.npz", make_capture_arrays(intrinsics=None, rays=np.asfortranarray(rays))
        )
    )
    np.testing.assert_allclose(capture.rays * np.linalg.norm(rays, axis=-1, keepdims=True), rays)


def test_inspect_reports_the_specified_field_of_view(tmp_path):
    capture_arrays = make_capture_arrays(
        histograms=np.ones((SHAPE[0], 24, 32, 16)), intrinsics=None, fov_deg=[70, 50]
    )
    report = json.loads(
        run_command("inspect", save_arrays(tmp_path / "a.npz", capture_arrays), "--json").stdout
    )
    assert report["field_of_view_deg"] == pytest.approx([70, 50], abs=0.11)


def test_inspect_reports_photon_statistics(tmp_path):
    histograms = np.zeros(SHAPE, np.uint8)
    histograms[0, ..., 12] = 200
    path = save_arrays(tmp_path / "a.npz", make_capture_arrays(histograms=histograms, cycles=100))
    report = json.loads(run_command("inspect", path, "--json").stdout)
    assert [report[name] for name in ("views", "rows", "columns", "bins")] == list(SHAPE)
    assert report["strongest_echo_metres"] == pytest.approx(9.5 * 0.1499, abs=1e-3)
    assert "the first is view 1" in report["warnings"][0]
    assert "more than `cycles`" in report["warnings"][1]
    assert "median 100" in " ".join(run_command("inspect", path).stdout.split())


def test_real_mannequin_capture_has_the_expected_screen_range(data_directory):
    with open_capture(data_directory / "spl/real/mannequin.npz") as capture:
        (view,) = capture.iter_views()
        screen_ranges = capture.compute_ranges(
            np.full(view.shape[:2], view.sum(axis=(0, 1)).argmax())
        )
    assert np.median(screen_ranges) == pytest.approx(5.176, abs=0.05)
