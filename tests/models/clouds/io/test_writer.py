import io

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.point_cloud import PointCloud
from models.errors import InputError
from tests.models.clouds import samples
from tests.models.clouds.samples import (
    ENCODERS,
    assign_labels,
    make_records,
    make_street_points,
    preprocess_bytes,
)

CLOUD_OUTPUT_FORMATS = ("pcd", "ply", "las", "laz", "e57", "csv")
POINTS = make_street_points()[::16]


@st.composite
def generate_clouds(draw):
    count, dtype = draw(st.integers(0, 12)), draw(st.sampled_from(["<f4", "<f8", ">f4"]))
    origin = draw(st.sampled_from([0, 5e6]))
    coordinates = arrays("f8", count, elements=st.floats(-200, 200))
    fields = {axis: (draw(coordinates) + origin).astype(dtype) for axis in "xyz"}
    types = st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
    for name in draw(st.sets(st.sampled_from(["ring", "time", "t", "range", "ambient"]))):
        fields[name] = draw(arrays(draw(types), count))
    return PointCloud("npy", fields)


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
@given(cloud=generate_clouds())
def test_fields_round_trip(output, cloud):
    result = assign_labels(cloud)
    decoded = read_cloud(encode_labelled_cloud(result, output), format=output).fields
    for name, values in cloud.fields.items():
        if name in ("x", "y", "z") and output in ("las", "laz"):
            np.testing.assert_allclose(decoded[name], values, rtol=0, atol=1e-6)
        else:
            np.testing.assert_array_equal(decoded[name].astype(values.dtype), values)
            assert output == "csv" or decoded[name].dtype == values.dtype.newbyteorder("<")
    np.testing.assert_array_equal(decoded["label"], result.get_raw_ids())
    np.testing.assert_array_equal(decoded["confidence"].astype("f4"), result.confidence)


@pytest.mark.parametrize("suffix", ENCODERS)
@given(start=st.integers(0, 3000), count=st.integers(30, 60))
def test_third_party_encodings_round_trip(suffix, start, count):
    points = make_street_points()[start : start + count]
    decoded = read_cloud(
        encode_labelled_cloud(assign_labels(read_cloud(ENCODERS[suffix](points))), "pcd")
    ).fields
    np.testing.assert_array_equal(np.array([decoded[a] for a in "xyz"], "f4").T, points[:, :3])


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_invalid_rows_and_intensity_round_trip(output):
    points = POINTS.copy()
    points[1, 0], points[2], points[3, 2] = np.nan, 0, np.inf
    before = preprocess_bytes(points.tobytes())
    after = preprocess_bytes(
        encode_labelled_cloud(assign_labels(read_cloud(points.tobytes())), output)
    )
    np.testing.assert_array_equal(after.valid_mask, before.valid_mask)
    np.testing.assert_allclose(after.intensity, before.intensity, atol=1e-5)


def test_third_party_readers_decode_class_colours():
    result = assign_labels(read_cloud(POINTS.tobytes()))
    car = (100, 150, 245)
    vertex = plyfile.PlyData.read(io.BytesIO(encode_labelled_cloud(result, "ply")))["vertex"][0]
    assert (vertex["red"], vertex["green"], vertex["blue"], vertex["label"]) == (*car, 10)
    pcd = pypcd4.PointCloud.from_fileobj(io.BytesIO(encode_labelled_cloud(result, "pcd")))
    assert tuple(pcd.decode_rgb(pcd.pc_data["rgb"].copy())[0]) == car
    las = laspy.read(io.BytesIO(encode_labelled_cloud(result, "laz")))
    assert (las.red[0] >> 8, las.green[0] >> 8, las.blue[0] >> 8) == car
    assert list(las.classification[[0, 8, 12, 16]]) == [1, 11, 6, 2]  # car, road, building, terrain
    assert las.header.creation_date is None


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_previous_labels_are_preserved_and_class_colours_replaced(output):
    cloud = read_cloud(POINTS.tobytes())
    cloud.fields["label"] = np.full(len(cloud), 7, "u1")
    first = assign_labels(cloud)
    second = assign_labels(read_cloud(encode_labelled_cloud(first, output)))
    second.labels[:] = 8
    decoded = read_cloud(encode_labelled_cloud(second, output)).fields
    assert (decoded["label"] == 40).all() and (decoded["label_original"] == 7).all()
    np.testing.assert_array_equal(decoded["label_original_2"], first.get_raw_ids())
    assert len(np.unique(decoded["rgb" if output == "pcd" else "green"])) == 1


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_source_colours_are_preserved(output):
    cloud = read_cloud(POINTS.tobytes())
    shades = np.arange(len(cloud)).astype("u1")
    cloud.fields |= dict.fromkeys(("red", "green", "blue"), shades)
    decoded = read_cloud(encode_labelled_cloud(assign_labels(cloud), output)).fields
    np.testing.assert_array_equal(decoded["green"], shades)
    assert {"rgb", "class_green", "classification"} & set(decoded)


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_nanosecond_timestamps_are_exact(output):
    cloud = read_cloud(POINTS.tobytes())
    cloud.fields["t"] = 1_700_000_000_123_456_789 + np.arange(len(cloud))
    decoded = read_cloud(encode_labelled_cloud(assign_labels(cloud), output)).fields
    times = (
        decoded["t"] if "t" in decoded else decoded["t_high"].astype("i8") << 32 | decoded["t_low"]
    )
    np.testing.assert_array_equal(times, cloud.fields["t"])


