"""NumPy arrays: a table of points, an organised image of points, or a structured array."""

import io
import math
from tokenize import TokenError

import numpy as np

from models.array_types import Array
from models.clouds.io.columns import build_unnamed_cloud
from models.clouds.io.size_checks import check_declared_size
from models.clouds.options import MAX_FIELDS, CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud, build_fields, unpack_records
from models.errors import InputError

MAX_CHANNELS = 16  # A leading axis up to this length may be the channel axis.
_POSITION_FIELD_NAMES = ("xyz", "position", "positions", "points")


def read_npy(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    stream, npy = io.BytesIO(data), np.lib.format
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError) as error:
        raise InputError(f"the npy header is corrupt or truncated: {error!s:.120}") from error
    if dtype.hasobject:
        raise InputError("the npy file contains pickled objects: save a numeric array instead")
    if not dtype.itemsize or not all(0 <= length < 2**48 for length in shape) or len(shape) > 4:
        raise InputError(f"an array of shape {shape!s:.60} is not a cloud: save (N, 3) or (N, 4)")
    element_count, offset = math.prod(shape), stream.tell()
    point_count = element_count if dtype.names else math.prod(shape[:-1])
    check_declared_size(point_count, element_count * dtype.itemsize, len(data) - offset)
    if data.startswith(npy.MAGIC_PREFIX, offset + element_count * dtype.itemsize):
        raise InputError("the npy file contains several arrays: save each cloud to its own file")
    array = np.frombuffer(data, dtype, element_count, offset)
    if element_count:
        array = array.reshape(shape, order="F" if is_fortran_order else "C")
    if dtype.names:
        limits.check_points(element_count)
        return PointCloud("npy", build_fields(_extract_columns(array.reshape(-1))))
    table = _reshape_to_table(array, shape, len(sensor.columns or ()))
    limits.check_points(len(table))
    return build_unnamed_cloud("npy", list(_cast_to_supported_dtype(table).T), sensor)


def _reshape_to_table(array: Array, shape: tuple[int, ...], column_count: int) -> Array:
    """Return `array` as (N, C). `column_count` is the requested C, or 0 to infer it."""
    if not array.size:
        return array.reshape(
            0, column_count or (shape[-1] if 3 <= shape[-1] <= MAX_CHANNELS else 3)
        )
    if array.ndim == 1 and column_count and not array.size % column_count:
        return array.reshape(-1, column_count)
    while array.ndim > 2 and len(array) == 1:  # Remove batch axes of length 1.
        array = array[0]
    if array.ndim > 1 and 3 <= len(array) <= MAX_CHANNELS < array.shape[-1] != column_count:
        array = np.moveaxis(array, 0, -1)  # The layout is channels-first.
    if array.ndim < 2 or not 3 <= array.shape[-1] <= MAX_FIELDS:
        raise InputError(
            f"an array of shape {shape} is not a cloud: save one row per point, as in (N, 3) or "
            "(N, 4), or specify a flat array's layout with columns="
        )
    return array.reshape(-1, array.shape[-1])


def _extract_columns(records: Array) -> list[tuple[str, Array]]:
    columns: list[tuple[str, Array]] = []
    for name, values in unpack_records(records).items():
        width = math.prod(values.shape[1:])
        if name.lower() in _POSITION_FIELD_NAMES and values.shape[1:] == (3,):
            columns += zip("xyz", _cast_to_supported_dtype(values).T, strict=True)
        elif not 1 <= width <= MAX_FIELDS:
            raise InputError(
                f"the field {name!a:.40} has {width:,} values per point: use 1 to {MAX_FIELDS:,}"
            )
        else:
            values = values.reshape((-1, width) if width > 1 else -1)
            columns.append((name, _cast_to_supported_dtype(values)))
    return columns


def _cast_to_supported_dtype(values: Array) -> Array:
    """Return `values` as integers, float32, float64 or strings, which the writers handle."""
    kind, itemsize = values.dtype.kind, values.dtype.itemsize
    if kind in "iu" or (kind == "f" and itemsize in (4, 8)):
        return values
    if kind in "SU":
        strings = np.char.decode(values, "utf-8", "replace") if kind == "S" else values
        return strings.astype(object)
    target_dtypes = {
        "b": np.uint8,
        "f": np.float32 if itemsize < 4 else np.float64,
        "M": np.int64,
        "m": np.int64,
    }
    if kind not in target_dtypes:
        raise InputError(f"the npy file has dtype {values.dtype!s:.60}: save integers or floats")
    return values.astype(target_dtypes[kind])
