"""Reading of E57 files (ASTM E2807) with pye57's bindings of libE57Format."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from pye57 import libe57
from pye57.utils import convert_spherical_to_cartesian, get_node

from models.array_types import Array
from models.clouds.options import MAX_FIELDS, CloudLimits, SensorOptions
from models.clouds.point_cloud import Fields, PointCloud, add_scan_indices, build_fields
from models.clouds.units import find_units_in_comments
from models.errors import InputError

CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
COLOUR_FIELDS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_IDENTITY_POSE = {
    "rotation": {"w": 1.0, "x": 0.0, "y": 0.0, "z": 0.0},
    "translation": {"x": 0.0, "y": 0.0, "z": 0.0},
}
_INTEGER_DTYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "i8")


@dataclass(frozen=True)
class Scan:
    """What E57 output preserves of one scan."""

    name: str
    pose: dict[str, dict[str, float]]  # The structure of `_IDENTITY_POSE`.
    local_xyz: Array  # (N, 3) in the scanner's frame.


@dataclass(frozen=True)
class E57Source:
    scans: list[Scan]
    image_count: int


def read_e57(data: bytes, sensor: SensorOptions, limits: CloudLimits) -> PointCloud:
    """Return the points of all scans, transformed by their poses to the file's frame."""
    if not data.startswith(b"ASTM-E57"):
        raise InputError("this is not an E57 file, because it does not start with ASTM-E57")
    with tempfile.NamedTemporaryFile(suffix=".e57") as file:  # The library reads only from a path.
        file.write(data)
        file.flush()
        try:
            image_file = libe57.ImageFile(file.name, "r")
            try:
                return _read_scans(image_file, limits)
            finally:
                image_file.close()
        except (libe57.E57Exception, UnicodeDecodeError) as error:
            detail = str(error).strip().partition("\n")[0]
            raise InputError(f"the E57 file is corrupt or truncated: {detail:.200}") from error


def _read_scans(image_file: Any, limits: CloudLimits) -> PointCloud:
    root = image_file.root()
    nodes = _list_children(root["data3D"]) if root.isDefined("data3D") else []
    point_count = sum(node["points"].childCount() for node in nodes)
    prototypes = [libe57.StructureNode(node["points"].prototype()) for node in nodes]
    field_names = {field.elementName() for p in prototypes for field in _list_children(p)}
    if len(field_names) > MAX_FIELDS:
        raise InputError(f"the file has {len(field_names):,} fields: the limit is {MAX_FIELDS:,}")
    limits.check_points(point_count, 8 * len(field_names))
    scans, scan_fields, invalid_masks = [], [], []
    warnings: list[str] = []
    for node in nodes:
        columns = _read_columns(image_file, node["points"], warnings)
        local_xyz, invalid_mask = _extract_coordinates(columns)
        scan = Scan(_read_string(node, "name"), _read_pose(node), local_xyz)
        axes = zip("xyz", _apply_pose(scan).T, strict=True)
        attributes = [(COLOUR_FIELDS.get(n, n.rpartition(":")[2]), v) for n, v in columns.items()]
        scans.append(scan)
        scan_fields.append(build_fields([*axes, *attributes]))
        invalid_masks.append(invalid_mask)
    fields = add_scan_indices(_concatenate_fields(scan_fields), [len(m) for m in invalid_masks])
    image_count = root["images2D"].childCount() if root.isDefined("images2D") else 0
    cloud = PointCloud("e57", fields, source=E57Source(scans, image_count))
    cloud.warnings = list(dict.fromkeys(warnings))
    if any(mask.any() for mask in invalid_masks):
        cloud.withheld_mask = np.concatenate(invalid_masks)
    cloud.units = find_units_in_comments(_read_string(node, "description") for node in nodes)
    if definition := _read_string(root, "coordinateMetadata").strip():
        from models.clouds.io.crs import apply_crs

        apply_crs(cloud, definition)
    return cloud


def _list_children(node: Any) -> list[Any]:
    return [get_node(node, index) for index in range(node.childCount())]


def _read_string(node: Any, name: str) -> str:
    return str(node[name].value()) if node.isDefined(name) else ""


def _read_pose(node: Any) -> dict[str, dict[str, float]]:
    def read_component(path: str, default: float) -> float:
        if not node.isDefined(path):
            return default
        child = get_node(node, path)
        is_scaled = isinstance(child, libe57.ScaledIntegerNode)
        return float(child.scaledValue() if is_scaled else child.value())

    return {
        part: {key: read_component(f"pose/{part}/{key}", value) for key, value in defaults.items()}
        for part, defaults in _IDENTITY_POSE.items()
    }


