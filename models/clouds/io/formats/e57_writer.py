"""Writing of E57 files with pye57's bindings of libE57Format."""

import hashlib
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from pye57 import libe57

from models.array_types import Array
from models.clouds.io.columns import flatten_fields, prepare_binary_fields, split_wide_integers
from models.clouds.io.formats.e57 import CARTESIAN_FIELDS, COLOUR_FIELDS, E57Source
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.point_cloud import SCAN_INDEX_FIELD, Fields, build_fields

EXTENSION_PREFIX, EXTENSION_URI = "echosweep", "urn:echosweep:e57:1"
_STANDARD_FIELDS = (
    *("rowIndex", "columnIndex", "returnCount", "returnIndex", "timeStamp"),
    *("isIntensityInvalid", "isColorInvalid", "isTimeStampInvalid"),
)


def write_e57(result: LabelledCloud) -> bytes:
    """Encode `result` as one scan or, for E57 input, as the input's scans with their poses."""
    source = result.cloud.source if isinstance(result.cloud.source, E57Source) else None
    columns = _build_columns(result, has_scans=source is not None)
    if source and source.image_count:
        result.warnings.append(f"the {source.image_count:,} images of the E57 file were omitted")
    description = "".join(result.format_unit_comments())
    if description and not result.cloud.crs:
        result.warnings.append(
            f"the output keeps the input's {description}, but other programs read E57 as metres"
        )
    # The identifiers derive from the content, which makes the output deterministic.
    digest = hashlib.sha256()
    for values in columns.values():
        digest.update(np.ascontiguousarray(values).data)
    file_id = uuid.UUID(bytes=digest.digest()[:16], version=4)
    with tempfile.TemporaryDirectory() as directory:  # The library writes only to a path.
        path = Path(directory, "labelled.e57")
        image_file = libe57.ImageFile(str(path), "w")
        try:
            _write_root(image_file, file_id, result.cloud.crs)
            for index, (metadata, scan_columns) in enumerate(_split_scans(columns, source)):
                metadata["guid"] = f"{{{uuid.uuid5(file_id, str(index))}}}"
                _write_scan(image_file, metadata | {"description": description}, scan_columns)
        except BaseException:
            image_file.cancel()
            raise
        image_file.close()
        return path.read_bytes()


def _build_columns(result: LabelledCloud, has_scans: bool) -> Fields:
    """Return the output fields by their E57 names. Others than the standard ones are extensions."""
    cloud = result.cloud
    fields = result.build_output_fields(result.build_colour_fields())
    if has_scans and len(cloud.source.scans) > 1:
        fields.pop(SCAN_INDEX_FIELD, None)
    fields = flatten_fields(prepare_binary_fields(fields, cloud.get_axis_names(), result.warnings))
    xyz = np.array([fields.pop(axis) for axis in "xyz"])
    xyz = xyz if xyz.dtype.kind == "f" else xyz.astype(float)
    invalid_mask = ~(np.abs(xyz) < 1e30).all(axis=0)
    xyz[:, invalid_mask] = 0  # E57 has a flag in place of NaN.
    if cloud.withheld_mask is not None:
        invalid_mask |= cloud.withheld_mask
    columns = list(zip(CARTESIAN_FIELDS, xyz, strict=True))
    columns.append(("cartesianInvalidState", invalid_mask * np.uint8(2)))
    e57_names = {name: name for name in _STANDARD_FIELDS}
    if all(name in fields and fields[name].dtype.kind in "iu" for name in COLOUR_FIELDS.values()):
        e57_names |= {name: e57_name for e57_name, name in COLOUR_FIELDS.items()}
    intensity_field = result.metadata["input"]["intensity"]["field"]
    if "intensity" in fields:
        e57_names["intensity"] = "intensity"
    elif intensity_field in cloud.fields:  # Other programs display only the standard field.
        columns.append(("intensity", cloud.fields[intensity_field]))
    for name, values in fields.items():
        element_name = name if name[0].isalpha() else f"_{name}"
        e57_name = e57_names.get(name, f"{EXTENSION_PREFIX}:{element_name}")
        is_too_wide = values.dtype == np.uint64 and values.max(initial=0) >= 2**63
        columns += (
            split_wide_integers(e57_name, values).items() if is_too_wide else [(e57_name, values)]
        )
    return build_fields(columns)


def _split_scans(columns: Fields, source: E57Source | None) -> list[tuple[dict[str, Any], Fields]]:
    """Return the metadata and the columns of each scan."""
    if source is None or not source.scans:
        return [({"name": "labelled"}, columns)]
    scans, start = [], 0
    for scan in source.scans:
        rows = slice(start, start := start + len(scan.local_xyz))
        scan_columns = {name: values[rows] for name, values in columns.items()}
        local_xyz = np.nan_to_num(scan.local_xyz + 0.0, posinf=0, neginf=0)
        scan_columns |= dict(zip(CARTESIAN_FIELDS, local_xyz.T, strict=True))
        metadata: dict[str, Any] = {"name": scan.name, "pose": scan.pose}
        scans.append((metadata, scan_columns))
    return scans