@pytest.mark.parametrize("output", ["pcd", "ply", "e57"])
def test_output_declares_non_metre_units(output):
    result = assign_labels(read_cloud(samples.encode_npy(POINTS / (0.3048, 0.3048, 0.3048, 1))))
    result.metadata["input"]["units"] = "ft"
    samples.assert_sweep_matches(preprocess_bytes(encode_labelled_cloud(result, output)), POINTS)


def test_packed_colours_round_trip_through_csv():
    cloud = read_cloud(POINTS.tobytes())
    cloud.fields["rgb"] = np.full(len(cloud), 0xFFC01020, "u4").view("f4")  # a NaN
    assert (
        read_cloud(encode_labelled_cloud(assign_labels(cloud), "csv")).fields["rgb"] == 0xFFC01020
    ).all()


def test_organised_pcd_keeps_its_shape():
    data = samples.encode_pcd(make_records(POINTS[:60])).replace(
        b"WIDTH 60\nHEIGHT 1", b"WIDTH 20\nHEIGHT 3"
    )
    body = encode_labelled_cloud(
        assign_labels(read_cloud(data.replace(b"POINT 0.0", b"POINT 2.5"))), "pcd"
    )
    assert b"WIDTH 20\nHEIGHT 3\nVIEWPOINT 2.5 " in body


@pytest.mark.parametrize(("point_format", "version"), [(0, "1.1"), (1, "1.2"), (6, "1.4")])
def test_las_output_preserves_header_records_and_integers(point_format, version):
    source = samples.make_las_data(
        POINTS + np.array([5e5, 5e6, 0, 0]), point_format, (5e5, 5e6, 0), version
    )
    source.add_extra_dim(laspy.ExtraBytesParams("range", "u2", scales=[0.01], offsets=[0]))
    source.range, source.classification = np.arange(len(POINTS)) / 4, np.full(len(POINTS), 9)
    source.vlrs.append(laspy.VLR("survey", 1, "", b"kept"))
    decoded = laspy.read(
        io.BytesIO(
            encode_labelled_cloud(assign_labels(read_cloud(samples.encode_las(source))), "las")
        )
    )
    for name in ("X", "Y", "Z", "x", "intensity", "range"):
        np.testing.assert_array_equal(np.array(decoded[name]), np.array(source[name]))
    assert (decoded.classification_original == 9).all()
    assert decoded.vlrs.get_by_id("survey")[0].record_data == b"kept"


def test_field_named_like_las_packed_field_is_renamed():
    cloud = read_cloud(POINTS.tobytes())
    cloud.fields["bit_fields"] = np.full(len(cloud), 9, "u1")
    decoded = read_cloud(encode_labelled_cloud(assign_labels(cloud), "las")).fields
    assert (decoded["bit_fields_original"] == 9).all()


def test_las_output_rejects_precision_loss():
    points = POINTS.copy()
    points[0, 0] = 1e7
    with pytest.raises(InputError, match="use output=ply"):
        encode_labelled_cloud(assign_labels(read_cloud(points.tobytes())), "las")


