"""Accuracy and calibration of a model on sweeps, on their merged map and on other sensors.

    python -m benchmarks.accuracy KITTI [--split 08:0-9] [--model DIRECTORY] [--other DIRECTORY]

The name of each `--other` directory must be a label map preset, such as pandaset.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.datasets.label_maps import parse_label_map
from models.datasets.semantic_kitti import Frame, find_frames, group_by_sequence, read_poses
from models.datasets.splits import select_frames
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.segmentation.segmenter import Segmenter
from models.training.evaluation.evaluator import EvaluationOptions, Evaluator
from models.training.evaluation.metrics import MIN_CLASS_POINTS

THINNING_VOXEL_SIZE_M = 0.1


def print_scores(title: str, evaluator: Evaluator) -> None:
    scores = evaluator.compute_scores()["segmentation"]
    class_scores = ", ".join(
        f"{name} {100 * row['iou']:.1f}"
        for name, row in scores["classes"].items()
        if row["count"] >= MIN_CLASS_POINTS
    )
    print(
        f"{title}: accuracy {scores['accuracy']:.1%}, mIoU {100 * scores['miou_well_measured']:.1f}"
        f", calibration error {scores['calibration_error']:.3f}\n    {class_scores}",
        flush=True,
    )


def score_sequences(segmenter: Segmenter, frames: Sequence[Frame], votes: int | None) -> None:
    """Score each sequence sweep by sweep, merged, and merged and thinned, on the same points."""
    titles = ("sweeps", "merged", "sweeps, on the thinned points", "merged and thinned")
    evaluators = {title: Evaluator(segmenter, None, EvaluationOptions()) for title in titles}

    def predict_points(xyz: Array, intensity: Array) -> tuple[Array, Array]:
        prediction = segmenter.predict(xyz, intensity, votes)
        return prediction.labels, prediction.confidence

    for sequence in group_by_sequence(frames):
        poses = read_poses(sequence)
        assert poses is not None, f"sequence {sequence[0].sequence} has no poses"
        scans = [evaluators["sweeps"].reader.read_scan(frame) for frame in sequence]
        transforms = zip(np.linalg.inv(poses[0]) @ poses, scans, strict=True)
        xyz = np.concatenate([(t[:3, :3] @ s.xyz + t[:3, 3:]).T for t, s in transforms])
        xyz, merged = xyz.astype(np.float32), scans[0].append_points(scans[1:])
        truth, intensity = merged.label.astype(int), merged.intensity
        x, y, z = np.floor(xyz.T / THINNING_VOXEL_SIZE_M).astype(np.int64)
        retained = np.unique((x << 40) + (y << 20) + z, return_index=True)[1]
        sweep_results = [predict_points(scan.xyz.T, scan.intensity) for scan in scans]
        labels, confidence = map(np.concatenate, zip(*sweep_results, strict=True))
        results = (
            (truth, labels, confidence),
            (truth, *predict_points(xyz, intensity)),
            (truth[retained], labels[retained], confidence[retained]),
            (truth[retained], *predict_points(xyz[retained], intensity[retained])),
        )
        for title, result in zip(titles, results, strict=True):
            evaluators[title].add_points(*result)
    for title, evaluator in evaluators.items():
        print_scores(title, evaluator)


def score_other_dataset(segmenter: Segmenter, root: Path, votes: int | None) -> None:
    options = EvaluationOptions(votes=votes, label_map=parse_label_map(root.name))
    evaluator = Evaluator(segmenter, None, options)
    for frame in find_frames([root]):
        evaluator.add_frame(frame)
    print_scores(root.name, evaluator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("--split", default="08:0-9")
    parser.add_argument("--model", type=Path, default=STARTER_DIRECTORY)
    parser.add_argument("--votes", type=int)
    parser.add_argument("--other", type=Path, action="append", default=[])
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.model)
    frames = select_frames(find_frames([arguments.kitti]), arguments.split)
    if frames:
        score_sequences(segmenter, frames, arguments.votes)
    for root in arguments.other:
        score_other_dataset(segmenter, root, arguments.votes)


if __name__ == "__main__":
    main()
