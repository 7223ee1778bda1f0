"""Validation of a capture's shapes and metadata, without reading its histograms.

This module imports neither torch nor Numba, and its memory use is independent of the capture size.
"""

import difflib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from models.array_types import Array
from models.errors import InputError, LimitError
from models.spl.capture.archive import Archive, check_numeric_dtype, open_archive
from models.spl.capture.rays import build_camera_matrix
from models.spl.settings import CaptureLimits

SPEED_OF_LIGHT = 299_792_458.0  # Metres per second.
FORMAT_VERSION = 1
MIN_BINS, MAX_BINS = 16, 65_536
MAX_VIEWS = 4096
MAX_ROW_BINS = 2**26  # One pixel row is the smallest unit of reading.
ARRAY_NAMES = (
    "histograms",
    "bin_width_s",
    "zero_bin",
    "intrinsics",
    "distortion",
    "rays",
    "fov_deg",
    "poses",
    "query_poses",
    "cycles",
    "dead_time_s",
    "response",
    "range_offset",
    "format_version",
)
LENS_ARRAY_NAMES = ("rays", "intrinsics", "fov_deg")  # In order of precedence.
DEFAULT_LIMITS = CaptureLimits()


@dataclass(frozen=True)
class CaptureHeader:
    """The validated shape and metadata of a capture."""

    format: str
    dtype: str
    view_count: int
    row_count: int
    column_count: int
    bin_count: int
    bin_width_s: float
    zero_bin: float
    poses: Array  # (V, 4, 4)
    query_poses: Array  # (Q, 4, 4)
    intrinsics: Array | None  # None if the capture provides `rays`.
    distortion: Array  # (k1, k2, p1, p2, k3)
    cycles: float | None
    dead_time_s: float | None
    response: Array | None
    warnings: tuple[str, ...]

    @property
    def bin_metres(self) -> float:
        """The range interval of one bin."""
        return SPEED_OF_LIGHT * self.bin_width_s / 2


def check_capture(
    source: Path | IO[bytes], limits: CaptureLimits = DEFAULT_LIMITS
) -> CaptureHeader:
    """Return the header of a path or seekable file, or raise `InputError` naming the array."""
    if isinstance(source, Path):
        with source.open("rb") as file:
            return check_capture(file, limits)
    return read_header(open_bounded_archive(source, limits), limits)


def open_bounded_archive(file: IO[bytes], limits: CaptureLimits) -> Archive:
    """Open `file` as an archive, or raise `LimitError` if it exceeds `limits.max_bytes`."""
    file_size = file.seek(0, os.SEEK_END)
    if file_size > limits.max_bytes:
        raise LimitError(
            f"the capture has {file_size:,} bytes and the limit is {limits.max_bytes:,}: "
            "compress it, or use fewer views"
        )
    return open_archive(file)


def read_header(archive: Archive, limits: CaptureLimits) -> CaptureHeader:
    """Read and validate the small arrays of `archive`, and the shapes of its per-pixel arrays."""
    version = _read_scalar(archive, "format_version", 1, 1e9)
    if version is not None and version > FORMAT_VERSION:
        raise InputError(f"`format_version` is {version:g}: this requires a newer echosweep")
    view_count, row_count, column_count, bin_count = read_histogram_shape(archive, limits)
    warnings = _list_misspelt_arrays(archive)
    bin_width_s, zero_bin = _read_timing(archive, bin_count, warnings)
    poses = _read_view_poses(archive, view_count, warnings)
    query_poses = _read_poses(archive, "query_poses")
    query_poses = np.empty((0, 4, 4)) if query_poses is None else query_poses
    ray_count = (view_count + len(query_poses)) * row_count * column_count
    if ray_count > limits.max_rays:
        raise LimitError(
            f"`histograms` and `query_poses` have {ray_count:,} rays and the limit is "
            f"{limits.max_rays:,}: use fewer views or pixels"
        )
    _check_shape(archive, "range_offset", (row_count, column_count))
    intrinsics, distortion = _read_lens(archive, row_count, column_count, warnings)
    return CaptureHeader(
        format=archive.format,
        dtype=archive.open_array("histograms").dtype.name,
        view_count=view_count,
        row_count=row_count,
        column_count=column_count,
        bin_count=bin_count,
        bin_width_s=bin_width_s,
        zero_bin=zero_bin,
        poses=poses,
        query_poses=query_poses,
        intrinsics=intrinsics,
        distortion=distortion,
        cycles=_read_scalar(archive, "cycles", 1, 1e15),
        dead_time_s=_read_scalar(archive, "dead_time_s", 0, 1e-2, " (seconds: 11 ns is 1.1e-8)"),
        response=_read_response(archive),
        warnings=tuple(warnings),
    )


