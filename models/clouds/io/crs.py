"""The true scale and the vertical of a cloud's coordinate reference system (CRS)."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from models.array_types import Array
from models.clouds.options import METRES_PER_UNIT
from models.clouds.point_cloud import PointCloud, subsample_rows
from models.clouds.units import Units

# GeoTIFF key ids.
_MODEL_TYPE_KEY = 1024
_GEOGRAPHIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_LINEAR_UNIT_KEY = 3076
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099

_PROJECTED_MODEL_TYPE = 1
_EPSG_UNIT_NAMES = {9001: "m", 9002: "ft", 9003: "us-ft", 1033: "cm", 1025: "mm"}
# A projection's distortion is ignored below this fraction, as in UTM and most national grids.
MAX_IGNORED_DISTORTION = 0.01
_MAX_SHEAR_DEG = 5


class _Axes(NamedTuple):
    """What one declaration says about the axes. The units are in metres, or None if absent."""

    horizontal_crs: Any = None  # A `pyproj.CRS`.
    horizontal_unit: float | None = None
    vertical_unit: float | None = None
    is_depth: bool = False


def apply_las_crs(cloud: PointCloud, header: Any) -> None:
    """Set the CRS, units and vertical of `cloud` from the WKT or GeoTIFF keys of `header`."""
    records = [*header.vlrs, *(header.evlrs or ())]
    geo_keys = {
        key.id: key.value_offset
        for record in records
        if isinstance(record, GeoKeyDirectoryVlr)
        for key in record.geo_keys
        if key.tiff_tag_location == 0
    }
    wkt_strings = [r.string for r in records if isinstance(r, WktCoordinateSystemVlr) and r.string]
    epsg_code = geo_keys.get(_PROJECTED_CRS_KEY)
    if not epsg_code and geo_keys.get(_MODEL_TYPE_KEY) != _PROJECTED_MODEL_TYPE:
        epsg_code = geo_keys.get(_GEOGRAPHIC_CRS_KEY)
    codes = [f"EPSG:{code}" for code in (epsg_code, geo_keys.get(_VERTICAL_CRS_KEY)) if code]
    horizontal_unit, vertical_unit = (
        METRES_PER_UNIT.get(_EPSG_UNIT_NAMES.get(geo_keys.get(key, 0), ""))
        for key in (_LINEAR_UNIT_KEY, _VERTICAL_UNIT_KEY)
    )
    # A unit key takes precedence over the EPSG code, which often names the CRS's metric variant.
    declarations = [
        *map(_parse_axes, wkt_strings[:1]),
        _Axes(None, horizontal_unit, vertical_unit),
        *map(_parse_axes, codes),
    ]
    if wkt_strings or epsg_code or horizontal_unit:
        _apply_declarations(cloud, declarations)
    valid_codes = [code for code in codes if _parse_crs(code)]
    cloud.crs = wkt_strings[0] if wkt_strings else "+".join(valid_codes) or None


def apply_crs(cloud: PointCloud, definition: str) -> None:
    """Set the CRS, units and vertical of `cloud` from WKT or an authority code."""
    cloud.crs = definition
    _apply_declarations(cloud, [_parse_axes(definition)])


def convert_to_wkt(definition: str) -> str | None:
    """Return `definition` as the WKT 1 that LAS specifies, else as WKT 2, or None if invalid."""
    if (crs := _parse_crs(definition)) is None:
        return None
    try:
        return str(crs.to_wkt("WKT1_GDAL"))
    except pyproj.exceptions.CRSError:
        return str(crs.to_wkt())


def _parse_crs(definition: str) -> Any:
    try:
        return pyproj.CRS(definition)
    except pyproj.exceptions.CRSError:
        return None


def _parse_axes(definition: str) -> _Axes:
    axes = _Axes()
    crs = _parse_crs(definition)
    for axis in crs.axis_info if crs else ():
        factor = axis.unit_conversion_factor
        if axis.direction not in ("up", "down"):
            axes = axes._replace(horizontal_crs=crs, horizontal_unit=factor)
        else:
            is_invalid = factor == 1 and "foot" in axis.unit_name.lower()  # libLAS wrote these.
            vertical_unit = None if is_invalid else factor
            axes = axes._replace(vertical_unit=vertical_unit, is_depth=axis.direction == "down")
    return axes


def _apply_declarations(cloud: PointCloud, declarations: list[_Axes]) -> None:
    """Apply the first of `declarations` that provides each property."""
    crs = next((axes.horizontal_crs for axes in declarations if axes.horizontal_crs), None)
    unit = next((axes.horizontal_unit for axes in declarations if axes.horizontal_unit), None)
    vertical_unit = next((axes.vertical_unit for axes in declarations if axes.vertical_unit), None)
    if unit is None:
        cloud.warnings.append("the file's coordinate reference system declares no recognised unit")
        return
    centre = _compute_centre(cloud)
    if crs and crs.is_geocentric:
        cloud.units = _make_units((unit, unit, unit))
        if (radius := float(np.linalg.norm(centre))) * unit > 6e6:
            # The radial direction is within 0.2 degrees of the normal of the ellipsoid.
            x, y, z = (centre / radius).tolist()
            cloud.declared_up = (x, y, z)
        return
    if crs and crs.is_geographic:
        cloud.units = _measure_angular_units(crs, centre, vertical_unit or 1, cloud.warnings)
    else:
        x_factor, y_factor = _measure_projection_factors(crs, centre * unit, cloud.warnings)
        cloud.units = _make_units((unit * x_factor, unit * y_factor, vertical_unit or unit))
    if cloud.units and crs and not crs.is_engineering:  # A local frame may have any orientation.
        is_depth = any(axes.is_depth for axes in declarations)
        cloud.declared_up = (0.0, 0.0, -1.0 if is_depth else 1.0)


def _compute_centre(cloud: PointCloud) -> Array:
    """Return the median of a sample of the points, excluding filler and non-finite points."""
    xyz = np.column_stack([subsample_rows(cloud.fields[axis], 512) for axis in "xyz"])
    xyz = xyz[np.isfinite(xyz).all(axis=1) & xyz.any(axis=1)].astype(float)
    return np.median(xyz, axis=0) if len(xyz) else np.zeros(3)


def _measure_angular_units(
    crs: Any, centre: Array, vertical_unit: float, warnings: list[str]
) -> Units | None:
    """Return the local lengths of one unit of longitude (x) and of latitude (y)."""
    axis, geod = crs.axis_info[0], crs.get_geod()
    latitude = centre[1] * axis.unit_conversion_factor
    if abs(latitude) > math.pi / 2:
        warnings.append(f"the file declares angular units, but y={centre[1]:g} is not a latitude")
        return None
    curvature_term = 1 - geod.es * math.sin(latitude) ** 2
    parallel_radius = geod.a * math.cos(latitude) / math.sqrt(curvature_term)
    meridian_radius = geod.a * (1 - geod.es) / curvature_term**1.5
    x_scale, y_scale = (
        _round_scale(radius * axis.unit_conversion_factor)
        for radius in (parallel_radius, meridian_radius)
    )
    name = f"{axis.unit_name.lower()}s, {_format_unit(vertical_unit)}"
    return Units(name, (x_scale, y_scale, vertical_unit))


def _measure_projection_factors(
    crs: Any, centre_m: Array, warnings: list[str]
) -> tuple[float, float]:
    """Return the ground distance per grid distance along x and y at `centre_m`."""
    if not crs or not crs.is_projected:
        return 1, 1
    unit, geodetic_crs = crs.axis_info[0].unit_conversion_factor, crs.geodetic_crs
    x, y = centre_m[0] + np.array([0, 10, 0]), centre_m[1] + np.array([0, 0, 10])
    try:
        transformer = pyproj.Transformer.from_crs(crs.to_2d(), geodetic_crs, always_xy=True)
        angles = np.array(transformer.transform(x / unit, y / unit))
    except pyproj.exceptions.ProjError:
        return 1, 1
    longitudes, latitudes = np.degrees(angles * geodetic_crs.axis_info[0].unit_conversion_factor)
    azimuths, _, distances = crs.get_geod().inv(
        longitudes[[0, 0]], latitudes[[0, 0]], longitudes[1:], latitudes[1:]
    )
    factors = distances / 10
    if not ((factors > 0.01) & (factors < 100)).all():
        warnings.append("the points are outside the domain of the file's projection")
        return 1, 1
    if (shear_deg := abs((azimuths[0] - azimuths[1]) % 180 - 90)) > _MAX_SHEAR_DEG:
        warnings.append(
            f"the file's projection shears these points by {shear_deg:.0f} degrees, which lowers "
            "accuracy: reproject the cloud, for example to UTM"
        )
    if np.abs(factors - 1).max() <= MAX_IGNORED_DISTORTION:
        return 1, 1
    return _round_scale(factors[0]), _round_scale(factors[1])


def _round_scale(scale: float) -> float:
    """Round to three significant digits, so that adjacent tiles usually get the same scale."""
    return float(f"{scale:.3g}")


def _make_units(scales: tuple[float, float, float]) -> Units:
    return Units(", ".join(dict.fromkeys(map(_format_unit, scales))), scales)


def _format_unit(metres_per_unit: float) -> str:
    for name, scale in METRES_PER_UNIT.items():
        if math.isclose(scale, metres_per_unit):
            return name
    return f"{metres_per_unit:g} m"
