import io
import struct

import lzf
import numpy as np
import plyfile
import pytest

from models.clouds.io.reader import read_cloud
from models.errors import InputError
from tests.models.clouds import samples
from tests.models.clouds.samples import (
    ENCODERS,
    assert_sweep_matches,
    make_records,
    make_street_points,
    preprocess_bytes,
)

POINTS = make_street_points()[::4]


@pytest.mark.parametrize("suffix", ENCODERS)
@pytest.mark.parametrize("has_filename", [True, False])
def test_every_format_yields_same_points(suffix, has_filename):
    assert_sweep_matches(
        preprocess_bytes(ENCODERS[suffix](POINTS), f"SCAN.{suffix.upper()}" * has_filename), POINTS
    )


@pytest.mark.parametrize("encode", [samples.encode_pcd, samples.encode_ply, samples.encode_npy])
@pytest.mark.parametrize(
    "name",
    [
        "Intensity",
        "scalar_intensity",
        "remission",
        "REFLECTIVITY",
        "raw_intensity",
        "scalar_Scalar_field",
    ],
)
def test_fields_are_matched_by_name(encode, name):
    assert_sweep_matches(
        preprocess_bytes(encode(make_records(POINTS[:, ::-1], (name, "Z", "Y", "X")))), POINTS
    )


def test_index_or_constant_field_is_not_selected_as_intensity():
    extra = np.column_stack(
        [np.arange(len(make_street_points())), make_street_points()[:, 3] * 0]
    ).astype("f4")
    table = make_records(
        np.hstack([extra, make_street_points()]), ("i", "intensity", "x", "y", "z", "amplitude")
    )
    assert_sweep_matches(preprocess_bytes(samples.encode_pcd(table)), make_street_points())


def test_file_field_names_override_columns_option():
    assert preprocess_bytes(ENCODERS["pcd"](POINTS), columns=4).warnings == []
    sweep = preprocess_bytes(ENCODERS["pcd"](POINTS), columns="y,x,z,i")
    assert_sweep_matches(sweep, POINTS)
    assert "columns= was not used" in sweep.warnings[0]


def test_wrong_suffix_is_reported():
    with pytest.raises(InputError, match="is a pcd file, not bin"):
        read_cloud(ENCODERS["pcd"](POINTS), filename="scan.bin")
    with pytest.raises(InputError, match="text, not bin"):
        read_cloud(ENCODERS["csv"](POINTS), filename="scan.bin")


@pytest.mark.parametrize(
    "header",
    [
        "VERSION .5\nFIELDS x y z i\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 2\nHEIGHT 1\nPOINTS 2\n",
        "FIELDS x y z i\nWIDTH 0\nHEIGHT 0\nPOINTS 2\n",
        "# a\r\n# b\r\nVERSION 0.7\r\nFIELDS x y z i\r\nWIDTH 1\r\nHEIGHT 2\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_legacy_and_nonstandard_pcd_headers_are_read(header, encoding):
    body = (
        samples.encode_text(POINTS[:2], "  ")
        if encoding == "ascii"
        else POINTS[:2].tobytes() + bytes(99)
    )
    sweep = preprocess_bytes(f"{header}DATA {encoding}\n".encode() + body, intensity_scale=1)
    assert_sweep_matches(sweep, POINTS[:2])


def test_compressed_pcd_with_padding_and_vector_field():
    pairs = np.arange(2 * len(POINTS), dtype="u2").reshape(-1, 2)
    block = POINTS.T[:3].tobytes() + pairs.tobytes()
    packed = lzf.compress(block, 2 * len(block))
    header = (
        "VERSION 0.7\nFIELDS x y z _ echo\nSIZE 4 4 4 1 2\nTYPE F F F U U\nCOUNT 1 1 1 4 2\n"
        f"POINTS {len(POINTS)}\nDATA binary_compressed\n"
    )
    cloud = read_cloud(header.encode() + struct.pack("<II", len(packed), len(block)) + packed)
    assert list(cloud.fields) == ["x", "y", "z", "echo"]
    np.testing.assert_array_equal(cloud.fields["echo"], pairs)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"SIZE 4 4 4 4", b"SIZE 4 4 4", "4 FIELDS and 3 SIZE"),
        (b"TYPE F F F F", b"TYPE F F F Q", "TYPE line"),
        (b"SIZE 4 4 4 4", b"SIZE 4 4 4 3", "SIZE 3"),
        (b"HEIGHT 1", b"HEIGHT 2", "inconsistent"),
        (b"DATA binary", b"DATA zipped", "DATA line"),
        (b"FIELDS x", b"FIELDS a", "fields named x, y and z"),
    ],
)
def test_invalid_pcd_header_is_reported(old, new, message):
    with pytest.raises(InputError, match=message):
        preprocess_bytes(ENCODERS["pcd"](POINTS).replace(old, new, 1))


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("faces_first", [True, False])
def test_mesh_yields_its_vertices(text, faces_first):
    faces = np.array([([0, 1, 2],)], [("vertex_indices", "i4", (3,))])
    elements = [
        plyfile.PlyElement.describe(np.asarray(make_records(POINTS)), "vertex"),
        plyfile.PlyElement.describe(faces, "face"),
    ]
    stream = io.BytesIO()
    plyfile.PlyData(elements[:: -1 if faces_first else 1], text).write(stream)
    sweep = preprocess_bytes(stream.getvalue())
    assert_sweep_matches(sweep, POINTS)
    assert "faces" in sweep.warnings[0]


