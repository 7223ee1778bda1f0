"""The estimate of the up direction and the unit, through preprocessing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.clouds.io.reader import read_cloud
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.consensus import estimate_sensor_orientation
from models.clouds.preprocessing.frame import CANDIDATE_UNITS
from models.clouds.preprocessing.sweep import preprocess_cloud
from models.datasets.synthetic.street import simulate_sweep
from models.geometry.orientation.network import HypothesisScorer
from models.geometry.orientation.result import Orientation, find_consensus, measure_angle
from models.js3c.architecture import Architecture
from models.js3c.serialisation.manifest import Manifest
from models.segmentation.diagnostics import check_sweep
from models.training.orientation import generate_examples, train_scorer
from tests.models.clouds.samples import TRAINING_DATA, encode_npy, preprocess_bytes

STREET = simulate_sweep(0, 32, 1024).points[:, :3]


def encode_rotated(xyz, seed, unit):
    """Return the file of `xyz` in a random frame, and that frame's up direction."""
    rng = np.random.default_rng(seed)
    rotation = Rotation.random(rng=rng).as_matrix()
    moved = (xyz @ rotation.T + rng.normal(0, 300, 3)) / CANDIDATE_UNITS[unit]
    return encode_npy(moved), tuple(rotation[:, 2].tolist())


@given(st.integers(0, 2**32), st.sampled_from(list(CANDIDATE_UNITS)))
def test_rotation_and_unit_are_recovered(seed, unit):
    data, up = encode_rotated(STREET, seed, unit)
    frame = preprocess_bytes(data).frame
    assert frame.units.name == unit
    assert measure_angle(frame.up, up) < 7


def test_real_scans_are_recovered_and_level_ones_are_unchanged(kitti):
    paths = sorted(kitti.glob("sequences/08/velodyne/*.bin"))
    for seed, (path, unit) in enumerate(zip(paths, CANDIDATE_UNITS, strict=False)):
        xyz = np.fromfile(path, np.float32).reshape(-1, 4)[:, :3]
        np.testing.assert_array_equal(preprocess_bytes(encode_npy(xyz)).xyz, xyz)
        pitch = Rotation.from_euler("y", 10 + 5 * seed, degrees=True)
        up = preprocess_bytes(encode_npy(pitch.apply(xyz))).frame.up
        assert measure_angle(up, pitch.apply([0, 0, 1])) < 5
        data, up = encode_rotated(xyz, seed, unit)
        frame = preprocess_bytes(data).frame
        assert frame.units.name == unit
        assert measure_angle(frame.up, up) < 5


def test_reported_values_reproduce_the_result():
    data, _ = encode_rotated(STREET, 1, "ft")
    sweep = preprocess_bytes(data, up="auto", units="auto")
    up, units = sweep.input_metadata["up"], sweep.input_metadata["units"]
    assert f"up={up} and units=ft" in sweep.warnings[0]
    np.testing.assert_array_equal(preprocess_bytes(data, up=up, units=units).xyz, sweep.xyz)


def test_one_option_leaves_the_other_to_the_estimate():
    data = encode_npy(STREET[:, [1, 2, 0]] * 1000)
    for options in {"up": "y"}, {"units": "mm"}:
        metadata = preprocess_bytes(data, **options).input_metadata
        assert (metadata["up"], metadata["units"]) == ("y", "mm")


@pytest.mark.parametrize(("pitch_deg", "shear_deg"), [(12, 0), (20, 0), (0, 10)])
def test_walls_distinguish_pitch_from_slope(pitch_deg, shear_deg):
    rng = np.random.default_rng(0)
    wall = rng.uniform((9, -8, -1.7), (9, 8, 5), (6000, 3))  # across the street
    xyz = rng.permutation(np.concatenate([STREET, wall]))
    xyz[:, 2] += np.tan(np.radians(shear_deg)) * xyz[:, 0]
    rotation = Rotation.from_euler("y", pitch_deg, degrees=True)
    up = preprocess_bytes(encode_npy(rotation.apply(xyz))).frame.up
    assert measure_angle(up, rotation.apply([0, 0, 1])) < 2


@pytest.mark.parametrize(
    "xyz",
    [
        np.random.default_rng(0).normal(0, 0.05, (5000, 3)),
        np.ones((1000, 3)),
        np.linspace((1, 1, 1), (1e29, 1, 1), 1000),
        STREET[:50],
        np.random.default_rng(0).uniform(-1, 1, (5000, 3)) * (3000, 3000, 400),
    ],
    ids=["small object", "one location", "huge line", "few points", "random volume"],
)
def test_weak_evidence_keeps_z_and_metres(xyz):
    sweep = preprocess_bytes(encode_npy(xyz))
    assert (sweep.input_metadata["up"], sweep.input_metadata["units"]) == ("z", "m")
    assert "up=z and units=m" in " ".join(
        check_sweep(sweep, Manifest(Architecture(), SEMANTIC_KITTI))
    )


def test_consensus_covers_weak_sweeps_but_not_another_sensor():
    files = [encode_rotated(simulate_sweep(i, 16, 1024).points[:, :3], 3, "cm") for i in range(3)]
    sources = [data for data, _ in files] + [b"\x93NUMPY truncated"]
    consensus = estimate_sensor_orientation(sources, read_cloud, SensorOptions())
    assert consensus.matches(Orientation(files[0][1], "cm"))

    def estimate_frame(data):
        return preprocess_cloud(read_cloud(data), SensorOptions(), TRAINING_DATA, consensus).frame

    for data in *sources[:3], encode_rotated(STREET[:50], 3, "cm")[0]:
        assert estimate_frame(data).estimate == consensus
    assert estimate_frame(encode_npy(STREET)).estimate == Orientation((0, 0, 1), "m")


def test_consensus_needs_a_majority():
    level, inverted = Orientation((0, 0, 1), "m"), Orientation((0, 0, -1), "m")
    assert find_consensus([]) is None
    assert find_consensus([level, inverted]) is None
    assert find_consensus([level, inverted, inverted._replace(is_supported=False), level]) == level


def test_training_generates_both_classes_and_finite_weights():
    examples = [example for seed in range(16) for example in generate_examples(seed)]
    assert {example.is_correct for example in examples} == {False, True}
    scorer = HypothesisScorer()
    train_scorer(scorer, examples, 3)
    assert all(weight.isfinite().all() for weight in scorer.parameters())
