"""Preprocessing of a cloud into valid points in metres, with z up and normalised intensity."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.clouds.field_names import INTENSITY_NAMES, format_names, normalise_field_name
from models.clouds.io.reader import read_cloud, read_cloud_bytes
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud, is_increasing_sequence
from models.clouds.preprocessing.extent import (
    CloudGeometry,
    measure_geometry,
    reject_degrees,
    reject_small_units,
    rotate_to_z_up,
)
from models.clouds.preprocessing.frame import (
    CoordinateFrame,
    convert_to_metres,
    format_up,
    resolve_frame,
)
from models.clouds.preprocessing.intensity import adapt_intensity
from models.clouds.preprocessing.training_statistics import TrainingData
from models.errors import InputError
from models.geometry.orientation.result import Orientation

# CloudCompare names an unnamed fourth column "Scalar field".
_INTENSITY_NAME_PATTERN = re.compile(r"(?i)intensit|reflect|remission|scalar[ _]field$")
# A larger coordinate is a sentinel, such as the FLT_MAX that some drivers write for no return.
_MAX_COORDINATE = 1e30


@dataclass(frozen=True)
class PreprocessedSweep:
    """The M valid points among the N points of a cloud."""

    xyz: Array  # (M, 3) float32, or float64 if the file or a unit conversion requires it.
    intensity: Array | None  # (M,) float32
    valid_mask: Array  # (N,) bool
    frame: CoordinateFrame  # The unit and up direction of the file.
    geometry: CloudGeometry | None  # None if there are too few points to estimate it.
    input_metadata: dict[str, Any]  # How the file was read. The result reports this as `input`.
    warnings: list[str]

    def scatter_to_input_rows(self, values: Array, fill_value: float) -> Array:
        """Expand `values` (M, ...) to (N, ...), with `fill_value` for the invalid points."""
        if len(values) == len(self.valid_mask):
            return values
        expanded = np.full((len(self.valid_mask), *values.shape[1:]), fill_value, values.dtype)
        expanded[self.valid_mask] = values
        return expanded


def read_sweep(
    path: Path,
    sensor: SensorOptions = SensorOptions(),
    training_data: TrainingData = TrainingData(),
    limits: CloudLimits = CloudLimits(),
) -> PreprocessedSweep:
    """Read and preprocess one scan of a data set. Errors include `path`.

    The scans of a data set share one frame, so no estimate is made for a single scan.
    """
    try:
        data = read_cloud_bytes(path, limits)
        cloud = read_cloud(data, sensor, filename=path.name, limits=limits)
        return preprocess_cloud(cloud, sensor, training_data, estimate_frame=False)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def preprocess_cloud(
    cloud: PointCloud,
    sensor: SensorOptions,
    training_data: TrainingData,
    consensus: Orientation | None = None,
    *,
    estimate_frame: bool = True,
) -> PreprocessedSweep:
    """Convert `cloud` to the input of a model that was trained on `training_data`.

    `consensus` is the orientation that was estimated for other sweeps of the same sensor. Without
    `estimate_frame`, a cloud that states no frame is in metres with z up.
    """
    xyz = _stack_coordinates(cloud)
    with np.errstate(all="ignore"):
        valid_mask, invalid_counts = _find_valid_rows(xyz, cloud.withheld_mask)
        if any(invalid_counts.values()):
            xyz = xyz.compress(valid_mask, axis=0)
        frame = resolve_frame(cloud, xyz, sensor, consensus, estimate_frame)
        xyz = convert_to_metres(xyz, frame.units)
    invalid_counts["in_ego_box"] = 0
    if sensor.ego_box:
        is_outside = ((xyz < sensor.ego_box[:3]) | (xyz > sensor.ego_box[3:])).any(axis=1)
        invalid_counts["in_ego_box"] = len(xyz) - int(np.count_nonzero(is_outside))
        valid_mask[valid_mask] = is_outside
        xyz = xyz.compress(is_outside, axis=0)
    warnings = [*cloud.warnings, *frame.warnings]
    intensity_field = _select_intensity_field(cloud, sensor)
    raw_intensity = _get_numeric_field(cloud, intensity_field) if intensity_field else None
    if any(invalid_counts.values()):
        raw_intensity = None if raw_intensity is None else raw_intensity[valid_mask]
        warnings.append(_describe_invalid_points(invalid_counts, len(valid_mask)))
    xyz = rotate_to_z_up(xyz, frame.up)
    geometry = measure_geometry(xyz)
    if geometry and not frame.has_stated_units:
        reject_degrees(geometry)
        if not estimate_frame:
            reject_small_units(geometry)
    intensity = adapt_intensity(raw_intensity, sensor.intensity_scale, training_data)
    input_metadata = {
        "format": cloud.format,
        "points": len(valid_mask),
        "valid_points": len(xyz),
        "invalid": invalid_counts,
        "fields": list(cloud.fields),
        "units": frame.units.name,
        "up": format_up(frame.up),
        "intensity": {
            "field": intensity_field,
            "scale": intensity.scale,
            "offset": intensity.offset,
            "ranked": intensity.is_rank_matched,
            "action": intensity.action,
        },
    }
    if len(xyz):
        warnings += intensity.warnings
    return PreprocessedSweep(
        xyz, intensity.values, valid_mask, frame, geometry, input_metadata, warnings
    )


def _stack_coordinates(cloud: PointCloud) -> Array:
    """Return (N, 3) coordinates in the file's units, as float32 if that cast is lossless."""
    columns = [_get_numeric_field(cloud, name) for name in cloud.get_axis_names()]
    fits_float32 = all(np.can_cast(column.dtype, np.float32) for column in columns)
    xyz = np.empty((len(cloud), 3), np.float32 if fits_float32 else np.float64)
    with np.errstate(all="ignore"):
        for axis, column in enumerate(columns):
            xyz[:, axis] = column
    return xyz


