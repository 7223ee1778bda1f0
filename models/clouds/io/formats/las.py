"""Reading of LAS and LAZ files with laspy and lazrs."""

import io
import struct
from typing import Any

import laspy
import lazrs
import numpy as np

from models.array_types import Array
from models.clouds.io.las_header import read_las_header
from models.clouds.io.size_checks import check_declared_size, check_trailing_bytes
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.point_cloud import Fields, PointCloud
from models.errors import InputError

# Decompressing in batches makes a false point count fail before it commits much memory.
DECOMPRESSION_BATCH_BYTES = 2**22
_UNCHUNKED_COMPRESSOR = 1  # LASzip 1.x wrote neither chunks nor a chunk table.
_LAZ_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # By point format, without extra bytes.


def read_las(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    warnings: list[str] = []
    try:
        header = read_las_header(data, warnings)
        warnings += _check_trailing_points(data, header)
        records = _read_records(data, header, limits)
        points = laspy.ScaleAwarePointRecord(
            records, header.point_format, header.scales, header.offsets
        )
        with np.errstate(all="ignore"):
            names = [n for n in header.point_format.dimension_names if n not in ("X", "Y", "Z")]
            fields = {name: np.asarray(points[name]) for name in (*"xyz", *names)}
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic in lazrs is not an Exception.
        raise InputError(f"the LAS file is corrupt or truncated: {error!s:.200}") from error
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise InputError(
            f"the LAS header is corrupt: scales={header.scales} must be finite and nonzero, and "
            f"offsets={header.offsets} must be finite"
        )
    _snap_filler_to_origin(fields, header.scales)
    format = "laz" if header.are_points_compressed else "las"
    cloud = PointCloud(format, fields, source=(header, records), warnings=warnings)
    if fields["withheld"].any():
        cloud.withheld_mask = fields["withheld"] != 0
    if any(record.user_id == "LASF_Projection" for record in (*header.vlrs, *(header.evlrs or ()))):
        from models.clouds.io.crs import apply_las_crs

        apply_las_crs(cloud, header)
    return cloud


def _check_trailing_points(data: bytes, header: Any) -> list[str]:
    """Check for uncounted points, which an interrupted writer leaves with a count of zero."""
    point_count, record_size = header.point_count, header.point_format.size
    start = header.offset_to_point_data
    section_offsets = (header.start_of_first_evlr, header.start_of_waveform_data_packet_record)
    end = min((offset for offset in section_offsets if offset >= start), default=len(data))
    if header.are_points_compressed:  # A file with no points still has a chunk table.
        return [] if point_count else check_trailing_bytes(0, record_size + 64, data[start:end])
    trailing_bytes = data[start + point_count * record_size : end]
    return check_trailing_bytes(point_count, record_size, trailing_bytes)


def _read_records(data: bytes, header: Any, limits: CloudLimits) -> Array:
    point_count, dtype = header.point_count, header.point_format.dtype()
    offset = header.offset_to_point_data
    if header.are_points_compressed and point_count:
        return _decompress_records(data, header, limits)
    check_declared_size(point_count, point_count * dtype.itemsize, len(data) - offset)
    limits.check_points(point_count)
    records: Array = np.frombuffer(data, dtype, point_count, offset)
    return records


def _decompress_records(data: bytes, header: Any, limits: CloudLimits) -> Array:
    point_count, dtype = header.point_count, header.point_format.dtype()
    laszip_record = header.vlrs.get("LasZipVlr")[0].record_data
    vlr = lazrs.LazVlr(laszip_record)
    if vlr.item_size() != dtype.itemsize:
        raise InputError(
            f"the LAZ file is corrupt: it declares both {vlr.item_size()} and {dtype.itemsize} "
            "bytes per point"
        )
    if struct.unpack_from("<H", laszip_record)[0] != _UNCHUNKED_COMPRESSOR:
        _check_chunk_table(data, header, vlr)
    elif header.point_format.id in _LAZ_LAYER_COUNTS:
        raise InputError("the LAZ file is corrupt: its point format requires chunks")
    limits.check_points(point_count, dtype.itemsize)
    stream = io.BytesIO(data)
    stream.seek(header.offset_to_point_data)
    decompressor = lazrs.LasZipDecompressor(stream, laszip_record)
    records, batch_size = np.empty(point_count, dtype), DECOMPRESSION_BATCH_BYTES // dtype.itemsize
    for index in range(0, point_count, batch_size):
        decompressor.decompress_many(records[index : index + batch_size].view(np.uint8).data)
    return records


def _check_chunk_table(data: bytes, header: Any, vlr: Any) -> None:
    point_count, dtype = header.point_count, header.point_format.dtype()
    start = header.offset_to_point_data
    (table_offset,) = struct.unpack_from("<q", data, start)
    if table_offset == -1:  # A streaming writer stores the offset at the end of the file.
        (table_offset,) = struct.unpack_from("<q", data, len(data) - 8)
    # lazrs allocates the sizes that the table declares, and a failed allocation aborts the process.
    if (
        not start < table_offset <= len(data) - 8
        or struct.unpack_from("<I", data, table_offset + 4)[0] > len(data) // dtype.itemsize
    ):
        raise InputError("the LAZ chunk table is missing: the file is truncated or corrupt")
    stream = io.BytesIO(data)
    stream.seek(start)
    chunks = lazrs.read_chunk_table(stream, vlr)
    if sum(count for count, _ in chunks) < point_count:
        raise InputError(
            f"the header declares {point_count:,} points, more than the file holds: it is corrupt"
        )
    check_declared_size(point_count, sum(size for _, size in chunks), table_offset - start)
    _check_layer_sizes(data, start + 8, chunks, header)


def _check_layer_sizes(
    data: bytes, offset: int, chunks: list[tuple[int, int]], header: Any
) -> None:
    """Check that the layers of each (point count, byte count) chunk fit inside it.

    From point format 6 on, a chunk starts with one point, a count and the size of each layer.
    """
    layer_count = _LAZ_LAYER_COUNTS.get(header.point_format.id)
    if layer_count is None:
        return
    layer_count += header.point_format.num_extra_bytes
    for point_count, chunk_size in chunks:
        if point_count and chunk_size:
            sizes = np.frombuffer(data, "<u4", layer_count, offset + header.point_format.size + 4)
            if int(sizes.sum(dtype=np.uint64)) > chunk_size:
                raise InputError(
                    f"the LAZ chunk at byte {offset:,} is corrupt: copy the file again"
                )
        offset += chunk_size


def _snap_filler_to_origin(fields: Fields, scales: Array) -> None:
    """Restore (0, 0, 0) filler, which quantisation moves if an offset is off the scale's grid."""
    rows = np.flatnonzero(np.abs(fields["x"]) <= abs(scales[0]) / 2)
    for axis, scale in zip("yz", scales[1:], strict=True):
        rows = rows[np.abs(fields[axis][rows]) <= abs(scale) / 2]
    for axis in "xyz":
        fields[axis][rows] = 0
