"""Writing of LAS and LAZ files with laspy."""

import copy
import datetime
import io
from typing import Any

import laspy
import numpy as np

from models.array_types import Array
from models.clouds.asprs import NOISE_CODES, UNCLASSIFIED, compute_asprs_classes
from models.clouds.field_names import deduplicate_names, truncate_name
from models.clouds.io.columns import flatten_fields, prepare_binary_fields
from models.clouds.labelled_cloud import COLOUR_CHANNELS, LabelledCloud, rename_conflicting_fields
from models.clouds.point_cloud import Fields, subsample_rows
from models.errors import InputError

COLOUR_POINT_FORMATS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}  # The equivalent of each format with RGB.
MAX_EXTRA_FIELDS = 341  # The capacity of the extra bytes record.
_CREATION_DATE_OFFSET = 90

type ExtraField = tuple[Any, Array]  # A `laspy.ExtraBytesParams` and the unscaled values.


def write_las(result: LabelledCloud) -> bytes:
    return _encode_points(*_build_points(result), compress=False)


def write_laz(result: LabelledCloud) -> bytes:
    return _encode_points(*_build_points(result), compress=True)


def _build_points(result: LabelledCloud) -> tuple[Any, Any]:
    """Return the laspy header and point record of `result`."""
    is_las_input = result.cloud.format in ("las", "laz")
    split_fields = _copy_las_fields if is_las_input else _convert_to_las_fields
    header, standard_fields, extra_fields = split_fields(result)
    if COLOUR_CHANNELS[0] not in standard_fields or not result.has_source_colours():
        colours = result.get_class_colours().T * np.uint16(257)
        standard_fields |= dict(zip(COLOUR_CHANNELS, colours, strict=True))
    source_classes = standard_fields.get("classification")
    if source_classes is not None and source_classes.any():
        extra_fields.append(_make_extra_field("classification", source_classes))
    standard_fields["classification"] = _classify_points(result, source_classes, header)
    _rename_extra_fields(extra_fields, header.point_format)
    extra_fields.append(_make_extra_field("label", result.get_raw_ids()))
    extra_fields.append(_make_extra_field("confidence", result.confidence))
    if len(extra_fields) > MAX_EXTRA_FIELDS:
        raise InputError(
            f"the result has {len(extra_fields)} extra fields, and LAS supports at most "
            f"{MAX_EXTRA_FIELDS}: use output=ply"
        )
    header.add_extra_dims([params for params, _ in extra_fields])
    points = laspy.ScaleAwarePointRecord.zeros(len(result.labels), header=header)
    for name, values in standard_fields.items():
        points[name] = values
    for params, values in extra_fields:
        points.array[params.name] = values
    return header, points


def _classify_points(result: LabelledCloud, source_classes: Array | None, header: Any) -> Array:
    """Return the predicted ASPRS codes, except that the input's noise points remain noise."""
    classes = compute_asprs_classes(result)
    if source_classes is not None:
        noise_mask = np.isin(source_classes, NOISE_CODES)
        classes[noise_mask] = source_classes[noise_mask]
    max_code = header.point_format.dimension_by_name("classification").max
    if (overflow_mask := classes > max_code).any():
        classes[overflow_mask] = UNCLASSIFIED
        result.warnings.append(
            f"LAS point format {header.point_format.id} cannot store classes above {max_code}, so "
            f"those points have class {UNCLASSIFIED}: their ids are in the field label"
        )
    return classes


def _encode_points(header: Any, points: Any, compress: bool) -> bytes:
    has_date = header.creation_date is not None
    header.creation_date = header.creation_date or datetime.date(2000, 1, 1)
    stream = io.BytesIO()
    with (
        np.errstate(all="ignore"),
        laspy.LasWriter(
            stream, header, compress, closefd=False, encoding_errors="replace"
        ) as writer,
    ):
        writer.write_points(points)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
    if not has_date:  # laspy defaults to the current date, which is not deterministic.
        stream.seek(_CREATION_DATE_OFFSET)
        stream.write(bytes(4))
    return stream.getvalue()


def _make_extra_field(name: str, values: Array) -> ExtraField:
    return laspy.ExtraBytesParams(name, values.dtype.newbyteorder("<")), values


def _rename_extra_fields(extra_fields: list[ExtraField], point_format: Any) -> None:
    """Make each name unique, distinct from the standard fields and at most 32 bytes long."""
    standard_names = [*point_format.standard_dimension_names, *point_format.dtype().names]
    reserved_names = [*(name.lower() for name in standard_names), "label", "confidence"]
    names = rename_conflicting_fields([params.name for params, _ in extra_fields], reserved_names)
    names = deduplicate_names(
        name if len(name.encode()) <= 32 else truncate_name(name, 28) for name in names
    )
    for (params, _), name in zip(extra_fields, names, strict=True):
        params.name = name


