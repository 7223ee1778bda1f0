"""Tolerant parsing of a LAS header and its variable-length records (VLRs and EVLRs).

laspy rejects many files whose points are intact, and trusts record counts that may be in the
billions. This module passes it a repaired copy of the header, and warns about what it omits.
"""

import io
import struct
from typing import Any, NamedTuple

import laspy
from laspy.vlrs.vlrlist import VLRList

from models.clouds.field_names import deduplicate_names, truncate_name
from models.errors import InputError

_HEADER_SIZES = (227, 227, 227, 235, 375, 393)  # By minor version.
_MAX_RECORDS = 2**14
_EXTRA_BYTES_KEY = (b"LASF_Spec", 4)
_DESCRIPTOR_SIZE = 192  # One field of the extra bytes record.
_VLR_HEADER = struct.Struct("<2x16sHH32s")
_EVLR_HEADER = struct.Struct("<2x16sHQ32s")


class _Record(NamedTuple):
    user_id: bytes
    record_id: int
    description: bytes
    payload: bytes


def read_las_header(data: bytes, warnings: list[str]) -> Any:
    """Return the `laspy.LasHeader` of `data`, appending to `warnings` for unreadable records."""
    if not data.startswith(b"LASF"):
        raise InputError("this is not a LAS file, because it does not start with LASF: set format=")
    header_size, point_offset, vlr_count = struct.unpack_from("<HII", data, 94)
    if not _HEADER_SIZES[0] <= point_offset <= len(data) or header_size < _HEADER_SIZES[0]:
        raise InputError(
            f"the LAS header of {header_size} bytes places the points at byte {point_offset:,} of "
            f"{len(data):,}: the file is truncated or corrupt"
        )
    public_header = _repair_public_header(data[: min(header_size, point_offset)])
    vlrs = _parse_records(data, len(public_header), point_offset, vlr_count, _VLR_HEADER, warnings)
    try:
        header = _build_header(public_header, [_repair_extra_bytes(vlr) for vlr in vlrs])
    except (laspy.LaspyException, ValueError, KeyError):
        other_vlrs = [vlr for vlr in vlrs if vlr[:2] != _EXTRA_BYTES_KEY]
        header = _build_header(public_header, other_vlrs)
        warnings.append(
            "the LAS extra bytes record does not match the points, so their extra bytes were "
            "read as one field, ExtraBytes"
        )
    header.offset_to_point_data = point_offset
    if header.version.minor >= 4:
        start, count = header.start_of_first_evlr, header.number_of_evlrs
        end = len(data) if start >= point_offset else 0
        evlrs = _parse_records(data, start, end, count, _EVLR_HEADER, warnings)
        stream = io.BytesIO(_encode_records(evlrs, _EVLR_HEADER))
        header.evlrs = VLRList.read_from(stream, len(evlrs), extended=True)
    return header


def _repair_public_header(original: bytes) -> bytearray:
    header = bytearray(original)
    # Some writers declare a later version than the header that they write.
    max_minor = max(minor for minor, size in enumerate(_HEADER_SIZES) if size <= len(header))
    header[24:26] = 1, min(header[25], max_minor)
    day, year = struct.unpack_from("<HH", header, 90)
    if day > 366 or not 1 < year < 9999:
        header[90:94] = bytes(4)
    if header[25] >= 4 and not any(header[247:255]):  # Only the legacy point count may be set.
        header[247:251] = header[107:111]
    return header


def _parse_records(
    data: bytes, offset: int, end: int, count: int, layout: struct.Struct, warnings: list[str]
) -> list[_Record]:
    """Return the first `count` records that lie entirely between `offset` and `end`."""
    records: list[_Record] = []
    while len(records) < min(count, _MAX_RECORDS) and offset + layout.size <= end:
        user_id, record_id, size, description = layout.unpack_from(data, offset)
        start, offset = offset + layout.size, offset + layout.size + size
        if offset > end:
            break
        records.append(
            _Record(_to_ascii(user_id), record_id, _to_ascii(description), data[start:offset])
        )
    if len(records) < count:
        record_type = "VLRs" if layout is _VLR_HEADER else "EVLRs"
        warnings.append(
            f"the LAS header declares {count:,} {record_type}, but only {len(records):,} could be "
            "read: a coordinate reference system in the others was ignored"
        )
    return records


def _to_ascii(text: bytes) -> bytes:
    """Return the null-terminated `text` with "?" in place of each non-ASCII byte."""
    return text.partition(b"\0")[0].decode("latin-1").encode("ascii", "replace")


def _repair_extra_bytes(record: _Record) -> _Record:
    """Make the field names in an extra bytes record valid UTF-8, non-empty and unique."""
    if record[:2] != _EXTRA_BYTES_KEY or len(record.payload) % _DESCRIPTOR_SIZE:
        return record
    payload = bytearray(record.payload)
    offsets = range(0, len(payload), _DESCRIPTOR_SIZE)
    names = [payload[offset + 4 : offset + 36].partition(b"\0")[0] for offset in offsets]
    texts = [name.decode(errors="replace").replace("\ufffd", "_") or "field" for name in names]
    repeated = {text for text in texts if texts.count(text) > 1}
    texts = deduplicate_names(
        truncate_name(text, 28) if text in repeated else text for text in texts
    )
    for offset, text in zip(offsets, texts, strict=True):
        struct.pack_into("32s", payload, offset + 4, text.encode())
        description = _to_ascii(bytes(payload[offset + 160 : offset + 192]))
        struct.pack_into("32s", payload, offset + 160, description)
    return record._replace(payload=bytes(payload))


def _build_header(public_header: bytearray, vlrs: list[_Record]) -> Any:
    encoded_vlrs, size = _encode_records(vlrs, _VLR_HEADER), len(public_header)
    struct.pack_into("<HII", public_header, 94, size, size + len(encoded_vlrs), len(vlrs))
    header = laspy.LasHeader.read_from(io.BytesIO(public_header + encoded_vlrs))
    _rename_shadowing_dimensions(header.point_format)
    return header


def _rename_shadowing_dimensions(point_format: Any) -> None:
    """Append `_extra` to each extra field that has the name of a standard field."""
    standard_format = laspy.PointFormat(point_format.id)
    reserved = {*"xyz", *standard_format.dimension_names, *standard_format.dtype().names}
    for index, dimension in enumerate(point_format.dimensions):
        if not dimension.is_standard and dimension.name in reserved:
            point_format.dimensions[index] = dimension._replace(name=f"{dimension.name}_extra")


def _encode_records(records: list[_Record], layout: struct.Struct) -> bytes:
    return b"".join(
        layout.pack(user_id, record_id, len(payload), description) + payload
        for user_id, record_id, description, payload in records
    )
