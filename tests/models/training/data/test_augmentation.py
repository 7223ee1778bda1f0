"""Beam estimation, augmentations and batch sampling."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.beams import estimate_beam_indices
from models.datasets.label_space import LabelSpace
from models.datasets.scans import ScanReader, read_raw_labels
from models.datasets.semantic_kitti import find_frames
from models.datasets.synthetic.street import simulate_sweep
from models.datasets.synthetic.writer import write_sweep
from models.training.data import transforms
from models.training.data.frame_pool import FramePool
from models.training.data.instance_paste import InstanceDatabase, extract_instances
from models.training.data.kerbs import raise_sidewalk
from models.training.data.riders import synthesise_riders
from models.training.recipe import Recipe
from tests.models.training.runs import create_run

CLASS_NAMES = SEMANTIC_KITTI.names
PERSON, BUILDING = CLASS_NAMES.index("person"), CLASS_NAMES.index("building")
READER = ScanReader(LabelSpace(SEMANTIC_KITTI), SensorOptions(), TrainingData())


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """A scan, its raw_labels labels and its point count per class and its mask of rare classes."""
    directory = tmp_path_factory.mktemp("street")
    write_sweep(
        simulate_sweep(1, 64, 1024), directory / "velodyne/0.bin", directory / "labels/0.label"
    )
    (frame,) = find_frames([directory])
    scan = READER.read_scan(frame)
    counts = np.bincount(scan.label.astype(int), minlength=len(CLASS_NAMES))
    return scan, read_raw_labels(frame), counts, counts < 0.015 * counts.sum()


@pytest.mark.parametrize("shuffled", [False, True])
def test_beams_are_estimated_from_the_order_or_the_elevation(shuffled, street):
    scan = street[0]
    order = np.random.default_rng(0).permutation(len(scan)) if shuffled else np.arange(len(scan))
    beams = estimate_beam_indices(scan.compute_azimuth()[order], scan.compute_elevation()[order])
    truth = np.rint((2 - np.degrees(scan.compute_elevation()[order])) * 63 / 26.8)
    assert (beams == (64 - truth if shuffled else truth)).mean() > 0.98


def test_dropping_beams_keeps_entire_beams(street):
    scan = street[0]
    retained = transforms.drop_beams(scan, 4, np.random.default_rng(0))
    beams = np.unique(retained.beam)
    assert np.diff(beams).tolist() == [4] * 15 and len(retained) == np.isin(scan.beam, beams).sum()


@pytest.mark.parametrize("seed", range(4))
def test_mixing_swaps_a_region_and_keeps_labels_with_points(seed, street):
    scan = street[0]
    mixed = transforms.mix_scans(
        scan, scan, transforms.Sector(0.0, 2.0), np.random.default_rng(seed)
    )
    assert 0.05 < (mixed.source_index < 0).mean() < 0.8
    actual, expected = (s.table[:6, np.lexsort(s.xyz)] for s in (mixed, scan))
    np.testing.assert_array_equal(actual, expected)


def test_upward_extension_adds_only_tall_classes_above_the_top_beam(street):
    scan = street[0]
    raised = transforms.extend_upwards(scan, np.array([BUILDING]), np.random.default_rng(0))
    added = raised.select_points(raised.source_index < 0)
    assert len(raised) - len(added) == len(scan) and set(added.label) == {BUILDING}
    assert np.median(added.compute_elevation()) > scan.compute_elevation().max()


@pytest.mark.parametrize("seed", range(4))
def test_a_new_sidewalk_raises_road_points_along_their_rays(seed, street):
    scan = street[0]
    raised = raise_sidewalk(scan, scan, CLASS_NAMES, np.random.default_rng(seed))
    changed = raised.label != scan.label
    before, after = scan.select_points(changed), raised.select_points(changed)
    assert (set(before.label), set(after.label)) == (
        {CLASS_NAMES.index("road")},
        {CLASS_NAMES.index("sidewalk")},
    )
    assert 0.029 < np.median(after.xyz[2] - before.xyz[2]) < 0.161
    np.testing.assert_allclose(after.compute_elevation(), before.compute_elevation(), atol=1e-5)
    np.testing.assert_array_equal(
        raised.select_points(~changed).table, scan.select_points(~changed).table
    )
    assert raise_sidewalk(scan, scan, ["ground", "other"], np.random.default_rng(seed)) is scan


def test_pasted_objects_stand_on_the_ground_and_occlude_the_scene(street):
    scan = street[0]
    people = [instance for instance in extract_instances(*street, "0") if instance.label == PERSON]
    pasted = InstanceDatabase(people).paste_instances(scan, 20, np.random.default_rng(0))
    added = pasted.select_points(pasted.source_index < 0)
    assert len(added) > 200 and set(added.label) == {PERSON}
    assert -1.85 < added.xyz[2].min() < -1.4 and added.xyz[2].max() < 0.7
    assert len(scan) - (len(pasted) - len(added)) > len(added) / 4


def test_a_standing_and_a_walking_person_may_share_an_instance_number(street):
    scan, raw_labels, *class_statistics = street
    people = [instance for instance in extract_instances(*street, "0") if instance.label == PERSON][
        :2
    ]
    raw_labels = raw_labels.copy()
    for instance, raw_id in zip(people, (30, 254), strict=True):
        raw_labels[instance.scan.source_index.astype(int)] = 999 << 16 | raw_id
    actual = [
        c
        for c in extract_instances(scan, raw_labels, *class_statistics, "0")
        if c.identity[1] >> 16 == 999
    ]
    assert [len(instance.scan) for instance in actual] == [
        len(instance.scan) for instance in people
    ]


def test_cyclists_are_synthesised_only_if_real_ones_are_rare(street):
    person = next(
        instance for instance in extract_instances(*street, "0") if instance.label == PERSON
    )
    instances = [person, replace(person, label=CLASS_NAMES.index("bicycle"))]
    rider = CLASS_NAMES.index("bicyclist")
    synthesised = list(synthesise_riders(instances, CLASS_NAMES))
    assert synthesised and all(set(instance.scan.label) == {rider} for instance in synthesised)
    assert set(person.scan.label) == {PERSON}
    real = [replace(person, label=rider, identity=("0", number)) for number in range(5)]
    assert not list(synthesise_riders([*instances, *real], CLASS_NAMES))


def test_intensity_is_distorted_within_its_range_and_sometimes_dropped(dataset, street, tmp_path):
    rng = np.random.default_rng(0)
    draws = np.array([transforms.distort_intensity(street[0], 0.25, rng) for _ in range(20)])
    assert draws.min() >= 0 and draws.max() <= 1 and np.ptp(np.median(draws, axis=1)) > 0.1

    training_run = create_run(dataset, tmp_path)
    dropped = [
        sample.intensity is None
        for number in range(40)
        for sample in training_run.sampler.sample_batch(number)
    ]
    assert 0.15 < np.mean(dropped) < 0.45 and training_run.manifest.data.intensity_optional


def test_a_batch_depends_on_only_its_index(dataset, tmp_path):
    first, second = (create_run(dataset, tmp_path).sampler for _ in range(2))
    assert not torch.equal(second.sample_batch(3)[0].position, first.sample_batch(4)[0].position)
    assert torch.equal(first.sample_batch(5)[1].position, second.sample_batch(5)[1].position)


def test_frames_of_one_location_share_its_sampling_probability(dataset):
    frames = find_frames([dataset])[:4]  # Three are within 8 m, and one is in another sequence.
    assert FramePool(frames, [], READER, Recipe()).probabilities == pytest.approx(
        [1 / 6] * 3 + [1 / 2]
    )
