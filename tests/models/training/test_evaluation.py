"""Metrics and the `evaluate` command."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.training.evaluation.metrics import ConfusionMatrix
from tests.models.training.runs import (
    create_run,
    finish_run,
    parse_scores,
)


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4)), min_size=1), st.integers(0, 9))
def test_iou_is_counted_over_all_scans_together(pairs, split_index):
    truth, predicted = np.array(pairs).T
    confusion = ConfusionMatrix(list("abcde"))
    confusion.add_labels(truth[:split_index], predicted[:split_index])
    confusion.add_labels(truth[split_index:], predicted[split_index:])
    valid_pairs = [pair for pair in pairs if pair[0] != -1]
    iou = [
        valid_pairs.count((c, c)) / max(sum(c in pair for pair in valid_pairs), 1) for c in range(5)
    ]
    scores = confusion.compute_segmentation_scores()
    assert [row["iou"] for row in scores["classes"].values()] == pytest.approx(iou)
    assert scores["miou"] == pytest.approx(sum(iou) / 5)
    assert scores["accuracy"] == pytest.approx(
        sum(a == b for a, b in valid_pairs) / max(len(valid_pairs), 1)
    )


def test_small_classes_are_excluded_from_the_well_measured_miou():
    confusion = ConfusionMatrix(["big", "small"])
    confusion.add_labels(np.repeat([0, 1], [500, 499]), np.zeros(999, int))
    assert confusion.compute_segmentation_scores()["miou_well_measured"] == pytest.approx(500 / 999)


def test_completion_counts_occupancy_regardless_of_class():
    confusion = ConfusionMatrix(["empty", "a", "b"])
    confusion.add_labels(np.array([1, 1, 2, 2, 2, 0, 0, -1]), np.array([1, 2, 2, 0, 0, 1, 0, 1]))
    scores = confusion.compute_completion_scores()
    assert (scores["iou"], scores["precision"], scores["recall"]) == (3 / 6, 3 / 4, 3 / 5)
    assert scores["miou"] == pytest.approx((1 / 3 + 1 / 4) / 2)


def test_predictions_need_no_labels_and_keep_every_point(dataset, tmp_path, run):
    data = shutil.copytree(dataset, tmp_path / "data")
    shutil.rmtree(data / "sequences/01/labels")
    scan = data / "sequences/01/velodyne/000001.bin"
    points = np.fromfile(scan, "<f4").reshape(-1, 4)
    points[7, 0] = np.nan
    points.tofile(scan)
    assert "--predictions" in run("evaluate data --split test", fails=True)

    run("evaluate data --split test --predictions out --votes 1")
    run(f"segment {scan} -o segmented.label --votes 1")
    files = sorted((tmp_path / "out/sequences/01/predictions").iterdir())
    assert [file.name for file in files] == ["000000.label", "000001.label", "000002.label"]
    ids = np.fromfile(files[1], "<u4")
    assert len(ids) == len(points) and np.flatnonzero(ids == 0).tolist() == [7]
    assert files[1].read_bytes() == (tmp_path / "segmented.label").read_bytes()


def test_a_joint_checkpoint_is_scored_on_the_scenes_that_it_writes(
    dataset, voxel_root, tmp_path, run
):
    finish_run(
        create_run(
            dataset, tmp_path / "run", voxel_root=voxel_root, completion=True, interaction=False
        )
    )
    command = f"evaluate {dataset} --model run --voxels {voxel_root} --completions out --json"
    scores = parse_scores(run(command))
    assert (scores["split"], scores["scans"], scores["targets"]) == ("01", 3, 1)

    voxels = voxel_root / "sequences/01/voxels"
    valid = np.unpackbits(np.fromfile(voxels / "000000.invalid", "u1")) == 0
    truth = np.fromfile(voxels / "000000.label", "<u2")[valid] > 0
    input_occupancy = np.unpackbits(np.fromfile(voxels / "000000.bin", "u1"))[valid] > 0
    ids = np.fromfile(tmp_path / "out/sequences/01/predictions/000000.label", "<u2")[valid]
    assert set(np.unique(ids)) <= {
        0,
        *(category.raw_ids[0] for category in SEMANTIC_KITTI.categories),
    }
    for name, occupancy in (("completion", ids > 0), ("input_completion", input_occupancy)):
        assert scores[name]["iou"] == pytest.approx(
            (truth & occupancy).sum() / (truth | occupancy).sum()
        )
