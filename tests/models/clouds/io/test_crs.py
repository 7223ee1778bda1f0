import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs import known

from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from tests.models.clouds.samples import (
    assign_labels,
    encode_las,
    make_street_points,
    preprocess_bytes,
)

POINTS = make_street_points()[::8]
US_FOOT = 1200 / 3937


def make_geo_key_record(keys):
    record = known.GeoKeyDirectoryVlr()
    record.geo_keys = [known.GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    return record


def make_wkt_record(definition):
    return known.WktCoordinateSystemVlr(pyproj.CRS(definition).to_wkt("WKT1_GDAL"))


def encode_georeferenced(xyz, record, horizontal_scale=1e-4):
    data = laspy.create(point_format=6)
    data.header.scales = np.array([horizontal_scale, horizontal_scale, 1e-4])
    data.header.offsets = xyz[0].copy()
    data.x, data.y, data.z = xyz.T
    data.vlrs.append(record)
    return encode_las(data)


def project_points(definition, longitude, latitude):
    """Place `POINTS` on the ground at that position, and return them in the CRS `definition`."""
    local_crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    transformer = pyproj.Transformer.from_crs(local_crs, definition, always_xy=True)
    return np.column_stack(transformer.transform(*POINTS[:, :3].T.astype(float)))


def assert_true_shape(xyz, tolerance=0.006):
    """Check heights and horizontal distances, which do not depend on the origin or the heading."""
    actual, expected = xyz - xyz[0], POINTS[:, :3] - POINTS[0, :3]
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], atol=0.25)
    distances = [np.linalg.norm(offsets[:, :2], axis=1) for offsets in (actual, expected)]
    np.testing.assert_allclose(*distances, rtol=tolerance, atol=0.05)


@pytest.mark.parametrize(
    ("definition", "longitude", "latitude"),
    [
        ("EPSG:3857", 10, 60),
        ("EPSG:3857", -70, -33),
        ("EPSG:32632", 10, 48),
        ("EPSG:6933", 10, 55),  # An equal-area projection scales x and y differently.
        ("EPSG:3413", -45, 50),
        ("EPSG:2180", 19, 52),  # The CRS lists northing first, and LAS stores easting first.
        ("EPSG:27572", 2, 47),  # The geodetic CRS is in grads.
        ("EPSG:4326", 11, 48.4),
        ("EPSG:4807", 2, 47),
        ("EPSG:4978", 140, -35),  # Geocentric.
    ],
)
def test_crs_is_converted_to_true_metres_with_z_up(definition, longitude, latitude):
    xyz = project_points(definition, longitude, latitude)
    scale = 1e-9 if pyproj.CRS(definition).is_geographic else 1e-4
    sweep = preprocess_bytes(encode_georeferenced(xyz, make_wkt_record(definition), scale))
    assert_true_shape(sweep.xyz)
    assert not sweep.warnings


@pytest.mark.parametrize(
    ("record", "origin", "metres_per_unit"),
    [
        (make_wkt_record("EPSG:2263"), (3e5, 6e4), (US_FOOT,) * 3),
        (make_wkt_record("EPSG:2263+5703"), (3e5, 6e4), (US_FOOT, US_FOOT, 1)),
        (make_geo_key_record({3072: 2263}), (3e5, 6e4), (US_FOOT,) * 3),
        (make_geo_key_record({3072: 32104, 3076: 9002}), (5e5, 1e5), (0.3048,) * 3),
        (make_geo_key_record({3072: 32632, 4099: 9003}), (5e5, 5e6), (1, 1, US_FOOT)),
        (make_geo_key_record({3072: 32767, 3076: 9002}), (0, 0), (0.3048,) * 3),
    ],
)
def test_linear_units_are_applied(record, origin, metres_per_unit):
    expected = POINTS[:, :3] + np.array([*origin, 0])
    sweep = preprocess_bytes(encode_georeferenced(expected / metres_per_unit, record))
    np.testing.assert_allclose(sweep.xyz, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "record", [make_wkt_record("EPSG:26910+6358"), make_geo_key_record({3072: 26910, 4096: 6358})]
)
def test_depth_axis_points_down(record):
    xyz = project_points("EPSG:26910", -123, 45) / (1, 1, -US_FOOT)
    assert_true_shape(preprocess_bytes(encode_georeferenced(xyz, record)).xyz)


def test_shear_produces_warning():
    xyz = project_points("ESRI:54008", 100, 50)
    cloud = read_cloud(encode_georeferenced(xyz, make_wkt_record("ESRI:54008")))
    assert "shears" in cloud.warnings[0]


@pytest.mark.parametrize("output", ["las", "e57", "pcd", "ply", "csv"])
def test_output_preserves_crs_or_warns(output):
    xyz = project_points("EPSG:3857", 10, 60)
    cloud = read_cloud(encode_georeferenced(xyz, make_geo_key_record({3072: 3857})))
    result = assign_labels(cloud)
    decoded = read_cloud(encode_labelled_cloud(result, output))
    np.testing.assert_array_equal(decoded.fields["x"], cloud.fields["x"])
    if output in ("las", "e57"):
        assert (decoded.units, result.warnings) == (cloud.units, [])
    else:
        assert "coordinate reference system" in result.warnings[0]