def _copy_las_fields(result: LabelledCloud) -> tuple[Any, Fields, list[ExtraField]]:
    """Return the input's header, standard fields and extra fields, in a point format with RGB."""
    source_header, records = result.cloud.source
    source_format = source_header.point_format
    header = copy.copy(source_header)
    # A COPC index describes the input's chunks, so it is invalid for the output.
    header.vlrs = [vlr for vlr in source_header.vlrs if vlr.user_id != "copc"]
    if evlrs := source_header.evlrs:
        header.evlrs = type(evlrs)(vlr for vlr in evlrs if vlr.user_id != "copc")
    format_id = COLOUR_POINT_FORMATS.get(source_format.id, source_format.id)
    min_version = laspy.header.Version(1, 2 if format_id <= 3 else 3 if format_id <= 5 else 4)
    version = max(source_header.version, min_version)
    header.set_version_and_point_format(version, laspy.PointFormat(format_id))
    fields = {name: records[name] for name in "XYZ"} | result.cloud.fields
    standard_fields = {name: fields[name] for name in source_format.standard_dimension_names}
    extra_fields = [
        (
            laspy.ExtraBytesParams(d.name, d.dtype, d.description, d.offsets, d.scales, d.no_data),
            records[d.name],
        )
        for d in source_format.extra_dimensions
    ]
    return header, standard_fields, extra_fields


def _convert_to_las_fields(result: LabelledCloud) -> tuple[Any, Fields, list[ExtraField]]:
    """Store each field in the standard field of that name if it fits, and else as extra bytes."""
    cloud = result.cloud
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.generating_software, header.creation_date = "echosweep", None
    header.global_encoding.wkt = True  # Point format 7 requires this flag.
    _add_crs_record(header, result)
    fields = prepare_binary_fields(cloud.fields, cloud.get_axis_names(), result.warnings)
    fields = flatten_fields(fields)
    standard_fields = _quantise_coordinates(np.array([fields.pop(a) for a in "xyz"], float), header)
    ones = np.ones(len(cloud), np.uint8)
    standard_fields |= {"return_number": ones, "number_of_returns": ones}
    source_names = {
        name.lower(): name
        for name, values in reversed(fields.items())
        if name.lower() not in ("x", "y", "z", "withheld")
        and _fits_standard_field(values, name.lower(), header.point_format)
    }
    if not source_names.keys() >= set(COLOUR_CHANNELS):  # The class colours use the RGB fields.
        source_names = {k: name for k, name in source_names.items() if k not in COLOUR_CHANNELS}
    for standard_name, source_name in source_names.items():
        values = fields.pop(source_name)
        is_float = standard_name == "gps_time"
        standard_fields[standard_name] = values if is_float else values.astype(np.int32)
    extra_fields = [_make_extra_field(name, values) for name, values in fields.items()]
    intensity = result.metadata["input"]["intensity"]
    if (intensity["scale"] or intensity["ranked"]) and "intensity" not in standard_fields:
        with np.errstate(all="ignore"):
            values = cloud.fields[intensity["field"]].astype(float) - intensity["offset"]
            fractions = values / (intensity["scale"] or values[np.isfinite(values)].max())
        fractions = np.nan_to_num(fractions).clip(0, 1)
        standard_fields["intensity"] = np.rint(fractions * 65535).astype(np.uint16)
    return header, standard_fields, extra_fields


def _add_crs_record(header: Any, result: LabelledCloud) -> None:
    if not (definition := result.cloud.crs):
        return
    from models.clouds.io.crs import convert_to_wkt

    if wkt := convert_to_wkt(definition):
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    else:
        result.warnings.append(
            f"the coordinate reference system {definition!a:.60} was omitted, because it cannot "
            "be converted to WKT"
        )


def _fits_standard_field(values: Array, name: str, point_format: Any) -> bool:
    """Return whether `point_format` has a field `name` that represents `values` exactly."""
    if name not in point_format.standard_dimension_names:
        return False
    if name == "gps_time":
        return values.dtype.kind == "f" or values.dtype.itemsize < 8
    dimension = point_format.dimension_by_name(name)
    values = values.astype(float)
    return bool(
        np.all((values >= dimension.min) & (values <= dimension.max) & (values == np.rint(values)))
    )


def _quantise_coordinates(xyz: Array, header: Any) -> Fields:
    """Quantise `xyz` (3, N) to int32, and set the offsets and scales of `header`.

    Each scale is the smallest power of ten that spans the cloud.
    """
    finite_mask = (np.abs(xyz) < 1e30).all(axis=0)
    valid_xyz = xyz.compress(finite_mask & xyz.any(axis=0), axis=1)
    centre = np.median(subsample_rows(valid_xyz.T, 512), axis=0) if valid_xyz.size else np.zeros(3)
    header.offsets = np.round(centre, -3) + 0.0  # The addition converts -0.0 to 0.0.
    radii = np.abs(valid_xyz - header.offsets[:, None]).max(axis=1, initial=1)
    header.scales = 10.0 ** np.ceil(np.log10(radii / (2**31 - 2)))
    if header.scales.max() > 0.0011:
        raise InputError(
            f"LAS cannot preserve the precision of a cloud that extends {radii.max():,.0f} units "
            "from its centre: remove the outliers, or use output=ply"
        )
    # LAS cannot represent NaN, or (0, 0, 0) far from the offsets, so those rows are withheld.
    centred = np.where(finite_mask, xyz, 0) - header.offsets[:, None]
    integers = np.rint(centred / header.scales[:, None])
    overflow_mask = (np.abs(integers) >= 2**31).any(axis=0)
    integers[:, overflow_mask] = 0
    withheld = (overflow_mask | ~finite_mask).astype(np.uint8)
    return {**dict(zip("XYZ", integers.astype(np.int32), strict=True)), "withheld": withheld}