def read_histogram_shape(archive: Archive, limits: CaptureLimits) -> tuple[int, int, int, int]:
    """Return the shape (V, H, W, B) of `histograms`, after checking it against `limits`."""
    expected = "(views, rows, columns, bins) or (rows, columns, bins)"
    shape = _read_shape(archive, "histograms")
    if shape is None:
        raise _create_missing_error(archive, "histograms", f"photon counts, {expected}")
    if len(shape) not in (3, 4) or min(shape) < 1:
        raise InputError(f"`histograms` has shape {shape}: it must be {expected}")
    view_count, row_count, column_count, bin_count = (1, *shape)[-4:]
    for count, limit, quantity in (
        (math.prod(shape), limits.max_bins, "bins in total"),
        (bin_count, MAX_BINS, "bins per pixel"),
        (column_count * bin_count, MAX_ROW_BINS, "bins per pixel row"),
        (view_count, MAX_VIEWS, "views"),
    ):
        if count > limit:
            raise LimitError(
                f"`histograms` of shape {shape} has {count:,} {quantity} and the limit is "
                f"{limit:,}: use fewer views, or crop or merge bins"
            )
    if bin_count < MIN_BINS:
        raise InputError(
            f"`histograms` has shape {shape} with {bin_count} bins, and the minimum is "
            f"{MIN_BINS}: the axes must be {expected}"
        )
    return view_count, row_count, column_count, bin_count


def _list_misspelt_arrays(archive: Archive) -> list[str]:
    """Return a warning for each unknown array whose name resembles that of a missing array."""
    return [
        f"`{name}` is not a capture array and was ignored; did you mean `{matches[0]}`?"
        for name in archive.names[:100]
        if name not in ARRAY_NAMES
        and (matches := difflib.get_close_matches(name[:40].lower(), ARRAY_NAMES, 1, 0.7))
        and matches[0] not in archive.names
    ]


def _create_missing_error(archive: Archive, name: str, description: str) -> InputError:
    contents = ", ".join(other[:40] for other in archive.names[:20]) or "no arrays"
    return InputError(f"`{name}` is missing: add it ({description}). The file contains {contents}")


def _read_shape(archive: Archive, name: str) -> tuple[int, ...] | None:
    """Return the shape of the numeric array `name`, or None if it is missing."""
    if name not in archive.names:
        return None
    array = archive.open_array(name)
    check_numeric_dtype(array, name)
    return array.logical_shape


def _check_shape(archive: Archive, name: str, expected: tuple[int, ...]) -> None:
    """Raise `InputError` if the array `name` exists and its shape is not `expected`."""
    shape = _read_shape(archive, name)
    if shape not in (None, expected):
        raise InputError(f"`{name}` has shape {shape}: it must be {expected}")


def _read_finite_array(archive: Archive, name: str) -> Array:
    values = archive.open_array(name).read_all().astype(np.float64)
    if not np.isfinite(values).all():
        raise InputError(f"`{name}` contains NaN or infinity: every value must be finite")
    return values


def _read_vector(
    archive: Archive, name: str, min_length: int, max_length: int, expected: str
) -> Array | None:
    """Read an optional vector, ignoring the singleton axes that MATLAB and OpenCV add."""
    shape = _read_shape(archive, name)
    if shape is None:
        return None
    if not min_length <= math.prod(shape) <= max_length or sum(size > 1 for size in shape) > 1:
        raise InputError(f"`{name}` has shape {shape}: it must be {expected}")
    return _read_finite_array(archive, name).ravel()


def _read_scalar(
    archive: Archive, name: str, minimum: float, maximum: float, hint: str = ""
) -> float | None:
    vector = _read_vector(archive, name, 1, 1, "a scalar")
    if vector is None:
        return None
    value = float(vector[0])
    if not minimum <= value <= maximum:
        raise InputError(f"`{name}` is {value:g}: it must be from {minimum:g} to {maximum:g}{hint}")
    return value


def _read_timing(archive: Archive, bin_count: int, warnings: list[str]) -> tuple[float, float]:
    """Return `bin_width_s` and `zero_bin`, and append any assumed value to `warnings`."""
    bin_width_s = _read_scalar(archive, "bin_width_s", 1e-14, 1e-5, " (seconds: 750 ps is 7.5e-10)")
    if bin_width_s is None:
        raise _create_missing_error(archive, "bin_width_s", "the bin width in seconds")
    zero_bin = _read_scalar(archive, "zero_bin", -1e7, bin_count - 1, " (the last bin's index)")
    if zero_bin is None:
        warnings.append("`zero_bin` is missing: assumed that bin 0 is at range 0")
    return bin_width_s, zero_bin or 0.0


def _read_view_poses(archive: Archive, view_count: int, warnings: list[str]) -> Array:
    """Return one pose per view. The pose of a single view defaults to the identity."""
    poses = _read_poses(archive, "poses")
    if poses is None:
        if view_count > 1:
            description = f"sensor-to-world transforms of shape ({view_count}, 4, 4)"
            raise _create_missing_error(archive, "poses", description)
        poses = np.eye(4)[None]
        warnings.append("`poses` is missing: assumed that the world frame is the sensor frame")
    if len(poses) != view_count:
        raise InputError(
            f"`poses` has {len(poses)} poses and `histograms` has {view_count} views: "
            "provide one pose per view"
        )
    return poses


