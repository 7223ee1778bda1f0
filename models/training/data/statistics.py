"""The pass over the training scans that validates them and computes their statistics."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from models.array_types import Array
from models.clouds.point_cloud import subsample_rows
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.completion.voxel_io import detect_z_offset, read_target
from models.datasets.scans import ScanReader, read_raw_labels
from models.datasets.semantic_kitti import Frame
from models.errors import InputError
from models.geometry.completion_grid import GRID_VOXEL_SIZE_M
from models.geometry.viewpoint import estimate_ground_z
from models.training.data.instance_paste import (
    RARE_CLASS_FRACTION,
    InstanceDatabase,
    ObjectInstance,
    extract_instances,
)
from models.training.data.riders import synthesise_riders
from models.training.recipe import Recipe

# Wraps an iterable in a progress display. The arguments are the items, a description and a total.
type ProgressTracker = Callable[[Iterable[Any], str, float], Iterable[Any]]
MAX_ANALYSED_SCANS = 600
MAX_THREADS = 4  # The analysis holds the GIL for part of the time.


@dataclass(frozen=True)
class DatasetStatistics:
    label_counts: Array  # (labels,) points with each label of the `LabelSpace`.
    effective_counts: Array  # (labels,) from `LabelSpace.estimate_counts`.
    instances: InstanceDatabase
    tall_labels: Array  # The labels of most of the points above the sensor.
    training_data: TrainingData


@dataclass(frozen=True)
class _ScanSummary:
    instances: list[ObjectInstance]
    overhead_labels: Array  # The labels of the points more than 0.5 m above the sensor.
    intensity_sample: Array | None
    size_metrics: tuple[float, float, float]  # Points, points per voxel and median range.


def skip_tracking[T](items: Iterable[T], description: str, total: float) -> Iterable[T]:
    """A `ProgressTracker` that displays nothing."""
    return items


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)
    return [items[index] for index in indices]


def count_labels(
    frames: Sequence[Frame], reader: ScanReader, track: ProgressTracker = skip_tracking
) -> Array:
    """Return the point count per label. This validates every label file before training starts."""
    counts = np.zeros(len(reader.label_space.members) + 1, np.int64)
    # A scan is read only if its bytes per label differ from those of the last validated scan.
    validated_ratio = 0.0
    for frame in track(frames, "Checking labels", len(frames)):
        raw_labels = reader.read_frame(frame)[1] if frame.is_cloud_file else read_raw_labels(frame)
        ratio = frame.scan_path.stat().st_size / max(len(raw_labels), 1)
        if ratio != validated_ratio or not len(raw_labels):
            reader.read_scan(frame)
            validated_ratio = ratio
        counts += np.bincount(reader.map_labels(frame, raw_labels) + 1, minlength=len(counts))
    return counts[1:]


def count_target_labels(
    frames: Sequence[Frame], reader: ScanReader, track: ProgressTracker
) -> tuple[Array, int, float]:
    """Validate the targets. Return the voxels per class, maximum z offset and median ground z."""
    ground_levels = []
    counts, z_offset = np.zeros(len(reader.scheme.categories) + 2, np.int64), 0
    for frame in track(frames, "Checking targets", len(frames)):
        counts += np.bincount(read_target(frame, reader.scheme).ravel() + 1, minlength=len(counts))
        xyz = reader.read_scan(frame).xyz
        offset = detect_z_offset(frame, xyz)
        z_offset = max(z_offset, offset)
        ground_levels.append(estimate_ground_z(xyz.T[::4]) + offset * GRID_VOXEL_SIZE_M)
    return counts[1:], z_offset, round(float(np.median(ground_levels)), 2)


def compute_statistics(
    frames: Sequence[Frame],
    reader: ScanReader,
    recipe: Recipe,
    track: ProgressTracker = skip_tracking,
) -> DatasetStatistics:
    """Analyse the training frames.

    The data sets without options of their own, or else the first one, define the model's intensity
    scale. The others are adapted to it, as `segment` adapts any input.
    """
    label_counts = count_labels(frames, reader, track)
    if not label_counts.any():
        raise InputError("every training label is an ignored id: check `classes` and `ignore`")
    effective_counts = reader.label_space.estimate_counts(label_counts)
    rare_mask = effective_counts < RARE_CLASS_FRACTION * label_counts.sum()

    def summarise_frames(subset: Sequence[Frame], reader: ScanReader) -> list[_ScanSummary]:
        subset = select_evenly(subset, MAX_ANALYSED_SCANS)
        # Concurrent threads would each read the same large map.
        max_threads = MAX_THREADS if all(frame.tile is None for frame in subset) else 1
        with ThreadPoolExecutor(min(torch.get_num_threads(), max_threads)) as executor:
            results = executor.map(
                lambda frame: _summarise_scan(frame, reader, recipe, effective_counts, rare_mask),
                subset,
            )
            return list(track(results, "Analysing scans", len(subset)))

    primary_name = frames[0].options.name if all(frame.options.name for frame in frames) else ""
    summaries = summarise_frames([f for f in frames if f.options.name == primary_name], reader)
    training_data = _build_training_data(summaries, recipe)
    if other_frames := [frame for frame in frames if frame.options.name != primary_name]:
        adapted_data = replace(training_data, intensity_optional=True)
        summaries += summarise_frames(other_frames, replace(reader, training_data=adapted_data))
    instances = [instance for summary in summaries for instance in summary.instances]
    instances += list(synthesise_riders(instances, reader.scheme.names))
    overhead_labels = np.concatenate([summary.overhead_labels for summary in summaries])
    overhead_counts = np.bincount(overhead_labels + 1)[1:]
    tall_labels = np.flatnonzero(overhead_counts > 0.15 * overhead_counts.sum())
    return DatasetStatistics(
        label_counts, effective_counts, InstanceDatabase(instances), tall_labels, training_data
    )


def _summarise_scan(
    frame: Frame, reader: ScanReader, recipe: Recipe, label_counts: Array, rare_mask: Array
) -> _ScanSummary:
    sweep, raw_labels = reader.read_frame(frame)
    raw_labels = raw_labels[sweep.valid_mask]
    scan = reader.build_scan(frame, sweep, raw_labels)
    instances = []
    if recipe.augmentation.paste:
        # Without poses, the frames may be unrelated, and so may their instance ids.
        is_tracked = (frame.sequence_directory / "poses.txt").is_file()
        scope = frame.sequence if is_tracked else f"{frame.sequence}:{frame.name}"
        instances = list(extract_instances(scan, raw_labels, label_counts, rare_mask, scope))
    x, y, z = np.floor(scan.xyz * recipe.architecture.voxels_per_metre).astype(np.int64)
    voxel_count = 1 + int(np.count_nonzero(np.diff(np.sort((x << 40) + (y << 20) + z))))
    return _ScanSummary(
        instances,
        scan.label[scan.xyz[2] > 0.5].astype(np.int16),
        None if sweep.intensity is None else subsample_rows(sweep.intensity, 4096),
        (len(scan), len(scan) / voxel_count, sweep.geometry.median_range if sweep.geometry else 0),
    )


def _build_training_data(summaries: Sequence[_ScanSummary], recipe: Recipe) -> TrainingData:
    size_metrics = np.quantile([summary.size_metrics for summary in summaries], 0.75, axis=0)
    point_count, points_per_voxel, median_range = size_metrics.round(2).tolist()
    samples = [s.intensity_sample for s in summaries if s.intensity_sample is not None]
    levels = np.linspace(0, 1, 33)
    quantiles = np.quantile(np.concatenate(samples), levels).tolist() if samples else []
    return TrainingData(
        intensity_quantiles=tuple(round(value, 4) for value in quantiles),
        intensity_optional=recipe.augmentation.drop_intensity > 0 or len(samples) < len(summaries),
        points_per_sweep=point_count,
        points_per_voxel=points_per_voxel,
        median_range_m=median_range,
    )
