"""The Point Cloud Library's format, in its ascii, binary and binary_compressed encodings.

pypcd4 validates and formats headers. This module decodes the points, because pypcd4's reader
copies them, accepts only single spaces, and misreads compressed vector fields.
"""

import re
import struct
from typing import Any

import lzf
import numpy as np
from pypcd4 import Encoding, MetaData

from models.array_types import Array, DType
from models.clouds.io.ascii_body import parse_ascii_body
from models.clouds.io.columns import prepare_binary_fields
from models.clouds.io.size_checks import check_declared_size, check_trailing_bytes
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import MAX_FIELDS, CloudLimits, SensorOptions
from models.clouds.point_cloud import PointCloud, build_fields, pack_records
from models.clouds.units import find_units_in_comments
from models.errors import InputError

PADDING_FIELD = "_"
MAX_LZF_RATIO = 100  # Three compressed bytes expand to at most 264.
_DATA_LINE_PATTERN = re.compile(rb"(?im)^[ \t]*DATA[ \t]+(\w+)[ \t]*(\r?\n|\Z)")


def read_pcd(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    header, offset = _parse_header(data)
    point_count, body_size = header.points, len(data) - offset
    dtypes = [
        np.dtype((f"<{type_code.lower()}{size}", (width,) if width > 1 else ()))
        for type_code, size, width in zip(header.type, header.size, header.count, strict=True)
    ]
    names, warnings = list(header.fields), []
    if header.data == Encoding.ASCII:
        check_declared_size(point_count, 2 * point_count * sum(header.count) - 1, body_size)
        limits.check_points(point_count)
        columns = _decode_ascii(data, offset, names, dtypes, point_count)
    elif header.data == Encoding.BINARY or not point_count:
        record_dtype = np.dtype([(str(index), dtype) for index, dtype in enumerate(dtypes)])
        record_size = record_dtype.itemsize
        check_declared_size(point_count, point_count * record_size, body_size)
        limits.check_points(point_count)
        records = np.frombuffer(data, record_dtype, point_count, offset)
        columns = [records[str(index)] for index in range(len(dtypes))]
        warnings = check_trailing_bytes(point_count, record_size, data[offset + records.nbytes :])
    else:
        names, columns = _decode_compressed(data, offset, names, dtypes, point_count, limits)
    named_columns = [pair for pair in zip(names, columns, strict=True) if pair[0] != PADDING_FIELD]
    if not named_columns:
        raise InputError("the PCD header names no fields: it needs x, y and z")
    units = find_units_in_comments(data[:offset].decode(errors="replace").splitlines())
    return PointCloud("pcd", build_fields(named_columns), units, source=header, warnings=warnings)


def write_pcd(result: LabelledCloud) -> bytes:
    cloud = result.cloud
    result.warn_if_crs_is_lost("pcd")
    fields = result.build_output_fields(result.build_packed_colour_field())
    fields = prepare_binary_fields(fields, cloud.get_axis_names(), result.warnings)
    point_count, source = len(cloud), cloud.source if cloud.format == "pcd" else None
    is_organised = source is not None and source.width * source.height == point_count > 0
    header = MetaData(
        fields=tuple(fields),
        size=[values.dtype.itemsize for values in fields.values()],
        type=[values.dtype.kind.upper() for values in fields.values()],
        count=[values.shape[1] if values.ndim > 1 else 1 for values in fields.values()],
        points=point_count,
        width=source.width if source and is_organised else point_count,
        height=source.height if source and is_organised else 1,
        data=Encoding.BINARY,
        **({"viewpoint": source.viewpoint} if source else {}),
    )
    comments = [".PCD v0.7 - Point Cloud Data file format", *result.format_unit_comments()]
    header_text = "".join(f"# {comment}\n" for comment in comments) + header.compose_header()
    return b"".join([header_text.encode(), pack_records(fields).view(np.uint8).data])


def _parse_header(data: bytes) -> tuple[Any, int]:
    """Return pypcd4's `MetaData` and the byte offset of the points."""
    data_line = _DATA_LINE_PATTERN.search(data[: 2**17])
    if data_line is None:
        raise InputError(
            "the PCD header has no DATA line that ends in LF or CRLF: the file is truncated, has "
            "other line endings, or is not PCD"
        )
    lines = data[: data_line.start()].decode("utf-8-sig", "replace").split("\n")
    entries = {tokens[0].lower(): tokens[1:] for tokens in map(str.split, lines) if len(tokens) > 1}
    names = entries.get("fields") or entries.get("columns")
    if not names or not ("points" in entries or "width" in entries):
        raise InputError("the PCD header is incomplete: it needs FIELDS, and POINTS or WIDTH")
    try:
        header = MetaData(
            **_parse_field_entries(names, entries),
            points=entries.get("points", [0])[0],
            width=entries.get("width", [0])[0],
            height=entries.get("height", [1])[0],
            viewpoint=entries.get("viewpoint", (0, 0, 0, 1, 0, 0, 0)),
            data=data_line[1].decode().lower(),
        )
    except ValueError as error:
        detail = error.errors()[0]  # type: ignore[attr-defined]
        key = str(detail["loc"][0]).upper()
        raise InputError(f"the PCD header's {key} line is invalid: {detail['msg']}") from error
    if "points" not in entries:
        header.points = header.width * header.height
    _check_header(header)
    return header, data_line.end()


def _parse_field_entries(names: list[str], entries: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the FIELDS, SIZE, TYPE and COUNT entries of the fields that have values."""
    # Versions before 0.7 omit the entries that have their default value.
    defaults = {"size": "4", "type": "F", "count": "1"}
    columns = {key: entries.get(key, [value] * len(names)) for key, value in defaults.items()}
    for key, values in columns.items():
        if len(values) != len(names):
            raise InputError(
                f"the PCD header has {len(names)} FIELDS and {len(values)} {key.upper()} entries"
            )
    columns |= {"fields": names, "type": [type_code.upper() for type_code in columns["type"]]}
    # PCL's conversion from ROS messages writes padding fields with a COUNT of 0.
    indices = [index for index, count in enumerate(columns["count"]) if count != "0"]
    return {key: [values[index] for index in indices] for key, values in columns.items()}


def _check_header(header: Any) -> None:
    grid_size = header.width * header.height
    if grid_size not in (0, header.points):
        raise InputError(
            f"the PCD header is inconsistent: POINTS is {header.points:,}, but WIDTH × HEIGHT is "
            f"{grid_size:,}. Correct whichever is wrong"
        )
    for type_code, size in zip(header.type, header.size, strict=True):
        if size not in ((4, 8) if type_code == "F" else (1, 2, 4, 8)):
            raise InputError(f"the PCD header has an invalid field: TYPE {type_code}, SIZE {size}")
    if (value_count := sum(header.count)) > MAX_FIELDS:
        raise InputError(
            f"the PCD header has {value_count:,} values per point, and the limit is {MAX_FIELDS:,}"
        )


def _decode_ascii(
    data: bytes, offset: int, names: list[str], dtypes: list[DType], point_count: int
) -> list[Array]:
    widths = [dtype.itemsize // dtype.base.itemsize for dtype in dtypes]
    field_indices = [index for index, width in enumerate(widths) for _ in range(width)]
    column_dtypes = [dtypes[index].base for index in field_indices]
    column_names = [names[index] for index in field_indices]
    columns = iter(parse_ascii_body(data, offset, column_dtypes, column_names, point_count))
    return [
        next(columns) if width == 1 else np.stack([next(columns) for _ in range(width)], axis=1)
        for width in widths
    ]


def _decode_compressed(
    data: bytes,
    offset: int,
    names: list[str],
    dtypes: list[DType],
    point_count: int,
    limits: CloudLimits,
) -> tuple[list[str], list[Array]]:
    """Return the names and columns of the LZF block, which stores one field after another."""
    body_size = len(data) - offset
    check_declared_size(point_count, 8, body_size)
    compressed_size, size = struct.unpack_from("<II", data, offset)
    check_declared_size(point_count, 8 + max(compressed_size, size // MAX_LZF_RATIO), body_size)
    if size != point_count * sum(dtype.itemsize for dtype in dtypes):  # PCL omits padding fields.
        dtypes = [dtype for name, dtype in zip(names, dtypes, strict=True) if name != PADDING_FIELD]
        names = [name for name in names if name != PADDING_FIELD]
    record_size = sum(dtype.itemsize for dtype in dtypes)
    if size != point_count * record_size or not record_size:
        raise InputError(
            f"the header declares {point_count:,} points of {record_size} bytes, but the "
            f"compressed block contains {size:,} bytes: the file is corrupt"
        )
    limits.check_points(point_count, record_size)
    try:
        block = lzf.decompress(data[offset + 8 : offset + 8 + compressed_size], size)
    except ValueError:
        block = None
    if block is None or len(block) != size:
        raise InputError("the PCD file's compressed block is corrupt: copy the file again")
    columns, column_offset = [], 0
    for dtype in dtypes:
        columns.append(np.frombuffer(block, dtype, point_count, column_offset))
        column_offset += point_count * dtype.itemsize
    return names, columns
