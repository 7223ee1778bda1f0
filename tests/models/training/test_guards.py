"""Rejection of inputs that would produce a wrong model or an inflated score."""

import shutil

import numpy as np
import pytest

from models.datasets.semantic_kitti import find_frames, read_poses
from models.errors import InputError
from models.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT
from tests.models.training.runs import create_run, finish_run


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "data")


def test_targets_that_merge_validation_frames_are_not_trained_on(dataset, voxel_root, tmp_path):
    training_run = create_run(
        dataset, tmp_path, voxel_root=voxel_root, completion=None, val="00:2-2"
    )
    sampled_indices = np.flatnonzero(training_run.sampler.target_probabilities)
    assert [training_run.splits.train[index].sequence for index in sampled_indices] == ["01"]


def test_a_class_with_id_0_is_not_completed(dataset, voxel_root, tmp_path):
    classes = {"ground": [0, 40, 48, 72], "rest": [10, 30, 50, 51, 70, 71, 80, 81]}
    training_run = create_run(
        dataset, tmp_path, voxel_root=voxel_root, completion=None, classes=classes
    )
    assert not training_run.trainer.recipe.completion
    with pytest.raises(InputError, match="contains no target"):
        create_run(dataset, tmp_path, voxel_root=tmp_path, completion=None)


def test_a_finished_run_rejects_changes_that_it_would_not_apply(dataset_copy, tmp_path, run):
    directory = tmp_path / "run"
    finish_run(create_run(dataset_copy, directory))
    assert finish_run(create_run(dataset_copy, directory)) == []
    for change in ({"steps": 2}, {"votes": 4}, {"notice": "Mine."}):
        with pytest.raises(InputError, match="already completed 4 steps"):
            create_run(dataset_copy, directory, **change)
    with pytest.raises(InputError, match="differs in preset"):
        create_run(dataset_copy, directory, preset="paper")

    labels = dataset_copy / "sequences/00/labels/000001.label"
    np.full_like(np.fromfile(labels, "<u4"), 40).tofile(labels)
    with pytest.raises(InputError, match="differs in the labels"):
        create_run(dataset_copy, directory)

    (directory / LAST_CHECKPOINT).unlink()
    with pytest.raises(InputError, match=f"contains {BEST_CHECKPOINT}"):
        create_run(dataset_copy, directory)
    assert "3 scans (01)" in run("evaluate data --model run")


def test_a_run_is_not_validated_on_its_training_scans(dataset_copy, tmp_path, run):
    finish_run(create_run(dataset_copy, tmp_path / "run"))
    shutil.copytree(dataset_copy / "sequences/00", dataset_copy / "sequences/02")
    assert "not the validation scans" in run("evaluate data --model run", fails=True)


def test_the_error_names_a_file_corrupted_during_a_run(dataset_copy, tmp_path):
    training_run = create_run(dataset_copy, tmp_path / "run")
    for labels in dataset_copy.glob("sequences/00/labels/*"):
        labels.write_bytes(b"1234")
    with pytest.raises(InputError, match="one uint32 per point"):
        finish_run(training_run)


def test_timestamped_scans_need_exactly_one_pose_each(dataset_copy, tmp_path):
    for scan in dataset_copy.glob("sequences/00/*/00000?.*"):
        if "000001" in scan.name:
            scan.unlink()
        else:
            scan.rename(scan.with_stem(f"1700000{scan.stem}"))
    with pytest.raises(InputError, match="3 poses for 2 scans"):
        read_poses(find_frames([dataset_copy / "sequences/00"]))
    assert (
        len(create_run(dataset_copy, tmp_path / "run").splits.train) == 2
    )  # training needs no poses


def test_simulating_a_scan_overwrites_no_other_labels(run):
    for _ in range(2):
        run("simulate street -o scan.bin --beams 8")
    assert "--overwrite" in run("simulate street -o scan.bin --beams 8 --seed 1", fails=True)
