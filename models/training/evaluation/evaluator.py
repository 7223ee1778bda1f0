"""Scoring a model on a data set, and writing the benchmark's prediction files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.atomic_file import write_atomically
from models.clouds.class_schemes import ClassScheme
from models.clouds.options import SensorOptions
from models.datasets.beams import estimate_beam_indices
from models.datasets.completion.voxel_io import detect_z_offset, read_target, supports_completion
from models.datasets.label_maps import LabelMap
from models.datasets.label_space import IGNORE_INDEX, LabelSpace
from models.datasets.scans import ScanReader, map_raw_ids
from models.datasets.semantic_kitti import Frame
from models.errors import InputError
from models.geometry.completion_grid import GRID_SHAPE
from models.geometry.voxel_indices import EMPTY_CLASS, compute_in_bounds_mask, compute_voxel_indices
from models.segmentation.completion import Completer
from models.segmentation.segmenter import Segmenter
from models.training.evaluation.calibration import (
    BIN_COUNT,
    compute_calibration_error,
    compute_calibration_sums,
)
from models.training.evaluation.metrics import ConfusionMatrix


@dataclass(frozen=True)
class EvaluationOptions:
    sensor: SensorOptions = SensorOptions()
    votes: int | None = None
    beam_stride: int = 1  # One beam in this many is kept.
    prediction_directory: Path | None = None
    completion_directory: Path | None = None
    label_map: LabelMap | None = None  # If set, the scores are over its source classes.

    def __post_init__(self) -> None:
        if self.prediction_directory and self.beam_stride > 1:
            raise InputError("--predictions requires a label for every point: remove --beam-step")
        if self.prediction_directory and self.prediction_directory == self.completion_directory:
            raise InputError(
                "--predictions and --completions write the same file names: use two directories"
            )


class Evaluator:
    def __init__(
        self, segmenter: Segmenter, completer: Completer | None, options: EvaluationOptions
    ) -> None:
        if options.completion_directory and not completer:
            raise InputError(
                "--completions requires a completion branch: pass the checkpoint of a joint run, "
                "or a model exported with --completion, as --model"
            )
        self.segmenter, self.completer, self.options = segmenter, completer, options
        self.scheme = scheme = segmenter.manifest.scheme
        label_space = LabelSpace.from_label_maps(scheme, [options.label_map])
        self.reader = ScanReader(label_space, options.sensor, segmenter.manifest.data)
        self.truth_scheme = options.label_map.source_scheme if options.label_map else scheme
        self.point_confusion = ConfusionMatrix(self.truth_scheme.names)
        self._calibration_sums = np.zeros(BIN_COUNT)
        self.completion_confusion = ConfusionMatrix(["empty", *scheme.names])
        self.input_confusion = ConfusionMatrix(["empty", *scheme.names])
        self.scan_count = self.target_count = 0
        # The index is a completion class, so entry 0 stands for "empty" and "no label".
        self._raw_ids = np.array([0, *(category.raw_ids[0] for category in scheme.categories)])

    def add_frame(self, frame: Frame) -> None:
        options = self.options
        sweep, raw_labels = self.reader.read_frame(frame)
        beam_mask = _compute_beam_mask(sweep.xyz, options.beam_stride)
        xyz = sweep.xyz[beam_mask]
        intensity = None if sweep.intensity is None else sweep.intensity[beam_mask]
        prediction = self.segmenter.predict(xyz, intensity, options.votes)
        labels, confidence = np.full(len(beam_mask), IGNORE_INDEX), np.zeros(len(beam_mask))
        labels[beam_mask], confidence[beam_mask] = prediction.labels, prediction.confidence
        labels = sweep.scatter_to_input_rows(labels, IGNORE_INDEX)
        if frame.label_path:
            truth = map_raw_ids(raw_labels, self.truth_scheme, frame.label_path)
            truth[~sweep.scatter_to_input_rows(beam_mask, True)] = IGNORE_INDEX
            self.add_points(truth, labels, sweep.scatter_to_input_rows(confidence, 0))
        if options.prediction_directory:
            raw_ids = self._raw_ids[labels + 1].astype("<u4")
            _write_prediction(options.prediction_directory, frame, raw_ids)
        can_complete = supports_completion(self.scheme) and not options.label_map
        is_requested = options.completion_directory and frame.get_voxel_path("bin").is_file()
        if len(xyz) and (frame.has_target or is_requested) and can_complete:
            self._add_volume(frame, xyz, intensity, prediction.labels)
        self.scan_count += 1

    def add_points(self, truth: Array, predicted: Array, confidence: Array) -> None:
        """Score points, with `truth` in `truth_scheme` and `predicted` in the model's scheme."""
        if label_map := self.options.label_map:
            predicted = _convert_to_source_classes(predicted, truth, label_map, self.scheme)
        self.point_confusion.add_labels(truth, predicted)
        mask = truth != IGNORE_INDEX
        self._calibration_sums += compute_calibration_sums(
            confidence[mask], (truth == predicted)[mask]
        )

    def compute_scores(self) -> dict[str, Any]:
        """Return every score. `input_completion` scores the labelled sweep without completion."""
        points, completion = self.point_confusion, self.completion_confusion
        error = compute_calibration_error(self._calibration_sums, int(points.counts.sum()))
        segmentation = points.compute_segmentation_scores() | {"calibration_error": error}
        return {
            "scans": self.scan_count,
            "votes": self.options.votes or self.segmenter.manifest.votes,
            "segmentation": segmentation if points.counts.any() else None,
            "targets": self.target_count,
            "completion": (
                completion.compute_completion_scores() if completion.counts.any() else None
            ),
            "input_completion": (
                self.input_confusion.compute_completion_scores() if self.target_count else None
            ),
        }

    def _add_volume(self, frame: Frame, xyz: Array, intensity: Array | None, labels: Array) -> None:
        z_offset, completed_grid = detect_z_offset(frame, xyz.T), None
        if self.completer:
            completed_grid, _ = self.completer.complete_scene(xyz, intensity, z_offset)
            if directory := self.options.completion_directory:
                _write_prediction(directory, frame, self._raw_ids[completed_grid].astype("<u2"))
        if frame.has_target:
            target = read_target(frame, self.scheme)
            indices = compute_voxel_indices(xyz.T, z_offset)
            in_bounds_mask = compute_in_bounds_mask(indices)
            input_grid = np.full(GRID_SHAPE, EMPTY_CLASS, np.int16)
            input_grid[tuple(indices[:, in_bounds_mask])] = labels[in_bounds_mask] + 1
            self.input_confusion.add_labels(target, input_grid)
            if completed_grid is not None:
                self.completion_confusion.add_labels(target, completed_grid)
            self.target_count += 1


