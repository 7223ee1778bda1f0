"""Public files from third-party sensors and programs."""

import numpy as np
import pytest

from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.preprocessing.sweep import read_sweep
from models.errors import InputError
from tests.models.clouds.samples import TRAINING_DATA, assign_labels

# The point count, invalid point count, intensity field and units of each file.
EXPECTED = {
    "nuscenes.pcd.bin": (34_688, 0, "intensity", "m"),
    "rellis_ouster_000104.bin": (131_072, 53_364, "intensity", "m"),
    "matlab_64beam_organised_compressed.pcd": (118_784, 41_489, "intensity", "m"),
    "hesai_p64_compressed.pcd": (106_365, 0, "intensity", "m"),
    "opencalib_height0_header.pcd": (36_895, 0, None, "m"),
    "livox_xyzi_binary.pcd": (41_657, 0, "intensity", "m"),
    "cloudcompare_scalar_intensity.ply": (69_792, 5_107, "scalar_intensity", "m"),
    "kitti0.npy": (125_883, 0, None, "m"),
    "space_separated_16beam.csv": (14_046, 0, None, "m"),
    "file_with_both_wkt_and_geotiff_vlrs.las": (25_408, 0, "intensity", "us-ft"),
    "simple.laz": (1_065, 0, "intensity", "m"),
    "1_4_w_evlr.laz": (1_000, 0, "intensity", "us-ft"),
    "bunny.pcd": (397, 0, None, "m"),
    "ascii_with_underscore.pcd": (213, 0, None, "m"),
    "binary_compressed_organized.pcd": (8, 1, "intensity", "m"),
    "ascii_with_empty_points.pcd": (0, 0, None, "m"),
    "headerless.csv": (2, 0, "intensity", "m"),
    "with_header_upper.csv": (2, 0, "intensity", "m"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_public_file_round_trips(data_directory, name):
    path = data_directory / "lidar/files" / name
    sweep = read_sweep(path, training_data=TRAINING_DATA)
    metadata = sweep.input_metadata
    actual = (
        metadata["points"],
        (~sweep.valid_mask).sum(),
        metadata["intensity"]["field"],
        metadata["units"],
    )
    assert actual == EXPECTED[name]
    if sweep.intensity is not None and metadata["points"] > 100:
        assert 0.1 < np.quantile(sweep.intensity, 0.75) < 0.9
    cloud = read_cloud(path.read_bytes())
    decoded = read_cloud(
        encode_labelled_cloud(assign_labels(cloud), "las" if "la" in cloud.format else "pcd")
    )
    for field in set(cloud.fields) - {
        "classification",
        "red",
        "green",
        "blue",
        "rgb",
        "X",
        "Y",
        "Z",
    }:
        np.testing.assert_array_equal(decoded.fields[field], cloud.fields[field])


def test_public_file_with_truncated_header_is_rejected(data_directory):
    with pytest.raises(InputError, match="PCD header has no DATA line"):
        read_sweep(data_directory / "lidar/files/ascii_invalid_header.pcd")