def _read_poses(archive: Archive, name: str) -> Array | None:
    """Read an optional array of rigid transforms, with shape (N, 4, 4)."""
    shape = _read_shape(archive, name)
    if shape is None or (name == "query_poses" and 0 in shape):
        return None
    if len(shape) not in (2, 3) or shape[-2:] != (4, 4):
        raise InputError(f"`{name}` has shape {shape}: it must be (views, 4, 4)")
    if shape[0] > MAX_VIEWS:
        raise LimitError(f"`{name}` has {shape[0]:,} poses and the limit is {MAX_VIEWS:,}")
    poses = _read_finite_array(archive, name).reshape(-1, 4, 4)
    check_rigid_poses(poses, name)
    return poses


def check_rigid_poses(poses: Array, name: str) -> None:
    """Raise `InputError`, naming the array `name`, unless all `poses` (N, 4, 4) are rigid."""
    for index, pose in enumerate(poses):
        rotation = pose[:3, :3]
        if not np.isfinite(pose).all():
            cause = "it contains NaN or infinity"
        elif not np.allclose(pose[3], [0, 0, 0, 1], atol=1e-4):
            cause = "its last row is not 0 0 0 1 (is it transposed?)"
        elif abs(rotation).max() > 2 or not np.allclose(
            rotation.T @ rotation, np.eye(3), atol=5e-3
        ):
            cause = "its rotation is scaled or sheared"
        elif np.linalg.det(rotation) < 0:
            cause = "its rotation is a reflection (is one axis negated?)"
        else:
            continue
        raise InputError(f"`{name}`[{index}] is not a rigid transform: {cause}")


def _read_lens(
    archive: Archive, row_count: int, column_count: int, warnings: list[str]
) -> tuple[Array | None, Array]:
    """Return the camera matrix, or None for per-pixel `rays`, and the distortion coefficients."""
    provided = [name for name in LENS_ARRAY_NAMES if name in archive.names]
    if not provided:
        description = "a 3 × 3 camera matrix; alternatively, `rays` or `fov_deg`"
        raise _create_missing_error(archive, "intrinsics", description)
    warnings += [f"`{name}` was ignored in favour of `{provided[0]}`" for name in provided[1:]]
    distortion = np.zeros(5)
    if "rays" in provided:
        _check_shape(archive, "rays", (row_count, column_count, 3))
        if "distortion" in archive.names:
            warnings.append("`distortion` was ignored in favour of `rays`")
        return None, distortion
    expected = "(k1, k2, p1, p2) or (k1, k2, p1, p2, k3)"
    coefficients = _read_vector(archive, "distortion", 4, 5, expected)
    if coefficients is not None:
        distortion[: len(coefficients)] = coefficients
    if "intrinsics" in provided:
        return _read_intrinsics(archive), distortion
    return _read_fov_intrinsics(archive, row_count, column_count, warnings), distortion


def _read_intrinsics(archive: Archive) -> Array:
    _check_shape(archive, "intrinsics", (3, 3))
    matrix = _read_finite_array(archive, "intrinsics")
    fixed_elements = matrix[[1, 2, 2, 2], [0, 0, 1, 2]]
    if min(matrix[0, 0], matrix[1, 1]) <= 0 or not np.allclose(fixed_elements, [0, 0, 0, 1]):
        raise InputError(
            "`intrinsics` must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive focal "
            f"lengths, not {matrix.tolist()} (MATLAB's IntrinsicMatrix must be transposed)"
        )
    return matrix


def _read_fov_intrinsics(
    archive: Archive, row_count: int, column_count: int, warnings: list[str]
) -> Array:
    """Return the camera matrix of a centred pinhole with the field of view `fov_deg`."""
    fov = _read_vector(archive, "fov_deg", 1, 2, "the horizontal angle, or (horizontal, vertical)")
    assert fov is not None
    if not ((fov > 0) & (fov < 180)).all():
        raise InputError(
            f"`fov_deg` must be between 0 and 180 degrees, not {fov.tolist()}: "
            "provide `rays` for a wider lens"
        )
    focal_lengths = (
        np.array([column_count, row_count])[: len(fov)] / 2 / np.tan(np.radians(fov) / 2)
    )
    meaning = "horizontal, with square pixels" if len(fov) == 1 else "(horizontal, vertical)"
    warnings.append(f"`fov_deg` was interpreted as {meaning}, for a pinhole centred on the image")
    return build_camera_matrix(
        focal_lengths[0], focal_lengths[-1], (column_count - 1) / 2, (row_count - 1) / 2
    )


def _read_response(archive: Archive) -> Array | None:
    expected = f"one pulse of at most {MAX_BINS:,} samples, spaced by `bin_width_s`"
    response = _read_vector(archive, "response", 1, MAX_BINS, expected)
    if response is not None and (response.max() <= 0 or response.min() < -0.2 * response.max()):
        raise InputError(
            f"`response` must be a positive pulse, but ranges from {response.min():g} to "
            f"{response.max():g}: omit it to estimate it from the histograms"
        )
    return response