@pytest.mark.parametrize("settings", [{"byte_order": "<"}, {"byte_order": ">"}, {"text": True}])
@pytest.mark.parametrize("faces_first", [True, False])
def test_ply_output_preserves_faces(settings, faces_first):
    face_indices = [[0, 1, 2], [2, 3, 4, 5]]
    faces = np.array([(np.array(c),) for c in face_indices], [("vertex_indices", "O")])
    elements = [
        plyfile.PlyElement.describe(np.asarray(make_records(POINTS)), "vertex"),
        plyfile.PlyElement.describe(faces, "face", comments=["two"]),
        plyfile.PlyElement.describe(np.array([(2.5,)], [("focal", "f4")]), "camera"),
    ]
    stream = io.BytesIO()
    plyfile.PlyData(elements[:: -1 if faces_first else 1], **settings).write(stream)
    body = encode_labelled_cloud(assign_labels(read_cloud(stream.getvalue())), "ply")
    decoded = plyfile.PlyData.read(io.BytesIO(body))
    assert [face.tolist() for face in decoded["face"]["vertex_indices"]] == face_indices
    assert decoded["camera"]["focal"] == [2.5] and decoded["vertex"]["label"][0] == 10
    with pytest.raises(InputError, match="truncated"):
        encode_labelled_cloud(assign_labels(read_cloud(stream.getvalue()[:-40])), "ply")


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_fields_named_like_standard_fields_are_preserved(output):
    cloud = read_cloud(POINTS[:, :3].tobytes())
    names = ["Intensity", "intensity", "User_Data", "user_data", "red"]
    cloud.fields |= {name: np.full(len(cloud), n, "u1") for n, name in enumerate(names, 101)}
    cloud.fields["green"] = cloud.fields["blue"] = np.full(len(cloud), 106.5)
    cloud.fields["rgb"] = np.full((len(cloud), 3), 107, "u1")
    decoded = read_cloud(encode_labelled_cloud(assign_labels(cloud), output)).fields
    preserved_values = {float(values.flat[0]) for values in decoded.values() if np.ptp(values) == 0}
    assert preserved_values >= {101, 102, 103, 104, 105, 106.5, 107}
    assert output not in ("las", "laz") or np.ptp(decoded["red"]) > 0  # RGB holds class colours.


@pytest.mark.parametrize("suffix", ["ascii.pcd", "ascii.ply"])
def test_ascii_float32_preserves_georeferenced_digits(suffix):
    header = ENCODERS[suffix](POINTS[:1]).rstrip().rpartition(b"\n")[0]
    georeferenced = read_cloud(header + b"\n500123.456 5400123.789 10.5 0.5\n").fields
    assert [georeferenced[axis][0] for axis in "xyz"] == [500123.456, 5400123.789, 10.5]
    assert read_cloud(header + b"\n123.456 -7.891 10.5 0.5\n").fields["x"].dtype == "f4"


def test_ply_repeats_labels_as_cloudcompare_scalar_fields():
    result = assign_labels(read_cloud(POINTS.tobytes()))
    for _ in range(2):  # Labelling a result again adds no further copies.
        body = encode_labelled_cloud(result, "ply")
        vertices = plyfile.PlyData.read(io.BytesIO(body))["vertex"].data
        np.testing.assert_array_equal(vertices["scalar_label"], result.get_raw_ids())
        np.testing.assert_array_equal(vertices["scalar_confidence"], result.confidence)
        assert sum(name.startswith("scalar_") for name in vertices.dtype.names) == 2
        result = assign_labels(read_cloud(body))


@pytest.mark.parametrize("output", CLOUD_OUTPUT_FORMATS)
def test_non_ascii_field_names_are_preserved_or_reported(output):
    cloud = read_cloud(POINTS.tobytes())
    names = ["Höhe", "反射率", "время"]
    cloud.fields |= {name: np.full(len(cloud), index, "u1") for index, name in enumerate(names)}
    result = assign_labels(cloud)
    decoded = read_cloud(encode_labelled_cloud(result, output)).fields
    if output == "ply":
        assert "'время' was renamed to 'field_2'" in result.warnings[2]
        names = ["H_he", "field", "field_2"]
    assert [decoded[name][0] for name in names] == [0, 1, 2]
    assert len(result.warnings) == (3 if output == "ply" else 0)
