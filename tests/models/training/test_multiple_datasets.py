"""Label maps, self-training, time limits, temperature scaling and the light architecture."""

import shutil

import numpy as np
import pytest
import torch

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.datasets.label_maps import LABEL_MAP_PRESETS, parse_label_map
from models.datasets.label_space import LabelSpace
from models.errors import InputError
from models.js3c.serialisation.export import export_model, read_checkpoint
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse.backends.cpu.engine import CpuEngine
from models.training.config import build_config
from models.training.evaluation import calibration
from models.training.loop import run_training
from models.training.optimisers import compute_learning_rate
from models.training.run import TrainingRequest, TrainingRun
from tests.models.training.runs import (
    TINY_SETTINGS,
    create_run,
    finish_run,
    load_batch,
    parse_scores,
    read_progress,
)

CLASS_NAMES = SEMANTIC_KITTI.names
# The simulator's ids plus 100.
OTHER_LABELS = {
    "road": 140,
    "plants": {"ids": [170, 171], "classes": ["vegetation", "trunk"]},
    "built": {"ids": [150, 151], "classes": ["building", "fence"]},
}
OTHER_OPTIONS = {"labels": OTHER_LABELS, "ignore": [110, 130, 148, 172, 180, 181]}


@pytest.fixture
def other_dataset(dataset, tmp_path):
    """Sequence 00 with other label ids, and with intensity from 0 to 255."""
    directory = shutil.copytree(dataset / "sequences/00", tmp_path / "other/sequences/00")
    for path in directory.glob("labels/*"):
        (np.fromfile(path, "<u4") + 100).astype("<u4").tofile(path)
    for path in directory.glob("velodyne/*"):
        (np.fromfile(path, "<f4").reshape(-1, 4) * np.float32([1, 1, 1, 255])).tofile(path)
    return tmp_path / "other"


@pytest.mark.parametrize("preset", LABEL_MAP_PRESETS)
def test_each_preset_maps_to_semantic_kitti_classes(preset):
    label_map = parse_label_map(preset)
    space = LabelSpace.from_label_maps(SEMANTIC_KITTI, [label_map])
    labels = space.convert_source_classes(np.arange(len(label_map.targets)), label_map)
    assert [tuple(CLASS_NAMES[i] for i in space.members[k]) for k in labels] == [*label_map.targets]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("kitti360", "must be a mapping"),
        ({"labels": "waymo"}, "one of asprs, kitti360"),
        ({"label": "mcd"}, "one of labels"),
        ({"weight": 0}, "weight must be from"),
        ({"labels": {"a": 1, "b": 1}}, "listed twice"),
        ({"labels": {"a": {"ids": 1, "classes": []}}}, "must be class names"),
        ({"ignore": [3]}, "requires `labels`"),
    ],
)
def test_invalid_dataset_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_config({"datasets": {"other": options}})


def test_datasets_keep_their_own_ids_intensity_scale_and_weight(dataset, other_dataset, tmp_path):
    roots, settings = [dataset, other_dataset], {"val": "01", "augmentation.merge": 0.5}
    options = {"other": OTHER_OPTIONS | {"weight": 3}}
    training_run = create_run(roots, tmp_path / "run", datasets=options, **settings)
    pool = training_run.sampler.pool
    assert [frame.sequence for frame in pool.frames] == ["00"] * 3 + ["other/00"] * 3
    assert pool.probabilities[3:].sum() == pytest.approx(0.75)
    assert max(training_run.manifest.data.intensity_quantiles) <= 1
    original, mapped = pool.load_scan(0), pool.load_scan(3)
    np.testing.assert_allclose(mapped.intensity, original.intensity, atol=1e-5)
    membership = pool.reader.label_space.membership
    assert membership[mapped.label.astype(int), original.label.astype(int)].all()
    assert len(np.unique(mapped.label)) == 4
    assert np.isfinite([report.losses["segmentation"] for report in finish_run(training_run)]).all()

    with pytest.raises(InputError, match="differs in the data set options"):
        create_run(roots, tmp_path / "run", datasets={"other": OTHER_OPTIONS}, **settings)
    with pytest.raises(InputError, match="exactly one data set directory"):
        create_run(dataset, tmp_path / "new", datasets=options)
    with pytest.raises(InputError, match="not classes of the model"):
        create_run(roots, tmp_path / "new", datasets={"other": {"labels": {"tarmac": 140}}})