def _convert_to_source_classes(
    predicted: Array, truth: Array, label_map: LabelMap, scheme: ClassScheme
) -> Array:
    """Return the true source class if it includes the prediction, else the smallest that does."""
    targets = label_map.resolve_targets(scheme)
    # The last row and column are for `IGNORE_INDEX`.
    table = np.full((len(targets) + 1, len(scheme.categories) + 1), IGNORE_INDEX)
    for source_class in sorted(range(len(targets)), key=lambda index: -len(targets[index])):
        table[:, list(targets[source_class])] = source_class
    for source_class, classes in enumerate(targets):
        table[source_class, list(classes)] = source_class
    return np.asarray(table[truth, predicted])


def _compute_beam_mask(xyz: Array, beam_stride: int) -> Array:
    if beam_stride == 1:
        return np.ones(len(xyz), bool)
    x, y, z = xyz.T
    beams = estimate_beam_indices(np.arctan2(y, x), np.arctan2(z, np.hypot(x, y)))
    return np.asarray(beams % beam_stride == 0)


def get_prediction_path(directory: Path, frame: Frame) -> Path:
    sequence_name = frame.sequence_directory.name
    return directory / "sequences" / sequence_name / "predictions" / f"{frame.name}.label"


def _write_prediction(directory: Path, frame: Frame, raw_ids: Array) -> None:
    with write_atomically(get_prediction_path(directory, frame)) as temporary_path:
        temporary_path.write_bytes(raw_ids.tobytes())
