"""Labelled scans in memory, and the reader that loads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.clouds.class_schemes import ClassScheme
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.sweep import PreprocessedSweep, read_sweep
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.beams import estimate_beam_indices
from models.datasets.classes import MAX_RAW_ID
from models.datasets.cloud_files import load_cloud_file
from models.datasets.label_space import IGNORE_INDEX, LabelSpace
from models.datasets.semantic_kitti import Frame
from models.errors import InputError

_UNKNOWN_INDEX = -2


@dataclass(frozen=True)
class Scan:
    """Sensor-frame points with their attributes in one array, so that selection is one call."""

    table: Array  # (7, N) float32, with the rows that the properties name.

    @property
    def xyz(self) -> Array:
        return self.table[:3]

    @property
    def intensity(self) -> Array:
        """The intensity on the model's scale, or NaN if the file has none."""
        return self.table[3, :]

    @property
    def label(self) -> Array:
        return self.table[4, :]

    @property
    def beam(self) -> Array:
        return self.table[5, :]

    @property
    def source_index(self) -> Array:
        """Each point's index in the scan as it was read, or -1 if it came from another scan."""
        return self.table[6, :]

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def copy(self) -> "Scan":
        return Scan(self.table.copy())

    def select_points(self, mask: Array) -> "Scan":
        return Scan(self.table.compress(mask, axis=1))

    def append_points(self, others: Sequence["Scan"]) -> "Scan":
        """Return a new scan in which the points of `others` follow this scan's."""
        result = Scan(np.concatenate([self.table, *(other.table for other in others)], axis=1))
        result.source_index[len(self) :] = -1
        return result

    def compute_azimuth(self) -> Array:
        return np.asarray(np.arctan2(self.table[1], self.table[0]))

    def compute_range(self) -> Array:
        """Return each point's horizontal distance from the sensor, in metres."""
        return np.asarray(np.sqrt(self.table[0] ** 2 + self.table[1] ** 2))

    def compute_elevation(self) -> Array:
        return np.asarray(np.arctan2(self.table[2], self.compute_range()))


@dataclass(frozen=True)
class ScanReader:
    """Reads files exactly as `segment` does for a model with the statistics `training_data`."""

    label_space: LabelSpace
    sensor: SensorOptions
    training_data: TrainingData

    @property
    def scheme(self) -> ClassScheme:
        return self.label_space.scheme

    def map_labels(self, frame: Frame, raw_labels: Array) -> Array:
        """Convert the raw labels of `frame` to labels of `label_space`."""
        if frame.label_path is None:
            return np.full(len(raw_labels), IGNORE_INDEX, np.int16)
        if (label_map := frame.options.label_map) is None:
            return map_raw_ids(raw_labels, self.scheme, frame.label_path)
        source_classes = map_raw_ids(raw_labels, label_map.source_scheme, frame.label_path)
        return self.label_space.convert_source_classes(source_classes, label_map)

    def read_frame(self, frame: Frame) -> tuple[PreprocessedSweep, Array]:
        """Return the sweep, and a raw label for each of its input rows; 0 if it is unlabelled."""
        sensor = frame.options.sensor or self.sensor
        if frame.is_cloud_file:
            cloud_file = load_cloud_file(frame, sensor, self.training_data)
            return cloud_file.sweep, cloud_file.raw_labels
        sweep = read_sweep(frame.scan_path, sensor, self.training_data)
        if frame.label_path is None:
            return sweep, np.zeros(len(sweep.valid_mask), np.uint32)
        return sweep, read_raw_labels(frame, len(sweep.valid_mask))

    def read_scan(self, frame: Frame) -> Scan:
        sweep, raw_labels = self.read_frame(frame)
        return self.build_scan(frame, sweep, raw_labels[sweep.valid_mask])

    def split_into_tiles(self, frames: Sequence[Frame]) -> list[Frame]:
        """Replace each map among `frames` with its tiles, except those that lack any label."""
        result = []
        for frame in frames:
            tiles = []
            if frame.is_cloud_file and frame.scan_path.suffix != ".bin":
                file = load_cloud_file(
                    frame, frame.options.sensor or self.sensor, self.training_data
                )
                has_label = self.map_labels(frame, file.valid_labels) != IGNORE_INDEX
                tiles = [
                    replace(frame, tile=tile)
                    for tile, indices in enumerate(file.tile_indices)
                    if frame.options.pseudo_labels or has_label[indices].any()
                ]
            result += tiles or [frame]
        return result

    def build_scan(self, frame: Frame, sweep: PreprocessedSweep, raw_labels: Array) -> Scan:
        """Combine `sweep` with the `raw_labels` of its valid points."""
        if not len(raw_labels):
            raise InputError(f"{frame.scan_path} has no valid point: remove it from the data set")
        scan = Scan(np.empty((7, len(raw_labels)), np.float32))
        xyz = sweep.xyz
        if sweep.geometry and not sweep.geometry.is_sensor_centred:
            xyz = xyz - sweep.geometry.centre  # A map tile's centre substitutes for the sensor.
        scan.xyz[:] = xyz.T
        np.clip(scan.xyz, -1e6, 1e6, out=scan.xyz)  # Squared coordinates must remain finite.
        scan.intensity[:] = np.nan if sweep.intensity is None else sweep.intensity
        scan.label[:] = self.map_labels(frame, raw_labels)
        scan.beam[:] = estimate_beam_indices(scan.compute_azimuth(), scan.compute_elevation())
        scan.source_index[:] = np.arange(len(scan))
        return scan


def read_raw_labels(frame: Frame, point_count: int | None = None) -> Array:
    """Return (N,) uint32 labels: the raw id in the low 16 bits, and the instance in the high."""
    if frame.label_path is None:
        raise InputError(f"{frame.scan_path} has no label file")
    byte_count = frame.label_path.stat().st_size
    if byte_count % 4 or (point_count is not None and byte_count != 4 * point_count):
        mismatch = "" if point_count is None else f", but its scan has {point_count:,} points"
        raise InputError(
            f"{frame.label_path} has {byte_count / 4:,.10g} labels of four bytes{mismatch}: "
            "it must contain one uint32 per point"
        )
    return np.fromfile(frame.label_path, "<u4")


def map_raw_ids(raw_labels: Array, scheme: ClassScheme, source_path: Path | None) -> Array:
    """Return class indices, with `IGNORE_INDEX` for ignored ids. Unlisted ids are rejected."""
    raw_ids = raw_labels.astype(np.uint16)
    classes = _build_lookup_table(scheme).take(raw_ids)
    if classes.min(initial=0) == _UNKNOWN_INDEX:
        unknown_ids = np.unique(raw_ids[classes == _UNKNOWN_INDEX]).tolist()
        raise InputError(
            f"{source_path} has label ids that the {scheme.name} classes do not list: "
            f"{', '.join(map(str, unknown_ids[:12]))}. Add each id to `classes` or `ignore` in "
            "the training configuration"
        )
    return classes


@cache
def _build_lookup_table(scheme: ClassScheme) -> Array:
    table = np.full(MAX_RAW_ID + 1, _UNKNOWN_INDEX, np.int16)
    table[list(scheme.ignored_ids)] = IGNORE_INDEX
    for index, category in enumerate(scheme.categories):
        table[list(category.raw_ids)] = index
    return table