def _write_root(image_file: Any, file_id: uuid.UUID, crs: str | None) -> None:
    image_file.extensionsAdd("", libe57.E57_V1_0_URI)
    image_file.extensionsAdd(EXTENSION_PREFIX, EXTENSION_URI)
    metadata = {
        "formatName": "ASTM E57 3D Imaging Data File",
        "guid": f"{{{file_id}}}",
        "versionMajor": libe57.E57_FORMAT_MAJOR,
        "versionMinor": libe57.E57_FORMAT_MINOR,
        "e57LibraryVersion": libe57.E57_LIBRARY_ID,
        "coordinateMetadata": crs or "",
    }
    root = _set_children(image_file, image_file.root(), metadata)
    for name in ("data3D", "images2D"):
        root.set(name, libe57.VectorNode(image_file, True))


def _write_scan(image_file: Any, metadata: dict[str, Any], columns: Fields) -> None:
    scan = _set_children(
        image_file, libe57.StructureNode(image_file), metadata | _compute_limits(columns)
    )
    prototype = libe57.StructureNode(image_file)
    for name, values in columns.items():
        prototype.set(name, _make_prototype_field(image_file, name, values))
    points = libe57.CompressedVectorNode(image_file, prototype, libe57.VectorNode(image_file, True))
    scan.set("points", points)
    image_file.root()["data3D"].append(scan)
    point_count = len(columns[CARTESIAN_FIELDS[0]])
    buffers, arrays = libe57.VectorSourceDestBuffer(), []
    for name, values in columns.items():
        dtype = f"=f{values.dtype.itemsize}" if values.dtype.kind == "f" else np.longlong
        arrays.append(np.zeros(max(point_count, 1), dtype))  # A buffer does not own its memory.
        arrays[-1][:point_count] = values
        buffers.append(libe57.SourceDestBuffer(image_file, name, arrays[-1], len(arrays[-1]), True))
    writer = points.writer(buffers)
    writer.write(point_count)
    writer.close()


def _compute_limits(columns: Fields) -> dict[str, dict[str, Any]]:
    """Return the bounds and limits that readers use to scale the standard fields."""

    def compute_range(prefix: str, values: Array) -> dict[str, Any]:
        finite = values[np.isfinite(values)]
        minimum, maximum = (finite.min().item(), finite.max().item()) if len(finite) else (0, 0)
        return {f"{prefix}Minimum": minimum, f"{prefix}Maximum": maximum}

    limits: dict[str, dict[str, Any]] = {"cartesianBounds": {}}
    valid_mask = columns["cartesianInvalidState"] == 0
    for axis, name in zip("xyz", CARTESIAN_FIELDS, strict=True):
        bounds = compute_range(axis, columns[name][valid_mask])
        limits["cartesianBounds"] |= {key: float(value) for key, value in bounds.items()}
    for prefix in ("row", "column", "return"):
        if f"{prefix}Index" in columns:
            bounds = compute_range(prefix, columns[f"{prefix}Index"].astype(np.int64))
            limits.setdefault("indexBounds", {}).update(bounds)
    if "intensity" in columns:
        limits["intensityLimits"] = compute_range("intensity", columns["intensity"])
    if COLOUR_FIELDS.keys() <= columns.keys():
        is_8_bit = all(columns[name].max(initial=0) <= 255 for name in COLOUR_FIELDS)
        limits["colorLimits"] = {}
        for name in COLOUR_FIELDS:
            limits["colorLimits"] |= compute_range(name, np.array([0, 255 if is_8_bit else 65535]))
    return limits


def _make_prototype_field(image_file: Any, name: str, values: Array) -> Any:
    if name == "cartesianInvalidState":
        return libe57.IntegerNode(image_file, 0, 0, 2)
    if values.dtype.kind != "f":
        bounds = np.iinfo(values.dtype)
        return libe57.IntegerNode(image_file, 0, bounds.min, min(bounds.max, 2**63 - 1))
    if values.dtype.itemsize == 8:
        return libe57.FloatNode(image_file)
    maximum = float(np.finfo(np.float32).max)
    return libe57.FloatNode(image_file, 0, libe57.E57_SINGLE, -maximum, maximum)


def _set_children(image_file: Any, node: Any, children: dict[str, Any]) -> Any:
    """Add the strings, numbers and nested dictionaries in `children` to `node`, and return it."""
    node_types = {str: libe57.StringNode, int: libe57.IntegerNode, float: libe57.FloatNode}
    for name, value in children.items():
        if isinstance(value, dict):
            node.set(name, _set_children(image_file, libe57.StructureNode(image_file), value))
        else:
            node.set(name, node_types[type(value)](image_file, value))
    return node
