from dataclasses import replace

import numpy as np
import pytest

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.clouds.preprocessing.sweep import read_sweep
from models.clouds.preprocessing.training_statistics import TrainingData
from models.errors import InputError
from models.js3c.architecture import Architecture
from models.js3c.serialisation.manifest import Manifest
from models.segmentation.diagnostics import check_labels, check_sweep
from tests.models.clouds.samples import (
    TRAINING_DATA,
    assert_sweep_matches,
    encode_npy,
    make_records,
    make_street_points,
    preprocess_bytes,
)

POINTS = make_street_points(32, 512)
NO_STATISTICS = TrainingData()  # As in the upstream checkpoint.


def scale_points(xyz=1.0, intensity=1.0):
    return POINTS * np.array([xyz, xyz, xyz, intensity], "f4")


def collect_warnings(points, **settings):
    sweep = preprocess_bytes(encode_npy(points), **settings)
    manifest = Manifest(
        Architecture(), SEMANTIC_KITTI, replace(TRAINING_DATA, points_per_sweep=16_000)
    )
    return " ".join(sweep.warnings + check_sweep(sweep, manifest))


def test_invalid_points_are_masked_and_counted():
    points = POINTS.copy()
    points[0, 1], points[1, 2], points[2, 0] = np.nan, -np.inf, np.finfo("f4").max
    points[3, :3], points[4, :3], points[5, :3] = 0, (0.5, 0.2, -0.3), (0, 0, 1)
    sweep = preprocess_bytes(points.tobytes(), ego_box="-1,-1,-1,1,1,0")
    assert np.flatnonzero(~sweep.valid_mask).tolist() == [0, 1, 2, 3, 4]
    counts = {"non_finite": 3, "zero_filler": 1, "withheld": 0, "in_ego_box": 1}
    assert sweep.input_metadata["invalid"] == counts
    assert_sweep_matches(sweep, points[5:])


@pytest.mark.parametrize("training_data", [TRAINING_DATA, NO_STATISTICS])
@pytest.mark.parametrize("scale", [0.01, 1, 100, 255, 4095, 65535])
def test_standard_intensity_scales_are_detected(training_data, scale):
    sweep = preprocess_bytes(scale_points(intensity=scale).tobytes(), training_data=training_data)
    assert_sweep_matches(sweep, POINTS)
    assert sweep.input_metadata["intensity"]["scale"] == scale
    assert bool(sweep.warnings) == (scale != 1)


@pytest.mark.parametrize("scale", [1e-5, 0.04, 7, 1000, 7000, 1e7])
def test_nonstandard_scale_is_estimated_and_reproducible(scale):
    data = scale_points(intensity=scale).tobytes()
    sweep = preprocess_bytes(data)
    assert 0.3 < np.median(sweep.intensity) / np.median(POINTS[:, 3]) < 2
    repeated = preprocess_bytes(
        data, intensity_scale=f"{sweep.input_metadata['intensity']['scale']:g}"
    )
    np.testing.assert_array_equal(repeated.intensity, sweep.intensity)


@pytest.mark.parametrize("values", [POINTS[:, 3] / 8, POINTS[:, 3] * 0 + 0.5, POINTS[:, 3] * 0])
def test_upstream_checkpoint_uses_remission_unchanged(values):
    sweep = preprocess_bytes(
        encode_npy(np.column_stack([POINTS[:, :3], values])), training_data=NO_STATISTICS
    )
    np.testing.assert_array_equal(sweep.intensity, values)


def test_intensity_outliers_do_not_affect_other_points():
    points = POINTS.copy()
    points[:4, 3] = np.nan, 1e9, -5, 255
    intensity = preprocess_bytes(points.tobytes()).intensity
    np.testing.assert_array_equal(intensity[4:], POINTS[4:, 3])
    assert ((intensity >= 0) & (intensity <= 1)).all()


@pytest.mark.parametrize("scale", [0.01, 255, 7000])
def test_long_tailed_intensity_is_matched_by_rank(scale):
    points = np.column_stack([POINTS[:, :3], POINTS[:, 3] ** 4 * scale])
    sweep = preprocess_bytes(encode_npy(points))
    assert sweep.input_metadata["intensity"]["ranked"] and "by rank" in sweep.warnings[0]
    assert (np.diff(sweep.intensity[np.argsort(points[:, 3])]) >= 0).all()
    quartiles = np.quantile(sweep.intensity, (0.25, 0.5, 0.75))
    np.testing.assert_allclose(quartiles, TRAINING_DATA.intensity_quantiles[2:7:2], atol=0.02)
    fixed = preprocess_bytes(encode_npy(points), intensity_scale=scale)
    np.testing.assert_allclose(fixed.intensity, POINTS[:, 3] ** 4, atol=1e-6)


