import io
import struct

import laspy
import numpy as np
import pytest

from models.clouds.class_schemes import SEMANTIC_KITTI, Category, ClassScheme
from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.sweep import preprocess_cloud
from tests.models.clouds.samples import (
    TRAINING_DATA,
    assert_sweep_matches,
    assign_labels,
    encode_las,
    encode_npy,
    make_las_data,
    make_street_points,
    preprocess_bytes,
)

POINTS = make_street_points()[::16]


def encode_sample(point_format=6, compress=False):
    data = make_las_data(POINTS, point_format, version="1.4" if point_format == 6 else "1.2")
    data.add_extra_dims(
        [laspy.ExtraBytesParams(name, "u2", "about") for name in ("first", "other")]
    )
    data.vlrs.append(laspy.VLR("vendor", 1, "notes", b"1234"))
    if point_format == 6:
        data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("latter", 2, "remarks", b"5678")])
    return encode_las(data, compress)


def patch_bytes(data, offset, layout, *values):
    patched = bytearray(data)
    struct.pack_into(layout, patched, offset, *values)
    return bytes(patched)


def remove_chunk_table(data):
    """Convert a LAZ file with one chunk to the unchunked compression of LASzip 1.x."""
    (start,) = struct.unpack_from("<I", data, 96)
    (table_offset,) = struct.unpack_from("<q", data, start)
    data = patch_bytes(data, data.index(b"laszip encoded") + 52, "<H", 1)
    return data[:start] + data[start + 8 : table_offset]


LAS, LEGACY_LAS = encode_sample(), encode_sample(1)
DATA_TYPE_OFFSET = LAS.index(b"first") - 2
NONSTANDARD_FILES = {
    "Latin-1 VLR user id": (LAS.replace(b"vendor", b"v\xe9ndor"), None),
    "Latin-1 VLR user id in LAZ": (encode_sample(6, True).replace(b"vendor", b"v\xe9ndor"), None),
    "Latin-1 VLR description": (LAS.replace(b"notes", b"n\xf6tes"), None),
    "Latin-1 EVLR": (LAS.replace(b"latter", b"l\xe4tter").replace(b"remarks", b"rem\xe4rks"), None),
    "Latin-1 software": (patch_bytes(LAS, 58, "4s", b"\xa9\xe9"), None),
    "Latin-1 extra field": (
        LAS.replace(b"first", b"f\xefrst").replace(b"about", b"ab\xf6ut"),
        None,
    ),
    "repeated extra field": (LAS.replace(b"other", b"first"), None),
    "extra field with a standard name": (LAS.replace(b"other\0\0\0\0", b"intensity"), None),
    "extra field larger than the point": (patch_bytes(LAS, DATA_TYPE_OFFSET, "B", 10), "extra"),
    "extra field of unknown type": (patch_bytes(LAS, DATA_TYPE_OFFSET, "B", 99), "extra"),
    "date before year 1": (patch_bytes(LAS, 90, "<HH", 0, 1), None),
    "date after year 9999": (patch_bytes(LAS, 90, "<HH", 400, 9999), None),
    "too many VLRs": (patch_bytes(LAS, 100, "<I", 2**32 - 1), "VLRs"),
    "VLR overlaps the points": (patch_bytes(LAS, LAS.index(b"vendor") + 18, "<H", 99), "VLRs"),
    "too many EVLRs": (patch_bytes(LAS, 243, "<I", 2**32 - 1), "EVLRs"),
    "EVLR removed": (LAS[:-64], "EVLRs"),
    "only the legacy count": (
        patch_bytes(patch_bytes(LAS, 247, "<Q", 0), 107, "<I", len(POINTS)),
        None,
    ),
    "1.2 header declared as 1.3": (patch_bytes(LEGACY_LAS, 25, "B", 3), None),
    "1.2 header declared as 1.4": (patch_bytes(LEGACY_LAS, 25, "B", 4), None),
    "version 1.0": (patch_bytes(LEGACY_LAS, 25, "B", 0), None),
    "unchunked LAZ": (remove_chunk_table(encode_sample(1, True)), None),
}


