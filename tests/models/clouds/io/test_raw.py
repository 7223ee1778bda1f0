import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.clouds.io.reader import read_cloud
from models.errors import InputError
from tests.models.clouds.samples import (
    assert_sweep_matches,
    encode_npy,
    make_street_points,
    preprocess_bytes,
)


def make_table(column_count, count=3840):
    """Return `count` rows. The default size is divisible by 3, 4, 5 and 6 columns."""
    points = make_street_points(32)[:count]
    ring, time = np.arange(count) % 32, np.linspace(0, 0.1, count)
    return np.column_stack([points, ring, time])[:, :column_count].astype("f4")


@given(st.integers(3, 6), st.integers(60, 3840), st.booleans(), st.sampled_from(["f4", "f8"]))
def test_layout_is_detected_from_values(column_count, count, shuffled, dtype):
    rows = make_table(column_count, count)
    if shuffled:
        rows = np.random.default_rng(count).permutation(rows)
    cloud = read_cloud(rows.astype(dtype).tobytes())
    np.testing.assert_array_equal(np.column_stack(list(cloud.fields.values())), rows)


@pytest.mark.parametrize("count", range(13))
def test_very_small_kitti_scan_is_read(count):
    assert len(read_cloud(make_street_points()[::97][:count].tobytes())) == count


@pytest.mark.parametrize("filler", [0, np.nan])
@pytest.mark.parametrize("rows", [np.s_[::2], np.s_[:3820], np.s_[:]])
def test_layout_is_detected_despite_filler(filler, rows):
    points = make_table(4)
    points[rows] = filler
    assert len(read_cloud(points.tobytes())) == 3840


@pytest.mark.parametrize("column_count", [4, 5])
def test_interleaved_scanners_do_not_double_period(column_count):
    rows = make_table(column_count)
    rows[:, 0] = np.abs(rows[:, 0]) * np.tile([1, -1], 1920)
    assert len(read_cloud(rows.tobytes())) == 3840


def test_pcl_padding_does_not_double_point_count():
    rows = np.zeros((3840, 8), "f4")
    rows[:, :3], rows[:, 3], rows[:, 4] = make_table(3), 1, make_table(4)[:, 3]
    assert_sweep_matches(preprocess_bytes(rows.tobytes(), intensity_field="column5"), make_table(4))
    requested = preprocess_bytes(rows.tobytes(), columns="x,y,z,_,intensity,_,_,_")
    assert_sweep_matches(requested, make_table(4))
    assert not requested.warnings


@pytest.mark.parametrize(
    ("column_count", "removed_bytes"), [(4, 3), (4, 4), (4, 12), (5, 16), (3, 16)]
)
def test_truncated_file_is_rejected_even_if_another_layout_divides_it(column_count, removed_bytes):
    data = make_table(column_count).tobytes()[:-removed_bytes]
    with pytest.raises(
        InputError, match=f"{column_count} float32 columns.*{len(data):,} bytes.*trunc"
    ):
        read_cloud(data)


def test_identically_distributed_columns_require_columns_option():
    data = np.random.default_rng(0).normal(size=6000).astype("f4").tobytes()
    with pytest.raises(InputError, match=r"ambiguous.*fits 3 or 4 or 5.*columns="):
        read_cloud(data)
    assert len(preprocess_bytes(data, columns=5).xyz) == 1200


def test_columns_option_accepts_mixed_types_in_any_order():
    points = make_table(4)
    rows = np.rec.fromarrays([np.arange(3840, dtype="u2"), *points.T[::-1]])
    assert_sweep_matches(
        preprocess_bytes(rows.tobytes(), columns="ring:u2,intensity,z,y,x"), points
    )


@pytest.mark.parametrize(
    ("column_count", "requested"), [(5, 4), (4, 5), (4, 3), (3, 4), (6, 4), (4, 6)]
)
def test_requested_column_count_is_checked_against_values(column_count, requested):
    with pytest.raises(InputError, match=f"period of {column_count}: set columns={column_count}"):
        preprocess_bytes(make_table(column_count).tobytes(), columns=requested)
    assert (
        len(preprocess_bytes(make_table(column_count).tobytes(), columns=column_count).xyz) == 3840
    )


@pytest.mark.parametrize("rows", [make_table(4).astype("f8"), make_table(4).astype("f8") * 1.1])
def test_requested_dtype_is_checked_against_values(rows):
    with pytest.raises(InputError, match=r"columns=x"):
        preprocess_bytes(rows.tobytes(), columns=4)
    assert len(preprocess_bytes(rows.tobytes(), columns="x:f8,y:f8,z:f8,i:f8").xyz) == 3840


def test_packed_driver_records_require_column_types():
    *floats, ring, time = make_table(6).T
    data = np.rec.fromarrays([*floats, ring.astype("u2"), time]).tobytes()
    with pytest.raises(InputError, match="specify each column and its type"):
        read_cloud(data)
    assert_sweep_matches(
        preprocess_bytes(data, columns="x,y,z,intensity,ring:u2,time"), make_table(4)
    )


@pytest.mark.parametrize(
    ("fourth", "content"),
    [
        (make_table(6)[:, 5], "timestamps"),
        ((make_table(4)[:, 3] * 9999).astype("u4").view("f4"), "packed bytes"),
    ],
)
def test_implausible_fourth_column_is_not_intensity(fourth, content):
    sweep = preprocess_bytes(np.column_stack([make_table(3), fourth]).tobytes())
    assert sweep.intensity is None and content in sweep.warnings[0]


@pytest.mark.parametrize("encode", [np.ndarray.tobytes, encode_npy])
def test_column_before_x_is_rejected(encode):
    data = encode(np.roll(make_street_points(), 1, axis=1))
    with pytest.raises(InputError, match="x is in the second column"):
        read_cloud(data)
    assert_sweep_matches(preprocess_bytes(data, columns="intensity,x,y,z"), make_street_points())


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        (b"PK\x03\x04", "zip"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (b"#ROSBAG ", "bag"),
        (b"CCB24\0\0\0", "CloudCompare"),
        (pickle.dumps(make_table(4))[:48], "pickle"),
    ],
)
def test_unsupported_format_signature_is_rejected(signature, message):
    with pytest.raises(InputError, match=message):
        read_cloud(signature.ljust(48) + make_table(4).tobytes())


def test_random_bytes_are_rejected():
    with pytest.raises(InputError, match="do not decode as"):
        read_cloud(np.random.default_rng(0).bytes(4800))