def test_signed_intensity_is_shifted_to_zero():
    sweep = preprocess_bytes(
        (scale_points(intensity=4095) - np.array([0, 0, 0, 2048], "f4")).tobytes()
    )
    np.testing.assert_allclose(sweep.intensity, POINTS[:, 3], atol=0.1)


def test_intensity_field_option_selects_or_disables_field():
    table = make_records(
        np.column_stack([POINTS, POINTS[:, 3] * 0]), ("x", "y", "z", "Near", "intensity")
    )
    assert preprocess_bytes(encode_npy(table)).intensity is None
    assert_sweep_matches(preprocess_bytes(encode_npy(table), intensity_field="near"), POINTS)
    assert preprocess_bytes(POINTS.tobytes(), intensity_field="none").intensity is None
    with pytest.raises(InputError, match="'signal', but the cloud has 'x'"):
        preprocess_bytes(encode_npy(table), intensity_field="signal")


def test_missing_intensity_warns_if_model_requires_it():
    assert (
        "trained only with it"
        in preprocess_bytes(encode_npy(POINTS[:, :3]), training_data=NO_STATISTICS).warnings[0]
    )


def test_data_set_scan_in_millimetres_is_rejected(tmp_path):
    np.save(tmp_path / "scan.npy", scale_points(xyz=1000))
    with pytest.raises(InputError, match="set units=mm"):
        read_sweep(tmp_path / "scan.npy")


def test_units_in_field_names_are_applied():
    table = make_records(POINTS * (1000, 1000, 1000, 1), ("X [mm]", "Y [mm]", "Z [mm]", "I"))
    assert_sweep_matches(preprocess_bytes(encode_npy(table)), POINTS)


def test_degrees_are_rejected_with_hint():
    with pytest.raises(InputError, match="in degrees: project"):
        preprocess_bytes(encode_npy(POINTS[:, :3] / (74_000, 111_000, 1) + (11.5, 48.1, 500)))


def test_wide_survey_is_not_detected_as_millimetres():
    survey = np.random.default_rng(0).uniform(-1, 1, (5000, 3)) * (3000, 3000, 400)
    assert "m across" in collect_warnings(survey)


@pytest.mark.parametrize(
    ("up", "order", "signs"),
    [("y", [0, 2, 1], (1, 1, -1)), ("-z", [0, 1, 2], (1, -1, -1)), ("x", [2, 1, 0], (1, 1, -1))],
)
def test_other_up_axis_is_detected_and_rotated(up, order, signs):
    points = np.column_stack([POINTS[:, order] * np.array(signs, "f4"), POINTS[:, 3]])
    assert ("on top" if up == "-z" else "tilted") in collect_warnings(points, up="z", units="m")
    assert_sweep_matches(preprocess_bytes(encode_npy(points)), POINTS)
    assert_sweep_matches(preprocess_bytes(encode_npy(points), up=up), POINTS)


def test_wrong_up_option_gets_warning_with_up_vector():
    sin, cos = np.sin(0.6), np.cos(0.6)
    tilted = POINTS[:, :3] @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    assert "set up=0.5" in collect_warnings(tilted, up="z")
    np.testing.assert_allclose(
        preprocess_bytes(encode_npy(tilted), up=f"{sin},0,{cos}").xyz, POINTS[:, :3], atol=1e-6
    )


def test_diagnostics_warn_about_atypical_clouds():
    utm = POINTS + np.array([456_000, 5_430_000, 110, 0])
    assert collect_warnings(POINTS) == collect_warnings(utm) == ""
    assert "rounded to 0.5 m" in collect_warnings(utm.astype("f4"))
    assert "only 100 points" in collect_warnings(POINTS[:100])
    assert "check the scale" in collect_warnings(scale_points(intensity=255), intensity_scale=1)
    assert "labelled road" in check_labels({"car": 10, "road": 4990}, np.ones(5000))[0]
    assert "confidence" in check_labels({"car": 2500, "road": 2500}, np.full(5000, 0.3))[0]
