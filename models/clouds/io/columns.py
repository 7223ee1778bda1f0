"""Naming of columns that a file leaves unnamed, or that an output format cannot store as is."""

import re
from collections.abc import Sequence

import numpy as np

from models.array_types import Array
from models.clouds.field_names import deduplicate_names
from models.clouds.options import SensorOptions, make_default_column_names
from models.clouds.point_cloud import (
    Fields,
    PointCloud,
    build_fields,
    is_increasing_sequence,
    subsample_rows,
)
from models.errors import InputError


def get_requested_names(sensor: SensorOptions, column_count: int) -> list[str]:
    """Return the names in `sensor.columns`, which must have `column_count` entries."""
    names = [column.partition(":")[0] for column in sensor.columns or ()]
    if len(names) != column_count:
        raise InputError(f"columns= lists {len(names)} columns, but the file has {column_count}")
    return deduplicate_names(names)


def build_unnamed_cloud(format: str, columns: Sequence[Array], sensor: SensorOptions) -> PointCloud:
    """Name `columns` from `sensor.columns`, or else as x, y, z and, if plausible, intensity."""
    if sensor.columns:
        requested_names = get_requested_names(sensor, len(columns))
        return PointCloud(format, dict(zip(requested_names, columns, strict=True)))
    if len(columns) < 3:
        raise InputError(f"a cloud needs columns for x, y and z, but this has {len(columns)}")
    if any(column.dtype == object for column in columns[:3]):
        raise InputError("the first three columns must be x, y and z, but they contain text")
    content = _identify_non_intensity(columns[3:6])
    names = make_default_column_names(len(columns), has_intensity=content is None)
    cloud = PointCloud(format, dict(zip(names, columns, strict=True)))
    if content and sensor.intensity_field is None:
        cloud.warnings.append(
            f"the values after z appear to be {content}, so no column was used as intensity: to "
            "use one, name the columns, as in columns=x,y,z,time,intensity"
        )
    hint = "if x is in the second column, name the columns, as in columns=index,x,y,z"
    if content is None and _has_unsigned_first_column(columns[:4]):
        if format != "txt":
            raise InputError(
                "the first column is never negative and the next three are, so the layout is "
                f"ambiguous: {hint}; if it is in the first, set columns={len(columns)}"
            )
        cloud.warnings.append(f"the first column was read as x, but is never negative: {hint}")
    elif len(columns) > 3 and _is_row_index(columns[0][:100]):
        cloud.warnings.append(f"the first column was read as x, but increments by one: {hint}")
    return cloud


def are_plausible_floats(values: Array, max_magnitude: float) -> bool:
    """Return False if `values` have the arbitrary exponents of non-float data viewed as floats."""
    with np.errstate(all="ignore"):
        magnitudes = np.abs(values.astype(float))
    # Drivers write NaN, infinity or FLT_MAX for no return.
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes != np.finfo(np.float32).max)]
    outlier_mask = (magnitudes > max_magnitude) | ((magnitudes < 1e-18) & (magnitudes > 0))
    return bool(np.count_nonzero(outlier_mask) <= 0.1 * len(magnitudes) + (len(magnitudes) > 3))


def flatten_fields(fields: Fields) -> Fields:
    """Split each vector field into scalar fields NAME_0, NAME_1 and so on."""
    columns = []
    for name, values in fields.items():
        if values.ndim == 1:
            columns.append((name, values))
        else:
            columns += [(f"{name}_{index}", column) for index, column in enumerate(values.T)]
    return build_fields(columns)


def prepare_binary_fields(
    fields: Fields, axis_names: Sequence[str], warnings: list[str], *, ascii_only: bool = False
) -> Fields:
    """Return x, y, z and then the other numeric `fields`, with identifiers as names.

    Each omitted text field, and each name that loses letters, appends to `warnings`.
    """
    columns = [(axis, fields[name]) for axis, name in zip("xyz", axis_names, strict=True)]
    lossy_names = {}
    for name, values in fields.items():
        if values.dtype.kind == "O":
            warnings.append(f"the text field {name!a:.40} was omitted: output=csv preserves it")
        elif name not in axis_names:
            if ascii_only and not name.isascii():
                lossy_names[len(columns)] = name
            pattern = r"[^A-Za-z0-9_]+" if ascii_only else r"(?:[^A-Za-z0-9_\x80-\U0010ffff]|\s)+"
            identifier = re.sub(pattern, "_", name)
            columns.append((identifier if identifier.strip("_") else "field", values))
    output_fields = build_fields(columns)
    output_names = list(output_fields)
    warnings += [
        f"the field {name!r:.40} was renamed to {output_names[index]!r:.40}, because this format "
        "has only ASCII names: pcd, las, e57 and csv output preserve it"
        for index, name in lossy_names.items()
    ]
    return output_fields


def split_wide_integers(name: str, values: Array) -> Fields:
    """Store 64-bit integers losslessly as int32, as float64 or as two 32-bit words."""
    if values.dtype.kind == "f" or values.dtype.itemsize < 8:
        return {name: values}
    max_magnitude = max(-int(values.min(initial=0)), int(values.max(initial=0)))
    if max_magnitude <= 2**53:
        return {name: values.astype(np.int32 if max_magnitude < 2**31 else np.float64)}
    high_words = (values >> 32).astype(f"{values.dtype.kind}4")
    return {f"{name}_high": high_words, f"{name}_low": values.astype(np.uint32)}


def _has_unsigned_first_column(columns: Sequence[Array]) -> bool:
    """Detect a timestamp, range or intensity column that precedes signed x, y and z columns."""
    if len(columns) < 4 or len(columns[0]) < 100:
        return False
    negative_fractions = [np.mean(subsample_rows(column, 256) < 0) for column in columns]
    return bool(negative_fractions[0] == 0 and min(negative_fractions[1:]) > 0.2)


def _is_row_index(values: Array) -> bool:
    return len(values) > 9 and bool((values[1:] == values[:-1] + 1).all())


def _identify_non_intensity(columns: Sequence[Array]) -> str | None:
    """Describe the content of the `columns` after z, or return None if it may be intensity."""
    if any(column.dtype.kind not in "fiu" for column in columns[:1]):
        return "text"
    if not columns or not len(columns[0]):
        return None
    if is_increasing_sequence(columns[0]):
        return "timestamps or a counter"
    if not are_plausible_floats(subsample_rows(columns[0], 256), 1e20):
        return "packed bytes"
    if len(columns) < 3 or any(column.dtype.kind == "O" for column in columns):
        return None
    values = np.array([subsample_rows(column, 256) for column in columns], float)
    values = values[:, np.isfinite(values).all(axis=0) & values.any(axis=0)]  # Omit filler rows.
    if not values.size:
        return None
    with np.errstate(all="ignore"):
        if np.mean(np.abs(np.linalg.norm(values, axis=0) - 1) < 0.01) > 0.9:
            return "normals"
        # Colour channels are strongly correlated, unlike intensity, ring and time.
        is_in_colour_range = np.all((values >= 0) & (values <= 255))
        if len(values[0]) > 2 and is_in_colour_range and np.corrcoef(values).min() > 0.5:
            return "colours"
    return None