@pytest.mark.parametrize("name", NONSTANDARD_FILES)
def test_nonstandard_header_is_read_and_rewritten(name):
    data, expected_warning = NONSTANDARD_FILES[name]
    sweep = preprocess_bytes(data, intensity_scale=65535)
    assert_sweep_matches(sweep, POINTS)
    assert len(sweep.warnings) == (1 if expected_warning else 0)
    assert all(expected_warning in warning for warning in sweep.warnings)
    result = assign_labels(read_cloud(data))
    decoded = laspy.read(io.BytesIO(encode_labelled_cloud(result, "las")))
    np.testing.assert_array_equal(decoded.label, result.get_raw_ids())
    np.testing.assert_allclose(decoded.xyz, POINTS[:, :3], atol=1e-4)


def write_classes(data, scheme, labels, **options):
    """Return the classification that LAS output has for `labels`, and the warnings."""
    cloud = read_cloud(data)
    sweep = preprocess_cloud(cloud, SensorOptions.from_mapping(options), TRAINING_DATA)
    metadata, confidence = {"input": sweep.input_metadata}, np.ones(len(cloud), "f4")
    result = LabelledCloud(
        cloud, scheme, np.array(labels), confidence, None, [], metadata, sweep.xyz
    )
    decoded = laspy.read(io.BytesIO(encode_labelled_cloud(result, "las")))
    return np.array(decoded.classification).tolist(), result.warnings


def make_scheme(*raw_ids):
    return ClassScheme("custom", tuple(Category(f"c{i}", (i,), (0, 0, 0)) for i in raw_ids))


@pytest.mark.parametrize("point_format", [1, 6])
def test_noise_classes_are_preserved(point_format):
    data = make_las_data(POINTS[:4], point_format)
    data.classification = [7, 18, 2, 0]
    building = SEMANTIC_KITTI.names.index("building")
    assert write_classes(encode_las(data), SEMANTIC_KITTI, [building] * 4)[0] == [7, 18, 6, 6]


def test_vegetation_is_split_by_height_above_sloping_ground():
    x, y = np.mgrid[1:40, 1:10].reshape(2, -1)
    ground = np.column_stack([x, y, 0.2 * x])
    ground[100, 2] += 8  # One point in a tree crown is mislabelled as ground.
    plants = [(x, 2, 0.2 * x + height) for x in (3, 12, 35) for height in (0.2, 1.2, 5)]
    xyz = np.vstack([[np.nan] * 3, ground, plants])
    terrain, vegetation = map(SEMANTIC_KITTI.names.index, ("terrain", "vegetation"))
    labels = [-1] + [terrain] * len(ground) + [vegetation] * len(plants)
    y_up_feet = encode_npy(xyz[:, [0, 2, 1]] / 0.3048)
    classes, _ = write_classes(y_up_feet, SEMANTIC_KITTI, labels, units="ft", up="y")
    assert classes == [1] + [2] * len(ground) + [3, 4, 5] * 3


@pytest.mark.parametrize(
    ("raw_ids", "point_format", "expected"),
    [((2, 4, 6), 1, [2, 4, 6]), ((2, 4, 64), 6, [2, 4, 64]), ((2, 40, 300), 6, [1, 1, 1])],
)
def test_model_ids_are_written_if_they_are_asprs_codes(raw_ids, point_format, expected):
    data = encode_las(make_las_data(POINTS[:3], point_format))
    assert write_classes(data, make_scheme(*raw_ids), [0, 1, 2]) == (expected, [])


def test_class_too_large_for_point_format_produces_warning():
    data = encode_las(make_las_data(POINTS[:2], 1))
    classes, warnings = write_classes(data, make_scheme(2, 64), [0, 1])
    assert classes == [2, 1] and "above 31" in warnings[0]
