"""Assembles the capture's arrays, other than `histograms`, from flags, sidecars and inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from models.errors import InputError
from models.spl.capture.archive import wrap_array
from models.spl.capture.header import LENS_ARRAY_NAMES, CaptureHeader
from models.spl.capture.rays import build_camera_matrix
from models.spl.capture.reader import Capture, normalise_poses, read_capture
from models.spl.convert import sidecars
from models.spl.convert.base import Binning, HistogramSource
from models.spl.convert.options import METRES_PER_POSE_UNIT, ConversionOptions
from models.spl.convert.sources import MappingArchive
from models.spl.settings import CaptureLimits, PoseAxes, ReconstructionSettings


def collect_metadata(
    sources: list[HistogramSource],
    shape: tuple[int, ...],
    options: ConversionOptions,
    warnings: list[str],
) -> dict[str, Any]:
    """Return the capture's arrays, except `histograms` and the poses from `options.poses`.

    Flags override sidecar files, which override the metadata in the input files.
    """
    arrays = _merge_source_metadata(sources)
    if lens_arrays := _resolve_lens_options(options, shape):
        arrays = {name: value for name, value in arrays.items() if name not in LENS_ARRAY_NAMES}
        arrays |= lens_arrays
    overrides = {
        "bin_width_s": options.bin_width_s,
        "zero_bin": options.zero_bin,
        "cycles": options.cycles,
        "dead_time_s": options.dead_time_s,
        "distortion": options.distortion,
    }
    arrays |= {name: value for name, value in overrides.items() if value is not None}
    _apply_format_defaults(arrays, sources[0], warnings)

    if "bin_width_s" not in arrays:
        raise InputError("specify the bin width in seconds with --bin-width-s (750 ps is 7.5e-10)")
    if not any(name in arrays for name in LENS_ARRAY_NAMES):
        raise InputError("specify the lens with --intrinsics, --fov-deg, --rays or --config")
    if shape[0] > 1 and not options.poses and "poses" not in arrays:
        raise InputError(f"the input has {shape[0]} views: specify their poses with --poses")
    if options.query_poses:
        arrays["query_poses"] = sidecars.read_poses(options.query_poses).matrices
    if options.offset:
        arrays["range_offset"] = sidecars.read_range_offset(options.offset, *shape[1:3])
    if options.response:
        arrays["response"] = sidecars.read_response(options.response, get_bin_width(arrays))
    return arrays


def _resolve_lens_options(options: ConversionOptions, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the lens arrays that `--intrinsics`, `--fov-deg`, `--rays` or `--config` specifies."""
    if sum(map(bool, (options.intrinsics, options.fov_deg, options.rays))) > 1:
        raise InputError("--intrinsics, --fov-deg and --rays are mutually exclusive: specify one")
    if options.rays:
        return {"rays": sidecars.read_rays(options.rays, *shape[1:3])}
    if options.intrinsics:
        if len(options.intrinsics) != 4:
            raise InputError(
                f"--intrinsics has {len(options.intrinsics)} values: specify fx,fy,cx,cy in pixels"
            )
        return {"intrinsics": build_camera_matrix(*options.intrinsics)}
    if options.fov_deg:
        return {"fov_deg": options.fov_deg}
    return sidecars.read_lens(options.config, options.lens) if options.config else {}


def _merge_source_metadata(sources: list[HistogramSource]) -> dict[str, Any]:
    """Concatenate `poses` across `sources`. Any other array must be equal in all of them."""
    arrays: dict[str, Any] = {}
    poses = []
    for source in sources:
        for name, values in source.metadata.items():
            if name.endswith("poses"):
                values = sidecars.stack_poses(values)
            if name == "poses" and len(sources) > 1:
                if values.shape != (source.shape[0], 4, 4):
                    raise InputError(
                        f"{source.path}: `poses` has shape {values.shape}: provide one 4 × 4 "
                        "matrix per view"
                    )
                poses.append(values)
            elif not np.array_equal(arrays.setdefault(name, values), values, equal_nan=True):
                raise InputError(
                    f"{source.path}: `{name}` differs from its value in an earlier input file"
                )
    return arrays | ({"poses": np.concatenate(poses)} if poses else {})


def _apply_format_defaults(
    arrays: dict[str, Any], source: HistogramSource, warnings: list[str]
) -> None:
    has_lens = any(name in arrays for name in LENS_ARRAY_NAMES)
    for name, value in source.defaults.items():
        if name not in arrays and not (has_lens and name in LENS_ARRAY_NAMES):
            arrays[name] = value
            text = ",".join(f"{number:g}" for number in np.ravel(value))
            warnings.append(f"assumed --{name.replace('_', '-')} {text} for this format")


def convert_pose_convention(
    arrays: dict[str, Any],
    header: CaptureHeader,
    options: ConversionOptions,
    default_axes: PoseAxes,
) -> dict[str, Any]:
    """Return `arrays` with sensor-to-world poses in metres and OpenCV axes."""
    pose_axes = options.pose_axes or default_axes
    if (pose_axes, options.invert_poses, options.pose_units) == ("opencv", False, "m"):
        return arrays
    convention = ReconstructionSettings(pose_axes=pose_axes, invert_poses=options.invert_poses)
    converted = {}
    for name, poses in (("poses", header.poses), ("query_poses", header.query_poses)):
        if len(poses):
            converted[name] = normalise_poses(poses, convention)
            converted[name][:, :3, 3] *= METRES_PER_POSE_UNIT[options.pose_units]
    return arrays | converted


def convert_timing(arrays: dict[str, Any], binning: Binning, warnings: list[str]) -> dict[str, Any]:
    """Return `arrays` with the bin width, the zero bin and the response in output bins."""
    if binning.start == 0 and binning.factor == 1:
        return arrays
    if "zero_bin" not in arrays:
        warnings.append("--zero-bin is missing: assumed that bin 0 of the input is at range 0")
    converted: dict[str, Any] = {
        "bin_width_s": get_bin_width(arrays) * binning.factor,
        "zero_bin": binning.convert_position(_get_scalar(arrays, "zero_bin", 0.0)),
    }
    if np.size(response := np.squeeze(arrays.get("response", []))) and response.ndim == 1:
        run_starts = np.arange(0, len(response), binning.factor)
        converted["response"] = np.add.reduceat(response.astype(np.float64), run_starts)
    return arrays | converted


def get_bin_width(arrays: dict[str, Any]) -> float:
    """Return `bin_width_s`, which header validation may not have checked yet."""
    if not (bin_width_s := _get_scalar(arrays, "bin_width_s", 0.0)) > 0:
        raise InputError(f"`bin_width_s` must be positive, not {bin_width_s:g}")
    return bin_width_s


def _get_scalar(arrays: dict[str, Any], name: str, default: float) -> float:
    values = np.ravel(arrays.get(name, default))
    if values.size != 1:
        raise InputError(f"`{name}` must be one number, not {values.size} values")
    return float(values[0])


def create_metadata_archive(arrays: dict[str, Any], shape: tuple[int, ...]) -> MappingArchive:
    """Return an archive of `arrays` whose `histograms` is a placeholder that has only `shape`."""
    lazy_arrays = {name: wrap_array(np.asarray(value), name) for name, value in arrays.items()}
    placeholder = replace(wrap_array(np.zeros(0), "histograms"), shape=shape)
    return MappingArchive("npz", lazy_arrays | {"histograms": placeholder})


def validate_metadata(
    arrays: dict[str, Any], shape: tuple[int, ...], limits: CaptureLimits
) -> Capture:
    return read_capture(create_metadata_archive(arrays, shape), ReconstructionSettings(), limits)