def _select_intensity_field(cloud: PointCloud, sensor: SensorOptions) -> str | None:
    requested = sensor.intensity_field
    if requested is None:
        return _detect_intensity_field(cloud)
    if requested.lower() == "none":
        return None
    name = cloud.find_field(requested, requested.lower())
    if name is None:
        raise InputError(
            f"intensity_field is {requested!a:.60}, but the cloud has "
            f"{format_names(cloud.fields)}: use one of those names, or none"
        )
    return name


def _detect_intensity_field(cloud: PointCloud) -> str | None:
    """Return the preferred field that has an intensity name and varying, non-monotonic values.

    Converters often leave a format's standard field constant, and `i` may be a row index.
    """
    fields = cloud.fields
    matches = [name for candidate in INTENSITY_NAMES if (name := cloud.find_field(candidate))]
    matches += [
        name for name in fields if _INTENSITY_NAME_PATTERN.search(name) and fields[name].ndim == 1
    ]
    candidates = [
        name
        for name in dict.fromkeys(matches)
        if normalise_field_name(name) == "intensity"
        or (fields[name].dtype != object and not is_increasing_sequence(fields[name]))
    ]
    if len(candidates) > 1 and len(cloud):
        varying = (name for name in candidates if (fields[name] != fields[name][0]).any())
        return next(varying, candidates[0])
    return candidates[0] if candidates else None


def _get_numeric_field(cloud: PointCloud, name: str) -> Array:
    values = cloud.fields[name]
    if values.dtype.kind not in "fiub":
        raise InputError(f"the field {name!a:.60} must be numeric, but has dtype {values.dtype}")
    return values


def _find_valid_rows(xyz: Array, withheld_mask: Array | None) -> tuple[Array, dict[str, int]]:
    """Return the valid mask, and the number of invalid rows by their first applicable reason."""
    x, y, z = xyz.T
    masks = {"non_finite": None, "zero_filler": None, "withheld": withheld_mask}
    if not (xyz.min(initial=0) > -_MAX_COORDINATE and xyz.max(initial=0) < _MAX_COORDINATE):
        in_range = [abs(values) < _MAX_COORDINATE for values in (x, y, z)]
        masks["non_finite"] = ~(in_range[0] & in_range[1] & in_range[2])
    if (zero_x_mask := x == 0).any():
        masks["zero_filler"] = zero_x_mask & (y == 0) & (z == 0)
    valid_mask, invalid_counts = np.ones(len(xyz), bool), dict.fromkeys(masks, 0)
    for reason, mask in masks.items():
        if mask is not None:
            invalid_counts[reason] = int(np.count_nonzero(mask & valid_mask))
            valid_mask &= ~mask
    return valid_mask, invalid_counts


def _describe_invalid_points(invalid_counts: dict[str, int], point_count: int) -> str:
    details = ", ".join(
        f"{count:,} {reason.replace('_', ' ')}" for reason, count in invalid_counts.items() if count
    )
    return f"{sum(invalid_counts.values()):,} of {point_count:,} points get no label: {details}"
