"""A cloud's unit and up direction: from the options, else from the file, else from its points."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from models.array_types import Array
from models.clouds.options import METRES_PER_UNIT, UP_AXES, SensorOptions
from models.clouds.point_cloud import PointCloud
from models.clouds.units import Units, find_units_in_axis_names
from models.errors import InputError
from models.geometry.orientation.result import Orientation

CANDIDATE_UNITS = {name: METRES_PER_UNIT[name] for name in ("m", "dm", "cm", "mm", "in", "ft")}
DEFAULT_ORIENTATION = Orientation(UP_AXES["z"], "m")


class CoordinateFrame(NamedTuple):
    units: Units
    up: tuple[float, ...]
    has_stated_units: bool
    has_stated_up: bool
    estimate: Orientation | None  # None if nothing was estimated
    warnings: list[str]


def resolve_frame(
    cloud: PointCloud,
    xyz: Array,
    sensor: SensorOptions,
    consensus: Orientation | None,
    allow_estimate: bool,
) -> CoordinateFrame:
    """Return the frame of `cloud`, whose valid points in the file's units are `xyz` (M, 3).

    `consensus` is the estimate from other sweeps of the same sensor, if there is one.
    """
    warnings: list[str] = []
    units, up = _find_stated_units(cloud, sensor, warnings), sensor.up or cloud.declared_up
    if (units and up) or not allow_estimate:
        used_units, used_up = units or Units.from_names("m"), up or UP_AXES["z"]
        return CoordinateFrame(used_units, used_up, bool(units), bool(up), None, warnings)
    # The estimator imports torch, which a cloud with a stated frame does not need.
    from models.geometry.orientation.estimator import estimate_orientation

    default, candidates = consensus or DEFAULT_ORIENTATION, CANDIDATE_UNITS
    if units:
        xyz = convert_to_metres(xyz, units)
        default, candidates = default._replace(unit="m"), {"m": 1.0}
    estimate = estimate_orientation(
        xyz,
        candidates,
        default._replace(up=up or default.up),
        is_up_known=up is not None,
        is_consensus=consensus is not None,
    )
    settings = [] if up else [("up", format_up(estimate.up), "z")]
    settings += [] if units else [("units", estimate.unit, "m")]
    if changes := [
        f"{name}={value}" for name, value, default_value in settings if value != default_value
    ]:
        warnings.append(f"{' and '.join(changes)} was estimated from the points")
    used_units = units or Units.from_names(estimate.unit)
    return CoordinateFrame(used_units, estimate.up, bool(units), bool(up), estimate, warnings)


def convert_to_metres(xyz: Array, units: Units) -> Array:
    return xyz if units.metres_per_unit == (1, 1, 1) else xyz * np.array(units.metres_per_unit)


def format_up(up: tuple[float, ...]) -> str:
    """Return `up` as a value of the `up` option."""
    return next((name for name, axis in UP_AXES.items() if axis == up), ",".join(map(str, up)))


def _find_stated_units(
    cloud: PointCloud, sensor: SensorOptions, warnings: list[str]
) -> Units | None:
    """Return the requested units, else the declared ones. Append to `warnings` if they differ."""
    if sensor.units is None:
        return cloud.units or find_units_in_axis_names(cloud.get_axis_names())
    requested = Units.from_names(sensor.units)
    with suppress(InputError):  # The option resolves ambiguous units in the column names.
        declared = cloud.units or find_units_in_axis_names(cloud.get_axis_names())
        if declared and not np.allclose(declared.metres_per_unit, requested.metres_per_unit):
            warnings.append(
                f"the file declares {declared.name}, but units={requested.name} was used"
            )
    return requested