def test_ply_with_crlf_and_declared_units():
    data = samples.encode_ply(
        make_records(POINTS * (100, 100, 100, 1)), text=True, comments=["Units: cm", "?"]
    )
    assert_sweep_matches(
        preprocess_bytes(data.replace(b"?", "é".encode()).replace(b"\n", b"\r\n")), POINTS
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda a: a.T.copy(),
        lambda a: a[None],
        lambda a: a.reshape(20, 30, 4),
        lambda a: np.moveaxis(a.reshape(20, 30, 4), 2, 0),
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: a.view([("xyz", "f4", 3), ("intensity", "f4")]),
    ],
)
def test_npy_layouts_are_detected(transform):
    assert_sweep_matches(
        preprocess_bytes(samples.encode_npy(transform(POINTS[:600]))), POINTS[:600]
    )


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array([{}]), "pickled"), (np.ones(12), "shape"), (np.ones((20, 3), complex), "complex")],
)
def test_invalid_npy_array_is_rejected(array, message):
    with pytest.raises(InputError, match=message):
        read_cloud(samples.encode_npy(array))


def test_las_filler_and_withheld_points_are_invalid():
    points = POINTS[:4].copy()
    points[1] = 0
    data = samples.make_las_data(points, offsets=(0.1234, -7.7777, 3.3))
    data.withheld = [0, 0, 1, 0]
    assert preprocess_bytes(samples.encode_las(data)).valid_mask.tolist() == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("suffix", ["ascii.pcd", "ascii.ply"])
def test_carriage_return_line_endings_are_reported(suffix):
    data = ENCODERS[suffix](POINTS).replace(b"\n", b"\r")
    with pytest.raises(InputError, match="line endings"):
        read_cloud(data, filename=f"scan.{suffix}")


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_pcd_field_with_zero_count_is_ignored(encoding):
    header = "FIELDS x y z _ intensity _\nSIZE 4 4 4 1 4 1\nTYPE f f f u f u\nCOUNT 1 1 1 0 1 0\n"
    body = samples.encode_text(POINTS, " ") if encoding == "ascii" else POINTS.tobytes()
    data = f"{header}POINTS {len(POINTS)}\nDATA {encoding}\n".encode() + body
    assert_sweep_matches(preprocess_bytes(data), POINTS)


def test_ply_property_names_in_utf8_are_preserved():
    data = ENCODERS["ply"](POINTS).replace(b"intensity", "scalar_強度".encode())
    assert list(read_cloud(data).fields) == ["x", "y", "z", "scalar_強度"]
