"""Point cloud files that store their labels in a field, and the tiling of large maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.clouds.io.reader import read_cloud, read_cloud_bytes
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.sweep import PreprocessedSweep, preprocess_cloud
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.semantic_kitti import Frame, group_by_sequence
from models.errors import InputError

TILE_SIZE_M = 50.0
MIN_TILE_POINTS = 200
MAX_SWEEP_POINTS = 400_000  # A larger cloud is tiled even if it surrounds its origin.
VIRTUAL_SENSOR_HEIGHT_M = 1.7
_LIMITS = CloudLimits(max_bytes=8 * 2**30, max_points=10**9)


@dataclass(frozen=True)
class CloudFile:
    sweep: PreprocessedSweep
    raw_labels: Array  # (N,) uint32 for every row of the file; zeros without a label field.

    @cached_property
    def tile_indices(self) -> list[Array]:
        """The indices into `sweep.xyz` of each tile. It is empty for a single sweep."""
        xyz, geometry = self.sweep.xyz, self.sweep.geometry
        if geometry is None or (geometry.is_sensor_centred and len(xyz) <= MAX_SWEEP_POINTS):
            return []
        x, y = np.floor((xyz[:, :2] - geometry.centre[:2]) / TILE_SIZE_M + 0.5).T
        keys = x * 2.0**24 + y
        order = np.argsort(keys, kind="stable")
        tiles = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        return [tile for tile in tiles if len(tile) >= MIN_TILE_POINTS]

    @cached_property
    def valid_labels(self) -> Array:
        return np.asarray(self.raw_labels[self.sweep.valid_mask])

    def extract_tile(self, tile: int) -> "CloudFile":
        """Return one tile, in the frame of a virtual sensor above the ground at its centre."""
        indices, sweep = self.tile_indices[tile], self.sweep
        xyz = sweep.xyz[indices]
        ground_z = np.quantile(xyz[:, 2], 0.1)
        origin = np.array([*np.median(xyz[:, :2], axis=0), ground_z + VIRTUAL_SENSOR_HEIGHT_M])
        tile_sweep = replace(
            sweep,
            xyz=(xyz - origin).astype(np.float32),
            intensity=None if sweep.intensity is None else sweep.intensity[indices],
            valid_mask=np.ones(len(indices), bool),
            geometry=None,
        )
        return CloudFile(tile_sweep, self.valid_labels[indices])


def load_cloud_file(frame: Frame, sensor: SensorOptions, training_data: TrainingData) -> CloudFile:
    """Read the file of `frame`, or its tile. The most recent file is cached for its other tiles."""
    label_field = frame.options.label_field if frame.label_path else None
    status = frame.scan_path.stat()
    version = status.st_mtime_ns, status.st_size
    cloud_file = _read_cloud_file(frame.scan_path, version, label_field, sensor, training_data)
    return cloud_file if frame.tile is None else cloud_file.extract_tile(frame.tile)


def find_stale_label_files(frames: Sequence[Frame], sensor: SensorOptions) -> list[str]:
    """Return a warning per sequence in which a cloud's `label` field contradicts its label file."""
    warnings = []
    candidates = [f for f in frames if f.label_path and not f.is_cloud_file]
    for sequence in group_by_sequence([f for f in candidates if f.scan_path.suffix != ".bin"]):
        for frame in sequence:
            try:
                cloud = _read_cloud(frame.scan_path, frame.options.sensor or sensor)
                field_labels = _read_label_field(cloud, "label")
            except InputError:  # The sequence has no usable field, or the reader reports it later.
                break
            file_labels = np.fromfile(str(frame.label_path), "<u4")
            if not np.array_equal(field_labels & 0xFFFF, file_labels & 0xFFFF):
                warnings.append(
                    f"warning: the label field of {frame.scan_path} differs from "
                    f"{frame.label_path}, which is used: pass --label-field label to use the field"
                )
                break
    return warnings


@lru_cache(maxsize=1)
def _read_cloud_file(
    path: Path,
    version: tuple[int, int],
    label_field: str | None,
    sensor: SensorOptions,
    training_data: TrainingData,
) -> CloudFile:
    """`version` is unused except as a cache key."""
    try:
        cloud = _read_cloud(path, sensor)
        labels = (
            _read_label_field(cloud, label_field) if label_field else np.zeros(len(cloud), "u4")
        )
        return CloudFile(preprocess_cloud(cloud, sensor, training_data), labels)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def _read_cloud(path: Path, sensor: SensorOptions) -> PointCloud:
    return read_cloud(read_cloud_bytes(path, _LIMITS), sensor, filename=path.name, limits=_LIMITS)


def _read_label_field(cloud: PointCloud, label_field: str) -> Array:
    """Return (N,) uint32 labels. CloudCompare stores them as floats, with NaN for no label."""
    name = cloud.find_field(label_field, label_field.lower())
    if name is None or cloud.fields[name].dtype.kind not in "fiub":
        raise InputError(
            f"label_field is {label_field!r}, which is not a numeric field: the cloud has "
            f"{', '.join(map(ascii, list(cloud.fields)[:32]))}"
        )
    values = cloud.fields[name].astype(np.float64)
    values[np.isnan(values)] = 0
    invalid_mask = (values != np.rint(values)) | (values < 0) | (values >= 2**32)
    if invalid_mask.any():
        raise InputError(
            f"the field {name!a} must contain non-negative integer ids, not "
            f"{values[invalid_mask][0]:g}: use 0 for an unlabelled point"
        )
    return np.asarray(values, np.uint32)