def test_a_label_map_scores_any_class_of_a_set_as_correct(dataset, other_dataset, tmp_path, run):
    (tmp_path / "map.yaml").write_text(str(OTHER_OPTIONS))
    output = run(
        "evaluate other --split 00:0-0 --label-map map.yaml --votes 1 --predictions out --json"
    )
    scores = parse_scores(output)["segmentation"]
    predicted = np.fromfile(tmp_path / "out/sequences/00/predictions/000000.label", "<u4")
    truth = np.fromfile(dataset / "sequences/00/labels/000000.label", "<u4") & 0xFFFF
    is_scored = np.isin(truth, [40, 70, 71, 50, 51])
    assert list(scores["classes"]) == list(OTHER_LABELS)
    assert scores["accuracy"] == pytest.approx(
        (predicted & ~np.uint32(1) == truth & ~np.uint32(1))[is_scored].mean()
    )


def test_pseudo_labels_are_the_teachers_predictions_for_the_same_points(dataset, tmp_path):
    settings = TINY_SETTINGS | {"batch": 8, "pseudo_label_threshold": 0, "augmentation.mix": 1}
    settings |= {"augmentation.distort_intensity": 0, "augmentation.drop_intensity": 0}
    request = TrainingRequest([dataset], tmp_path, settings, unlabelled_roots=[dataset])
    training_run = TrainingRun(request, CpuEngine("fp32"))
    assert "self-training: 3 unlabelled scans" in training_run.messages  # Not the validation scans.
    trainer, batch = training_run.trainer, load_batch(training_run, 0)
    student_indices, teacher_indices = batch.pseudo_label_indices
    assert len(student_indices) > 500 and (batch.labels[student_indices] == -1).all()
    assert torch.equal(
        batch.points[3, student_indices], batch.teacher_batch.points[3, teacher_indices]
    )

    teacher = trainer.averaged_model
    labels = teacher.assign_pseudo_labels(trainer.engine, batch).labels
    output, rows = teacher.segment_inputs(trainer.engine, batch.teacher_batch.split_inputs())
    expected = batch.labels.clone()
    expected[student_indices] = output.logits.argmax(1)[rows[teacher_indices]].short()
    assert torch.equal(labels, expected)
    assert len(finish_run(training_run)) == 4


def test_the_schedule_follows_the_time_limit_and_resumes(dataset, tmp_path):
    settings = {"steps": 10**6, "max_minutes": 600}
    training_run = create_run(dataset, tmp_path, **settings)
    training_run.trainer.elapsed_s = 0.93 * 36_000
    list(run_training(training_run, lambda: True))
    rate = training_run.trainer.learning_rate
    assert rate == pytest.approx(0.1 * compute_learning_rate(training_run.recipe, 200, 0.1))

    resumed = create_run(dataset, tmp_path, **settings)
    assert resumed.trainer.progress == pytest.approx(0.93)
    resumed.trainer.elapsed_s = 36_000 - 1e-9
    assert finish_run(resumed)[-1].scores and resumed.trainer.step == 3
    assert finish_run(create_run(dataset, tmp_path, **settings)) == []


def test_temperature_scaling_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (40_000, 5))
    is_correct = (logits + rng.gumbel(size=logits.shape)).argmax(1) == logits.argmax(1)
    sums = calibration.compute_temperature_sums(2 * logits, is_correct)
    assert calibration.select_temperature(sums) == pytest.approx(2, rel=0.07)
    sums = calibration.compute_calibration_sums(np.array([0.9, 0.9, 0.3]), np.array([1, 0, 1]))
    assert calibration.compute_calibration_error(sums, 3) == pytest.approx((0.8 + 0.7) / 3)


def test_a_light_model_exports_with_its_fitted_temperature(dataset, tmp_path):
    depths = {"architecture.encoder_depths": [0, 3, 2], "architecture.decoder_depths": [1, 0]}
    training_run = create_run(dataset, tmp_path / "run", temperature=None, **depths)
    temperature = finish_run(training_run)[-1].scores["temperature"]
    assert read_progress(tmp_path / "run").temperature == temperature != 1
    export_model(read_checkpoint(tmp_path / "run"), tmp_path / "model")
    xyz = training_run.sampler.pool.load_scan(0).xyz.T
    unscaled = training_run.manifest, training_run.trainer.averaged_model.segmentation
    expected = Segmenter(unscaled, RuntimeOptions("torch")).predict(xyz, None, 1, True).logits
    for engine in ("cpu", "onnx"):
        segmenter = Segmenter(tmp_path / "model", RuntimeOptions(engine, "fp32", "cpu"))
        actual = segmenter.predict(xyz, None, 1, True).logits
        np.testing.assert_allclose(actual * temperature, expected, atol=2e-3)
    with pytest.raises(InputError, match="needs 6 entries"):
        build_config(depths)
    with pytest.raises(InputError, match="validation split, which is empty"):
        create_run(dataset, tmp_path / "new", temperature=None, val="none")