def _read_columns(image_file: Any, points: Any, warnings: list[str]) -> Fields:
    """Return every numeric field of one scan, by its E57 name."""
    point_count, buffers = points.childCount(), libe57.VectorSourceDestBuffer()
    columns, dtypes = {}, {}
    for field in _list_children(libe57.StructureNode(points.prototype())):
        name = field.elementName()
        if (dtype := _select_dtype(field)) is None:
            warnings.append(f"the E57 field {name!a:.40} was omitted, because it is not numeric")
            continue
        # The bindings recognise 64-bit integers only by the type code of `long long`.
        values = np.zeros(max(point_count, 1), np.longlong if dtype[0] in "iu" else np.float64)
        buffers.append(libe57.SourceDestBuffer(image_file, name, values, len(values), True, True))
        columns[name], dtypes[name] = values, dtype
    if point_count and columns:
        reader = points.reader(buffers)
        try:
            actual_count = reader.read()
        finally:
            reader.close()
        if actual_count != point_count:
            raise InputError(
                f"an E57 scan declares {point_count:,} points, but contains {actual_count:,}: the "
                "file is corrupt"
            )
    return {name: columns[name][:point_count].astype(dtypes[name], copy=False) for name in columns}


def _select_dtype(field: Any) -> str | None:
    """Return the smallest dtype that holds the declared range of the prototype node `field`."""
    if isinstance(field, libe57.FloatNode):
        return "f4" if field.precision() == libe57.E57_SINGLE else "f8"
    if isinstance(field, libe57.IntegerNode):
        bounds = {dtype: np.iinfo(dtype) for dtype in _INTEGER_DTYPES}
        minimum, maximum = field.minimum(), field.maximum()
        return next(dtype for dtype, b in bounds.items() if b.min <= minimum and maximum <= b.max)
    return "f8" if isinstance(field, libe57.ScaledIntegerNode) else None


def _extract_coordinates(columns: Fields) -> tuple[Array, Array]:
    """Remove the coordinates from `columns`, and return them as (N, 3) with their invalid mask."""
    if all(name in columns for name in CARTESIAN_FIELDS):
        xyz = np.column_stack([columns.pop(name) for name in CARTESIAN_FIELDS])
        state = columns.pop("cartesianInvalidState", None)
    elif all(name in columns for name in _SPHERICAL_FIELDS):
        spherical = np.column_stack([columns.pop(name) for name in _SPHERICAL_FIELDS])
        with np.errstate(all="ignore"):
            xyz = convert_spherical_to_cartesian(spherical.astype(float))
        state = columns.pop("sphericalInvalidState", None)
    else:
        raise InputError("an E57 scan has neither Cartesian nor spherical coordinates")
    if "intensity" in columns and (invalid := columns.get("isIntensityInvalid", np.zeros(0))).any():
        columns["intensity"] = np.where(invalid, np.nan, columns["intensity"])
    return xyz, np.zeros(len(xyz), bool) if state is None else state != 0


def _apply_pose(scan: Scan) -> Array:
    """Return the coordinates in the file's frame. Missing returns at (0, 0, 0) stay there."""
    if scan.pose == _IDENTITY_POSE:
        return scan.local_xyz
    from scipy.spatial.transform import Rotation

    quaternion = np.array([scan.pose["rotation"][key] for key in "xyzw"])
    translation = np.array([scan.pose["translation"][key] for key in "xyz"])
    if not np.isfinite([*quaternion, *translation]).all():
        raise InputError(f"the pose of the E57 scan {scan.name!a:.40} is not finite")
    # Some programs write an unset rotation as zeros.
    is_unset = np.abs(quaternion).max() < 1e-6
    rotation = np.eye(3) if is_unset else Rotation.from_quat(quaternion).as_matrix()
    with np.errstate(all="ignore"):
        xyz: Array = scan.local_xyz @ rotation.T + translation
    xyz[~scan.local_xyz.any(axis=1)] = 0
    return xyz


def _concatenate_fields(scan_fields: list[Fields]) -> Fields:
    """Concatenate the scans. A field that a scan lacks is NaN there, or 0 if it is an integer."""
    if len(scan_fields) <= 1:
        return scan_fields[0] if scan_fields else {axis: np.empty(0) for axis in "xyz"}
    dtypes = {name: values.dtype for fields in scan_fields for name, values in fields.items()}
    return {
        name: np.concatenate(
            [
                fields[name]
                if name in fields
                else np.full(len(fields["x"]), np.nan if dtype.kind == "f" else 0, dtype)
                for fields in scan_fields
            ]
        )
        for name, dtype in dtypes.items()
    }
