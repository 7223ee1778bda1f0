"""Sample clouds, encoded with third-party libraries instead of the writers under test."""

import io
from functools import cache

import laspy
import numpy as np
import plyfile
import pypcd4

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.clouds.io.reader import read_cloud
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.sweep import preprocess_cloud
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.synthetic.street import simulate_sweep

TRAINING_DATA = TrainingData(
    intensity_quantiles=(0.0, 0.12, 0.2, 0.25, 0.28, 0.31, 0.35, 0.42, 0.99),
    intensity_optional=True,
    points_per_sweep=120_000,
)


@cache
def make_street_points(beams=16, columns=256):
    """Return simulated (N, 4) points, rounded to the precision of KITTI's scans."""
    points = simulate_sweep(3, beams, columns).points.astype(float)
    points = np.column_stack([points[:, :3].round(3), points[:, 3].round(2)]).astype("f4")
    points.flags.writeable = False
    return points


def make_records(points, names=("x", "y", "z", "intensity")):
    return np.rec.fromarrays(list(points.T), names=list(names)[: points.shape[1]])


def encode_pcd(records_array, encoding="binary"):
    names = records_array.dtype.names
    cloud = pypcd4.PointCloud.from_points(
        [records_array[name] for name in names],
        names,
        [records_array.dtype[name] for name in names],
    )
    stream = io.BytesIO()
    cloud.save(stream, pypcd4.Encoding(encoding))
    return stream.getvalue()


def encode_ply(records_array, *other_elements, **settings):
    stream = io.BytesIO()
    vertices = plyfile.PlyElement.describe(np.asarray(records_array), "vertex")
    plyfile.PlyData([vertices, *other_elements], **settings).write(stream)
    return stream.getvalue()


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def make_las_data(points, point_format=6, offsets=(0, 0, 0), version=None):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.001), np.array(offsets, float)
    data = laspy.LasData(header)
    data.x, data.y, data.z = points[:, :3].astype(float).T
    data.intensity = np.rint(points[:, 3] * 65535)
    return data


def encode_las(data, compress=False):
    stream = io.BytesIO()
    (data if isinstance(data, laspy.LasData) else make_las_data(data)).write(stream, compress)
    return stream.getvalue()


def encode_text(points, delimiter=",", header=""):
    stream = io.BytesIO()
    np.savetxt(stream, points, "%.3f", delimiter, header=header, comments="")
    return stream.getvalue()


ENCODERS = {
    "bin": lambda points: points.tobytes(),
    "pcd": lambda points: encode_pcd(make_records(points)),
    "compressed.pcd": lambda points: encode_pcd(make_records(points), "binary_compressed"),
    "ascii.pcd": lambda points: encode_pcd(make_records(points), "ascii"),
    "ply": lambda points: encode_ply(make_records(points)),
    "big-endian.ply": lambda points: encode_ply(make_records(points), byte_order=">"),
    "ascii.ply": lambda points: encode_ply(make_records(points), text=True),
    "las": encode_las,
    "laz": lambda points: encode_las(points, compress=True),
    "npy": encode_npy,
    "csv": lambda points: encode_text(points, ",", "x,y,z,intensity"),
    "xyz": lambda points: encode_text(points, " "),
    "txt": lambda points: encode_text(points, "\t"),
}


def preprocess_bytes(data, filename=None, training_data=TRAINING_DATA, **settings):
    sensor = SensorOptions.from_mapping(settings)
    return preprocess_cloud(read_cloud(data, sensor, filename=filename), sensor, training_data)


def assert_sweep_matches(sweep, points):
    np.testing.assert_array_equal(sweep.xyz.astype("f4"), points[:, :3])
    np.testing.assert_allclose(sweep.intensity, points[:, 3], atol=1e-5)


def assign_labels(cloud):
    """Assign the classes cyclically, without running a network."""
    sweep = preprocess_cloud(cloud, SensorOptions(units="m"), TRAINING_DATA)
    labels = sweep.scatter_to_input_rows(np.arange(len(sweep.xyz), dtype=np.int32) % 19, -1)
    confidence = np.linspace(0, 1, len(cloud), dtype=np.float32)
    return LabelledCloud(
        cloud,
        SEMANTIC_KITTI,
        labels,
        confidence,
        None,
        [],
        {"input": sweep.input_metadata},
        sweep.xyz,
    )
