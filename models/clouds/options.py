"""Options and limits for reading a cloud. This module imports no numerical library."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from models.errors import InputError, LimitError
from models.validation import (
    declare_option,
    format_query,
    get_field_parsers,
    make_choice_parser,
    parse_floats,
    parse_options,
)

INPUT_FORMATS = ("bin", "pcd", "ply", "las", "laz", "e57", "ptx", "pts", "npy", "csv", "xyz", "txt")
MEDIA_TYPES = {
    "json": "application/json",
    "label": "application/octet-stream",
    "npz": "application/octet-stream",
    "pcd": "application/octet-stream",
    "ply": "application/octet-stream",
    "las": "application/vnd.las",
    "laz": "application/vnd.laszip",
    "e57": "model/e57",
    "csv": "text/csv; charset=utf-8",
}
OUTPUT_FORMATS = tuple(MEDIA_TYPES)
METRES_PER_UNIT = {
    "m": 1.0,
    "dm": 0.1,
    "cm": 0.01,
    "mm": 0.001,
    "km": 1000.0,
    "in": 0.0254,
    "ft": 0.3048,
    "us-ft": 1200 / 3937,
}
UP_AXES = {
    "z": (0.0, 0.0, 1.0),
    "-z": (0.0, 0.0, -1.0),
    "y": (0.0, 1.0, 0.0),
    "-y": (0.0, -1.0, 0.0),
    "x": (1.0, 0.0, 0.0),
    "-x": (-1.0, 0.0, 0.0),
}
COLUMN_TYPES = ("f4", "f8", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8")
MAX_FIELDS = 1024


@dataclass(frozen=True)
class CloudLimits:
    max_bytes: int = 256 * 2**20
    max_points: int = 5_000_000

    def check_bytes(self, byte_count: int) -> None:
        if byte_count > self.max_bytes:
            raise LimitError(
                f"the cloud has {byte_count:,} bytes, and the limit is {self.max_bytes:,}: "
                "split it into tiles, or raise the limit"
            )

    def check_points(self, point_count: int, bytes_per_point: int = 0) -> None:
        """Check the `point_count` that a header declares, before allocating memory for it."""
        if point_count > self.max_points:
            raise LimitError(
                f"the cloud has {point_count:,} points, and the limit is {self.max_points:,}: "
                "split it into tiles, or raise the limit"
            )
        if point_count * bytes_per_point > 4 * self.max_bytes:
            raise LimitError(
                f"the cloud decompresses to {point_count * bytes_per_point:,} bytes, and the limit "
                f"is {4 * self.max_bytes:,}: remove some fields, or split it into tiles"
            )


def make_default_column_names(count: int, has_intensity: bool = True) -> tuple[str, ...]:
    """Return `count` names for unnamed columns: x, y, z, intensity, column5 and so on."""
    names = ("x", "y", "z", "intensity") if has_intensity else ("x", "y", "z")
    return (*names, *(f"column{index + 1}" for index in range(len(names), count)))[:count]


def _parse_columns(text: str) -> tuple[str, ...]:
    if re.fullmatch(r"[0-9]{1,9}", text):
        if not 3 <= int(text) <= MAX_FIELDS:
            raise ValueError(f"a count must be from 3 to {MAX_FIELDS}")
        return make_default_column_names(int(text))
    columns = tuple(column.strip() for column in text.split(","))
    names = [column.partition(":")[0].lower() for column in columns]
    if any(names.count(axis) != 1 for axis in "xyz") or not all(names) or len(names) > MAX_FIELDS:
        raise ValueError("use a count, or names with x, y and z once each: x,y,z,intensity,ring")
    if any(column.partition(":")[2] not in ("", *COLUMN_TYPES) for column in columns):
        raise ValueError(f"a column type must be one of {', '.join(COLUMN_TYPES)}")
    return columns


def _parse_intensity_scale(text: str) -> float:
    hint = "use the full-scale intensity, a positive number such as 255"
    (scale,) = parse_floats(text, 1, hint)
    if scale < 1e-30:
        raise ValueError(hint)
    return scale


def _parse_units(text: str) -> str | None:
    unit = make_choice_parser(("auto", *METRES_PER_UNIT))(text)
    return None if unit == "auto" else unit


def _parse_up_vector(text: str) -> tuple[float, ...] | None:
    if text.lower() == "auto":
        return None
    hint = f"use auto, one of {', '.join(UP_AXES)}, or a vector such as 0.2,0,0.98"
    vector = UP_AXES.get(text.lower().removeprefix("+")) or parse_floats(text, 3, hint)
    if math.hypot(*vector) < 1e-9:
        raise ValueError(hint)
    return vector


def _parse_ego_box(text: str) -> tuple[float, ...]:
    hint = "use xmin,ymin,zmin,xmax,ymax,zmax in metres, with each minimum below its maximum"
    box = parse_floats(text, 6, hint)
    if any(box[axis] >= box[axis + 3] for axis in range(3)):
        raise ValueError(hint)
    return box


@dataclass(frozen=True)
class SensorOptions:
    """Options for reading one sensor's files. None selects the file's own value or the default."""

    columns: tuple[str, ...] | None = declare_option(None, parser=_parse_columns)
    intensity_field: str | None = declare_option(None, parser=str)
    intensity_scale: float | None = declare_option(None, parser=_parse_intensity_scale)
    units: str | None = declare_option(None, parser=_parse_units)
    up: tuple[float, ...] | None = declare_option(None, parser=_parse_up_vector)
    ego_box: tuple[float, ...] | None = declare_option(None, parser=_parse_ego_box)

    @classmethod
    def from_mapping(cls, settings: Mapping[str, Any]) -> Self:
        """Parse and validate query strings, or numbers and lists from YAML."""
        return cls(**parse_options(settings, SENSOR_PARSERS))

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load a YAML or JSON file whose keys are the field names."""
        import yaml

        try:
            parse_document = json.loads if path.suffix.lower() == ".json" else yaml.safe_load
            settings = parse_document(path.read_bytes())
            if not isinstance(settings, dict | None):
                raise InputError("expected a mapping, such as `intensity_scale: 255`")
            return cls.from_mapping(settings or {})
        except (yaml.YAMLError, ValueError, InputError) as error:
            raise InputError(f"sensor file {path}: {error}") from error

    def to_query(self) -> dict[str, str]:
        """Return the options that are set, as strings that `from_mapping` accepts."""
        return format_query(self, SENSOR_PARSERS)


SENSOR_PARSERS = get_field_parsers(SensorOptions)
