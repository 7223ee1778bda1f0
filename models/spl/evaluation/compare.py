"""Evaluates a hidden layer against a clean capture: the same poses without the screen."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from models.array_types import Array
from models.errors import InputError, LimitError
from models.runtime.options import RuntimeOptions
from models.spl.capture.archive import check_numeric_dtype, open_archive, prefix_input_errors
from models.spl.capture.header import DEFAULT_LIMITS
from models.spl.capture.reader import Capture, normalise_poses, open_capture
from models.spl.convert.sources import open_array_file
from models.spl.evaluation.metrics import DepthMetrics, compute_depth_metrics
from models.spl.job import ProgressCountCallback, ignore_progress
from models.spl.settings import CaptureLimits, PoseAxes, ReconstructionSettings

F1_THRESHOLD_BINS = 2
# Depth edges alone produce a smaller fraction of two-return pixels than this.
MAX_TWO_RETURN_FRACTION = 0.2
# Two poses, or two pixel rays, match within these tolerances.
POSITION_TOLERANCE_METRES, ANGLE_TOLERANCE_RADIANS = 0.02, math.radians(0.5)


@dataclass(frozen=True)
class Comparison:
    """The result of a comparison. The field names are the JSON keys of `echosweep compare`."""

    threshold_metres: float
    views: list[int]  # For each clean view, the index of the matching result view, or -1.
    scores: dict[str, dict[str, DepthMetrics]]  # By "captured" or "query", and then by region.
    warnings: list[str]


@dataclass(frozen=True)
class _DepthMaps:
    """The arrays of a depth.npz file that a comparison uses."""

    foreground: Array  # (V + Q, H, W)
    hidden: Array
    poses: Array
    rays: Array
    captured_view_count: int  # V


def compare_reconstruction(
    result_path: Path,
    clean_path: Path,
    mask_path: Path | None = None,
    runtime: RuntimeOptions = RuntimeOptions(),
    limits: CaptureLimits = DEFAULT_LIMITS,
    report_progress: ProgressCountCallback = ignore_progress,
) -> Comparison:
    """Compare the hidden layer in `result_path` with the capture at `clean_path`.

    `result_path` is a result directory or its depth.npz. `mask_path` adds the region "object".
    """
    depth_path = result_path / "depth.npz" if result_path.is_dir() else result_path
    depth = _read_depth_maps(depth_path, limits)
    with ExitStack() as stack:
        with prefix_input_errors(clean_path):
            capture = stack.enter_context(open_capture(clean_path, limits=limits))
            view_indices = _match_views(capture, depth)
        mask_shape = len(view_indices), *capture.dead_pixel_mask.shape
        object_mask = None if mask_path is None else _read_mask(mask_path, mask_shape)
        with prefix_input_errors(clean_path):
            reference, warnings = _measure_reference_ranges(capture, runtime, report_progress)
    if unmatched_count := (view_indices < 0).sum():
        warnings.append(f"skipped {unmatched_count} clean views that match no pose of the result")

    threshold_metres = F1_THRESHOLD_BINS * capture.header.bin_metres
    valid_mask = np.isfinite(reference) & (view_indices >= 0)[:, None, None]
    if not valid_mask.any():
        raise InputError(f"{clean_path} has no single-return pixel to use as a reference")
    occluded_mask = depth.foreground[view_indices] < reference - threshold_metres
    region_masks = {"hidden": valid_mask, "behind_screen": valid_mask & occluded_mask}
    if object_mask is not None:
        region_masks["object"] = valid_mask & object_mask
    scores = _score_regions(depth, reference, view_indices, region_masks, threshold_metres)
    return Comparison(threshold_metres, view_indices.tolist(), scores, warnings)


def _score_regions(
    depth: _DepthMaps,
    reference: Array,
    view_indices: Array,
    region_masks: dict[str, Array],
    threshold_metres: float,
) -> dict[str, dict[str, DepthMetrics]]:
    """Return the metrics of each non-empty region, separately for captured and query views."""
    is_captured = view_indices < depth.captured_view_count
    poses = depth.poses[view_indices]
    scores: dict[str, dict[str, DepthMetrics]] = {}
    for group, view_mask in (("captured", is_captured), ("query", ~is_captured)):
        for region, region_mask in region_masks.items():
            views, rows, columns = np.nonzero(region_mask & view_mask[:, None, None])
            if len(views):
                scores.setdefault(group, {})[region] = compute_depth_metrics(
                    depth.hidden[view_indices[views], rows, columns],
                    reference[views, rows, columns],
                    poses[views, :3, 3],
                    np.einsum("nij,nj->ni", poses[views, :3, :3], depth.rays[rows, columns]),
                    threshold_metres,
                )
    return scores


def _measure_reference_ranges(
    capture: Capture, runtime: RuntimeOptions, report_progress: ProgressCountCallback
) -> tuple[Array, list[str]]:
    """Return the ranges (V, H, W) of single-return pixels, with NaN elsewhere, and warnings."""
    # These modules import torch. Deferring them lets mismatched inputs fail quickly.
    from models.runtime.threads import configure_threads
    from models.spl.backends.registry import select_kernels
    from models.spl.calibration.calibrator import calibrate_sensor
    from models.spl.echoes.detection import Echoes, detect_echoes, iterate_histogram_blocks

    configure_threads(runtime.threads)
    header, kernels = capture.header, select_kernels(runtime)
    total_work = 1 + header.view_count  # Calibration counts as one view.
    calibration = calibrate_sensor(
        capture, True, kernels, lambda fraction: report_progress(fraction, total_work)
    )
    echoes = Echoes.create_empty(header.view_count, header.row_count, header.column_count)
    for block in iterate_histogram_blocks(capture, calibration, kernels):
        detect_echoes(block, echoes, capture, calibration, kernels, ignore_progress)
        report_progress(1 + block.view + block.rows.stop / header.row_count, total_work)
    near, far = np.moveaxis(echoes.compute_ranges(capture, calibration), -1, 0)
    warnings = [*header.warnings, *calibration.warnings]
    two_return_fraction = np.isfinite(far).sum() / max(np.isfinite(near).sum(), 1)
    if two_return_fraction > MAX_TWO_RETURN_FRACTION:
        warnings.append(
            f"{two_return_fraction:.0%} of the clean pixels have two echoes: check that the "
            "clean capture does not contain the screen"
        )
    return np.where(np.isnan(far), near, np.nan), warnings


def _read_depth_maps(path: Path, limits: CaptureLimits) -> _DepthMaps:
    if not path.is_file():
        raise InputError(f"{path} does not exist: specify the output directory of `reconstruct`")
    names = ("foreground", "hidden", "echo_state", "poses", "rays")
    with path.open("rb") as file:
        try:
            archive = open_archive(file)
        except InputError as error:
            raise InputError(f"{path} is not a complete depth.npz: download it again") from error
        if missing_names := [name for name in names if name not in archive.names]:
            raise InputError(
                f"{path} has no `{missing_names[0]}`: specify the result first, then the capture"
            )
        arrays = {name: archive.open_array(name) for name in names}
        shape = arrays["hidden"].logical_shape
        expected_shapes = {
            "foreground": shape,
            "hidden": shape,
            "echo_state": arrays["echo_state"].logical_shape[:1] + shape[1:],
            "poses": (*shape[:1], 4, 4),
            "rays": (*shape[1:], 3),
        }
        for name, array in arrays.items():
            check_numeric_dtype(array, name)
            if len(shape) != 3 or 0 in shape or array.logical_shape != expected_shapes[name]:
                raise InputError(
                    f"{path}: `{name}` has shape {array.logical_shape} and `hidden` has shape "
                    f"{shape}: specify a depth.npz that `reconstruct` wrote"
                )
        if (ray_count := math.prod(shape)) > limits.max_rays:
            raise LimitError(f"{path} has {ray_count:,} rays and the limit is {limits.max_rays:,}")
        foreground, hidden, poses, rays = (
            arrays[name].read_all() for name in ("foreground", "hidden", "poses", "rays")
        )
    if not (np.isfinite(poses).all() and np.isfinite(rays).all()):
        raise InputError(f"{path}: `poses` and `rays` must be finite")
    return _DepthMaps(foreground, hidden, poses, rays, arrays["echo_state"].logical_shape[0])


def _match_views(capture: Capture, depth: _DepthMaps) -> Array:
    """Return the index in `depth` of each view of `capture`, or -1 if no pose matches.

    All four pose conventions are tried, and the one with the most matches is used.
    """
    if capture.rays.shape != depth.rays.shape:
        raise InputError(
            f"the capture has {capture.rays.shape[:2]} pixels and the result has "
            f"{depth.rays.shape[:2]}: provide a capture from the same sensor"
        )
    ray_errors = np.linalg.norm(capture.rays - depth.rays, axis=-1)[~capture.dead_pixel_mask]
    if ray_errors.max() > ANGLE_TOLERANCE_RADIANS:
        raise InputError(
            "the rays of the capture and the result differ: use the same lens for both captures"
        )
    candidates = []
    for pose_axes, invert_poses in itertools.product(get_args(PoseAxes), (False, True)):
        convention = ReconstructionSettings(pose_axes=pose_axes, invert_poses=invert_poses)
        poses = normalise_poses(capture.header.poses, convention)
        candidates.append(np.array([_find_matching_pose(pose, depth.poses) for pose in poses]))
    view_indices = max(candidates, key=lambda indices: int((indices >= 0).sum()))
    if (view_indices < 0).all():
        raise InputError(
            f"no pose is within {POSITION_TOLERANCE_METRES} m and "
            f"{math.degrees(ANGLE_TOLERANCE_RADIANS):g}° of a pose of the result: capture from "
            "the same poses, or reconstruct with these poses as `query_poses`"
        )
    return view_indices


def _find_matching_pose(pose: Array, candidates: Array) -> int:
    """Return the index of the nearest of `candidates` within the tolerances, or -1."""
    column_errors = np.linalg.norm((candidates - pose)[:, :3], axis=1)  # Three axes and the origin.
    tolerances = [ANGLE_TOLERANCE_RADIANS] * 3 + [POSITION_TOLERANCE_METRES]
    relative_errors = (column_errors / tolerances).max(axis=1)
    return int(relative_errors.argmin()) if relative_errors.min() <= 1 else -1


def _read_mask(path: Path, expected_shape: tuple[int, ...]) -> Array:
    with open_array_file(path) as archive:
        if "object" not in archive.names and len(archive.names) != 1:
            raise InputError("name the mask `object`, or save it as the only array in the file")
        mask = archive.open_array("object" if "object" in archive.names else archive.names[0])
        if (1, *mask.logical_shape)[-3:] != expected_shape or len(mask.shape) > 3:
            raise InputError(
                f"the mask has shape {mask.logical_shape}: it must be {expected_shape}"
            )
        if mask.dtype.kind not in "biuf":
            raise InputError(f"the mask has dtype {mask.dtype}: save it as booleans or numbers")
        return np.asarray(mask.read_all().reshape(expected_shape) > 0)
