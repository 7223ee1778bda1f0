# ruff: noqa: F811
import io
import json

import numpy as np
import pytest

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.clouds.options import OUTPUT_FORMATS
from models.errors import InputError
from models.segmentation.options import SegmentOptions
from models.segmentation.pipeline import (
    SegmentationRequest,
    segment_file,
    segment_files,
    warm_up_pipeline,
)
from tests.models.clouds.conftest import segmenter  # noqa: F401
from tests.models.clouds.samples import ENCODERS, encode_npy, make_street_points

POINTS = make_street_points()
UTM_OFFSET = np.array([456_789.123, 5_429_876.543, 115.2, 0])


def segment_bytes(segmenter, data, filename=None, **query):
    return segment_file(
        data, SegmentOptions.from_query({"votes": 1} | query), segmenter, filename=filename
    )


def predict_labels(segmenter, data, filename=None):
    return np.load(io.BytesIO(segment_bytes(segmenter, data, filename, output="npz").body))[
        "labels"
    ]


def test_json_label_and_npz_outputs_agree(segmenter):
    points = POINTS.copy()
    points[5, 0], points[9] = np.nan, 0
    data = points.tobytes()
    document = json.loads(segment_bytes(segmenter, data).body)
    arrays = np.load(io.BytesIO(segment_bytes(segmenter, data, output="npz", logits=True).body))
    raw = np.frombuffer(segment_bytes(segmenter, data, output="label").body, "<u4")
    assert np.flatnonzero(arrays["labels"] < 0).tolist() == [5, 9]
    assert document["labels"] == arrays["labels"].tolist()
    np.testing.assert_array_equal(np.array(document["confidence"], "f4"), arrays["confidence"])
    np.testing.assert_array_equal(raw, np.array([*document["raw_ids"], 0])[document["labels"]])
    np.testing.assert_array_equal(arrays["logits"].argmax(1)[10:], arrays["labels"][10:])
    assert document["classes"] == arrays["classes"].tolist() == SEMANTIC_KITTI.names
    assert document["model"]["digest"] == segmenter.manifest.digest
    assert document["input"] == json.loads(str(arrays["input"]))
    assert sum(document["counts"].values()) == len(points) - 2


@pytest.mark.parametrize("output", OUTPUT_FORMATS)
@pytest.mark.parametrize("points", [POINTS[:0], POINTS[:8] * np.nan, POINTS[::8]], ids=len)
def test_output_is_deterministic(segmenter, output, points):
    first, second = (segment_bytes(segmenter, points.tobytes(), output=output) for _ in range(2))
    assert first.body == second.body and first.point_count == len(points)


@pytest.mark.parametrize("distance", [1e4, -1e7, 1e20])
def test_distant_outlier_changes_no_other_label(segmenter, distance):
    points = np.vstack([np.array([[distance, distance, 3, 0.3]], "f4"), POINTS])
    actual = predict_labels(segmenter, points.tobytes())
    assert actual[0] >= 0
    np.testing.assert_array_equal(actual[1:], predict_labels(segmenter, POINTS.tobytes()))


def test_invalid_file_fails_only_its_own_request(segmenter):
    warm_up_pipeline(segmenter)
    valid_request = SegmentationRequest(POINTS.tobytes(), SegmentOptions(output="label", votes=1))
    first, failure, last = segment_files(
        [valid_request, SegmentationRequest(valid_request.data[:-4]), valid_request], segmenter
    )
    assert isinstance(failure, InputError)
    assert first.body == last.body and len(first.body) == 4 * len(POINTS)


@pytest.fixture(scope="module")
def scans(kitti, segmenter):
    """The points, ground-truth classes and predicted labels of real scans in .bin format."""
    entries = []
    for path in sorted(kitti.glob("sequences/08/velodyne/*.bin"))[::3]:
        points = np.fromfile(path, "f4").reshape(-1, 4)
        raw = np.fromfile(path.parents[1] / f"labels/{path.stem}.label", "u4") & 0xFFFF
        truth = np.full(len(raw), -1)
        for index, category in enumerate(SEMANTIC_KITTI.categories):
            truth[np.isin(raw, category.raw_ids)] = index
        entries.append((points, truth, predict_labels(segmenter, points.tobytes())))
    return entries


@pytest.fixture
def scan(scans):
    return scans[0]


def measure_accuracy_drop(segmenter, scans, transform):
    drops = []
    for points, truth, expected in scans:
        actual, labelled_mask = predict_labels(segmenter, encode_npy(transform(points))), truth >= 0
        drops.append(
            np.mean((expected == truth)[labelled_mask]) - np.mean((actual == truth)[labelled_mask])
        )
    return np.mean(drops)


@pytest.mark.parametrize("suffix", ["compressed.pcd", "ply", "laz", "npy", "csv"])
def test_real_scan_labels_are_independent_of_format(segmenter, scan, suffix):
    points, _, expected = scan
    assert np.mean(predict_labels(segmenter, ENCODERS[suffix](points)) == expected) >= 0.99


@pytest.mark.parametrize("scale", [255, 65535, 0.01])
def test_real_scan_labels_are_independent_of_intensity_scale(segmenter, scan, scale):
    points, _, expected = scan
    data = (points * np.array([1, 1, 1, scale], "f4")).tobytes()
    assert np.mean(predict_labels(segmenter, data) == expected) >= 0.98


def test_range_dependent_signal_preserves_accuracy(segmenter, scans):
    def apply_range_falloff(points):
        falloff = np.maximum(np.linalg.norm(points[:, :3], axis=1) / 4, 1) ** 2
        return np.column_stack([points[:, :3], 5000 * points[:, 3] / falloff])

    assert measure_accuracy_drop(segmenter, scans[:2], apply_range_falloff) < 0.05


def test_real_scan_accuracy_is_independent_of_origin(segmenter, scans):
    assert measure_accuracy_drop(segmenter, scans, lambda points: points + UTM_OFFSET) < 0.01
    assert (
        measure_accuracy_drop(segmenter, scans, lambda points: points + np.array([0, 0, 1.73, 0]))
        < 0.02
    )


def test_georeferencing_loses_no_precision(segmenter):
    points = POINTS + np.array([0.0004, 0.0004, 0.0004, 0])  # Avoid voxel boundaries.
    translated = points + np.round(UTM_OFFSET / 409.6) * 409.6  # A multiple of the coarsest voxel.
    assert (
        np.mean(
            predict_labels(segmenter, encode_npy(translated))
            == predict_labels(segmenter, encode_npy(points))
        )
        > 0.999
    )
